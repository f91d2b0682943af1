"""The managed model as an endpoint: the file's first `runtime:`, or one more, under the saved settings."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from forge.core import limits
from forge.core.errors import CallError, Problem, UsageError
from forge.core.settings import Endpoint, RuntimeSpec, Settings
from forge.pipeline.endpoints import endpoint_from
from forge.runtime import check_runtime
from forge.runtime.header import Kind, kind_of, purpose_of
from forge.runtime.library import ModelFolder, find_model
from forge.runtime.manager import Manager
from forge.runtime.saved import Mode, RuntimeSettings, SavedRuntime, load, save
from forge.runtime.server import Status

if TYPE_CHECKING:
    from forge.serve.host import Host


class ManagedModel:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._path = host.config.store_folder / "runtime.json"
        self._saved = load(self._path, SavedRuntime)
        self._embedded = host.service.servers.embedded
        self._in_use: dict[RuntimeSpec, Endpoint] = {}
        self._remote_answered = False
        # A swap lets breakers that opened while the model was down try it again at once.
        self.manager = Manager(on_ready=lambda: host.service.swap(host.config.settings))
        self.endpoint: Endpoint | None = None
        self._fault: str | None = None
        self.adopt_file()

    def adopt_file(self) -> None:
        """Call this whenever the host has a new config. It gives the service the resulting settings."""
        self._file: Settings = self._host.config.settings
        self._declared = next((each for each in self._file.endpoints if each.runtime), None)
        try:
            self._publish(self._endpoint_for(self.settings))
        except UsageError as error:
            self._publish(None)
            self._fault = str(error)

    @property
    def settings(self) -> RuntimeSettings:
        return self._current.settings

    def model_of(self, mode: Mode) -> str | None:
        """Each mode keeps its own."""
        return self.settings.model if mode == self.settings.mode else self._current.other_model

    @property
    def _current(self) -> SavedRuntime:
        return self._saved if self._saved.replaces == self._file_spec else SavedRuntime()

    @property
    def _file_spec(self) -> RuntimeSpec | None:
        return self._declared.runtime if self._declared else None

    def change(self, settings: RuntimeSettings) -> None:
        """Settings that are refused change nothing."""
        _check_address(settings.address)
        endpoint = self._endpoint_for(settings)
        if endpoint and endpoint.runtime and endpoint.runtime not in self._in_use:
            _check_header(endpoint.runtime)
        self._save(settings, self.model_of("local" if settings.mode == "remote" else "remote"))
        self._publish(endpoint)

    def _save(self, settings: RuntimeSettings, other_model: str | None) -> None:
        saved = SavedRuntime(settings=settings, other_model=other_model, replaces=self._file_spec)
        save(self._path, saved)
        self._saved = saved

    def _review(self) -> None:
        """A missing model may be back, and one that has just arrived may prove to be no chat model."""
        with suppress(UsageError):
            spec = self.endpoint.runtime if self.endpoint and self.endpoint.model else None
            if self._fault or (spec and not self._declared and _kind(spec) in ("embed", "rerank")):
                self._publish(self._endpoint_for(self.settings))

    def require_local(self) -> Manager:
        self._review()
        if self.settings.mode == "remote":
            raise UsageError("forge does not start or stop a remote server")
        if self.manager.server is None:
            raise UsageError(self._fault or "no model is chosen; pull one and choose it first")
        return self.manager

    def remove(self, wanted: str) -> None:
        library = ModelFolder()
        model = library.find(wanted)
        path = (library.folder / model.id).resolve()
        users = [
            spec for spec in self._in_use if (got := find_model(spec.model)) and got.path.resolve() == path
        ]
        if any(self._embedded(spec).status not in ("stopped", "error") for spec in users):
            raise UsageError(f"{model.name} is in use; stop it or swap to another model first")
        library.remove(model)
        if self.endpoint and self.endpoint.runtime in users and self.settings.model:
            self.change(replace(self.settings, model=None))
        elif self.settings.mode == "remote" and self.model_of("local") in (model.id, model.reference):
            self._save(self.settings, None)

    async def condition(self) -> tuple[Status | Literal["checking"], str | None]:
        """The status, and what is wrong now. It does not wait for a slow server."""
        self._review()
        if self._fault:
            return "error", self._fault
        if self.endpoint is None or self.endpoint.runtime:
            return self.manager.status, self.manager.server.last_error if self.manager.server else None
        now = await self._host.health.condition(self.endpoint)
        if now.fault and now.health != "busy":
            return "degraded" if self._remote_answered and now.server is None else "error", now.fault
        if fault := next((each.fault for each in now.models.values() if each.fault), None):
            return "degraded", str(fault)
        if now.health == "checking":
            return "checking", None
        if now.health == "unproven":
            return "degraded", "the remote server answers, but gives no list of models"
        self._remote_answered = True
        return "ready", None

    def _endpoint_for(self, settings: RuntimeSettings) -> Endpoint | None:
        others = [each for each in self._file.endpoints if each is not self._declared]
        base = self._declared or _added_to(others)
        if settings.mode == "remote":
            if not settings.address or not settings.model:
                raise UsageError("a remote runtime needs an address and a model")
            if not settings.model.isprintable() or len(settings.model) > limits.MODEL_NAME_CHARS:
                raise UsageError(f"a model's name has at most {limits.MODEL_NAME_CHARS} printable characters")
            _check_address(settings.address)
            # Built from nothing, so that no key or header of the file's can follow a new address.
            config = self._host.config
            endpoint = endpoint_from(base.id, {"url": settings.address}, config.folder, config.environment)
            endpoint, name = replace(endpoint, priority=base.priority), settings.model
        elif spec := _spec_for(settings, self._file_spec):
            endpoint, name = replace(base, runtime=spec), spec.model_name
        else:
            return None
        is_declared = settings.mode == "local" and settings.model is None
        for other in others:
            if not is_declared and name in (other.model, *(other.models or ())):
                raise UsageError(f"the endpoint '{other.id}' already serves a model named '{name}'")
        # An added model answers only by name where the file has a default, and never as its fallback.
        can_chat = endpoint.runtime is None or _kind(endpoint.runtime) in ("chat", None)
        is_default = self._declared is not None or (can_chat and not any(other.model for other in others))
        return replace(endpoint, model=name if is_default else None, models=(name,))

    def _publish(self, endpoint: Endpoint | None) -> None:
        self._remote_answered &= endpoint == self.endpoint
        self.endpoint, self._fault = endpoint, None
        self._host.health.must_list = endpoint
        listed = [*self._file.endpoints, *([] if self._declared else [None])]
        placed = (endpoint if each is self._declared else each for each in listed)
        settings = replace(self._file, endpoints=tuple(filter(None, placed)))
        self._host.config.settings = settings
        self._host.service.swap(settings)
        before, self._in_use = self._in_use, {e.runtime: e for e in settings.endpoints if e.runtime}
        for spec in self._in_use.keys() - before.keys():
            self._embedded(spec).refusal = None
        for spec in before.keys() - self._in_use.keys():
            self.manager.retire(self._embedded(spec), self._busy_test(before[spec]))
        self.manager.choose(self._embedded(endpoint.runtime) if endpoint and endpoint.runtime else None)

    def _busy_test(self, endpoint: Endpoint) -> Callable[[], bool]:
        return lambda: self._host.service.status(endpoint).in_flight > 0


def _added_to(others: list[Endpoint]) -> Endpoint:
    name = "local"
    while any(each.id == name for each in others):
        name += "-runtime"
    return Endpoint(name, "", priority=max((each.priority + 1 for each in others), default=0))


def _spec_for(settings: RuntimeSettings, declared: RuntimeSpec | None) -> RuntimeSpec | None:
    spec = declared
    if (source := settings.model) is not None:
        if not source.startswith("hf:"):
            library = ModelFolder()
            source = library.source(library.find(source))
        spec = replace(declared, model=source) if declared else RuntimeSpec(source)
        check_runtime(spec)
    if spec is None:
        return None
    layers = spec.gpu_layers if settings.gpu_layers is None else settings.gpu_layers
    return replace(spec, ctx_size=settings.ctx_size or spec.ctx_size, gpu_layers=layers)


def _kind(spec: RuntimeSpec) -> Kind | None:
    return kind_of(model.path) if (model := find_model(spec.model)) else None


def _check_header(spec: RuntimeSpec) -> None:
    """So that a file that is plainly broken never puts a good model out of service."""
    try:
        if (model := find_model(spec.model)) and kind_of(model.path) is None:
            purpose_of(model.path)  # It raises the cause.
    except CallError as error:
        raise UsageError(error.message) from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def _check_address(address: str | None) -> None:
    if address and any(mark in address for mark in "@?#"):
        hint = "A server that needs a key belongs in the file's endpoints."
        raise UsageError(Problem("the address may hold no user name, password or query", hint=hint))
