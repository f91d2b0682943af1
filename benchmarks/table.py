"""The samples as a Markdown table of medians, each with its ratio to the floor."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

from bench import Sample


@dataclass
class Case:
    """One kind of work, and each tool's runs of it."""

    title: str
    limit: float | None = None
    """The most that forge may take, as a multiple of the floor's time."""
    floor_from: Case | None = None
    """For work that the floor cannot do, the case whose floor it is compared with."""
    rows: int | None = None
    """Given for cases that also show peak memory and time per row."""
    samples: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))

    def seconds(self, tool: str) -> float:
        return median(sample.seconds for sample in self.samples[tool])


MEMORY_LIMIT_MB = 150


def render(cases: list[Case], tools: list[str]) -> str:
    lines = [["Work", *tools, "Limit for forge"]]
    lines += [_times(case, tools) for case in cases]
    sized = [case for case in cases if case.rows]
    lines += [_memory(case, tools) for case in sized]
    lines += [_time_per_row(case, tools) for case in sized]
    return markdown(lines)


def markdown(lines: list[list[str]]) -> str:
    """The first line is the header."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)


def _times(case: Case, tools: list[str]) -> list[str]:
    floor = (case.floor_from or case).seconds("floor")
    seconds = {tool: case.seconds(tool) for tool in case.samples}
    cells = {tool: f"{each:.2f} s ({each / floor:.2f}x)" for tool, each in seconds.items()}
    outcome = verdict(seconds["forge"] / floor, case.limit, "x") if case.limit else ""
    return [case.title, *(cells.get(tool, "") for tool in tools), outcome]


def _memory(case: Case, tools: list[str]) -> list[str]:
    peaks = {tool: median(run.peak_bytes for run in runs) / 1e6 for tool, runs in case.samples.items()}
    cells = (f"{peaks[tool]:.0f} MB" if tool in peaks else "" for tool in tools)
    return [f"Peak memory, {case.title}", *cells, verdict(peaks["forge"], MEMORY_LIMIT_MB, " MB")]


def _time_per_row(case: Case, tools: list[str]) -> list[str]:
    cells = (
        f"{case.seconds(tool) / case.rows * 1e6:.0f} us" if tool in case.samples else "" for tool in tools
    )
    return [f"Time per row, {case.title}", *cells, ""]


def verdict(value: float, limit: float, unit: str) -> str:
    return f"{limit:g}{unit}: {'met' if value <= limit else 'MISSED'}"
