"""`uses: python`: a function, sync or async, as a step."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from msgspec import Struct, ValidationError, convert

from forge import Names, Problem, StepContext, StepSetup, UsageError, suggest

_SCALARS = {kind.__name__: kind for kind in (str, int, float, bool)}

Argument = Callable[[Names], Any]


class Options(Struct, forbid_unknown_fields=True):
    function: str
    arguments: dict[str, Any] = {}


class PythonStep:
    def __init__(self, setup: StepSetup) -> None:
        options = setup.options_as(Options)
        self._place, self._results = options.function, setup.results()
        self._function = _find(options.function, setup)
        try:
            every = inspect.signature(self._function, annotation_format=Format.FORWARDREF).parameters.values()
        except ValueError:
            raise UsageError(f"{options.function} has no signature; wrap it in a function") from None
        self._parameters = {x.name: x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
        if not any(each.kind is each.VAR_KEYWORD for each in every):
            for name in sorted(options.arguments.keys() - self._parameters.keys()):
                hint = suggest(name, self._parameters, "parameters")
                raise UsageError(Problem(f"{options.function} has no parameter '{name}'", hint=hint))
        self._arguments = {name: _given(value, setup) for name, value in options.arguments.items()}
        for name, parameter in self._parameters.items():
            if name not in self._arguments:
                self._arguments[name] = _by_name(parameter, setup)

    async def __call__(self, context: StepContext) -> Any:
        values = {name: argument(context.names) for name, argument in self._arguments.items()}
        # A default need not be JSON data, and belongs to the code, which the revision stands for.
        defaults = {name for name, each in self._parameters.items() if values[name] is each.default}
        inputs = self._place, {name: values[name] for name in sorted(values.keys() - defaults)}
        positional = []
        for name, parameter in self._parameters.items():
            values[name] = _as_declared(values[name], parameter)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(values.pop(name))
        call = partial(context.call, partial(self._function, *positional), **values)
        return await self._results(context, inputs, call)


def _find(place: str, setup: StepSetup) -> Callable[..., Any]:
    module_name, _, name = place.rpartition(":")
    if not module_name or not name:
        hint = "Write FILE.py:NAME or MODULE:NAME, as in hooks.py:score."
        raise UsageError(Problem(f"'{place}' does not name a function", hint=hint))
    members = vars(setup.module(module_name))
    functions: dict[str, Callable[..., Any]] = {key: each for key, each in members.items() if callable(each)}
    if name not in functions:
        hint = suggest(name, functions, "functions")
        raise UsageError(Problem(f"{module_name} has no function '{name}'", hint=hint))
    return functions[name]


def _given(value: Any, setup: StepSetup) -> Argument:
    return setup.expression(value) if isinstance(value, str) else lambda names: deepcopy(value)


def _by_name(parameter: inspect.Parameter, setup: StepSetup) -> Argument:
    name = parameter.name
    if parameter.default is parameter.empty:
        return setup.expression(name)
    found = setup.expression(f"[{name}] if {name} is defined else []", optional=True)
    return lambda names: next(iter(found(names)), parameter.default)


def _as_declared(value: Any, parameter: inspect.Parameter) -> Any:
    """A CSV's "3" must not reach `count: int`, where `count * 2` would give "33"."""
    hint = parameter.annotation
    kind = _SCALARS.get(hint if isinstance(hint, str) else getattr(hint, "__name__", ""))
    if kind is None or value is parameter.default:
        return value
    try:
        return convert(value, kind, strict=False)
    except ValidationError:
        raise TypeError(f"'{parameter.name}' must be {kind.__name__}, not {value!r:.60}") from None
