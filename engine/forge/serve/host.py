"""What every request shares: the file's settings and the one model service."""

import time
from pathlib import Path

from aiohttp import web

from forge.core.text import scrubbed_as_logged
from forge.pipeline.config import Config, read_config
from forge.pipeline.endpoints import registry_file
from forge.pipeline.environment import Environment
from forge.runs.tasks import Tasks
from forge.serve.admission import Admission, callers_scope
from forge.serve.managed import ManagedModel

KEY_VARIABLE = "FORGE_API_KEY"


class Host:
    def __init__(self, pipeline: Path | None, registry: Path | None) -> None:
        self._pipeline, self._registry = pipeline, registry
        folder = pipeline.parent if pipeline else Path()
        files = (pipeline, folder / ".env", registry_file(registry, Environment(folder)))
        self._files = [each for each in files if each]
        self.stamps_at_start = self.stamps()
        self._may_be_empty = True
        self.config = self.read()
        """The last good settings. Read it anew for each request."""
        self.calls = callers_scope(self.config)
        self.service = self.calls.service
        self.admission = Admission(self.service)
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
        config = read_config(self._pipeline, self._registry, may_have_none=self._may_be_empty)
        config.document.raise_problems()
        return config

    def adopt(self, config: Config) -> None:
        self.service.stages.prepare_dialects(config.settings.endpoints)
        self.config, self.tasks = config, Tasks(config)
        self.key = config.environment.get(KEY_VARIABLE) or self.key  # An edit never opens the gateway.
        self.runtime.adopt_file()

    def stamps(self) -> list[object]:
        """These change when a file that the settings come from does."""
        return [_stamp(each) for each in self._files]

    def scrub(self, text: str) -> str:
        return self.config.settings.scrub(scrubbed_as_logged(text))


def _stamp(path: Path) -> object:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


HOST = web.AppKey("host", Host)
