"""What CSV and xlsx share: finding a table's header, and laying nested rows out flat."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import json

from forge import Row, Source
from forge_plugins.formats.reading import refusal

SAMPLE_ROWS = 100
_TITLE_ROWS = 10
_NAME = re.compile(r"(?=.*[^\W\d_]).{1,80}(?<![.!])|#", re.DOTALL)
_NOTE = re.compile(r"#.*:|```")
_WORD = re.compile(r"[^\W\d][\w.-]*")
_TOTALS = {spell(word) for word in ("Total", "Totals", "Grand Total", "Sum") for spell in (str, str.upper)}


class RawRow(NamedTuple):
    """A row that is not blank. An empty cell is ''."""

    line: int
    cells: list[Any]
    after_blank: bool


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(map(_is_filled, cells))


def looks_like_header(raw: RawRow) -> bool:
    names = _filled(raw).values()
    return len(set(names)) == len(names) and all(_NAME.fullmatch(name) for name in names)


class Header:
    """The columns of a table, from its first rows."""

    def __init__(self, sample: Sequence[RawRow], source: Source) -> None:
        self._source = source
        position = _position(sample, source)
        self.line, self.cells, _ = sample[position]
        self.body = sample[position + 1 :]
        self._columns = _filled(sample[position])
        if 0 not in self._columns and any(_is_filled(raw.cells[0]) for raw in self.body):
            self._columns = {0: "column_1"} | self._columns  # pandas and R leave their index unnamed.
        self._names = list(self._columns.values())
        self.width = max(self._columns) + 1
        firsts = [str(raw.cells[0]) for raw in self.body if raw.cells[0] not in _TOTALS]
        self._is_numbered = self.width > 1 and bool(firsts) and all(map(str.isdigit, firsts))
        self._check_names()
        if position:
            message = "%s: the header is on line %d; what is above it was skipped as a title"
            logging.getLogger("forge").info(message, source.name, self.line)

    def row(self, line: int, cells: list[Any]) -> Row:
        """`cells` must reach the last named column."""
        # Files that were joined keep the BOM of each.
        has_bom = type(cells[0]) is str and cells[0].startswith("\ufeff")
        if (self.width > 1 and cells == self.cells) or (
            has_bom and [cells[0][1:].strip('"'), *cells[1:]] == self.cells
        ):
            raise refusal(self._source, line, "this row repeats the header", "Delete it.")
        if self._is_numbered and cells[0] in _TOTALS:
            raise refusal(self._source, line, "this row looks like a total, not data", "Delete it.")
        if len(cells) == len(self._names):
            return dict(zip(self._names, cells, strict=True))
        for index, cell in enumerate(cells):
            if index not in self._columns and _is_filled(cell):
                cause = f"column {index + 1} holds {str(cell)[:40]!r} but has no name on line {self.line}"
                fix = f"Name the column or clear the cell. If line {self.line} is a title, delete it."
                raise refusal(self._source, line, cause, fix)
        return {name: cells[index] for index, name in self._columns.items()}

    def _check_names(self) -> None:
        if _NOTE.match(self._names[0]):
            cause = f"{self._names[0][:40]!r} looks like a note, not a column's name"
            raise refusal(self._source, self.line, cause, "Delete the lines above the header.")
        places: dict[str, int] = {}
        for index, name in self._columns.items():
            if places.setdefault(name, index) != index:
                cause = f"columns {places[name] + 1} and {index + 1} are both named '{name}'"
                raise refusal(self._source, self.line, cause, "Rename one of them.")


def _position(sample: Sequence[RawRow], source: Source) -> int:
    """The header is the first row, unless a title sits above a row that names more columns."""
    filled = [_filled(raw) for raw in sample]
    used = {0}.union(*filled)
    covering = (index for index, cells in enumerate(filled[: _TITLE_ROWS + 1]) if used - {0} <= cells.keys())
    position = next(covering, 0)
    if 0 < position < len(sample) - 1 and looks_like_header(sample[position]):
        # One word straight above the table may be a header that lacks names.
        one_word = position == 1 and all(map(_WORD.fullmatch, filled[0].values()))
        lone_cells = not one_word and all(len(cells) == 1 for cells in filled[:position])
        set_apart = sample[position].after_blank and not any(
            each.after_blank for each in sample[position + 1 :]
        )
        if lone_cells or set_apart:
            return position
    if len(sample) > 2 and [each for each in sample[1:] if each.after_blank] == [sample[1]]:
        first, second = (all(map(_WORD.fullmatch, cells.values())) for cells in filled[:2])
        if second and not first:
            cause = f"either this line or line {sample[1].line} could be the header"
            fix = "If this line is a title, delete it. If it is the header, delete the blank row below it."
            raise refusal(source, sample[0].line, cause, fix)
    if used == {0} and len(sample) > 2:
        is_word = [_WORD.fullmatch(cells[0]) is not None for cells in filled]
        if is_word[1] and is_word.count(True) == 1:  # A lone word between a phrase and more phrases.
            cause = f"either this line or line {sample[1].line} could be the header"
            fix = "If this line is a title, delete it. If it is the header, make it one word."
            raise refusal(source, sample[0].line, cause, fix)
    return 0


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _filled(raw: RawRow) -> dict[int, str]:
    return {index: str(cell).strip() for index, cell in enumerate(raw.cells) if _is_filled(cell)}


# Nested rows as a flat table, for CSV and xlsx.

Cell = str | int | float | bool | None
KeyPath = tuple[str, ...]

MOST_FIELDS = 256
"""An object with more keys than this, over all rows, is a lookup table and is kept as JSON text."""


class FlatTable:
    """The header, then each row's cells."""

    def __init__(self, rows: Iterable[Row]) -> None:
        """`rows` is gone through more than once."""
        self._rows = rows
        self._columns: dict[str, _Column] = {}
        self.row_count = 0
        for row in map(_reduced, rows):
            self.row_count += 1
            _add(self._columns, row)
        if record := self._columns.pop("_forge", None):
            self._columns["_forge"] = record
            if matrix := record.fields.pop("matrix", None):
                record.fields["matrix"] = matrix
        self.header = _unique_names(list(_paths(self._columns, ())))

    def __iter__(self) -> Iterator[Sequence[Cell]]:
        if self.header:
            yield self.header
            for row in map(_reduced, self._rows):
                yield _cells(self._columns, row, [])


class _Column:
    """What the rows hold under one key."""

    def __init__(self) -> None:
        self.fields: dict[str, _Column] = {}
        self.has_values = False
        self.whole = False

    def add(self, value: Any) -> None:
        if not isinstance(value, dict):
            self.has_values = self.has_values or value is not None
        elif not self.whole:
            _add(self.fields, value)
            if len(self.fields) > MOST_FIELDS:
                self.fields, self.whole = {}, True

    @property
    def has_own_cell(self) -> bool:
        return self.has_values or not self.fields


def _add(columns: dict[str, _Column], values: Row) -> None:
    for key, value in values.items():
        if key not in columns:
            columns[key] = _Column()
        columns[key].add(value)


def _paths(columns: dict[str, _Column], parent: KeyPath) -> Iterator[KeyPath]:
    for key, column in columns.items():
        if column.has_own_cell:
            yield (*parent, key)
        yield from _paths(column.fields, (*parent, key))


def _cells(columns: dict[str, _Column], values: Row, cells: list[Cell]) -> list[Cell]:
    for key, column in columns.items():
        value: Any = values.get(key)
        fields: Row = {}
        if column.fields and isinstance(value, dict):
            value, fields = None, value
        if column.has_own_cell:
            cells.append(json.encode(value).decode() if isinstance(value, dict | list) else value)
        if column.fields:
            _cells(column.fields, fields, cells)
    return cells


def _unique_names(paths: list[KeyPath]) -> list[str]:
    """A column `a.b` keeps its name; the field `b` of an object `a` then becomes `a.b (2)`."""
    names: dict[KeyPath, str] = {}
    taken = set()
    for path in sorted(paths, key=len):
        name = plain = ".".join(path)
        count = 1
        while name in taken:
            count += 1
            name = f"{plain} ({count})"
        taken.add(name)
        names[path] = name
    return [names[path] for path in paths]


def _reduced(row: Row) -> Row:
    record = row.get("_forge")
    if not isinstance(record, dict):
        return row
    error = record.get("error") or {}
    parts = [str(error[key]) for key in ("step", "code", "message") if error.get(key)]
    kept = {key: record[key] for key in ("checks", "scores", "matrix") if record.get(key)}
    return row | {"_forge": {"status": record.get("status"), "error": ": ".join(parts) or None, **kept}}
