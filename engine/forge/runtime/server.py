"""One llama.cpp server, started when it is first needed."""

import asyncio
import contextlib
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from forge.core import limits
from forge.core.chat import Request
from forge.core.errors import CallError
from forge.core.settings import RuntimeSpec
from forge.runtime.child import POLL_SECONDS, Child
from forge.runtime.faults import unavailable, unusable
from forge.runtime.header import Kind, has_document_tokens, kind_of
from forge.runtime.launch import HOST, plan_launch, server_environment
from forge.runtime.library import LocalModel, find_model
from forge.runtime.pull import ensure_model
from forge.runtime.segments import with_documents_respelt

Status = Literal["stopped", "starting", "loading", "ready", "degraded", "stopping", "error"]
log = logging.getLogger("forge")
LOAD_SECONDS = 600
_BAD_MODEL = re.compile(r"(error loading model|failed to load multimodal model|gguf_init\w*: ).*")
_NO_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory|cannot allocate", re.IGNORECASE)


class Address(Struct, frozen=True):
    url: str
    """Without `/v1`."""
    api_key: str


class _Running(Struct, frozen=True):
    child: Child
    address: Address
    weights: str
    kind: Kind


class EmbeddedServer:
    def __init__(self, spec: RuntimeSpec, files: LocalModel | None = None) -> None:
        """With `files`, the model is neither looked for nor downloaded."""
        self._spec = spec
        self._files = files
        self._running: _Running | None = None
        self._starting: asyncio.Task[Address | CallError] | None = None
        self._retry_at = 0.0
        self._respells: bool | None = None
        self._phase: Status = "stopped"
        self.last_error: str | None = None
        """Why it is not serving. A start or a stop clears it."""
        self.last_crash: str | None = None
        self.crashes = 0
        self.ready_at = 0.0
        """When its latest start ended, by `time.monotonic`."""
        self.refusal: str | None = None
        """If set, why it may not be started. A server that runs goes on serving."""
        self.before_launch: Callable[[], Awaitable[None]] | None = None

    @property
    def status(self) -> Status:
        return "degraded" if self._phase == "ready" and not self.is_running else self._phase

    @property
    def is_running(self) -> bool:
        return self._running is not None and self._running.child.running

    def weights(self) -> str | None:
        """What identifies the weights that answer, or would. None until they are downloaded."""
        if self._running and self._running.child.running:
            return self._running.weights
        try:
            model = find_model(self._spec.model)
            return model.fingerprint() if model else None
        except OSError:
            return None

    def kind(self) -> Kind | None:
        """None until its file is here and sound."""
        if self._running and self._running.child.running:
            return self._running.kind
        model = self._files or find_model(self._spec.model)
        return kind_of(model.path) if model else None

    def check_can_chat(self) -> None:
        if (kind := self.kind()) in ("embed", "rerank"):
            raise unusable(f"{self._spec.model_name} is a model that {kind}s, so it cannot chat")

    def as_its_model_needs(self, request: Request) -> Request:
        """For a request to rerank, once the server has started."""
        if self._respells is None:
            model = self._files or find_model(self._spec.model)
            self._respells = model is not None and has_document_tokens(model.path)
        return with_documents_respelt(request) if self._respells else request

    async def start(self) -> Address:
        """The address of the running server. Callers share one download, one start and one failure."""
        running = self._running
        if running and running.child.running:
            return running.address
        if self.refusal:
            raise unavailable(self.refusal)
        starting = self.begin()
        await asyncio.wait([starting])  # Unlike a plain await, this passes no cancellation either way.
        if starting.cancelled():
            raise unavailable("the embedded server was stopped while it started")
        outcome = starting.result()
        if isinstance(outcome, CallError):
            raise CallError(outcome.code, outcome.message, unreachable=outcome.unreachable)
        return outcome

    def begin(self, *, at_once: bool = False) -> asyncio.Task[Address | CallError]:
        """The latest start, which is a new one if that is due. `at_once` skips the rest after a failure."""
        is_due = not self.is_running and (at_once or time.monotonic() >= self._retry_at)
        if self._starting is None or (self._starting.done() and is_due):
            self._phase = "degraded" if self.status == "degraded" and not at_once else "starting"
            if self._phase == "starting":
                self.last_error = None
            self._starting = asyncio.create_task(self._try_start())
        return self._starting

    async def stop(self) -> None:
        """End the server, or its download or start. A later `start` begins again."""
        self._phase = "stopping"
        if self._starting and self._starting.cancel():
            await asyncio.wait([self._starting])
        running, self._running = self._running, None
        self._retry_at, self.last_error = 0.0, None
        if running:
            await running.child.stop()
        if self._phase == "stopping":
            self._phase = "stopped"

    async def _try_start(self) -> Address | CallError:
        is_restart = self._phase == "degraded"
        try:
            await self._clear_dead_server()
            if self.before_launch:
                await self.before_launch()
            self._running = await self._launch()
        except CallError as error:
            failure = error
        except OSError as error:
            failure = unavailable(f"could not start the embedded server: {error}")
        else:
            self._phase, self.last_error, self.ready_at = "ready", None, time.monotonic()
            return self._running.address
        self.last_error = failure.message
        self._phase = "degraded" if is_restart and failure.unreachable else "error"
        self._retry_at = time.monotonic() + limits.RUNTIME_RETRY_SECONDS
        return failure

    async def _clear_dead_server(self) -> None:
        dead, self._running = self._running, None
        if dead:
            await dead.child.stop()
            self.crashes += 1
            self.last_error = f"llama.cpp ended with status {dead.child.status}:\n{dead.child.log_tail}"
            self.last_crash = self.last_error
            log.warning("The embedded server ended with status %s; starting it again", dead.child.status)
            log.debug("Its log ended:\n%s", dead.child.log_tail)

    async def _launch(self) -> _Running:
        model = self._files or await ensure_model(self._spec.model)
        launch = plan_launch(self._spec, model)
        weights = model.fingerprint()
        address = Address(f"http://{HOST}:{launch.port}", secrets.token_hex(24))
        child = Child(launch.command(), server_environment(address.api_key))
        self._phase = "loading"
        try:
            await _until_ready(child, address, model.path)
        except BaseException:
            await child.stop()
            raise
        return _Running(child, address, weights, launch.purpose or "chat")


async def _until_ready(child: Child, address: Address, file: Path) -> None:
    import aiohttp

    deadline = time.monotonic() + LOAD_SECONDS
    # /props needs the key, unlike /health, so another run's server on this port cannot pass for ours.
    headers = {"Authorization": f"Bearer {address.api_key}"}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=5)) as session:
        while child.running:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{address.url}/props", allow_redirects=False) as response:
                    if response.status == 200:
                        return
            if time.monotonic() > deadline:
                raise unavailable(
                    f"llama.cpp had not loaded {file.name} in {LOAD_SECONDS} s:\n{child.log_tail}"
                )
            await asyncio.sleep(POLL_SECONDS)
    await child.stop()
    raise _load_failure(child, file)


def _load_failure(child: Child, file: Path) -> CallError:
    if (cause := _BAD_MODEL.search(child.log)) and not _NO_MEMORY.search(child.log):
        return unusable(f"llama.cpp refused the file {file}: {cause[0]}")
    ending = f"llama.cpp ended with status {child.status} before it was ready with {file.name}"
    return unavailable(f"{ending}:\n{child.log_tail}")
