"""How a request reaches a server: the interface, and the live transport with its timeouts."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from types import TracebackType
from typing import Protocol

import aiohttp
from msgspec import Struct

from forge.call.breakers import Breaker
from forge.call.caller import Miss
from forge.call.http import NETWORK_ERRORS, HttpClient, network_error, read_whole
from forge.call.reader import ReplyReader
from forge.call.routing import Backend, ResolvedRoute
from forge.call.stages import Stages
from forge.core import limits
from forge.core.calls import Listener
from forge.core.chat import Request
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpRequest, Target
from forge.core.settings import Timeouts
from forge.core.stages import Slot

_SECONDS_BEFORE_TIMER = 0.05
_REPLIES_REMEMBERED = 4096


class Call(Struct, gc=False):
    """One request that is to be answered, in however many attempts."""

    request: Request
    route: ResolvedRoute
    arrival: int
    miss: Miss | None
    """None if the reply is not to be stored. Such a call cannot go by batch, or wait out an outage."""
    listen: Callable[[Target], Listener | None] | None = None
    """Gives the listener for each attempt's events."""
    is_committed: Callable[[], bool] = bool
    """Whether content has gone out, after which no other attempt may answer."""
    on_first_token: Callable[[float], None] | None = None
    """Tells the slot that it holds how many seconds a stream took to begin."""


class Transport(Protocol):
    def admit(self, call: Call, targets: Sequence[Target]) -> Awaitable[Slot | None]:
        """Waits for room on one member of a pool. None if it takes the call to none of them."""

    async def send(
        self, call: Call, sent: HttpRequest, target: Target, backend: Backend, reader: ReplyReader
    ) -> None:
        """Gives the response to `reader`. Raises CallError."""


class Batches(Transport, Protocol):
    def holds(self, call: Call, backend: Backend) -> bool:
        """The call is in a batch there already."""

    async def discover(self, target: Target) -> None:
        """Learns whether its endpoint takes batches. Raises CallError if that cannot be told now."""

    def price_share(self, target: Target) -> float:
        """How much of the usual price a batched call costs."""

    def waiting_for(self) -> str | None:
        """In words, for a progress line."""


class BatchGone(CallError):
    """The batch that held the call is given up, and this run submits none. It costs the call no retry."""


class LiveTransport:
    """Queues at the semaphore, then sends over HTTP under the endpoint's timeouts."""

    def __init__(self, stages: Stages, http: HttpClient) -> None:
        self._semaphore = stages.semaphore
        self._metrics = stages.metrics
        self._http = http
        self._timers = defaultdict[Breaker, Timers](Timers)

    def admit(self, call: Call, targets: Sequence[Target]) -> Awaitable[Slot]:
        return self.slot(call.request, targets, call.arrival)

    async def slot(self, request: Request, targets: Sequence[Target], arrival: int) -> Slot:
        self._metrics.queued(targets[0].model, 1)
        try:
            return await self._semaphore.acquire(request, targets, arrival)
        finally:
            self._metrics.queued(targets[0].model, -1)

    async def send(
        self, call: Call, sent: HttpRequest, target: Target, backend: Backend, reader: ReplyReader
    ) -> None:
        watchdog = Watchdog(target.endpoint.timeout, sent.streamed, self._timers[backend.breaker])
        try:
            with watchdog:
                response = await self._http.open(target.endpoint, sent.url, sent.headers, sent.body)
                try:
                    if response.status != 200:
                        raise reader.refusal(await read_whole(response))
                    await _receive(response, sent, reader, watchdog, call.on_first_token)
                finally:
                    response.release()
        except (CallError, *NETWORK_ERRORS) as error:
            if reader.is_with_listener:
                raise CallError(ErrorCode.ABORTED, "the caller stopped reading the reply") from None
            raise error if isinstance(error, CallError) else network_error(error) from None
        finally:
            if watchdog.first is not None:
                reader.first_token = watchdog.first - watchdog.started


async def _receive(
    response: aiohttp.ClientResponse,
    sent: HttpRequest,
    reader: ReplyReader,
    watchdog: Watchdog,
    on_first_token: Callable[[float], None] | None,
) -> None:
    kind = response.headers.get("Content-Type", "")
    streamed = "event-stream" in kind or "ndjson" in kind
    streamed = streamed or (sent.streamed and "json" not in kind and "html" not in kind)
    translator = reader.translator(streamed=streamed)
    content, size = response.content, 0
    while not content.at_eof():
        try:
            data = await content.readany()
        except NETWORK_ERRORS:
            if not streamed:
                raise
            break  # The translator knows whether the stream was complete.
        size += len(data)
        if size > limits.REPLY_BYTES:
            message = f"the reply is larger than {limits.REPLY_BYTES // limits.MB} MB"
            raise CallError(ErrorCode.INVALID_OUTPUT, message)
        if events := translator.feed(data):
            watchdog.progress()
            if on_first_token is not None and streamed and not content.is_eof():
                on_first_token(watchdog.seconds())
                on_first_token = None
            await reader.take(events)
    if events := translator.end():
        watchdog.progress()
        await reader.take(events)


class Timers:
    """The sends to one model on one endpoint, and how far the server has got with them.

    It gives a send its own timer only once it has lasted a moment, so that a quick one costs none.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.unarmed: set[Watchdog] = set()
        self._seen: set[Watchdog] = set()
        """Those that were already open at the last look."""
        self._is_due = False
        self._open = self._replies = 0
        self._reply_times: deque[float] = deque(maxlen=_REPLIES_REMEMBERED)

    def add(self, watchdog: Watchdog) -> None:
        self._open += 1
        self.unarmed.add(watchdog)
        if not self._is_due:
            self._is_due = True
            self.loop.call_later(_SECONDS_BEFORE_TIMER, self._arm)

    def remove(self, watchdog: Watchdog, *, answered: bool) -> None:
        self._open -= 1
        self.unarmed.discard(watchdog)
        if answered:
            self._replies += 1
            self._reply_times.append(self.loop.time())

    def time_of_reply(self, number: int) -> float:
        """When that reply came, or the latest one if it is yet to come."""
        later = max(0, self._replies - number)
        return self._reply_times[-1 - later] if later < len(self._reply_times) else -inf

    def _arm(self) -> None:
        for watchdog in self.unarmed & self._seen:
            self.unarmed.remove(watchdog)
            watchdog.check()
        for watchdog in self.unarmed:
            # Sends that leave together arrive in any order, so each may be the last in the queue.
            watchdog.turn = self._replies + self._open - 1
        self._seen = self.unarmed.copy()
        self._is_due = bool(self._seen)
        if self._is_due:
            self.loop.call_later(_SECONDS_BEFORE_TIMER, self._arm)


class Watchdog:
    """Cancels the task when a timeout passes, and raises TIMEOUT in its place.

    Progress only notes the time; one timer checks it now and then, so a token costs no timer.
    A server may queue a call without a word, so until the first token the clock starts again with each
    reply to a call that may be ahead of this one.
    """

    __slots__ = (
        "_clock_start",
        "_expired",
        "_last",
        "_loop",
        "_streamed",
        "_task",
        "_timeouts",
        "_timer",
        "_timers",
        "first",
        "started",
        "turn",
    )

    def __init__(self, timeouts: Timeouts, streamed: bool, timers: Timers) -> None:
        self._timeouts = timeouts
        self._streamed = streamed
        self._timers = timers
        self._loop = timers.loop
        self._timer: asyncio.TimerHandle | None = None
        self._task = asyncio.current_task(self._loop)
        self._expired: str | None = None
        self.started = self._clock_start = self._last = self._loop.time()
        self.turn = 0
        """Once the server has given this many replies, no call is ahead of this one."""
        self.first: float | None = None
        """When the first token came."""

    def __enter__(self) -> None:
        self._timers.add(self)

    def progress(self) -> None:
        self._last = self._loop.time()
        if self.first is None:
            self._skip_time_in_queue()
            self.first = self._last

    def seconds(self) -> float:
        """From the send to the latest progress."""
        return self._last - self.started

    def _skip_time_in_queue(self) -> None:
        if self.turn:
            self._clock_start = max(self._clock_start, self._timers.time_of_reply(self.turn))

    def check(self) -> None:
        if self.first is None:
            self._skip_time_in_queue()
            self._last = self._clock_start
        timeouts, now = self._timeouts, self._loop.time()
        due, cause, seconds = self._clock_start + timeouts.total, "no complete reply", timeouts.total
        if self._streamed:
            allowed = timeouts.first_token if self.first is None else timeouts.idle
            if self._last + allowed < due:
                due, seconds = self._last + allowed, allowed
                cause = "no first token" if self.first is None else "no further token"
        if now < due:
            self._timer = self._loop.call_later(min(due - now, timeouts.idle), self.check)
        elif self._task is not None:
            self._expired = f"{cause} in {seconds:g} s"
            self._task.cancel()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timers.remove(self, answered=kind is None)
        if self._timer is not None:
            self._timer.cancel()
        if self._expired and self._task and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise CallError(ErrorCode.TIMEOUT, self._expired) from None
