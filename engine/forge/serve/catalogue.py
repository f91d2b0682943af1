"""Which models the gateway offers and admits, learnt without starting a server or waiting long for one."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core import limits
from forge.core.errors import CallError, ErrorCode, UsageError
from forge.core.servers import ServerInfo
from forge.core.settings import Endpoint, Route, Settings
from forge.pipeline.config import Config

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
            return (await servers.reach(endpoint))[1]
    except CallError, TimeoutError:
        return None


def by_priority(settings: Settings) -> list[Endpoint]:
    return sorted(settings.endpoints, key=lambda endpoint: endpoint.priority)


class Choices(Struct):
    models: list[str]
    presets: list[str]
    default_model: str | None
    default_preset: str | None


async def choices(config: Config, scope: CallScope) -> Choices:
    defaults, first = config.section("defaults"), None
    with suppress(CallError, UsageError):  # The endpoints may have no one default.
        first = scope.resolve(Route(defaults.get("model"))).first_model
    models = dict.fromkeys(filter(None, (first, *await offered_models(scope.service))))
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
