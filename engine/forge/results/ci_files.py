"""A run's summary as JUnit XML and as JSON.

These files and the report are marked as failed when a run starts, so they never show an earlier success.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import json
from msgspec.structs import asdict

from forge.core.errors import SetupError
from forge.core.figures import CheckResult, Comparison, Contrast, Rate, ScoreChange, ScoreResult
from forge.core.summary import Combination, ModelUse, Summary
from forge.core.text import one_line
from forge.results.atomic_write import place_bytes
from forge.results.gates import Gate, completion_gate, gate_details, gates_of
from forge.results.phases import PhaseView, named_phases, phase_views
from forge.results.rankings import ranking_lines, rankings
from forge.results.text import (
    cause_of,
    in_combination,
    overlap_of,
    shard_lines,
    spending,
)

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


def junit_of(summary: Summary) -> bytes:
    """A test case for each gate, so that it fails exactly when the exit code is not 0."""
    name = one_line(Path(summary.pipeline).stem)
    causes = list(map(cause_of, summary.causes[:_JUNIT_MOST_LISTED]))
    notes = [spending(summary), *([overlap_of(summary.baseline)] if summary.baseline else []), *causes]
    notes += [line for each in rankings(summary) for line in ranking_lines(each, _JUNIT_MOST_LISTED)]
    notes += [phase.line for phase in phase_views(summary)]
    cases = [(name, completion_gate(summary), [*shard_lines(summary), *notes])]
    for where, phase in named_phases(summary):
        causes = list(map(cause_of, phase.causes[:_JUNIT_MOST_LISTED]))
        for combination in phase.combinations:
            group = name + where + in_combination(combination.matrix)
            failures, *checks = gates_of(combination, summary.shard)
            # Causes are the whole phase's, so they are told once.
            cases.append((group, failures, [] if failures.held else causes))
            causes = causes if failures.held else []
            cases += [(group, gate, gate_details(gate, _JUNIT_MOST_LISTED)) for gate in checks]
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
def failed_until_written(pipeline: Path, files: Mapping[str, Path | None]) -> Iterator[None]:
    """The files say that the run has no results from its start, which covers a kill, and after an error."""
    mark_failed(pipeline, files)
    try:
        yield
    except GeneratorExit:
        raise  # A cancelled run is being collected, and the files may be a later run's by now.
    except BaseException:
        mark_failed(pipeline, files)
        raise


def mark_failed(pipeline: Path, files: Mapping[str, Path | None]) -> None:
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
