"""Whom a run would ask, and how many tokens it would send, learnt without calling a model."""

from contextlib import suppress

from msgspec.structs import replace

from forge.call.routing import Backend, ResolvedRoute, RetryState
from forge.call.service import ModelService
from forge.core.chat import Request
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import ModelInfo, ServerInfo, Target
from forge.core.settings import Endpoint, Price
from forge.core.stages import BatchDialect

_COUNTED_IN_FULL = 200
_CHARS_PER_MESSAGE = 16
_CHARS_PER_IMAGE = 4000


class Unknown(CallError):
    """Only a run could go on from here."""


def unknown(message: str) -> Unknown:
    return Unknown(ErrorCode.ABORTED, message)  # With any other code, `min_ok` would go on without it.


class TokenCounter:
    """Counts the first requests of a step, and scales the rest by their length."""

    def __init__(self, service: ModelService) -> None:
        self._preflight = service.stages.preflight
        self._requests = self._tokens = self._length = 0

    async def count(self, request: Request, target: Target) -> int:
        length = 0
        for message in request.messages:
            length += _CHARS_PER_MESSAGE + len(message.content) + _CHARS_PER_IMAGE * len(message.images)
        if self._requests == _COUNTED_IN_FULL:
            return round(length * self._tokens / self._length)
        tokens = await self._preflight.count(request, target)
        self._requests += 1
        self._tokens += tokens
        self._length += length
        return tokens


class Targets:
    """Whom a run would ask, learnt from servers' listings alone."""

    def __init__(self, service: ModelService) -> None:
        self._stages = service.stages
        self._servers: dict[str, ServerInfo] = {}
        self._batch_shares: dict[str, float] = {}
        self.unreached: dict[str, CallError] = {}
        """By endpoint."""
        self.unknown_windows: set[str] = set()

    async def choose(self, request: Request, route: ResolvedRoute) -> tuple[Target, Request]:
        """The first that would take the request, and the request as sent. Raises CallError if none would."""
        retries = RetryState(route)
        while backends := retries.choose():
            refusals = []
            for backend in backends:
                try:
                    target = await self.target(backend)
                    worded = self.as_sent(request, target)
                    await self._stages.preflight.check(worded, self.offline(target))
                    return target, worded
                except CallError as error:
                    refusals.append((backend, error))
            for backend, refusal in refusals:
                retries.failed(backend, refusal, self._stages.fallback.decide(refusal))
        ending = retries.exhausted()
        raise CallError(ending.code, ending.message)

    async def window(self, route: ResolvedRoute) -> int | None:
        """What a run would learn of the first model's window."""
        for backend in route.by_preference():
            with suppress(CallError):
                info = (await self.target(backend)).info
                if backend.endpoint.runtime is not None:
                    from forge.runtime.launch import DEFAULT_WINDOW

                    return DEFAULT_WINDOW
                if backend.endpoint.id not in self.unreached:
                    return (info.window or info.max_window) if info else None
        raise unknown("no server can say what the model's window is")

    async def target(self, backend: Backend) -> Target:
        endpoint = backend.endpoint
        if endpoint.id not in self._servers:
            self._servers[endpoint.id] = ServerInfo("llama-server" if endpoint.runtime else "generic")
            if endpoint.runtime is None:
                try:
                    self._servers[endpoint.id] = await self._stages.discovery.discover(endpoint)
                except CallError as error:
                    self.unreached[endpoint.id] = error
        return backend.target(endpoint, self._servers[endpoint.id])

    def as_sent(self, request: Request, target: Target) -> Request:
        """With the words that the dialect adds, where the server has no setting for something."""
        if request.schema is not None or request.reasoning_budget is not None:
            with suppress(CallError):
                if messages := self._stages.dialect(target.api).build(request, target).messages:
                    return replace(request, messages=messages)
        return request

    def offline(self, target: Target) -> Target:
        """With no address and no kind of server, pre-flight can neither ask for a count nor load a model."""
        endpoint, info, declared = target.endpoint, target.info, target.settings.context_window
        if endpoint.runtime is not None:
            info = ModelInfo(target.model, window=endpoint.runtime.ctx_size)
        elif info and declared and target.api == "ollama":
            info = replace(info, window=None)  # The call would load the model with the declared window.
        if not (declared or (info and (info.window or info.max_window))):
            self.unknown_windows.add(target.model)
        return Target(
            Endpoint(endpoint.id, "", api="openai"), target.model, target.settings, ServerInfo(), info
        )

    async def batch_price(self, target: Target, price: Price) -> Price:
        if (name := target.endpoint.id) not in self._batch_shares:
            dialect, self._batch_shares[name] = self._stages.dialect(target.api), 1
            if target.endpoint.runtime is None and isinstance(dialect, BatchDialect):
                with suppress(CallError):
                    if (api := dialect.batch_api(target)) and await api.is_offered():
                        self._batch_shares[name] = api.price_share
        return price.times(self._batch_shares[name])
