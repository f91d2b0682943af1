"""Gives each name in each template its one meaning, now that the input's columns are known."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest

from msgspec import Struct

from forge.core.errors import Problem, suggest
from forge.pipeline.document import dotted
from forge.pipeline.model import Pipeline
from forge.pipeline.scope import Use
from forge.pipeline.similarities import Sources, check_similarities
from forge.pipeline.steps import CompiledStep
from forge.steps.answers import AnswerSchema
from forge.steps.asker import ModelAsker
from forge.steps.record import FIELDS
from forge.steps.reduce import ITEMS

ROW = "row"


class Binding(Struct):
    columns: dict[str, str]
    """The column that each name means."""
    reads: dict[str, tuple[str, ...]]
    """For each step: the names of the columns that shape its request, through earlier steps too."""
    uses_row: bool
    phase: int = 0
    """From 0."""
    is_handed_on: bool = False
    """A later phase reads its rows."""
    earlier_steps: frozenset[str] = frozenset()
    """Those of the phases before."""
    repeats: dict[str, int] = {}
    """By step: how many earlier phases have a step of that name."""
    hidden: frozenset[str] = frozenset()
    """The steps and columns that are left out of output."""


def _folded(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def columns_for(name: str, columns: Collection[str]) -> list[str]:
    """`ticket_text` finds the column `Ticket Text` when none has that very name."""
    return [name] if name in columns else [column for column in columns if _folded(column) == _folded(name)]


def two_meanings(name: str) -> str:
    """The fault of a column that has the name of a constant, or is called `row`."""
    return f"'{name}' is both a column and {'the whole row' if name == ROW else 'in vars, files or matrix'}"


def unknown_fields(use: Use, step: str, schema: AnswerSchema | None) -> Iterator[tuple[str, str, str]]:
    """Each field that `use` reads and the step's schema lacks, with a message and a hint."""
    for name, *fields in use.compiled.fields:
        if name == step and schema and (unknown := schema.unknown_field(tuple(fields))):
            yield (
                unknown[0],
                f"the schema of '{name}' has no field '{unknown[0]}'",
                suggest(*unknown, "fields"),
            )


class Binder:
    """Problems go to the pipeline's document. `columns` is None if the input could not be read."""

    def __init__(
        self, pipeline: Pipeline, columns: Collection[str] | None, vectors: Sequence[Sources] = ()
    ) -> None:
        """`vectors` has, for each combination, the columns that an earlier phase embedded."""
        self._vectors = vectors
        self._pipeline = pipeline
        self._document = pipeline.config.document
        self._columns = columns
        self._steps = pipeline.step_names
        self._constants = {*pipeline.constants, *pipeline.variants[0].matrix}
        self._binding = Binding({}, {}, False)

    def bind(self) -> Binding:
        for name in self._steps:
            if name in (*(self._columns or ()), *self._constants, ROW, "item", "_forge"):
                what = "a column of the input" if name in (self._columns or ()) else "already a name"
                self._document.report(("steps", name), f"'{name}' is {what}", "Rename the step.")
        reads: dict[str, set[str]] = {name: set() for name in self._steps}
        for variant, vectors in zip_longest(self._pipeline.variants, self._vectors):
            for name, step in variant.steps.items():
                earlier = self._steps[: self._steps.index(name)]
                step.node.needs = frozenset(self._bind_all(step.uses, earlier, variant.steps))
                for used in {used for use in step.uses if use.shapes_request for used in use.names}:
                    is_data = used in self._binding.columns or used == ROW
                    reads[name] |= {used} if is_data else reads.get(used, set())
            self._bind_all(self._pipeline.late_uses, self._steps, variant.steps)
            check_similarities(variant.steps, self._pipeline.late_uses, self._document, vectors)
        self._binding.reads = {name: tuple(sorted(names)) for name, names in reads.items()}
        return self._binding

    def _bind_all(self, uses: Iterable[Use], earlier: list[str], steps: dict[str, CompiledStep]) -> set[str]:
        needs: set[str] = set()
        for use in uses:
            for name in sorted(use.compiled.variables):
                if problem := self._bind(name, use, earlier):
                    self._report(use, name, *problem)
            for _, _, name, *fields in sorted(use.compiled.forge_paths):
                if problem := self._bind_facts(name, fields, earlier, steps):
                    self._report(use, name, *problem)
            needs |= use.names.intersection(earlier)
            for name in use.compiled.variables & steps.keys():
                for fault in unknown_fields(use, name, steps[name].schema):
                    self._report(use, *fault)
        return needs

    def _bind(self, name: str, use: Use, earlier: list[str]) -> tuple[str, str] | None:
        """Gives the fault and a hint if the name has no meaning, or two."""
        columns = self._columns or ()
        other = "in vars, files or matrix" if name in self._constants else None
        other = "for_each's item" if name == "item" and name in use.locals else other
        other = "reduce's part of the list" if name == ITEMS and name in use.locals else other
        if name == ROW and not other:
            other, self._binding.uses_row = "the whole row", True
        if other and name in columns:
            return f"'{name}' is both a column and {other}", "Rename one of them."
        if other or name in use.locals or name in earlier:
            return None
        if name in self._steps:
            if (use.reader or use.path)[:2] == ("steps", name):
                return f"'{name}' is this step", "Only 'ensure' sees a step's own value."
            return f"the step '{name}' does not come before this one", "A step sees only the steps above it."
        found = columns_for(name, columns)
        if len(found) > 1:
            return (
                f"'{name}' could be the column {' or '.join(map(repr, found))}",
                f"Write row['{found[0]}'].",
            )
        if found:
            self._binding.columns[name] = found[0]
        elif use.is_optional or name in self._pipeline.functions:
            return None
        elif self._columns is not None and self._knows_all_names():
            known = [*(each if each.isidentifier() else _folded(each) for each in columns), *self._constants]
            hint = "It needs for_each." if name == "item" else suggest(name, [*known, *earlier])
            return f"unknown name '{name}'", hint
        return None

    def _bind_facts(
        self, name: str, fields: list[str], earlier: list[str], steps: dict[str, CompiledStep]
    ) -> tuple[str, str] | None:
        """Gives the fault and a hint if `_forge.steps.NAME.FIELD` could never have a value."""
        where = f"_forge.steps.{name}"
        if name not in self._steps:
            return f"{where}: there is no step '{name}'", suggest(name, earlier, "steps")
        if name not in earlier:
            return f"{where}: the step does not come before this one", "A step sees only the steps above it."
        if fields and fields[0] not in FIELDS:
            return f"{where} has no field '{fields[0]}'", suggest(fields[0], FIELDS, "fields")
        if fields[1:]:
            return (
                f"{where}.{fields[0]} has no field '{fields[1]}'",
                "Only the items of tool_calls have fields.",
            )
        if name not in steps or not self._document.is_sound("steps", name):
            return None
        if not (askers := [asker for asker, _ in steps[name].askers]):
            return f"{where}: the step asks no model", f"For its value, write {name}."
        if fields == ["confidence"] and not any(asker.request.logprobs for asker in askers):
            return f"{where}.confidence would always be null", f"Give '{name}' logprobs: true."
        if fields == ["refused"] and not any(
            isinstance(each, ModelAsker) and each.allow_refusal for each in askers
        ):
            return f"{where}.refused could never be true", f"Give '{name}' allow_refusal: true."
        return None

    def _knows_all_names(self) -> bool:
        return all(map(self._document.is_sound, ("vars", "files", "matrix")))

    def _report(self, use: Use, word: str, message: str, hint: str) -> None:
        found = re.search(rf"\{{[{{%][^}}]*\b{re.escape(word)}\b", use.compiled.source)
        line = use.compiled.source.count("\n", 0, found.end()) + 1 if found else None
        if use.reader:
            hint += f" {dotted(use.reader)} uses it."
        self._document.add(Problem(message, use.file, line, hint), use.path)
