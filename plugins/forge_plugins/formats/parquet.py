"""Parquet, a batch at a time."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from msgspec import json, to_builtins

from forge import Row, RowFile, Source, limits
from forge_plugins.formats.json import plain_float
from forge_plugins.formats.reading import check_unpacked, refusal, require, unreadable
from forge_plugins.formats.tables import MOST_FIELDS

_READ_ROWS = 256
_FEWEST_READ_ROWS = 8
GROUP_BYTES = 4 * limits.MB


class ParquetReader:
    def __init__(self) -> None:
        self._arrow, self._parquet = _libraries()

    def rows(self, source: Source) -> Iterator[Row]:
        try:
            with (
                source.path.open("rb") as stream,
                self._parquet.ParquetFile(stream, buffer_size=limits.MB, pre_buffer=False) as file,
            ):
                for name, count in Counter(file.schema_arrow.names).items():
                    if count > 1:
                        raise refusal(source, None, f"{count} columns are named '{name}'", "Rename them.")
                for batch in file.iter_batches(_batch_rows(file.metadata, source), use_threads=False):
                    names, columns = (
                        batch.schema.names,
                        map(self._values, batch.schema, batch.columns, strict=True),
                    )
                    yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        except (self._arrow.ArrowException, ValueError, OverflowError) as error:
            fix = "Check that the file is whole, or export it as JSONL."
            raise refusal(source, None, f"cannot be read as Parquet: {error}", fix) from None
        except OSError as error:
            raise unreadable(source, error) from None

    def load(self, source: Source) -> list[Row]:
        return list(self.rows(source))

    def _values(self, field: Any, column: Any) -> list[Any]:
        if self._arrow.types.is_timestamp(field.type) and field.type.unit == "ns":
            # Python's datetime stops at microseconds.
            texts = column.cast(self._arrow.string()).to_pylist()
            return [text and text.replace(" ", "T").replace(".000000000", "") for text in texts]
        return list(map(self._converter(field), column.to_pylist()))

    def _converter(self, field: Any) -> Callable[[Any], Any]:
        convert = self._present_converter(field)
        return lambda value: None if value is None else convert(value)

    def _present_converter(self, field: Any) -> Callable[[Any], Any]:
        kind, types = field.type, self._arrow.types
        if _JSON_MARK.items() <= (field.metadata or {}).items():
            return json.decode
        if types.is_struct(kind):
            fields = {child.name: self._converter(child) for child in kind}
            return lambda value: {name: convert(value[name]) for name, convert in fields.items()}
        if types.is_map(kind):
            item = self._converter(kind.item_field)
            return lambda pairs: {str(_plain(key)): item(value) for key, value in pairs}
        if hasattr(kind, "value_field"):
            element = self._converter(kind.value_field)
            return lambda values: list(map(element, values))
        return _plain


class ParquetWriter:
    def __init__(self) -> None:
        self._arrow, self._parquet = _libraries()

    def write(self, rows: RowFile, path: Path) -> None:
        shape = _Shape()
        for row in rows:
            shape.add(row)
        schema = self._arrow.schema(shape.fields(self._arrow))
        with path.open("wb") as stream, self._parquet.ParquetWriter(stream, schema) as file:
            for group in _groups(rows):
                file.write_table(self._arrow.Table.from_pylist(list(map(shape.stored, group)), schema))


def _libraries() -> tuple[Any, Any]:
    return require("pyarrow", "parquet", "Parquet"), require("pyarrow.parquet", "parquet", "Parquet")


def _batch_rows(metadata: Any, source: Source) -> int:
    """A value may be stored once for many rows, so any one row can be as large as its whole group."""
    largest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        values = sum(group.column(index).num_values for index in range(group.num_columns))
        check_unpacked(source, group.total_byte_size)
        if group.num_rows and max(values, group.total_byte_size) > group.num_rows * limits.ROW_BYTES:
            raise refusal(source, None, f"a row is larger than {limits.ROW_BYTES // limits.MB} MB")
        largest = max(largest, group.total_byte_size)
    return min(_READ_ROWS, max(_FEWEST_READ_ROWS, limits.UNPACKED_BYTES // largest))


def _groups(rows: RowFile) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(json.encode(row))
        if size >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return plain_float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return to_builtins(value)
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bytes):
        try:
            return value.decode()  # Hive and Impala store text as bare bytes.
        except UnicodeDecodeError:
            return b64encode(value).decode()
    if isinstance(value, list):
        return list(map(_plain, value))
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else str(value)


# Finds a Parquet type that holds every value of a column without loss.

_JSON_MARK = {b"forge.encoding": b"json"}
"""Field metadata: the values fit no one type, so each is stored as JSON text."""

_DEEPEST = 24
_SCALARS = {bool: "bool", int: "int64", float: "double", str: "string"}


class _Shape:
    """What has been seen at one place in the rows."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kind: type | None = None
        self._mixed = False
        self._largest_integer = 0
        self._children: dict[str, _Shape] = {}

    def add(self, value: Any) -> None:
        if value is None or self._mixed:
            return
        kind = type(value)
        if kind is int:
            self._largest_integer = max(self._largest_integer, abs(value))
        if self._kind in (None, kind):
            self._kind = kind
        elif {self._kind, kind} == {int, float}:
            self._kind = float
        else:
            self._mixed = True
        if self._depth > _DEEPEST or self._largest_integer >= (2**53 if self._kind is float else 2**63):
            self._mixed = True
        elif kind is dict:
            for key, item in value.items():
                self._child(key).add(item)
            self._mixed |= self._depth > 0 and len(self._children) > MOST_FIELDS
        elif kind is list:
            element = self._child("element")
            for item in value:
                element.add(item)

    def fields(self, arrow: Any) -> list[Any]:
        return [child._field(arrow, name) for name, child in self._children.items()]

    def stored(self, value: Any) -> Any:
        if value is None:
            return None
        if self._is_json:
            return json.encode(value).decode()
        if self._kind is dict:
            return {key: self._children[key].stored(item) for key, item in value.items()}
        return list(map(self._children["element"].stored, value)) if self._kind is list else value

    @property
    def _is_json(self) -> bool:
        # Parquet has no struct without fields.
        return self._mixed or (self._kind is dict and self._depth > 0 and not self._children)

    def _child(self, name: str) -> _Shape:
        if name not in self._children:
            self._children[name] = _Shape(self._depth + 1)
        return self._children[name]

    def _field(self, arrow: Any, name: str) -> Any:
        if self._is_json:
            return arrow.field(name, arrow.string(), metadata=_JSON_MARK)
        if self._kind is dict:
            return arrow.field(name, arrow.struct(self.fields(arrow)))
        if self._kind is list:
            return arrow.field(name, arrow.list_(*self.fields(arrow)))
        return arrow.field(name, arrow.type_for_alias(_SCALARS[self._kind or str]))
