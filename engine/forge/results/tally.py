"""Counts output rows into a summary."""

from typing import Any

from forge.core.formats import Row
from forge.core.summary import Cause, CheckResult, Combination, Summary, ToolErrors
from forge.pipeline.model import Pipeline


def is_by_fallback(facts: dict[str, Any]) -> bool:
    return any(["fallback_from" in entry for entry in facts["steps"].values()])  # noqa: C419


class Tally:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._combinations = [
            Combination(
                variant.matrix, [CheckResult(check.name, check.min_rate) for check in pipeline.checks]
            )
            for variant in pipeline.variants
        ]
        self._causes: dict[tuple[str | None, str], Cause] = {}
        self._first_places: dict[tuple[str | None, str], int] = {}
        self._tool_errors: ToolErrors | None = None
        self._first_tool_place = 0
        self.done = 0
        self.failed = 0

    def add(self, place: int, row: Row) -> None:
        """`place` is the row's line in the whole output, from 0."""
        facts, combination = row["_forge"], self._combinations[place % len(self._combinations)]
        if facts["status"] == "pending":
            combination.pending += 1
            return
        self.done += 1
        if facts["status"] == "ok":
            combination.ok += 1
        else:
            combination.failed += 1
            self._add_failure(place, facts["row"], **facts["error"])
        for step, entry in facts["steps"].items():
            if "tool_errors" in entry:
                self._add_tool_error(place, ToolErrors(step, facts["row"], entry["tool_errors"][0]))
                break
        by_fallback = is_by_fallback(facts)
        combination.by_fallback += by_fallback
        for check in combination.checks:
            check.count(facts["checks"].get(check.name), by_fallback)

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

    def summary(self) -> Summary:
        for combination in self._combinations:
            combination.may_fail = self._pipeline.may_fail(combination.rows)
        causes = sorted(self._causes.values(), key=lambda cause: (-cause.rows, cause.first_row))
        return Summary(
            str(self._pipeline.config.path), self._combinations, causes, tool_errors=self._tool_errors
        )
