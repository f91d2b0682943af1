"""A run's summary for a terminal, as Markdown, as JUnit XML and as JSON.

The files that CI reads are marked as failed when a run starts, so they never show an earlier success.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import json
from msgspec.structs import asdict

from forge.core.errors import SetupError
from forge.core.figures import CheckResult, Comparison, Contrast, Rate, ScoreChange, ScoreResult
from forge.core.summary import Combination, ModelUse, Summary
from forge.core.text import counted, one_line
from forge.results.atomic_write import place_bytes
from forge.results.gates import Gate, check_gates, completion_gate, failures_gate, gates_of
from forge.results.phases import PhaseView, phase_views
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
_JUNIT_HEAD = b'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="forge"'
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_JUNIT_MOST_LISTED = 20
_JSON_HEAD = b'{\n  "forge_summary": '
_JSON_VERSION = 1
_TOTALS = ("rows", "ok", "failed", "pending", "calls", "reused", "seconds", "stop", "baseline", "causes")
_REASON = "The run ended without results. Its log has the cause."
_REPORT_HEAD = (
    b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="generator" content="forge">'
)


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
            details = gate.notes if gate.flips_are_chance else _details(gate, _TERMINAL_MOST_FLIPS)
            yield from (f"{indent}  {line}" for line in details)
    for ranking in rankings(summary):
        yield from ("", *ranking_lines(ranking, _TERMINAL_MOST_RANKED))
    if summary.comparisons:
        yield ""
    yield from map(cause_of, summary.causes[:_TERMINAL_MOST_CAUSES])
    yield from tool_error_lines(summary)


def _details(gate: Gate, most_flips: int) -> list[str]:
    return [*gate.notes, *flip_lines(gate.flips, gate.flipped, most_flips)]


def markdown_of(summary: Summary) -> str:
    return "\n".join(_markdown_lines(summary)) + "\n\n"


def _markdown_lines(summary: Summary) -> Iterator[str]:
    gates = [("", completion_gate(summary))]
    gates += [
        (where + in_combination(each.matrix), gate)
        for where, phase in _named_phases(summary)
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
    for where, phase in _named_phases(summary):
        if phase.causes:
            yield from _block(f"Why rows failed{where}", map(cause_of, phase.causes[:_MARKDOWN_MOST_LISTED]))
        if phase.tool_errors:
            yield from _block(f"Tool errors{where}", tool_error_lines(phase))


def _named_phases(summary: Summary) -> Iterator[tuple[str, Summary]]:
    for number, phase in enumerate(summary.phases_run, 1):
        yield f" in phase {number}" * (len(summary.phases) > 1), phase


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


def junit_of(summary: Summary) -> bytes:
    """A test case for each gate, so that it is red exactly when the exit code is not 0."""
    name = one_line(Path(summary.pipeline).stem)
    causes = list(map(cause_of, summary.causes[:_JUNIT_MOST_LISTED]))
    notes = [spending(summary), *([overlap_of(summary.baseline)] if summary.baseline else []), *causes]
    notes += [line for each in rankings(summary) for line in ranking_lines(each, _JUNIT_MOST_LISTED)]
    notes += [phase.line for phase in phase_views(summary)]
    cases = [(name, completion_gate(summary), [*shard_lines(summary), *notes])]
    for where, phase in _named_phases(summary):
        causes = list(map(cause_of, phase.causes[:_JUNIT_MOST_LISTED]))
        for combination in phase.combinations:
            group = name + where + in_combination(combination.matrix)
            failures, *checks = gates_of(combination, summary.shard)
            # Causes are the whole phase's, so they are told once.
            cases.append((group, failures, [] if failures.held else causes))
            causes = causes if failures.held else []
            cases += [(group, gate, _details(gate, _JUNIT_MOST_LISTED)) for gate in checks]
    return _junit_document(name, cases, summary.seconds)


def _unfinished_junit(pipeline: Path, reason: str) -> bytes:
    name = one_line(pipeline.stem)
    return _junit_document(name, [(name, Gate("the run finished", False, reason), [])], 0)


def _junit_document(name: str, cases: list[tuple[str, Gate, list[str]]], seconds: float) -> bytes:
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    failures = sum(not gate.held for _, gate, _ in cases)
    counts = {"tests": str(len(cases)), "failures": str(failures), "errors": "0", "time": f"{seconds:.3f}"}
    if skipped := sum(gate.is_open for _, gate, _ in cases):
        counts["skipped"] = str(skipped)
    root = Element("testsuites", {"name": "forge", **counts})
    suite = SubElement(root, "testsuite", {"name": name, **counts})
    seen: dict[tuple[str, str], int] = {}
    for group, gate, notes in cases:
        # Some readers keep one case of each name, which could hide a failure behind a pass.
        nth = seen[group, gate.name] = seen.get((group, gate.name), 0) + 1
        case = SubElement(
            suite, "testcase", classname=group, name=gate.name + (f" #{nth}" if nth > 1 else "")
        )
        if gate.is_open:
            SubElement(case, "skipped", message=gate.figures)
        outcome = (
            SubElement(case, "system-out") if gate.held else SubElement(case, "failure", message=gate.figures)
        )
        outcome.text = "\n".join([gate.figures, *notes])
    indent(root)
    text = _NOT_XML.sub("\ufffd", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()


def json_of(summary: Summary) -> bytes:
    return _json_document(
        summary.pipeline,
        exit_code=summary.exit_code,
        complete=summary.is_complete and summary.has_last_phase,
        output=summary.output and _encodable(summary.output),
        **{name: getattr(summary, name) for name in _TOTALS},
        shard=summary.shard,
        selection=summary.selection,
        tool_errors=summary.tool_errors,
        combinations=[_combination(each, is_judged=not summary.shard) for each in summary.combinations],
        comparisons=list(map(_contrast, summary.comparisons)),
        models={name: _model(use) for name, use in summary.models.items()},
        phases=list(map(_phase, phase_views(summary))),
    )


def _phase(phase: PhaseView) -> dict[str, Any]:
    own = phase.summary or Summary("", [], [])
    return phase.counts | {
        "output": own.output and _encodable(own.output),
        "causes": own.causes,
        "combinations": [_combination(each, is_judged=True) for each in own.combinations],
        "comparisons": list(map(_contrast, own.comparisons)),
    }


def _unfinished_json(pipeline: Path, reason: str) -> bytes:
    return _json_document(str(pipeline), exit_code=None, complete=False, error=reason)


def _json_document(pipeline: str, **fields: Any) -> bytes:
    whole = {"forge_summary": _JSON_VERSION, "pipeline": _encodable(pipeline), **fields}
    return json.format(json.encode(whole)) + b"\n"


def _combination(combination: Combination, *, is_judged: bool) -> dict[str, Any]:
    checks = {
        check.name: _check(check) | ({} if is_judged else {"held": None}) for check in combination.checks
    }
    scores = {
        score.name: _score(score) | ({} if is_judged else {"held": None}) for score in combination.scores
    }
    return asdict(combination) | {"rows": combination.rows, "checks": checks, "scores": scores}


def _check(check: CheckResult) -> dict[str, Any]:
    baseline = None
    if (found := check.baseline) is not None:
        baseline = _change(found) | {"old": _rate(found.old), "new": _rate(found.new)}
    held = None if check.is_open else check.held
    return {"held": held, "min_rate": check.min_rate, **_rate(check), "baseline": baseline}


def _score(score: ScoreResult) -> dict[str, Any]:
    names = ("aggregate", "value", "interval", "n", "missing", "min", "max", "max_drop", "by", "error")
    fields = {"held": None if score.is_open else score.held} | {name: getattr(score, name) for name in names}
    labels = {"labels": score.labels, "confusion": score.confusion} if "kappa" in score.figures else {}
    return fields | score.figures | labels | {"baseline": score.baseline and _change(score.baseline)}


def _change(change: Comparison | ScoreChange) -> dict[str, Any]:
    fields = {key: value for key, value in asdict(change).items() if key not in ("is_open", "is_share")}
    return {"held": None if change.is_open else change.held, "drop": change.drop} | fields


def _contrast(contrast: Contrast) -> dict[str, Any]:
    names = ("name", "a", "b", "difference", "interval", "p", "n", "verdict")
    return {name: getattr(contrast, name) for name in names}


def _rate(rate: Rate) -> dict[str, Any]:
    names = ("rate", "interval", "passed", "checked", "by_fallback", "fallback_share")
    return {name: getattr(rate, name) for name in names}


def _model(use: ModelUse) -> dict[str, Any]:
    ordered = sorted(use.seconds)
    seconds = {f"p{p}": ordered[(len(ordered) * p - 1) // 100] if ordered else None for p in (50, 95)}
    return asdict(use) | {"seconds": seconds}


def _encodable(path: str) -> str:
    """A file's name need not be UTF-8."""
    return path.encode(errors="replace").decode()


@contextmanager
def red_until_written(pipeline: Path, files: Mapping[str, Path | None]) -> Iterator[None]:
    """The files say that the run has no results from its start, which covers a kill, and after an error."""
    mark_red(pipeline, files)
    try:
        yield
    except GeneratorExit:
        raise  # A cancelled run is being collected, and the files may be a later run's by now.
    except BaseException:
        mark_red(pipeline, files)
        raise


def mark_red(pipeline: Path, files: Mapping[str, Path | None]) -> None:
    """`files` are by their options' names."""
    if path := files.get("junit"):
        _replace_own(path, _JUNIT_HEAD, _unfinished_junit(pipeline, _REASON))
    if path := files.get("summary"):
        _replace_own(path, _JSON_HEAD, _unfinished_json(pipeline, _REASON))
    if path := files.get("report"):
        _replace_own(path, _REPORT_HEAD, _REPORT_HEAD + f"<title>No results</title><p>{_REASON}".encode())


def _replace_own(path: Path, head: bytes, content: bytes) -> None:
    """The path is not checked yet and could name an input, so no other kind of file is touched."""
    with suppress(OSError, SetupError):
        if path.exists():
            if not path.is_file():
                return
            with path.open("rb") as file:
                if file.read(len(head)) != head:
                    return
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        place_bytes(path, content)
