"""A run's summary for people: in a terminal, and as Markdown."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from forge.core.summary import Summary
from forge.core.text import counted, one_line
from forge.results.gates import Gate, check_gates, completion_gate, failures_gate, gate_details, gates_of
from forge.results.phases import named_phases, phase_views
from forge.results.rankings import HEADINGS, ranking_lines, rankings
from forge.results.text import (
    cause_of,
    cost_of,
    flip_lines,
    in_combination,
    label,
    overlap_of,
    selection_lines,
    shard_lines,
    spending,
    statuses,
    tool_error_lines,
)

_TERMINAL_MOST_CAUSES = 5
_TERMINAL_MOST_FLIPS = 5
_TERMINAL_MOST_RANKED = 10
# GitHub drops a step's summary that is over 1 MiB.
_MARKDOWN_MOST_GATES = 100
_MARKDOWN_MOST_LINES = 200
_MARKDOWN_MOST_LISTED = 10
_MARKS = {"PASS": "✅", "FAIL": "❌", "OPEN": "⏳", "INFO": "📊"}


def summary_lines(summary: Summary) -> Iterator[str]:
    yield f"{counted(summary.rows, 'row')} in {summary.seconds:.1f} s: {statuses(summary)}"
    yield spending(summary)
    yield from selection_lines(summary)
    yield from shard_lines(summary)
    if summary.baseline:
        yield overlap_of(summary.baseline)
    for phase in phase_views(summary):
        yield phase.line
        if phase.summary and len(summary.phases) > 1:
            yield from (f"  {line}" for line in _result_lines(phase.summary))
            if phase.is_earlier and phase.summary.output:
                yield f"  Wrote {phase.summary.output}"
    if len(summary.phases) <= 1:
        yield from _result_lines(summary)
    if summary.stop:
        yield f"Stopped: {summary.stop.code}: {one_line(summary.stop.message, 2000)}"
    if summary.output:
        yield f"Wrote {summary.output}"
    if summary.can_carry_on:
        yield "The same command carries on from here."


def _result_lines(summary: Summary) -> Iterator[str]:
    for combination in summary.combinations:
        indent = "  " if combination.matrix else ""
        if combination.matrix:
            yield f"{label(combination.matrix)}: {statuses(combination)}; {cost_of(combination)}".rstrip("; ")
        if combination.by_fallback:
            yield f"{indent}A fallback answered {counted(combination.by_fallback, 'row')}"
        failures = failures_gate(combination, summary.shard)
        for gate in (*check_gates(combination, summary.shard), *([] if failures.held else [failures])):
            yield f"{indent}{gate.verdict} {gate.name}: {gate.figures}"
            details = gate.notes if gate.flips_are_chance else gate_details(gate, _TERMINAL_MOST_FLIPS)
            yield from (f"{indent}  {line}" for line in details)
    for ranking in rankings(summary):
        yield from ("", *ranking_lines(ranking, _TERMINAL_MOST_RANKED))
    if summary.comparisons:
        yield ""
    yield from map(cause_of, summary.causes[:_TERMINAL_MOST_CAUSES])
    yield from tool_error_lines(summary)


def markdown_of(summary: Summary) -> str:
    return "\n".join(_markdown_lines(summary)) + "\n\n"


def _markdown_lines(summary: Summary) -> Iterator[str]:
    gates = [("", completion_gate(summary))]
    gates += [
        (where + in_combination(each.matrix), gate)
        for where, phase in named_phases(summary)
        for each in phase.combinations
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
    if lines := [phase.line for phase in phase_views(summary)]:
        yield from _block("Where the rows went", lines)
    for ranking in islice(chain.from_iterable(map(rankings, summary.phases_run)), _MARKDOWN_MOST_LISTED):
        yield from (
            "",
            f"**{_code(ranking.headline)}**",
            "",
            _table_row(HEADINGS),
            "|---" * len(HEADINGS) + "|",
        )
        for row in ranking.rows[:_MARKDOWN_MOST_LISTED]:
            yield _table_row([_code(row[0]), *row[1:]])
    yield from ("", "| Result | Gate | Figures |", "|---|---|---|")
    for where, gate in gates[:_MARKDOWN_MOST_GATES]:
        cells = (f"{_MARKS[gate.verdict]} {gate.verdict}", _code(gate.name + where), _code(gate.figures))
        yield _table_row(cells)
    if len(gates) > _MARKDOWN_MOST_GATES:
        yield from (
            "",
            f"{counted(len(gates) - _MARKDOWN_MOST_GATES, 'more gate')} not shown; failures come first.",
        )
    if slices := [
        one_line(f"{gate.name}{where} {note}", 1000) for where, gate in gates for note in gate.notes
    ]:
        yield from _block("Slices", slices)
    if summary.baseline:
        yield from _block("Against the baseline", [overlap_of(summary.baseline), *_flips(gates)])
    for where, phase in named_phases(summary):
        if phase.causes:
            yield from _block(f"Why rows failed{where}", map(cause_of, phase.causes[:_MARKDOWN_MOST_LISTED]))
        if phase.tool_errors:
            yield from _block(f"Tool errors{where}", tool_error_lines(phase))


def _table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "¦") for cell in cells) + " |"


def _flips(gates: list[tuple[str, Gate]]) -> Iterator[str]:
    for where, gate in gates:
        if gate.flipped:
            yield one_line(gate.name + where)
            yield from (f"  {line}" for line in flip_lines(gate.flips, gate.flipped, _MARKDOWN_MOST_LISTED))


def _block(title: str, lines: Iterable[str]) -> Iterator[str]:
    """An indented block is code, and nothing in it can end it."""
    yield from ("", f"#### {title}", "")
    yield from (f"    {line}" for line in islice(lines, _MARKDOWN_MOST_LINES))


def _code(text: str) -> str:
    """In a code span, data is neither markup, a link nor a mention."""
    text = one_line(text, 600)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
