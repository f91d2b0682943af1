"""The summary as a few lines for a terminal or a log."""

from collections.abc import Iterator

from forge.core.summary import Summary
from forge.core.text import counted, one_line
from forge.results.gates import check_gates, failures_gate
from forge.results.text import (
    cause_of,
    flip_lines,
    label,
    overlap_of,
    shard_lines,
    spending,
    statuses,
    tool_error_lines,
)

_MOST_CAUSES = 5
_MOST_FLIPS = 5


def summary_lines(summary: Summary) -> Iterator[str]:
    yield f"{counted(summary.rows, 'row')} in {summary.seconds:.1f} s: {statuses(summary)}"
    yield spending(summary)
    yield from shard_lines(summary)
    if summary.baseline:
        yield overlap_of(summary.baseline)
    for combination in summary.combinations:
        indent = "  " if combination.matrix else ""
        if combination.matrix:
            yield f"{label(combination.matrix)}: {statuses(combination)}"
        if combination.by_fallback:
            yield f"{indent}A fallback answered {counted(combination.by_fallback, 'row')}"
        failures = failures_gate(combination, summary.shard)
        for gate in (*check_gates(combination, summary.shard), *([] if failures.held else [failures])):
            yield f"{indent}{gate.verdict} {gate.name}: {gate.figures}"
            yield from (f"{indent}  {line}" for line in flip_lines(gate.flips, gate.flipped, _MOST_FLIPS))
    yield from map(cause_of, summary.causes[:_MOST_CAUSES])
    yield from tool_error_lines(summary)
    if summary.stop:
        yield f"Stopped: {summary.stop.code}: {one_line(summary.stop.message, 2000)}"
    if summary.output:
        yield f"Wrote {summary.output}"
    if not summary.is_complete:
        yield "The same command carries on from here."
