"""The summary as Markdown, for a CI job's page."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from forge.core.summary import Summary
from forge.core.text import counted, one_line
from forge.results.gates import Gate, completion_gate, gates_of
from forge.results.text import (
    cause_of,
    flip_lines,
    in_combination,
    overlap_of,
    shard_lines,
    spending,
    tool_error_lines,
)

# GitHub drops a step's summary that is over 1 MiB.
_MOST_GATES = 100
_MOST_LINES = 200
_MOST_LISTED = 10
_MARKS = {"PASS": "✅", "FAIL": "❌", "OPEN": "⏳"}


def markdown_of(summary: Summary) -> str:
    return "\n".join(_lines(summary)) + "\n\n"


def _lines(summary: Summary) -> Iterator[str]:
    gates = [("", completion_gate(summary))]
    gates += [
        (in_combination(each.matrix), gate)
        for each in summary.combinations
        for gate in gates_of(each, summary.shard)
    ]
    gates.sort(key=lambda pair: pair[1].held)
    success = "finished a shard" if summary.shard else "passed"
    verdict = f"failed with exit code {summary.exit_code}" if summary.exit_code else success
    yield from (
        "",
        f"### {_code(summary.pipeline)} {verdict}",
        "",
        f"{spending(summary)}; {summary.seconds:.1f} s",
    )
    if summary.shard:
        yield from _block("One shard of the job", shard_lines(summary))
    yield from ("", "| Result | Gate | Figures |", "|---|---|---|")
    for where, gate in gates[:_MOST_GATES]:
        cells = (f"{_MARKS[gate.verdict]} {gate.verdict}", _code(gate.name + where), _code(gate.figures))
        yield "| " + " | ".join(cell.replace("|", "¦") for cell in cells) + " |"
    if len(gates) > _MOST_GATES:
        yield from ("", f"{counted(len(gates) - _MOST_GATES, 'more gate')} not shown; failures come first.")
    if summary.baseline:
        yield from _block("Against the baseline", [overlap_of(summary.baseline), *_flips(gates)])
    if summary.causes:
        yield from _block("Why rows failed", map(cause_of, summary.causes[:_MOST_LISTED]))
    if summary.tool_errors:
        yield from _block("Tool errors", tool_error_lines(summary))


def _flips(gates: list[tuple[str, Gate]]) -> Iterator[str]:
    for where, gate in gates:
        if gate.flipped:
            yield one_line(gate.name + where)
            yield from (f"  {line}" for line in flip_lines(gate.flips, gate.flipped, _MOST_LISTED))


def _block(title: str, lines: Iterable[str]) -> Iterator[str]:
    """An indented block is code, and nothing in it can end it."""
    yield from ("", f"#### {title}", "")
    yield from (f"    {line}" for line in islice(lines, _MOST_LINES))


def _code(text: str) -> str:
    """In a code span, data is neither markup, a link nor a mention."""
    text = one_line(text, 600)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
