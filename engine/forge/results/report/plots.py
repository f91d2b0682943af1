"""The geometry of the pictures. Places are shares of the whole, so that a picture fits any width."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

from msgspec import Struct

from forge.core.figures import ScoreResult

_MOST_SERIES = 12
_BINS_PER_TICK = 10
_WIDEST_LINEAR_SPREAD = 30
_MOST_LABELS = 120
_MOST_CONFUSIONS = 12


class Axis(Struct):
    ticks: list[float]

    def place(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


def axis_over(values: Iterable[float], *, is_share: bool = False) -> Axis:
    """Round ticks that span the values. A share's stay within 0 and 1."""
    known = list(values) or [0, 1]
    low, high = min(known), max(known)
    step = _round_step(max((high - low) / 4, 0.01 if is_share else max(abs(high), 1e-9) / 1000))
    first, last = math.floor(low / step), math.ceil(high / step)
    if first == last:
        first, last = first - (low != 0), last + (not is_share or high < 1)
    return Axis([round(step * place, 15) for place in range(first, last + 1)])


def _round_step(wanted: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(wanted))
    return next(size * magnitude for size in (1, 2, 5, 10) if size * magnitude >= wanted)


class Square(Struct):
    """The rows with one expected label and one prediction. `predicted` is None for the last two columns."""

    x: int
    y: int
    expected: str
    predicted: str | None
    rows: int
    share: float
    """Of the rows that expect the label."""


class Confusion(Struct):
    labels: list[str]
    labels_cut: int
    squares: list[Square]
    """The column after the labels' is for any other prediction, and the next is for none."""
    commonest: list[tuple[int, str, str]]
    """The mistakes: how many rows, the expected label and the predicted one."""


def confusion_of(score: ScoreResult) -> Confusion:
    """Of too many labels, those with the most mistakes are drawn."""
    missed = {label: each.n * (1 - each.recall) for label, each in score.labels.items()}
    labels = sorted(sorted(missed, key=lambda label: -missed[label])[:_MOST_LABELS])
    places, squares = {label: place for place, label in enumerate(labels)}, []
    for y, label in enumerate(labels):
        result = score.labels[label]
        known = [
            (places[each], each, rows) for each, rows in score.confusion[label].items() if each in places
        ]
        others = result.n - result.failed - sum(rows for _, _, rows in known)
        for x, predicted, rows in (
            *known,
            (len(labels), None, others),
            (len(labels) + 1, None, result.failed),
        ):
            if rows:
                squares.append(Square(x, y, label, predicted, rows, rows / result.n))
    mistakes = [
        (rows, expected, predicted)
        for expected, predictions in score.confusion.items()
        for predicted, rows in predictions.items()
        if predicted != expected
    ]
    mistakes.sort(key=lambda each: -each[0])
    return Confusion(labels, len(missed) - len(labels), squares, mistakes[:_MOST_CONFUSIONS])


class Series(Struct):
    name: str
    count: int
    median: float
    p95: float
    most: float
    median_place: float
    heights: dict[int, float]
    """By bin. Each series is scaled to its own tallest."""


class Plot(Struct):
    """Histograms that share an axis."""

    series: list[Series]
    series_cut: int
    ticks: list[float]
    is_log: bool

    @property
    def bins(self) -> int:
        return (len(self.ticks) - 1) * _BINS_PER_TICK

    def bin_of(self, value: float) -> float:
        first, last = self.ticks[0], self.ticks[-1]
        if self.is_log:
            return self.bins * math.log(max(value, first) / first) / math.log(last / first)
        return self.bins * value / last


def plot(samples: Mapping[str, Mapping[float, int]], least_tick: float) -> Plot:
    """`samples` holds, for each name, how often each value was seen."""
    seen = {name: counts for name, counts in samples.items() if counts}
    if not seen:
        return Plot([], 0, [], is_log=False)
    largest = set(sorted(seen, key=lambda name: -sum(seen[name].values()))[:_MOST_SERIES])
    shown = {name: counts for name, counts in seen.items() if name in largest}
    low = max(min(min(counts) for counts in shown.values()), least_tick / _BINS_PER_TICK)
    high = max(least_tick, *(max(counts) for counts in shown.values()))
    lowest_median = max(low, min(_quantile(counts, 0.5) for counts in shown.values()))
    is_log = high > lowest_median * _WIDEST_LINEAR_SPREAD
    ticks = _log_ticks(low, high) if is_log else _linear_ticks(high, least_tick)
    result = Plot([], len(seen) - len(shown), ticks, is_log)
    result.series = [_series(name, counts, result) for name, counts in shown.items()]
    return result


def _log_ticks(low: float, high: float) -> list[float]:
    return [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]


def _linear_ticks(high: float, least_tick: float) -> list[float]:
    step = _round_step(max(high / 5, least_tick))
    return [step * place for place in range(math.floor(high / step) + 2)]


def _quantile(counts: Mapping[float, int], share: float) -> float:
    """By nearest rank, so it is a value that was seen."""
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    return values[bisect_left(ranks, share * ranks[-1])]


def _series(name: str, counts: Mapping[float, int], axis: Plot) -> Series:
    bins: Counter[int] = Counter()
    for value, count in counts.items():
        bins[min(int(axis.bin_of(value)), axis.bins - 1)] += count
    tallest, median = max(bins.values()), _quantile(counts, 0.5)
    return Series(
        name,
        bins.total(),
        median,
        _quantile(counts, 0.95),
        max(counts),
        median_place=axis.bin_of(median) / axis.bins,
        heights={place: count / tallest for place, count in sorted(bins.items())},
    )
