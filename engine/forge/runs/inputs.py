"""Reads the whole input, checks it and copies it, so that the run cannot meet a bad or changed row."""

import glob
import os
import re
import shutil
import sqlite3
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field, json

from forge.core import limits
from forge.core.compression import UnpackingReader, compression_by_content, format_of
from forge.core.errors import NoRowsLeft, Problem, SetupError, UsageError, suggest
from forge.core.formats import Row, RowFile, Source
from forge.core.summary import RowFlow
from forge.core.values import digest, is_too_deep
from forge.pipeline.config import Config, check_exists, reader_for
from forge.pipeline.model import InputSpec, Pipeline
from forge.pipeline.names import columns_for
from forge.pipeline.reshaping import ROWS
from forge.pipeline.texts import TextReaders
from forge.runs.datasets import SCHEME, Dataset
from forge.runs.reshape import EARLIER_ERROR, Numbered, Reshaper, no_rows_left
from forge.store.scratch import Occurrences
from forge.templating.values import plain

_TABLES = {"csv", "tsv", "jsonl", "ndjson", "json", "parquet", "xlsx"}


class CheckedInput(Struct):
    rows: RowFile
    count: int
    columns: list[str]
    key: str | None
    is_whole: bool
    """No row was left out by a limit or a sample."""
    exploded_from: array[int]
    """For each row that `explode` made, the number of the row that it came from."""
    flow: RowFlow = field(default_factory=RowFlow)
    counts: list[int] | None = None
    """In a later phase, where one combination's rows follow another's: how many each has."""


class InputCopy:
    def __init__(self, path: Path) -> None:
        self.rows = RowFile(path)
        self.columns: dict[str, Any] = {}
        self.exploded_from = array("I")
        self._file = path.open("wb")

    def add(self, rows: Iterable[Numbered], *, are_exploded: bool) -> int:
        """Gives how many there were."""
        count, encode = 0, json.Encoder().encode
        try:
            for source, row in rows:
                line = encode(row)
                count += 1
                if len(line) > limits.ROW_BYTES:
                    raise UsageError(f"row {count} is larger than {limits.ROW_BYTES // limits.MB} MB")
                if line.count(b"{") + line.count(b"[") > limits.JSON_DEPTH and is_too_deep(row):
                    raise UsageError(f"row {count} is nested more than {limits.JSON_DEPTH} deep")
                self.columns.update(row)
                self._file.write(line + b"\n")
                if are_exploded:
                    self.exploded_from.append(source)
        except UnicodeEncodeError:
            raise UsageError(f"row {count + 1} holds half of a surrogate pair, which is not text") from None
        return count

    def close(self) -> None:
        self._file.close()


def check_input(spec: InputSpec, pipeline: Pipeline, scratch: Path, limit: int | None) -> CheckedInput:
    reshaping, flow = spec.reshaping, RowFlow()
    reshaper = Reshaper(reshaping, pipeline.functions, pipeline.constants, flow, pipeline.names)
    try:
        with closing(InputCopy(scratch / "input.jsonl")) as copy:
            rows = enumerate(map(_without_bookkeeping, read_rows(spec, pipeline, scratch)), 1)
            are_exploded = bool(reshaping.explode) and reshaping.group_by is None
            count = copy.add(islice(reshaper.reshaped(rows), limit), are_exploded=are_exploded)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    except sqlite3.Error as error:
        raise SetupError(f"cannot reshape the rows in the temporary folder: {error}") from None
    if not count and flow.dropped.keys() - {"explode"}:
        raise NoRowsLeft(f"input: {no_rows_left(flow)}")
    if not count:
        raise UsageError(f"{'the input' if spec.path in (None, '-') else spec.path} has no rows")
    file, columns = copy.rows, copy.columns
    columns.pop(EARLIER_ERROR, None)
    key = _checked_key(spec.key, file, list(columns), are_exploded=are_exploded) if spec.key else None
    return CheckedInput(
        file, count, list(columns), key, limit is None or count < limit, copy.exploded_from, flow
    )


def _without_bookkeeping(row: Row) -> Row:
    """forge's own output is read without `_forge`, but a row that was not ok stays failed."""
    if "_forge.status" in row:
        flat = {column: row.pop(column) for column in list(row) if column.startswith("_forge.")}
        row["_forge"] = {"status": flat["_forge.status"], "error": {"message": flat.get("_forge.error")}}
    if "_forge" in row:
        earlier = row.pop("_forge")
        if isinstance(earlier, UsageError):
            return row | {EARLIER_ERROR: {"step": "input", "code": "STEP", "message": str(earlier)}}
        if isinstance(earlier, dict) and "shard" in earlier:
            raise UsageError("the input is one shard of a job; join the shards with `forge merge` first")
        if not isinstance(earlier, dict) or "status" not in earlier:
            raise UsageError("the input has a column '_forge', which is forge's own; rename it")
        if earlier["status"] != "ok":
            error = earlier["error"] if isinstance(earlier.get("error"), dict) else {}
            message = f"{earlier['status']} in the run that made the input: {error.get('message')}"
            row[EARLIER_ERROR] = {
                "step": error.get("step"),
                "code": error.get("code", "STEP"),
                "message": message,
            }
    return row


def _checked_key(name: str, rows: RowFile, columns: list[str], *, are_exploded: bool) -> str:
    found = columns_for(name, columns)
    if len(found) != 1:
        raise UsageError(Problem(f"the key '{name}' is not a column", hint=suggest(name, columns, "columns")))
    with closing(Occurrences()) as seen:
        for number, row in enumerate(rows, 1):
            value = row.get(found[0])
            if value in (None, "") and EARLIER_ERROR not in row:
                raise UsageError(f"row {number} has no {found[0]}, which is the key")
            if value not in (None, "") and seen.count(digest(value)) > 1:
                message = f"row {number} repeats the key {found[0]} = {value!r}"
                if are_exploded:
                    hint = "Leave out `key`, so that rows are told apart by all their columns."
                    raise UsageError(Problem(f"after explode, {message}", hint=hint))
                raise UsageError(message)
    return found[0]


def input_files(spec: InputSpec) -> list[Path]:
    if spec.path is None or spec.path == "-" or spec.path.startswith(SCHEME):
        return []
    return [spec.folder / name for name in _matches(spec)] if _is_glob(spec) else [spec.folder / spec.path]


def read_rows(spec: InputSpec, pipeline: Pipeline, scratch: Path) -> Iterator[Row]:
    if spec.rows is not None:
        return _given_rows(spec)
    if spec.path is None:
        raise UsageError(Problem("there is no input", hint="Give input a path, or pass -i."))
    if spec.path.startswith(SCHEME):
        return _dataset_rows(Dataset(spec.path), spec, pipeline)
    if _is_glob(spec) and spec.format:
        return _rows_in(((str(file), file) for file in input_files(spec)), spec, pipeline)
    if _is_glob(spec):
        if spec.delimiter or spec.sheet:
            hint = "Set `format` to read the rows of each file."
            raise UsageError(
                Problem("this glob gives a row for each file, with no delimiter or sheet", hint=hint)
            )
        return _file_rows(spec, pipeline.config, with_text=_reads_text(pipeline))
    if spec.path == "-":
        path, name = scratch / "stdin.jsonl", "standard input"
        with path.open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        path = path.rename(path.with_name(path.name + compression_by_content(path)))
    else:
        path = spec.folder / spec.path
        name = str(path)
        check_exists(path)
    return _rows_in([(name, path)], spec, pipeline)


def _dataset_rows(dataset: Dataset, spec: InputSpec, pipeline: Pipeline) -> Iterator[Row]:
    """A glob of tables needs no `format` here, since DuckDB's addresses come without one."""
    if spec.format or not dataset.is_glob or all(format_of(Path(each)) in _TABLES for each in dataset.names):
        return _rows_in(dataset.files(), spec, pipeline)
    readers = TextReaders(pipeline.config.plugins)
    return (
        {"path": name} | _text_row(readers.of(file), _source(file, name, spec, pipeline.config))
        for name, file in dataset.files()
    )


def _rows_in(files: Iterable[tuple[str, Path]], spec: InputSpec, pipeline: Pipeline) -> Iterator[Row]:
    """Each file comes after its name in messages."""
    readers: dict[str, UnpackingReader] = {}
    for name, path in files:
        if (format := spec.format or format_of(path)) not in readers:
            readers[format] = reader_for(Path(name), pipeline.config.plugins, format)
        reader, source = readers[format], _source(path, name, spec, pipeline.config)
        yield from [_text_row(reader, source)] if reader.is_document else reader.rows(source)


def _source(path: Path, name: str, spec: InputSpec, config: Config) -> Source:
    return Source(path, name, spec.encoding, spec.delimiter, spec.sheet, config.allows_partial_documents)


def _text_row(reader: UnpackingReader, source: Source) -> Row:
    """A document that cannot be read fails its own row. Any other bad file stops the run."""
    try:
        return {"text": reader.text(source)}
    except UsageError as error:
        if not reader.is_document:
            raise
        return {"text": None, "_forge": error}


def _given_rows(spec: InputSpec) -> Iterator[Row]:
    for number, row in enumerate(spec.rows, 1):
        try:
            if not isinstance(row, Mapping):
                raise TypeError(f"a row is a dict of columns, not a {type(row).__name__}")
            yield plain(msgspec.to_builtins(dict(row)))
        except (TypeError, ValueError) as error:
            raise UsageError(f"row {number}: {error}") from None


def _is_glob(spec: InputSpec) -> bool:
    return spec.path is not None and glob.has_magic(spec.path) and not os.path.exists(spec.folder / spec.path)


def _matches(spec: InputSpec) -> list[str]:
    found = glob.glob(spec.path or "", root_dir=spec.folder, recursive=True)
    found = [
        name for name in found if not Path(name).name.startswith("~$")
    ]  # Office's locks, which it hides.
    names = sorted(Path(name).as_posix() for name in found if (spec.folder / name).is_file())
    if not names:
        raise UsageError(f"no file matches {spec.folder / (spec.path or '')}")
    return names


def _reads_text(pipeline: Pipeline) -> bool:
    """A glob may match images, so its files are read only on demand, as through a group's `rows`."""
    if not pipeline.names.isdisjoint(("text", "row")):
        return True
    uses = (use for phase in pipeline.phases for use in (*phase.uses, *phase.input.reshaping.uses))
    return ROWS in pipeline.names and any(re.search(r"""[.'"]text\b""", use.compiled.source) for use in uses)


def _file_rows(spec: InputSpec, config: Config, *, with_text: bool) -> Iterator[Row]:
    home, readers = config.folder, TextReaders(config.plugins)
    for name in _matches(spec):
        file = spec.folder / name
        # A path starts at the pipeline's folder, or `images` would read another file.
        if spec.folder != home and not Path(name).is_absolute():
            name = Path(os.path.relpath(file.parent.resolve() / file.name, home.resolve())).as_posix()
        row = {"path": name}
        yield row | _text_row(readers.of(file), _source(file, str(file), spec, config)) if with_text else row
