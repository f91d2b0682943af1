"""Compiles a pipeline file. Problems are left in its document, to be raised with those of the input."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from forge.core import limits
from forge.core.errors import Problem, UsageError, suggest
from forge.core.settings import Ceilings
from forge.core.yaml12 import KeyPath, load_yaml
from forge.pipeline.config import Config, load_file
from forge.pipeline.document import dotted
from forge.pipeline.model import Check, Export, InputSpec, Pipeline, Variant
from forge.pipeline.reshaping import RESHAPING_KEYS, compile_reshaping
from forge.pipeline.scope import Scope
from forge.pipeline.scores import check_floor, compile_scores
from forge.pipeline.steps import StepCompiler
from forge.templating.compiler import Compiler
from forge.templating.nested import NestedTemplates

_GIVEN = "_given_vars"
"""The names that --var set. They are kept in the document, as a Ray worker's copy has them under `vars`."""


def compile_pipeline(config: Config, variables: Mapping[str, Any]) -> Pipeline:
    document = config.document
    document.data.setdefault(_GIVEN, []).extend(variables)
    compiler = _compiler(config)
    constants = _constants(config, variables)
    pipeline = _linked([_phase(each, compiler, constants) for each in (config, *config.of_later_phases())])
    if pipeline.later and pipeline.output:
        if pipeline.later[-1].output:
            hint = "The top-level output takes the last phase's rows. Remove one of them."
            document.report(("output",), "the last phase has an output too", hint)
        pipeline.later[-1].output, pipeline.output = pipeline.output, None
    for use in pipeline.input.reshaping.uses:
        for name in use.names & config.section("matrix").keys():
            hint = "Every combination starts with the same rows. Reshape them in a phase under 'then'."
            document.report(use.path, f"the first input cannot use the matrix value '{name}'", hint)
    if document.is_sound():
        used = pipeline.names | config.section("vars").keys()
        for name in variables.keys() - used:
            document.add(Problem(f"--var {name}: the pipeline does not use it", hint=suggest(name, used)))
    return pipeline


def for_another_input(pipeline: Pipeline) -> Pipeline:
    """It shares the compiled steps, but not the problems that an input may add."""
    first = replace(pipeline.config, document=pipeline.config.document.without_problems())
    phases = zip(pipeline.phases, (first, *first.of_later_phases()), strict=True)
    return _linked([replace(phase, config=config) for phase, config in phases])


def _linked(phases: list[Pipeline]) -> Pipeline:
    for place, phase in enumerate(phases, 1):
        phase.later = phases[place:]
    return phases[0]


def _phase(config: Config, compiler: Compiler, constants: dict[str, Any]) -> Pipeline:
    document = config.document
    variants = [
        Variant(
            matrix,
            {
                name: StepCompiler(name, keys, Scope(config, compiler, constants | matrix)).compile()
                for name, keys in config.section("steps").items()
            },
        )
        for matrix in _combinations(config)
    ]
    late = Scope(config, compiler, constants)

    def setting(key: str, default: Any) -> Any:
        return document.data.get(key, default) if document.is_sound(key) else default

    return Pipeline(
        config=config,
        constants=constants,
        functions=compiler.sandbox.functions,
        input=_input(setting("input", [{}]), Scope(config, compiler, constants)),
        output=config.folder / output if (output := setting("output", None)) else None,
        variants=variants,
        checks=_checks(late),
        scores=compile_scores(late),
        exports=_exports(late),
        late_uses=late.uses,
        max_failed_rows=setting("max_failed_rows", 0),
        ceilings=convert(budget, Ceilings, strict=False) if (budget := setting("budget", None)) else None,
    )


def _compiler(config: Config) -> Compiler:
    """With the templates that the file's own vars and matrix hold."""
    document = config.document
    written: dict[KeyPath, Any] = {
        ("vars", name): value
        for name, value in config.section("vars").items()
        if name not in document.data[_GIVEN]
    }
    for name, values in config.section("matrix").items():
        written |= {("matrix", name, index): value for index, value in enumerate(values)}
    nested = NestedTemplates(written)
    compiler = Compiler(config.plugins, nested)
    problems: list[tuple[Problem, KeyPath]] = []
    for text, path in nested.places.items():
        try:
            nested.compiled[text] = compiler.nested_template(text)
        except UsageError as error:
            problems += [(problem, path) for problem in error.problems]
    if cycle := nested.cycle():
        nested.compiled.clear()
        message = f"templates use each other in a circle: {' -> '.join(map(dotted, cycle))}"
        problems.append((Problem(message, hint="Write one of them out in full."), cycle[0]))
    for problem, path in problems:
        # Placed by line alone, since a value with a problem at its key is dropped and its name is unknown.
        line = document.line(path)
        document.add(Problem(f"{dotted(path)}: {problem.message}", document.name, line, problem.hint))
    return compiler


def _constants(config: Config, variables: Mapping[str, Any]) -> dict[str, Any]:
    document = config.document
    constants = config.section("vars")
    for name, value in variables.items():
        declared = constants.get(name)
        with document.at():
            is_typed = isinstance(value, str) and not isinstance(declared, str | None)
            constants[name] = _typed_like(declared, name, value) if is_typed else value
    for name, file in config.section("files").items():
        with document.at("files", name):
            if name in constants:
                raise UsageError(f"'{name}' is also in vars")
            constants[name] = None
            constants[name] = load_file(file, config)
    for name in config.section("matrix").keys() & constants.keys():
        document.report(("matrix", name), f"'{name}' is also in vars or files")
    return constants


def _typed_like(declared: Any, name: str, text: str) -> Any:
    value = load_yaml(text, f"--var {name}")
    if type(value) is not type(declared) and {type(value), type(declared)} != {int, float}:
        raise UsageError(f"--var {name}: {text!r} is not of the same kind as its value in vars, {declared!r}")
    return value


def _combinations(config: Config) -> list[dict[str, Any]]:
    matrix = config.section("matrix")
    if (count := math.prod(map(len, matrix.values()))) > limits.MATRIX_COMBINATIONS:
        message = f"it has {count:,} combinations; the limit is {limits.MATRIX_COMBINATIONS:,}"
        config.document.report(("matrix",), message)
        matrix = {name: values[:1] for name, values in matrix.items()}
    return [dict(zip(matrix, values, strict=True)) for values in itertools.product(*matrix.values())]


def _input(given: Any, scope: Scope) -> InputSpec:
    folder = scope.config.folder
    if isinstance(given, list):
        return InputSpec(rows=given, folder=folder)
    keys: dict[str, Any] = {"path": given} if isinstance(given, str) else given
    spec = convert({key: value for key, value in keys.items() if key not in RESHAPING_KEYS}, InputSpec)
    return replace(spec, folder=folder, reshaping=compile_reshaping(keys, scope))


def _checks(scope: Scope) -> list[Check]:
    checks = []
    for name, given in scope.config.section("checks").items():
        keys: dict[str, Any] = {"that": given} if isinstance(given, str) else given
        with scope.config.document.at("checks", name):
            that = scope.condition(keys["that"], ("checks", name))
            if not that.names:
                raise UsageError(
                    Problem("it names no step or column, so it checks nothing", hint="Unquote it.")
                )
            when = scope.condition(keys["when"], ("checks", name, "when")) if "when" in keys else None
            check_floor(keys, "min_rate")
            checks.append(Check(name, that, when, keys.get("min_rate", 1), keys.get("max_drop", 0)))
    return checks


def _exports(scope: Scope) -> list[Export]:
    exports = []
    for name, keys in scope.config.section("exports").items():
        path = ("exports", name)
        with scope.config.document.at(*path):
            where = scope.condition(keys["where"], (*path, "where")) if "where" in keys else None
            columns = {
                column: scope.expression(source, (*path, "columns", column))
                for column, source in keys.get("columns", {}).items()
            }
            exports.append(Export(scope.config.folder / name, where, columns or None))
    return exports
