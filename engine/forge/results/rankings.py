"""Which combination won each check and score, as tables of text that each kind of summary shares."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from forge.core.figures import Contrast
from forge.core.summary import Combination, Summary
from forge.core.text import one_line
from forge.results.text import amount, cost_of, figure, label, p_of, signed

_LONG_NAME = 40
HEADINGS = ("Combination", "Value", "Against the best", "95% interval", "p", "Verdict", "Cost")
_VERDICTS = {"better": "worse", "worse": "better on the rows that both have"}

Namer = Callable[[dict[str, Any]], str]
"""From matrix values to what a headline calls their combination."""


class Ranking(NamedTuple):
    headline: str
    rows: list[tuple[str, ...]]
    """Best first, with a cell for each of HEADINGS."""
    is_level: bool
    """No combination is ahead of another."""


def rankings(summary: Summary, name_of: Namer = label) -> Iterator[Ranking]:
    so_far = "" if summary.is_complete else ", on the rows so far"
    by_matrix = {repr(each.matrix): each for each in summary.combinations}
    for name, group in groupby(summary.comparisons, lambda each: each.name):
        contrasts = list(group)
        best = by_matrix[repr(contrasts[0].a)]
        verdict = "best" if contrasts[0].difference else "joint best"
        rows: list[tuple[str, ...]] = [
            (label(best.matrix), _value(best, name), "", "", "", verdict, cost_of(best))
        ]
        rows += [_row(each, by_matrix[repr(each.b)]) for each in contrasts]
        yield Ranking(
            f"{one_line(name)}{so_far}: {_headline(contrasts, name_of)}",
            rows,
            not any(each.difference for each in contrasts),
        )


def _value(combination: Combination, name: str) -> str:
    figures = {each.name: figure(each.rate, True) for each in combination.checks}
    return (figures | {each.name: figure(each.value, each.is_share) for each in combination.scores})[name]


def _row(contrast: Contrast, other: Combination) -> tuple[str, ...]:
    ends = [signed(-end, contrast.is_share, unit=False) for end in reversed(contrast.interval or ())]
    return (
        label(other.matrix),
        _value(other, contrast.name),
        signed(-contrast.difference, contrast.is_share),
        " to ".join(ends),
        p_of(contrast.p),
        _VERDICTS.get(contrast.verdict, contrast.verdict),
        cost_of(other),
    )


def _headline(contrasts: list[Contrast], name_of: Namer) -> str:
    best, close = name_of(contrasts[0].a), [each for each in contrasts if each.verdict != "better"]
    if not close:
        lead = amount(min(abs(each.difference) for each in contrasts), contrasts[0].is_share)
        if len(contrasts) == 1:
            return f"{best} is better than {name_of(contrasts[0].b)}, by {lead}"
        return f"{best} is better than each other combination, by {lead} or more"
    if any(each.verdict == "worse" for each in close):
        return f"{best} comes first, but only because the combinations have different rows"
    others = name_of(close[0].b) if len(close) == 1 else f"{len(close)} others"
    if (gap := min(abs(each.difference) for each in close)) and close[0] is contrasts[0]:
        tie = f"{best} leads by {amount(gap, close[0].is_share)}, but cannot be told apart from {others}"
    else:
        tie = f"{best} and {others} cannot be told apart"
    return tie if len(close) == len(contrasts) else f"{tie}; the first is better than the rest"


def ranking_lines(ranking: Ranking, most: int) -> Iterator[str]:
    """The headline, and the table in columns. Long names come last, so that the figures stay in view."""
    yield ranking.headline
    if ranking.is_level:
        return
    rows = [HEADINGS, *ranking.rows[:most]]
    if any(len(row[0]) > _LONG_NAME for row in rows):
        rows = [(*row[1:], row[0]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
    if len(ranking.rows) > most:
        yield f"  and {len(ranking.rows) - most:,} more, which --summary and --report list"
