"""Which models the gateway offers, learnt without starting a server or waiting long for one."""

import asyncio

from forge.call.service import ModelService
from forge.core.errors import CallError
from forge.core.servers import ServerInfo
from forge.core.settings import Endpoint, Settings

_PATIENCE_SECONDS = 3


def declared_models(settings: Settings) -> dict[str, str]:
    """Each model that the file names, with the first endpoint that serves it."""
    owners: dict[str, str] = {}
    for endpoint in by_priority(settings):
        for model in filter(None, (endpoint.model, *(endpoint.models or ()))):
            owners.setdefault(model, endpoint.id)
    return owners | {model: "forge" for model in settings.models if model not in owners}


async def offered_models(service: ModelService) -> dict[str, str]:
    """The declared models, then those that endpoints list."""
    owners = declared_models(service.settings)
    endpoints = [each for each in by_priority(service.settings) if each.models is None]
    servers = await asyncio.gather(*(listing_of(each, service) for each in endpoints))
    for endpoint, server in zip(endpoints, servers, strict=True):
        for model in (server and server.models) or ():
            owners.setdefault(model.id, endpoint.id)
    return owners


async def listing_of(endpoint: Endpoint, service: ModelService) -> ServerInfo | None:
    """None if the server does not answer, or is an embedded one that is not running."""
    servers = service.servers
    if endpoint.runtime is not None and not servers.embedded(endpoint.runtime).is_running:
        return None
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return (await servers.reach(endpoint))[1]
    except CallError, TimeoutError:
        return None


def by_priority(settings: Settings) -> list[Endpoint]:
    return sorted(settings.endpoints, key=lambda endpoint: endpoint.priority)
