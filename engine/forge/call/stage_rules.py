"""Holds a plugin's stage to its Protocol, so that a fault names the plugin and the rule."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from forge.core.errors import SetupError
from forge.core.stages import Candidate, Decision, Metrics


def methods_of(protocol: type) -> dict[str, Any]:
    return {name: method for name, method in vars(protocol).items() if not name.startswith("_")}


def fault_in(made: object, protocol: type) -> str | None:
    """What shows before any call."""
    methods = methods_of(protocol)
    missing = [name for name in methods if not hasattr(made, name)]
    if protocol is Metrics and len(missing) == len(methods):
        return f"has none of {', '.join(missing)}"
    if protocol is not Metrics and missing:
        return f"lacks {', '.join(missing)}"
    for name, method in methods.items():
        if inspect.iscoroutinefunction(getattr(made, name, None)) and not inspect.iscoroutinefunction(method):
            return f"has an async {name}, which would never run. Make it a plain method."
    return None


def _is_chain(value: object) -> bool:
    return isinstance(value, Sequence) and all(
        isinstance(pool, Sequence) and all(isinstance(each, Candidate) for each in pool) for pool in value
    )


_Rule = tuple[Callable[[object], bool], str]
_CHAIN: _Rule = _is_chain, "must give a list of pools, each a list of Candidates, such as [[first], [second]]"
# A plain method may hand on another's coroutine, so only its result tells.
_ASYNC: _Rule = inspect.isawaitable, "must be async"
_RULES: dict[str, _Rule] = {
    "chain": _CHAIN,
    "overflow_chain": _CHAIN,
    "decide": (lambda value: isinstance(value, Decision), "must give a Decision"),
}


class CheckedStage:
    """A plugin's stage, whose methods raise SetupError for a result that the engine could not use."""

    def __init__(self, stage: object, protocol: type, title: str) -> None:
        vars(self)["_stage"] = stage
        for name, method in methods_of(protocol).items():
            if rule := _ASYNC if inspect.iscoroutinefunction(method) else _RULES.get(name):
                vars(self)[name] = _checked(getattr(stage, name), rule, f"{name} of {title}")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stage, name, value)  # A plugin's stages may share state.


def _checked(method: Callable[..., Any], rule: _Rule, title: str) -> Callable[..., Any]:
    holds, demand = rule

    def checked(*arguments: Any, **keywords: Any) -> Any:
        if not holds(result := method(*arguments, **keywords)):
            raise SetupError(f"{title} {demand}")
        return result

    return checked
