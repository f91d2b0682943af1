"""One run's or one gateway's calls: their settings, budget and usage, and the switch that stops them."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.call.answers import LiveEvents, tidied
from forge.call.apps import AppCall
from forge.call.attempts import AttemptLoop
from forge.call.budget import Spending, UsageTotals
from forge.call.caller import CacheMiss, Miss
from forge.call.packs import Packer
from forge.call.routing import ResolvedRoute, RetryState
from forge.call.service import ModelService
from forge.call.transport import Batches, Call
from forge.core.calls import AppRequest, Lineage, Listener
from forge.core.chat import Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.events import RunEvent
from forge.core.servers import Target
from forge.core.settings import Route, Settings

_MOST_ROUTES = 1024


class ScopeStatus(Struct, frozen=True):
    """How a scope's calls are doing, for those who show it."""

    attempts: int = 0
    answered: int = 0
    in_flight: int = 0
    waiting_for: str | None = None
    """In words, if nothing is in flight and a cause is known."""


class CallScope:
    def __init__(
        self, service: ModelService, settings: Settings | None = None, budget: Spending | None = None
    ) -> None:
        """Without `settings` of its own, it follows the service's as they change."""
        self.service = service
        self.budget = budget
        self.usage = UsageTotals()
        self.batches: Batches | None = None
        self.queued = 0
        """Calls that wait for a slot."""
        self.in_flight = 0
        self.is_halted = False
        self.given_up: dict[tuple[str, int], CallError] = {}
        """By step and combination: why no more is bought for it."""
        self._settings = settings
        self._routes: dict[Route, ResolvedRoute] = {}
        self._packer = Packer(self._send)

    @property
    def settings(self) -> Settings:
        return self._settings or self.service.settings

    def resolve(self, route: Route) -> ResolvedRoute:
        found, service = self._routes.get(route), self.service
        if found is None or found.settings is not (self._settings or service.settings):
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            found = ResolvedRoute(route, self.settings, service.stages.fallback, service.breakers)
            self._routes[route] = found
        return found

    def fetch(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> Awaitable[Reply]:
        """Gets from a server the raw reply that the store lacks, and keeps it."""
        return (self._packer.fetch if request.purpose else self._send)(request, route, miss)

    def _send(self, request: Request, route: ResolvedRoute, miss: Miss) -> Awaitable[Reply]:
        listen = partial(LiveEvents, listener=miss.how.listener) if miss.how.listener else None
        if miss.how.is_last_turn:  # Only now, since it is no part of what identifies a reply.
            request = replace(request, is_last_turn=True)
        return AttemptLoop(self, Call(request, route, next(self.service.arrivals), miss, listen)).reply()

    async def call_app(
        self, request: AppRequest, lineage: Lineage, emit: Callable[[RunEvent], None] | None = None
    ) -> Any:
        return await AppCall(self, request, lineage, emit).value()

    def check_still_wanted(self, lineage: Lineage | None) -> None:
        if self.is_halted:
            raise CallError(ErrorCode.ABORTED, "the run stopped first")
        if self.given_up and lineage and (cause := self.given_up.get((lineage.step, lineage.combination))):
            raise copy(cause)

    async def listed_window(self, route: ResolvedRoute) -> int | None:
        """Waits out an outage, as the call that needs the window would."""
        retries = RetryState(route)
        while True:
            if not (backends := retries.choose()):
                await retries.wait(route.settings.max_outage)
                continue
            backend, breaker = backends[0], backends[0].breaker
            is_probe, breaker.probe_is_due = breaker.probe_is_due, False
            try:
                info = backend.target(*await self.service.servers.reach(backend.endpoint)).info
                return (info.window or info.max_window) if info else None
            except CallError as error:
                pause = retries.failed(
                    backend, error, self.service.stages.fallback.decide(error), probe=is_probe
                )
            finally:
                if is_probe:
                    breaker.end_probe()
            await asyncio.sleep(pause)

    def rejected(self, model: str, fault: CallError) -> None:
        self.service.stages.metrics.refused(model, fault)

    async def live(
        self, request: Request, route: Route, listen: Callable[[Target], Listener | None] | None = None
    ) -> Reply:
        """A reply for someone who is waiting: no store, no waiting out an outage, any finish reason.

        `listen` is called at each send. Its listener gets the blocks and their deltas; once one has,
        a failure is final. A request from `forge.core.vectors` goes whole, and its route must be pinned.
        """
        resolved = self.resolve(route)
        sends: list[LiveEvents] = []

        def events(target: Target) -> Listener | None:
            if listen is None or (listener := listen(target)) is None:
                return None
            sends.append(LiveEvents(target, listener))
            return sends[-1]

        arrival = next(self.service.arrivals)
        call = Call(request, resolved, arrival, None, events, lambda: bool(sends) and sends[-1].has_sent)
        return tidied(await AttemptLoop(self, call).reply(), request, resolved.settings)

    async def first_target(self, route: Route) -> Target:
        """Who would be asked first, of those that can be reached. Raises CallError if none can."""
        resolved = self.resolve(route)
        causes: list[CallError] = []
        for backend in resolved.by_preference():
            try:
                return backend.target(*await self.service.servers.reach(backend.endpoint))
            except CallError as error:
                causes.insert(0 if backend.is_expected else len(causes), error)
        if not causes:
            raise CallError(ErrorCode.MODEL_NOT_FOUND, f"no endpoint serves '{resolved.first_model}'")
        raise CallError(causes[0].code, resolved.settings.scrub(causes[0].message))

    def status(self) -> ScopeStatus:
        attempts, failed = self.usage.calls, sum(each.failed_calls for each in self.usage.models.values())
        waiting_for = None if self.in_flight else self._waiting_for()
        return ScopeStatus(attempts, attempts - failed, self.in_flight, waiting_for)

    def _waiting_for(self) -> str | None:
        if self.batches and (batches := self.batches.waiting_for()):
            return batches
        down = [
            endpoint.id
            for endpoint in (*self.settings.endpoints, *self.settings.apps)
            if any(each.in_outage for each in self.service.breakers.of(endpoint).values())
        ]
        if down:
            return f"{', '.join(down)} to recover"
        return "a rate limit or a model load" if self.queued else None

    def halt(self) -> None:
        """Sends nothing more."""
        self.is_halted = True

    async def drain(self) -> None:
        """Halts, and waits for what is in flight: it is being paid for."""
        self.halt()
        while self.in_flight:
            await asyncio.sleep(0.01)
