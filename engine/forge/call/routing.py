"""Whom a call asks, in what order, and what each failure costs it. Nothing here sends anything."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from forge.call.breakers import Breaker, Breakers, asks_for_long_rest, is_unavailable
from forge.core.calls import RunStopped
from forge.core.errors import CallError, ErrorCode, suggest
from forge.core.servers import ServerInfo, Target
from forge.core.settings import Endpoint, Route, Settings, Timeouts
from forge.core.stages import Candidate, Chain, Decision, Fallback

log = logging.getLogger("forge")

_LARGEST_TIMEOUT_FACTOR = 4
_MOST_COLLISIONS = 12
"""Enough for any limit to halve down to one call."""


class Backend:
    """One model on one endpoint, with its breaker and what is known of it."""

    def __init__(
        self, candidate: Candidate, breaker: Breaker, settings: Settings, is_declared_elsewhere: bool
    ) -> None:
        self.endpoint = candidate.endpoint
        self.model = candidate.model
        self.breaker = breaker
        self.is_expected = not candidate.if_listed
        """The pipeline or the listing says that the endpoint serves this model."""
        self.is_declared = not candidate.if_listed
        self._is_declared_elsewhere = is_declared_elsewhere
        self._settings = settings.model(candidate.model)
        self._target: Target | None = None

    def target(self, endpoint: Endpoint, server: ServerInfo) -> Target:
        """Raises MODEL_NOT_FOUND if the listing rules the model out."""
        target = self._target
        if target is None or target.server is not server or target.endpoint is not endpoint:
            self.breaker.was_reached |= server.models is not None
            target = Target(endpoint, self.model, self._settings, server, server.find(self.model))
            if target.info is None:
                self._check_unlisted(server)
            self._target, self.is_expected = target, True
        return target

    def _check_unlisted(self, server: ServerInfo) -> None:
        if server.models is None:
            if not self.is_declared and self._is_declared_elsewhere:
                raise CallError(
                    ErrorCode.MODEL_NOT_FOUND, "it has no listing; name the model in its 'models'"
                )
        elif not self.is_declared or server.listing_is_complete:
            names = [model.id for model in server.models]
            message = f"it does not list '{self.model}'; it has: {', '.join(names[:10]) or 'no models'}"
            if len(names) > 10 and self._is_declared_elsewhere and not self.is_declared:
                message += " and more"  # Every call passes this way, and a suggestion is slow to find.
            elif len(names) > 10:
                message += f" and more. {suggest(self.model, names, 'models')}"
            raise CallError(ErrorCode.MODEL_NOT_FOUND, message)


Pools = list[list[Backend]]


class ResolvedRoute:
    """Everyone who may answer a route under one snapshot of the settings."""

    def __init__(self, route: Route, settings: Settings, fallback: Fallback, breakers: Breakers) -> None:
        self.route = route
        self.settings = settings
        self.breakers = breakers
        self.pools = self._backends(fallback.chain(route, settings))
        models = list(dict.fromkeys(backend.model for pool in self.pools for backend in pool))
        self.first_model = route.model or next(iter(models), "")
        self.overflow: dict[str, Pools] = {}
        for model in models:
            pools = self.overflow[model] = self._backends(fallback.overflow_chain(model, route, settings))
            models.extend(backend.model for pool in pools for backend in pool if backend.model not in models)
        self.revisions = {model: _revision(settings, model) for model in models}
        """Each model that may answer, and the revision that its stored replies must have."""

    def every_backend(self) -> list[Backend]:
        return [
            backend for pools in (self.pools, *self.overflow.values()) for pool in pools for backend in pool
        ]

    def declared_window(self) -> int | None:
        """That of the model that is asked first, if the pipeline gives it."""
        first = next((each for pool in self.pools for each in pool if each.is_declared), None)
        runtime = first.endpoint.runtime if first and first.model == self.first_model else None
        given = self.settings.model(self.first_model).context_window, runtime.ctx_size if runtime else None
        return min(filter(None, given), default=None)

    def by_preference(self) -> list[Backend]:
        """The chain in order, but with those that are failing last."""
        chain = (backend for pool in self.pools for backend in pool)
        return sorted(chain, key=lambda backend: backend.breaker.opened_at is not None)

    def endpoints_of(self, model: str, *, with_spares: bool) -> list[Endpoint]:
        """Those that may serve `model`. Spares come after one that the pipeline says serves it."""
        found: list[Endpoint] = []
        for pool in (pool for pools in (self.pools, *self.overflow.values()) for pool in pools):
            backends = [backend for backend in pool if backend.model == model]
            found += [backend.endpoint for backend in backends]
            if not with_spares and any(backend.is_declared for backend in backends):
                break
        return found

    def _backends(self, chain: Chain) -> Pools:
        declared = {each.model for pool in chain for each in pool if not each.if_listed}
        return [
            [
                Backend(
                    each, self.breakers.get(each.endpoint, each.model), self.settings, each.model in declared
                )
                for each in pool
            ]
            for pool in chain
        ]


def _revision(settings: Settings, name: str) -> str:
    # The guard adds stops to what is sent, so a reply made under it is not the same reply.
    model = settings.model(name)
    return (model.revision or "") + ("\0guarded" if model.transcript_guard else "")


class _Failures(Struct):
    """How a backend has failed this call."""

    cause: CallError
    served: int
    """Once the backend has served more calls than this, it has served others since."""
    spent: int = 0
    is_permanent: bool = False
    timeout_factor: int = 1
    collisions: int = 0
    """How often it and other calls filled a shared window."""


class RetryState:
    """One call's way down its chain. A run and a plan both choose with it."""

    def __init__(
        self, route: ResolvedRoute, failed_before: Callable[[], bool] = bool, row: int | None = None
    ) -> None:
        self._row = row
        self._route = route
        self._failed_before = failed_before
        self._pools = route.pools
        self._failures: dict[Backend, _Failures] = {}
        self._done: set[Backend] = set()
        self._overflowed: set[str] = set()
        self._waiting_since: float | None = None
        self._is_suspect = False
        """The call failed while others were served, so its failures say nothing of the server."""

    def choose(self) -> list[Backend]:
        """The backends to ask now; a backend that is due a probe stands alone. Empty if there are none."""
        for pool in self._pools:
            backends = []
            for backend in pool:
                if backend not in self._done:
                    if backend.breaker.probe_is_due:
                        return [backend]
                    if backend.breaker.opened_at is None:
                        backends.append(backend)
            if backends:
                return backends
        if self._worth_waiting_for():
            return []
        # The call spends its own retries, whatever the breakers say.
        left = [backend for backend in self._backends() if backend not in self._done]
        return [backend for backend in left if not (backend.breaker.is_out or backend.breaker.in_outage)][:1]

    async def wait(self, max_outage: float) -> None:
        """Nobody can be asked now. Wait out an outage, or raise what ends the call."""
        if not (down := self._worth_waiting_for()):
            raise self.exhausted()
        now = asyncio.get_running_loop().time()
        self._waiting_since = self._waiting_since or now
        deadline = (
            max(self._waiting_since, *(backend.breaker.opened_at or 0 for backend in down)) + max_outage
        )
        if now >= deadline:
            waited = f" for {max_outage:g} s (max_outage)" if max_outage else ""
            raise self._report(RunStopped, f"no endpoint answered{waited}")
        self._done.difference_update(down)
        for backend in self._failures.keys() & down:
            self._failures[backend].spent = 0
        if not any(backend.breaker.probe_is_due for backend in down):
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._route.breakers.next_change()

    def with_timeouts(self, backend: Backend, target: Target) -> Target:
        """After a timeout the next send waits longer, or a slow reply would be paid for and never come."""
        if (failures := self._failures.get(backend)) is None or failures.timeout_factor == 1:
            return target
        usual, by = target.endpoint.timeout, failures.timeout_factor
        longer = Timeouts(usual.connect, by * usual.first_token, by * usual.idle, by * usual.total)
        return replace(target, endpoint=replace(target.endpoint, timeout=longer))

    def failed(
        self,
        backend: Backend,
        error: CallError,
        decision: Decision,
        *,
        probe: bool = False,
        sent: bool = False,
        batched: bool = False,
        alone: bool = True,
    ) -> float:
        """Take in a failure. Gives the seconds to wait before going on, or raises what ends the call."""
        breaker = backend.breaker
        is_first = backend not in self._failures
        # A server that has begun to refuse work still finishes what it had taken.
        taken = breaker.in_flight if is_unavailable(error) else 0
        failures = self._failures.setdefault(backend, _Failures(error, breaker.served + taken))
        failures.cause = error
        if sent and not batched and error.code is ErrorCode.TIMEOUT and not error.unreachable:
            failures.timeout_factor = min(2 * failures.timeout_factor, _LARGEST_TIMEOUT_FACTOR)
        match decision:
            case Decision.RETRY if error.should_retry is False:
                self._done.add(backend)
                return 0
            case Decision.RETRY if error.code is ErrorCode.INVALID_OUTPUT:
                return self._spend_retry(backend, failures)  # The model failed, not its server.
            case Decision.RETRY if batched:
                # Items fail by the thousand, and a probe would take hours, so the breaker is not told.
                return self._spend_retry(backend, failures)
            case Decision.RETRY if not probe and self._sent_too_many(backend, failures):
                return max(error.retry_after or 0, self._short_pause())
            case Decision.RETRY:
                self._blame(backend, failures, is_first=is_first, probe=probe)
                return self._spend_retry(backend, failures)
            case Decision.SKIP:
                self._done.add(backend)
                failures.is_permanent = True
                if sent:
                    breaker.open(error, out=True)
                return 0
            case Decision.OVERFLOW if (
                error.shared_window and not alone and failures.collisions < _MOST_COLLISIONS
            ):
                failures.collisions += 1  # The semaphore sends fewer at once, so it costs no retry.
                return self._short_pause()
            case Decision.OVERFLOW if error.shared_window and failures.spent < backend.endpoint.retries:
                return self._spend_retry(backend, failures)  # Another client may have filled it.
            case Decision.OVERFLOW if self._turn_to_overflow(backend.model):
                return 0
            case Decision.STOP:
                raise RunStopped(error.code, f"{breaker.name}: {error.message}", status=error.status)
        raise error

    def passed_over(self, answering: Backend) -> tuple[Backend, str] | None:
        """The backend that should have answered, and why it did not, if this answer is a fallback."""
        for pool in self._route.pools:
            if answering in pool:
                break
            for backend in pool:
                if backend.is_expected or backend.model != answering.model:
                    cause = self._cause(backend)
                    return backend, cause.code if cause else "UNAVAILABLE"
        return None

    @property
    def may_be_to_blame(self) -> bool:
        """A server that had been serving failed on this call, and did not say that it was unavailable."""
        return self._is_suspect or any(
            backend.breaker.served and backend.breaker.in_outage and not is_unavailable(failures.cause)
            for backend, failures in self._failures.items()
        )

    def _sent_too_many(self, backend: Backend, failures: _Failures) -> bool:
        """We sent too much at once. That is the semaphore's to mend, and costs this call no retry."""
        if failures.cause.code is not ErrorCode.RATE_LIMIT or asks_for_long_rest(failures.cause):
            return False
        served, failures.served = failures.served, backend.breaker.served
        return backend.breaker.served > served or backend.breaker.in_flight > 0

    def _blame(self, backend: Backend, failures: _Failures, *, is_first: bool, probe: bool) -> None:
        """Tell the breaker what the failure shows of the server."""
        breaker, error = backend.breaker, failures.cause
        if not (self._is_suspect or error.unreachable or error.code is ErrorCode.RATE_LIMIT):
            self._is_suspect = breaker.served > failures.served or (is_first and self._failed_before())
        is_servers = error.unreachable or (is_unavailable(error) and not self._is_suspect)
        if is_servers or (is_first and not self._is_suspect):
            breaker.failed(error, None if is_servers else self._row)
        if probe or asks_for_long_rest(error) or (is_servers and failures.spent >= backend.endpoint.retries):
            breaker.open(error)

    def _spend_retry(self, backend: Backend, failures: _Failures) -> float:
        if backend.breaker.in_outage:
            return 0
        failures.spent += 1
        if failures.spent > backend.endpoint.retries:
            self._done.add(backend)
        if backend not in self.choose():
            return 0
        log.debug("retrying %s after %s", backend.breaker.name, failures.cause)
        timings = self._route.breakers.timings
        backoff = min(timings.first_backoff * 2.0 ** min(failures.spent - 1, 16), timings.longest_backoff)
        return max(failures.cause.retry_after or 0, backoff * random.uniform(0.75, 1))

    def _short_pause(self) -> float:
        return self._route.breakers.timings.first_backoff * random.uniform(0.5, 1)

    def _turn_to_overflow(self, model: str) -> bool:
        """Go on to the model's `on_overflow`, then to what is left of an earlier one. False if none is."""
        left = self._pools if self._overflowed else []
        self._overflowed.add(model)
        pools = dict.fromkeys(map(tuple, self._route.overflow[model] + left))
        self._pools = [
            [backend for backend in pool if backend.model not in self._overflowed] for pool in pools
        ]
        return any(self._pools)

    def _worth_waiting_for(self) -> list[Backend]:
        """The backends that are in an outage, unless another backend is serving other calls."""
        backends = [backend for backend in self._backends() if not self._is_ruled_out(backend)]
        if any(backend.breaker.served and backend.breaker.opened_at is None for backend in backends):
            return []
        return [backend for backend in backends if backend.breaker.in_outage]

    def exhausted(self) -> CallError:
        if not (backends := self._backends()):
            message = f"no endpoint serves '{self._route.first_model}'"
            return RunStopped(ErrorCode.MODEL_NOT_FOUND, message)
        causes = [self._cause(backend) for backend in backends if not self._is_ruled_out(backend)]
        is_hopeless = all(cause and cause.unreachable for cause in causes)
        return self._report(RunStopped if is_hopeless else CallError, "no endpoint answered")

    def _report(self, kind: type[CallError], headline: str) -> CallError:
        causes = {backend: cause for backend in self._backends() if (cause := self._cause(backend))}
        first = next(
            (causes[backend] for backend in causes if backend.is_expected), next(iter(causes.values()))
        )
        details = "; ".join(f"{backend.breaker.name}: {cause}" for backend, cause in causes.items())
        return kind(first.code, f"{headline}: {details}", status=first.status, retry_after=first.retry_after)

    def _backends(self) -> list[Backend]:
        return [backend for pool in self._pools for backend in pool]

    def _cause(self, backend: Backend) -> CallError | None:
        return self._failures[backend].cause if backend in self._failures else backend.breaker.cause

    def _is_ruled_out(self, backend: Backend) -> bool:
        return backend.breaker.is_out or (backend in self._failures and self._failures[backend].is_permanent)
