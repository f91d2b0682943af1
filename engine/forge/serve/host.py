"""What every request shares: the one model service, and the file's settings, reloaded after an edit."""

import asyncio
import logging
import time
from pathlib import Path

from aiohttp import web
from msgspec import convert
from msgspec.structs import replace

from forge.call.budget import Budget
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core import limits
from forge.core.errors import ForgeError
from forge.core.settings import DEFAULT, Ceilings, StageChoice
from forge.core.text import scrubbed_as_logged
from forge.pipeline.config import Config, read_config, stamp_of
from forge.pipeline.endpoints import registry_file
from forge.pipeline.environment import Environment
from forge.runs.tasks import Tasks
from forge.serve.catalogue import Admission
from forge.serve.health import HealthMonitor
from forge.serve.managed import ManagedModel

KEY_VARIABLE = "FORGE_API_KEY"
log = logging.getLogger("forge")
_POLL_SECONDS = 0.25
_FIXED_AT_START = ("stages", "metrics", "plugins", "budget")


class Host:
    def __init__(self, pipeline: Path | None, registry: Path | None) -> None:
        self._pipeline, self._registry = pipeline, registry
        folder = pipeline.parent if pipeline else Path()
        files = (pipeline, folder / ".env", registry_file(registry, Environment(folder)))
        self._files = [each for each in files if each]
        before_reading = self.stamps()
        self._may_be_empty = True
        self.config = self.read()
        """The last good settings. Read it anew for each request."""
        self.stamps_at_start = self.stamps() | before_reading
        self.calls = _callers_scope(self.config)
        self.service = self.calls.service
        self.admission = Admission(self.service)
        self.health = HealthMonitor(self.service)
        self._may_be_empty = not self.config.settings.endpoints  # An edit that loses them all is a bad one.
        self.runtime = ManagedModel(self)
        self.tasks = Tasks(self.config)
        self.started = time.monotonic()
        self.key = self.config.environment.get(KEY_VARIABLE)
        self.reload_error: str | None = None
        self.open_requests = 0
        self.held_bytes = 0
        self.is_draining = False

    def read(self) -> Config:
        included: list[Path] = []
        try:
            config = read_config(
                self._pipeline, self._registry, may_have_none=self._may_be_empty, included=included
            )
        finally:  # A file at fault is watched too, so that mending it takes effect.
            self._files = list(dict.fromkeys([*self._files, *included]))
        config.document.raise_problems()
        return config

    def adopt(self, config: Config) -> None:
        self.service.stages.prepare_dialects(config.settings.endpoints)
        self.config, self.tasks = config, Tasks(config)
        self.key = config.environment.get(KEY_VARIABLE) or self.key  # An edit never opens the gateway.
        self.runtime.adopt_file()

    def stamps(self) -> dict[Path, object]:
        """These change when a file that the settings come from does."""
        return {each: stamp_of(each) for each in self._files}

    def scrub(self, text: str) -> str:
        return self.config.settings.scrub(scrubbed_as_logged(text))


HOST = web.AppKey("host", Host)


def _callers_scope(config: Config) -> CallScope:
    # Else grouping by model or prefix could starve a caller, and the first long reply would hold up all.
    fair = {"max_wait": limits.GATEWAY_MAX_WAIT_SECONDS, "start_at": 16}
    choice = config.stages.get("semaphore", StageChoice())
    options = {**fair, **choice.options} if choice.uses == DEFAULT else choice.options
    stages = config.stages | {"semaphore": replace(choice, options=options, builtin_options=fair)}
    ceilings = config.document.data.get("budget")
    budget = Budget(convert(ceilings, Ceilings, strict=False)) if ceilings else None
    return CallScope(ModelService(config.settings, stages, config.plugins), budget=budget)


async def keep_current(host: Host) -> None:
    first, taken = host.config, host.stamps_at_start
    seen = taken
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        before, seen = seen, host.stamps()
        if seen == before != taken:  # A file that is still changing may be half written.
            taken = seen
            await _reload(host, first)


async def _reload(host: Host, first: Config) -> None:
    try:
        config = await asyncio.to_thread(host.read)
        host.adopt(config)
    except Exception as error:
        host.reload_error = host.scrub(str(error) if isinstance(error, ForgeError) else repr(error))
        log.error("The edit is not used, and the last good settings stay: %s", host.reload_error)
        return
    host.reload_error = None
    fixed = [key for key in _FIXED_AT_START if config.document.data.get(key) != first.document.data.get(key)]
    if config.environment.get(KEY_VARIABLE) != host.key:
        fixed.append(KEY_VARIABLE)
    if fixed:
        log.warning("restart the gateway to apply the change to: %s", ", ".join(fixed))
    log.info("Reloaded %s", config.path or config.endpoints_from)
