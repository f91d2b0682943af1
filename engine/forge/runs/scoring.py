"""One row's own values for the pipeline's scores: its `_forge.scores` and `_forge.slices`."""

import re
from collections.abc import Callable, Iterable, Set
from typing import Any

from msgspec.structs import replace

from forge.core.errors import CallError, ErrorCode
from forge.pipeline.model import Pipeline, Score
from forge.pipeline.steps import CompiledStep
from forge.templating.compiler import Expression
from forge.templating.values import NeedsSkippedStep, shown

Names = dict[str, Any]
Fault = tuple[str, CallError]

_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_KINDS = {str: "text", int: "number", float: "number", bool: "boolean", list: "list"}
_NUMBERS = frozenset({int, float, bool, type(None)})
_PLAIN = frozenset({str, int, bool})
_LARGEST = 1e100
"""Sums and squares of numbers below this stay finite."""
_TRIED_ROWS = 100
_STAND_INS = {"string": "…", "integer": 0, "number": 0, "boolean": False, "array": []}


def reader_of(expression: Expression) -> Callable[[Names], Any]:
    """Most scores name a field, which is read several times faster without the template engine."""
    if expression.nested_paths or not _PATH.fullmatch(expression.source):
        return expression
    path = expression.source.split(".")

    def read(names: Names) -> Any:
        value: Any = names
        for key in path:
            if type(value) is not dict or key not in value:
                return expression(names)
            value = value[key]
        if type(value) in _PLAIN or (type(value) is list and _PLAIN.issuperset(map(type, value))):
            return value
        return expression(names)

    return read


class _Reading:
    """One expression of a score, which has no value if it needs a step that failed."""

    def __init__(self, expression: Expression) -> None:
        self.read = reader_of(expression)
        self.names = expression.names


class Scorer:
    def __init__(self, scores: list[Score]) -> None:
        self._scores = [
            (score, _Reading(score.value), score.expected and _Reading(score.expected)) for score in scores
        ]
        self._slices = {
            source: (score.name, _Reading(each)) for score in scores for source, each in score.by.items()
        }

    def facts(self, names: Names, failed: Set[str]) -> tuple[dict[str, Any], Fault | None]:
        """What `_forge` gains, and the first fault. `failed` are the steps that have no value."""
        values: dict[str, Any] = {}
        fault = None
        for score, first, second in self._scores:
            value = expected = None
            try:
                is_known = not (failed and score.when and score.when.names & failed)
                if score.when and is_known and not score.when(names):
                    continue
                if second and not (failed and second.names & failed):
                    expected = _checked_expected(second.read(names), score)
                if is_known and not (failed and first.names & failed):
                    found = first.read(names)
                    value = _checked_prediction(found, expected) if second else _checked_number(found)
            except NeedsSkippedStep:
                continue
            except CallError as error:
                fault = fault or (f"scores.{score.name}", error)
            values[score.name] = {"predicted": value, "expected": expected} if second else value
        if not self._slices:
            return {"scores": values}, fault
        slices = {}
        for source, (name, reading) in self._slices.items():
            try:
                slices[source] = None if failed and reading.names & failed else reading.read(names)
            except NeedsSkippedStep:
                slices[source] = None
            except CallError as error:
                slices[source] = None
                if any(source in score.by and score.name in values for score, *_ in self._scores):
                    fault = fault or (f"scores.{name}", error)
        return {"scores": values, "slices": slices}, fault


def try_scores(pipeline: Pipeline, rows: Iterable[tuple[int, Names]], may_fail: int) -> None:
    """Tries the first rows' columns, and the types that schemas promise. Problems go to the document."""
    steps, trials = pipeline.variants[0].steps, []
    for score in pipeline.scores:
        if score.when is None or score.when.names.isdisjoint(steps):
            by = {source: each for source, each in score.by.items() if each.names.isdisjoint(steps)}
            trials.append((Scorer([replace(score, by=by)]), _promised(score, steps)))
    failed = 0
    for tried, (number, names) in enumerate(rows if trials else ()):
        faults = (scorer.facts(names | given, steps.keys() - given.keys())[1] for scorer, given in trials)
        if found := [fault for fault in faults if fault]:
            failed += 1
        if failed > may_fail:
            for where, error in found:
                pipeline.config.document.report(tuple(where.split(".", 1)), f"row {number}: {error.message}")
        if failed > may_fail or tried >= _TRIED_ROWS:
            return


def _promised(score: Score, steps: dict[str, CompiledStep]) -> Names:
    """A stand-in for the step whose field the score reads, if its schema gives that field one type."""
    name, *fields = score.value.source.split(".")
    step = steps.get(name) if fields and _PATH.fullmatch(score.value.source) else None
    if step is None or step.schema is None or (score.expected and name in score.expected.names):
        return {}
    schema: Any = step.schema.schema
    for field in fields:
        schema = schema.get("properties", {}).get(field) if isinstance(schema, dict) else None
    if not isinstance(schema, dict) or (value := _STAND_INS.get(str(schema.get("type")))) is None:
        return {}
    for field in reversed(fields):
        value = {field: value}
    return {name: value}


def _refusal(message: str) -> CallError:
    return CallError(ErrorCode.TEMPLATE, message)


def _checked_number(value: Any) -> Any:
    if type(value) not in _NUMBERS:
        hint = "; convert the text with | number" if isinstance(value, str) else ""
        raise _refusal(f"a score's value is a number, or true or false, not {shown(value)}{hint}")
    if value and not -_LARGEST < value < _LARGEST:
        raise _refusal(f"a score's value must be smaller than {_LARGEST:g}")
    return value


def _checked_expected(expected: Any, score: Score) -> Any:
    if expected is None:
        return None
    if type(expected) not in _KINDS:
        raise _refusal(f"expected is a label or a list, not {shown(expected)}; name one of its fields")
    if ("lists" if type(expected) is list else "labels") not in score.aggregate.takes:
        takes = " or ".join(score.aggregate.takes)
        raise _refusal(f"the aggregate '{score.aggregate_name}' takes {takes}, not {shown(expected)}")
    return expected


def _checked_prediction(predicted: Any, expected: Any) -> Any:
    if predicted is None or expected is None:
        return predicted
    are_lists = type(predicted) is type(expected) is list
    ours, theirs = (predicted, expected) if are_lists else ([predicted], [expected])
    if ours and theirs and type(ours[0]) is not type(theirs[0]):
        kinds = {_KINDS.get(type(each)) for each in ours}
        if kinds.isdisjoint(_KINDS.get(type(each)) for each in theirs):
            raise _refusal(
                f"predicted is {shown(predicted)}, but expected is {shown(expected)}; "
                "give them one type, as with | number"
            )
    return predicted
