"""Reaches an endpoint's server, starting it first if it is embedded."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from forge.core.errors import CallError
from forge.core.servers import ServerInfo
from forge.core.settings import Endpoint, RuntimeSpec
from forge.core.stages import Discovery

if TYPE_CHECKING:
    from forge.runtime import EmbeddedServer


class Servers:
    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
        self._embedded: dict[RuntimeSpec, EmbeddedServer] = {}
        self._started: dict[Endpoint, Endpoint] = {}
        self.make_embedded: Callable[[RuntimeSpec], EmbeddedServer] | None = None

    async def reach(self, endpoint: Endpoint) -> tuple[Endpoint, ServerInfo]:
        """The endpoint with its live address, and what its server is."""
        if endpoint.runtime is not None:
            address = await self.embedded(endpoint.runtime).start()
            started = self._started.get(endpoint)
            if started is None or (started.url, started.api_key) != (address.url, address.api_key):
                started = self._started[endpoint] = replace(
                    endpoint, url=address.url, api_key=address.api_key
                )
            endpoint = started
        return endpoint, await self._discovery.discover(endpoint)

    def forget(self, endpoint: Endpoint) -> None:
        self._discovery.forget(self._started.get(endpoint, endpoint))

    async def weights(self, endpoint: Endpoint, model: str) -> str | None:
        """What identifies the model's weights now, if that can be learnt without starting a server."""
        if endpoint.runtime is not None:
            return self.embedded(endpoint.runtime).weights()
        try:
            info = (await self._discovery.discover(endpoint)).find(model)
        except CallError:
            return None
        return info.weights if info else None

    def embedded(self, spec: RuntimeSpec) -> EmbeddedServer:
        if spec not in self._embedded:
            from forge.runtime import EmbeddedServer

            self._embedded[spec] = (self.make_embedded or EmbeddedServer)(spec)
        return self._embedded[spec]

    async def aclose(self) -> None:
        for server in self._embedded.values():
            await server.stop()
