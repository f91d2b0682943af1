"""Nested rows as a flat table, for CSV and xlsx."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import json

from forge import Row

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
    kept = {key: record[key] for key in ("checks", "matrix") if record.get(key)}
    return row | {"_forge": {"status": record.get("status"), "error": ": ".join(parts) or None, **kept}}
