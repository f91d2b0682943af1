"""What all the calls of one process share: stages, connections, servers and breakers."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from forge.call.breakers import Breakers, BreakerStatus, ServerKey, Timings, server_key
from forge.call.http import HttpClient
from forge.call.stages import Stages
from forge.call.transport import LiveTransport
from forge.core.chat import Request
from forge.core.errors import CallError, SetupError
from forge.core.events import RunEvent
from forge.core.observers import notify
from forge.core.servers import ServerInfo, Target
from forge.core.settings import Endpoint, McpServer, RuntimeSpec, Settings, StageChoice
from forge.core.stages import Discovery, Metrics
from forge.plugins import Plugins

if TYPE_CHECKING:
    from forge.call.mcp import ToolServer
    from forge.runtime import Address, EmbeddedServer

log = logging.getLogger("forge")


class EndpointStatus(Struct, frozen=True):
    """How an endpoint has been doing, for those who show it."""

    models: dict[str, BreakerStatus]
    failed_probe: bool
    in_flight: int
    served: int


class ModelService:
    """An async context manager. A gateway and its tasks each enter it, and the last to leave closes it."""

    timings = Timings()

    def __init__(
        self,
        settings: Settings,
        choices: Mapping[str, StageChoice],
        plugins: Plugins,
        metrics: Metrics | None = None,
    ) -> None:
        self.settings = settings
        self.http = HttpClient()
        self.stages = Stages(choices, plugins, self.http, metrics)
        self.stages.prepare_dialects(settings.endpoints)
        self.servers = Servers(self.stages.discovery)
        self.breakers = Breakers(self.timings)
        self.live_transport = LiveTransport(self.stages, self.http)
        self._health = _HealthProbe(self)
        self.arrivals = count()
        self._users = 0
        self.tracers = plugins.observers("tracers", lambda text: self.settings.scrub(text))
        """For the calls that belong to no run."""
        self._failed_tracers: set[str] = set()

    async def __aenter__(self) -> Self:
        self._users += 1
        if self._users == 1:
            self._probing = asyncio.create_task(self._health.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if self._users:
            return
        self._probing.cancel()
        try:
            await self.stages.aclose()
        finally:
            await self.http.aclose()
            await self.servers.aclose()

    def trace(self, event: RunEvent) -> None:
        notify(self.tracers, event, self._failed_tracers)

    def status(self, endpoint: Endpoint) -> EndpointStatus:
        models = {name: breaker.status() for name, breaker in self.breakers.of(endpoint).items()}
        in_flight = sum(each.in_flight for each in models.values())
        served = sum(each.served for each in models.values())
        return EndpointStatus(models, server_key(endpoint) in self._health.unhealthy, in_flight, served)

    async def probe(self, endpoint: Endpoint, *, anew: bool = True) -> ServerInfo:
        """What its server is, for no call's sake. Raises CallError, or SetupError for a plugin's fault."""
        if anew:  # Else discovery would answer for a dead server with its last listing.
            with self.stages.containing_faults("discovery", "forget"):
                self.servers.forget(endpoint)
        with self.stages.containing_faults("discovery", "discover"):
            return (await self.servers.reach(endpoint))[1]

    def swap(self, settings: Settings) -> None:
        """Later calls use `settings`. Calls under way keep theirs; limiters and breakers stay."""
        for endpoint in self.settings.endpoints:
            with suppress(SetupError), self.stages.containing_faults("discovery", "forget"):
                self.servers.forget(endpoint)
            for breaker in self.breakers.of(endpoint).values():
                breaker.invite_probe()  # The change may be what mends it.
        self.settings = settings


class Runtime(Protocol):
    """What serves a `runtime:` endpoint: an embedded server, or one on each node of a cluster."""

    def weights(self) -> str | None: ...

    def as_its_model_needs(self, request: Request) -> Request: ...

    async def start(self) -> Address: ...

    async def stop(self) -> None: ...


class Servers:
    """Reaches an endpoint's server, starting it first if it is embedded."""

    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
        self._embedded: dict[RuntimeSpec, EmbeddedServer] = {}
        self._of_tools: dict[McpServer, ToolServer] = {}
        self._started: dict[Endpoint, Endpoint] = {}
        self.on_cluster: dict[RuntimeSpec, Runtime] = {}

    async def reach(self, endpoint: Endpoint) -> tuple[Endpoint, ServerInfo]:
        """The endpoint with its live address, and what its server is."""
        if endpoint.runtime is not None:
            address = await self.runtime(endpoint.runtime).start()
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
            return self.runtime(endpoint.runtime).weights()
        try:
            info = (await self._discovery.discover(endpoint)).find(model)
        except CallError:
            return None
        return info.weights if info else None

    def weights_of(self, target: Target) -> str | None:
        """As `weights`, for a model that has just answered."""
        if target.endpoint.runtime is not None:
            return self.runtime(target.endpoint.runtime).weights()
        return target.info.weights if target.info else None

    def runtime(self, spec: RuntimeSpec) -> Runtime:
        return self.on_cluster.get(spec) or self.embedded(spec)

    def embedded(self, spec: RuntimeSpec) -> EmbeddedServer:
        if spec not in self._embedded:
            from forge.runtime import EmbeddedServer

            self._embedded[spec] = EmbeddedServer(spec)
        return self._embedded[spec]

    def of_tools(self, spec: McpServer) -> ToolServer:
        if spec not in self._of_tools:
            from forge.call.mcp import ToolServer

            self._of_tools[spec] = ToolServer(spec)
        return self._of_tools[spec]

    async def aclose(self) -> None:
        await asyncio.gather(*(each.aclose() for each in self._of_tools.values()))
        for server in (*self._embedded.values(), *self.on_cluster.values()):
            await server.stop()


class _HealthProbe:
    """Probes the endpoints in use now and then, logs changes and feeds the breakers."""

    def __init__(self, service: ModelService) -> None:
        self._service = service
        self.unhealthy: set[ServerKey] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._service.timings.between_health_probes)
            await asyncio.gather(*map(self._probe, self._service.settings.endpoints))

    async def _probe(self, endpoint: Endpoint) -> None:
        breakers = list(self._service.breakers.of(endpoint).values())
        if not any(breaker.was_reached or breaker.served or breaker.cause for breaker in breakers):
            return  # Nothing has needed it, and a probe would start an embedded one.
        if endpoint.runtime is not None and self._service.servers.embedded(endpoint.runtime).refusal:
            return  # It was stopped on purpose.
        key, served = server_key(endpoint), [breaker.served for breaker in breakers]
        try:
            server = await self._service.probe(endpoint)
        except SetupError:
            return  # A plugin's fault says nothing of the server.
        except CallError as error:
            error.message = self._service.settings.scrub(error.message)
            if served != [breaker.served for breaker in breakers]:
                return  # Too busy to list its models, but serving.
            if key not in self.unhealthy:
                log.warning("%s (%s) is unhealthy: %s", endpoint.id, endpoint.host, error)
            self.unhealthy.add(key)
            for breaker in breakers:
                if breaker.opened_at is None and not breaker.in_flight:
                    breaker.open(error)
        else:
            # Any web server can answer with something that is no listing, so then only a reply is proof.
            is_serving = any(breaker.served and breaker.opened_at is None for breaker in breakers)
            if (server.models is not None or is_serving) and key in self.unhealthy:
                self.unhealthy.remove(key)
                log.info("%s (%s) is healthy again", endpoint.id, endpoint.host)
                for breaker in breakers:
                    breaker.invite_probe()
