"""A run's summary: its rows, spending and phases, and its exit code."""

from typing import Any, Literal

from msgspec import Struct

from forge.core.figures import CheckResult, Contrast, Overlap, ScoreResult

NO_INPUT = "NO_INPUT"
"""The code of a stop because a phase's rows could not be made, or were none."""


class Combination(Struct):
    """The rows of one combination of matrix values. Without a matrix there is one."""

    matrix: dict[str, Any]
    checks: list[CheckResult]
    ok: int = 0
    failed: int = 0
    pending: int = 0
    by_fallback: int = 0
    may_fail: int = 0
    scores: list[ScoreResult] = []
    usd: float | None = None
    """What its replies cost, reused ones included. None if none has a price."""
    unpriced: bool = False
    """Some reply has no price, and is not in `usd`. Those of `uncounted` steps are left aside."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    """Likewise. None if no step has counts, or one has them for only some rows."""
    uncounted: list[str] = []
    """The steps that these figures leave out, as no row has counts for them. One that embeds never has."""

    @property
    def rows(self) -> int:
        return self.ok + self.failed + self.pending


class Cause(Struct):
    """The rows that failed in one step with one code, and the first of them."""

    step: str | None
    code: str
    first_row: int
    message: str
    rows: int = 0


class ToolErrors(Struct):
    """The rows in which a model got an error in place of a tool's result, and the first of them."""

    step: str
    first_row: int
    message: str
    rows: int = 0


class ModelUse(Struct):
    """What this invocation sent to one model."""

    calls: int = 0
    failed_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    usd: float | None = None
    """None when the model has no price."""
    seconds: list[float] = []
    """How long replies took: all of them, or an even sample."""


class Stop(Struct):
    """Why a run ended early."""

    code: str
    message: str
    exit_code: int


class ShardNote(Struct):
    """The run was one shard of a job, and leaves the gates to the merge."""

    index: int
    count: int
    rows: int
    of_rows: int
    """Both count the input's rows."""
    limits: list[str]
    """Its part of each budget and limit, in words."""


class Selection(Struct):
    """The run was not asked to take the whole input."""

    by: Literal["limit", "sample", "until-decided"]
    rows: int
    of_rows: int | None = None
    """Both count the input's rows. A limit leaves the rest unread."""
    seed: int | None = None
    stopped_early: bool = False
    need_every_row: list[str] = []
    """The gates that cannot be known to hold any sooner."""


class RowFlow(Struct):
    """What reshaping did to a phase's rows, over all combinations."""

    rows_in: int = 0
    added: int = 0
    """By `explode`, beyond the first of each list."""
    merged: int = 0
    """By `group_by`, beyond the first of each group."""
    dropped: dict[str, int] = {}
    """By key."""

    def times(self, count: int) -> RowFlow:
        dropped = {key: rows * count for key, rows in self.dropped.items()}
        return RowFlow(self.rows_in * count, self.added * count, self.merged * count, dropped)


class PhaseResult(Struct):
    flow: RowFlow | None = None
    """None if the run ended before it."""
    summary: Summary | None = None
    """Its own figures, once a later phase has taken its place in the run's summary."""


class Summary(Struct):
    """With `then`, the rows and gates are those of the last phase that ran. Earlier ones passed theirs."""

    pipeline: str
    combinations: list[Combination]
    causes: list[Cause]
    models: dict[str, ModelUse] = {}
    reused: int = 0
    seconds: float = 0
    stop: Stop | None = None
    output: str | None = None
    baseline: Overlap | None = None
    shard: ShardNote | None = None
    tool_errors: ToolErrors | None = None
    selection: Selection | None = None
    comparisons: list[Contrast] = []
    phases: list[PhaseResult] = []
    """Empty for one phase that reshapes nothing."""

    @property
    def phases_run(self) -> list[Summary]:
        return [*(phase.summary for phase in self.phases if phase.summary), self]

    @property
    def has_last_phase(self) -> bool:
        return len(self.phases_run) >= len(self.phases)

    @property
    def rows(self) -> int:
        return self.ok + self.failed + self.pending

    @property
    def ok(self) -> int:
        return sum(each.ok for each in self.combinations)

    @property
    def failed(self) -> int:
        return sum(each.failed for each in self.combinations)

    @property
    def pending(self) -> int:
        return sum(each.pending for each in self.combinations)

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.models.values())

    @property
    def is_complete(self) -> bool:
        return self.stop is None and not self.pending

    @property
    def can_carry_on(self) -> bool:
        return not self.is_complete and not (self.stop and self.stop.code == NO_INPUT)

    @property
    def has_too_many_failures(self) -> bool:
        return any(each.failed > each.may_fail for each in self.combinations)

    @property
    def exit_code(self) -> int:
        if self.stop is not None and self.stop.exit_code != 4:
            return self.stop.exit_code
        if self.has_too_many_failures:
            return 3
        if not self.is_complete:
            return 4 if self.stop else 3
        if self.shard:
            return 0
        results: list[CheckResult | ScoreResult] = []
        for combination in self.combinations:
            results += [*combination.checks, *combination.scores]
        return (
            0 if all(each.held and (each.baseline is None or each.baseline.held) for each in results) else 1
        )
