"""Which combination won each check and score, as tables of text that each kind of summary shares."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from forge.core.summary import Combination, Contrast, Summary
from forge.core.text import one_line
from forge.results.text import amount, cost_of, figure, label, p_of, signed

HEADINGS = ("Combination", "Value", "Against the best", "95% interval", "p", "Verdict", "Cost")
_VERDICTS = {"better": "worse", "worse": "better on the rows that both have"}


class Ranking(NamedTuple):
    headline: str
    rows: list[tuple[str, ...]]
    """Best first, with a cell for each of HEADINGS."""


def rankings(summary: Summary) -> Iterator[Ranking]:
    by_matrix = {repr(each.matrix): each for each in summary.combinations}
    for name, group in groupby(summary.comparisons, lambda each: each.name):
        contrasts = list(group)
        best = by_matrix[repr(contrasts[0].a)]
        rows: list[tuple[str, ...]] = [
            (label(best.matrix), _value(best, name), "", "", "", "best", cost_of(best))
        ]
        rows += [_row(each, by_matrix[repr(each.b)]) for each in contrasts]
        yield Ranking(f"{one_line(name)}: {_headline(contrasts)}", rows)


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


def _headline(contrasts: list[Contrast]) -> str:
    best, close = label(contrasts[0].a), [each for each in contrasts if each.verdict != "better"]
    if not close:
        lead = amount(min(abs(each.difference) for each in contrasts), contrasts[0].is_share)
        if len(contrasts) == 1:
            return f"{best} is better than {label(contrasts[0].b)}, by {lead}"
        return f"{best} is better than each other combination, by {lead} or more"
    if any(each.verdict == "worse" for each in close):
        return f"{best} comes first, but only because the combinations have different rows"
    if len(close) == 1:
        tie = f"{best} and {label(close[0].b)} cannot be told apart"
    else:
        tie = f"{best} and {len(close)} others cannot be told apart"
    return tie if len(close) == len(contrasts) else f"{tie}; the first is better than the rest"


def ranking_lines(ranking: Ranking, most: int) -> Iterator[str]:
    """The headline, and the table in columns. The names, which may be long, come last."""
    yield ranking.headline
    rows = [(*row[1:], row[0]) for row in (HEADINGS, *ranking.rows[:most])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
    if len(ranking.rows) > most:
        yield f"  and {len(ranking.rows) - most:,} more, which --summary and --report list"
