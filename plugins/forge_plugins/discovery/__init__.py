"""The discovery stage: what each server is and what it holds."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from copy import copy
from time import monotonic
from typing import Annotated

from msgspec import Meta, Struct

from forge import CallError, Discovery, Endpoint, ErrorCode, Http, Metrics, ServerInfo, StageContext
from forge_plugins.discovery import listings
from forge_plugins.discovery.probes import ProbeClient, ProbeReply

_log = logging.getLogger("forge")

_FAILURE_SECONDS = 0.25
_STALE_SECONDS = 2.0
"""How long an old listing serves after a refresh failed."""
_PATIENCE_SECONDS = 1.0
"""How long a slow refresh may hold up calls that have an old listing to go by."""


class _Options(Struct, frozen=True, forbid_unknown_fields=True):
    cache_seconds: Annotated[float, Meta(ge=0)] = 30
    timeout_seconds: Annotated[float, Meta(gt=0)] = 10


class _Entry:
    """One server, as one key sees it."""

    def __init__(self, detector: Detector, lock: asyncio.Lock) -> None:
        self.detector = detector
        self.lock = lock
        self.latest: ServerInfo | CallError = ServerInfo()
        self.expires = 0.0
        self.refresh: asyncio.Task[ServerInfo | CallError] | None = None
        self.refresh_is_sent = False
        self.patience_ends = 0.0
        self.forgotten = False


class CachedDiscovery:
    """Keeps what a server said, and asks it once however many calls wait."""

    def __init__(self, context: StageContext[Discovery]) -> None:
        self._context = context
        self._options = context.options_as(_Options)
        self._metrics: Metrics = context.stage("metrics")
        self._by_endpoint: dict[Endpoint, _Entry] = {}
        self._by_access: dict[object, _Entry] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: set[asyncio.Task[ServerInfo | CallError]] = set()

    async def discover(self, endpoint: Endpoint) -> ServerInfo:
        entry = self._by_endpoint.get(endpoint) or self._enter(endpoint)
        if monotonic() < entry.expires:
            outcome = entry.latest
            if isinstance(outcome, ServerInfo):
                self._metrics.listing("hit")
        else:
            outcome = await self._refreshed(entry)
        if isinstance(outcome, CallError):
            raise copy(outcome)  # A shared exception would gather every waiter's traceback.
        return outcome

    def forget(self, endpoint: Endpoint) -> None:
        entry = self._by_endpoint.get(endpoint) or self._enter(endpoint)
        entry.expires = 0
        entry.forgotten = True
        if entry.refresh_is_sent:
            entry.refresh = None  # Its answer may be from before the change.

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _enter(self, endpoint: Endpoint) -> _Entry:
        access = (endpoint.root, endpoint.api, endpoint.api_key, endpoint.headers, endpoint.query)
        if access not in self._by_access:
            detector = Detector(self._context.http, endpoint, self._options.timeout_seconds)
            self._by_access[access] = _Entry(detector, self._locks[endpoint.root])
        entry = self._by_endpoint[endpoint] = self._by_access[access]
        return entry

    async def _refreshed(self, entry: _Entry) -> ServerInfo | CallError:
        """Only the caller that follows `forget` hears of a known server's failure."""
        must_hear, entry.forgotten = entry.forgotten, False
        task = entry.refresh or self._begin_refresh(entry)
        known = None if must_hear else entry.detector.known
        patience = None if known is None else max(0, entry.patience_ends - monotonic())
        await asyncio.wait([task], timeout=patience)  # Cancelling this wait leaves the task running.
        if known is not None and (not task.done() or isinstance(task.result(), CallError)):
            return known
        return task.result()

    def _begin_refresh(self, entry: _Entry) -> asyncio.Task[ServerInfo | CallError]:
        task = entry.refresh = asyncio.create_task(self._refresh(entry))
        entry.refresh_is_sent = False
        entry.patience_ends = monotonic() + _PATIENCE_SECONDS
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _refresh(self, entry: _Entry) -> ServerInfo | CallError:
        outcome: ServerInfo | CallError
        async with entry.lock:
            entry.refresh_is_sent = True
            try:
                outcome = await entry.detector.ask()
                seconds = self._options.cache_seconds
                self._metrics.listing("miss")
            except CallError as error:
                outcome = error
                seconds = _FAILURE_SECONDS if entry.detector.known is None else _STALE_SECONDS
                self._metrics.listing("error")
                _log.debug("Could not list the models of %s: %s", entry.detector.endpoint.id, error)
        if entry.refresh is asyncio.current_task():
            entry.refresh = None
            entry.latest = entry.detector.known or outcome
            entry.expires = monotonic() + seconds
        return outcome


_DOWN_STATUSES = (502, 503, 504, 529)
_KNOWN_APIS = (None, "openai", "responses", "anthropic", "ollama")


class _Native(Struct, frozen=True):
    path: str
    read: Callable[[ProbeClient, ProbeReply], Awaitable[ServerInfo | None]]
    """Gives None if the answer is not this kind's."""
    owner: str | None = None
    """The `owned_by` that gives this kind away in the compatible listing."""


class Detector:
    """Finds out which kind of server an endpoint is, and from then on asks only what that kind needs."""

    def __init__(self, http: Http, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self.known: ServerInfo | None = None
        self._client = ProbeClient(http, endpoint, timeout)
        self._listing = listings.Listing(self._client)
        self._native: _Native | None = None
        self._natives_ruled_out = False
        # llama-server goes first because some builds also answer Ollama's route.
        natives = (
            _Native("/props", listings.read_llama, "llamacpp"),
            _Native("/api/v1/models", listings.read_lmstudio_v1, "organization_owner"),
            _Native("/api/v0/models", listings.read_lmstudio_v0, "organization_owner"),
            _Native("/api/tags", listings.OllamaReader().read, "library"),
        )
        self._natives = () if listings.hosted_kind(endpoint) else natives

    async def ask(self) -> ServerInfo:
        if self.endpoint.api not in _KNOWN_APIS:
            return ServerInfo()  # A plugin's server has routes, and a way to take the key, of its own.
        found = await self._as_before() or await self._identify()
        if self.known is None or found != self.known:
            self.known = found
        return self.known

    async def _as_before(self) -> ServerInfo | None:
        """None if the server is new, or may have been replaced by another kind."""
        if self._native is not None:
            answer = await self._client.native(self._native.path)
            if answer.inconclusive:
                raise answer.error()
            return await self._native.read(self._client, answer)
        if self._natives_ruled_out:
            found = self._from_listing(*await self._listing.fetch(), probes=[])
            if found == self.known or not self._natives:
                return found
        return None

    async def _identify(self) -> ServerInfo:
        (answer, listed), probes = await asyncio.gather(
            self._listing.fetch(),
            asyncio.gather(*(self._client.native(native.path) for native in self._natives)),
        )
        owners = listings.owners(answer)
        for native, probe in zip(self._natives, probes, strict=True):
            if found := await native.read(self._client, probe):
                self._native = native
                return found
            if native.owner in owners and listings.refuses_key(probe):
                raise probe.error(ErrorCode.AUTH)
            if probe.inconclusive and (native is self._native or native.owner in owners):
                raise probe.error()
        found = self._from_listing(answer, listed, probes)
        self._native = None
        self._natives_ruled_out = not any(each.inconclusive for each in (answer, *probes))
        return found

    def _from_listing(self, answer: ProbeReply, listed: ServerInfo, probes: list[ProbeReply]) -> ServerInfo:
        if listed.models is not None:
            return listed
        if listings.refuses_key(answer):
            raise answer.error(ErrorCode.AUTH)
        silent = answer.fault is not None and not listings.is_too_large(answer)
        # A gateway may leave the listing unanswered; an answer on another route shows that it is up.
        is_up = any(not probe.inconclusive for probe in probes)
        if (silent and not is_up) or answer.status in _DOWN_STATUSES:
            raise answer.error()
        if self.known is None or self.known.models is None:
            return listed
        if answer.status == 429:
            return self.known
        raise answer.error()
