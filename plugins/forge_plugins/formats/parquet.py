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
from forge_plugins.formats.extras import require
from forge_plugins.formats.json_values import plain_float
from forge_plugins.formats.parquet_shape import JSON_MARK, Shape
from forge_plugins.formats.reading import check_unpacked, refusal, unreadable

_READ_ROWS = 256
_FEWEST_READ_ROWS = 8
_GROUP_BYTES = 4 * limits.MB


class _Parquet:
    def __init__(self) -> None:
        self._arrow = require("pyarrow", "parquet", "Parquet")
        self._parquet = require("pyarrow.parquet", "parquet", "Parquet")


class ParquetReader(_Parquet):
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
        if JSON_MARK.items() <= (field.metadata or {}).items():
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


class ParquetWriter(_Parquet):
    def write(self, rows: RowFile, path: Path) -> None:
        shape = Shape()
        for row in rows:
            shape.add(row)
        schema = self._arrow.schema(shape.fields(self._arrow))
        with path.open("wb") as stream, self._parquet.ParquetWriter(stream, schema) as file:
            for group in _groups(rows):
                file.write_table(self._arrow.Table.from_pylist(list(map(shape.stored, group)), schema))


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
        if size >= _GROUP_BYTES:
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
