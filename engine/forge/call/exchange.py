"""One request over the wire, and its reply."""

from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp
from msgspec.structs import replace

from forge.call.assembly import Assembly
from forge.call.batching import Batches
from forge.call.echoes import StreamScrubber, without_keys
from forge.call.http import NETWORK_ERRORS, HttpClient, network_error, read_whole
from forge.call.model_names import check_model
from forge.call.watchdog import Arming, Watchdog
from forge.core import limits
from forge.core.chat import Reply
from forge.core.errors import CallError, ErrorCode
from forge.core.events import StreamEvent
from forge.core.servers import HttpRequest, HttpResponse, Target
from forge.core.settings import Settings
from forge.core.stages import Attempt, Dialect, Translator

Listener = Callable[[list[StreamEvent]], Awaitable[None]]


class Exchange:
    __slots__ = (
        "_assembly",
        "_dialect",
        "_listener",
        "_scrubber",
        "_sent",
        "_target",
        "_waiting_on_listener",
        "_watchdog",
    )

    def __init__(
        self, dialect: Dialect, sent: HttpRequest, target: Target, listener: Listener | None, arming: Arming
    ) -> None:
        self._dialect = dialect
        self._sent = sent
        self._target = target
        self._listener = listener
        self._scrubber = StreamScrubber(target.endpoint.keys) if listener and target.endpoint.keys else None
        self._waiting_on_listener = False
        self._assembly = Assembly()
        self._watchdog = Watchdog(target.endpoint.timeout, sent.streamed, arming)

    async def run(self, http: HttpClient, settings: Settings, batches: Batches | None, key: bytes) -> Reply:
        """Live, unless `batches` is given."""
        sent, target = self._sent, self._target
        if batches is not None:
            await batches.send(key, sent, target, partial(self._take_result, settings))
        else:
            try:
                with self._watchdog:
                    response = await http.open(target.endpoint, sent.url, sent.headers, sent.body)
                    try:
                        if response.status != 200:
                            raise self._refusal(await read_whole(response), settings)
                        await self._receive(response)
                    finally:
                        response.release()
            except (CallError, *NETWORK_ERRORS) as error:
                if self._waiting_on_listener:
                    raise CallError(ErrorCode.ABORTED, "the caller stopped reading the reply") from None
                raise error if isinstance(error, CallError) else network_error(error) from None
        reply = self._assembly.reply()
        if self._assembly.finish and self._assembly.finish.model not in (None, "", target.model):
            check_model(self._assembly.finish.model or "", target)
        reply.model, reply.endpoint = target.model, target.endpoint.id
        return without_keys(reply, target.endpoint.keys) if target.endpoint.keys else reply

    def attempt(self, now: float, error: CallError | None) -> Attempt:
        watchdog, usage, price = self._watchdog, self._assembly.usage, self._target.settings.price
        first_token = watchdog.first - watchdog.started if watchdog.first is not None else None
        cost = price.of(usage) if price and usage else None
        return Attempt(self._target, now - watchdog.started, first_token, usage, cost, error)

    def _refusal(self, whole: HttpResponse, settings: Settings) -> CallError:
        # Scrubbed before the dialect shortens it, which could leave half a key.
        body = settings.scrub(whole.body.decode(errors="replace")).encode()
        error = self._dialect.classify(replace(whole, body=body), self._target)
        error.status = error.status or whole.status
        return error

    async def _receive(self, response: aiohttp.ClientResponse) -> None:
        kind = response.headers.get("Content-Type", "")
        streamed = "event-stream" in kind or "ndjson" in kind
        streamed = streamed or (self._sent.streamed and "json" not in kind and "html" not in kind)
        translator: Translator = self._dialect.translator(self._target, streamed)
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
            await self._take(translator.feed(data))
        await self._take(translator.end())

    async def _take_result(self, settings: Settings, response: HttpResponse) -> None:
        if response.status != 200:
            raise self._refusal(response, settings)
        translator = self._dialect.translator(self._target, False)
        await self._take(translator.feed(response.body) + translator.end())

    async def _take(self, events: list[StreamEvent]) -> None:
        if events:
            self._watchdog.progress()
            self._assembly.add(events)
            if self._listener is not None:
                self._waiting_on_listener = True
                await self._listener(self._scrubber.feed(events) if self._scrubber else events)
                self._waiting_on_listener = False
