"""Excel workbooks, as input and as output."""

import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import date, datetime, time, timedelta
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from msgspec import json, to_builtins

from forge import Row, RowFile, SetupError, Source, UsageError, limits, suggest
from forge_plugins.formats.reading import check_unpacked, refusal, require, unreadable
from forge_plugins.formats.tables import SAMPLE_ROWS, Cell, FlatTable, Header, RawRow, is_blank

_ESCAPE = re.compile(r"_x(?![dD][89a-fA-F])([0-9a-fA-F]{4})_")
_DIGIT_MASK = re.compile(r"[A-Za-z -]*0[0 -]*0")
_QUOTING = re.compile(r'[\\"]|;.*')
_NEVER_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')


class XlsxReader:
    def __init__(self) -> None:
        self._openpyxl = require("openpyxl", "xlsx", "Reading .xlsx")

    def rows(self, source: Source) -> Iterator[Row]:
        try:
            with ExitStack() as opened:
                raw_rows = _Workbook(self._openpyxl, source, opened).raw_rows()
                if sample := list(islice(raw_rows, SAMPLE_ROWS)):
                    header = Header(sample, source)
                    for line, cells, _ in chain(header.body, raw_rows):
                        yield header.row(line, cells + [""] * (header.width - len(cells)))
        except UsageError:
            raise
        except OSError as error:
            raise unreadable(source, error) from None
        except Exception as error:  # openpyxl has no error of its own for a damaged file.
            fix = "Save it from the spreadsheet as .xlsx, with no password."
            raise refusal(source, None, f"not an .xlsx workbook: {error}", fix) from None

    def load(self, source: Source) -> list[Row]:
        return list(self.rows(source))


class _Workbook:
    def __init__(self, openpyxl: Any, source: Source, opened: ExitStack) -> None:
        self._openpyxl = openpyxl
        self._source = source
        self._opened = opened
        self._formula_row: tuple[int, tuple[Any, ...]] = (0, ())
        with ZipFile(source.path) as archive:
            check_unpacked(source, sum(part.file_size for part in archive.infolist()))
            self._sheet = _choose_sheet(self._open(values=True), source)
            parts = (name for name in archive.namelist() if name.endswith("workbook.xml"))
            # Libraries that cannot calculate store 0 as each result, and ask Excel to do it on opening.
            self._zero_is_placeholder = any(_NEVER_CALCULATED.search(archive.read(name)) for name in parts)
            _restore_escapes(self._sheet, archive)

    def raw_rows(self) -> Iterator[RawRow]:
        after_blank = False
        merges = MergedCells(self._sheet)
        for line, row in enumerate(_rows(self._sheet), 1):
            for cell in row:
                if self._may_lack_result(cell) and self._is_formula(line, cell.column):
                    cause = f"the formula in {cell.coordinate} has never been calculated"
                    fix = "Open the file in a spreadsheet and save it, which stores the results."
                    raise refusal(self._source, line, cause, fix)
            cells = [_value(cell) for cell in row]
            while cells and cells[-1] == "":
                cells.pop()
            blank = is_blank(cells)
            if not blank:
                merges.fill(line, cells)
                yield RawRow(line, cells, after_blank)
            after_blank = blank

    def _may_lack_result(self, cell: Any) -> bool:
        if cell.data_type != "n" or not hasattr(cell, "column"):
            return False
        return cell.value is None or (self._zero_is_placeholder and cell.value == 0)

    def _is_formula(self, line: int, column: int) -> bool:
        while self._formula_row[0] < line:
            self._formula_row = next(self._formula_rows)
        return bool(self._formula_row[1][column - 1].data_type == "f")

    @cached_property
    def _formula_rows(self) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """openpyxl shows either results or formulas, so the formulas take a second reading."""
        return enumerate(_rows(self._open(values=False)[self._sheet.title]), 1)

    def _open(self, values: bool) -> Any:
        file = self._opened.enter_context(self._source.path.open("rb"))
        with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
            book = self._openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)
        return self._opened.enter_context(closing(book))


def _choose_sheet(book: Any, source: Source) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if source.sheet is not None:
        if source.sheet not in sheets:
            hint = suggest(source.sheet, sheets, "sheets")
            raise refusal(source, None, f"there is no sheet '{source.sheet}'", hint)
        return sheets[source.sheet]
    in_use = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible" and _has_data(sheet)]
    if len(in_use) > 1:
        cause = f"several sheets hold data: {', '.join(in_use)}"
        raise refusal(source, None, cause, "Name one with the input's `sheet` key.")
    return sheets[in_use[0]] if in_use else book.active


def _restore_escapes(sheet: Any, archive: ZipFile) -> None:
    """openpyxl drops the escape that marks a typed `_x0041_`, which would then be read as `A`."""
    for name in archive.namelist():
        if name.endswith("sharedStrings.xml") and b"x005F_" in (xml := archive.read(name)):
            sheet._shared_strings = [
                "".join(text.text or "" for text in item.findall("{*}t") + item.findall("{*}r/{*}t"))
                for item in ElementTree.fromstring(xml).iterfind("{*}si")
            ]


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs record too small a size, which would drop cells.
    rows = sheet.iter_rows()
    yield from islice(rows, MAX_ROWS)
    if next(rows, None) is not None:
        raise ValueError(f"a sheet has more than {MAX_ROWS:,} rows")


def _has_data(sheet: Any) -> bool:
    return any(cell.value is not None for row in _rows(sheet) for cell in row)


def _value(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return to_builtins(value)
    if not isinstance(value, bool) and value >= 0 and value % 1 == 0:
        mask = _QUOTING.sub("", cell.number_format)
        if _DIGIT_MASK.fullmatch(mask):
            return _masked(int(value), mask)
    return value


def _masked(number: int, mask: str) -> str:
    """An identifier as the sheet shows it: 7 under the format 000 is 007."""
    places = mask.count("0")
    digits = str(number).zfill(places)
    overflow = len(digits) - places + 1
    return mask.replace("0", "{}").format(digits[:overflow], *digits[overflow:])


# Cells merged down a column. The file keeps their value in the top row alone.

_MERGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)([0-9]+):[A-Z]+([0-9]+)"')


class MergedCells:
    def __init__(self, sheet: Any) -> None:
        self._starts: dict[int, dict[int, int]] = defaultdict(dict)
        self._open: dict[int, tuple[int, Any]] = {}
        for letters, first, last in _ranges(sheet):
            self._starts[int(first)][_index(letters)] = int(last)

    def fill(self, line: int, cells: list[Any]) -> None:
        """Call with each row in turn."""
        self._open = {index: merge for index, merge in self._open.items() if merge[0] >= line}
        for index, (_, value) in self._open.items():
            cells.extend([""] * (index + 1 - len(cells)))
            cells[index] = value
        for index, last in self._starts.pop(line, {}).items():
            if index < len(cells):
                self._open[index] = last, cells[index]


def _ranges(sheet: Any) -> Iterator[tuple[bytes, bytes, bytes]]:
    """The merges are listed after the rows, and openpyxl's streaming reader leaves them out."""
    with sheet._get_source() as xml:
        tail = b""
        while chunk := xml.read(limits.MB):
            yield from _MERGE.findall(tail + chunk)
            tail = chunk[-100:]


def _index(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = number * 26 + letter - ord("A") + 1
    return number - 1


# Excel workbooks as output.

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767
_EXACT_BELOW = 10**15
_FIXED_TIME = datetime(1980, 1, 1)
# What XML cannot carry, and an underscore that would read as the start of such an escape.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4})")


class XlsxWriter:
    def __init__(self) -> None:
        self._openpyxl = require("openpyxl", "xlsx", "Writing .xlsx")

    def check_input(self, rows: RowFile) -> None:
        _check_fit(FlatTable(rows))

    def unfit(self, row: Row) -> dict[str, str]:
        if len(json.encode(row)) <= MAX_CELL_LENGTH:
            return {}
        return {
            column: _too_much(f"'{name[:80]}' has {length:,} characters", MAX_CELL_LENGTH)
            for column, value in row.items()
            for _, name, length in _long_cells(FlatTable([{column: value}]))
        }

    def write(self, rows: RowFile, path: Path) -> None:
        table = FlatTable(rows)
        _check_fit(table)
        book = self._openpyxl.Workbook(write_only=True)
        book.properties.creator = "forge"
        book.properties.created = book.properties.modified = _FIXED_TIME
        sheet = book.create_sheet("rows")
        sheet.freeze_panes = "A2"
        for cells in table:
            sheet.append([self._cell(sheet, cell) for cell in cells])
        with TemporaryFile() as draft:
            # Workbook.save would stamp the current time.
            self._openpyxl.writer.excel.ExcelWriter(book, ZipFile(draft, "w")).save()
            _pack_undated(draft, path)

    def _cell(self, sheet: Any, value: Cell) -> Any:
        if value is None or isinstance(value, bool):
            return value
        is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_BELOW)
        cell = self._openpyxl.cell.WriteOnlyCell(sheet)
        # The public setter would cut long text, round floats and take '=...' for a formula.
        cell._value = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
        cell.data_type = "n" if is_number else "s"
        return cell


def _check_fit(table: FlatTable) -> None:
    if table.row_count >= MAX_ROWS:
        raise SetupError(_too_much(f"there are {table.row_count:,} rows", MAX_ROWS - 1))
    if len(table.header) > MAX_COLUMNS:
        raise SetupError(_too_much(f"there are {len(table.header):,} columns", MAX_COLUMNS))
    for number, name, length in _long_cells(table):
        found = f"'{name[:80]}' in row {number} has {length:,} characters"
        raise SetupError(_too_much(found, MAX_CELL_LENGTH))


def _long_cells(table: FlatTable) -> Iterator[tuple[int, str, int]]:
    """The row, column and length of each."""
    for number, cells in enumerate(table):
        for name, cell in zip(table.header, cells, strict=True):
            # Excel counts UTF-16 units, so an emoji is two.
            if isinstance(cell, str) and (length := len(cell.encode("utf-16-le")) // 2) > MAX_CELL_LENGTH:
                yield number, name, length


def _too_much(found: str, limit: int) -> str:
    return f"{found}, and .xlsx holds at most {limit:,}. Write .jsonl, .csv or .parquet instead."


def _pack_undated(draft: IO[bytes], path: Path) -> None:
    with ZipFile(draft) as parts, ZipFile(path, "w") as archive:
        for part in parts.infolist():
            entry = ZipInfo(part.filename)
            entry.compress_type, entry.file_size = ZIP_DEFLATED, part.file_size
            with parts.open(part) as content, archive.open(entry, "w") as packed:
                shutil.copyfileobj(content, packed)
