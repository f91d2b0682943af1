"""A run's figures and gates."""

import math
from typing import Any, Literal

from msgspec import Struct

_Z_95 = 1.959964
ALPHA = 0.05
"""A difference is taken for real when chance would give it no more often than this."""

NO_INPUT = "NO_INPUT"
"""The code of a stop because a phase's rows could not be made, or were none."""

MaxDrop = float | Literal["chance"]
Interval = tuple[float, float]


class Rate(Struct, kw_only=True):
    passed: int = 0
    checked: int = 0
    by_fallback: int = 0
    """How many of the checked rows a fallback answered."""

    @property
    def rate(self) -> float | None:
        return self.passed / self.checked if self.checked else None

    @property
    def fallback_share(self) -> float:
        return self.by_fallback / self.checked if self.checked else 0

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% confidence interval of the rate."""
        count, z = self.checked, _Z_95
        if not count:
            return 0, 1
        middle = (self.passed + z * z / 2) / (count + z * z)
        spread = z / (count + z * z) * math.sqrt(self.passed * (count - self.passed) / count + z * z / 4)
        return max(0, middle - spread), min(1, middle + spread)

    def count(self, passed: bool | None, by_fallback: bool) -> None:
        """None is a row that the check left out."""
        if passed is not None:
            self.checked += 1
            self.passed += passed
            self.by_fallback += by_fallback


class Flip(Struct):
    """A row whose result for a check is the opposite of the baseline's."""

    row: int
    old_row: int
    label: str
    """Its key, or else the start of its input values."""
    passes: bool
    """Whether it passes now."""
    answers: list[tuple[str, str, str]] = []
    """Each step whose value changed: its name, and a part of the old value and of the new."""


class Change(Struct, kw_only=True):
    """Whether chance explains a change from the baseline."""

    rows: int = 0
    """How many rows matched, those that the check or score leaves out included."""
    interval: Interval | None = None
    """The 95% interval of the new figure less the old."""
    p: float | None = None
    """Two-sided."""
    p_worse: float | None = None
    """For `max_drop: chance`: one-sided, and corrected for the number of such gates."""
    detectable: float | None = None
    """For `max_drop: chance`: about the smallest fall that would fail it, if any could."""
    is_open: bool = False
    """The run stopped early, and this gate was not decided."""

    def allows(self, drop: float | None, max_drop: MaxDrop) -> bool:
        if drop is None:
            return False
        if max_drop == "chance":
            return self.p_worse is not None and self.p_worse > ALPHA
        return drop <= max_drop


class Comparison(Change):
    """One check against the baseline, over the rows that both runs have."""

    max_drop: MaxDrop
    old: Rate
    new: Rate
    broke: int = 0
    fixed: int = 0
    flips: list[Flip] = []
    """The first of the flipped rows, those that broke ahead of those that were fixed."""
    unchecked: int = 0
    """Rows that had a result in the baseline and are skipped now. Each is a miss in `new`."""

    @property
    def drop(self) -> float | None:
        """How far the rate fell; negative if it rose."""
        old, new = self.old, self.new
        if not (old.checked and new.checked):
            return None
        # One rounding only, so that a fall of exactly `max_drop` equals it.
        return (old.passed * new.checked - new.passed * old.checked) / (old.checked * new.checked)

    @property
    def is_gate(self) -> bool:
        return self.max_drop == "chance" or self.max_drop < 1

    @property
    def held(self) -> bool:
        """Having compared nothing is a failure, unless no fall at all could have been one."""
        return not self.is_gate or self.allows(self.drop, self.max_drop)


class Overlap(Struct):
    """How the rows matched the baseline's."""

    path: str
    matched: int = 0
    only_old: int = 0
    only_new: int = 0
    unanswered: int = 0
    """Left out, because a server failed them in the baseline or they are pending now."""


class CheckResult(Rate):
    name: str
    min_rate: float
    baseline: Comparison | None = None
    is_open: bool = False

    @property
    def held(self) -> bool:
        """Whether it reached `min_rate`; `baseline` is a gate of its own. Checking nothing does not hold."""
        return self.rate is not None and self.rate >= self.min_rate


class ScoreChange(Change):
    """One score against the baseline, over the rows that have a value in both runs."""

    max_drop: MaxDrop | None = None
    lower_is_better: bool = False
    is_share: bool = False
    old: float | None = None
    new: float | None = None
    n: int = 0
    missing: int = 0
    """Rows that had a number in the baseline and have none now."""
    may_miss: int = 0
    broke: int = 0
    fixed: int = 0
    flips: list[Flip] = []
    """As a check's, where each row is right or wrong."""
    error: str | None = None

    @property
    def drop(self) -> float | None:
        """How much worse it got; negative if it got better."""
        if self.old is None or self.new is None:
            return None
        drop = self.new - self.old if self.lower_is_better else self.old - self.new
        return _rounded(drop) if _rounded(self.new) != _rounded(self.old) else 0

    @property
    def is_gate(self) -> bool:
        return self.max_drop is not None

    @property
    def held(self) -> bool:
        if self.max_drop is None:
            return True
        return not self.error and self.missing <= self.may_miss and self.allows(self.drop, self.max_drop)


class Slice(Struct):
    """A score over the rows that share one value of a `by`."""

    value: float | None
    n: int
    missing: int


class LabelResult(Struct):
    precision: float
    recall: float
    f1: float
    n: int
    """How many rows expect the label."""
    failed: int
    """How many of those have no prediction."""


class ScoreResult(Struct, kw_only=True):
    name: str
    aggregate: str
    value: float | None = None
    interval: Interval | None = None
    n: int = 0
    missing: int = 0
    """Rows that are left out because they have no number, or no expected label."""
    may_miss: int = 0
    min: float | None = None
    max: float | None = None
    max_drop: MaxDrop | None = None
    is_share: bool = False
    """It is a pass rate, and is shown as a percentage."""
    highest: float | None = None
    """For a boolean with both `min` and `max`: the value if the failed rows were true, which `max` gates."""
    by: dict[str, dict[str, Slice]] = {}
    figures: dict[str, float] = {}
    """For labels or lists: each of the built-in aggregates."""
    labels: dict[str, LabelResult] = {}
    confusion: dict[str, dict[str, int]] = {}
    """Rows by expected label, and then by predicted label."""
    baseline: ScoreChange | None = None
    error: str | None = None
    """Why a plugin's aggregate gave no figure, which fails the run."""
    is_open: bool = False

    @property
    def is_gate(self) -> bool:
        return (self.min, self.max, self.error) != (None, None, None)

    @property
    def held(self) -> bool:
        """Whether it is within `min` and `max`; `baseline` is a gate of its own."""
        if not self.is_gate:
            return True
        if self.error or self.value is None or self.missing > self.may_miss:
            return False
        is_low = self.min is not None and _rounded(self.value) < _rounded(self.min)
        is_high = self.max is not None and _rounded(self.highest or self.value) > _rounded(self.max)
        return not (is_low or is_high)


def _rounded(value: float) -> float:
    """Without the error of binary fractions, so that a figure exactly on its gate holds."""
    return float(f"{value:.12g}")


class Contrast(Struct):
    """A check or score of the best combination, `a`, against that of another, on the rows that both have."""

    name: str
    a: dict[str, Any]
    b: dict[str, Any]
    difference: float
    """a less b."""
    interval: Interval | None
    p: float
    """Two-sided, and corrected for the number of pairs of combinations."""
    n: int
    is_share: bool = False
    lower_is_better: bool = False

    @property
    def verdict(self) -> str:
        """`a` can be worse on these rows only if it has other rows too."""
        if self.p > ALPHA:
            return "cannot be told apart"
        return "better" if (self.difference < 0) == self.lower_is_better else "worse"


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
    """Some reply has no price, and is not in `usd`."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    """Likewise. None if a server did not count them."""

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
