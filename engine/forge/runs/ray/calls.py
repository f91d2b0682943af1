"""`--worker-calls`: a worker's own governed call, and what the driver does for it.

The driver's cache decides which stored reply answers a call, exactly as in a plain run. If none does, the
driver lets one worker buy it, and equal calls on all workers wait for that one.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from math import ceil
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.call.cache import Lookup, ReplyCache
from forge.call.caller import CacheMiss, StoredCaller, shared_error
from forge.call.routing import ResolvedRoute
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.call.transport import LiveTransport
from forge.call.vectors import SameModel
from forge.core.calls import AppRequest, AskOptions, Caller, Lineage, RunStopped, Work, leaves_pending
from forge.core.chat import Message, Reply, Request, Usage
from forge.core.errors import CallError
from forge.core.events import RunEvent
from forge.core.servers import ModelInfo, ServerInfo, Target
from forge.core.settings import Endpoint, ModelSettings, Route, Settings, StageChoice
from forge.core.stages import Attempt
from forge.plugins import Plugins
from forge.runs.ray.access import KeylessSettings
from forge.runs.ray.leases import (
    BUDGET,
    Lease,
    LeasedBudget,
    LeasedSemaphore,
    LeaseNews,
    Ledger,
    Limit,
    Name,
    Units,
)
from forge.runs.ray.reports import Outbox, Remote
from forge.store.replies import StoredReply
from forge.store.run_files import RunFiles, masked_json, write_call

_Wanted = tuple[bytes, bytes, ResolvedRoute | None]


class CallSetup(Struct, frozen=True):
    settings: KeylessSettings
    stages: dict[str, StageChoice]
    limits: dict[Name, Limit]
    run: int
    own_faults: set[bytes]
    has_version_1: bool


class SharedCalls:
    """What the driver keeps for all workers."""

    def __init__(
        self, scope: CallScope, cache: ReplyCache, ledgers: dict[Name, Ledger], kept: RunFiles | None
    ) -> None:
        self.kept = kept
        self.scope = scope
        self.cache = cache
        self.ledgers = ledgers
        self.same_model = SameModel()
        self.being_bought: dict[_Wanted, list[asyncio.Future[CallError | None]]] = {}
        """With the equal calls that wait for each."""


class CallService:
    """The driver's end, for one worker. The worker gives a number to each look-up and each target."""

    def __init__(self, shared: SharedCalls, grant: Callable[[Name, Units | RunStopped], object]) -> None:
        self._shared = shared
        self._scope = shared.scope
        self._cache = shared.cache
        self._metrics = shared.scope.service.stages.metrics
        self._holders = {name: partial(grant, name) for name in shared.ledgers}
        self._buying: dict[int, Lookup] = {}
        self._targets: dict[int, Target] = {}
        self._queued: dict[str, int] = {}
        self._in_flight = 0
        self._is_closed = False

    def close(self) -> None:
        """The worker has ended or is lost. What it was buying is left to others."""
        self._is_closed = True
        for number in list(self._buying):
            self.release(number, None)
        for name, holder in self._holders.items():
            self._shared.ledgers[name].drop(holder)
        self.note_load(0, dict.fromkeys(self._queued, 0))

    async def find(
        self,
        number: int,
        key: bytes,
        name: bytes,
        old_key: bytes,
        lineage: Lineage | None,
        route: Route,
        fresh: bool,
    ) -> StoredReply | None:
        """None makes the worker the buyer, until it keeps the reply or releases the look-up."""
        lookup = Lookup(key, lambda: old_key, lineage, self._scope.resolve(route), name)
        being_bought, wanted = self._shared.being_bought, (key, name, lookup.route)
        while not self._is_closed:
            if (stored := await self._cache.find(lookup, fresh=fresh)) is not None or self._is_closed:
                return stored
            if wanted not in being_bought:
                being_bought[wanted], self._buying[number] = [], lookup
                break
            being_bought[wanted].append(waiter := asyncio.get_running_loop().create_future())
            if error := await waiter:
                raise copy(error)
        return None

    def keep(self, number: int, content: bytes, target: int, weights: str | None) -> None:
        self._cache.keep(self._buying[number], content, self._targets[target], weights)
        self.release(number, None)

    def keep_late(self, key: bytes, route: Route, content: bytes, target: int, weights: str | None) -> None:
        """A text's row gave up on it, but its pack went all the same."""
        lookup = Lookup(key, lambda: key, None, self._scope.resolve(route))
        self._cache.keep(lookup, content, self._targets[target], weights)

    def release(self, number: int, error: CallError | None) -> None:
        if (lookup := self._buying.pop(number, None)) is None:
            return
        if error is not None and not leaves_pending(error):
            self._cache.forget(lookup)
        for waiter in self._shared.being_bought.pop((lookup.key, lookup.name, lookup.route)):
            if not waiter.done():
                waiter.set_result(error and shared_error(error))

    def note_own_fault(self, key: bytes) -> None:
        self._cache.store.note_own_fault(key)

    async def check_same_model(self, reply: Reply, request: Request, route: Route) -> None:
        self._shared.same_model.check(reply, request, self._scope.resolve(route))

    def note_target(
        self, number: int, id: str, model: str, server: ServerInfo, info: ModelInfo | None
    ) -> None:
        settings = self._scope.settings
        endpoint = next(each for each in (*settings.endpoints, *settings.apps) if each.id == id)
        self._targets[number] = Target(endpoint, model, settings.model(model), server, info)

    def attempted(
        self,
        target: int,
        seconds: float,
        first_token_seconds: float | None,
        usage: Usage | None,
        cost: float | None,
        error: CallError | None,
    ) -> None:
        attempt = Attempt(self._targets[target], seconds, first_token_seconds, usage, cost, error)
        self._scope.usage.add(attempt)
        self._metrics.attempted(attempt)

    def refused(self, model: str, error: CallError) -> None:
        self._metrics.refused(model, error)

    def listing(self, outcome: str) -> None:
        self._metrics.listing(outcome)

    def fell_back(self, source: str, destination: str, reason: str) -> None:
        self._metrics.fell_back(source, destination, reason)

    def note_calls(self, lines: bytes) -> None:
        if self._shared.kept is not None:
            self._shared.kept.add_calls(lines)

    def note_unwritten_call(self) -> None:
        if self._shared.kept is not None:
            self._shared.kept.note_unwritten_call()

    def note_load(self, in_flight: int, queued: dict[str, int]) -> None:
        self._scope.in_flight += in_flight - self._in_flight
        for model, count in queued.items():
            if change := count - self._queued.get(model, 0):
                self._scope.queued += change
                self._metrics.queued(model, change)
        self._in_flight, self._queued = in_flight, queued

    def note_lease(self, name: Name, news: LeaseNews) -> None:
        self._shared.ledgers[name].update(self._holders[name], news)


class _RemoteMetrics:
    """A worker's metrics stage. The driver counts the run's usage from it too."""

    def __init__(self, driver: Remote[CallService], wake: Callable[[], None]) -> None:
        self.waiting = Counter[str]()
        self.scrub: Callable[[str], str] = str
        self._driver = driver
        self._wake = wake
        self._targets: dict[tuple[str, str], tuple[int, ServerInfo]] = {}

    def number_of(self, target: Target) -> int:
        """A target holds keys and a server's whole listing, so the driver is told of it once, in part."""
        name = target.endpoint.id, target.model
        number, server = self._targets.get(name, (len(self._targets), None))
        if server is not target.server:
            self._targets[name] = number, target.server
            self._driver.tell(CallService.note_target, number, *name, target.server, target.info)
        return number

    def attempted(self, attempt: Attempt) -> None:
        self._driver.tell(
            CallService.attempted,
            self.number_of(attempt.target),
            attempt.seconds,
            attempt.first_token_seconds,
            attempt.usage,
            attempt.cost,
            attempt.error,
        )

    def refused(self, model: str, error: CallError) -> None:
        self._driver.tell(CallService.refused, model, CallError(error.code, self.scrub(error.message)))

    def queued(self, model: str, change: int) -> None:
        self.waiting[model] += change
        self._wake()

    def listing(self, outcome: str) -> None:
        self._driver.tell(CallService.listing, outcome)

    def fell_back(self, source: str, destination: str, reason: str) -> None:
        self._driver.tell(CallService.fell_back, source, destination, reason)

    def exposition(self) -> bytes:
        return b""


class _RemoteReplies:
    """The Replies of a worker's StoredCaller. A look-up's number is its `id`."""

    def __init__(self, driver: Remote[CallService], setup: CallSetup, metrics: _RemoteMetrics) -> None:
        self.run = setup.run
        self._driver = driver
        self._setup = setup
        self._metrics = metrics
        self._buying: set[int] = set()

    async def find(self, lookup: Lookup, *, fresh: bool) -> StoredReply | None:
        assert lookup.route is not None
        old_key = lookup.own_key() if self._setup.has_version_1 else b""
        answer = self._driver.ask(
            CallService.find,
            id(lookup),
            lookup.key,
            lookup.name,
            old_key,
            lookup.lineage,
            lookup.route.route,
            fresh,
        )
        try:
            stored = await asyncio.shield(answer)
        except asyncio.CancelledError:
            # It may yet be made the buyer, and others would wait for it for ever.
            answer.add_done_callback(partial(self._decline, lookup))
            raise
        if stored is None:
            self._buying.add(id(lookup))
        return stored

    def _decline(self, lookup: Lookup, answer: asyncio.Future[StoredReply | None]) -> None:
        if answer.exception() is None:
            self._driver.tell(CallService.release, id(lookup), None)

    def keep(
        self, lookup: Lookup, content: bytes, by: Target | None = None, weights: str | None = None
    ) -> None:
        assert by is not None and lookup.route is not None
        target = self._metrics.number_of(by)
        if id(lookup) in self._buying:
            self._buying.remove(id(lookup))
            self._driver.tell(CallService.keep, id(lookup), content, target, weights)
        else:
            self._driver.tell(CallService.keep_late, lookup.key, lookup.route.route, content, target, weights)

    def release(self, lookup: Lookup, error: CallError | None) -> None:
        if id(lookup) in self._buying:
            self._buying.remove(id(lookup))
            self._driver.tell(CallService.release, id(lookup), error)

    def forget(self, lookup: Lookup) -> None:
        """The driver did so when the look-up was released."""

    def had_own_fault(self, lookup: Lookup) -> bool:
        return bool(self._setup.own_faults) and lookup.own_key() in self._setup.own_faults

    def note_own_fault(self, lookup: Lookup) -> None:
        self._driver.tell(CallService.note_own_fault, lookup.own_key())


class _ReleasingSource:
    """A ReplySource that tells the driver when a reply is not coming."""

    def __init__(self, scope: CallScope, replies: _RemoteReplies) -> None:
        self._scope = scope
        self._replies = replies

    def resolve(self, route: Route) -> ResolvedRoute:
        return self._scope.resolve(route)

    async def fetch(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> Reply:
        try:
            return await self._scope.fetch(request, route, miss)
        except BaseException as error:
            self._replies.release(miss.lookup, error if isinstance(error, CallError) else None)
            raise

    async def listed_window(self, route: ResolvedRoute) -> int | None:
        return await self._scope.listed_window(route)

    def rejected(self, model: str, fault: CallError) -> None:
        self._scope.rejected(model, fault)

    async def call_app(
        self, request: AppRequest, lineage: Lineage, emit: Callable[[RunEvent], None] | None = None
    ) -> Any:
        return await self._scope.call_app(request, lineage, emit)


class WorkerCalls:
    """The Caller of a worker that calls the endpoints itself. Tools' results are left to `others`."""

    def __init__(
        self,
        setup: CallSetup,
        settings: Settings,
        plugins: Plugins,
        workers: int,
        outbox: Outbox,
        driver: Remote[CallService],
        others: Caller,
    ) -> None:
        self._driver = driver
        self._others = others
        self._metrics = _RemoteMetrics(driver, outbox.wake)
        self._metrics.scrub = settings.scrub
        self.leases = {name: Lease(limit, outbox.wake) for name, limit in setup.limits.items()}
        service = ModelService(_for_one_of(workers, settings), setup.stages, plugins, self._metrics)
        if self.leases.keys() - {BUDGET}:
            service.stages.semaphore = LeasedSemaphore(service.stages.semaphore, self.leases)
            service.live_transport = LiveTransport(service.stages, service.http)
        budget = LeasedBudget(self.leases[BUDGET]) if BUDGET in self.leases else None
        self.scope = CallScope(service, budget=budget)
        replies = _RemoteReplies(driver, setup, self._metrics)
        self.caller = StoredCaller(_ReleasingSource(self.scope, replies), replies)
        self.caller.note_call = self._note_call
        self._call_lines = bytearray()
        self._checked: set[tuple[object, ...]] = set()
        outbox.before_report.append(self._add_news)
        outbox.can_wait = self._has_work_in_hand

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        reply = await self.caller.ask(request, route, how)
        if request.purpose is not None:
            # Each worker may have heard from only one of two models that share a name.
            kind = route, request.purpose, request.dimensions, len(reply.vectors[0]), reply.weights
            if kind not in self._checked:
                await self._driver.ask(CallService.check_same_model, reply, request, route)
                self._checked.add(kind)
        return reply

    async def window(self, route: Route, how: AskOptions) -> int | None:
        return await self._others.window(route, how)

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        return await self._others.stored(work, make, how)

    async def call_app(self, request: AppRequest, lineage: Lineage) -> Any:
        return await self.caller.call_app(request, lineage)

    def _note_call(
        self, lineage: Lineage, request: Request, reply: Reply | None, error: CallError | None
    ) -> None:
        if not write_call(self._call_lines, lineage, request, reply, error):
            self._driver.tell(CallService.note_unwritten_call)

    def _has_work_in_hand(self) -> bool:
        has_backlog = self.scope.queued > self.scope.in_flight > 0
        return has_backlog and not any(lease.has_urgent_news for lease in self.leases.values())

    def _add_news(self) -> None:
        if self._call_lines:
            lines = masked_json(bytes(self._call_lines), self.scope.settings.current_secrets())
            self._driver.tell(CallService.note_calls, lines)
            self._call_lines.clear()
        self._driver.tell(CallService.note_load, self.scope.in_flight, dict(self._metrics.waiting))
        for name, lease in self.leases.items():
            if news := lease.news():
                self._driver.tell(CallService.note_lease, name, news)


def _for_one_of(workers: int, settings: Settings) -> Settings:
    """A worker's semaphore lets go only twice its share of a `max_concurrent`.

    Calls that it has let go, and that wait for a lease, are past its pausing and backing off.
    """

    def part[T: (Endpoint, ModelSettings)](limited: T) -> T:
        whole = limited.max_concurrent
        return replace(limited, max_concurrent=whole and min(whole, ceil(2 * whole / workers)))

    return replace(
        settings,
        endpoints=tuple(map(part, settings.endpoints)),
        apps=tuple(map(part, settings.apps)),
        models={name: part(model) for name, model in settings.models.items()},
    )
