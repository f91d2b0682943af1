"""Follows vectors from the steps that embed, and refuses to compare those of two models."""

from collections.abc import Iterable, Mapping

from forge.pipeline.document import Document
from forge.pipeline.scope import Use
from forge.pipeline.steps import CompiledStep
from forge.steps.vectors import ModelEmbedder

Sources = Mapping[str, frozenset[ModelEmbedder]]
"""For each name, the models whose vectors its value may hold."""

ONE_MODEL = "Embed both with one model, and the same dimensions."


def vector_sources(steps: Mapping[str, CompiledStep], columns: Sources) -> Sources:
    sources = dict(columns)
    for name, step in steps.items():
        if step.kind == "embed":
            sources[name] = frozenset(each for each, _ in step.askers if isinstance(each, ModelEmbedder))
        elif step.kind == "value":
            used = (each for use in step.uses if use.shapes_request for each in use.names)
            sources[name] = models_in(used, sources)
    return sources


def models_in(names: Iterable[str], sources: Sources) -> frozenset[ModelEmbedder]:
    return frozenset(model for name in names for model in sources.get(name, ()))


def described(models: Iterable[ModelEmbedder]) -> str:
    names = (f"{each.route.model}{f' at {each.dimensions}' * bool(each.dimensions)}" for each in models)
    return " and ".join(sorted(names))


def check_similarities(
    steps: Mapping[str, CompiledStep],
    late_uses: list[Use],
    document: Document,
    columns: Sources | None = None,
) -> None:
    sources = vector_sources(steps, columns or {})
    groups = [(step.uses, step.node.for_each) for step in steps.values()]
    for uses, for_each in (*groups, (late_uses, None)):
        seen = {**sources, "item": models_in(for_each.names, sources)} if for_each else sources
        for use in uses:
            for sides in use.compiled.compared:
                one, other = (models_in(names, seen) for names in sides)
                if one and other and one.isdisjoint(other):
                    message = f"similarity would compare vectors of two models: {described(one | other)}"
                    document.report(use.path, message, ONE_MODEL)
