"""The first pass: checks the whole input and copies it, so that the run cannot meet a bad or changed row."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct, json

from forge.core import limits
from forge.core.digests import digest
from forge.core.errors import CallError, Problem, UsageError, suggest
from forge.core.formats import Row, RowFile
from forge.core.nesting import is_too_deep
from forge.pipeline.model import InputSpec, Pipeline
from forge.pipeline.names import columns_for
from forge.runs.scratch import Occurrences
from forge.runs.sources import read_rows
from forge.templating.values import shown

log = logging.getLogger("forge")

EARLIER_ERROR = "_forge"
"""Where a row keeps the error that it had in the run whose output this input is."""


class Intake(Struct):
    rows: RowFile
    count: int
    columns: list[str]
    key: str | None
    is_whole: bool
    """No row was left out by a limit."""


def take_in(spec: InputSpec, pipeline: Pipeline, scratch: Path, limit: int | None) -> Intake:
    file = RowFile(scratch / "input.jsonl")
    columns: dict[str, Any] = {}
    count, encode = 0, json.Encoder().encode
    try:
        rows: Iterator[Row] = map(_without_bookkeeping, read_rows(spec, pipeline, scratch))
        if spec.explode:
            rows = _exploded(rows, spec, pipeline)
        with file.path.open("wb") as copy:
            for count, row in enumerate(islice(rows, limit), 1):
                line = encode(row)
                if len(line) > limits.ROW_BYTES:
                    raise UsageError(f"row {count} is larger than {limits.ROW_BYTES // limits.MB} MB")
                if line.count(b"{") + line.count(b"[") > limits.JSON_DEPTH and is_too_deep(row):
                    raise UsageError(f"row {count} is nested more than {limits.JSON_DEPTH} deep")
                columns.update(row)
                copy.write(line + b"\n")
    except UnicodeEncodeError:
        raise UsageError(f"row {count} holds half of a surrogate pair, which is not text") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    if not count:
        raise UsageError(f"{'the input' if spec.path in (None, '-') else spec.path} has no rows")
    columns.pop(EARLIER_ERROR, None)
    key = _checked_key(spec.key, file, list(columns)) if spec.key else None
    return Intake(file, count, list(columns), key, limit is None or count < limit)


def _without_bookkeeping(row: Row) -> Row:
    """forge's own output is read without `_forge`, but a row that was not ok stays failed."""
    if "_forge.status" in row:
        flat = {column: row.pop(column) for column in list(row) if column.startswith("_forge.")}
        row["_forge"] = {"status": flat["_forge.status"], "error": {"message": flat.get("_forge.error")}}
    if "_forge" in row:
        earlier = row.pop("_forge")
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


def _exploded(rows: Iterator[Row], spec: InputSpec, pipeline: Pipeline) -> Iterator[Row]:
    wanted = {name for expression in spec.explode.values() for name in expression.names}
    empty = 0
    for number, row in enumerate(rows, 1):
        if EARLIER_ERROR in row:
            yield {**dict.fromkeys(spec.explode), **row}
            continue
        names = {**pipeline.functions, **pipeline.constants, "row": row}
        names |= {name: row[found[0]] for name in wanted if len(found := columns_for(name, row)) == 1}
        try:
            lists = [expression(names) for expression in spec.explode.values()]
        except CallError as error:
            raise UsageError(f"explode, row {number}: {error.message}") from None
        for value in lists:
            if not isinstance(value, list | None):
                raise UsageError(f"explode, row {number}: it needs a list, not {shown(value)}")
        lists = [value or [] for value in lists]
        if len({len(value) for value in lists}) > 1:
            raise UsageError(f"explode, row {number}: the lists are not of one length")
        empty += not lists[0]
        for items in zip(*lists, strict=True):
            yield row | dict(zip(spec.explode, items, strict=True))
    if empty:
        log.warning("explode: %d rows have an empty list and give no row", empty)


def _checked_key(name: str, rows: RowFile, columns: list[str]) -> str:
    found = columns_for(name, columns)
    if len(found) != 1:
        raise UsageError(Problem(f"the key '{name}' is not a column", hint=suggest(name, columns, "columns")))
    with closing(Occurrences()) as seen:
        for number, row in enumerate(rows, 1):
            value = row.get(found[0])
            if value in (None, "") and EARLIER_ERROR not in row:
                raise UsageError(f"row {number} has no {found[0]}, which is the key")
            if value not in (None, "") and seen.count(digest(value)) > 1:
                raise UsageError(f"row {number} repeats the key {found[0]} = {value!r}")
    return found[0]
