"""Takes rows through the real steps, with the store as the only source of replies."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import cache
from typing import Any, Protocol

from forge.call.cache import ReplyCache
from forge.call.caller import CacheMiss, StoredCaller
from forge.call.routing import ResolvedRoute
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core.calls import AskOptions, Work
from forge.core.chat import Message, Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Route
from forge.runs.job import Job
from forge.runs.row import RowRun, WorkItem
from forge.runs.sessions import LocalControl
from forge.steps.context import Context, Session
from forge.steps.node import Node
from forge.store.replies import RunKind, Store, StoredReply

_ROWS_BETWEEN_YIELDS = 256

Fetch = Callable[[Request, ResolvedRoute, CacheMiss], Awaitable[Reply]]


class Unknown(CallError):
    """Only a run could go on from here."""


def unknown(message: str) -> Unknown:
    return Unknown(ErrorCode.ABORTED, message)  # With any other code, `min_ok` would go on without it.


class Follower(Protocol):
    """Is handed each row, step and call of a replay, and carries them out."""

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
        self._guess = guess
        self._follower: Follower | None = None
        self._opened = ExitStack()
        owners = cache(lambda: self._opened.enter_context(closing(job.owners())))
        weights = self.scope.service.servers.weights if guess else None
        self.caller = StoredCaller(self, ReplyCache(store, RunKind(job.name()), weights, owners, on_use))
        self.left_out: dict[str, str] = {}
        """The kind of each step that is not run, because it is code that could do anything."""
        for variant in job.pipeline.variants:
            for name, step in variant.steps.items():
                is_code = step.kind == "python" or (step.kind != "value" and not step.askers)
                if is_code and not runs_code:
                    step.node.action, self.left_out[name] = _leave_out, step.kind

    async def run(self, follower: Follower | None = None, only_row: int | None = None) -> None:
        """One row at a time, and one item of it at a time."""
        self._follower = follower
        with self._opened, closing(Session(self, LocalControl(self.scope), {}, 0)) as session:
            async with self.scope.service:
                for item in self._opened.enter_context(closing(self.job.items())):
                    if only_row is not None and item.number > only_row:
                        break
                    if follower is None:
                        await RowRun(item, session).run()
                    elif only_row in (None, item.number):
                        await follower.run_row(item, RowRun(item, session, follower.run_step))
                    if item.place % _ROWS_BETWEEN_YIELDS == 0:
                        await asyncio.sleep(0)

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        return await (self._follower or self.caller).ask(request, route, how)

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        return await self.caller.stored(work, _not_stored, how)

    def resolve(self, route: Route) -> ResolvedRoute:
        return self.scope.resolve(route)

    async def fetch(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> Reply:
        if self._guess is None:
            raise unknown("no usable reply is stored")
        return await self._guess(request, route, miss)

    def rejected(self, model: str, fault: CallError) -> None:
        pass


async def _not_stored() -> Message:
    raise unknown("a tool's result is not stored")


async def _leave_out(context: Context) -> Any:
    raise unknown("it is run only with --run-code")
