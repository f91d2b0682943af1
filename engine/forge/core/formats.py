"""The Protocols of file formats, and what tells text from other files."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct, json

from forge.core.errors import Problem, UsageError

Row = dict[str, Any]
"""Column names to JSON values."""

_SIGNATURES = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip file, such as .docx or .xlsx",
    b"\xd0\xcf\x11\xe0": "an Office file, such as .doc or .xls",
    b"\x1f\x8b": "a gzip file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"PAR1\x15": "a Parquet file",
    b"\x89PNG\r\n": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_SAMPLE_BYTES = 4096


class Source(Struct, frozen=True):
    """A file to read, and how."""

    path: Path
    name: str
    """What to call it in messages."""
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    allow_partial: bool = False
    """A document may have a note in place of a page that cannot be read."""


def refuse_binary(start: bytes, source: Source) -> None:
    """Raises UsageError unless a file that begins with `start` is text. Some encodings take any bytes."""
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            hint = "Give it the extension of its format, convert it to text, or leave it out."
            raise UsageError(Problem(f"this is {kind}, not text", source.name, hint=hint))
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return
    text = start[:_SAMPLE_BYTES].decode(source.encoding or "utf-8", "replace")
    # One random byte in twelve is a control character. Text has a stray one at most.
    if len(_CONTROL.findall(text.replace(source.delimiter or ",", ","))) > 4 + len(text) // 32:
        hint = "If it is UTF-16 text, save it as UTF-8, or set the input's `encoding` key."
        raise UsageError(Problem("this is a binary file, not text", source.name, 1, hint))


class Reader(Protocol):
    """Reads one format. Raises UsageError, with the line, for a file that is bad or ambiguous.

    If it has `text(source)`, its format is a document. Globs and `read` take that text, and a UsageError
    from it fails one row.
    """

    def rows(self, source: Source) -> Iterator[Row]:
        """The file's rows, as a stream."""

    def load(self, source: Source) -> Any:
        """The whole of a small file, for a pipeline's `files`."""


class RowFile(Struct, frozen=True):
    """Rows on disk as JSONL. They can be gone through any number of times."""

    path: Path

    def __iter__(self) -> Iterator[Row]:
        with self.path.open("rb") as lines:
            yield from map(json.decode, lines)


class Writer(Protocol):
    """Writes one format.

    If it has `check_input(rows)`, that may refuse a run's input before any call. If it has `unfit(row)`,
    that gives the reason for each column whose value the format cannot hold, and such a row fails.
    """

    def write(self, rows: RowFile, path: Path) -> None:
        """`path` is a temporary file, which the engine then moves into place."""
