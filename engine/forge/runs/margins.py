"""A job's gates as sums over its rows, which is the form in which `--until-decided` can test them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from forge.core.figures import CheckResult, Comparison, Rate, ScoreChange, ScoreResult
from forge.core.summary import Combination
from forge.pipeline.model import Check, Score
from forge.results.changes import fits
from forge.results.paired import MISSING, Measure, Record
from forge.runs.baseline import Baseline
from forge.runs.job import Job

Facts = dict[str, Any]
"""A row's `_forge`."""
Result = CheckResult | Comparison | ScoreResult | ScoreChange


class NotARate(Exception):
    """A mean turned out to be of numbers. They have no bounds, so any row could change its verdict."""


class Margin(NamedTuple):
    """What each row adds to a sum that is at least 0 exactly when a limit is kept."""

    of: Callable[[Facts, Facts | None], float]
    """From the row's facts, and those that it has in the baseline."""
    low: float
    high: float


class GateSums(NamedTuple):
    name: str
    combination: int
    result: Callable[[Combination], Result | None]
    margins: list[Margin]
    """It holds if all do. With none, only every row can decide it."""


def sums_of_gates(job: Job, baseline: Baseline | None) -> Iterator[GateSums]:
    count, checks = len(job.graphs), job.pipeline.checks
    old_rates: dict[tuple[int, str], Rate] = defaultdict(Rate)
    for place, old in enumerate(baseline.facts_for(job.items()) if baseline and checks else ()):
        for check in checks:
            old_rates[place % count, check.name].count(old["checks"].get(check.name) if old else None, False)
    for index in range(count):
        for number, check in enumerate(checks):
            old_rate = old_rates[index, check.name] if baseline else None
            yield from _of_check(check, index, partial(lambda n, each: each.checks[n], number), old_rate)
        for number, score in enumerate(job.pipeline.scores):
            result = partial(lambda n, each: each.scores[n], number)
            yield from _of_score(score, index, result, has_baseline=baseline is not None)


def _of_check(
    check: Check, index: int, result: Callable[[Combination], CheckResult], old: Rate | None
) -> Iterator[GateSums]:
    measure = Measure(check.name, is_check=True)
    yield GateSums(check.name, index, result, [_bound(measure, check.min_rate, 1)])
    if old is not None:
        drop = check.max_drop
        margins = [] if drop == "chance" else [_fall(measure, drop, 1, old.rate or 0)]
        yield GateSums(
            f"{check.name} against the baseline", index, lambda each: result(each).baseline, margins
        )


def _of_score(
    score: Score, index: int, result: Callable[[Combination], ScoreResult], *, has_baseline: bool
) -> Iterator[GateSums]:
    def measure(sign: int) -> Measure:
        return Measure(score.name, score.aggregate, has_expected=score.expected is not None, failure=sign < 0)

    may_be_rate = score.aggregate_name in ("mean", "accuracy")
    limits = [(limit, sign) for limit, sign in ((score.min, 1), (score.max, -1)) if limit is not None]
    if limits:
        margins = [_bound(measure(sign), limit, sign) for limit, sign in limits if may_be_rate]
        yield GateSums(score.name, index, result, margins)
    if has_baseline and (drop := score.max_drop) is not None:
        sign = -1 if score.lower_is_better else 1
        margins = [_fall(measure(sign), drop, sign)] if may_be_rate and drop != "chance" else []
        yield GateSums(
            f"{score.name} against the baseline", index, lambda each: result(each).baseline, margins
        )


def _bound(measure: Measure, limit: float, sign: int) -> Margin:
    """`sign` is 1 where higher is better, and otherwise -1."""

    def margin(new: Facts, _: Facts | None) -> float:
        entry = _entry(measure, new)
        return 0 if entry is None else sign * (_outcome(measure, entry) - limit)

    ends = (0, sign * -limit, sign * (1 - limit))
    return Margin(margin, min(ends), max(ends))


def _fall(measure: Measure, max_drop: float, sign: int, old_rate: float | None = None) -> Margin:
    """A check also counts rows that it skipped in the baseline. They are set against its whole `old_rate`."""

    def margin(new: Facts, old: Facts | None) -> float:
        if old is None or not (measure.is_check or fits(measure, old["scores"].get(measure.name))):
            return 0
        was, now = _entry(measure, old), _entry(measure, new)
        if was is None:
            return 0 if now is None or old_rate is None else now - old_rate + max_drop
        now = measure.miss(was) if now is None else now
        return sign * (_outcome(measure, now) - _outcome(measure, was)) + max_drop

    return Margin(margin, min(0, max_drop - 1), 1 + max_drop)


def _entry(measure: Measure, facts: Facts) -> Any:
    """None if the row does not count."""
    [entry] = measure.column([Record(0, 0, facts["checks"], facts.get("scores", {}), {})])
    return None if entry is MISSING else entry


def _outcome(measure: Measure, entry: Any) -> bool:
    [outcome] = measure.counted([entry])
    if type(outcome) is not bool:
        raise NotARate
    return outcome
