"""Pairs a run's rows with an earlier run's, on disk, and counts what changed."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, json

from forge.core.errors import Problem, SetupError, UsageError
from forge.core.formats import Row, Source
from forge.core.summary import Comparison, Flip, Overlap
from forge.core.text import one_line
from forge.pipeline.files import check_exists, reader_for
from forge.plugins import Plugins
from forge.results.tally import is_by_fallback
from forge.runs.scratch import Occurrences, scratch_db
from forge.templating.values import as_text

OnFlip = Callable[[Row, str, Comparison, Flip], object]

canonical = json.Encoder(order="sorted").encode

# Such a row says nothing of the model, and as a miss it would lower the rate to be matched.
_SERVER_FAULTS = frozenset(
    {"TRANSPORT", "TIMEOUT", "SERVER", "RATE_LIMIT", "STREAM_CLOSED", "QUOTA", "MODEL_NOT_FOUND", "AUTH"}
)


class _Error(Struct):
    step: str | None
    code: str


class _Facts(Struct):
    row: int
    status: Literal["ok", "failed", "pending"]
    error: _Error | None
    checks: dict[str, bool | None]
    matrix: dict[str, Any]
    steps: dict[str, dict[str, Any]]


def finished_rows(path: Path, plugins: Plugins) -> Iterator[Row]:
    """The rows of a complete run's JSONL output. Raises UsageError for any other file."""
    hint = "Give the JSONL output of a complete `forge run`."
    check_exists(path)
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise UsageError(Problem("only JSONL output can be compared", str(path), hint=hint))
    number = 0
    try:
        for number, row in enumerate(reader_for(path, plugins, "jsonl").rows(Source(path, str(path))), 1):
            if msgspec.convert(row.get("_forge"), _Facts).status == "pending":
                raise UsageError(
                    Problem(f"row {number} is pending: that run stopped early", str(path), None, hint)
                )
            yield row
    except msgspec.ValidationError as error:
        message = f"row {number} has no sound `_forge`: {error}"
        raise UsageError(Problem(message, str(path), hint=hint)) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not number:
        raise UsageError(Problem("it has no rows", str(path), hint=hint))


class Earlier:
    """An earlier run's results. Rows match on `columns` and matrix values; equal rows pair off in order."""

    def __init__(self, path: Path, plugins: Plugins, columns: list[str]) -> None:
        self.path = path
        self._columns = columns
        self._count = 0
        self._db = scratch_db("CREATE TABLE old (mark, nth, result, PRIMARY KEY (mark, nth)) WITHOUT ROWID")
        try:
            with _on_disk():
                for mark, row in self._marked(finished_rows(path, plugins)):
                    facts = row["_forge"]
                    is_answered = (facts["error"] or {}).get("code") not in _SERVER_FAULTS
                    result = facts["row"], facts["checks"] if is_answered else None, is_by_fallback(facts)
                    self._db.execute("INSERT INTO old VALUES (?, ?, ?)", (*mark, json.encode(result)))
                    self._count += 1
        except BaseException:
            self.close()
            raise

    def compare(
        self, rows: Iterable[Row], comparisons: Callable[[int, Row], dict[str, Comparison]], on_flip: OnFlip
    ) -> Overlap:
        """Counts each row into the comparisons, by check, that belong to its place and values."""
        overlap = Overlap(str(self.path))
        with _on_disk():
            for place, (mark, row) in enumerate(self._marked(rows)):
                found = self._db.execute("SELECT result FROM old WHERE mark = ? AND nth = ?", mark).fetchone()
                if found is None:
                    overlap.only_new += 1
                    continue
                facts, (old_row, old_checks, old_by_fallback) = row["_forge"], json.decode(found[0])
                if old_checks is None or facts["status"] == "pending":
                    overlap.unanswered += 1
                    continue
                overlap.matched += 1
                for name, comparison in comparisons(place, row).items():
                    passed, passes = old_checks.get(name), facts["checks"].get(name)
                    comparison.rows += 1
                    if passed is not None and passes is None:
                        # Leaving it out would hide a lost pass, or let a dropped miss make up for one.
                        comparison.unchecked += 1
                        passes = False
                    comparison.old.count(passed, old_by_fallback)
                    comparison.new.count(passes, is_by_fallback(facts))
                    if passed is not None and passes is not None and passed != passes:
                        comparison.broke += passed
                        comparison.fixed += passes
                        on_flip(row, name, comparison, Flip(facts["row"], old_row, self._label(row), passes))
        overlap.only_old = self._count - overlap.matched - overlap.unanswered
        return overlap

    def _marked(self, rows: Iterable[Row]) -> Iterator[tuple[tuple[bytes, int], Row]]:
        with closing(Occurrences()) as occurrences:
            for row in rows:
                values = [row["_forge"]["matrix"], *map(row.get, self._columns)]
                mark = hashlib.sha256(canonical(values)).digest()[:16]
                yield (mark, occurrences.count(mark)), row

    def _label(self, row: Row) -> str:
        pairs = (f"{column}={as_text(row.get(column))[:200]}" for column in self._columns[:10])
        return one_line(", ".join(pairs), 100)

    def close(self) -> None:
        self._db.close()


@contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise SetupError(f"cannot keep the baseline in the temporary folder: {error}") from None
