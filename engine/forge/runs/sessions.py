"""Joins a pipeline's steps to its calls: on the job's store for a run, or on none for a single answer."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.call.budget import RAISING_THE_COST, Budget, Spending
from forge.call.cache import MemoryReplies, ReplyCache
from forge.call.caller import CallNoter, StoredCaller
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.call.vectors import SameModel
from forge.core.calls import StepGivenUp
from forge.core.chat import Image, Message
from forge.core.errors import CallError, ErrorCode
from forge.core.hookspecs import Observer
from forge.core.yaml12 import KeyPath
from forge.pipeline.model import Pipeline
from forge.plugins import Plugins
from forge.steps.context import Session, TextOf
from forge.steps.prompt import read_image

if TYPE_CHECKING:
    from forge.call.mcp import ToolServer

LEAST_ROWS_UNDER_WAY = 1024
FAILURES_TO_GIVE_UP = 50
_FREE_FAILURES = (ErrorCode.TEMPLATE, ErrorCode.OVERFLOW, ErrorCode.UNSUPPORTED_CONTENT)
"""They cost nothing and depend on the row, so they say nothing of the next one."""


def calls_for(
    pipeline: Pipeline, host: ModelService | None = None, outer: Spending | None = None
) -> CallScope:
    """A file with no endpoints or stages of its own shares its host's. Raises UsageError for a bad budget."""
    config = pipeline.config
    if host is None or config.endpoints_from is None or "stages" in config.document.data:
        host = ModelService(config.settings, config.stages, config.plugins)
    scope = CallScope(host, config.settings, Budget(pipeline.ceilings, outer) if pipeline.ceilings else outer)
    for phase in pipeline.phases:
        _check_prices(phase, scope)
        _check_budget(phase, scope)
    pipeline.config.document.raise_problems()
    return scope


def _check_prices(pipeline: Pipeline, scope: CallScope) -> None:
    """An expression that reads a step's `usd` needs the price of its model."""
    for use in pipeline.uses:
        for name in {path[2] for path in use.compiled.forge_paths if path[3:] == ("usd",)}:
            askers = [each for variant in pipeline.variants for each in variant.steps[name].askers]
            for model in {scope.resolve(route).first_model for _, routes in askers for route in routes}:
                _check_price(model, use.path, pipeline, scope)


def _check_price(model: str, path: KeyPath, pipeline: Pipeline, scope: CallScope) -> None:
    if scope.settings.model(model).price is None:
        hint = f"Add models: {{{model}: {{price: {{input: 1, output: 5}}}}}}, or price: 0."
        pipeline.config.document.report(path, f"'{model}' has no price", hint)


def _check_budget(pipeline: Pipeline, scope: CallScope) -> None:
    """A budget can be kept only if the most that each call can cost is known."""
    ceilings, document = pipeline.ceilings, pipeline.config.document
    if ceilings is None or (ceilings.usd is None and ceilings.tokens is None):
        return
    for name, step in (each for variant in pipeline.variants for each in variant.steps.items()):
        for asker, routes in step.askers:
            if asker.request.max_tokens is None:
                hint = "Set it here or in 'defaults', so that the most a call can cost is known."
                document.report(("steps", name), "the budget needs its max_tokens", hint)
            for key in RAISING_THE_COST.intersection(asker.request.extra_body or ()):
                hint = "It could make a call cost more than max_tokens allows."
                document.report(("steps", name), f"with a budget, its extra_body sets '{key}'", hint)
            for model in {model for route in routes for model in scope.resolve(route).revisions}:
                if ceilings.usd is not None:
                    _check_price(model, ("budget", "usd"), pipeline, scope)


class LocalControl:
    """Also stops buying for a step whose first results all fail alike, once the run is sure to fail."""

    def __init__(self, scope: CallScope, may_fail: int = 0) -> None:
        self._scope = scope
        self._enough = max(FAILURES_TO_GIVE_UP, may_fail + 1)
        self._streaks: dict[tuple[str, int], list[ErrorCode] | None] = {}
        """For each step and combination: its failures, or None once it has had any other result."""

    def scrub(self, text: str) -> str:
        return self._scope.settings.scrub(text)

    async def read_image(self, name: object, folder: Path) -> Image:
        return read_image(name, folder)

    async def read_text(self, name: str, text_of: TextOf) -> str:
        return await text_of(name)

    async def list_tools(self, server: str) -> Message:
        return await self._tool_server(server).listing(self.scrub)

    async def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> Message:
        return await self._tool_server(server).call(tool, arguments, self.scrub)

    def _tool_server(self, name: str) -> ToolServer:
        return self._scope.service.servers.of_tools(self._scope.settings.mcp[name])

    def halt(self, cause: CallError) -> None:
        self._scope.halt()

    def note_result(self, step: str, combination: int, error: CallError | None) -> None:
        streak = self._streaks.setdefault((step, combination), [])
        if streak is None or (error and error.code in _FREE_FAILURES):
            return
        if error is None or (streak and streak[0] is not error.code):
            self._streaks[step, combination] = None
            return
        streak.append(error.code)
        if len(streak) == self._enough:
            message = (
                f"the first {len(streak):,} results of '{step}' all failed, so its other rows were not asked."
                f" Mend the cause, or raise max_failed_rows to go on. The last: {self.scrub(error.message)}"
            )
            self._scope.given_up[step, combination] = StepGivenUp(error.code, message)


@contextmanager
def stored_session(
    scope: CallScope, cache: ReplyCache, plugins: Plugins, may_fail: int, note_call: CallNoter | None = None
) -> Iterator[Session]:
    caller, control = StoredCaller(scope, cache), LocalControl(scope, may_fail)
    with closing(Session(caller, control, observers_of(plugins, scope), rows_under_way(scope))) as session:
        caller.emit = session.emit if session.observers else None
        caller.note_call = note_call
        session.limit.share_waiting = partial(_share_waiting, scope)
        session.window.least = _stated_slots(scope) or 1
        cache.store.on_failure = lambda: session.stop(CallError(ErrorCode.ABORTED, "the store failed"))
        yield session


@contextmanager
def unstored_session(
    scope: CallScope, observers: dict[str, Observer], workers: int, same_model: SameModel | None = None
) -> Iterator[Session]:
    """Its replies last only as long as it does."""
    caller = StoredCaller(scope, MemoryReplies(), same_model)
    with closing(Session(caller, LocalControl(scope), observers, workers)) as session:
        caller.emit = session.emit if observers else None
        yield session


def observers_of(plugins: Plugins, scope: CallScope) -> dict[str, Observer]:
    return plugins.observers("observers") | plugins.observers("tracers", scope.settings.scrub)


def rows_under_way(scope: CallScope) -> int:
    """Enough rows under way to fill every slot that the settings allow, with as many again waiting."""
    return max(LEAST_ROWS_UNDER_WAY, 2 * _stated_slots(scope))


def _share_waiting(scope: CallScope) -> float:
    return scope.queued / (scope.queued + scope.in_flight) if scope.in_flight else 1


def _stated_slots(scope: CallScope) -> int:
    settings = scope.settings
    ceilings = [each.max_concurrent or 0 for each in (*settings.endpoints, *settings.apps)]
    ceilings += [each.max_concurrent or 0 for each in settings.models.values()]
    return sum(ceilings)
