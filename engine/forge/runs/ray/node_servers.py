"""A `runtime:` endpoint on a cluster: one server on each node, which the governed call sees as one."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import ray
from aiohttp import web
from msgspec import json
from ray.exceptions import RayActorError, RayError

from forge.core import limits
from forge.core.chat import Request
from forge.core.errors import CallError
from forge.core.settings import RuntimeSpec
from forge.runs.ray.nodes import actor_class, nodes_with_cpus, on_node
from forge.runtime import Address, EmbeddedServer
from forge.runtime.faults import unavailable
from forge.runtime.launch import HOST
from forge.runtime.library import LocalModel
from forge.runtime.pull import ensure_model
from forge.store.scratch import scratch_folder

log = logging.getLogger("forge")

_PIECE_BYTES = 16 * limits.MB
_STOP_SECONDS = 10


class NodeServers:
    """The nodes' servers listen on their own loopback, so requests reach them through Ray."""

    def __init__(self, spec: RuntimeSpec) -> None:
        self._spec = spec
        self._here = EmbeddedServer(spec)
        """Never started. It reads the driver's copy of the model."""
        self._key = secrets.token_hex(24)
        self._busy = Counter[Any]()
        """Requests in flight on each node's actor."""
        self._opening: asyncio.Task[Address] | None = None
        self._stack = AsyncExitStack()

    def weights(self) -> str | None:
        return self._here.weights()

    def as_its_model_needs(self, request: Request) -> Request:
        return self._here.as_its_model_needs(request)

    async def start(self) -> Address:
        self._opening = self._opening or asyncio.create_task(self._open())
        try:
            return await asyncio.shield(self._opening)
        except CallError as error:
            raise CallError(error.code, error.message, unreachable=error.unreachable) from None

    async def stop(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
            await asyncio.gather(self._opening, return_exceptions=True)
        await self._stack.aclose()

    async def _open(self) -> Address:
        model = await ensure_model(self._spec.model)
        actor = actor_class(NodeServer, cpus=0)
        actors = [
            actor.options(scheduling_strategy=on_node(node)).remote(self._spec) for node in nodes_with_cpus()
        ]
        self._stack.push_async_callback(_stop_all, actors)
        faults = [each for each in await asyncio.gather(*(self._set_up(a, model) for a in actors)) if each]
        if not self._busy:
            raise faults[0] if faults else unavailable("the Ray cluster has no node with a CPU")
        for fault in faults:
            log.warning("A node runs no embedded server: %s", fault.message)
        runner = web.ServerRunner(
            web.Server(self._relay, access_log=None, handler_cancellation=True), shutdown_timeout=0.1
        )
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, HOST, 0).start()
        return Address(f"http://{HOST}:{runner.addresses[0][1]}", self._key)

    async def _set_up(self, actor: Any, model: LocalModel) -> CallError | None:
        try:
            for path in model.files:
                with path.open("rb") as file:
                    while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
                        await actor.append.remote(path.name, piece)
            projector = model.projector and model.projector.name
            fault: CallError | None = await actor.start.remote(model.path.name, projector)
        except (RayError, OSError) as error:
            return unavailable(f"could not start the embedded server on a node: {error}")
        if fault is None:
            self._busy[actor] = 0
        return fault

    async def _relay(self, request: web.BaseRequest) -> web.StreamResponse:
        if not secrets.compare_digest(request.headers.get("Authorization", ""), f"Bearer {self._key}"):
            return web.Response(status=401)
        body = await request.content.read()
        while self._busy:
            actor = min(self._busy, key=self._busy.__getitem__)
            response = web.StreamResponse()
            try:
                return await self._relay_to(actor, request, body, response)
            except RayError as error:
                if isinstance(error, RayActorError):
                    self._busy.pop(actor, None)
                if response.prepared and request.transport:
                    request.transport.abort()  # Half a reply must not pass for a whole one.
                    return response
                if actor in self._busy:
                    return web.Response(status=503, text=f"a node's embedded server failed: {error}")
        return web.Response(status=503, text="every node with an embedded server is lost")

    async def _relay_to(
        self, actor: Any, request: web.BaseRequest, body: bytes, response: web.StreamResponse
    ) -> web.StreamResponse:
        self._busy[actor] += 1
        pieces = actor.fetch.remote(request.method, request.raw_path, body)
        try:
            status, kind = await (await anext(pieces))
            if request.path == "/props" and status == 200:
                props = json.decode(b"".join([await piece async for piece in pieces]))
                props["total_slots"] *= len(self._busy)
                return web.json_response(props)
            response.set_status(status)
            response.content_type = kind
            await response.prepare(request)
            async for piece in pieces:
                await response.write(await piece)
            return response
        except asyncio.CancelledError, ConnectionError:
            ray.cancel(pieces)
            raise
        finally:
            if actor in self._busy:
                self._busy[actor] -= 1


async def _stop_all(actors: list[Any]) -> None:
    stops = asyncio.gather(*(actor.stop.remote() for actor in actors), return_exceptions=True)
    await asyncio.wait([stops], timeout=_STOP_SECONDS)


class NodeServer:
    def __init__(self, spec: RuntimeSpec) -> None:
        self._spec = spec
        self._stack = AsyncExitStack()
        self._folder = self._stack.enter_context(scratch_folder())

    async def append(self, name: str, piece: bytes) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(piece)

    async def start(self, model: str, projector: str | None) -> CallError | None:
        files = LocalModel(self._folder / model, self._folder / projector if projector else None)
        self._server = EmbeddedServer(self._spec, files)
        self._stack.push_async_callback(self._server.stop)
        # The driver keeps the limits and the timeouts.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        self._stack.push_async_callback(self._http.close)
        try:
            await self._server.start()
        except CallError as error:
            return error
        return None

    async def fetch(self, method: str, path: str, body: bytes) -> AsyncIterator[Any]:
        """The status and content type, and then the body as it comes."""
        address = await self._server.start()
        headers = {"Authorization": f"Bearer {address.api_key}", "Content-Type": "application/json"}
        async with self._http.request(method, address.url + path, data=body, headers=headers) as response:
            yield response.status, response.content_type
            async for piece in response.content.iter_any():
                yield piece

    async def stop(self) -> None:
        await self._stack.aclose()
