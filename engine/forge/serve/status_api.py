"""GET /v1/models, /health and /metrics, and the console's view of each endpoint's breakers and queue."""

import asyncio
import time
from typing import Any

from aiohttp import web

from forge.core.settings import Endpoint
from forge.runs.metrics_export import PROMETHEUS_TEXT
from forge.serve.catalogue import by_priority, listing_of, model_kind, offered_models
from forge.serve.errors import HttpError
from forge.serve.health import Condition
from forge.serve.host import HOST, Host

_HEALTH_PATIENCE_SECONDS = 3


def install(app: web.Application) -> None:
    app.router.add_get("/v1/models", _models)
    app.router.add_get("/v1/models/{id:.+}", _model)
    app.router.add_get("/health", _health)
    app.router.add_get("/metrics", _metrics)
    app.router.add_get("/api/endpoints", _endpoints)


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
    now = await host.health.condition(endpoint, _HEALTH_PATIENCE_SECONDS)
    if now.is_failing:
        return False, False
    server = await listing_of(endpoint, host.service)  # A call may have loaded a model since that look.
    if server is None or model is None:
        return server is not None or endpoint.runtime is not None, False
    if endpoint.models is not None and model not in endpoint.models:
        return True, False
    if info := server.find(model):
        return True, info.loaded is not False
    return True, not server.listing_is_complete and model in (endpoint.model, *(endpoint.models or ()))


async def _metrics(request: web.Request) -> web.Response:
    return web.Response(body=request.app[HOST].service.stages.metrics.exposition(), headers=PROMETHEUS_TEXT)


async def _endpoints(request: web.Request) -> web.Response:
    host = request.app[HOST]
    listed = host.service.settings.endpoints
    conditions = await asyncio.gather(*map(host.health.condition, listed))
    views = [_endpoint_view(*each, host) for each in zip(listed, conditions, strict=True)]
    return web.json_response({"endpoints": views, "reload_error": host.reload_error})


def _endpoint_view(endpoint: Endpoint, now: Condition, host: Host) -> dict[str, Any]:
    service, scrub, server = host.service, host.scrub, now.server
    status = service.status(endpoint)
    waiting = getattr(service.stages.semaphore, "waiting", None)
    return {
        "id": endpoint.id,
        "host": scrub(endpoint.host),
        "kind": "llama.cpp" if endpoint.runtime else server and server.kind,
        "priority": endpoint.priority,
        "health": now.health,
        "fault": now.fault and scrub(now.fault),
        "listed": len(server.models) if server and server.models is not None else None,
        "max_concurrent": endpoint.max_concurrent,
        "in_flight": status.in_flight,
        "served": status.served,
        "waiting": waiting(endpoint.id) if waiting else None,
        "models": [
            {
                "name": scrub(name),
                "kind": model_kind(endpoint, name, server, service),
                "breaker": each.breaker.state,
                "cause": each.fault and scrub(str(each.fault)),
            }
            for name, each in now.models.items()
        ],
    }
