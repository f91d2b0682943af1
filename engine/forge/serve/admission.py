"""Callers that the file knows nothing of: they choose the model, and share the file's budget."""

from msgspec import convert
from msgspec.structs import replace

from forge.call.budget import Budget
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core import limits
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import DEFAULT, Ceilings, StageChoice
from forge.pipeline.config import Config
from forge.serve.catalogue import declared_models, listing_of

_FAIR = {"max_wait": 10, "start_at": 16}
"""Else grouping by model or prefix could starve a caller, and the first long reply would hold up all."""


def callers_scope(config: Config) -> CallScope:
    choice = config.stages.get("semaphore", StageChoice())
    options = {**_FAIR, **choice.options} if choice.uses == DEFAULT else choice.options
    stages = config.stages | {"semaphore": replace(choice, options=options, builtin_options=_FAIR)}
    ceilings = config.document.data.get("budget")
    budget = Budget(convert(ceilings, Ceilings, strict=False)) if ceilings else None
    return CallScope(ModelService(config.settings, stages, config.plugins), budget=budget)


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
