"""Finds out which kind of server an endpoint is, and from then on asks only what that kind needs."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct

from forge import Endpoint, ErrorCode, Http, ServerInfo
from forge_plugins.discovery import compatible, llama, lmstudio
from forge_plugins.discovery.asking import Answer, Line
from forge_plugins.discovery.ollama import OllamaReader

_DOWN_STATUSES = (502, 503, 504, 529)
_KNOWN_APIS = (None, "openai", "anthropic", "ollama")


class _Native(Struct, frozen=True):
    path: str
    read: Callable[[Line, Answer], Awaitable[ServerInfo | None]]
    """Gives None if the answer is not this kind's."""
    owner: str | None = None
    """The `owned_by` that gives this kind away in the compatible listing."""


class Survey:
    def __init__(self, http: Http, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self.known: ServerInfo | None = None
        self._line = Line(http, endpoint, timeout)
        self._listing = compatible.Listing(self._line)
        self._native: _Native | None = None
        self._natives_ruled_out = False
        # llama-server goes first because some builds also answer Ollama's route.
        natives = (
            _Native("/props", llama.read, "llamacpp"),
            _Native("/api/v1/models", lmstudio.read_v1, "organization_owner"),
            _Native("/api/v0/models", lmstudio.read_v0, "organization_owner"),
            _Native("/api/tags", OllamaReader().read, "library"),
        )
        self._natives = () if compatible.hosted_kind(endpoint) else natives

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
            answer = await self._line.native(self._native.path)
            if answer.inconclusive:
                raise answer.error()
            return await self._native.read(self._line, answer)
        if self._natives_ruled_out:
            found = self._from_listing(*await self._listing.fetch(), probes=[])
            if found == self.known or not self._natives:
                return found
        return None

    async def _identify(self) -> ServerInfo:
        (answer, listed), probes = await asyncio.gather(
            self._listing.fetch(),
            asyncio.gather(*(self._line.native(native.path) for native in self._natives)),
        )
        owners = compatible.owners(answer)
        for native, probe in zip(self._natives, probes, strict=True):
            if found := await native.read(self._line, probe):
                self._native = native
                return found
            if native.owner in owners and compatible.refuses_key(probe):
                raise probe.error(ErrorCode.AUTH)
            if probe.inconclusive and (native is self._native or native.owner in owners):
                raise probe.error()
        found = self._from_listing(answer, listed, probes)
        self._native = None
        self._natives_ruled_out = not any(each.inconclusive for each in (answer, *probes))
        return found

    def _from_listing(self, answer: Answer, listed: ServerInfo, probes: list[Answer]) -> ServerInfo:
        if listed.models is not None:
            return listed
        if compatible.refuses_key(answer):
            raise answer.error(ErrorCode.AUTH)
        silent = answer.fault is not None and not compatible.is_too_large(answer)
        # A gateway may leave the listing unanswered; an answer on another route shows that it is up.
        is_up = any(not probe.inconclusive for probe in probes)
        if (silent and not is_up) or answer.status in _DOWN_STATUSES:
            raise answer.error()
        if self.known is None or self.known.models is None:
            return listed
        if answer.status == 429:
            return self.known
        raise answer.error()
