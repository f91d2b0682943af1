"""The models and presets that a chat can pick from."""

from contextlib import suppress

from msgspec import Struct

from forge.call.scope import CallScope
from forge.core.errors import CallError, UsageError
from forge.core.settings import Route
from forge.pipeline.config import Config
from forge.serve.catalogue import offered_models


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
