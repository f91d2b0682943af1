"""The console's route for each endpoint's health, breakers and queue."""

import asyncio
from math import inf
from time import monotonic
from typing import Any

from aiohttp import web

from forge.call.breakers import Breaker
from forge.call.service import ModelService
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import ServerInfo
from forge.core.settings import Endpoint
from forge.serve.host import HOST, Host

_PATIENCE_SECONDS = 0.5
_LOOK_SECONDS = 5
_NEVER = (-inf, None)

Found = ServerInfo | CallError | None


class Lookout:
    """Asks each server for its listing, now and then, and only while somebody is watching."""

    def __init__(self) -> None:
        self._found: dict[Endpoint, tuple[float, Found]] = {}
        self._looking: dict[Endpoint, asyncio.Task[None]] = {}

    async def at(self, endpoint: Endpoint, service: ModelService) -> Found:
        """None for a server that is slow to say, and for an embedded one, which asking would start."""
        if endpoint.runtime is not None:
            return None
        when, _ = self._found.get(endpoint, _NEVER)
        if monotonic() - when > _LOOK_SECONDS and endpoint not in self._looking:
            if monotonic() - when > 3 * _LOOK_SECONDS:
                self._found.pop(endpoint, None)  # Too old to show meanwhile.
            task = self._looking[endpoint] = asyncio.create_task(self._look(endpoint, service))
            await asyncio.wait([task], timeout=_PATIENCE_SECONDS)
        return self._found.get(endpoint, _NEVER)[1]

    async def _look(self, endpoint: Endpoint, service: ModelService) -> None:
        # Without this, discovery would answer for a dead server with its last listing.
        service.stages.discovery.forget(endpoint)
        try:
            found: Found = await service.stages.discovery.discover(endpoint)
        except CallError as error:
            found = error
        finally:
            del self._looking[endpoint]
        self._found[endpoint] = monotonic(), found


def install(app: web.Application) -> None:
    lookout = Lookout()

    async def endpoints(request: web.Request) -> web.Response:
        host = request.app[HOST]
        service = host.service
        listed = service.settings.endpoints
        found = await asyncio.gather(*(lookout.at(each, service) for each in listed))
        views = [_view(*each, host) for each in zip(listed, found, strict=True)]
        return web.json_response({"endpoints": views})

    app.router.add_get("/api/endpoints", endpoints)


def _view(endpoint: Endpoint, found: Found, host: Host) -> dict[str, Any]:
    service, scrub = host.service, host.scrub
    server = found if isinstance(found, ServerInfo) else None
    fault = found if isinstance(found, CallError) else None
    breakers = service.breakers.of(endpoint)
    # A gateway makes a breaker for any name that a caller tries; those that it lacks say nothing of it.
    declared = endpoint.models or ([endpoint.model] if endpoint.model else [])
    used = [name for name, breaker in breakers.items() if _matters(breaker)]
    models = {name: breakers.get(name) for name in (*declared, *used)}
    waiting = getattr(service.stages.semaphore, "waiting", None)
    return {
        "id": endpoint.id,
        "host": scrub(endpoint.host),
        "kind": "llama.cpp" if endpoint.runtime else server and server.kind,
        "priority": endpoint.priority,
        "health": _embedded_health(endpoint, service) or _health(found, list(filter(None, models.values()))),
        "fault": fault and scrub(str(fault)),
        "listed": len(server.models) if server and server.models is not None else None,
        "max_concurrent": endpoint.max_concurrent,
        "in_flight": sum(each.in_flight for each in breakers.values()),
        "served": sum(each.served for each in breakers.values()),
        "waiting": waiting(endpoint.id) if waiting else None,
        "models": [
            {
                "name": scrub(name),
                "breaker": _state(each),
                "cause": scrub(str(each.cause)) if each and each.opened_at is not None else None,
            }
            for name, each in models.items()
        ],
    }


def _matters(breaker: Breaker) -> bool:
    has_failed = breaker.cause is not None and breaker.cause.code is not ErrorCode.MODEL_NOT_FOUND
    return bool(breaker.served or breaker.in_flight or has_failed)


def _state(breaker: Breaker | None) -> str:
    if breaker is None or breaker.opened_at is None:
        return "closed"
    return "out" if breaker.is_out else "half-open" if breaker.probe_is_due else "open"


def _embedded_health(endpoint: Endpoint, service: ModelService) -> str | None:
    return service.servers.embedded(endpoint.runtime).status if endpoint.runtime else None


def _health(found: Found, breakers: list[Breaker]) -> str:
    if isinstance(found, CallError):
        if found.code is ErrorCode.TIMEOUT and any(each.in_flight for each in breakers):
            return "busy"
        is_down = found.code in (ErrorCode.TRANSPORT, ErrorCode.TIMEOUT)
        return "key refused" if found.code is ErrorCode.AUTH else "down" if is_down else "failing"
    if any(breaker.opened_at is not None for breaker in breakers):
        return "failing"
    if found is None:
        return "checking"
    # Any web server can answer with something that is no listing, so then only a reply is proof.
    return "up" if found.models is not None or any(each.served for each in breakers) else "unproven"
