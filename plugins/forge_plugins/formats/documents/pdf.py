"""The text of a PDF, through PDFium."""

import base64
import io
import mmap
import re
import unicodedata
import zlib
from collections import Counter
from contextlib import closing
from pathlib import Path

import pypdfium2
from pypdfium2 import raw

from forge import limits
from forge_plugins.formats.documents.layout import lines_in_order
from forge_plugins.formats.documents.messages import ParseResult, Unreadable
from forge_plugins.formats.documents.words import BREAK, PageLetters

_MARGIN = 0.1
"""The share of each side of a page in which a scanner or a court stamps its text."""
_OUTLINES = 100
"""A page with no text and so many shapes has a drawing, or letters that were turned into shapes."""
_LEAST_SCAN = 0.05
"""The share of a page that a scanned receipt covers. A logo covers less."""
_WORD = re.compile(rf"\w+(?:[-{BREAK}]\w+)*")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\uffff]")
_UNKNOWN = re.compile(r"[\ufffd\ue000-\uf8ff]")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_STREAM = re.compile(rb">>\s{0,8}stream\r?\n")
_OBJECT = re.compile(rb"[\r\n](\d+) \d+ obj\s*[<\[(]")
_CONTENTS = re.compile(rb"/Contents ?(\[[\d R]*\]|\d+ \d+ R)")
_STREAM_EDGE = re.compile(rb"stream\b")
_ZEROED = re.compile(rb"\d obj\b(?:(?!obj|stream)[^(%\x00\x80-\xff])*+\x00{32}")
"""Zeros in an object, before any string, comment or stream that could hold them."""
_DEFLATED = re.compile(rb"/Filter\s*\[?\s*(/ASCII85Decode\s*)?/FlateDecode")


def read(path: Path) -> ParseResult:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        _check_ends(data)
        with closing(_opened(path)) as document:
            _check_objects(data)
            if raw.FPDF_GetSecurityHandlerRevision(document) < 0:
                _check_streams(data)
            pages = [_page(document, index) for index in range(len(document))]
            if blank := [index for index, page in enumerate(pages) if page == ("", False)]:
                _check_blank(document, blank)
    lost = [number for number, (_, is_lost) in enumerate(pages, 1) if is_lost]
    with_text = sum(bool(text) and not is_lost for text, is_lost in pages)
    which = _listed(lost)
    if len(lost) > with_text:
        raise Unreadable(
            f"it is a scan or is garbled, with no readable text on {which} of {len(pages)}; run OCR on it"
        )
    if not with_text:
        raise Unreadable("it has no text")
    texts = [
        f"{text}\n[Page {number} has no readable text.]".lstrip() if is_lost else text
        for number, (text, is_lost) in enumerate(pages, 1)
    ]
    lack = f"it has no readable text on {which} of {len(pages)}, which may be scanned or in a garbled font"
    return ParseResult(_unhyphenated("\n\n".join(filter(None, texts))), lack if lost else None)


def _listed(pages: list[int]) -> str:
    return f"page{'s' * (len(pages) > 1)} {', '.join(map(str, pages[:10]))}{', …' * (len(pages) > 10)}"


def _opened(path: Path) -> pypdfium2.PdfDocument:
    try:
        document = pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("it is encrypted; save a copy without the password") from None
        raise Unreadable("it is damaged: its pages cannot be found") from None
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        raise Unreadable("it is an XFA form, whose pages hold only a notice; print it to a PDF")
    return document


def _check_ends(data: mmap.mmap) -> None:
    """PDFium reads what it can of a file that is cut off, which may be an earlier version of it."""
    if data.find(b"%PDF-", 0, 1024) < 0:
        raise Unreadable("it is not a PDF, whatever its name says")
    end = data.rfind(b"%%EOF", 0)
    if end < 0 or data.find(b" obj", end) >= 0:
        raise Unreadable("it is damaged: the file is cut off")


def _check_objects(data: mmap.mmap) -> None:
    """PDFium reads a zeroed block as white space, and does without the font or text that it named."""
    if zeroed := _ZEROED.search(data, 0):
        raise Unreadable(f"it is damaged: the data at byte {zeroed.end() - 32:,} was replaced by zeros")


def _check_streams(data: mmap.mmap) -> None:
    """PDFium stops at a fault in a compressed stream, and gives part of the page without a word."""
    ends = [data[edge.start() - 3 : edge.start()] == b"end" for edge in _STREAM_EDGE.finditer(data, 0)]
    if sum(ends) * 2 > len(ends):
        raise Unreadable("it is damaged: the start of a part of it is lost")
    for start in (match.end() for match in _STREAM.finditer(data, 0)):
        keys = data[max(0, start - 1024) : start].rpartition(b"obj")[2]
        if not (filters := _DEFLATED.search(keys)) or b"/Image" in keys:
            continue
        end = data.find(b"endstream", start)
        if end < 0:
            raise Unreadable("it is damaged: the file is cut off")
        packed, unpacker, size = data[start:end], zlib.decompressobj(), 0
        if not packed.strip():
            continue
        try:
            if filters[1]:
                packed = base64.a85decode(packed.strip().removeprefix(b"<~").partition(b"~")[0])
            while not unpacker.eof and (piece := unpacker.decompress(packed, 16 * limits.MB)):
                packed, size = unpacker.unconsumed_tail, size + len(piece)
                if size > limits.UNPACKED_BYTES:
                    raise Unreadable(f"a part of it unpacks to over {limits.UNPACKED_BYTES // limits.MB} MB")
        except zlib.error, ValueError:
            pass
        if not unpacker.eof:
            raise Unreadable(f"it is damaged: the data at byte {start:,} does not unpack")


def _check_blank(document: pypdfium2.PdfDocument, pages: list[int]) -> None:
    """PDFium shows a page whose contents it cannot find as a blank one. A copy has its objects unpacked."""
    document.save(copy := io.BytesIO(), flags=raw.FPDF_REMOVE_SECURITY)
    data = copy.getvalue()
    found = {match[1] for match in _OBJECT.finditer(data)}
    wanted = {
        number for match in _CONTENTS.finditer(data) for number in re.findall(rb"(\d+) \d+ R", match[1])
    }
    if not wanted <= found:
        raise Unreadable(f"it is damaged: the contents of {_listed([each + 1 for each in pages])} are lost")


def _page(document: pypdfium2.PdfDocument, index: int) -> tuple[str, bool]:
    """Its text, and whether it shows something that the text lacks."""
    printed = None
    if document.get_formtype() != raw.FORMTYPE_NONE:
        # What was typed into a form is not part of the page until then.
        with closing(document[index]) as page, closing(page.get_textpage()) as letters:
            printed = letters.count_chars()
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    with closing(document[index]) as page, closing(page.get_textpage()) as letters:
        reader = PageLetters(letters)
        text = "\n".join(lines_in_order(list(reader.words(printed)))).replace(f"{BREAK}\n", BREAK)
        text = _CONTROL.sub("\ufffd", text).translate(_LIGATURES)
        text = re.sub("\xad\n?", "", text).strip()
        if len(_UNKNOWN.findall(text)) > 10 + len(text) // 10 or reader.is_garbled():
            return "", True  # Its fonts do not say which letters their shapes are.
        left, bottom, right, top = page.get_bbox()
        across, up = (right - left) * _MARGIN, (top - bottom) * _MARGIN
        if text and letters.get_text_bounded(left + across, bottom + up, right - across, top - up).strip():
            return text, False
        covered = sum(map(_picture_area, page.get_objects(max_depth=1))) / ((right - left) * (top - bottom))
        if text:
            return text, covered > 0.5
        return text, covered > _LEAST_SCAN or sum(1 for _ in page.get_objects()) > _OUTLINES


def _picture_area(item: pypdfium2.PdfObject) -> float:
    parts = item.page.get_objects(form=item) if item.type == raw.FPDF_PAGEOBJ_FORM else [item]
    if not any(part.type == raw.FPDF_PAGEOBJ_IMAGE for part in parts):
        return 0
    left, bottom, right, top = item.get_bounds()
    return float((right - left) * (top - bottom))


def _unhyphenated(text: str) -> str:
    """A PDF writes `sup-ported` and `long-lived` alike, so the rest of the document decides."""
    if BREAK not in text:
        return text
    words = Counter(word.casefold() for word in _WORD.findall(text) if BREAK not in word)

    def mended(match: re.Match[str]) -> str:
        if BREAK not in (word := match[0]):
            return word
        joined, hyphened = word.replace(BREAK, ""), word.replace(BREAK, "-")
        if (lead := words[joined.casefold()] - words[hyphened.casefold()]) != 0:
            return joined if lead > 0 else hyphened
        parts = word.split(BREAK)
        is_name = not word.isupper() and not parts[-1][0].islower() and parts[-1][0].isascii()
        is_compound = all(len(part) > 2 and part.casefold() in words for part in parts)
        return hyphened if "-" in word or is_name or is_compound or parts[-1][0].isdigit() else joined

    return _WORD.sub(mended, text).replace(BREAK, "-")
