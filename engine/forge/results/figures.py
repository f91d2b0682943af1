"""The summary as JSON, for programs."""

from pathlib import Path
from typing import Any

from msgspec import json
from msgspec.structs import asdict

from forge.core.summary import CheckResult, Combination, ModelUse, Rate, Summary

HEAD = b'{\n  "forge_summary": '

_VERSION = 1
_TOTALS = ("rows", "ok", "failed", "pending", "calls", "reused", "seconds", "stop", "baseline", "causes")


def json_of(summary: Summary) -> bytes:
    return _document(
        summary.pipeline,
        exit_code=summary.exit_code,
        complete=summary.is_complete,
        output=summary.output and _encodable(summary.output),
        **{name: getattr(summary, name) for name in _TOTALS},
        shard=summary.shard,
        tool_errors=summary.tool_errors,
        combinations=[_combination(each, is_judged=not summary.shard) for each in summary.combinations],
        models={name: _model(use) for name, use in summary.models.items()},
    )


def unfinished_json(pipeline: Path, reason: str) -> bytes:
    return _document(str(pipeline), exit_code=None, complete=False, error=reason)


def _document(pipeline: str, **fields: Any) -> bytes:
    whole = {"forge_summary": _VERSION, "pipeline": _encodable(pipeline), **fields}
    return json.format(json.encode(whole)) + b"\n"


def _combination(combination: Combination, *, is_judged: bool) -> dict[str, Any]:
    checks = {
        check.name: _check(check) | ({} if is_judged else {"held": None}) for check in combination.checks
    }
    return asdict(combination) | {"rows": combination.rows, "checks": checks}


def _check(check: CheckResult) -> dict[str, Any]:
    baseline = None
    if (found := check.baseline) is not None:
        rates = {"old": _rate(found.old), "new": _rate(found.new)}
        baseline = {"held": found.held, "drop": found.drop} | asdict(found) | rates
    return {"held": check.held, "min_rate": check.min_rate, **_rate(check), "baseline": baseline}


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
