"""Compares rows with an earlier run's, on disk, for `--baseline` and `forge diff`."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from msgspec import json

from forge.core.errors import Problem, SetupError, UsageError
from forge.core.figures import Comparison, Flip, Overlap, ScoreChange
from forge.core.formats import Row
from forge.core.summary import Summary
from forge.core.text import common_length, counted, one_line
from forge.plugins import Plugins
from forge.results.changes import AnyChange, Changes, ComparedScore, Comparisons, is_unanswered, match_mark
from forge.results.output_rows import finished_rows
from forge.results.paired import Measure
from forge.results.tally import is_by_fallback
from forge.results.text import in_combination
from forge.runs.job import Job
from forge.runs.row import WorkItem
from forge.store.scratch import Occurrences, scratch_db
from forge.templating.values import as_text

_MOST_FLIPS = 100
_MOST_FLIPS_IN_ALL = 2000
_MOST_ANSWERS = 3
_ANSWER_CHARS = 120
OnFlip = Callable[[Row, str, AnyChange, Flip], object]


class Baseline:
    """Making it finds out, before any call, whether every gate has something to be compared with."""

    def __init__(self, path: Path, job: Job) -> None:
        self._job = job
        if not (job.pipeline.checks or job.pipeline.scores):
            raise UsageError("a baseline compares checks and scores, and the pipeline has none")
        key = job.checked_input.key
        self._earlier = EarlierRun(path, job.pipeline.config.plugins, job.key_columns)
        try:
            overlap, changes = self._compare(self._rows_to_come(), only_counts=True)
            matching = (
                f"'{key}'" if key else "all their input values; `input.key` can name one column instead"
            )
            require_overlap(
                overlap, changes.comparisons, f"Rows are matched on matrix values and {matching}."
            )
        except BaseException:
            self.close()
            raise

    def judge(self, rows: Iterable[Row], summary: Summary) -> None:
        summary.baseline, changes = self._compare(rows)
        changes.finish()
        for combination, (_, by_name) in zip(summary.combinations, changes.comparisons, strict=True):
            for check in combination.checks:
                check.baseline = cast(Comparison, by_name[check.name])
            for score in combination.scores:
                score.baseline = cast(ScoreChange, by_name[score.name])
                score.baseline.may_miss = score.may_miss

    def facts_for(self, items: Iterable[WorkItem]) -> Iterator[dict[str, Any] | None]:
        """Each item's results in the baseline; None if it has none to be compared with."""
        return self._earlier.facts_for(item.row | {"_forge": {"matrix": item.graph.matrix}} for item in items)

    def _compare(self, rows: Iterable[Row], *, only_counts: bool = False) -> tuple[Overlap, Changes]:
        pipeline = self._job.pipeline
        is_right = pipeline.config.plugins.builtin("aggregates", "accuracy")().per_row
        scores = {
            score.name: ComparedScore(
                Measure(score.name, score.aggregate, has_expected=bool(score.expected), is_right=is_right),
                ScoreChange(score.max_drop, score.lower_is_better),
            )
            for score in pipeline.scores
        }
        matrices = [variant.matrix for variant in pipeline.variants]
        changes = Changes(
            matrices,
            {check.name: check.max_drop for check in pipeline.checks},
            scores,
            only_counts=only_counts,
        )
        lists = (len(pipeline.checks) + len(scores)) * len(matrices)
        keep = partial(_keep, max(1, min(_MOST_FLIPS, _MOST_FLIPS_IN_ALL // lists)))
        return self._earlier.compare(rows, changes, lambda place, _: place % len(matrices), keep), changes

    def _rows_to_come(self) -> Iterator[Row]:
        for number, row in enumerate(self._job.checked_input.rows, 1):
            for variant in self._job.pipeline.variants:
                facts = {"row": number, "status": "ok", "checks": {}, "matrix": variant.matrix, "steps": {}}
                yield row | {"_forge": facts}

    def close(self) -> None:
        self._earlier.close()


def require_overlap(
    overlap: Overlap, comparisons: Comparisons, matching: str, ungated: str = "no max_drop"
) -> None:
    """A gate that has little or nothing to compare with is an error, unless no fall could have failed it."""
    if not overlap.matched:
        cause = (
            "a server failed every row that matches" if overlap.unanswered else "no row matches this run's"
        )
        raise UsageError(Problem(cause, overlap.path, hint=matching))
    for matrix, by_check in comparisons:
        for name, comparison in by_check.items():
            if isinstance(comparison, Comparison):
                kind, count, way_out = "check", comparison.old.checked, "a max_drop of 1 leaves a check"
            else:
                kind, count, way_out = (
                    "score",
                    comparison.n + comparison.missing,
                    f"{ungated} leaves a score",
                )
            if comparison.is_gate and not count:
                message = f"no matching row has a result for the {kind} '{name}'{in_combination(matrix)}"
                hint = f"Make a new baseline. Until then, {way_out} out of the gate."
                raise UsageError(Problem(message, overlap.path, hint=hint))
    rows = (overlap.matched + overlap.only_new + overlap.unanswered) // len(comparisons)
    for matrix, by_check in comparisons:
        for comparison in by_check.values():
            if comparison.is_gate and comparison.rows * 2 < rows:
                share = f"{comparison.rows:,} of {counted(rows, 'row')}{in_combination(matrix)}"
                message = f"it has a result for only {share}, so most of the run would not be gated"
                raise UsageError(Problem(message, overlap.path, hint=f"Make a new baseline. {matching}"))


def _keep(most: int, row: Row, name: str, comparison: AnyChange, flip: Flip) -> None:
    comparison.flips.insert(len(comparison.flips) if flip.passes else comparison.broke - 1, flip)
    del comparison.flips[most:]


class EarlierRun:
    """An earlier run's results. Rows match on `columns` and matrix values; equal rows pair off in order."""

    def __init__(self, path: Path, plugins: Plugins, columns: list[str]) -> None:
        self.path = path
        self._columns = columns
        self._count = 0
        self._db = scratch_db("CREATE TABLE old (mark, nth, result, PRIMARY KEY (mark, nth)) WITHOUT ROWID")
        try:
            with _on_disk():
                for mark, row in self._marked(finished_rows(path, plugins)):
                    self._db.execute(
                        "INSERT INTO old VALUES (?, ?, ?)", (*mark, json.encode(_result_of(row)))
                    )
                    self._count += 1
        except BaseException:
            self.close()
            raise

    def compare(
        self, rows: Iterable[Row], changes: Changes, side_of: Callable[[int, Row], int], on_flip: OnFlip
    ) -> Overlap:
        """Counts each row into `changes`, under the combination that its place and values give."""
        overlap = Overlap(str(self.path))
        with _on_disk():
            for place, (mark, row) in enumerate(self._marked(rows)):
                found = self._db.execute("SELECT result FROM old WHERE mark = ? AND nth = ?", mark).fetchone()
                if found is None:
                    overlap.only_new += 1
                    continue
                facts, old = row["_forge"], json.decode(found[0])
                if old is None or facts["status"] == "pending":
                    overlap.unanswered += 1
                    continue
                overlap.matched += 1
                for name, change, passes in changes.add(side_of(place, row), old, facts):
                    if not changes.only_counts:
                        answers = _changed_answers(old["answers"], row)
                        on_flip(
                            row,
                            name,
                            change,
                            Flip(facts["row"], old["row"], self._label(row), passes, answers),
                        )
        overlap.only_old = self._count - overlap.matched - overlap.unanswered
        return overlap

    def facts_for(self, rows: Iterable[Row]) -> Iterator[dict[str, Any] | None]:
        with _on_disk():
            for mark, _ in self._marked(rows):
                found = self._db.execute("SELECT result FROM old WHERE mark = ? AND nth = ?", mark).fetchone()
                yield found and json.decode(found[0])

    def _marked(self, rows: Iterable[Row]) -> Iterator[tuple[tuple[bytes, int], Row]]:
        with closing(Occurrences()) as occurrences:
            for row in rows:
                mark = match_mark(row["_forge"]["matrix"], row, self._columns)
                yield (mark, occurrences.count(mark)), row

    def _label(self, row: Row) -> str:
        pairs = (f"{column}={as_text(row.get(column))[:200]}" for column in self._columns[:10])
        return one_line(", ".join(pairs), 100)

    def close(self) -> None:
        self._db.close()


def _result_of(row: Row) -> dict[str, Any] | None:
    """What is kept of a row of the earlier run."""
    facts = row["_forge"]
    if is_unanswered((facts["error"] or {}).get("code")):
        return None
    return {
        "row": facts["row"],
        "checks": facts["checks"],
        "scores": facts.get("scores", {}),
        "by_fallback": is_by_fallback(facts),
        "answers": {step: row.get(step) for step in facts["steps"]},
    }


def _changed_answers(old: dict[str, Any], row: Row) -> list[tuple[str, str, str]]:
    steps = [step for step in old | row["_forge"]["steps"] if old.get(step) != row.get(step)]
    answers = []
    for step in steps[:_MOST_ANSWERS]:
        texts = [as_text(old.get(step)), as_text(row.get(step))]
        # Long answers often start alike, so they are shown from just before they part.
        start = common_length(*texts) - _ANSWER_CHARS // 4
        if start > 0 and max(map(len, texts)) > _ANSWER_CHARS:
            texts = [f"…{text[start:]}" for text in texts]
        was, now = (one_line(text[: _ANSWER_CHARS * 4], _ANSWER_CHARS) for text in texts)
        answers.append((one_line(step), was, now))
    return answers


@contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise SetupError(f"cannot keep the baseline in the temporary folder: {error}") from None
