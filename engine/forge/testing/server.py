"""The fake model server: takes requests, records them and follows the script."""

import asyncio
import inspect
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import NamedTuple, Self

import msgspec
from aiohttp import web

from forge.testing import vectors
from forge.testing.batches import BATCH_ROUTES, Batch
from forge.testing.delivery import ChatDelivery, Delivery
from forge.testing.kinds import KINDS
from forge.testing.kinds.generic import Machine, Refusal
from forge.testing.script import Action, Answer, Call, Drop, Failure, Json, Script, as_action
from forge.testing.wires import OllamaWire, OpenAIWire, Wire


class Request(NamedTuple):
    method: str
    path: str


@dataclass(eq=False)
class FakeServer(Machine):
    """A model server on loopback, to use in a `with` block. `Machine` has the other options.

    `script` is one answer, a list of answers (in turn, the last repeating), or a function of the `Call`,
    which runs on the server's own event loop. With none, the prompt is echoed. A request that the server
    refuses is recorded but takes no turn. An exception in a script is raised when the block ends.

    `vectors` is a function from a `Call` to embed or rerank, to a vector or a score for each of its
    `texts`, or to a `Failure` or a `Raw`. If it gives None, texts that share words come out close.

    `routes` adds or replaces routes: `{"GET /v1/models": Failure(503)}`. A value is JSON, a `Failure`,
    a `Raw`, or a function from the request's parameters to one of them.
    """

    script: Script = None
    kind: str = "generic"
    _: KW_ONLY
    routes: Mapping[str, object] = field(default_factory=dict)
    vectors: Callable[[Call], object] | None = None
    port: int = 0
    hold_batches: bool = False  # while true, no batch ends
    batch_queue: int | None = None  # the input tokens that OpenAI's unfinished batches may hold
    on_batch: Callable[[Batch], object] | None = None  # may give the answer to a batch's submission

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"Unknown kind {self.kind!r}; choose from {', '.join(KINDS)}")
        self.calls: list[Call] = []
        self.requests: list[Request] = []
        self.peak_in_flight = 0
        self.batches: list[Batch] = []
        self._batch_routes = BATCH_ROUTES[self.kind](self) if self.kind in BATCH_ROUTES else None
        self._kind = KINDS[self.kind](self)
        self._listener: Listener | None = None
        self._turns: tuple[Script, int] = (None, 0)
        self._crashes: list[Exception] = []

    @property
    def url(self) -> str:
        """The address, without `/v1`."""
        return f"http://{HOST}:{self.port}"

    def start(self) -> Self:
        """Listen; after a `stop`, on the same port."""
        if self._listener is None:
            self._slots = asyncio.Semaphore(self._kind.slots or sys.maxsize)
            self._listener = Listener(self._handle, self.port)
            self.port = self._listener.port
        return self

    def stop(self) -> None:
        """Stop listening and drop the open connections."""
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if self._crashes:
            raise self._crashes[0]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.requests.append(Request(request.method, request.path))
        delivery = Delivery(request, self._kind)
        try:
            if request.method == "POST" and f"POST {request.path}" not in self.routes:
                if wire := self._kind.wire(request.path):
                    return await self._serve(request, wire, partial(self._chat, request, wire))
                if api := self._kind.vector_routes.get(request.path):
                    wire = OllamaWire if api == "ollama" else OpenAIWire
                    return await self._serve(request, wire, partial(self._vectors, delivery))
            result = await self._route(request)
            return delivery.drop() if isinstance(result, Drop) else await delivery.send(result)
        except Refusal as refusal:
            return await delivery.send(refusal.failure)
        except ConnectionError:
            return delivery.drop()
        except Exception as crash:
            self._crashes.append(crash)
            return await delivery.send(Failure(500, f"The fake server's script failed: {crash!r}"))

    async def _route(self, request: web.BaseRequest) -> object:
        self._kind.admit(request.path, request.headers)
        routes = {**self._kind.routes(), **(self._kind.listings() if self.listing else {}), **self.routes}
        route = routes.get(f"{request.method} {request.path}")
        if route is None:
            if self._batch_routes and (answer := await self._batch_routes.answer(request)) is not None:
                return answer
            return self._kind.unknown_route(request.method, request.path)
        return await _resolve(route, {**request.query, **await _read_json(request)})

    async def _chat(self, request: web.BaseRequest, wire: type[Wire], call: Call) -> web.StreamResponse:
        delivery = ChatDelivery(request, self._kind, call, wire, await self._kind.prepare(call))
        return await delivery.perform(await self._next_action(call))

    async def _vectors(self, delivery: Delivery, call: Call) -> web.StreamResponse:
        call.streamed, model = False, await vectors.prepare(self._kind, call)
        given = await _resolve(self.vectors, call)
        results = vectors.usual_results(self._kind, call, model) if given is None else given
        return await delivery.send(
            vectors.reply(self._kind, call, model, results) if isinstance(results, list) else results
        )

    async def _serve(
        self,
        request: web.BaseRequest,
        wire: type[Wire],
        answer: Callable[[Call], Awaitable[web.StreamResponse]],
    ) -> web.StreamResponse:
        call = self._record(request, wire, await _read_json(request))
        self._kind.admit(request.path, request.headers)
        if self.rate_limit is not None and self.in_flight >= self.rate_limit:
            raise Refusal(429, "Rate limit reached for requests.", code="rate_limit_exceeded")
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            async with self._slots:
                return await answer(call)
        except asyncio.CancelledError, ConnectionError:
            call.disconnected = self._listener is not None
            raise
        finally:
            self.in_flight -= 1

    async def accept_batch(self, batch: Batch, request: web.BaseRequest, path: str) -> object:
        """Answer each of its requests by the script. Gives what `on_batch` has for the client."""
        wire = self._kind.wire(path)
        assert wire is not None
        for item, body in batch.requests.items():
            call = self._record(request, wire, body)
            call.batch = batch.id
            try:
                model, action = await self._kind.prepare(call), await self._next_action(call)
            except Refusal as refusal:
                action = refusal.failure
            if isinstance(action, Answer):
                batch.results[item] = 200, wire(call, self._kind.complete(call, model, action)).whole()
            elif isinstance(action, Failure):
                batch.results[item] = action.status, self._kind.error(path, action)
            elif not isinstance(action, Drop):
                batch.results[item] = None
        self.batches.append(batch)
        return await _resolve(self.on_batch, batch)

    def _record(self, request: web.BaseRequest, wire: type[Wire], body: Json) -> Call:
        call = Call(
            number=len(self.calls) + 1,
            model=self._kind.requested_model(request.path, body),
            api=wire.api,
            path=request.path,
            streamed=bool(body.get("stream", wire.streams_by_default)),
            body=body,
            headers=request.headers,
            query=dict(request.query),
        )
        self.calls.append(call)
        return call

    async def _next_action(self, call: Call) -> Action:
        script = self.script
        if isinstance(script, list):
            played, turns = self._turns
            turn = turns if played is script else 0
            self._turns = (script, turn + 1)
            script = script[min(turn, len(script) - 1)]
        return as_action(call.prompt if script is None else await _resolve(script, call))


async def _resolve(given: object, argument: object) -> object:
    result = given(argument) if callable(given) else given
    return await result if inspect.isawaitable(result) else result


async def _read_json(request: web.BaseRequest) -> Json:
    try:
        return msgspec.json.decode(await request.content.read() or b"{}", type=Json)
    except msgspec.DecodeError as error:
        raise Refusal(400, f"The body is not a JSON object: {error}") from error


# An aiohttp server on loopback, on an event loop in its own thread.

HOST = "127.0.0.1"


class Listener:
    """Accepts connections from the moment that it is made."""

    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], port: int) -> None:
        self._handle = handle
        self._socket = socket.create_server((HOST, port), backlog=1024)
        self.port: int = self._socket.getsockname()[1]
        self._loop = asyncio.SelectorEventLoop()  # on every platform, for remove_reader
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="fake-server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        listening = await self._loop.create_server(server, sock=self._socket, backlog=1024)
        await self._closing.wait()
        self._loop.remove_reader(self._socket)
        await asyncio.sleep(0.001)  # connections just accepted become known to the server
        listening.close()
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)
