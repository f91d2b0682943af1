"""Makes the stage objects that a pipeline chose, and keeps their faults from costing a paid reply."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from forge.call.stage_rules import CheckedStage, fault_in, methods_of
from forge.core.chat import Reply, Request
from forge.core.errors import CallError, ErrorCode, Problem, SetupError, UsageError
from forge.core.servers import Http, HttpRequest, Target
from forge.core.settings import DEFAULT, Endpoint, StageChoice
from forge.core.stages import (
    Attempt,
    Autoload,
    Dialect,
    Discovery,
    Fallback,
    Metrics,
    Preflight,
    Semaphore,
    Slot,
    StageContext,
    VectorDialect,
)
from forge.plugins import Plugins, setting_up

log = logging.getLogger("forge")

PROTOCOLS: dict[str, type] = {
    "discovery": Discovery,
    "autoload": Autoload,
    "preflight": Preflight,
    "semaphore": Semaphore,
    "fallback": Fallback,
    "translation": Dialect,
    "metrics": Metrics,
}


class _Guard:
    """Logs the first fault of a stage whose faults are not passed on."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._has_logged = False

    def log(self, method: str, error: BaseException) -> None:
        if not self._has_logged:
            self._has_logged = True
            log.warning("%s failed in %s: %r. Its later faults are not logged.", self._stage, method, error)

    def around(self, stage: object, name: str, default: object = None) -> Callable[..., Any]:
        """The stage's method, giving `default` if it is missing or raises."""
        method = getattr(stage, name, lambda *_, **__: default)

        def guarded(*arguments: Any, **keywords: Any) -> Any:
            try:
                return method(*arguments, **keywords)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                self.log(name, error)
                return default

        return guarded


class _GuardedMetrics:
    """The only way to a plugin's metrics stage. It has every method of `Metrics`, and none of them raises."""

    def __init__(self, stage: object, guard: _Guard) -> None:
        self._stage = stage
        for name in methods_of(Metrics):
            setattr(self, name, guard.around(stage, name, b"" if name == "exposition" else None))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)  # A plugin's other stages may use its own methods.


class Stages:
    def __init__(
        self, choices: Mapping[str, StageChoice], plugins: Plugins, http: Http, metrics: Metrics | None = None
    ) -> None:
        """`metrics` stands in for the chosen stage, where that is in another process."""
        self._choices = choices
        self._plugins = plugins
        self._http = http
        self._made: dict[str, Any] = {"metrics": metrics} if metrics else {}
        self._guards: dict[str, _Guard] = {}
        self._builtins: dict[str, Callable[[], Any]] = {}
        self._closers: list[Callable[[], Awaitable[None]]] = []
        self.dialect: Callable[[str], Dialect] = cache(lambda api: self.get(f"translation:{api}"))
        self.metrics: Metrics = self.get("metrics")
        self.discovery: Discovery = self.get("discovery")
        self.autoload: Autoload = self.get("autoload")
        self.preflight: Preflight = self.get("preflight")
        self.semaphore: Semaphore = self.get("semaphore")
        self.fallback: Fallback = self.get("fallback")

    def build(self, request: Request, target: Target) -> HttpRequest:
        dialect = self.dialect(target.api)
        if request.purpose is None:
            return dialect.build(request, target)
        if not isinstance(dialect, VectorDialect):
            raise CallError(ErrorCode.MODEL_NOT_FOUND, f"its API, {target.api}, cannot {request.purpose}")
        return dialect.build_vectors(request, target)

    def verify(self, request: Request, target: Target, reply: Reply) -> None:
        """If the chosen stage breaks down, the built-in one checks, so that no cut prompt passes."""
        try:
            self.preflight.verify(request, target, reply)
        except CallError:
            raise
        except Exception as error:
            self._guards["preflight"].log("verify", error)
            self._builtins["preflight"]().verify(request, target, reply)

    def release(self, slot: Slot, attempt: Attempt | None) -> None:
        try:
            slot.release(attempt)
        except Exception as error:
            self._guards["semaphore"].log("release", error)

    @contextmanager
    def containing_faults(self, name: str, method: str) -> Iterator[None]:
        """For work that no call waits on: anything but a CallError is logged, and becomes a SetupError."""
        try:
            yield
        except CallError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and _is_cancelling():
                raise
            self._guards[name].log(method, error)
            raise SetupError(f"the {name} stage failed in {method}: {error!r}") from error

    def prepare_dialects(self, endpoints: Iterable[Endpoint]) -> None:
        """Make now those that the pipeline chose, so that a fault in one is found before any call."""
        for endpoint in endpoints:
            if endpoint.api or "translation" in self._choices:
                self.dialect(endpoint.api or "openai")

    def get(self, name: str) -> Any:
        if name not in self._made:
            stage, _, api = name.partition(":")
            choice = self._choices.get(stage, StageChoice())
            usual = api or DEFAULT
            uses = usual if choice.uses == DEFAULT else choice.uses
            builtin = self._plugins.builtin(stage, usual) or self._plugins.builtin(stage, "openai")

            def make_builtin(**options: Any) -> Any:
                return self._make(builtin, {**choice.builtin_options, **options}, make_builtin)

            factory = self._plugins.find(stage, uses, f"{stage} stage")
            title = f"the {stage} stage '{uses}'"
            with setting_up(title):
                try:
                    made = self._make(factory, choice.options, make_builtin)
                except UsageError as error:
                    raise UsageError(*(_placed(each, stage, choice) for each in error.problems)) from None
            if fault := fault_in(made, PROTOCOLS[stage]):
                raise SetupError(f"{title} {fault}")
            self._guards[name], self._builtins[name] = _Guard(title), cache(make_builtin)
            if factory is not builtin and stage == "metrics":
                made = _GuardedMetrics(made, self._guards[name])
            elif factory is not builtin and stage != "translation":
                made = CheckedStage(made, PROTOCOLS[stage], title)
            self._made[name] = made
        return self._made[name]

    def _make(self, factory: Any, options: Mapping[str, Any], builtin: Callable[..., Any]) -> Any:
        made = factory(StageContext(options, self._http, builtin, self.get))
        # A wrapper may pass on the built-in's own method.
        if hasattr(made, "aclose") and made.aclose not in self._closers:
            self._closers.append(made.aclose)
        return made

    async def aclose(self) -> None:
        while self._closers:
            close = self._closers.pop()
            try:
                await close()
            except Exception as error:
                log.warning("%s failed: %r", getattr(close, "__qualname__", "aclose"), error)


def _is_cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _placed(problem: Problem, stage: str, choice: StageChoice) -> Problem:
    if problem.file is not None:
        return problem
    return Problem(f"stages.{stage}: {problem.message}", choice.file, choice.line, problem.hint)
