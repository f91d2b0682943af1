"""Compares what a pipeline declares with what its servers say, and calls no model."""

import asyncio
import re
import shlex

from msgspec import Struct
from msgspec.structs import replace

from forge.call.service import ModelService
from forge.core.chat import Message, Request
from forge.core.errors import CallError, ErrorCode, UsageError, suggest
from forge.core.servers import ModelInfo, ServerInfo, Target
from forge.core.settings import Endpoint, ModelSettings, RuntimeSpec
from forge.pipeline.config import Config
from forge.runtime.library import find_model

_CHECK_URL = "Check the url: it is the server's base address, with or without /v1."


class Finding(Struct):
    endpoint: Endpoint
    health: str
    server: ServerInfo | None = None
    used: set[str] = set()
    """The ids of the listed models that the pipeline names."""
    fixes: list[str] = []

    @property
    def address(self) -> str:
        return self.endpoint.runtime.model if self.endpoint.runtime else self.endpoint.url


async def check_up(config: Config) -> tuple[list[Finding], list[str]]:
    """What was found of each endpoint, and the fixes that belong to no one of them."""
    findings: list[Finding] = []
    with config.document.at():
        async with ModelService(config.settings, config.stages, config.plugins) as service:
            findings = await asyncio.gather(*(_examine(each, service) for each in config.settings.endpoints))
    named = _named_models(config)
    for finding in findings:
        _compare(finding, named, config)
    try:
        config.document.raise_problems()
    except UsageError as error:
        return findings, [str(problem).replace("\n", ".") for problem in error.problems]
    return findings, [fix for name in named if (fix := _unserved(name, findings))]


async def _examine(endpoint: Endpoint, service: ModelService) -> Finding:
    if endpoint.runtime is not None:
        return _embedded(endpoint, endpoint.runtime)
    try:
        server = await service.stages.discovery.discover(endpoint)
        if server.models is None:
            model = endpoint.model or next(iter(endpoint.models or ()), "")
            return await _probe_chat_route(Target(endpoint, model, ModelSettings(), server, None), service)
    except CallError as error:
        return _failing(endpoint, error)
    return Finding(endpoint, "up", server)


def _embedded(endpoint: Endpoint, spec: RuntimeSpec) -> Finding:
    model = find_model(spec.model)
    vision = model.projector is not None if model else None
    info = ModelInfo(spec.model_name, loaded=False, window=spec.ctx_size, slots=spec.slots, vision=vision)
    server = ServerInfo("embedded llama.cpp", models=(info,))
    if model:
        return Finding(endpoint, "ready to start", server)
    fix = (
        f"The first run would download the model. To get it now: forge models pull {shlex.quote(spec.model)}"
    )
    return Finding(endpoint, "not downloaded", server, fixes=[fix])


async def _probe_chat_route(target: Target, service: ModelService) -> Finding:
    """Tells a gateway with no listing from a wrong URL, by how its chat route refuses an empty body."""
    endpoint, dialect = target.endpoint, service.stages.dialect(target.api)
    route = dialect.build(Request((Message("user", "?"),)), target)
    response = await service.http.fetch(endpoint, route.url, headers=route.headers, json={})
    is_page = "html" in response.headers.get("Content-Type", "")
    # Some servers look the model up first, and the empty body names none.
    wants_model = response.status == 404 and not is_page and re.search(rb"(?i)[\s\"]model\s", response.body)
    if response.status in (400, 422) or (response.status == 200 and not is_page) or wants_model:
        return Finding(endpoint, "up, but lists no models, so their names are unchecked", target.server)
    if response.status in (200, 404, 405, 501) or 300 <= response.status < 400:
        answer = "a web page" if response.status == 200 else f"HTTP {response.status}"
        fix = f"It lists no models, and {route.url} gives {answer}. {_CHECK_URL}"
        return Finding(endpoint, "no model server here", fixes=[fix])
    # Scrubbed before the dialect shortens it, which could leave half a key.
    body = service.settings.scrub(response.body.decode(errors="replace")).encode()
    raise dialect.classify(replace(response, body=body), target)


def _failing(endpoint: Endpoint, error: CallError) -> Finding:
    if error.code is ErrorCode.AUTH and endpoint.key_command and error.status is None:
        health, advice = "has no key", "Run its api_key_command yourself, and sign in if it asks."
    elif error.code is ErrorCode.AUTH and (endpoint.api_key or endpoint.headers):
        health, advice = "key refused", "Check that the key is current and is for this server."
    elif error.code is ErrorCode.AUTH:
        health, advice = "needs a key", "Give the endpoint an api_key_env, or the registry an api_key."
    elif error.code in (ErrorCode.TRANSPORT, ErrorCode.TIMEOUT):
        health, advice = "down", "Start the server, or correct the url's scheme, host and port."
    else:
        health, advice = "failing", "If it is still starting, try again; otherwise see its log."
    return Finding(endpoint, health, fixes=[f"{advice} ({error})"])


def _named_models(config: Config) -> list[str]:
    """Those named outside `endpoints`, less any that a template chooses."""
    askers = [config.section("defaults"), *config.section("steps").values()]
    askers += [keys for phase in config.of_later_phases() for keys in phase.section("steps").values()]
    names = [*(keys.get("model") for keys in askers), *config.section("routes").values()]
    for name, model in config.settings.models.items():
        names += [*model.fallback, *model.on_overflow, *([] if config.endpoints_from else [name])]
    return list(dict.fromkeys(name for name in names if isinstance(name, str) and "{" not in name))


def _compare(finding: Finding, named: list[str], config: Config) -> None:
    endpoint, server = finding.endpoint, finding.server
    if server is None or server.models is None:
        return
    declared = endpoint.models or ([endpoint.model] if endpoint.model else [])
    for name in dict.fromkeys([*declared, *(() if endpoint.models else named)]):
        if info := server.find(name):
            finding.used.add(info.id)
            if fix := _window_fix(Target(endpoint, name, config.settings.model(name), server, info), info):
                finding.fixes.append(fix)
        elif name in declared:
            finding.fixes.append(f"It does not list '{name}'. {_how_to_get(name, [server])}")


def _window_fix(target: Target, info: ModelInfo) -> str | None:
    declared = target.settings.context_window or 0
    claim = f"The context_window of '{target.model}' is {declared:,}"
    if info.max_window and declared > info.max_window:
        return f"{claim}, but the model takes at most {info.max_window:,}. Lower it."
    # Ollama's own dialect asks for the declared window with each call.
    if info.window and declared > info.window and target.api != "ollama":
        return f"{claim}, but it is served with {info.window:,}. Lower it, or load the model with more."
    return None


def _unserved(name: str, findings: list[Finding]) -> str | None:
    servers = []
    for finding in findings:
        endpoint, server = finding.endpoint, finding.server
        if name == endpoint.model or name in (endpoint.models or ()):
            return None
        if endpoint.models is None:
            if server is None or server.models is None or server.find(name):
                return None
            servers.append(server)
    return f"No endpoint serves '{name}'. {_how_to_get(name, servers)}"


def _how_to_get(name: str, servers: list[ServerInfo]) -> str:
    if not servers:
        return "Add it to an endpoint's models."
    names = [model.id.removesuffix(":latest") for server in servers for model in server.models or ()]
    pull = (
        f"To get it: ollama pull {shlex.quote(name)}"
        if any(each.kind == "ollama" for each in servers)
        else ""
    )
    return f"{suggest(name, names, 'models')} {pull}"
