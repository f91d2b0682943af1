"""How checks and scores changed since an earlier run, and whether chance explains it."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec.structs import replace

from forge.core.figures import ALPHA, Comparison, MaxDrop, Rate, ScoreChange
from forge.core.values import canonical_json
from forge.results.paired import MISSING, Measure, Pair, PairedRows, Record
from forge.results.scores import noting_faults
from forge.results.statistics import holm
from forge.results.tally import is_by_fallback

Facts = Mapping[str, Any]
AnyChange = Comparison | ScoreChange
Comparisons = list[tuple[dict[str, Any], dict[str, AnyChange]]]
"""Each combination's matrix values, and its changes by name."""

_SERVER_FAULTS = frozenset(
    {"TRANSPORT", "TIMEOUT", "SERVER", "RATE_LIMIT", "STREAM_CLOSED", "QUOTA", "MODEL_NOT_FOUND", "AUTH"}
)


def is_unanswered(code: str | None) -> bool:
    """An old row with this error says nothing of the model, and as a miss would lower the old rate."""
    return code in _SERVER_FAULTS


def match_mark(matrix: dict[str, Any], cells: Mapping[str, Any], columns: list[str]) -> bytes:
    """The nth row of one run that has a mark is compared with the nth of the other that has it."""
    return sha256(canonical_json([matrix, *map(cells.get, columns)])).digest()[:16]


class ComparedScore(NamedTuple):
    measure: Measure
    change: ScoreChange
    """Its settings, which each combination copies."""
    lists_flips: bool = True
    """False where it is not known which of true and false is the worse, or another entry lists them."""


class Changes:
    def __init__(
        self,
        matrices: list[dict[str, Any]],
        checks: Mapping[str, MaxDrop],
        scores: Mapping[str, ComparedScore],
        *,
        only_counts: bool = False,
    ) -> None:
        """With `only_counts`, it finds how much there is to compare, and is never finished."""
        self.only_counts = only_counts
        self._scores = scores
        self._of_checks = [
            {name: Comparison(drop, Rate(), Rate()) for name, drop in checks.items()} for _ in matrices
        ]
        self._of_scores = [
            {name: replace(each.change, flips=[]) for name, each in scores.items()} for _ in matrices
        ]
        self.comparisons: Comparisons = [
            (matrix, {**self._of_checks[side], **self._of_scores[side]})
            for side, matrix in enumerate(matrices)
        ]
        values = [each.measure.name for each in scores.values() if not each.measure.has_expected]
        self._rows = PairedRows(2 * len(matrices), values)
        self._counts = [0] * len(matrices)

    def add(self, side: int, old: Facts, new: Facts) -> Iterator[tuple[str, AnyChange, bool]]:
        """Counts a row of a combination. Gives each name whose result flipped, and whether it passes now."""
        for name, comparison in self._of_checks[side].items():
            passed, passes = old["checks"].get(name), new["checks"].get(name)
            comparison.rows += 1
            if passed is not None and passes is None:
                # Leaving it out would hide a lost pass, or let a dropped miss make up for one.
                comparison.unchecked += 1
                passes = False
            comparison.old.count(passed, old["by_fallback"])
            comparison.new.count(passes, is_by_fallback(new))
            if passed is not None and passes is not None and passed != passes:
                yield _flipped(name, comparison, passes)
        for name, change in self._of_scores[side].items():
            measure, _, lists_flips = self._scores[name]
            change.rows += 1
            if measure.name not in old["scores"]:
                continue
            if not fits(measure, before := old["scores"][measure.name]):
                del old["scores"][measure.name]  # It was another kind of score then.
                continue
            change.n += 1
            after = new.get("scores", {}).get(measure.name)
            if (
                lists_flips
                and before != after
                and (passes := _flip(measure, change, before, after)) is not None
            ):
                yield _flipped(name, change, passes)
        if not self.only_counts:
            key = self._counts[side] = self._counts[side] + 1
            self._rows.add(key, 2 * side, old, new)
            self._rows.add(key, 2 * side + 1, new, new)

    def finish(self) -> None:
        """Works out the figures and tests, once every row is in."""
        measures = {name: Measure(name, is_check=True) for name in self._of_checks[0]}
        for name, (measure, settings, lists_flips) in self._scores.items():
            has_worse_value = lists_flips and self._rows.is_boolean(measure.name)
            measures[name] = replace(measure, failure=settings.lower_is_better if has_worse_value else None)
        pairs = [
            (side, change, measures[name], Pair(measures[name].aggregate, is_exploded=self._rows.is_exploded))
            for side, (_, changes) in enumerate(self.comparisons)
            for name, change in changes.items()
        ]
        for block in self._rows.blocks():
            for side, change, measure, pair in pairs:
                with noting_faults(change) if isinstance(change, ScoreChange) else nullcontext():
                    _add_block(change, measure, pair, block[2 * side], block[2 * side + 1])
        by_chance = [change for _, change, _, _ in pairs if change.max_drop == "chance"]
        for _, change, _, pair in pairs:
            with noting_faults(change) if isinstance(change, ScoreChange) else nullcontext():
                _conclude(change, pair, ALPHA / max(1, len(by_chance)))
        tested = [change for change in by_chance if change.p_worse is not None]
        for change, p in zip(
            tested, holm([each.p_worse or 0 for each in tested], len(by_chance)), strict=True
        ):
            change.p_worse = p


def _flipped(name: str, change: AnyChange, passes: bool) -> tuple[str, AnyChange, bool]:
    change.broke += not passes
    change.fixed += passes
    return name, change, passes


def fits(measure: Measure, entry: Any) -> bool:
    if not (measure.has_expected and isinstance(entry, dict)):
        return not (measure.has_expected or isinstance(entry, dict))
    kinds = {type(entry[key]) is list for key in ("predicted", "expected") if entry[key] is not None}
    is_sound = entry["expected"] is not None and len(kinds) == 1 and type(entry["predicted"]) is not dict
    return is_sound and ("lists" if kinds.pop() else "labels") in measure.aggregate.takes


def _flip(measure: Measure, change: ScoreChange, before: Any, after: Any) -> bool | None:
    """Whether the row is right now, if it was the opposite before."""
    if measure.has_expected:
        assert measure.is_right is not None
        was, now = (
            fits(measure, each) and measure.is_right((each["predicted"], each["expected"]))
            for each in (before, after)
        )
    elif {type(before), type(after)} <= {bool, type(None)}:
        was, now = (each is (not change.lower_is_better) for each in (before, after))
    else:
        return None
    return None if was == now else bool(now)


def _add_block(
    change: AnyChange, measure: Measure, pair: Pair, olds: list[Record], news: list[Record]
) -> None:
    old, new = measure.column(olds), measure.column(news)
    for index, (before, after) in enumerate(zip(old, new, strict=True)):
        if (after is None or after is MISSING) and before is not None and before is not MISSING:
            new[index] = measure.miss(before)
            if new[index] is MISSING and isinstance(change, ScoreChange):
                change.missing += 1
    pair.add(measure.counted(new), measure.counted(old))


def _conclude(change: AnyChange, pair: Pair, alpha: float) -> None:
    upwards = False
    if isinstance(change, ScoreChange):
        change.n, upwards = pair.a.rows, change.lower_is_better
        if change.n and not change.error:
            change.old, change.new, change.is_share = pair.b.value, pair.a.value, pair.is_share
    if pair.a.rows:
        _, change.interval, change.p = pair.difference
        if change.max_drop == "chance":
            change.p_worse = pair.difference.one_sided(upwards=upwards)
            change.detectable = pair.detectable(alpha, upwards=upwards)
