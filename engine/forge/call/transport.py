"""How a request reaches a server: live, or in a provider's batch."""

from collections.abc import Callable, Sequence
from typing import Protocol

import aiohttp
from msgspec import Struct

from forge.call.caller import CacheMiss
from forge.call.http import NETWORK_ERRORS, network_error, read_whole
from forge.call.reader import ReplyReader
from forge.call.routing import Backend, ResolvedRoute
from forge.call.service import ModelService
from forge.call.timeouts import Watchdog
from forge.core import limits
from forge.core.calls import Listener
from forge.core.chat import Request
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpRequest, Target
from forge.core.stages import Slot


class Call(Struct, gc=False):
    """One request that is to be answered, in however many attempts."""

    request: Request
    route: ResolvedRoute
    arrival: int
    miss: CacheMiss | None
    """None if the reply is not to be stored. Such a call cannot go by batch, or wait out an outage."""
    listen: Callable[[Target], Listener | None] | None = None
    """Gives the listener for each attempt's events."""
    is_committed: Callable[[], bool] = bool
    """Whether content has gone out, after which no other attempt may answer."""


class Transport(Protocol):
    async def admit(self, call: Call, targets: Sequence[Target]) -> Slot | None:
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

    def priced(self, target: Target) -> Target: ...

    def waiting_for(self) -> str | None: ...


class BatchGone(CallError):
    """The batch that held the call is given up, and this run submits none. It costs the call no retry."""


class LiveTransport:
    """Queues at the semaphore, then sends over HTTP under the endpoint's timeouts."""

    def __init__(self, service: ModelService) -> None:
        self._stages = service.stages
        self._http = service.http
        self.waiting = 0

    async def admit(self, call: Call, targets: Sequence[Target]) -> Slot:
        stages = self._stages
        stages.metrics.queued(targets[0].model, 1)
        self.waiting += 1
        try:
            return await stages.semaphore.acquire(call.request, targets, call.arrival)
        finally:
            self.waiting -= 1
            stages.metrics.queued(targets[0].model, -1)

    async def send(
        self, call: Call, sent: HttpRequest, target: Target, backend: Backend, reader: ReplyReader
    ) -> None:
        watchdog = Watchdog(target.endpoint.timeout, sent.streamed, backend.breaker.timers)
        try:
            with watchdog:
                response = await self._http.open(target.endpoint, sent.url, sent.headers, sent.body)
                try:
                    if response.status != 200:
                        raise reader.refusal(await read_whole(response))
                    await _receive(response, sent, reader, watchdog)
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
    response: aiohttp.ClientResponse, sent: HttpRequest, reader: ReplyReader, watchdog: Watchdog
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
            await reader.take(events)
    if events := translator.end():
        watchdog.progress()
        await reader.take(events)
