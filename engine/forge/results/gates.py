"""The gates and the verdict, in words that each kind of summary shares."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from forge.core.figures import Comparison, Flip, ScoreChange
from forge.core.summary import Combination, ShardNote, Summary
from forge.core.text import counted, one_line
from forge.results.text import (
    change_of,
    flip_lines,
    rate_of,
    score_change_of,
    score_of,
    selection_lines,
    shard_lines,
    slice_lines,
    statuses,
)

_MOST_SLICES = 8


class Gate(Struct, frozen=True):
    name: str
    held: bool
    figures: str
    flips: list[Flip] = []
    flipped: int = 0
    """How many rows flipped, of which `flips` are the first."""
    is_open: bool = False
    """A shard has not failed it, and only the merge can pass it; or the run stopped before it was decided."""
    only_reports: bool = False
    """It is a score that nothing is asked of."""
    notes: list[str] = []
    flips_are_chance: bool = False
    """It held under `max_drop: chance`, so no flipped row calls for a look."""

    def opened(self, is_open: bool) -> Gate:
        """Its figures so far give no verdict."""
        figures = f"{self.figures}; undecided when the run stopped"
        return (
            replace(self, held=True, figures=figures, is_open=True)
            if is_open and not self.only_reports
            else self
        )

    @property
    def verdict(self) -> str:
        if self.only_reports:
            return "INFO"
        return "OPEN" if self.is_open else "PASS" if self.held else "FAIL"


def completion_gate(summary: Summary) -> Gate:
    figures = f"{counted(summary.rows, 'row')}: {statuses(summary)}"
    if summary.stop:
        figures += f". Stopped: {summary.stop.code}: {one_line(summary.stop.message, 2000)}"
    figures = ". ".join([figures, *(line.removesuffix(".") for line in selection_lines(summary))])
    return Gate("the run finished", summary.is_complete, figures)


def failures_gate(combination: Combination, shard: ShardNote | None) -> Gate:
    failed, may_fail = combination.failed, combination.may_fail
    if shard:
        held = failed <= may_fail
        return Gate(
            "max_failed_rows", held, f"{failed:,} failed, {may_fail:,} may in all shards", is_open=held
        )
    return Gate("max_failed_rows", failed <= may_fail, f"{failed:,} failed, {may_fail:,} may")


def baseline_gate(name: str, change: Comparison | ScoreChange) -> Gate:
    is_score = isinstance(change, ScoreChange)
    return Gate(
        f"{one_line(name)} against the baseline",
        change.held,
        score_change_of(change) if isinstance(change, ScoreChange) else change_of(change),
        change.flips,
        change.broke + change.fixed,
        only_reports=is_score and not change.is_gate,
        flips_are_chance=change.max_drop == "chance" and change.held,
    ).opened(change.is_open)


def check_gates(combination: Combination, shard: ShardNote | None) -> Iterator[Gate]:
    for check in combination.checks:
        if shard:
            figures = f"{check.passed:,} of {check.checked:,} in this shard; left to forge merge"
            yield Gate(one_line(check.name), True, figures, is_open=True)
            continue
        yield Gate(one_line(check.name), check.held, rate_of(check)).opened(check.is_open)
        if check.baseline is not None:
            yield baseline_gate(check.name, check.baseline)
    for score in combination.scores:
        if shard:
            figures = f"{counted(score.n, 'row')} in this shard; left to forge merge"
            yield Gate(one_line(score.name), True, figures, is_open=True)
            continue
        notes = list(slice_lines(score, _MOST_SLICES))
        gate = Gate(
            one_line(score.name), score.held, score_of(score), only_reports=not score.is_gate, notes=notes
        )
        yield gate.opened(score.is_open)
        if score.baseline is not None:
            yield baseline_gate(score.name, score.baseline)


def gates_of(combination: Combination, shard: ShardNote | None) -> list[Gate]:
    return [failures_gate(combination, shard), *check_gates(combination, shard)]


class Verdict(NamedTuple):
    tone: Literal["good", "warn", "bad"]
    title: str
    reason: str


def verdict_of(summary: Summary) -> Verdict:
    if not summary.is_complete:
        cause = f" {summary.stop.code}: {summary.stop.message}" if summary.stop else ""
        return Verdict("warn", "Stopped early", f"{counted(summary.pending, 'row')} pending.{cause}")
    gates = [gate for combination in summary.combinations for gate in gates_of(combination, summary.shard)]
    gates = [gate for gate in gates if not gate.only_reports]
    short = [gate.name for gate in gates if not gate.held]
    if not short and summary.shard:
        return Verdict("warn", "Shard finished", " ".join(shard_lines(summary)))
    note = "".join(f" {line}" for line in selection_lines(summary))
    if not short:
        return Verdict("good", "Passed", f"Every gate held.{note}")
    names = ", ".join(dict.fromkeys(short))
    return Verdict(
        "bad", "Failed", f"{len(short):,} of {counted(len(gates), 'gate')} fell short: {names}.{note}"
    )


def gate_details(gate: Gate, most_flips: int) -> list[str]:
    return [*gate.notes, *flip_lines(gate.flips, gate.flipped, most_flips)]
