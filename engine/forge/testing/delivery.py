"""Puts an answer or a fault on the connection."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from aiohttp import web

from forge.testing.kinds.generic import Generic
from forge.testing.script import (
    Action,
    Answer,
    Call,
    Cut,
    Failure,
    KeepAlive,
    Loop,
    Raw,
    Silence,
    Stall,
    StreamError,
    Usage,
    to_json,
)
from forge.testing.wires import Wire

JSON_TYPE = "application/json"


@dataclass
class Delivery:
    """The response to a request on any route."""

    request: web.BaseRequest
    kind: Generic

    async def send(self, result: object, content_type: str = JSON_TYPE) -> web.StreamResponse:
        if isinstance(result, Failure):
            wait = {} if result.retry_after is None else {"Retry-After": str(result.retry_after)}
            body = to_json(self.kind.error(self.request.path, result))
            result = Raw(body, result.status, JSON_TYPE, {**wait, **result.headers}, result.delay)
        raw = result if isinstance(result, Raw) else Raw(to_json(result))
        await _pause(raw.delay)
        headers = {"Content-Type": raw.content_type or content_type, **raw.headers}
        if isinstance(raw.chunks, str | bytes):
            return web.Response(body=_bytes(raw.chunks), status=raw.status, headers=headers)
        response = web.StreamResponse(status=raw.status, headers=headers)
        await response.prepare(self.request)
        await _write(response, raw.chunks, raw.chunk_delay)
        return response

    def drop(self) -> web.StreamResponse:
        if self.request.transport:
            self.request.transport.close()
        return web.Response()


@dataclass
class ChatDelivery(Delivery):
    """The response to a chat request, in the dialect of its route."""

    call: Call
    wire: type[Wire]
    model: str

    async def perform(self, action: Action) -> web.StreamResponse:
        match action:
            case Answer():
                await _pause(action.delay)
                return await self._answer(action)
            case Failure() | Raw():
                return await self._send(action)
            case StreamError():
                return await self._error_under_200(action)
            case Cut():
                response = await self._begin(action.text)
                return response if action.clean else self.drop()
            case Loop():
                wire = self._render(Answer(action.token * 31, usage=Usage(), chunk_size=len(action.token)))
                sent = list(wire.content()) if self.call.streamed else to_json(wire.unfinished())
                return await self._send(Raw(sent))
            case Stall():
                await self._begin(action.text)
                await asyncio.Event().wait()
            case Silence():
                await self._send(Raw())
                await asyncio.Event().wait()
            case KeepAlive():
                response = await self._send(Raw())
                while True:
                    await _write(response, [self.wire.keep_alive if self.call.streamed else "\n"])
                    await asyncio.sleep(action.every)
        return self.drop()

    async def _answer(self, answer: Answer) -> web.StreamResponse:
        wire = self._render(answer)
        if not self.call.streamed:
            await _pause(answer.token_delay and answer.token_delay * len(list(wire.content())))
            return await self.send(wire.whole())
        response = await self._send(Raw(list(wire.content()), chunk_delay=answer.token_delay))
        await _write(response, wire.ending())
        return response

    async def _error_under_200(self, fault: StreamError) -> web.StreamResponse:
        failure = Failure(fault.status, fault.message, code=fault.code, type=fault.type)
        error = self.kind.error(self.call.path, failure)
        if not self.call.streamed:
            return await self.send(error)
        wire = self._render(Answer(fault.text))
        return await self._send(Raw([*wire.content(), wire.error_frame(error)]))

    async def _begin(self, text: str) -> web.StreamResponse:
        """Send a reply that holds `text` and lacks its end."""
        wire = self._render(Answer(text))
        return await self._send(
            Raw(list(wire.content()) if self.call.streamed else [to_json(wire.whole())[:-2]])
        )

    async def _send(self, result: Raw | Failure) -> web.StreamResponse:
        return await self.send(result, self.wire.stream_type if self.call.streamed else JSON_TYPE)

    def _render(self, answer: Answer) -> Wire:
        return self.wire(self.call, self.kind.complete(self.call, self.model, answer))


async def _write(response: web.StreamResponse, chunks: Iterable[str | bytes], delay: float = 0) -> None:
    for chunk in chunks:
        await _pause(delay)
        await response.write(_bytes(chunk))


async def _pause(seconds: float) -> None:
    if seconds:
        await asyncio.sleep(seconds)


def _bytes(chunk: str | bytes) -> bytes:
    return chunk.encode() if isinstance(chunk, str) else chunk
