"""A run as one self-contained HTML page, with its histograms and the wording of its numbers."""

import base64
import hashlib
import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.resources import files
from itertools import accumulate
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import Struct

from forge.core.formats import RowFile
from forge.core.summary import CheckResult, Summary
from forge.core.text import counted, one_line, printable
from forge.results.gates import verdict_of
from forge.results.phases import phase_views
from forge.results.rankings import HEADINGS, rankings
from forge.results.report.rows import RowScan, listed_rows
from forge.results.text import change_of, cost_of, figure, label, score_change_of, score_of

_PACKAGE = "forge.results.report"
_MOST_SERIES = 12
_BINS_PER_TICK = 10
_WIDEST_LINEAR_SPREAD = 30


def write_report(summary: Summary, rows: RowFile, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(report_pieces(summary, rows))


def report_pieces(summary: Summary, rows: RowFile | str) -> Iterator[str]:
    """In place of the rows, a sentence may say why there are none."""
    absence, rows = (rows, RowFile(Path(os.devnull))) if isinstance(rows, str) else (None, rows)
    scan = RowScan(rows, [each.matrix for each in summary.combinations])
    style = _static("tokens.css", "report.css", "plots.css", "rows.css")
    script = Markup() if absence else _static("rows.js")
    page = _environment().get_template("page.html")
    return page.generate(
        absence=absence,
        summary=summary,
        name=Path(summary.pipeline).name,
        verdict=verdict_of(summary),
        phases=list(phase_views(summary)),
        rankings=list(rankings(summary)),
        ranking_headings=HEADINGS,
        causes={(each.step, each.code): f"{each.code} {each.step or ''}" for each in summary.causes},
        outcomes=scan.outcomes,
        listed=scan.listed,
        rows=listed_rows(scan),
        latency=plot({model: Counter(use.seconds) for model, use in summary.models.items()}, 0.001),
        input_tokens=_token_plot(scan.input_tokens),
        output_tokens=_token_plot(scan.output_tokens),
        uncounted=sum(counts[None] for counts in scan.output_tokens.values()),
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "base-uri 'none'; form-action 'none'",
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        change_of=change_of,
        check_rate=check_rate,
        cost_of=cost_of,
        counted=counted,
        dollars=dollars,
        duration=duration,
        figure=figure,
        label=label,
        line=one_line,
        number=number,
        percent=percent,
        place=place,
        points=points,
        printable=lambda text: printable(text.replace("\r\n", "\n")),
        score_change_of=score_change_of,
        score_of=score_of,
    )
    environment.globals.update(duration=duration, number=number)
    return environment


def _token_plot(tokens: Mapping[tuple[str, str], Counter[int | None]]) -> Plot:
    samples: dict[str, dict[float, int]] = {
        f"{step} · {model}": {size: count for size, count in counts.items() if size is not None}
        for (step, model), counts in tokens.items()
    }
    return plot(samples, 10)


def _static(*names: str) -> Markup:
    return Markup("".join((files(_PACKAGE) / "static" / name).read_text("utf-8") for name in names))


def _digest(source: str) -> str:
    """The policy lets only this exact source run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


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
    """Histograms that share an axis. Places and heights are shares of the whole, so it fits any width."""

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
    wanted = max(high / 5, least_tick)
    magnitude = 10.0 ** math.floor(math.log10(wanted))
    step = next(size * magnitude for size in (1, 2, 5, 10) if size * magnitude >= wanted)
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


def number(value: float) -> str:
    return f"{value:,.0f}"


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0.999 < share < 1 - 1e-12:
        return ">99.9%"
    if 1e-12 < share < 0.001:
        return "<0.1%"
    return f"{round(share * 100, 1):g}%"


def check_rate(check: CheckResult) -> str:
    """A rate that fell short is never rounded up to what it needed."""
    if check.rate is None:
        return "no rows"
    if not check.held and round(check.rate, 3) >= check.min_rate:
        return f"<{check.min_rate * 100:g}%"
    return percent(check.rate)


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.3g} h"
    if seconds >= 120:
        return f"{seconds / 60:.3g} min"
    return f"{seconds:.3g} s" if seconds >= 0.9995 or not seconds else f"{seconds * 1000:.3g} ms"


def place(share: float) -> str:
    """A coordinate in an SVG."""
    return f"{share * 100:.2f}%"


def points(change: float) -> str:
    """A change in a rate, in percentage points."""
    return f"{change * 100:+.3g} pt" if change else "same"


def dollars(usd: float) -> str:
    return f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}"
