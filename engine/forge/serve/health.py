"""How each endpoint is now. `/health`, the endpoint cards and the remote runtime all go by this."""

import asyncio
import time
from math import inf
from typing import Literal

from msgspec import Struct

from forge.call.breakers import BreakerStatus
from forge.call.service import ModelService
from forge.core.errors import CallError, ErrorCode, SetupError
from forge.core.servers import ServerInfo
from forge.core.settings import Endpoint, RuntimeSpec
from forge.runtime.server import Status

_POLL_SECONDS = 5
_POLL_SECONDS_WHEN_DOWN = 1
_PROBE_SECONDS = 3
_NAMES_SHOWN = 10

Health = Status | Literal["up", "unproven", "checking", "busy", "down", "key refused", "failing"]


class ModelCondition(Struct, frozen=True):
    breaker: BreakerStatus
    fault: CallError | None
    """The breaker's cause, while there is reason to think that it still holds."""


class Condition(Struct, frozen=True):
    health: Health
    fault: str | None
    server: ServerInfo | None
    models: dict[str, ModelCondition]

    @property
    def is_failing(self) -> bool:
        is_down = self.health in ("down", "key refused", "failing", "degraded", "error")
        return is_down or any(each.fault for each in self.models.values())


class _Look(Struct, frozen=True):
    began: float = -inf
    ended: float = -inf
    server: ServerInfo | None = None
    fault: CallError | None = None


class HealthMonitor:
    """Asks each server for its listing, now and then, and only while somebody wants to know."""

    def __init__(self, service: ModelService) -> None:
        self._service = service
        self._looks: dict[Endpoint, _Look] = {}
        self._looking: dict[Endpoint, asyncio.Task[None]] = {}
        self.must_list: Endpoint | None = None
        """Its model was typed into the console, so even a partial listing has to have it."""

    async def condition(self, endpoint: Endpoint, patience: float = 0.5) -> Condition:
        """Starts no embedded server. One that is slower to answer than `patience` is `checking`."""
        if endpoint.runtime is not None:
            return self._embedded(endpoint, endpoint.runtime)
        look = await self._latest(endpoint, patience)
        is_listing = look.server is not None and look.server.models is not None
        models = self._models(endpoint, look.began if is_listing else -inf)
        if look.fault:
            return Condition(_health_after(look.fault, models), str(look.fault), None, models)
        if look.server and (mismatch := self._mismatch(endpoint, look.server, models)):
            return Condition("failing", mismatch, look.server, models)
        health: Health
        if any(each.fault for each in models.values()):
            health = "failing"
        elif look.server is None:
            health = "checking"
        else:
            # Any web server can answer with something that is no listing, so then only a reply is proof.
            health = "up" if is_listing or any(map(_is_serving, models.values())) else "unproven"
        return Condition(health, None, look.server, models)

    def _embedded(self, endpoint: Endpoint, spec: RuntimeSpec) -> Condition:
        server = self._service.servers.embedded(spec)
        # Its status says all there is to say about reaching it, and a start ends every earlier fault.
        models = self._models(endpoint, inf, since=server.ready_at if server.status == "ready" else inf)
        health: Health = "failing" if any(each.fault for each in models.values()) else server.status
        return Condition(health, server.last_error, None, models)

    def _models(self, endpoint: Endpoint, reached: float, since: float = -inf) -> dict[str, ModelCondition]:
        """The server was last `reached` at that time. Only failures `since` that time count."""
        breakers = self._service.status(endpoint).models
        # A gateway makes a breaker for any name that a caller tries; those that it lacks say nothing of it.
        used = [name for name, breaker in breakers.items() if _matters(breaker)]
        models = {}
        for name in (*_declared(endpoint), *used):
            breaker = breakers.get(name, BreakerStatus())
            fault = breaker.cause if breaker.is_failing and breaker.failed_at > since else None
            is_refuted = fault is not None and fault.unreachable and reached > breaker.failed_at
            models[name] = ModelCondition(breaker, None if is_refuted else fault)
        return models

    def _mismatch(
        self, endpoint: Endpoint, server: ServerInfo, models: dict[str, ModelCondition]
    ) -> str | None:
        wanted = _declared(endpoint)
        if not wanted or server.models is None or any(map(server.find, wanted)):
            return None
        if not server.listing_is_complete and (
            endpoint != self.must_list or any(map(_is_serving, models.values()))
        ):
            return None
        held = ", ".join(each.id for each in server.models[:_NAMES_SHOWN]) or "no models"
        more = " and more" if len(server.models) > _NAMES_SHOWN else ""
        return f"the server does not list '{wanted[0]}'; it has: {held}{more}"

    async def _latest(self, endpoint: Endpoint, patience: float) -> _Look:
        look = self._looks.get(endpoint, _Look())
        age = time.monotonic() - look.ended
        if endpoint not in self._looking and age > (_POLL_SECONDS_WHEN_DOWN if look.fault else _POLL_SECONDS):
            if look.server and age > 3 * _POLL_SECONDS:
                del self._looks[endpoint]  # Too old to vouch for it meanwhile.
            task = self._looking[endpoint] = asyncio.create_task(self._look(endpoint))
            await asyncio.wait([task], timeout=patience)
        return self._looks.get(endpoint, _Look())

    async def _look(self, endpoint: Endpoint) -> None:
        began, server, fault = time.monotonic(), None, None
        try:
            server = await self._listing(endpoint)
        except CallError as error:
            fault = error
        except SetupError as error:
            fault = CallError(ErrorCode.SERVER, str(error))
        finally:
            del self._looking[endpoint]
        self._looks = {
            key: old for key, old in self._looks.items() if key in self._service.settings.endpoints
        }
        self._looks[endpoint] = _Look(began, time.monotonic(), server, fault)

    async def _listing(self, endpoint: Endpoint) -> ServerInfo:
        server = await self._service.probe(endpoint)
        # Discovery asks nothing of a server whose `api` is a plugin's, so its silence proves nothing.
        if endpoint.api is not None and server.models is None:
            try:
                await self._service.http.fetch(endpoint, endpoint.url, timeout=_PROBE_SECONDS)
            except CallError as error:
                if error.unreachable:  # Any status will do.
                    raise
        return server


def _declared(endpoint: Endpoint) -> tuple[str, ...]:
    return endpoint.models or ((endpoint.model,) if endpoint.model else ())


def _matters(breaker: BreakerStatus) -> bool:
    has_failed = breaker.cause is not None and breaker.cause.code is not ErrorCode.MODEL_NOT_FOUND
    return bool(breaker.served or breaker.in_flight or has_failed)


def _is_serving(model: ModelCondition) -> bool:
    return model.breaker.served > 0 and model.breaker.state == "closed"


def _health_after(fault: CallError, models: dict[str, ModelCondition]) -> Health:
    if fault.code is ErrorCode.TIMEOUT and any(each.breaker.in_flight for each in models.values()):
        return "busy"
    is_down = fault.code in (ErrorCode.TRANSPORT, ErrorCode.TIMEOUT)
    return "key refused" if fault.code is ErrorCode.AUTH else "down" if is_down else "failing"
