"""`uses: agent`: a planner writes a plan, and specialists carry out its steps."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert, structs, to_builtins

from forge import (
    BlockStart,
    CallError,
    ErrorCode,
    Finish,
    Message,
    Problem,
    ReasoningDelta,
    Step,
    StepContext,
    StepSetup,
    StreamEvent,
    TextDelta,
    ToolCallDelta,
    UsageError,
    limits,
    suggest,
)
from forge_plugins.agent import prompts
from forge_plugins.agent.prompts import Artifact, Plan, PlanStep, Status, plan_from
from forge_plugins.filters.common import as_text


def agent(setup: StepSetup) -> Step:
    roles = Roles(setup)

    async def step(context: StepContext) -> object:
        return await AgentRun(roles, context).run()

    return step


# The agent's `with`.

Text = Annotated[str, Meta(min_length=1)]


class Options(Struct):
    goal: Text
    specialists: Annotated[dict[str, Any], Meta(min_length=1)]
    planner: dict[str, Any] = {}
    max_steps: Annotated[int, Meta(ge=1, le=limits.PLAN_STEPS)] = 5
    review: bool = True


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
    repairs: int | str | None = None
    schema: dict[str, Any] | Text | None = None


def _checked_roles(options: Options) -> tuple[Role, dict[str, Specialist]]:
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


class Roles:
    """The agent's askers and templates, compiled once for all rows."""

    def __init__(self, setup: StepSetup) -> None:
        options = setup.options_as(Options)
        planner, specialists = _checked_roles(options)
        self.max_steps = options.max_steps
        self.goal = setup.template(options.goal)
        self.planner_system = setup.template(planner.system)
        self.systems = {name: setup.template(each.system) for name, each in specialists.items()}
        self.descriptions = {
            name: setup.template(each.description or each.system) for name, each in specialists.items()
        }
        self.tools = {name: each.tools or [] for name, each in specialists.items()}

        # The step's own `schema` and `ensure` are for the final answer alone.
        keys: dict[str, Any] = planner.asking_keys() | {"tools": None}
        plan_schema = prompts.plan_schema(list(specialists), options.max_steps)
        self.plan = setup.asker(**keys, schema=plan_schema, ensure=None)
        unchecked: dict[str, Any] = {"schema": None, "ensure": None}
        self.specialists = {
            name: setup.asker(**unchecked | each.asking_keys()) for name, each in specialists.items()
        }
        self.review = (
            setup.asker(**keys, schema=prompts.VERDICT_SCHEMA, ensure=None) if options.review else None
        )
        self.answer = setup.asker(**keys)


class AgentRun:
    """One row's run of the agent: plan, carry out each step, answer.

    It keeps nothing between runs. A rerun asks the same questions, and the store answers them.
    """

    def __init__(self, roles: Roles, context: StepContext) -> None:
        self._roles = roles
        self._context = context
        # Every template is rendered now, so that a row with a missing field costs nothing.
        names = context.names
        self._goal = roles.goal(names).strip()
        self._planner_system = roles.planner_system(names)
        self._systems = {name: render(names) for name, render in roles.systems.items()}
        self._roster = [
            prompts.roster_line(name, render(names), roles.tools[name])
            for name, render in roles.descriptions.items()
        ]
        if not self._goal:
            raise CallError(ErrorCode.TEMPLATE, "the agent's goal is empty")
        self._artifacts: list[Artifact] = []

    async def run(self) -> Any:
        roles, context, plan = self._roles, self._context, None
        try:
            with _naming("the plan"):
                prompt = prompts.planning(self._goal, self._roster, roles.max_steps)
                plan = plan_from(await roles.plan(context, _messages(self._planner_system, prompt)))
            for step in plan.steps:
                await self._carry_out(plan, step)
            with _naming("the final answer"):
                prompt = prompts.conclusion(self._goal, self._artifacts)
                updates = ThinkingEvents(self._emit, "answer-update") if context.observed else None
                answer = await roles.answer(
                    context, _messages(self._planner_system, prompt), on_event=updates
                )
        except CallError as error:
            if plan:
                plan.status = _status_after(error)
            self._emit(
                "plan-completed", plan=plan, artifacts=self._artifacts, answer=None, error=_shown(error)
            )
            raise
        plan.status = "completed"
        value = {"plan": plan, "artifacts": self._artifacts, "answer": answer}
        self._emit("plan-completed", **value, error=None)
        return to_builtins(value)

    async def _carry_out(self, plan: Plan, step: PlanStep) -> None:
        roles, name = self._roles, step.specialist
        emit = partial(self._emit, number=step.number, specialist=name)

        async def review(context: StepContext, content: Any) -> str | None:
            """A reply can be whole and valid, and still only say that the work was not done."""
            emit("specialist-response-completed", content=content)
            if roles.review is None:
                return None
            prompt = prompts.review(step, content)
            with _naming("its review"):
                found = await roles.review(context, _messages(self._planner_system, prompt))
            if found["verdict"] != "failed":
                return None
            emit("review-failed")
            return f"the review found no result in the reply {as_text(content)[:200]!r}"

        step.mark("running")
        emit("step-started", plan=plan)
        emit("specialist-thinking-started")
        prompt = prompts.assignment(self._goal, step, self._artifacts, bool(roles.tools[name]))
        messages = _messages(self._systems[name], prompt)
        thinking = ThinkingEvents(emit) if self._context.observed else None
        try:
            with _naming(f"plan step {step.number} ({name})"):
                ask = roles.specialists[name]
                content = await ask(
                    self._context, messages, on_event=thinking, find_fault=review, send_back=True
                )
        except CallError as error:
            step.mark(_status_after(error))
            emit("step-completed", plan=plan, status=step.status, error=_shown(error))
            raise
        self._artifacts.append(Artifact(step.number, step.title, name, content))
        emit("artifact-ready", artifact=self._artifacts[-1])
        step.mark("completed")
        emit("step-completed", plan=plan, status=step.status, error=None)

    def _emit(self, type: str, **data: Any) -> None:
        if self._context.observed:
            self._context.emit(type, branch=self._context.branch, **to_builtins(data))


@contextmanager
def _naming(part: str) -> Iterator[None]:
    """Say where it failed. The error keeps its class and code, which decide whether the run goes on."""
    try:
        yield
    except CallError as error:
        named = copy(error)
        named.message = f"{part}: {error.message}"
        raise named from None


def _messages(system: str, prompt: str) -> list[Message]:
    return [*([Message("system", system)] if system else []), Message("user", prompt)]


def _status_after(error: CallError) -> Status:
    return "pending" if error.code in (ErrorCode.BUDGET, ErrorCode.ABORTED) else "failed"


def _shown(error: CallError) -> dict[str, str]:
    return {"code": error.code.value, "message": error.message}


class ThinkingEvents:
    """Turns a role's streamed replies into events of one type."""

    def __init__(self, emit: Callable[..., None], type: str = "specialist-thinking-update") -> None:
        self._emit = partial(emit, type)
        self._turn = 1
        self._blocks: dict[int, BlockStart] = {}
        self._is_retry = False

    def __call__(self, event: StreamEvent) -> None:
        match event:
            case BlockStart():
                self._is_retry |= event.index == 0 and bool(self._blocks)
                self._blocks[event.index] = event
            case TextDelta() | ReasoningDelta() | ToolCallDelta():
                block = self._blocks[event.index]
                self._emit(
                    turn=self._turn,
                    block=block.index,
                    kind=block.kind,
                    tool=block.name or None,
                    text=event.text,
                    restart=self._is_retry,
                )
                self._is_retry = False
            case Finish():
                self._turn += 1
                self._blocks, self._is_retry = {}, False
