"""Intervals and tests for figures that were measured on the same rows.

Rows are resampled in blocks, of which only the totals are kept, so the cost does not grow with the rows.
Every draw is seeded, so the same rows give the same figures.
"""

import math
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import compress, product, starmap
from operator import mul
from random import Random
from statistics import NormalDist, pstdev
from typing import Any

from forge.core.aggregates import Aggregate, Totals
from forge.core.figures import ALPHA, Interval

_NORMAL = NormalDist()
_Z = _NORMAL.inv_cdf(1 - ALPHA / 2)
_RESAMPLES = 1000
_RESAMPLES_OF_MANY = 250
_MANY_ROWS = 10_000
"""With so many, the interval is narrow, and fewer resamples place its ends well enough."""
_MOST_EXACT_KEYS = 64
_MOST_ENUMERATED = 11
_MOST_SWAPS = 2000
_ENOUGH_SWAPS = 100
_PLAIN_Z = 5
_MOST_PACKED = 2**48
"""Sums of a few thousand numbers below this fit in 64 bits."""


def binomial_tail(count: int, trials: int) -> float:
    """The chance of `count` heads or more in so many tosses of a fair coin."""
    if count <= 0:
        return 1
    if count * 2 <= trials:
        return 1 - binomial_tail(trials - count + 1, trials)
    ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
    term, total = math.exp(ways - trials * math.log(2)), 0.0
    while term > total * 1e-17:
        total += term
        term *= (trials - count) / (count + 1)
        count += 1
    return total


def mcnemar(only_a: int, only_b: int) -> float:
    """The exact two-sided p, from how many rows passed on one side only."""
    return min(1, 2 * binomial_tail(max(only_a, only_b), only_a + only_b))


def paired_rate_interval(only_a: int, only_b: int, rows: int) -> Interval:
    """Bonett and Price's, for a's rate less b's."""
    a, b = (only_a + 1) / (rows + 2), (only_b + 1) / (rows + 2)
    spread = _Z * math.sqrt((a + b - (a - b) ** 2) / (rows + 2))
    seen = (only_a - only_b) / rows
    return max(-1, min(seen, a - b - spread)), min(1, max(seen, a - b + spread))


def holm(ps: Sequence[float], tests: int) -> list[float]:
    """Holm's adjusted p-values. Those of the `tests` that are not given count as 1."""
    adjusted, least = [1.0] * len(ps), 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[index] = least = max(least, min(1, ps[index] * (tests - rank)))
    return adjusted


def add_totals(totals: dict[Any, float], more: Totals) -> None:
    for key, amount in more.items():
        totals[key] = totals.get(key, 0) + amount


def figure_of(aggregate: Aggregate, totals: Iterable[tuple[Any, float]]) -> float:
    figure = float(aggregate.figure({key: amount for key, amount in totals if amount}))
    if not math.isfinite(figure):
        raise ValueError(f"it gave {figure}")
    return figure


class Blocks:
    """One side's totals in each block that has a row. Add every block before reading a figure."""

    def __init__(self, aggregate: Aggregate) -> None:
        self.aggregate = aggregate
        self.blocks: list[Totals] = []
        self.rows = 0

    def add(self, values: Sequence[Any]) -> None:
        if values:
            self.blocks.append(self.aggregate.count(values))
            self.rows += len(values)

    @cached_property
    def totals(self) -> Totals:
        totals: dict[Any, float] = {}
        for block in self.blocks:
            add_totals(totals, block)
        return totals

    @cached_property
    def value(self) -> float:
        return figure_of(self.aggregate, self.totals.items())

    @cached_property
    def draws(self) -> list[float]:
        """The figure in each bootstrap resample. Sides with the same rows draw the same blocks."""
        columns = _columns(self.blocks, _stand_in(self.aggregate, self.totals))
        keys, sums = list(columns), _weighted_sums(list(columns.values()))
        count = _RESAMPLES if self.rows < _MANY_ROWS else _RESAMPLES_OF_MANY
        return [
            figure_of(self.aggregate, zip(keys, sums(times), strict=True))
            for times in _resamples(len(self.blocks), count)
        ]

    @property
    def interval(self) -> Interval | None:
        return _percentiles(self.draws, len(self.blocks))


def _stand_in(aggregate: Aggregate, totals: Totals) -> dict[Any, Any]:
    if aggregate.coarsen is None or len(totals) <= _MOST_EXACT_KEYS:
        return {key: key for key in totals}
    return dict(zip(totals, map(aggregate.coarsen(totals), totals), strict=True))


def _columns(blocks: list[Totals], stand_in: dict[Any, Any]) -> dict[Any, list[float]]:
    """For each key, its total in each block."""
    columns: dict[Any, list[float]] = {key: [0] * len(blocks) for key in dict.fromkeys(stand_in.values())}
    for index, block in enumerate(blocks):
        for key, amount in block.items():
            columns[stand_in[key]][index] += amount
    return columns


def _weighted_sums(columns: list[list[Any]]) -> Callable[[Sequence[int]], Sequence[float]]:
    """Gives each column's sum under one set of weights.

    A block's counts are packed into one long integer, 64 bits each, so that one pass adds all the columns.
    """
    if not all(type(each) is int and abs(each) < _MOST_PACKED for column in columns for each in column):
        return lambda weights: [math.sumprod(weights, column) for column in columns]
    size, order = 8 * len(columns), sys.byteorder
    signs = int.from_bytes(array("Q", [1 << 63] * len(columns)), order)
    blocks = zip(*columns, strict=True)
    packed = [(int.from_bytes(array("q", block), order) ^ signs) - signs for block in blocks]

    def sums(weights: Sequence[int]) -> Sequence[float]:
        by_weight: dict[int, int] = {}  # There are few, and multiplying a long integer is slow.
        for weight, block in compress(zip(weights, packed, strict=False), weights):
            by_weight[weight] = by_weight.get(weight, 0) + block
        total = sum(starmap(mul, by_weight.items()), signs)
        return array("q", (total ^ signs).to_bytes(size, order))

    return sums


@lru_cache(4)
def _resamples(blocks: int, count: int) -> list[list[int]]:
    """How many times each block is drawn, in each resample."""
    random, places = Random(0), range(blocks)
    drawn = (Counter(random.choices(places, k=blocks)) for _ in range(count))
    return [[times.get(place, 0) for place in places] for times in drawn]


def _percentiles(draws: list[float], blocks: int) -> Interval | None:
    """Hesterberg's expanded percentiles, since the plain ones are too narrow for few rows."""
    if (freedom := blocks - 1) < 1:
        return None
    t = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    tail = _NORMAL.cdf(-t * math.sqrt(blocks / freedom))
    ordered, outside = sorted(draws), max(0, int(tail * (len(draws) + 1)) - 1)
    return ordered[outside], ordered[-1 - outside]


def _differences(a: Blocks, b: Blocks) -> list[float]:
    return [ours - theirs for ours, theirs in zip(a.draws, b.draws, strict=True)]


def difference_interval(a: Blocks, b: Blocks) -> Interval | None:
    return _percentiles(_differences(a, b), len(a.blocks))


def detectable_difference(a: Blocks, b: Blocks, alpha: float) -> float | None:
    """About the least that a one-sided test would find. None if the rows are too few to find any."""
    if 0.5 ** len(a.blocks) > alpha:
        return None
    return pstdev(_differences(a, b)) * _NORMAL.inv_cdf(1 - alpha)


def detectable_breaks(fixed: int, passed: int, alpha: float) -> int | None:
    """How many of the rows that passed must break, against so many fixed, for a one-sided test to find it."""
    candidates = range(fixed + 1, passed + 1)
    return next((broke for broke in candidates if binomial_tail(broke, broke + fixed) <= alpha), None)


def permutation_p(a: Blocks, b: Blocks) -> float:
    """Two-sided: how often the sides differ as much when each block's two sides may be swapped."""
    differing = [pair for pair in zip(a.blocks, b.blocks, strict=True) if pair[0] != pair[1]]
    if not differing:
        return 1
    gap_after = _swapper(a, b, differing)
    seen = gap_after([0] * len(differing))
    as_large = seen - 1e-11 * max(abs(a.value), abs(b.value))
    if len(differing) <= _MOST_ENUMERATED:
        # Swapping every block gives the same gap, so the first may stay.
        gaps = [gap_after((0, *swaps)) for swaps in product((0, 1), repeat=len(differing) - 1)]
        return sum(gap >= as_large for gap in gaps) / len(gaps)
    gaps, hits = [], 0
    for swaps in _swaps(len(differing)):
        gaps.append(gap := gap_after(swaps))
        hits += gap >= as_large
        if hits == _ENOUGH_SWAPS:  # Besag and Clifford's rule: a large p needs few draws.
            return hits / len(gaps)
        if not hits and len(gaps) in (_ENOUGH_SWAPS, _MOST_SWAPS) and gaps.count(0) * 2 < len(gaps):
            # No number of draws could measure so small a p, which Holm's correction may need.
            z = seen / math.sqrt(math.sumprod(gaps, gaps) / len(gaps))
            if z > _PLAIN_Z or len(gaps) == _MOST_SWAPS:
                tail = max(math.erfc(z / math.sqrt(2)), 2 * 0.5 ** len(differing))
                return min(tail, 1 / (_MOST_SWAPS + 1))
    return (hits + 1) / (len(gaps) + 1)


def _swapper(a: Blocks, b: Blocks, pairs: list[tuple[Totals, Totals]]) -> Callable[[Sequence[int]], float]:
    """Gives how far apart the sides are once those of `pairs` that are marked 1 have been swapped."""
    pooled = dict(a.totals)
    add_totals(pooled, b.totals)
    stand_in = _stand_in(a.aggregate, pooled)
    whole = _columns([a.totals, b.totals], stand_in)
    ours, theirs = (_columns([pair[side] for pair in pairs], stand_in) for side in (0, 1))
    sums = _weighted_sums([[y - x for x, y in zip(ours[key], theirs[key], strict=True)] for key in whole])

    def gap_after(swaps: Sequence[int]) -> float:
        moved = list(zip(whole.items(), sums(swaps), strict=True))
        first = figure_of(a.aggregate, [(key, sides[0] + amount) for (key, sides), amount in moved])
        return abs(
            first - figure_of(a.aggregate, [(key, sides[1] - amount) for (key, sides), amount in moved])
        )

    return gap_after


def _swaps(blocks: int) -> Iterator[list[int]]:
    random = Random(0)
    return ([byte & 1 for byte in random.randbytes(blocks)] for _ in range(_MOST_SWAPS))
