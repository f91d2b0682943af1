"""Compiles a pipeline's `scores`."""

from typing import Any

from forge.core.aggregates import Aggregate
from forge.core.errors import Problem, UsageError
from forge.pipeline.model import Score
from forge.pipeline.scope import Scope
from forge.plugins import Plugins, setting_up

_NEEDS = {"value": "'value'", "labels": "'predicted' and 'expected'", "lists": "'predicted' and 'expected'"}


def compile_scores(scope: Scope) -> list[Score]:
    scores = []
    for name, given in scope.config.section("scores").items():
        with scope.config.document.at("scores", name):
            if name in scope.config.section("checks"):
                raise UsageError(Problem(f"'{name}' is also a check", hint="Rename one of them."))
            scores.append(_score(name, {"value": given} if isinstance(given, str) else given, scope))
    return scores


def aggregate_named(name: str, plugins: Plugins) -> Aggregate:
    with setting_up(f"the aggregate {name}"):
        aggregate = plugins.find("aggregates", name, "aggregate")()
        if not isinstance(aggregate, Aggregate):
            raise TypeError(f"it must give a forge.Aggregate, not {type(aggregate).__name__}")
        return aggregate


def check_floor(keys: dict[str, Any], *floors: str) -> None:
    """Falls that are each too small to show would otherwise add up without end."""
    if keys.get("max_drop") == "chance" and not any(floor in keys for floor in floors):
        message = f"max_drop: chance needs {' or '.join(floors)} too"
        raise UsageError(Problem(message, hint="Without a floor, many small falls could add up unseen."))


def _score(name: str, keys: dict[str, Any], scope: Scope) -> Score:
    path = ("scores", name)
    parts = [key for key in ("value", "predicted", "expected") if key in keys]
    if parts not in (["value"], ["predicted", "expected"]):
        raise UsageError("it needs either 'value', or both 'predicted' and 'expected'")
    first, *others = [scope.expression(keys[key], (*path, key)) for key in parts]
    if not first.names:
        raise UsageError(Problem("it names no step or column, so it measures nothing", hint="Unquote it."))
    aggregate_name = keys.get("aggregate", "accuracy" if others else "mean")
    aggregate = aggregate_named(aggregate_name, scope.config.plugins)
    if not {*aggregate.takes} & ({"labels", "lists"} if others else {"value"}):
        raise UsageError(f"the aggregate '{aggregate_name}' needs {_NEEDS[aggregate.takes[0]]}")
    least, most = keys.get("min"), keys.get("max")
    if least is not None and most is not None and least > most:
        raise UsageError(f"min is {least}, which is more than max, {most}")
    check_floor(keys, "min", "max")
    by = [by] if isinstance(by := keys.get("by", []), str) else by
    return Score(
        name=name,
        value=first,
        expected=others[0] if others else None,
        aggregate_name=aggregate_name,
        aggregate=aggregate,
        when=scope.condition(keys["when"], (*path, "when")) if "when" in keys else None,
        by={source: scope.expression(source, (*path, "by")) for source in by},
        min=least,
        max=most,
        max_drop=keys.get("max_drop"),
    )
