"""A request to the user's own app, under the limits, breaker, budget and metrics that model calls have."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import DecodeError, Raw, json

from forge.call.attempts import event_of
from forge.call.http import NETWORK_ERRORS, network_error, read_whole
from forge.call.routing import Backend, ResolvedRoute, RetryState
from forge.core.calls import AppRequest, Lineage
from forge.core.chat import Request
from forge.core.errors import CallError, ErrorCode
from forge.core.events import RunEvent
from forge.core.servers import HttpResponse, ServerInfo, Target
from forge.core.settings import Endpoint, Route, Settings
from forge.core.stages import Attempt, Candidate, Chain, Decision
from forge.core.text import scrubbed_bytes
from forge.core.values import is_too_deep
from forge.dialects.failures import excerpt, retry_after

if TYPE_CHECKING:
    from forge.call.scope import CallScope

_NO_LISTING = ServerInfo()
_NO_TOKENS = Request(())
_REPEATABLE = ("GET", "HEAD", "PUT", "DELETE")
"""HTTP promises that sending these twice does no more than sending them once."""
_NOT_ACTED_ON = (408, 429, 503)
_CODES = {
    401: ErrorCode.AUTH,
    407: ErrorCode.AUTH,
    408: ErrorCode.TIMEOUT,
    429: ErrorCode.RATE_LIMIT,
    504: ErrorCode.TIMEOUT,
}


class AppFallback:
    """An app has no spare, and a request that it may have acted on is sent again only if that is harmless."""

    def __init__(self, endpoint: Endpoint, method: str) -> None:
        self._endpoint = endpoint
        self._is_repeatable = method in _REPEATABLE

    def chain(self, route: Route, settings: Settings) -> Chain:
        return [[Candidate(self._endpoint, f"http:{self._endpoint.id}")]]

    def overflow_chain(self, model: str, route: Route, settings: Settings) -> Chain:
        return []

    def decide(self, error: CallError) -> Decision:
        if error.code is ErrorCode.AUTH:
            return Decision.STOP
        if error.unreachable or error.status in _NOT_ACTED_ON:
            return Decision.RETRY
        may_pass = error.status is None or error.status >= 500
        return Decision.RETRY if may_pass and self._is_repeatable else Decision.FAIL


class AppCall:
    """Sends one request until the app answers it, or it may not be sent again."""

    def __init__(
        self, scope: CallScope, request: AppRequest, lineage: Lineage, emit: Callable[[RunEvent], None] | None
    ) -> None:
        self._scope = scope
        self._stages = scope.service.stages
        self._request = request
        self._lineage = lineage
        self._emit = emit
        endpoint = next(each for each in scope.settings.apps if each.id == request.endpoint)
        self._fallback = AppFallback(endpoint, request.method)
        route = ResolvedRoute(Route(), scope.settings, self._fallback, scope.service.breakers)
        self._retries = RetryState(route, row=lineage.row)
        self._arrival = next(scope.service.arrivals)

    async def value(self) -> Any:
        while True:
            self._scope.check_still_wanted(self._lineage)
            if not (backends := self._retries.choose()):
                await self._retries.wait(self._scope.settings.max_outage)
                continue
            backend, breaker, backoff = backends[0], backends[0].breaker, 0.0
            is_probe, breaker.probe_is_due = breaker.probe_is_due, False
            try:
                if outcome := await self._try(backend, is_probe):
                    value, error = outcome
                    decision = self._fallback.decide(error) if error else None
                    if error is None or (decision is Decision.FAIL and error.status):
                        breaker.succeeded()  # An app that refuses one request is still up.
                    if error is None or decision is None:
                        return value
                    backoff = self._retries.failed(backend, error, decision, probe=is_probe, sent=True)
            finally:
                if is_probe:
                    breaker.end_probe()
            await asyncio.sleep(backoff)

    async def _try(self, backend: Backend, is_probe: bool) -> tuple[Any, CallError | None] | None:
        """None if the app went down while the request queued."""
        scope, target, attempt = self._scope, backend.target(backend.endpoint, _NO_LISTING), None
        changes = scope.service.breakers.changes
        scope.queued += 1
        try:
            slot = await scope.service.live_transport.slot(_NO_TOKENS, [target], self._arrival)
        finally:
            scope.queued -= 1
        try:
            if changes != scope.service.breakers.changes and not is_probe and not self._retries.choose():
                return None
            scope.check_still_wanted(self._lineage)
            if scope.budget:
                await scope.budget.spend_a_call()
            value, attempt = await self._send(backend, self._retries.with_timeouts(backend, target))
        finally:
            self._stages.release(slot, attempt)
        scope.usage.add(attempt)
        self._stages.metrics.attempted(attempt)
        if self._emit is not None:
            self._emit(event_of(attempt, self._lineage, batched=False))
        return value, attempt.error

    async def _send(self, backend: Backend, target: Target) -> tuple[Any, Attempt]:
        scope, clock = self._scope, asyncio.get_running_loop().time
        started = clock()
        scope.in_flight += 1
        backend.breaker.in_flight += 1
        try:
            response, charset = await self._exchange(target.endpoint)
            if not 200 <= response.status < 300:
                raise _refusal(response, scope.settings)
            return _value_of(response, charset, target.endpoint), Attempt(target, clock() - started)
        except CallError as error:
            error.message = scope.settings.scrub(error.message)
            error.args = (error.code, error.message)
            return None, Attempt(target, clock() - started, error=error)
        finally:
            scope.in_flight -= 1
            backend.breaker.in_flight -= 1

    async def _exchange(self, endpoint: Endpoint) -> tuple[HttpResponse, str | None]:
        request, http = self._request, self._scope.service.http
        headers = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
        body = None if request.body is None else Raw(request.body)
        try:
            async with (
                asyncio.timeout(endpoint.timeout.total) as deadline,
                await http.open(endpoint, endpoint.url, headers, body, request.method, request.path) as reply,
            ):
                return await read_whole(reply), reply.charset
        except NETWORK_ERRORS as error:
            if deadline.expired():
                message = f"no complete answer in {endpoint.timeout.total:g} s"
                raise CallError(ErrorCode.TIMEOUT, message) from None
            raise network_error(error) from None


def _refusal(response: HttpResponse, settings: Settings) -> CallError:
    status = response.status
    # Scrubbed before it is shortened, which could leave half a key.
    said = excerpt(settings.scrub(response.body.decode(errors="replace"))) or "an empty body"
    if 300 <= status < 400:
        said = "forge follows no redirect, so correct the url or the path"
    code = _CODES.get(status, ErrorCode.SERVER if status >= 500 else ErrorCode.INVALID_REQUEST)
    wait = retry_after(response.headers) if status in _NOT_ACTED_ON else None
    return CallError(code, f"HTTP {status}: {said}", status=status, retry_after=wait)


def _value_of(response: HttpResponse, charset: str | None, endpoint: Endpoint) -> Any:
    """The content type decides, so that a text answer such as `42` does not change its type by chance."""
    kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    try:
        text = scrubbed_bytes(response.body, endpoint.keys).decode(charset or "utf-8").removeprefix("\ufeff")
        if not text or not kind.endswith(("/json", "+json")):
            return text
        if not is_too_deep(value := json.decode(text)):
            return value
        cause = "it is nested too deeply"
    except (DecodeError, UnicodeError, LookupError, RecursionError) as error:
        cause = str(error)
    message = f"the body cannot be read as {kind or 'text'}: {cause}"
    raise CallError(ErrorCode.INVALID_OUTPUT, message, status=response.status)
