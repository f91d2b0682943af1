"""Takes a request of either protocol through the governed call."""

from functools import lru_cache, partial
from time import perf_counter
from typing import Any

from aiohttp import web
from msgspec import json

from forge.core.calls import Listener
from forge.core.chat import Reply
from forge.core.servers import Target
from forge.core.settings import Route
from forge.serve.gateway import anthropic_request, openai_request
from forge.serve.gateway.anthropic_reply import MessageWriter
from forge.serve.gateway.openai_reply import CompletionWriter
from forge.serve.gateway.promises import Promises, compiled
from forge.serve.gateway.reading import Asked
from forge.serve.gateway.stream import Stream
from forge.serve.gateway.writing import Writer, answered_by
from forge.serve.host import Host

_SCHEMAS_KEPT = 64


class Gateway:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._compile = lru_cache(_SCHEMAS_KEPT)(compiled)

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        asked = openai_request.read(await request.read())
        return await self._answer(request, asked, CompletionWriter(asked))

    async def messages(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, anthropic_request.read(await request.read()), MessageWriter())

    async def count_tokens(self, request: web.Request) -> web.Response:
        asked = anthropic_request.read(await request.read())
        target = await self._host.calls.first_target(await self._route(asked))
        tokens = await self._host.service.stages.preflight.count(asked.request, target)
        return _response({"input_tokens": tokens}, target.endpoint.id, target.model)

    async def _answer(self, request: web.Request, asked: Asked, writer: Writer) -> web.StreamResponse:
        promises = Promises(asked, self._compile)
        if not asked.stream:
            reply, speed = await self._relay(asked, None)
            reply.text = promises.kept_text(reply)
            return _response(writer.whole(reply, speed), reply.endpoint, reply.model)
        stream = Stream(request, writer, wants_json=asked.request.schema is not None)
        try:
            reply, speed = await self._relay(asked, stream)
            await stream.finish(reply, promises, speed)
        except Exception as error:
            if not stream.response.prepared:
                raise
            await stream.fail(error)
        return stream.response

    async def _relay(self, asked: Asked, stream: Stream | None) -> tuple[Reply, float]:
        """The reply, and its tokens a second since it was sent for."""
        sent = 0.0

        def listen(target: Target) -> Listener | None:
            nonlocal sent
            sent = perf_counter()
            return partial(stream.say, target) if stream else None

        reply = await self._host.calls.live(asked.request, await self._route(asked), listen)
        return reply, round(reply.usage.output_tokens / (perf_counter() - sent), 2) if reply.usage else 0

    async def _route(self, asked: Asked) -> Route:
        await self._host.admission.check(asked.model or None)
        return Route(asked.model or self._host.config.section("defaults").get("model"))


def _response(body: dict[str, Any], endpoint: str, model: str) -> web.Response:
    return web.Response(
        body=json.encode(body), headers={"Content-Type": "application/json", **answered_by(endpoint, model)}
    )
