"""Each check and score with its combinations together, best first, as the overview draws them."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from forge.core.figures import CheckResult, Interval, ScoreResult
from forge.core.summary import Combination, Summary
from forge.results.rankings import rankings
from forge.results.report.index import RunIndex
from forge.results.report.plots import Axis, axis_over
from forge.results.text import combination_finder, label

_MOST_HEAD_TO_HEADS = 12
_LONG_LABEL = 32
"""Past this, a headline calls combinations by their letters."""


class Standing(Struct):
    """One combination in one measure."""

    index: int
    combination: Combination
    result: CheckResult | ScoreResult
    value: float | None
    interval: Interval | None
    cost: float | None
    versus: tuple[str, ...] | None = None
    """Against the best: the difference, its interval, p and the verdict."""
    head_to_head: tuple[int, int] | None = None
    """The inputs on which only the best is right, and those on which only this one is."""


class MeasureView(Struct):
    name: str
    is_check: bool
    is_share: bool
    needed: list[float]
    standings: list[Standing]
    axis: Axis
    headline: str | None = None
    is_lettered: bool = False
    cost_axis: Axis | None = None
    """If the costs are worth drawing."""


def is_priced(summary: Summary) -> bool:
    """Otherwise a cost is in tokens."""
    return all(each.usd is not None and not each.unpriced for each in summary.combinations) and any(
        each.usd for each in summary.combinations
    )


def measures_of(summary: Summary, index: RunIndex) -> Iterator[MeasureView]:
    first, combinations = summary.combinations[0], summary.combinations
    costs = [each.usd for each in combinations] if is_priced(summary) else list(map(_tokens, combinations))
    if any(each.uncounted != first.uncounted for each in combinations):
        costs = [None] * len(combinations)  # One that leaves out more would look cheaper.
    for place, score in enumerate(first.scores):
        scores = [each.scores[place] for each in combinations]
        standings = [
            Standing(n, combinations[n], each, each.value, each.interval, costs[n])
            for n, each in enumerate(scores)
        ]
        needed = [limit for limit in (score.min, score.max) if limit is not None]
        is_share = any(each.is_share for each in scores)
        yield _ranked(MeasureView(score.name, False, is_share, needed, standings, Axis([])), summary, index)
    for place, check in enumerate(first.checks):
        standings = [
            Standing(n, combinations[n], each, each.rate, each.interval if each.checked else None, costs[n])
            for n, each in enumerate(each.checks[place] for each in combinations)
        ]
        needed = [check.min_rate] * index.run.is_judged
        yield _ranked(MeasureView(check.name, True, True, needed, standings, Axis([])), summary, index)


def _tokens(combination: Combination) -> float | None:
    return (
        None
        if combination.input_tokens is None
        else combination.input_tokens + (combination.output_tokens or 0)
    )


def _ranked(view: MeasureView, summary: Summary, index: RunIndex) -> MeasureView:
    standings = view.standings
    figures = [end for each in standings for end in (each.value, *(each.interval or ())) if end is not None]
    view.axis = axis_over([*figures, *view.needed], is_share=view.is_share)
    costs = [each.cost for each in standings if each.cost is not None]
    if len(costs) == len(standings) and len(set(costs)) > 1 and figures:
        view.cost_axis = axis_over([0, *costs])
    contrasts = [each for each in summary.comparisons if each.name == view.name]
    if not contrasts:
        return view
    index_of = combination_finder([each.matrix for each in summary.combinations])
    order = [index_of(contrasts[0].a), *(index_of(each.b) for each in contrasts)]
    names = index.readers[1].names
    is_long = any(len(label(each.matrix)) > _LONG_LABEL for each in summary.combinations)
    [ranking] = rankings(
        replace(summary, comparisons=contrasts),
        (lambda matrix: names[index_of(matrix)]) if is_long else label,
    )
    for rank, (place, row) in enumerate(zip(order, ranking.rows, strict=True)):
        standings[place].versus = row[2:6]
        if 0 < rank <= _MOST_HEAD_TO_HEADS and index.has_matrix and not index.absence:
            best, other = (f"{view.name}: {names[each]}" for each in (order[0], place))
            wins = len(index.find("inputs", {"passes": best, "fails": other}))
            losses = len(index.find("inputs", {"passes": other, "fails": best}))
            standings[place].head_to_head = (wins, losses) if wins or losses else None
    view.headline, view.is_lettered = ranking.headline, is_long
    view.standings = [standings[each] for each in order] + [each for each in standings if each.versus is None]
    return view
