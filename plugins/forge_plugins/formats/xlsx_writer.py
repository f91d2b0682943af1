"""Excel workbooks as output."""

import re
import shutil
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from msgspec import json

from forge import Row, RowFile, SetupError
from forge_plugins.formats.extras import require
from forge_plugins.formats.flat import Cell, FlatTable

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
