"""The gateway's routes, which take a request of any protocol through the governed call, or run a task."""

from contextlib import suppress
from functools import lru_cache, partial
from time import perf_counter
from typing import Any
from urllib.parse import quote

from aiohttp import web
from msgspec import json
from msgspec.structs import replace

from forge.core.calls import Listener
from forge.core.chat import Reply
from forge.core.errors import CallError, ErrorCode
from forge.core.events import BlockEnd, BlockStart, StreamEvent, TextDelta
from forge.core.servers import Target
from forge.core.settings import Route
from forge.runs.tasks import UnknownTask
from forge.serve.bodies import BODY
from forge.serve.errors import HttpError, error_body
from forge.serve.gateway.checks import ReplyChecks, checks_for, compiled
from forge.serve.gateway.completions import CompletionWriter, read_completion
from forge.serve.gateway.embeddings import embeddings_reply, read_embeddings
from forge.serve.gateway.messages import read_message
from forge.serve.gateway.messages.writer import MessageWriter
from forge.serve.gateway.protocol import ClientRequest, ReplyWriter
from forge.serve.gateway.responses import read_response
from forge.serve.host import HOST, Host

_SCHEMAS_KEPT = 64
_HEADERS_KEPT = 256
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def install(app: web.Application) -> None:
    gateway = _Gateway(app[HOST])
    app.router.add_post("/v1/chat/completions", gateway.chat_completions)
    app.router.add_post("/v1/responses", gateway.responses)
    app.router.add_post("/v1/embeddings", gateway.embeddings)
    app.router.add_post("/v1/messages", gateway.messages)
    app.router.add_post("/v1/messages/count_tokens", gateway.count_tokens)
    app.router.add_post("/v1/tasks/{id}", _task)


class _Gateway:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._compile = lru_cache(_SCHEMAS_KEPT)(compiled)

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        asked = read_completion(request[BODY])
        return await self._answer(request, asked, CompletionWriter(asked))

    async def responses(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, *read_response(request[BODY]))

    async def embeddings(self, request: web.Request) -> web.Response:
        body, texts = read_embeddings(request[BODY])
        await self._host.admission.check(body.model)
        reply = await self._host.calls.live(texts, Route(body.model, pinned=True))
        return _response(embeddings_reply(body, texts, reply), reply.endpoint, reply.model)

    async def messages(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_message(request[BODY]), MessageWriter())

    async def count_tokens(self, request: web.Request) -> web.Response:
        asked = read_message(request[BODY])
        target = await self._host.calls.first_target(await self._route(asked))
        tokens = await self._host.service.stages.preflight.count(asked.request, target)
        return _response({"input_tokens": tokens}, target.endpoint.id, target.model)

    async def _answer(
        self, request: web.Request, asked: ClientRequest, writer: ReplyWriter
    ) -> web.StreamResponse:
        checks = await checks_for(asked, self._compile)
        if not asked.stream:
            reply, speed = await self._call(asked, None)
            reply.text = checks.checked_text(reply)
            return _response(writer.whole(reply, speed), reply.endpoint, reply.model)
        stream = _ReplyStream(request, writer, asked)
        try:
            reply, speed = await self._call(asked, stream)
            await stream.finish(reply, checks, speed)
        except Exception as error:
            if not stream.response.prepared:
                raise
            await stream.fail(error)
        return stream.response

    async def _call(self, asked: ClientRequest, stream: _ReplyStream | None) -> tuple[Reply, float]:
        """The reply, and its tokens a second since it was sent for."""
        sent = 0.0

        def listen(target: Target) -> Listener | None:
            nonlocal sent
            sent = perf_counter()
            return partial(stream.send, target) if stream else None

        reply = await self._host.calls.live(asked.request, await self._route(asked), listen)
        if len(reply.tool_calls) > 1 and asked.allows_one_call:
            # A model writes its calls in turn, so this is the reply of a server that stops after the first.
            reason = "tool_calls" if reply.finish_reason == "length" else reply.finish_reason
            reply = replace(reply, tool_calls=reply.tool_calls[:1], finish_reason=reason)
        return reply, round(reply.usage.output_tokens / (perf_counter() - sent), 2) if reply.usage else 0

    async def _route(self, asked: ClientRequest) -> Route:
        await self._host.admission.check(asked.model or None)
        return Route(asked.model or self._host.config.section("defaults").get("model"))


def _response(body: dict[str, Any], endpoint: str, model: str) -> web.Response:
    return web.Response(
        body=json.encode(body), headers={"Content-Type": "application/json", **_answered_by(endpoint, model)}
    )


@lru_cache(_HEADERS_KEPT)
def _answered_by(endpoint: str, model: str) -> dict[str, str]:
    """Headers. A name can be any text, so all but its plainest characters are percent-encoded."""
    return {"x-forge-endpoint": quote(endpoint, safe="/:@+"), "x-forge-model": quote(model, safe="/:@+")}


async def _task(request: web.Request) -> web.Response:
    """The body is the input row, and the response the output row."""
    host = request.app[HOST]
    try:
        inputs = json.decode(request[BODY], type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"the body must be a JSON object of the task's inputs: {error}") from None
    try:
        row = await host.tasks.answer(request.match_info["id"], inputs, host.calls)
    except UnknownTask as error:
        raise HttpError(404, str(error), code="task_not_found") from None
    return web.Response(body=json.encode(row), content_type="application/json")


class _ReplyStream:
    """Sends a reply as it comes. Nothing goes out before the first content, not even the status."""

    def __init__(self, request: web.Request, writer: ReplyWriter, asked: ClientRequest) -> None:
        self._request = request
        self._writer = writer
        self._json = None if asked.request.schema is None else _JsonText()
        self._first_call = _FirstCall() if asked.allows_one_call else None
        self.response = web.StreamResponse(headers=_HEADERS)

    async def send(self, target: Target, events: list[StreamEvent]) -> None:
        """It waits for a slow client, so the endpoint's timeouts end a call that nobody reads."""
        if self._json is not None:
            events = [event for event in events if self._json.passes(event)]
        if self._first_call is not None:
            events = [event for event in events if self._first_call.passes(event)]
        if self.response.prepared or any(map(_is_content, events)):
            start = await self._begin(target.endpoint.id, target.model)
            if frames := start + self._writer.events(events):
                await self.response.write(frames)

    async def finish(self, reply: Reply, checks: ReplyChecks, speed: float) -> None:
        rest = b""
        if self._json is None:
            checks.checked_text(reply)
        elif sent := "".join(self._json.sent):
            if checks.checked_text(replace(reply, text=sent)) != sent:
                raise CallError(ErrorCode.INVALID_OUTPUT, "the reply holds more than one JSON value")
        elif text := checks.checked_text(reply):
            rest = await self._begin(reply.endpoint, reply.model) + self._writer.events([TextDelta(0, text)])
        start = await self._begin(reply.endpoint, reply.model)
        await self._end(start + rest + self._writer.end(reply, speed))

    async def fail(self, error: Exception) -> None:
        is_aborted = isinstance(error, CallError) and error.code is ErrorCode.ABORTED
        if not (is_aborted or isinstance(error, ConnectionError)):
            await self._end(self._writer.failure(error_body(self._request, error)))
        elif self._request.transport:
            self._request.transport.abort()  # It has stopped reading, so one more write would never end.

    async def _begin(self, endpoint: str, model: str) -> bytes:
        if self.response.prepared:
            return b""
        self.response.headers.update(_answered_by(endpoint, model))
        await self.response.prepare(self._request)
        return self._writer.start(model)

    async def _end(self, frames: bytes) -> None:
        with suppress(ConnectionError):
            await self.response.write_eof(frames)


class _JsonText:
    """Text that starts as JSON goes out at once. Any other waits, since it may be JSON in a code fence."""

    def __init__(self) -> None:
        self.sent: list[str] = []
        self._is_held = False

    def passes(self, event: StreamEvent) -> bool:
        if not isinstance(event, TextDelta):
            return True
        if not self.sent and (self._is_held or not event.text.lstrip().startswith(("{", "["))):
            self._is_held |= bool(event.text.strip())
            return False
        self.sent.append(event.text)
        return True


class _FirstCall:
    """Leaves out every tool call but the first."""

    def __init__(self) -> None:
        self._has_begun = False
        self._later: set[int] = set()

    def passes(self, event: StreamEvent) -> bool:
        if isinstance(event, BlockStart) and event.kind == "tool-call":
            if self._has_begun:
                self._later.add(event.index)
            self._has_begun = True
        return getattr(event, "index", None) not in self._later


def _is_content(event: StreamEvent) -> bool:
    if isinstance(event, BlockStart):
        return event.kind == "tool-call"
    return not isinstance(event, BlockEnd) or event.signature is not None
