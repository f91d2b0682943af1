"""`--until-decided`: rows go in rounds, in the order drawn, until the gates' verdict is known.

A round ends before the next is chosen, so every call that is paid for counts, and neither the verdict nor
the rows depend on which reply came first.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Protocol

from msgspec import json

from forge.core.errors import Problem, UsageError
from forge.core.formats import Row
from forge.core.summary import Combination, Rate, Summary
from forge.results.tally import Tally
from forge.results.text import every_row_note
from forge.runs.baseline import Baseline
from forge.runs.job import Job
from forge.runs.sequential import ERROR, SumTest, round_ends
from forge.store.scratch import scratch_db

log = logging.getLogger("forge")

Facts = dict[str, Any]
Outcome = Callable[[Facts], bool | None]
"""Whether a row counts for a rate or against it; None if it is left out."""


class _Result(Protocol):
    is_open: bool

    @property
    def held(self) -> bool: ...


class _Margin(NamedTuple):
    """What each row adds to a sum that is at least 0 exactly when the gate holds."""

    of: Callable[[Facts, Facts | None], float]
    """From the row's facts, and those that it has in the baseline."""
    low: float
    high: float


class _Gate(NamedTuple):
    name: str
    combination: int
    result: Callable[[Combination], _Result | None]
    margin: _Margin | None
    """None if only every row can decide it."""


def _at_least(outcome: Outcome, rate: float) -> _Margin:
    return _Margin(lambda new, _: 0 if (met := outcome(new)) is None else met - rate, -rate, 1 - rate)


def _within(outcome: Outcome, max_drop: float, whole_old: Rate) -> _Margin:
    """The old results sum to 0 about their own rate. Subtracting them leaves only what changed as noise."""
    old_rate = whole_old.rate or 0

    def margin(new: Facts, old: Facts | None) -> float:
        if old is None:
            return 0
        if (was := outcome(old)) is not None:
            return bool(outcome(new)) - was + max_drop
        return 0 if (met := outcome(new)) is None else met - old_rate + max_drop

    return _Margin(margin, min(0, max_drop - 1), 1 + max_drop)


def _gates(job: Job, baseline: Baseline | None) -> Iterator[_Gate]:
    count = len(job.graphs)
    old_rates = {(index, check.name): Rate() for index in range(count) for check in job.pipeline.checks}
    for place, old in enumerate(baseline.facts_for(job.items()) if baseline else ()):
        for check in job.pipeline.checks:
            old_rates[place % count, check.name].count(_passed(check.name, old) if old else None, False)
    for index in range(count):
        for number, check in enumerate(job.pipeline.checks):
            outcome = partial(_passed, check.name)
            result = partial(lambda n, each: each.checks[n], number)
            yield _Gate(check.name, index, result, _at_least(outcome, check.min_rate))
            if baseline:
                drop = check.max_drop
                margin = None if drop == "chance" else _within(outcome, drop, old_rates[index, check.name])
                result = partial(lambda n, each: each.checks[n].baseline, number)
                yield _Gate(f"{check.name} against the baseline", index, result, margin)
        for number, score in enumerate(job.pipeline.scores):
            if score.min is not None or score.max is not None:
                yield _Gate(score.name, index, partial(lambda n, each: each.scores[n], number), None)
            if baseline and score.max_drop is not None:
                result = partial(lambda n, each: each.scores[n].baseline, number)
                yield _Gate(f"{score.name} against the baseline", index, result, None)


def _passed(check: str, facts: Facts) -> bool | None:
    passed: bool | None = facts["checks"].get(check)
    return passed


class EarlyStop:
    """The sink that keeps the rows, and says how many are to run next."""

    def __init__(self, job: Job, baseline: Baseline | None) -> None:
        self._job = job
        self._baseline = baseline
        self._gates = list(_gates(job, baseline))
        if not self._gates:
            hint = "Add a check, or a score with `min` or `max`. --sample N runs a part of the rows."
            raise UsageError(Problem("--until-decided needs a gate to decide", hint=hint))
        margins = {number: gate.margin for number, gate in enumerate(self._gates) if gate.margin}
        # A gate that no row can fail cannot be decided wrongly, so it takes no part of the error.
        error = ERROR / max(1, sum(margin.low < 0 for margin in margins.values()))
        self._tests = {
            number: SumTest(job.checked_input.count, margin.low, margin.high, error)
            for number, margin in margins.items()
        }
        slow = (gate.name for gate in self._gates if gate.margin is None or gate.margin.high <= 0)
        self._need_every_row = list(dict.fromkeys(slow))
        self._failed = [0] * len(job.graphs)
        self._decided: set[int] | None = None
        """Once it has stopped early, the gates whose verdict is known."""
        self._db = scratch_db("CREATE TABLE done (place INTEGER PRIMARY KEY, number, line)")

    def add(self, place: int, row: Row) -> None:
        self._db.execute("INSERT INTO done VALUES (?, ?, ?)", (place, row["_forge"]["row"], json.encode(row)))

    def rounds(self) -> Iterator[int]:
        if self._need_every_row:
            log.info("%s", every_row_note(self._need_every_row))
        job, done = self._job, 0
        olds = self._baseline.facts_for(job.items()) if self._baseline else repeat(None)
        for rows in round_ends(job.checked_input.count):
            end = rows * len(job.graphs)
            yield end - done
            if end == job.size:
                return
            if not self._count(done, olds):
                yield job.size - end  # Nothing may be counted past a gap, so it ends as any unfinished run.
                return
            is_lost = max(self._failed) > job.pipeline.may_fail(job.checked_input.count)
            if is_lost or self._settles(self._known()):
                confirmed = self._confirmed()
                if is_lost or self._settles(confirmed):
                    self._decided = confirmed
                    return
            done = end

    def rows(self) -> Iterator[Row]:
        """In the input's order."""
        for (line,) in self._db.execute("SELECT line FROM done ORDER BY number, place"):
            yield json.decode(line)

    @property
    def has_stopped(self) -> bool:
        return self._decided is not None

    def amend(self, summary: Summary) -> None:
        """A gate that the rows so far did not decide is open, whatever its figure."""
        assert summary.selection is not None
        summary.selection.need_every_row = self._need_every_row
        if self._decided is not None:
            summary.selection.stopped_early = True
            summary.selection.rows = summary.combinations[0].rows
            for number in range(len(self._gates)):
                if number not in self._decided and (result := self._result(number, summary)):
                    result.is_open = True

    def close(self) -> None:
        self._db.close()

    def _count(self, start: int, olds: Iterable[Facts | None]) -> bool:
        """Feeds a round to the tests in the order drawn. False if it has a pending row."""
        tests = [
            [
                (gate.margin, self._tests[number])
                for number, gate in enumerate(self._gates)
                if gate.margin and gate.combination == index
            ]
            for index in range(len(self._failed))
        ]
        lines = self._db.execute("SELECT place, line FROM done WHERE place >= ? ORDER BY place", (start,))
        for (place, line), old in zip(lines, olds, strict=False):
            facts, index = json.decode(line)["_forge"], place % len(tests)
            if facts["status"] == "pending":
                return False
            self._failed[index] += facts["status"] == "failed"
            for margin, test in tests[index]:
                test.add(margin.of(facts, old))
        return True

    def _known(self) -> set[int]:
        return {number for number, test in self._tests.items() if test.holds is not None}

    def _settles(self, known: set[int]) -> bool:
        return len(known) == len(self._gates) or not all(self._tests[number].holds for number in known)

    def _confirmed(self) -> set[int]:
        """The known gates whose figure so far agrees, so that no summary contradicts its verdict."""
        tally = Tally(self._job.pipeline)
        for place, row in enumerate(self.rows()):
            tally.add(place, row)
        summary = tally.summary()
        if self._baseline:
            self._baseline.judge(self.rows(), summary)
        results = {number: self._result(number, summary) for number in self._known()}
        return {number for number, each in results.items() if each and each.held == self._tests[number].holds}

    def _result(self, number: int, summary: Summary) -> _Result | None:
        gate = self._gates[number]
        return gate.result(summary.combinations[gate.combination])
