"""Reads forge's JSONL output back, for `--baseline`, `forge diff` and the viewer."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, ValidationError, convert

from forge.core import limits
from forge.core.compression import format_of
from forge.core.errors import Problem, UsageError
from forge.core.formats import Row, Source
from forge.core.values import canonical_json
from forge.pipeline.config import check_exists, reader_for
from forge.plugins import Plugins

OTHER_FORMATS = ("csv", "tsv", "xlsx", "parquet")
"""forge writes these too, but cannot read a run back from them."""
USUAL_AGGREGATES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("value",): ("mean",),
    ("labels",): ("accuracy", "macro_f1"),
    ("lists",): ("accuracy", "f1"),
    ("labels", "lists"): ("accuracy",),
}
"""By the kinds of value that a score has, since rows do not name its aggregate."""


class RowError(Struct):
    step: str | None
    code: str
    message: str


class StepEntry(Struct):
    model: str = ""
    endpoint: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    usd: float | None = None
    fallback_from: str | None = None
    repairs: int = 0


class Labels(Struct):
    predicted: Any
    expected: str | int | float | bool | list[Any] | None


class Facts(Struct):
    """A row's `_forge`."""

    row: int
    status: Literal["ok", "failed", "pending"]
    error: RowError | None
    checks: dict[str, bool | None]
    matrix: dict[str, Any]
    steps: dict[str, StepEntry]
    scores: dict[str, bool | int | float | Labels | None] = {}
    slices: dict[str, Any] = {}
    exploded_from: int | None = None


def output_rows(path: Path, plugins: Plugins, hint: str) -> Iterator[Row]:
    """Raises UsageError, with `hint`, unless the file is forge's JSONL output and has a row."""

    def refusal(cause: str) -> UsageError:
        return UsageError(Problem(cause, str(path), hint=hint))

    number = 0
    try:
        for number, row in enumerate(reader_for(path, plugins, "jsonl").rows(Source(path, str(path))), 1):
            try:
                facts = convert(row.get("_forge"), Facts)
                if facts.status == "failed" and facts.error is None:
                    raise ValidationError("it failed, and has no error")
            except ValidationError as error:
                raise refusal(f"row {number} has no sound `_forge`: {error}") from None
            yield row
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not number:
        raise refusal("it has no rows")


def finished_rows(path: Path, plugins: Plugins) -> Iterator[Row]:
    """The rows of a complete run's JSONL output. Raises UsageError for any other file."""
    hint = "Give the JSONL output of a complete `forge run`."
    check_exists(path)
    if format_of(path) in OTHER_FORMATS:
        raise UsageError(Problem("only JSONL output can be compared", str(path), hint=hint))
    for number, row in enumerate(output_rows(path, plugins, hint), 1):
        if row["_forge"]["status"] == "pending":
            message = f"row {number} is pending: that run stopped early"
            raise UsageError(Problem(message, str(path), hint=hint))
        yield row


class OutputScan:
    """What an output shows of the pipeline that made it."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.columns: dict[str, Any] = {}
        self.checks: dict[str, Any] = {}
        self.scores: dict[str, set[str]] = {}
        """The kinds of each that were seen."""
        self.slices: dict[str, Any] = {}
        self.matrices: dict[bytes, dict[str, Any]] = {}
        self._steps = {"_forge"}
        for row in rows:
            facts = row["_forge"]
            self.columns.update(row)
            self.checks.update(facts["checks"])
            self.slices.update(facts.get("slices", ()))
            for name, entry in facts.get("scores", {}).items():
                kinds = self.scores.setdefault(name, set())
                if not isinstance(entry, dict):
                    kinds.add("value")
                elif entry["expected"] is not None:
                    kinds.add("lists" if isinstance(entry["expected"], list) else "labels")
            self.matrices[canonical_json(facts["matrix"])] = facts["matrix"]
            self._steps.update(facts["steps"])
            if len(self.matrices) > limits.MATRIX_COMBINATIONS:
                raise UsageError(
                    f"the rows have more than {limits.MATRIX_COMBINATIONS:,} matrix combinations"
                )

    def input_columns(self, rows: Iterable[Row]) -> list[str]:
        """Steps follow the input in a row, so: all that precedes the first step that a model answered."""
        return list({name: None for row in rows for name in takewhile(lambda n: n not in self._steps, row)})
