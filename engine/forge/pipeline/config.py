"""The part of a pipeline file that governs calls, and the files that it names."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from forge.core import limits
from forge.core.compression import PackingWriter, UnpackingReader, compression_suffix, format_of
from forge.core.errors import Problem, UsageError, suggest
from forge.core.formats import Reader, Source, Writer
from forge.core.settings import DEFAULT, Endpoint, McpServer, Settings, StageChoice
from forge.core.text import keep_secret
from forge.pipeline.document import Document, check_shape, parse_file
from forge.pipeline.endpoints import endpoint_from, is_app, model_from, registry_endpoints, secrets_of
from forge.pipeline.environment import Environment
from forge.pipeline.include import File, merge_includes
from forge.pipeline.mcp import server_from
from forge.pipeline.tables import Table
from forge.plugins import Plugins, setting_up

BUILTIN_PRESETS: dict[str, dict[str, Any]] = {
    name: dict(
        zip(("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty"), row, strict=True)
    )
    for name, row in {
        "code": (0.2, 0.95, 40, 0, 0),
        "chat": (0.7, 0.9, 50, 0, 0),
        "creative": (1.0, 0.95, 80, 0.1, 0.1),
        "precise": (0.1, 0.8, 20, 0, 0),
    }.items()
}


class Config(Struct):
    path: Path | None
    folder: Path
    document: Document
    environment: Environment
    plugins: Plugins
    settings: Settings
    endpoints_from: str | None
    """Where the endpoints came from, if not from the file."""
    is_offline: bool = False
    """It was read without its endpoints and variables."""
    revisions: dict[str, str] = {}
    """Each step's `revision` as it is written, and with its variables filled in."""
    included: list[Path] = []
    """The files that it includes, at any depth, and the `.env` that may be beside each."""
    tables: dict[bytes, Table] = {}
    """Those that its steps read, by key."""
    written_endpoints: dict[str, Any] = {}
    """Those of the file and its includes, with their variables not filled in."""

    def section(self, key: str) -> dict[str, Any]:
        """The entries of a top-level mapping whose shape is right."""
        return _sound_entries(self.document, key)

    @property
    def allows_partial_documents(self) -> bool:
        return self.document.data.get("allow_partial_documents") is True

    def of_later_phases(self) -> list[Config]:
        count = len(then) if isinstance(then := self.document.data.get("then"), list) else 0
        return [replace(self, document=self.document.of_phase(index)) for index in range(count)]

    @property
    def presets(self) -> dict[str, dict[str, Any]]:
        return BUILTIN_PRESETS | self.section("presets")

    @property
    def store_folder(self) -> Path:
        return self.environment.store_folder(self.folder)

    @property
    def stages(self) -> dict[str, StageChoice]:
        choices = {}
        for stage, given in {"metrics": {}, **self.section("stages")}.items():
            keys: dict[str, Any] = {"uses": given} if isinstance(given, str) else given
            shared = self.section("metrics") if stage == "metrics" else {}
            line = self.document.line(("stages", stage, "with") if given else ("metrics",))
            options = shared | keys.get("with", {})
            choices[stage] = StageChoice(keys.get("uses", DEFAULT), options, shared, self.document.name, line)
        return choices


def read_config(
    path: Path | None,
    registry: Path | None = None,
    *,
    needs_endpoints: bool = True,
    may_have_none: bool = False,
    host: Settings | None = None,
    offline: bool = False,
    included: list[Path] | None = None,
) -> Config:
    """A file with no endpoints takes its host's, or else the registry's. Problems stay in the document.

    `offline` is for work that calls no model: it reads no endpoint, so it needs no key or variable.
    `included` receives what `Config.included` holds, even if reading fails.
    """
    folder = path.parent if path else Path()
    document = _parse(path) if path else Document("", {}, {})
    environment = Environment(folder)
    included = [] if included is None else included
    unread = ("endpoints", "models") if offline else ("endpoints",) if registry is not None else ()
    homes = merge_includes(File(folder, document, environment), unread, included, keeps_apps=not offline)
    if offline:
        host = Settings((Endpoint("offline", "", model="offline"),))
    if "mcp" in document.data and not offline:
        document.data["mcp"] = environment.expand(document.data["mcp"], ("mcp",), document)
    check_shape(document, "pipeline")

    endpoints: list[Endpoint] = []
    apps: list[Endpoint] = []
    source = None
    for id, keys in _sound_entries(document, "endpoints").items():
        with document.at("endpoints", id):
            (apps if is_app(keys) else endpoints).append(
                endpoint_from(id, keys, homes[id].folder, homes[id].environment)
            )
    models = {}
    for name, keys in _sound_entries(document, "models").items():
        with document.at("models", name, "price"):
            models[name] = model_from(keys)
    mcp = {}
    for name, keys in _sound_entries(document, "mcp").items():
        with document.at("mcp", name):
            mcp[name] = McpServer(name) if offline else server_from(name, keys, folder, environment)
    has_only_apps = bool(apps) and not endpoints and document.is_sound("endpoints")
    names_no_server = has_only_apps or "endpoints" not in document.data
    if names_no_server and host is not None:
        endpoints, source, models = list(host.endpoints), "its host", host.models | models
        environment.secrets.update(host.secrets)
    elif names_no_server and (needs_endpoints or _asks_models(document.data)):
        with document.at("endpoints"):
            endpoints, source = registry_endpoints(registry, environment, may_be_none=may_have_none)
    max_outage = document.data.get("max_outage", 120) if document.is_sound("max_outage") else 0
    settings = Settings(tuple(endpoints), models, max_outage, secrets_of(environment), tuple(apps), mcp)
    keep_secret(settings.secrets)  # Before any plugin's code can log a key.
    if not document.is_sound("plugins"):
        document.raise_problems()
    plugins = None
    with document.at("plugins"):
        plugins = Plugins(document.data.get("plugins", ()), folder)
    if plugins is None:
        document.raise_problems()
        raise AssertionError("a plugin that did not load has left a problem")
    config = Config(
        path, folder, document, environment, plugins, settings, source, offline, included=included
    )
    config.written_endpoints = {id: home.written for id, home in homes.items()}
    _check_names(config)
    return config


def _parse(path: Path) -> Document:
    document = parse_file(path)
    if not isinstance(document.data, dict):
        hint = "A pipeline is a mapping with 'endpoints' and 'steps'. 'forge init' writes one."
        raise UsageError(Problem("this is not a pipeline", str(path), 1, hint))
    return document


def _sound_entries(document: Document, key: str) -> dict[str, Any]:
    entries = document.data.get(key)
    if not isinstance(entries, dict):
        return {}
    return {name: value for name, value in entries.items() if document.is_sound(key, name)}


def _asks_models(data: dict[str, Any]) -> bool:
    steps, later = data.get("steps"), data.get("then")
    if isinstance(later, list) and any(isinstance(each, dict) and _asks_models(each) for each in later):
        return True
    return isinstance(steps, dict) and any(map(_may_ask_a_model, steps.values()))


def _may_ask_a_model(step: Any) -> bool:
    if not isinstance(step, dict) or step.keys() & {"value", "read"}:
        return False
    if step.get("uses") == "retrieve":
        options = step.get("with")
        return "model" in step or (isinstance(options, dict) and "rerank" in options)
    return step.get("uses") not in ("python", "http")


def _check_names(config: Config) -> None:
    document = config.document
    for stage, choice in config.stages.items():
        if choice.uses != DEFAULT:
            with document.at("stages", stage):
                config.plugins.find(stage, choice.uses, f"{stage} stage")
    for endpoint in config.settings.endpoints:
        if endpoint.api is not None:
            with document.at("endpoints", endpoint.id, "api"):
                config.plugins.find("translation", endpoint.api, "api")
    for name, model in config.settings.models.items():
        for key, others in (("fallback", model.fallback), ("on_overflow", model.on_overflow)):
            for other in others:
                with document.at("models", name, key):
                    check_served(other, config)
        if config.endpoints_from is None:
            with document.at("models", name):
                check_served(name, config)
    for level, model_name in config.section("routes").items():
        with document.at("routes", level):
            check_served(model_name, config)


def check_served(model: str, config: Config) -> None:
    endpoints = config.settings.endpoints
    if not config.document.is_sound("endpoints") or any(each.models is None for each in endpoints):
        return
    served = dict.fromkeys(name for each in endpoints for name in each.models or ())
    if endpoints and model not in served:
        raise UsageError(Problem(f"no endpoint serves '{model}'", hint=suggest(model, served, "models")))


def _format_of(path: Path) -> str:
    if not format_of(path):
        raise UsageError(
            Problem(f"{path} has no extension to tell its format", hint="Name it like rows.jsonl.")
        )
    return format_of(path)


def reader_for(path: Path, plugins: Plugins, format: str | None = None) -> UnpackingReader:
    format = format.lower() if format else _format_of(path)
    with setting_up(f"the {format} reader"):
        reader: Reader = plugins.find("readers", format, "input format")()
    return UnpackingReader(reader)


def writer_for(path: Path, plugins: Plugins) -> Writer:
    format = _format_of(path)
    with setting_up(f"the {format} writer"):
        writer: Writer = plugins.find("writers", format, "output format")()
    if not (packing := compression_suffix(path)):
        return writer
    if format in ("xlsx", "parquet"):
        raise UsageError(
            Problem(f"{path}: {format} is compressed already", hint=f"Take {packing} off the name.")
        )
    return PackingWriter(writer, packing)


def check_exists(path: Path) -> None:
    # Unlike Path's, these answer for a name that no file could have.
    if (is_folder := os.path.isdir(path)) or not os.path.exists(path):
        hint = f"For a row for each file in it, use a glob such as {path}/*.txt." if is_folder else None
        raise UsageError(Problem(f"there is no file {path}", hint=hint))


class Stamp(NamedTuple):
    """Differs once a file has been edited or replaced."""

    inode: int
    size: int
    modified: int
    changed: int


def stamp_of(path: Path) -> Stamp | None:
    try:
        facts = path.stat()
    except OSError:
        return None
    return Stamp(facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)


def load_file(name: str, config: Config) -> Any:
    path = config.plugins.locate(name)
    check_exists(path)
    if path.stat().st_size > limits.SMALL_FILE_BYTES:
        raise UsageError(f"{path} is larger than {limits.SMALL_FILE_BYTES // limits.MB} MB")
    return reader_for(path, config.plugins).load(
        Source(path, str(path), allow_partial=config.allows_partial_documents)
    )
