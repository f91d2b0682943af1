"""What the readers share: errors that name a place, files as text, and lists as rows."""

import codecs
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, TextIO

from msgspec import json

from forge import Problem, Row, Source, UsageError, limits, missing_extra, refuse_binary

_ENCODING_HINT = (
    "Save it as UTF-8, or set the input's `encoding` key: cp1252 for most Windows files, "
    "utf-16 for 'Unicode text'."
)


def refusal(source: Source, line: int | None, cause: str, fix: str | None = None) -> UsageError:
    return UsageError(Problem(cause, source.name, line, fix))


def too_large(source: Source, line: int) -> UsageError:
    cause = f"this row is larger than the limit of {limits.ROW_BYTES // limits.MB} MB"
    return refusal(source, line, cause, "Split it, or look for a quote that is never closed.")


def check_unpacked(source: Source, size: int) -> None:
    """Refuses a small compressed file that would unpack to fill the memory."""
    if size > max(limits.UNPACKED_BYTES, limits.UNPACKED_RATIO * source.path.stat().st_size):
        cause = f"it unpacks to {size // limits.MB:,} MB, over {limits.UNPACKED_RATIO} times its size"
        raise refusal(source, None, cause, "Export it as CSV or JSONL.")


def unreadable(source: Source, error: OSError) -> UsageError:
    return refusal(source, None, f"cannot be read: {error.strerror or error}")


@contextmanager
def open_text(source: Source, newline: str | None = None) -> Iterator[TextIO]:
    encoding = source.encoding or "utf-8-sig"
    try:
        try:
            text = source.path.open(encoding=encoding, newline=newline)
        except LookupError:
            raise refusal(source, None, f"'{encoding}' is not an encoding", _ENCODING_HINT) from None
        with text:
            refuse_binary(bytes(text.buffer.read(io.DEFAULT_BUFFER_SIZE)), source)
            text.seek(0)
            start = text.read(2)
            if "\0" in start:
                raise refusal(source, 1, "the text starts with a zero byte", _ENCODING_HINT)
            text.seek(0)
            if start.startswith("\ufeff"):  # A named encoding, such as utf-8, leaves the BOM in.
                text.read(1)
            yield text
    except UnicodeError:
        cause = f"this line is not {source.encoding or 'UTF-8'} text"
        raise refusal(source, _undecodable_line(source, encoding), cause, _ENCODING_HINT) from None
    except OSError as error:
        raise unreadable(source, error) from None


def bounded_lines(text: TextIO, source: Source) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, limits.ROW_BYTES + 1), ""), 1):
        if len(line) > limits.ROW_BYTES:
            raise too_large(source, number)
        yield line


def filled_lines(source: Source) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    with open_text(source) as text:
        for number, line in enumerate(bounded_lines(text, source), 1):
            if not line.isspace():
                yield number, line.removesuffix("\n")


def _undecodable_line(source: Source, encoding: str) -> int:
    """A text file decodes ahead of its reader, so the line takes a second look."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    with source.path.open("rb") as file:
        for piece in iter(partial(file.readline, limits.MB), b""):
            try:
                line += decoder.decode(piece).count("\n")
            except UnicodeError:
                break
    return line


def rows_of(items: Iterable[tuple[int | None, Any]], source: Source) -> Iterator[Row]:
    """`items` are (line, value): all objects, or all text."""
    kind = None
    for line, item in items:
        if not isinstance(item, (dict, str)):
            shown = json.encode(item).decode()[:40]
            fix = 'Write {"column": value}, or put quotes around text.'
            raise refusal(source, line, f"a row must be an object or text, not {shown}", fix)
        kind = kind or type(item)
        if type(item) is not kind:
            fix = 'Make every row an object, or every row text. In YAML, quote text that holds ": ".'
            raise refusal(source, line, "the rows mix objects and bare text", fix)
        yield item if isinstance(item, dict) else {"text": item}


def only_list(keys: list[str], source: Source, line: int) -> str:
    """Which key of a wrapping object holds the rows, given the `keys` that hold lists."""
    if not keys:
        fix = "Put the rows in a list, even if there is only one."
        raise refusal(source, line, "the file is one object, not a list of rows", fix)
    if len(keys) > 1:
        cause = f"the file is an object with several lists ({', '.join(keys[:10])}); any could be the rows"
        raise refusal(source, line, cause, "Save the list of rows alone.")
    return keys[0]


def require(module: str, extra: str, purpose: str) -> Any:
    """An optional library. Asked for when a reader or writer is made, so a run fails before any call."""
    try:
        return import_module(module)
    except ImportError:
        raise missing_extra(extra, purpose) from None
