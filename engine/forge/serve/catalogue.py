"""Which models the gateway offers and admits, learnt without starting a server or waiting long for one."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core import limits
from forge.core.errors import CallError, ErrorCode, SetupError, UsageError
from forge.core.servers import ServerInfo
from forge.core.settings import Endpoint, Route, Settings
from forge.pipeline.config import Config
from forge.runtime.header import Kind

_WAIT_SECONDS = 3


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
        async with asyncio.timeout(_WAIT_SECONDS):
            return await service.probe(endpoint, anew=False)
    except CallError, SetupError, TimeoutError:
        return None


def model_kind(
    endpoint: Endpoint, name: str, server: ServerInfo | None, service: ModelService
) -> Kind | None:
    """None if neither its file nor its server says."""
    if endpoint.runtime is not None:
        return service.servers.embedded(endpoint.runtime).kind()
    info = server.find(name) if server else None
    able = (info and info.capabilities) or frozenset()
    return "chat" if "completion" in able else "embed" if "embedding" in able else None


async def _unable_to_chat(service: ModelService) -> set[str]:
    endpoints = service.settings.endpoints
    servers = await asyncio.gather(*(listing_of(each, service) for each in endpoints))
    return {
        name
        for endpoint, server in zip(endpoints, servers, strict=True)
        for name in endpoint.models or [each.id for each in (server and server.models) or ()]
        if model_kind(endpoint, name, server, service) in ("embed", "rerank")
    }


def by_priority(settings: Settings) -> list[Endpoint]:
    return sorted(settings.endpoints, key=lambda endpoint: endpoint.priority)


class Choices(Struct):
    models: list[str]
    presets: list[str]
    default_model: str | None
    default_preset: str | None


async def choices(config: Config, scope: CallScope) -> Choices:
    """What a chat may pick."""
    defaults, chain = config.section("defaults"), []
    offered, unable = await asyncio.gather(offered_models(scope.service), _unable_to_chat(scope.service))
    with suppress(CallError, UsageError):  # The endpoints may have no one default.
        route = scope.resolve(Route(defaults.get("model")))
        chain = [route.first_model, *(backend.model for pool in route.pools for backend in pool)]
    first = next((name for name in chain if name not in unable), None)
    models = dict.fromkeys(name for name in (first, *offered) if name and name not in unable)
    return Choices(list(models), list(config.presets), first or None, defaults.get("preset"))


class Admission:
    """Breakers, queues and metrics are kept by model, so only so many unknown names are let in."""

    def __init__(self, service: ModelService) -> None:
        self._service = service
        self._admitted: set[str] = set()
        self._undeclared = 0

    async def check(self, model: str | None) -> None:
        """Raises CallError if the name is not let in."""
        if model is None or model in self._admitted:
            return
        if model not in declared_models(self._service.settings):
            if len(model) > limits.MODEL_NAME_CHARS or not model.isprintable():
                message = f"a model's name has at most {limits.MODEL_NAME_CHARS} printable characters"
                raise CallError(ErrorCode.INVALID_REQUEST, message)
            if self._undeclared >= limits.UNDECLARED_MODELS and not await self._is_listed(model):
                message = f"no endpoint lists '{model}'; name it in an endpoint's 'models'"
                raise CallError(ErrorCode.MODEL_NOT_FOUND, message)
            self._undeclared += 1
        self._admitted.add(model)

    async def _is_listed(self, model: str) -> bool:
        """Made-up names must not shut out a model that is really there."""
        for endpoint in self._service.settings.endpoints:
            server = await listing_of(endpoint, self._service)
            if server and server.find(model):
                return True
        return False
