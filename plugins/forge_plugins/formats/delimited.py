"""CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from msgspec import json

from forge import Row, RowFile, Source, UsageError, limits
from forge_plugins.formats.reading import bounded_lines, open_text, refusal, too_large
from forge_plugins.formats.tables import (
    SAMPLE_ROWS,
    Cell,
    FlatTable,
    Header,
    RawRow,
    is_blank,
    looks_like_header,
)

_SAMPLE_CHARS = 256 * 1024
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?', re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-([0-9]++\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class DelimitedReader:
    def __init__(self, usual_delimiter: str) -> None:
        self._usual = usual_delimiter

    def rows(self, source: Source) -> Iterator[Row]:
        # The csv module has one limit for the whole process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        with open_text(source, newline="") as text:
            lines = bounded_lines(text, source)
            start = _first_lines(lines)
            declared = _SEP_LINE.fullmatch(start[0]) if start else None
            if declared:
                start[0] = "\n"
            named = source.delimiter or (declared and declared[1])
            delimiter = (
                _named_delimiter(named, source) if named else _find_delimiter(start, self._usual, source)
            )
            raw_rows = _raw_rows(chain(start, lines), delimiter, _is_spaced(start, delimiter), source)
            yield from _rows(raw_rows, len(start), source)

    def load(self, source: Source) -> list[Row]:
        return list(self.rows(source))


class DelimitedWriter:
    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter

    def write(self, rows: RowFile, path: Path) -> None:
        # Without the BOM, Excel reads the file in the system's code page.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=self._delimiter)
            writer.writerows(map(_inert, cells) for cells in FlatTable(rows))


csv_reader, tsv_reader = partial(DelimitedReader, ","), partial(DelimitedReader, "\t")
csv_writer, tsv_writer = partial(DelimitedWriter, ","), partial(DelimitedWriter, "\t")


def _first_lines(lines: Iterator[str]) -> list[str]:
    start, size = [], 0
    for line in lines:
        start.append(line)
        size += len(line)
        if size > _SAMPLE_CHARS and len(start) > 2:
            break
    return start


def _raw_rows(lines: Iterable[str], delimiter: str, spaced: bool, source: Source) -> Iterator[RawRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line, after_blank = 1, False
    try:
        for cells in reader:
            blank = not "".join(cells).strip()
            if not blank:
                yield RawRow(line, cells, after_blank)
            line, after_blank = reader.line_num + 1, blank
    except csv.Error as error:
        raise _bad_quote(str(error), source, line) from None


def _bad_quote(error: str, source: Source, line: int) -> UsageError:
    if "field limit" in error:
        return too_large(source, line)
    fault = "is never closed" if "end of data" in error else "is not closed at the end of its cell"
    fix = 'Put quotes around the whole cell and double those inside it: "say ""hi""".'
    return refusal(source, line, f"a quote that opens in this row {fault}", fix)


def _rows(raw_rows: Iterator[RawRow], lines_held: int, source: Source) -> Iterator[Row]:
    sample = list(islice(raw_rows, min(SAMPLE_ROWS, lines_held)))
    if not sample:
        return
    header = Header(sample, source)
    # Empty cells past the last column are padding if the file has them throughout. In one row
    # alone, they may have been pushed there by an unquoted delimiter.
    widths = {header.width, len(header.cells), max(header.width, _usual_width(r.cells for r in header.body))}
    for line, cells, _ in chain(header.body, raw_rows):
        if len(cells) not in widths:
            cause = (
                f"this row has {len(cells)} cells, but the header on line {header.line} has {header.width}"
            )
            fix = "Give each row one cell a column, and quote cells that hold the delimiter or a line break."
            raise refusal(source, line, cause, fix)
        yield header.row(line, cells)


def _inert(cell: Cell) -> str:
    """The cell as text that a spreadsheet will not run as a formula."""
    if not isinstance(cell, str):
        return "" if cell is None else json.encode(cell).decode()
    if cell.startswith(_FORMULA_STARTS) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


# Works out what separates the cells of a CSV file, from its first lines.

_ONE_COLUMN = "\ud800"
"""A delimiter that decoded text never holds."""
_CANDIDATES = ",;\t|"
_QUOTED = re.compile(r'"[^"]*"')
_SPELLINGS = {"tab": "\t", "\\t": "\t"}

_Table = list[list[str]]


def _named_delimiter(name: str, source: Source) -> str:
    delimiter = _SPELLINGS.get(name, name)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise refusal(source, None, f"{name!r} cannot be a delimiter", 'Give one character, such as ";".')
    return delimiter


def _find_delimiter(lines: Sequence[str], usual: str, source: Source) -> str:
    tables = {each: _split(lines, each) for each in dict.fromkeys(usual + _CANDIDATES)}
    fits = {each: _fit(table) for each, table in tables.items() if any(len(row) > 1 for row in table)}
    if not fits:
        return _ONE_COLUMN
    best = max(fits, key=fits.__getitem__)
    rivals = [each for each in fits if fits[each] == fits[best] == (True, 1)]
    if len(rivals) > 1 and best != "\t":
        cause = f"both {rivals[0]!r} and {rivals[1]!r} split every line evenly"
        raise refusal(source, 1, cause, "Set the input's `delimiter` key to the right one.")
    if len(tables[best][0]) > 1 or _is_titled_table(tables[best], best, source):
        return best
    return next((each for each in fits if len(tables[each][0]) > 1), _ONE_COLUMN)


def _is_spaced(lines: Sequence[str], delimiter: str) -> bool:
    """Whether the file is typed as `a, b, c`, so that the spaces belong to no cell."""
    table = _split(_QUOTED.sub("", "".join(lines)).splitlines(), delimiter)
    cells = [cell for row in table for cell in row[1:] if cell]
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


def _usual_width(rows: Iterable[Sequence[str]]) -> int:
    return next((width for width, _ in Counter(map(len, rows)).most_common(1)), 0)


def _split(lines: Sequence[str], delimiter: str) -> _Table:
    rows = (row for row in csv.reader(lines, delimiter=delimiter) if not is_blank(row))
    try:
        return list(islice(rows, SAMPLE_ROWS))
    except csv.Error:
        return []


def _fit(table: _Table) -> tuple[bool, float]:
    """Whether the first line has the width of most, and the share of lines that split evenly."""
    width = _usual_width(row for row in table if len(row) > 1)
    share = sum(len(row) == width for row in table) / len(table)
    return len(table[0]) == width and share > 0.5, share


def _is_titled_table(table: _Table, delimiter: str, source: Source) -> bool:
    """Under a first line of one cell: a table, or one column whose text holds the delimiter?"""
    start = next(index for index, row in enumerate(table) if len(row) > 1)
    header, *body = table[start:]
    even = sum(len(row) == len(header) for row in body)
    prose = all(cell.startswith(" ") for cell in header[1:] if cell)
    tabular = not prose and looks_like_header(RawRow(0, header, False)) and even * 2 > len(body)
    one_word = start == 1 and " " not in table[0][0].strip()
    if tabular and not one_word:
        return True
    if not tabular and (start > 1 or even < len(body) or (prose and (one_word or not body))):
        return False
    cause = f"the first line has one cell, but the lines below have {len(header)}, split by {delimiter!r}"
    fix = "Delete the line if it is a title, or name every column. If this is one column, quote its cells."
    raise refusal(source, 1, cause, fix)
