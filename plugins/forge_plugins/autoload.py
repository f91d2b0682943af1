"""The autoload stage: loads a model through its server's own route before it is asked."""

import asyncio
import logging
from time import monotonic
from typing import Annotated, Any

from msgspec import Meta, Struct

from forge import Autoload, CallError, Discovery, Endpoint, ModelInfo, StageContext, Target
from forge_plugins.discovery.listings import READY_STATES
from forge_plugins.discovery.probes import ProbeClient, ProbeReply, dig, entries, text

_log = logging.getLogger("forge")

_UNLOAD_SECONDS = 5
_RETRY_SECONDS = 60.0
"""How long a model that would not load is left to the chat calls."""


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    deadline_seconds: Annotated[float, Meta(gt=0)] = 30
    poll_seconds: Annotated[float, Meta(gt=0)] = 0.5


class _Load(Struct):
    task: asyncio.Task[bool]
    deadline: float

    def is_over(self) -> bool:
        """It no longer speaks for the model, which may have been pushed out since."""
        return self.task.done() and (self.task.result() or monotonic() > self.deadline + _RETRY_SECONDS)


class NativeAutoload:
    def __init__(self, context: StageContext[Autoload]) -> None:
        self._http = context.http
        self._options = context.options_as(Options)
        self._discovery: Discovery = context.stage("discovery")
        self._loads: dict[tuple[str, str | None, str], _Load] = {}
        self._instances: dict[tuple[Endpoint, str], None] = {}
        """What it has loaded in LM Studio, which never unloads a model that was asked for by name."""

    async def ensure_loaded(self, target: Target) -> bool:
        seen = target.info
        if not target.server.loads_on_demand or seen is None or _is_ready(target, seen):
            return False
        try:
            model = (await self._discovery.discover(target.endpoint)).find(seen.id)
        except CallError:
            return False
        if model is None or _is_ready(target, model):
            return True  # The target is out of date: another call has loaded the model.
        key = (target.endpoint.root, target.endpoint.api_key, model.id)
        load = self._loads.get(key)
        if load is None or load.is_over():
            deadline = monotonic() + self._options.deadline_seconds
            load = self._loads[key] = _Load(
                asyncio.create_task(self._load(target, model, deadline)), deadline
            )
        # The load outlives the deadline and its waiters: Ollama abandons one whose client has left.
        await asyncio.wait([load.task], timeout=max(0, load.deadline - monotonic()))
        return load.task.done() and load.task.result()

    async def aclose(self) -> None:
        tasks = [load.task for load in self._loads.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._unload(list(self._instances))

    async def _unload(self, instances: list[tuple[Endpoint, str]]) -> None:
        for endpoint, instance in instances:
            self._instances.pop((endpoint, instance), None)
            client = ProbeClient(self._http, endpoint, _UNLOAD_SECONDS)
            await client.native("/api/v1/models/unload", {"instance_id": instance})
            self._discovery.forget(endpoint)

    async def _load_in_lmstudio(self, client: ProbeClient, target: Target, model: ModelInfo) -> ProbeReply:
        """If there is no room, the models that it loaded before make way."""
        answer = await request_load(client, target, model)
        own = [each for each in self._instances if each[0].root == target.endpoint.root]
        if answer.body is None and answer.status and own:
            await self._unload(own)
            answer = await request_load(client, target, model)
        if instance := text(answer.body, "instance_id"):
            self._instances[target.endpoint, instance] = None
        return answer

    async def _load(self, target: Target, model: ModelInfo, deadline: float) -> bool:
        endpoint = target.endpoint
        client = ProbeClient(
            self._http, endpoint, max(endpoint.timeout.total, self._options.deadline_seconds)
        )
        _log.info("Loading %s on %s", target.model, endpoint.id)
        load = self._load_in_lmstudio if target.server.kind == "lmstudio" else request_load
        answer = await load(client, target, model)
        if target.server.kind == "llama-router":
            # The router refuses a load that another client began, and that one is as good.
            fault = await self._await_router(client, model, deadline)
            if fault and answer.body is None:
                fault = answer.error().message
        elif answer.body is None:
            fault = answer.error().message
        else:
            is_done = target.server.kind == "ollama" or text(answer.body, "status") == "loaded"
            fault = await self._await_listing(target, model, 0 if is_done else deadline)
        if fault:
            _log.warning("Could not load %s on %s (%s); asking it anyway", target.model, endpoint.id, fault)
        return not fault

    async def _await_router(self, client: ProbeClient, model: ModelInfo, deadline: float) -> str | None:
        """Reads the state itself, since ModelInfo cannot tell a failed load from a slow one."""
        while True:
            listed = entries((await client.native("/models")).body, "data", "id")
            state = dig(listed, model.id, "status", "value")
            if state in READY_STATES:
                self._discovery.forget(client.endpoint)
                return None
            if state == "unloaded":
                return "the router's load failed"
            if monotonic() >= deadline:
                return "it is still loading"
            await asyncio.sleep(self._options.poll_seconds)

    async def _await_listing(self, target: Target, model: ModelInfo, deadline: float) -> str | None:
        while True:
            self._discovery.forget(target.endpoint)
            try:
                server = await self._discovery.discover(target.endpoint)
            except CallError as error:
                return error.message
            now = server.find(model.id)
            if now is None or _is_ready(target, now):
                return None
            if monotonic() >= deadline:
                pushed_out = not now.loaded and any(each.loaded for each in server.models or ())
                return None if pushed_out else "the server does not show it loaded as asked"
            await asyncio.sleep(self._options.poll_seconds)


async def request_load(client: ProbeClient, target: Target, model: ModelInfo) -> ProbeReply:
    """Asks for the model as the chat call will want it, so that the call does not load it again."""
    body: dict[str, Any] = {"model": model.id}
    window = target.settings.context_window
    if target.server.kind == "llama-router":
        return await client.native("/models/load", body)
    if target.server.kind == "lmstudio":
        if window:
            body["context_length"] = min(window, model.max_window or window)
        return await client.native("/api/v1/models/load", body)
    if "embedding" in (model.capabilities or ()):
        return await client.native("/api/embed", body | ({"options": {"num_ctx": window}} if window else {}))
    if target.api == "ollama":
        body |= {"truncate": False, "shift": False}
        if window:
            body["options"] = {"num_ctx": window}
    return await client.native("/api/generate", body | {"stream": False})


def _is_ready(target: Target, model: ModelInfo) -> bool:
    declared = target.settings.context_window
    if model.loaded and model.window and declared and target.api == "ollama":
        return model.window == min(declared, model.max_window or declared)  # Else the call would reload it.
    return model.loaded is not False
