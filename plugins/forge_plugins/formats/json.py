"""JSON Lines, and a JSON list of rows that is read an item at a time."""

import json
import math
import re
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TextIO

import msgspec

from forge import Row, RowFile, Source, UsageError, limits
from forge_plugins.formats.reading import filled_lines, only_list, open_text, refusal, rows_of, too_large

_LINES_FIX = "Each line must be one whole JSON value. If the file is one JSON list, set `format: json`."


class JsonlReader:
    def rows(self, source: Source) -> Iterator[Row]:
        return rows_of(_values(source), source)

    def load(self, source: Source) -> list[Any]:
        return [value for _, value in _values(source)]


class JsonlWriter:
    def write(self, rows: RowFile, path: Path) -> None:
        shutil.copyfile(rows.path, path)


def _values(source: Source) -> Iterator[tuple[int, Any]]:
    parser, is_compact = _JsonParser(), True
    for number, line in filled_lines(source):
        text = line.removeprefix("\ufeff").strip()  # Files that were joined keep the BOM of each.
        if is_compact := is_compact and (value := _as_forge_writes(text)) is not None:
            yield number, value
            continue
        try:
            value, end = parser.value_at(text, 0)
        except _PARSE_ERRORS as error:
            raise _not_json(source, number, error, _LINES_FIX) from None
        if end < len(text):
            raise refusal(source, number, f"not JSON: {text[end : end + 20]!r} follows the value", _LINES_FIX)
        yield number, value


def _as_forge_writes(text: str) -> Any:
    """Its value, if that would be written as the same text. Then no key was repeated, and msgspec will do."""
    with suppress(*_PARSE_ERRORS):
        data = text.encode()
        if msgspec.json.encode(value := msgspec.json.decode(data)) == data:
            return value
    return None


CHUNK_CHARS = 64 * 1024
_MARGIN = 16
"""A result this near the end of the buffer may come from a number, word or escape cut in two."""
_SPACE = re.compile(r"[ \t\n]*")
_FIX = "JSON needs double quotes and commas between items, with no comments and no comma after the last."


class JsonReader:
    def rows(self, source: Source) -> Iterator[Row]:
        return rows_of(_items(source), source)

    def load(self, source: Source) -> Any:
        with open_text(source) as text:
            scanner = _Scanner(text, source)
            document = scanner.value()
            scanner.finish()
        return document


def _items(source: Source) -> Iterator[tuple[int, Any]]:
    with open_text(source) as text:
        scanner = _Scanner(text, source)
        if scanner.peek() == "{":
            only_list([key for key, _ in scanner.lists()], source, 1)
        else:
            if scanner.peek():
                yield from scanner.items()
            scanner.finish()
            return
    # Only the whole object shows that it has one list, so its rows take a second pass.
    with open_text(source) as text:
        for _, items in _Scanner(text, source).lists():
            yield from items


class _Scanner:
    def __init__(self, text: TextIO, source: Source) -> None:
        self._text = text
        self._source = source
        self._parser = _JsonParser()
        self._buffer = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end of the file."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._advance(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._parser.value_at(self._buffer, self._at)
            except JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _MARGIN > len(self._buffer)
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise _not_json(self._source, self._line, error, _FIX) from None
            except _PARSE_ERRORS as error:
                raise _not_json(self._source, self._line, error, _FIX) from None
            else:
                if end + _MARGIN <= len(self._buffer) or not self._read_more():
                    self._advance(end)
                    return value

    def items(self) -> Iterator[tuple[int, Any]]:
        for _ in self._members("[", "]"):
            yield self._line, self.value()

    def lists(self) -> Iterator[tuple[str, Iterator[tuple[int, Any]]]]:
        """The key and items of each list in a file that is one object."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._expected("a key")
            key = self.value()
            self._take(":")
            if self.peek() == "[":
                items = self.items()
                yield key, items
                deque(items, maxlen=0)
            else:
                self.value()
        self.finish()

    def finish(self) -> None:
        if self.peek():
            fix = "If each line is a row, name the file .jsonl or set `format: jsonl`."
            raise refusal(self._source, self._line, "more follows the end of the JSON value", fix)

    def _members(self, opener: str, closer: str) -> Iterator[None]:
        """Stops at the start of each member, for the caller to read it."""
        self._take(opener)
        if self.peek() == closer:
            self._take(closer)
            return
        while True:
            self.peek()
            yield
            if self._take("," + closer) == closer:
                return

    def _take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            raise self._expected(" or ".join(map(repr, allowed)))
        self._at += 1
        return found

    def _expected(self, what: str) -> UsageError:
        found = repr(self.peek()) if self.peek() else "the end of the file"
        return refusal(self._source, self._line, f"not a JSON list: expected {what}, found {found}", _FIX)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that parsing a long value again stays linear."""
        held = len(self._buffer) - self._at
        room = limits.ROW_BYTES + CHUNK_CHARS - held
        if room <= 0:
            raise too_large(self._source, self._line)
        more = self._text.read(min(max(CHUNK_CHARS, held), room))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


_PARSE_ERRORS = (ValueError, RecursionError)


def plain_float(number: float) -> float | str | None:
    """JSON has no NaN, which marks a missing value, and no infinity."""
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else json.dumps(number)


class _JsonParser:
    """Parses JSON that people and their tools wrote.

    msgspec cannot do this job: it refuses NaN, lets a repeated key overwrite the first, and cannot stop
    after one value of a longer text.
    """

    def __init__(self) -> None:
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_object,
            parse_float=lambda text: number if math.isfinite(number := float(text)) else text,
            parse_constant=lambda text: plain_float(float(text)),
        )

    def value_at(self, text: str, start: int) -> tuple[Any, int]:
        """The value that begins at `start`, and where it ends. Raises one of _PARSE_ERRORS."""
        value, end = self._decoder.raw_decode(text, start)
        if text.find("\\u", start, end) >= 0:
            msgspec.json.encode(value)  # Refuses half a surrogate pair, which no server could be sent.
        return value, end


def _not_json(source: Source, line: int, error: Exception, fix: str) -> UsageError:
    if isinstance(error, json.JSONDecodeError):
        return refusal(source, line, f"not JSON: {error.msg.removesuffix(' at')}", fix)
    if isinstance(error, RecursionError):
        return refusal(source, line, "this value is nested too deeply", "Flatten it.")
    if isinstance(error, UnicodeError):
        return refusal(source, line, "a \\u escape is half of a character", "Complete it or remove it.")
    return refusal(source, line, str(error), "Correct this value.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key '{key}' is given twice in one object")
            seen.add(key)
    return result
