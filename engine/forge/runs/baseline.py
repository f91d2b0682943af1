"""Gates a run against an earlier one."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from forge.core.errors import Problem, UsageError
from forge.core.formats import Row
from forge.core.summary import Comparison, Flip, Overlap, Rate, Summary
from forge.core.text import counted
from forge.results.text import in_combination
from forge.runs.job import Job
from forge.runs.joining import Earlier

_MOST_FLIPS = 100
_MOST_FLIPS_IN_ALL = 2000

Comparisons = list[tuple[dict[str, Any], dict[str, Comparison]]]
"""Each combination's matrix values, and its comparisons by check."""


class Baseline:
    """Making it finds out, before any call, whether every check has something to be compared with."""

    def __init__(self, path: Path, job: Job) -> None:
        self._job = job
        if not job.pipeline.checks:
            raise UsageError("a baseline compares the rates of checks, and the pipeline has none")
        key = job.intake.key
        self._earlier = Earlier(path, job.pipeline.config.plugins, [key] if key else job.intake.columns)
        try:
            overlap, comparisons = self._compare(self._rows_to_come())
            matching = (
                f"'{key}'" if key else "all their input values; `input.key` can name one column instead"
            )
            require_overlap(overlap, comparisons, f"Rows are matched on matrix values and {matching}.")
        except BaseException:
            self.close()
            raise

    def judge(self, rows: Iterable[Row], summary: Summary) -> None:
        summary.baseline, comparisons = self._compare(rows)
        for combination, (_, by_check) in zip(summary.combinations, comparisons, strict=True):
            for check in combination.checks:
                check.baseline = by_check[check.name]

    def _compare(self, rows: Iterable[Row]) -> tuple[Overlap, Comparisons]:
        checks, variants = self._job.pipeline.checks, self._job.pipeline.variants
        comparisons = [
            (variant.matrix, {check.name: Comparison(check.max_drop, Rate(), Rate()) for check in checks})
            for variant in variants
        ]
        keep = partial(_keep, max(1, min(_MOST_FLIPS, _MOST_FLIPS_IN_ALL // (len(checks) * len(variants)))))
        overlap = self._earlier.compare(rows, lambda place, _: comparisons[place % len(variants)][1], keep)
        return overlap, comparisons

    def _rows_to_come(self) -> Iterator[Row]:
        for number, row in enumerate(self._job.intake.rows, 1):
            for variant in self._job.pipeline.variants:
                facts = {"row": number, "status": "ok", "checks": {}, "matrix": variant.matrix, "steps": {}}
                yield row | {"_forge": facts}

    def close(self) -> None:
        self._earlier.close()


def require_overlap(overlap: Overlap, comparisons: Comparisons, matching: str) -> None:
    """A gate that has little or nothing to compare with is an error, unless no fall could have failed it."""
    if not overlap.matched:
        cause = (
            "a server failed every row that matches" if overlap.unanswered else "no row matches this run's"
        )
        raise UsageError(Problem(cause, overlap.path, hint=matching))
    for matrix, by_check in comparisons:
        for name, comparison in by_check.items():
            if not comparison.old.checked and not comparison.held:
                message = f"no matching row has a result for the check '{name}'{in_combination(matrix)}"
                hint = "Make a new baseline. Until then, a max_drop of 1 leaves a check out of the gate."
                raise UsageError(Problem(message, overlap.path, hint=hint))
    rows = (overlap.matched + overlap.only_new + overlap.unanswered) // len(comparisons)
    for matrix, by_check in comparisons:
        for comparison in by_check.values():
            if comparison.max_drop < 1 and comparison.rows * 2 < rows:
                share = f"{comparison.rows:,} of {counted(rows, 'row')}{in_combination(matrix)}"
                message = f"it has a result for only {share}, so most of the run would not be gated"
                raise UsageError(Problem(message, overlap.path, hint=f"Make a new baseline. {matching}"))


def _keep(most: int, row: Row, name: str, comparison: Comparison, flip: Flip) -> None:
    comparison.flips.insert(len(comparison.flips) if flip.passes else comparison.broke - 1, flip)
    del comparison.flips[most:]
