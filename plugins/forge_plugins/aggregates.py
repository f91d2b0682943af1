"""The built-in aggregates of scores."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import fsum
from typing import Any

from forge import Aggregate
from forge_plugins.filters.common import json_key

Totals = Mapping[Any, float]
Pair = tuple[Any, Any]

_RANK_GROWTH = 1.15


def _quantile(share: float, counts: Totals) -> float:
    """Between the two nearest ranks, as NumPy's and R's default is."""
    values = sorted(counts)
    ranks = list(accumulate(map(counts.__getitem__, values)))
    rank, part = divmod(share * (ranks[-1] - 1), 1)
    low = values[bisect_right(ranks, rank)]
    return float(low + (values[bisect_right(ranks, rank + 1)] - low) * part if part else low)


def _nearest_kept(share: float, counts: Totals) -> Callable[[float], float]:
    """A resampled quantile stays near this one, so values are kept densely there and sparsely far away."""
    values = sorted(counts)
    ranks = list(accumulate(map(counts.__getitem__, values)))
    middle, offset, places = int(share * (ranks[-1] - 1)), 0, set()
    while offset <= ranks[-1] * _RANK_GROWTH:
        places |= {max(0, middle - offset), min(ranks[-1] - 1, middle + offset)}
        offset = int(offset * _RANK_GROWTH) + 1
    kept = sorted({values[bisect_right(ranks, place)] for place in places})
    edges = [(low + high) / 2 for low, high in zip(kept, kept[1:], strict=False)]  # noqa: RUF007
    return lambda value: kept[bisect_left(edges, value)]


def _quantile_of(share: float) -> Aggregate:
    return Aggregate(partial(_quantile, share), coarsen=partial(_nearest_kept, share))


def _count_labels(pairs: Sequence[Pair]) -> Totals:
    totals: Counter[Pair] = Counter([("expected", expected) for _, expected in pairs])
    totals.update([("predicted", predicted) for predicted, _ in pairs])
    totals.update([("right", expected) for predicted, expected in pairs if predicted == expected])
    return totals


def _merging_unexpected(totals: Totals) -> Callable[[Pair], Pair]:
    """Labels that are never expected all count the same."""
    return lambda key: key if ("expected", key[1]) in totals else ("predicted", None)


def _by_label(totals: Totals) -> list[tuple[float, float, float]]:
    """For each label that is expected: how often, how often it was predicted, and how often rightly."""
    return [
        (count, totals.get(("predicted", label), 0), totals.get(("right", label), 0))
        for (role, label), count in totals.items()
        if role == "expected"
    ]


def _macro_f1(totals: Totals) -> float:
    labels = _by_label(totals)
    return fsum([2 * right / (expected + predicted) for expected, predicted, right in labels]) / len(labels)


def _kappa(totals: Totals) -> float:
    """Cohen's. It is 0 where chance alone would agree on every row."""
    labels = _by_label(totals)
    rows, right = sum(each[0] for each in labels), sum(each[2] for each in labels)
    by_chance = sum(expected * predicted for expected, predicted, _ in labels)
    return (right * rows - by_chance) / (rows * rows - by_chance) if rows * rows != by_chance else 0.0


def _of_labels(figure: Callable[[Totals], float]) -> Aggregate:
    return Aggregate(figure, ("labels",), _count_labels, coarsen=_merging_unexpected)


def _shared(predicted: list[Any], expected: list[Any]) -> int:
    for each in (*predicted, *expected):
        if type(each) is not str:
            break
    else:
        if len(unique := {*predicted}) == len(predicted):
            return len(unique.intersection(expected))  # The usual case, several times faster.
    return (Counter(map(json_key, predicted)) & Counter(map(json_key, expected))).total()


def _is_right(pair: Pair) -> bool:
    predicted, expected = pair
    if type(predicted) is list:
        return len(predicted) == len(expected) == _shared(predicted, expected)
    return bool(predicted == expected)


def _overlap(weight: float, pair: Pair) -> float:
    """Shared items over a weighted mean of the lengths: 1 gives precision, 0 recall, and a half F1."""
    predicted, expected = pair
    if not (predicted and expected):
        return float(predicted == expected)
    return _shared(predicted, expected) / (weight * len(predicted) + (1 - weight) * len(expected))


def _of_lists(weight: float) -> Aggregate:
    return Aggregate.mean_of(partial(_overlap, weight), ("lists",))


AGGREGATES: dict[str, Callable[[], Aggregate]] = {
    "mean": lambda: Aggregate.mean_of(lambda value: value),
    "median": partial(_quantile_of, 0.5),
    "p95": partial(_quantile_of, 0.95),
    "sum": lambda: Aggregate(lambda totals: totals.get("sum", 0), count=lambda values: {"sum": fsum(values)}),
    "accuracy": lambda: Aggregate.mean_of(_is_right, ("labels", "lists")),
    "macro_f1": partial(_of_labels, _macro_f1),
    "kappa": partial(_of_labels, _kappa),
    "precision": partial(_of_lists, 1),
    "recall": partial(_of_lists, 0),
    "f1": partial(_of_lists, 0.5),
}
