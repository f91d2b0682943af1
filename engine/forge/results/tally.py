"""Counts output rows into a summary."""

__lazy_modules__ = ["forge.results.scores"]

from collections.abc import Mapping
from typing import Any

from forge.core.figures import CheckResult
from forge.core.formats import Row
from forge.core.summary import Cause, Combination, Summary, ToolErrors
from forge.pipeline.model import Pipeline
from forge.results.scores import add_scores, paired_rows
from forge.results.text import combination_finder

_PARTS_OF_USD = 10**12


def is_by_fallback(facts: Mapping[str, Any]) -> bool:
    return any(["fallback_from" in entry for entry in facts["steps"].values()])  # noqa: C419


class _Spending:
    """What one combination's replies took. Dollars are added as whole parts, so that order cannot matter."""

    def __init__(self) -> None:
        self._parts = self._input_tokens = self._output_tokens = 0
        self._priced = self._unpriced = False
        self._counted: set[str] = set()
        self._uncounted: set[str] = set()

    def add(self, step: str, entry: dict[str, Any]) -> None:
        if "input_tokens" not in entry:
            return
        if entry["input_tokens"] is None:
            self._uncounted.add(step)
            return
        self._counted.add(step)
        self._input_tokens += entry["input_tokens"]
        self._output_tokens += entry["output_tokens"]
        if (usd := entry.get("usd")) is None:
            self._unpriced = True
        else:
            self._priced = True
            self._parts += round(usd * _PARTS_OF_USD)

    def report(self, combination: Combination) -> None:
        combination.usd = self._parts / _PARTS_OF_USD if self._priced else None
        has_gaps = not self._counted.isdisjoint(self._uncounted)
        combination.unpriced = self._unpriced or has_gaps
        combination.uncounted = sorted(self._uncounted - self._counted)
        if not has_gaps and (self._counted or not self._uncounted):
            combination.input_tokens, combination.output_tokens = self._input_tokens, self._output_tokens


class Tally:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._combinations = [
            Combination(
                variant.matrix, [CheckResult(check.name, check.min_rate) for check in pipeline.checks]
            )
            for variant in pipeline.variants
        ]
        self._side_of = combination_finder([variant.matrix for variant in pipeline.variants])
        self._spending = [_Spending() for _ in pipeline.variants]
        is_compared = pipeline.checks and len(pipeline.variants) > 1
        self._paired = (
            paired_rows(pipeline, len(pipeline.variants)) if pipeline.scores or is_compared else None
        )
        self._causes: dict[tuple[str | None, str], Cause] = {}
        self._first_places: dict[tuple[str | None, str], int] = {}
        self._tool_errors: ToolErrors | None = None
        self._first_tool_place = 0
        self.done = 0
        self.failed = 0

    def add(self, place: int, row: Row) -> None:
        """`place` is the row's line in the whole output, from 0."""
        facts = row["_forge"]
        side = self._side_of(facts["matrix"])
        combination = self._combinations[side]
        by_fallback, tool_error = False, None
        for step, entry in facts["steps"].items():
            self._spending[side].add(step, entry)
            by_fallback |= "fallback_from" in entry
            if "tool_errors" in entry:
                tool_error = tool_error or ToolErrors(step, facts["row"], entry["tool_errors"][0])
        if facts["status"] == "pending":
            combination.pending += 1
            return
        self.done += 1
        if facts["status"] == "ok":
            combination.ok += 1
        else:
            combination.failed += 1
            self._add_failure(place, facts["row"], **facts["error"])
        if tool_error:
            self._add_tool_error(place, tool_error)
        combination.by_fallback += by_fallback
        for check in combination.checks:
            check.count(facts["checks"].get(check.name), by_fallback)
        if self._paired:
            self._paired.add(facts["row"], side, facts, facts)

    def _add_failure(self, place: int, number: int, step: str | None, code: str, message: str) -> None:
        self.failed += 1
        cause = self._causes.setdefault((step, code), Cause(step, code, number, message))
        cause.rows += 1
        if place <= self._first_places.get((step, code), place):
            self._first_places[step, code] = place
            cause.first_row, cause.message = number, message

    def _add_tool_error(self, place: int, error: ToolErrors) -> None:
        earlier = self._tool_errors or error
        if self._tool_errors is None or place < self._first_tool_place:
            self._tool_errors, self._first_tool_place = error, place
        self._tool_errors.rows = earlier.rows + 1

    def _rank(self, cause: Cause) -> tuple[int, int]:
        return -cause.rows, self._first_places[cause.step, cause.code]

    def summary(self) -> Summary:
        for combination, spending in zip(self._combinations, self._spending, strict=True):
            combination.may_fail = self._pipeline.may_fail(combination.rows)
            spending.report(combination)
        comparisons = add_scores(self._pipeline, self._paired, self._combinations) if self._paired else []
        causes = sorted(self._causes.values(), key=self._rank)
        return Summary(
            str(self._pipeline.config.path),
            self._combinations,
            causes,
            tool_errors=self._tool_errors,
            comparisons=comparisons,
        )
