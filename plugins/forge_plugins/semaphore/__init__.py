"""The semaphore stage: matches waiting calls with endpoints that have room."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from math import ceil, inf
from typing import Annotated, Any

from msgspec import Meta, Struct

from forge import Attempt, CallError, Endpoint, Request, ServerInfo, Slot, StageContext, Target
from forge_plugins.semaphore.limits import Ceiling, ModelLimit, is_overload, pause_for
from forge_plugins.semaphore.queue import Queue, Waiter

_LimitKey = tuple[str, str]


class _Options(Struct, forbid_unknown_fields=True):
    max_wait: Annotated[float, Meta(ge=0)] | None = None
    """Seconds for which later calls may go ahead of a waiting one."""
    start_at: Annotated[int, Meta(ge=1)] = 1
    """The limit that the search for one begins with."""


class AdaptiveSemaphore:
    def __init__(self, context: StageContext[Any]) -> None:
        options = context.options_as(_Options)
        self._max_wait = inf if options.max_wait is None else options.max_wait
        self._start_at = options.start_at
        self._endpoints: dict[str, EndpointQueue] = {}
        self._models: defaultdict[str, Ceiling] = defaultdict(Ceiling)
        self._limits: dict[_LimitKey, ModelLimit] = {}
        self._pools: dict[tuple[_LimitKey, ...], list[PoolMember]] = {}
        self._targets: list[Target] = []
        self._members: list[PoolMember] = []
        """The latest call's targets and their pool, which the next call is likely to share."""
        self._waiters = 0
        self._loop: asyncio.AbstractEventLoop
        self._timer: asyncio.Handle | None = None
        self._timer_at = inf

    async def acquire(self, request: Request, targets: Sequence[Target], arrival: int) -> Slot:
        if targets != self._targets:
            self._configure(targets)
        members, now = self._members, self._loop.time()
        queue = members[0].queue
        group = queue.root.group_for(request)
        self._waiters += 1
        waiter = Waiter(request, targets, arrival, self._waiters, now + self._max_wait, group, self._release)
        queue.add(waiter)
        if group.depth:
            self._wake(-inf)  # Let the calls that start with it join the queue, to see what they share.
        elif len(members) > 1 or members[0].limit.has_room():
            self._dispatch(now)
        if waiter.waiting:
            waiter.granted = self._loop.create_future()
            try:
                await waiter.granted
            except asyncio.CancelledError:
                if waiter.waiting:
                    queue.cancel(waiter)
                    self._wake(-inf)  # It may have been holding others back.
                waiter.release(None)
                raise
        return waiter

    def waiting(self, endpoint: str) -> int:
        """How many queued calls this endpoint could take. Those of a pool count for each member."""
        found = self._endpoints.get(endpoint)
        return sum(member.queue.root.waiting for member in found.members) if found else 0

    async def aclose(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, inf

    def _configure(self, targets: Sequence[Target]) -> None:
        key = tuple([(target.endpoint.id, target.model) for target in targets])
        self._targets, self._members = list(targets), self._pools.get(key) or self._add_pool(key, targets)
        now = self._loop.time()
        for member in self._members:
            member.endpoint.configure(targets[member.index], now)
            member.limit.configure(targets[member.index])
        self._dispatch(now)  # A limit may have been raised.

    def _add_pool(self, key: tuple[_LimitKey, ...], targets: Sequence[Target]) -> list[PoolMember]:
        self._loop = asyncio.get_running_loop()
        queue = Queue(len(targets))
        members = self._pools[key] = []
        for index, target in enumerate(targets):
            if (endpoint := self._endpoints.get(target.endpoint.id)) is None:
                endpoint = self._endpoints[target.endpoint.id] = EndpointQueue(target)
            if (limit := self._limits.get(key[index])) is None:
                limit = ModelLimit(self._models[target.model], endpoint.ceiling, self._start_at, self._soon)
                self._limits[key[index]] = limit
            members.append(PoolMember(endpoint, limit, queue, index))
            endpoint.members.append(members[-1])
        return members

    def _release(self, waiter: Waiter, attempt: Attempt | None) -> None:
        if waiter.limit is not None:
            now = self._loop.time()
            self._endpoints[waiter.target.endpoint.id].leave(waiter.limit, waiter, attempt, now)
            self._dispatch(now)

    def _dispatch(self, now: float) -> None:
        """Grant all that can go. Every endpoint is asked, as pools and models tie them together."""
        while True:
            best = None
            for endpoint in self._endpoints.values():
                if (offer := endpoint.offer(now)) is None:
                    if endpoint.wake_at < self._timer_at:
                        self._wake(endpoint.wake_at)
                elif best is None or _preference(offer, now) < _preference(best, now):
                    best = offer
            if best is None:
                return
            member, waiter = best
            if waiter.granted is not None:
                if waiter.granted.cancelled():
                    member.queue.cancel(waiter)
                    continue
                waiter.granted.set_result(None)
            waiter.member = member.index
            member.queue.take(waiter, member.index)
            member.endpoint.enter(member.limit, waiter, now)

    def _soon(self) -> None:
        self._wake(-inf)

    def _wake(self, at: float) -> None:
        if at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = at
            self._timer = (
                self._loop.call_soon(self._on_timer) if at == -inf else self._loop.call_at(at, self._on_timer)
            )

    def _on_timer(self) -> None:
        now = max(self._loop.time(), self._timer_at)  # A timer can fire a clock tick early.
        self._timer, self._timer_at = None, inf
        self._dispatch(now)


def _preference(offer: Offer, now: float) -> tuple[float, ...]:
    """An overdue call; then the least busy endpoint, earliest call, warmest cache and longest unused."""
    member, waiter = offer
    cached = member.queue.cached(waiter, member.index) if waiter.group.depth else 0
    rank = waiter.rank(now)
    return min(rank, 0), member.endpoint.ceiling.in_flight, rank, -cached, member.endpoint.last_granted


_log = logging.getLogger("forge")
_SECONDS_BETWEEN_NOTICES = 15


class PoolMember(Struct, frozen=True):
    """One model on one endpoint, and its place in one pool."""

    endpoint: EndpointQueue
    limit: ModelLimit
    queue: Queue
    index: int


Offer = tuple[PoolMember, Waiter]


class EndpointQueue:
    """One endpoint: which waiting call it would take next, and when."""

    def __init__(self, target: Target) -> None:
        self.ceiling = Ceiling()
        self.members: list[PoolMember] = []
        self.last_granted = 0
        self.wake_at = inf
        """When to ask again, if only time kept `offer` from making one."""
        self._endpoint = target.endpoint
        self._rates = Rates()
        self._residency: Residency | None = None
        self._paused_until = self._next_notice = -inf

    def configure(self, target: Target, now: float) -> None:
        self._endpoint = target.endpoint
        if target.server.loads_on_demand:
            self._residency = self._residency or Residency()
            self._residency.observe(target.server, now)
        else:
            self._residency = None

    def offer(self, now: float) -> Offer | None:
        self.wake_at = inf
        residency = self._residency
        best = unloaded = None
        for member in self.members:
            if member.queue.root.waiting and member.limit.has_room():
                if now < member.limit.backoff.resting_until:
                    self.wake_at = min(self.wake_at, member.limit.backoff.resting_until)
                    continue
                offer = member, member.queue.next_for(member.index, now)
                if residency is not None and member.limit.listed_as not in residency.models:
                    unloaded = _earlier(unloaded, offer, now)
                else:
                    best = _earlier(best, offer, now)

        ready_at = self._paused_until
        if unloaded is not None and residency is not None:
            overdue = now >= unloaded[1].due and _earlier(best, unloaded, now) is unloaded
            if best is None or overdue:
                best = None if self.ceiling.in_flight else unloaded
                ready_at = ready_at if overdue else max(ready_at, residency.free_at)
        if best is None:
            return None
        if ready_at <= now and (self._endpoint.rpm or self._endpoint.tpm):
            ready_at = self._rates.ready_at(best[1].request, self._endpoint, now)
            if ready_at > now + 1:
                self._notify(logging.INFO, "is at its rpm or tpm", ready_at - now, now)
        if ready_at <= now:
            return best
        self.wake_at = min(self.wake_at, ready_at)
        return None

    def enter(self, limit: ModelLimit, waiter: Waiter, now: float) -> None:
        limit.enter(waiter)
        self.last_granted = waiter.number
        if self._residency is not None:
            self._residency.use(limit.listed_as)
        if self._endpoint.rpm or self._endpoint.tpm:
            waiter.charge = self._rates.reserve(waiter.request, now)

    def leave(self, limit: ModelLimit, waiter: Waiter, attempt: Attempt | None, now: float) -> None:
        limit.leave(waiter, attempt, now)
        if self._residency is not None:
            self._residency.keep(now)
        if waiter.charge is not None:
            self._rates.settle(waiter.charge, waiter.request, attempt, now)
        if attempt is not None and attempt.error is not None:
            self._note_error(attempt.error, now)

    def _note_error(self, error: CallError, now: float) -> None:
        pause = pause_for(error)
        self._paused_until = max(self._paused_until, now + pause)
        if pause or is_overload(error) or error.shared_window:
            self._notify(logging.WARNING, f"is busy ({error.status or error.code})", pause, now)

    def _notify(self, level: int, cause: str, wait: float, now: float) -> None:
        if now >= self._next_notice:
            self._next_notice = now + _SECONDS_BETWEEN_NOTICES
            action = f"waiting {wait:.3g} s" if wait else "calls are waiting so that fewer go at once"
            data = {"endpoint": self._endpoint.id, "wait_seconds": wait}
            _log.log(level, "%s %s; %s", self._endpoint.id, cause, action, extra={"data": data})


def _earlier(held: Offer | None, other: Offer, now: float) -> Offer:
    return other if held is None or other[1].rank(now) < held[1].rank(now) else held


_GRACE = 0.1
"""Seconds for which an idle model keeps the server, as a row's next call to it is often about to come."""


class Residency:
    """Which models a server that loads on demand can serve without another load."""

    def __init__(self) -> None:
        self.models: frozenset[str] = frozenset()
        self.free_at = -inf
        """When another model may take an idle server."""
        self._server: ServerInfo | None = None
        self._loaded: frozenset[str] = frozenset()
        self._current: str | None = None

    def observe(self, server: ServerInfo, now: float) -> None:
        if server is self._server:
            return
        self._server = server
        self._loaded = frozenset(model.id for model in server.models or () if model.loaded)
        if self._current is not None:
            self.use(self._current)
        elif self._loaded and not self.models:
            self.models = self._loaded
            self.keep(now)

    def use(self, model: str) -> None:
        self._current = model
        self.models = self._loaded if model in self._loaded else frozenset([model])

    def keep(self, now: float) -> None:
        self.free_at = now + _GRACE


_MINUTE = 60.5
"""With a margin, as one request can take longer than another to reach the server."""


class Charge(Struct):
    at: float
    requests: int
    tokens: int
    counted: bool = True


class _Peak:
    """A guess that follows the largest recent values."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self._known = False

    def observe(self, value: float) -> None:
        self.value = max(value, 0.98 * self.value + 0.02 * value) if self._known else value
        self._known = True


class Rates:
    """An endpoint's `rpm` and `tpm`, held over every 60-second window."""

    def __init__(self) -> None:
        self._charges: deque[Charge] = deque()
        self._requests = self._tokens = 0
        self._input_share = _Peak(1)
        """Input tokens as a share of their upper bound."""
        self._output = _Peak(1024)

    def ready_at(self, request: Request, endpoint: Endpoint, now: float) -> float:
        """`now` if the request fits, else when to ask again."""
        rpm = endpoint.rpm or inf
        window = _MINUTE / min(1, rpm)
        charges = self._charges
        while charges and (charges[0].at + window <= now or not charges[0].requests):
            self._adjust(charges[0], 0, 0)
            charges.popleft().counted = False
        if not charges:
            return now  # Even a request larger than `tpm` goes, alone.
        too_many_tokens = endpoint.tpm and self._tokens + self._estimate(request) > endpoint.tpm
        return charges[0].at + window if too_many_tokens or self._requests + 1 > rpm else now

    def reserve(self, request: Request, now: float) -> Charge:
        charge = Charge(now, 0, 0)
        self._charges.append(charge)
        self._adjust(charge, 1, self._estimate(request))
        return charge

    def settle(self, charge: Charge, request: Request, attempt: Attempt | None, now: float) -> None:
        if attempt is None:
            self._adjust(charge, 0, 0)
            return
        charge.at = max(charge.at, now - attempt.seconds)  # Loading a model delays the send.
        if (usage := attempt.usage) is not None:
            self._input_share.observe(usage.input_tokens / request.most_input_tokens())
            self._output.observe(usage.output_tokens)
            self._adjust(charge, 1, usage.input_tokens + usage.output_tokens)
        elif attempt.error is not None and (attempt.error.unreachable or attempt.error.status):
            self._adjust(charge, 1, 0)

    def _estimate(self, request: Request) -> int:
        output = request.max_tokens or self._output.value
        return ceil(request.most_input_tokens() * self._input_share.value + output)

    def _adjust(self, charge: Charge, requests: int, tokens: int) -> None:
        if charge.counted:
            self._requests += requests - charge.requests
            self._tokens += tokens - charge.tokens
            charge.requests, charge.tokens = requests, tokens
