"""GET /v1/models, /health and /metrics, and the console's view of each endpoint's breakers and queue."""

import asyncio
import time
from functools import partial
from math import inf
from typing import Any

from aiohttp import web

from forge.call.breakers import BreakerStatus
from forge.call.service import ModelService
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import ServerInfo
from forge.core.settings import Endpoint
from forge.runs.metrics_export import PROMETHEUS_TEXT
from forge.serve.catalogue import by_priority, listing_of, offered_models
from forge.serve.errors import HttpError
from forge.serve.host import HOST, Host

_WAIT_SECONDS = 0.5
_POLL_SECONDS = 5
_PROBE_SECONDS = 3
_NEVER = (-inf, None)
Found = ServerInfo | CallError | None


def install(app: web.Application) -> None:
    app.router.add_get("/v1/models", _models)
    app.router.add_get("/v1/models/{id:.+}", _model)
    app.router.add_get("/health", _health)
    app.router.add_get("/metrics", _metrics)
    app.router.add_get("/api/endpoints", partial(_endpoints, EndpointPoller()))


async def _models(request: web.Request) -> web.Response:
    owners = await offered_models(request.app[HOST].service)
    names: list[str | None] = [*owners] or [None]
    page = {"object": "list", "has_more": False, "first_id": names[0], "last_id": names[-1]}
    return web.json_response(page | {"data": [_entry(*each) for each in owners.items()]})


async def _model(request: web.Request) -> web.Response:
    name, owners = request.match_info["id"], await offered_models(request.app[HOST].service)
    if name not in owners:
        raise HttpError(404, f"there is no model {name!r}", code="model_not_found")
    return web.json_response(_entry(name, owners[name]))


def _entry(name: str, owner: str) -> dict[str, Any]:
    """Both protocols' fields. The epoch stands for a date that is not known."""
    openai = {"object": "model", "created": 0, "owned_by": owner}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name} | openai | anthropic


async def _health(request: web.Request) -> web.Response:
    host = request.app[HOST]
    endpoints = by_priority(host.service.settings)
    model = host.config.section("defaults").get("model")
    model = model or next((each.model for each in endpoints if each.model), None)
    states = await asyncio.gather(*(_state(each, model, host) for each in endpoints))
    is_well = host.reload_error is None and all(is_up for is_up, _ in states)
    health = {
        "status": "ok" if is_well else "degraded",
        "model_loaded": any(is_loaded for _, is_loaded in states),
        "model_id": model,
        "uptime_secs": int(time.monotonic() - host.started),
        "reload_error": host.reload_error,
    }
    if host.is_draining:
        return web.json_response(health | {"status": "stopping"}, status=503)
    return web.json_response(health)


async def _state(endpoint: Endpoint, model: str | None, host: Host) -> tuple[bool, bool]:
    """Whether the endpoint is up, and whether it has `model` ready."""
    service = host.service
    server = await listing_of(endpoint, service)
    status = service.status(endpoint)
    # One that is out for a model may only have been asked for a name that it lacks.
    is_failing = any(each.state in ("open", "half-open") for each in status.models.values())
    if is_failing or status.failed_probe or await _connection_fault(endpoint, server, service):
        return False, False
    if server is None or model is None:
        return server is not None or endpoint.runtime is not None, False
    if endpoint.models is not None and model not in endpoint.models:
        return True, False
    if info := server.find(model):
        return True, info.loaded is not False
    return True, not server.listing_is_complete and model in (endpoint.model, *(endpoint.models or ()))


async def _connection_fault(endpoint: Endpoint, found: Found, service: ModelService) -> CallError | None:
    """Discovery asks nothing of a server whose `api` is a plugin's, so its silence proves nothing."""
    if endpoint.api is None or not isinstance(found, ServerInfo) or found.models is not None:
        return None
    try:
        await service.http.fetch(endpoint, endpoint.url, timeout=_PROBE_SECONDS)  # Any status will do.
    except CallError as error:
        return error if error.unreachable else None
    return None


async def _metrics(request: web.Request) -> web.Response:
    return web.Response(body=request.app[HOST].service.stages.metrics.exposition(), headers=PROMETHEUS_TEXT)


class EndpointPoller:
    """Asks each server for its listing, now and then, and only while somebody is watching."""

    def __init__(self) -> None:
        self._found: dict[Endpoint, tuple[float, Found]] = {}
        self._polling: dict[Endpoint, asyncio.Task[None]] = {}

    async def at(self, endpoint: Endpoint, service: ModelService) -> Found:
        """None for a server that is slow to say, and for an embedded one, which asking would start."""
        if endpoint.runtime is not None:
            return None
        when, _ = self._found.get(endpoint, _NEVER)
        if time.monotonic() - when > _POLL_SECONDS and endpoint not in self._polling:
            if time.monotonic() - when > 3 * _POLL_SECONDS:
                self._found.pop(endpoint, None)  # Too old to show meanwhile.
            task = self._polling[endpoint] = asyncio.create_task(self._poll(endpoint, service))
            await asyncio.wait([task], timeout=_WAIT_SECONDS)
        return self._found.get(endpoint, _NEVER)[1]

    async def _poll(self, endpoint: Endpoint, service: ModelService) -> None:
        # Without this, discovery would answer for a dead server with its last listing.
        service.stages.discovery.forget(endpoint)
        try:
            found: Found = await service.stages.discovery.discover(endpoint)
            found = await _connection_fault(endpoint, found, service) or found
        except CallError as error:
            found = error
        finally:
            del self._polling[endpoint]
        self._found[endpoint] = time.monotonic(), found


async def _endpoints(poller: EndpointPoller, request: web.Request) -> web.Response:
    host = request.app[HOST]
    listed = host.service.settings.endpoints
    found = await asyncio.gather(*(poller.at(each, host.service) for each in listed))
    views = [_endpoint_view(*each, host) for each in zip(listed, found, strict=True)]
    return web.json_response({"endpoints": views})


def _endpoint_view(endpoint: Endpoint, found: Found, host: Host) -> dict[str, Any]:
    service, scrub = host.service, host.scrub
    server = found if isinstance(found, ServerInfo) else None
    fault = found if isinstance(found, CallError) else None
    status = service.status(endpoint)
    # A gateway makes a breaker for any name that a caller tries; those that it lacks say nothing of it.
    declared = endpoint.models or ([endpoint.model] if endpoint.model else [])
    used = [name for name, breaker in status.models.items() if _matters(breaker)]
    models = {name: status.models.get(name, BreakerStatus()) for name in (*declared, *used)}
    waiting = getattr(service.stages.semaphore, "waiting", None)
    return {
        "id": endpoint.id,
        "host": scrub(endpoint.host),
        "kind": "llama.cpp" if endpoint.runtime else server and server.kind,
        "priority": endpoint.priority,
        "health": _embedded_health(endpoint, service) or _endpoint_health(found, list(models.values())),
        "fault": fault and scrub(str(fault)),
        "listed": len(server.models) if server and server.models is not None else None,
        "max_concurrent": endpoint.max_concurrent,
        "in_flight": status.in_flight,
        "served": status.served,
        "waiting": waiting(endpoint.id) if waiting else None,
        "models": [
            {
                "name": scrub(name),
                "breaker": each.state,
                "cause": scrub(str(each.cause)) if each.state != "closed" else None,
            }
            for name, each in models.items()
        ],
    }


def _matters(breaker: BreakerStatus) -> bool:
    has_failed = breaker.cause is not None and breaker.cause.code is not ErrorCode.MODEL_NOT_FOUND
    return bool(breaker.served or breaker.in_flight or has_failed)


def _embedded_health(endpoint: Endpoint, service: ModelService) -> str | None:
    return service.servers.embedded(endpoint.runtime).status if endpoint.runtime else None


def _endpoint_health(found: Found, breakers: list[BreakerStatus]) -> str:
    if isinstance(found, CallError):
        if found.code is ErrorCode.TIMEOUT and any(each.in_flight for each in breakers):
            return "busy"
        is_down = found.code in (ErrorCode.TRANSPORT, ErrorCode.TIMEOUT)
        return "key refused" if found.code is ErrorCode.AUTH else "down" if is_down else "failing"
    if any(breaker.state != "closed" for breaker in breakers):
        return "failing"
    if found is None:
        return "checking"
    # Any web server can answer with something that is no listing, so then only a reply is proof.
    return "up" if found.models is not None or any(each.served for each in breakers) else "unproven"
