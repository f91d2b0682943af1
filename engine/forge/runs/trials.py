"""Tries the arguments that filters take from the input, so that a bad one is found before any call."""

from collections.abc import Iterator
from itertools import islice

from forge.core.errors import CallError
from forge.pipeline.model import Pipeline, Variant
from forge.pipeline.names import ROW, Binding
from forge.pipeline.scope import Use
from forge.runs.inputs import CheckedInput
from forge.runs.reshape import EARLIER_ERROR
from forge.templating.compiler import Compiled, Expression

_MOST_REPORTED = 5


def try_filters(pipeline: Pipeline, binding: Binding, checked_input: CheckedInput) -> None:
    """Raises UsageError, which names the first bad rows."""

    def faults(trial: Expression, guards: list[Expression], variant: Variant) -> Iterator[str]:
        constants = pipeline.functions | pipeline.constants | variant.matrix
        for number, row in enumerate(checked_input.rows, 1):
            names = constants | {ROW: row} | {name: row.get(each) for name, each in binding.columns.items()}
            # An empty cell is left for the run, which may skip the row.
            if EARLIER_ERROR in row or any(names[name] in (None, "") for name in trial.names):
                continue
            try:
                if all(_holds(guard, names) for guard in guards):
                    trial(names)
            except CallError as error:
                yield f"row {number}: {error.message}"

    document, tried = pipeline.config.document, set()
    for variant in pipeline.variants:
        known = {*binding.columns, *pipeline.constants, *variant.matrix, ROW}
        uses = [use for step in variant.steps.values() for use in step.uses] + pipeline.late_uses
        for use in uses:
            for trial in use.compiled.trials:
                guards = _guards(use, uses)
                parts: list[Compiled] = [trial, *guards]
                needed = {name for part in parts for name in part.names}
                case = trial, use.path, repr([variant.matrix.get(name) for name in sorted(needed)])
                if needed <= known - use.locals and case not in tried:
                    tried.add(case)
                    for fault in islice(faults(trial, guards, variant), _MOST_REPORTED):
                        document.report(use.path, fault)
    document.raise_problems()


def _guards(use: Use, uses: list[Use]) -> list[Expression]:
    """The conditions that keep rows from the step, check, score or export that holds `use`."""
    owner = (use.reader or use.path)[:2]
    return [
        each.compiled
        for each in uses
        if each is not use
        and each.path in ((*owner, "when"), (*owner, "where"))
        and isinstance(each.compiled, Expression)
    ]


def _holds(guard: Expression, names: dict[str, object]) -> bool:
    try:
        return bool(guard(names))
    except CallError:
        return False  # The run reports it, as that row's failure.
