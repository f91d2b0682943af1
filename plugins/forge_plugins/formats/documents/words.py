"""The words of a PDF's page with their places, from PDFium's characters."""

import re
from collections.abc import Iterator
from ctypes import c_double
from itertools import groupby

import pypdfium2
from pypdfium2 import raw

from forge_plugins.formats.documents.layout import Box, Word
from forge_plugins.formats.documents.messages import RAISED

BREAK = "\ufffe"
"""PDFium's mark for a hyphen at the end of a line."""
_WORD = re.compile(rf"([ \t\r\n]*)([^ \t\r\n{BREAK}]*{BREAK}|[^ \t\r\n]+)")
_RAISABLE = re.compile(r"[-+\u2212\d]")
_RIGHT_TO_LEFT = re.compile(r"[\u05d0-\u05ea\u0621-\u065f\u066e-\u06d3\ufb1d-\ufdff\ufe70-\ufefc]{2,}")
_ASTRAL = re.compile(r"[\U00010000-\U0010ffff]")
_UNMAPPED_RUN = 16
"""More letters in a row than a formula or a row of icons has."""


class PageLetters:
    def __init__(self, letters: pypdfium2.PdfTextPage) -> None:
        self._page = letters.raw
        # PDFium counts in UTF-16, so each half of a pair has a place of its own.
        self._text = _ASTRAL.sub(_halves, letters.get_text_range(errors="replace"))
        self._leaves_out = len(self._text) != letters.count_chars()
        self._box, self._x, self._y = raw.FS_RECTF(), c_double(), c_double()

    def words(self, printed: int | None) -> Iterator[Word]:
        """Characters after the first `printed` were typed into a form."""
        before: Box | None = None
        base = 0
        for match in _WORD.finditer(self._text):
            start, end = match.span(2)
            space, text, box = match[1], match[2], self._box_of(start, end)
            # PDFium may take a superscript for the start of a new line.
            if "\n" in space and before and box and before.touches(box):
                space = ""
            else:
                base = start
            if box and not text.isalpha():
                text = self._with_powers(text, start, base)
            before = box
            if not text.isascii():
                text = self._in_reading_order(text, start) if box else text
                text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            yield Word(text, space, box, printed is not None and self._index(start) >= printed)

    def is_garbled(self) -> bool:
        """Whether a passage is in a font that does not say which letters its shapes are."""
        words = (match.span(2) for match in _WORD.finditer(self._text))
        for is_unmapped, run in groupby(words, lambda span: self._is_unmapped(span[0])):
            if is_unmapped:
                found = [self._text[at] for span in run for at in range(*span) if self._is_unmapped(at)]
                if len(found) >= _UNMAPPED_RUN and len(set(found)) >= _UNMAPPED_RUN // 2:
                    return True
        return False

    def _is_unmapped(self, at: int) -> bool:
        if "\ue000" <= self._text[at] <= "\uf8ff" or self._text[at] == "\ufffd":
            return True
        index = self._index(at)
        if raw.FPDFText_HasUnicodeMapError(self._page, index) != 1:
            return False
        # A bitmap font from TeX has no name and no map, and its codes are those of ASCII.
        return bool(raw.FPDFText_GetFontInfo(self._page, index, None, 0, None) > 1)

    def _index(self, at: int) -> int:
        return raw.FPDFText_GetCharIndexFromTextIndex(self._page, at) if self._leaves_out else at

    def _letter_box(self, at: int) -> Box:
        raw.FPDFText_GetLooseCharBox(self._page, self._index(at), box := self._box)
        return Box(box.left, box.bottom, box.right, box.top)

    def _origin(self, at: int) -> tuple[float, float]:
        raw.FPDFText_GetCharOrigin(self._page, self._index(at), self._x, self._y)
        return self._x.value, self._y.value

    def _box_of(self, start: int, end: int) -> Box | None:
        # A slanted font has a small angle too.
        if 0.5 < raw.FPDFText_GetCharAngle(self._page, self._index(start)) < 5.8:
            return None
        box, last = self._letter_box(start), self._letter_box(end - 1)
        box.left, box.right = min(box.left, last.left), max(box.right, last.right)
        return box if box.height > 0 else None

    def _with_powers(self, text: str, start: int, base: int) -> str:
        """Or 10³ would read as 103. `base` is a letter that stands on the line."""
        if not (found := list(_RAISABLE.finditer(text, start == base))):
            return text
        letters, height, line = list(text), self._letter_box(base).height, self._origin(base)[1]
        for match in found:
            at = start + match.start()
            if (
                height / 6 < self._origin(at)[1] - line < height
                and self._letter_box(at).height < height * 0.9
            ):
                letters[match.start()] = match[0].translate(RAISED)
        return "".join(letters)

    def _in_reading_order(self, text: str, start: int) -> str:
        """PDFium gives some Arabic words from left to right."""

        def turned(match: re.Match[str]) -> str:
            first, last = (self._origin(start + at)[0] for at in (match.start(), match.end() - 1))
            return match[0][::-1] if first < last else match[0]

        return _RIGHT_TO_LEFT.sub(turned, text)


def _halves(match: re.Match[str]) -> str:
    high, low = divmod(ord(match[0]) - 0x10000, 0x400)
    return chr(0xD800 + high) + chr(0xDC00 + low)
