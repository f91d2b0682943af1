"""The fallback stage: each model on its endpoints by priority, then the models that it falls back to."""

from collections.abc import Iterable
from itertools import groupby

from forge import CallError, Candidate, Chain, Decision, ErrorCode, Fallback, Route, Settings, StageContext

_DECISIONS = {
    ErrorCode.TRANSPORT: Decision.RETRY,
    ErrorCode.TIMEOUT: Decision.RETRY,
    ErrorCode.SERVER: Decision.RETRY,
    ErrorCode.RATE_LIMIT: Decision.RETRY,
    ErrorCode.STREAM_CLOSED: Decision.RETRY,
    ErrorCode.QUOTA: Decision.SKIP,
    ErrorCode.MODEL_NOT_FOUND: Decision.SKIP,
    ErrorCode.AUTH: Decision.STOP,
    ErrorCode.OVERFLOW: Decision.OVERFLOW,
}


class PriorityFallback:
    def __init__(self, context: StageContext[Fallback]) -> None:
        pass

    def chain(self, route: Route, settings: Settings) -> Chain:
        if route.model is None:
            first = _pools(Candidate(each, each.model) for each in settings.endpoints if each.model)
        else:
            first = _serving([route.model], settings)
        if route.pinned:
            return first
        models = [route.model] if route.model else [each.model for pool in first for each in pool]
        return first + _serving(_fallbacks(models, settings), settings)

    def overflow_chain(self, model: str, route: Route, settings: Settings) -> Chain:
        return [] if route.pinned else _serving(settings.model(model).on_overflow, settings)

    def decide(self, error: CallError) -> Decision:
        if error.should_retry and error.code is not ErrorCode.OVERFLOW:
            return Decision.RETRY
        return _DECISIONS.get(error.code, Decision.FAIL)


class NoFallback:
    """Retries, but asks only the first pool."""

    def __init__(self, context: StageContext[Fallback]) -> None:
        self._usual = PriorityFallback(context)

    def decide(self, error: CallError) -> Decision:
        return self._usual.decide(error)

    def chain(self, route: Route, settings: Settings) -> Chain:
        return self._usual.chain(route, settings)[:1]

    def overflow_chain(self, model: str, route: Route, settings: Settings) -> Chain:
        return []


def _fallbacks(models: list[str], settings: Settings) -> list[str]:
    """Each model's `fallback`, then theirs in turn, each once."""
    found = list(dict.fromkeys(models))
    asked_first = len(found)
    for model in found:
        found.extend(other for other in settings.model(model).fallback if other not in found)
    return found[asked_first:]


def _serving(models: Iterable[str], settings: Settings) -> list[list[Candidate]]:
    chain: list[list[Candidate]] = []
    for model in models:
        chain += _pools(
            Candidate(endpoint, model, if_listed=endpoint.models is None and endpoint.model != model)
            for endpoint in settings.endpoints
            if endpoint.models is None or model in endpoint.models
        )
    return chain


def _pools(candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    def priority(candidate: Candidate) -> float:
        return candidate.endpoint.priority

    return [list(pool) for _, pool in groupby(sorted(candidates, key=priority), priority)]
