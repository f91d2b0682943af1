"""Takes rows through the real steps, with the store as the only source of replies."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import Any, Protocol

from msgspec import json

from forge.call.cache import ReplyCache
from forge.call.caller import CacheMiss, StoredCaller
from forge.call.routing import ResolvedRoute
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core.calls import AppRequest, AskOptions, Lineage, Work
from forge.core.chat import Message, Reply, Request
from forge.core.errors import CallError, UsageError
from forge.core.formats import RowFile
from forge.core.settings import Route
from forge.runs.job import Job
from forge.runs.phases import Handover, PhaseOwners
from forge.runs.plan.targets import Targets, Unknown, unknown
from forge.runs.row import RowRun, WorkItem
from forge.runs.sessions import LocalControl
from forge.steps.context import Context, Session
from forge.steps.node import Node
from forge.store.replies import RunKind, Store, StoredReply

_ROWS_BETWEEN_YIELDS = 256

Fetch = Callable[[Request, ResolvedRoute, CacheMiss], Awaitable[Reply]]


class Follower(Protocol):
    """Is handed each row, step and call of a replay, and carries them out."""

    def begin(self, phase: Job) -> Collection[str]:
        """A later phase is next. Gives the keys of its input that are to drop no row."""

    async def run_row(self, item: WorkItem, run: RowRun) -> None: ...

    async def run_step(self, node: Node, context: Context) -> Any: ...

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply: ...


class Replay:
    """A Caller that buys nothing. It changes the job's steps, so the job cannot be run afterwards."""

    def __init__(
        self,
        job: Job,
        store: Store,
        *,
        runs_code: bool,
        guess: Fetch | None = None,
        on_use: Callable[[StoredReply], object] | None = None,
    ) -> None:
        """With `guess`, which stands in for a missing reply, servers are asked what weights they have."""
        config = job.pipeline.config
        self.job = job
        self.scope = CallScope(ModelService(config.settings, config.stages, config.plugins))
        self.targets = Targets(self.scope.service)
        self._guess = guess
        self._runs_code = runs_code
        self._follower: Follower | None = None
        self._opened = ExitStack()
        owners = self._owners = self._opened.enter_context(closing(PhaseOwners(job)))
        weights = self.scope.service.servers.weights if guess else None
        self.caller = StoredCaller(self, ReplyCache(store, RunKind(job.name()), weights, owners, on_use))
        self.left_out: list[dict[str, str]] = [{} for _ in job.phases]
        """For each phase: the kind of each step that is not run, as it is code that could do anything."""
        self.cut_off_by: str | None = None
        """Why a later phase had no rows to follow."""
        variants = [
            (each.binding.phase, variant) for each in job.phases for variant in each.pipeline.variants
        ]
        for phase, variant in variants:
            for name, step in variant.steps.items():
                is_code = step.kind == "python" or (
                    step.kind not in ("value", "read") and not step.askers and not step.has_table
                )
                # With a revision, what a step stored is read and its work is not done.
                if (step.apps or (is_code and not runs_code)) and step.revision is None:
                    step.node.action, self.left_out[phase][name] = _leave_out, step.kind

    async def run(self, follower: Follower | None = None, only: tuple[int, int] | None = None) -> None:
        """One row at a time, and one item of it at a time. `only` is the phase and row to follow."""
        phases = self.job.phases[: only[0] + 1] if only else self.job.phases
        with self._opened, closing(Session(self, LocalControl(self.scope), {}, 0)) as session:
            async with self.scope.service:
                for job, following in pairwise(phases):
                    self._follower, rows = None if only else follower, RowFile(job.scratch / "replayed.jsonl")
                    with rows.path.open("wb") as lines:
                        async for run in self._rows_of(job, session):
                            lines.write(json.encode(run.output()) + b"\n")
                    self._owners.phase += 1
                    skipped = follower.begin(following) if follower else ()
                    try:
                        Handover(job, rows, following, skipped=skipped).run()
                    except UsageError as error:
                        self.cut_off_by = f"phase {following.binding.phase + 1}: {error}"
                        return
                self._follower = follower
                async for _ in self._rows_of(phases[-1], session, only[1] if only else None):
                    pass

    async def _rows_of(self, job: Job, session: Session, only: int | None = None) -> AsyncIterator[RowRun]:
        for item in self._opened.enter_context(closing(job.items())):
            if only is not None and item.number > only and not job.binding.phase:
                break
            if (follower := self._follower) is None:
                await (run := RowRun(item, session)).run()
                yield run
            elif only in (None, item.number):
                await follower.run_row(item, run := RowRun(item, session, follower.run_step))
                yield run
            if item.place % _ROWS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        return await (self._follower or self.caller).ask(request, route, how)

    async def window(self, route: Route, how: AskOptions) -> int | None:
        try:
            return await self.caller.window(route, how)
        except Unknown:
            if self._guess is None:
                raise
        return await self.targets.window(self.resolve(route))

    async def listed_window(self, route: ResolvedRoute) -> int | None:
        raise unknown("the model's window is not stored")

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        is_made = work.is_step_result and self._runs_code
        return await self.caller.stored(work, make if is_made else _not_stored, how)

    async def call_app(self, request: AppRequest, lineage: Lineage, emit: object = None) -> Any:
        raise unknown("no result is stored, and only a run calls an app")

    def resolve(self, route: Route) -> ResolvedRoute:
        return self.scope.resolve(route)

    async def fetch(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> Reply:
        if self._guess is None:
            raise unknown("no usable reply is stored")
        return await self._guess(request, route, miss)

    def rejected(self, model: str, fault: CallError) -> None:
        pass


async def _not_stored() -> Message:
    raise unknown("no result of the tool or step is stored")


async def _leave_out(context: Context) -> Any:
    raise unknown("its results are not stored")
