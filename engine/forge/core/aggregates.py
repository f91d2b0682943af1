"""How the rows of a score become one figure."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import fsum
from typing import Any, Literal, Self

from msgspec import Struct

ScoreKind = Literal["value", "labels", "lists"]
Totals = Mapping[Any, float]


class Aggregate(Struct, frozen=True):
    """Rows are counted in batches, whose totals are added key by key, so none needs to stay in memory.

    A row is a number or a boolean, or a tuple of `predicted` and `expected`. A failed prediction is None.
    """

    figure: Callable[[Totals], float]
    """Of the totals of one row or more. No total that it is given is 0."""
    takes: tuple[ScoreKind, ...] = ("value",)
    count: Callable[[Sequence[Any]], Totals] = Counter
    """The totals of a batch of rows. By default, how often each was seen."""
    per_row: Callable[[Any], float] | None = None
    """Makes each row a number before it is counted. Set by `mean_of`."""
    coarsen: Callable[[Totals], Callable[[Any], Any]] | None = None
    """For totals with many keys: gives the key that stands in for each while rows are resampled."""

    @classmethod
    def mean_of(cls, per_row: Callable[[Any], float], takes: tuple[ScoreKind, ...] = ("value",)) -> Self:
        """The mean of a function of each row. If that gives booleans, the score is a pass rate."""
        return cls(_mean, takes, _sum_and_count, per_row)


def _sum_and_count(values: Sequence[float]) -> Totals:
    return {"sum": fsum(values), "rows": len(values)}


def _mean(totals: Totals) -> float:
    return totals.get("sum", 0) / totals["rows"]
