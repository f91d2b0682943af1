"""Follows the columns from phase to phase, so that names in every phase are checked before any call."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from forge.core.errors import suggest
from forge.pipeline.model import Pipeline
from forge.pipeline.names import ROW, Binder, Binding, columns_for, two_meanings, unknown_fields
from forge.pipeline.reshaping import COUNT, ROWS
from forge.pipeline.scope import Use
from forge.pipeline.similarities import ONE_MODEL, Sources, described, models_in, vector_sources
from forge.steps.answers import AnswerSchema
from forge.templating.compiler import Expression


class Column(Struct, frozen=True):
    is_hidden: bool = False
    schemas: tuple[AnswerSchema | None, ...] = ()
    """If a step made it: that step's, for each matrix combination."""


Columns = dict[str, Column]


def bind_phases(first: Pipeline, input_columns: Iterable[str] | None) -> list[Binding]:
    """Problems go to the document. `input_columns` are those after reshaping, or None if they are unknown."""
    columns = None if input_columns is None else dict.fromkeys(input_columns, Column())
    if columns and first.input.reshaping.group_by is not None and ROWS in columns:
        columns[ROWS] = Column(is_hidden=True)
    bindings: list[Binding] = []
    earlier_steps: list[str] = []
    vectors: list[Sources] = [{} for _ in first.variants]
    for index, phase in enumerate(first.phases):
        if index and columns is not None:
            columns = _reshaped(phase, columns) if phase.config.document.is_sound("input") else None
        vectors = [_reshaped_vectors(phase, each, columns or ()) for each in vectors]
        binding = Binder(phase, columns, vectors).bind()
        vectors = [vector_sources(each.steps, own) for each, own in zip(phase.variants, vectors, strict=True)]
        binding.phase, binding.is_handed_on = index, index < len(first.later)
        binding.repeats = {name: times for name in phase.step_names if (times := earlier_steps.count(name))}
        binding.earlier_steps = frozenset(earlier_steps)
        earlier_steps += phase.step_names
        if columns is not None:
            _check_fields(phase, phase.uses, columns)
            columns = columns | _made_by_steps(phase)
            binding.hidden = frozenset(name for name, column in columns.items() if column.is_hidden)
        bindings.append(binding)
    return bindings


def _made_by_steps(phase: Pipeline) -> Columns:
    given = phase.config.section("steps")
    return {
        name: Column(
            given.get(name, {}).get("hide", False),
            tuple(variant.steps[name].schema for variant in phase.variants if name in variant.steps),
        )
        for name in phase.step_names
    }


def _reshaped(phase: Pipeline, columns: Columns) -> Columns | None:
    """None if a column that it names is unknown."""
    reshaping, document = phase.input.reshaping, phase.config.document

    def check(*keys: str) -> None:
        uses = [use for use in reshaping.uses if (use.reader or use.path)[1] in keys]
        _check_names(phase, uses, columns)
        _check_fields(phase, uses, columns)

    def found(name: str, key: str) -> str:
        if len(matches := columns_for(name, columns)) != 1:
            document.report(("input", key), f"'{name}' is not a column", suggest(name, columns, "columns"))
        return matches[0] if matches else name

    check("explode")
    columns = columns | dict.fromkeys(reshaping.explode, Column())
    check("where", "unique", "group_by")
    if reshaping.group_by is not None:
        for name in (name for name, each in reshaping.group_by.items() if each is None):
            found(name, "group_by")
        columns = dict.fromkeys([*reshaping.group_by, COUNT], Column()) | {ROWS: Column(is_hidden=True)}
    check("sort")
    if reshaping.keep is not None:
        kept = [found(name, "keep") for name in reshaping.keep]
        columns = {name: columns.get(name, Column()) for name in kept}
    return columns if document.is_sound("input", "keep") else None


def _reshaped_vectors(phase: Pipeline, sources: Sources, columns: Collection[str]) -> Sources:
    """`columns` are those that are left. Refuses to seek near-duplicates among two models' vectors."""
    reshaping = phase.input.reshaping

    def with_made(made: Mapping[str, Expression | None]) -> Sources:
        return {**sources, **{name: models_in(each.names, sources) for name, each in made.items() if each}}

    sources = with_made(reshaping.explode)
    if (
        reshaping.similar
        and reshaping.unique
        and len(models := models_in(reshaping.unique.names, sources)) > 1
    ):
        message = f"it would compare vectors of two models: {described(models)}"
        phase.config.document.report(("input", "unique"), message, ONE_MODEL)
    return {name: each for name, each in with_made(reshaping.group_by or {}).items() if name in columns}


def _check_names(phase: Pipeline, uses: list[Use], columns: Columns) -> None:
    document = phase.config.document
    others = {*phase.constants, *phase.variants[0].matrix, ROW}
    for use in uses:
        for name in sorted(use.compiled.variables):
            if name in others and name in columns:
                document.report(use.path, two_meanings(name), "Rename one of them.")
            elif name not in (*others, *phase.functions) and len(columns_for(name, columns)) != 1:
                hint = suggest(name, [*columns, *others])
                if name in phase.step_names:
                    hint = "An input is reshaped before its phase's steps run. Add a phase after this one."
                document.report(use.path, f"unknown name '{name}'", hint)


def _check_fields(phase: Pipeline, uses: list[Use], columns: Columns) -> None:
    """A field is wrong if the schema of an earlier phase's step lacks it in any combination."""
    for use in uses:
        for name in (use.names & columns.keys()) - {*phase.step_names}:
            for schema in columns[name].schemas:
                for _, message, hint in unknown_fields(use, name, schema):
                    phase.config.document.report(use.path, message, hint)
