"""`--until-decided`: rows go in rounds, in the order drawn, until the gates' verdict is known.

A round ends before the next is chosen, so every call that is paid for counts, and neither the verdict nor
the rows depend on which reply came first.
"""

import logging
from collections.abc import Iterator
from itertools import repeat

from msgspec import json

from forge.core.errors import Problem, UsageError
from forge.core.figures import ScoreChange, ScoreResult
from forge.core.formats import Row
from forge.core.summary import Summary
from forge.results.tally import Tally
from forge.results.text import every_row_note
from forge.runs.baseline import Baseline
from forge.runs.job import Job
from forge.runs.margins import Facts, GateSums, NotARate, Result, sums_of_gates
from forge.runs.sequential import ERROR, SumTest, round_ends
from forge.store.scratch import scratch_db

log = logging.getLogger("forge")


class _GateTest:
    def __init__(self, gate: GateSums, rows: int, error: float) -> None:
        self.gate = gate
        self._tests = [(each, SumTest(rows, each.low, each.high, error)) for each in gate.margins]

    def add(self, new: Facts, old: Facts | None) -> None:
        try:
            for margin, test in self._tests:
                test.add(margin.of(new, old))
        except NotARate:
            self._tests = []

    @property
    def holds(self) -> bool | None:
        verdicts = {test.holds for _, test in self._tests}
        return False if False in verdicts else True if verdicts == {True} else None

    @property
    def needs_every_row(self) -> bool:
        """Whether it can pass only once every row has run. It may still fail early."""
        return not self._tests or any(margin.high <= 0 for margin, _ in self._tests)

    def result_in(self, summary: Summary) -> Result | None:
        return self.gate.result(summary.combinations[self.gate.combination])

    def agrees_with(self, summary: Summary) -> bool:
        result = self.result_in(summary)
        if result is None or (isinstance(result, ScoreResult | ScoreChange) and not result.is_share):
            return False
        return result.held is self.holds


class EarlyStop:
    """The sink that keeps the rows, and says how many are to run next."""

    def __init__(self, job: Job, baseline: Baseline | None) -> None:
        self._job = job
        self._baseline = baseline
        if not (gates := list(sums_of_gates(job, baseline))):
            hint = "Add a check, or a score with `min` or `max`. --sample N runs a part of the rows."
            raise UsageError(Problem("--until-decided needs a gate to decide", hint=hint))
        # A limit that no row can break cannot be decided wrongly, so it takes no part of the error.
        error = ERROR / max(1, sum(margin.low < 0 for gate in gates for margin in gate.margins))
        self._tests = [_GateTest(gate, job.checked_input.count, error) for gate in gates]
        self._failed = [0] * len(job.graphs)
        self._decided: set[_GateTest] | None = None
        """Once it has stopped early, the gates whose verdict is known."""
        self._need_every_row: list[str] = []
        self._db = scratch_db("CREATE TABLE done (place INTEGER PRIMARY KEY, number, line)")

    def add(self, place: int, row: Row) -> None:
        self._db.execute("INSERT INTO done VALUES (?, ?, ?)", (place, row["_forge"]["row"], json.encode(row)))

    def rounds(self) -> Iterator[int]:
        job, done = self._job, 0
        olds = self._baseline.facts_for(job.items()) if self._baseline else repeat(None)
        for rows in round_ends(job.checked_input.count):
            self._tell_what_needs_every_row()
            end = rows * len(job.graphs)
            yield end - done
            if end == job.size:
                return
            if not self._count(done, olds):
                yield job.size - end  # Nothing may be counted past a gap, so it ends as any unfinished run.
                return
            is_lost = max(self._failed) > job.pipeline.may_fail(job.checked_input.count)
            known = {test for test in self._tests if test.holds is not None}
            if is_lost or self._settle(known):
                # Waiting until the figures so far agree keeps the summary from contradicting its verdict.
                summary = self._summary()
                known = {test for test in known if test.agrees_with(summary)}
                # A share of failed rows that is too high so far may not be so in the whole input.
                if is_lost or (self._settle(known) and not summary.has_too_many_failures):
                    self._decided = known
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
            for test in self._tests:
                if test not in self._decided and (result := test.result_in(summary)):
                    result.is_open = True

    def close(self) -> None:
        self._db.close()

    def _tell_what_needs_every_row(self) -> None:
        names = dict.fromkeys(test.gate.name for test in self._tests if test.needs_every_row)
        if new := [name for name in names if name not in self._need_every_row]:
            log.info("%s", every_row_note(new))
            self._need_every_row += new

    def _count(self, start: int, olds: Iterator[Facts | None]) -> bool:
        """Feeds a round to the tests in the order drawn. False if it has a pending row."""
        tests: list[list[_GateTest]] = [[] for _ in self._job.graphs]
        for test in self._tests:
            tests[test.gate.combination].append(test)
        query = "SELECT place, line FROM done WHERE place >= ? ORDER BY place"
        for place, line in self._db.execute(query, (start,)):
            facts, old, index = json.decode(line)["_forge"], next(olds), place % len(tests)
            if facts["status"] == "pending":
                return False
            self._failed[index] += facts["status"] == "failed"
            for test in tests[index]:
                test.add(facts, old)
        return True

    def _settle(self, known: set[_GateTest]) -> bool:
        return len(known) == len(self._tests) or not all(test.holds for test in known)

    def _summary(self) -> Summary:
        tally = Tally(self._job.pipeline)
        for place, row in enumerate(self.rows()):
            tally.add(place, row)
        summary = tally.summary()
        if self._baseline:
            self._baseline.judge(self.rows(), summary)
        return summary
