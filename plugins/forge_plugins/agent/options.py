"""The agent's `with`."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert, structs

from forge import Problem, UsageError, limits, suggest

Text = Annotated[str, Meta(min_length=1)]


class Options(Struct):
    goal: Text
    specialists: Annotated[dict[str, Any], Meta(min_length=1)]
    planner: dict[str, Any] = {}
    max_steps: Annotated[int, Meta(ge=1, le=limits.PLAN_STEPS)] = 5


class Role(Struct, kw_only=True):
    """The planner's keys. One that is left out comes from the step, then from `defaults`."""

    system: str = ""
    model: Text | None = None
    complexity: Text | None = None
    preset: Text | None = None
    temperature: Annotated[float, Meta(ge=0)] | str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | str | None = None
    reasoning_budget: Annotated[int, Meta(ge=0)] | str | None = None
    extra_body: dict[str, Any] | None = None

    def asking_keys(self) -> dict[str, Any]:
        given = {key: value for key, value in structs.asdict(self).items() if value is not None}
        return {key: value for key, value in given.items() if key not in ("system", "description")}


class Specialist(Role, kw_only=True):
    system: Text
    description: str = ""
    tools: list[str] | None = None
    max_turns: int | str | None = None
    schema: dict[str, Any] | Text | None = None


def checked_roles(options: Options) -> tuple[Role, dict[str, Specialist]]:
    """Raises UsageError with the problems of all of them."""
    problems: list[Problem] = []

    def checked[T: Role](given: Any, kind: type[T], place: str) -> T:
        known = kind.__struct_fields__
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                problems.append(
                    Problem(f"{place}: unknown key '{key}'", hint=suggest(str(key), known, "keys"))
                )
        try:
            return convert(given, kind)
        except ValidationError as error:
            problems.append(Problem(f"{place}: {error}"))
            return kind(system="")

    planner = checked(options.planner, Role, "planner")
    specialists = {}
    for name, given in options.specialists.items():
        if not re.fullmatch(r"[\w-]+", name):
            problems.append(
                Problem(f"'{name}' cannot name a specialist", hint="Use letters, digits, _ and -.")
            )
        specialists[name] = checked(given, Specialist, f"specialists.{name}")
    if problems:
        raise UsageError(*problems)
    return planner, specialists
