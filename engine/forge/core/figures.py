"""The figures of checks and scores, their changes from a baseline, and whether their gates hold."""

import math
from typing import Any, Literal

from msgspec import Struct

_Z_95 = 1.959964
ALPHA = 0.05
"""A difference is taken for real when chance would give it no more often than this."""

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
