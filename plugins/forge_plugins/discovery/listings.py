"""Reads each kind of server's listing of its models."""

import asyncio
import hashlib
import re
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import quote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from forge import Endpoint, ErrorCode, ModelInfo, ServerInfo
from forge.dialects import anthropic_url, api_url, is_azure
from forge_plugins.discovery.probes import (
    ProbeClient,
    ProbeReply,
    dig,
    entries,
    flag,
    other_names,
    size,
    takes_images,
    text,
    words,
)

# `/v1/models`, with what vLLM, OpenRouter and Anthropic add to it.

_HOSTED = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
    "openrouter.ai": "openrouter",
    "api.cerebras.ai": "generic",
    "api.deepseek.com": "deepseek",
    "api.fireworks.ai": "generic",
    "api.groq.com": "generic",
    "api.mistral.ai": "mistral",
    "api.together.xyz": "generic",
    "api.x.ai": "generic",
}
_ANTHROPIC_CAPABILITIES = {
    "thinking": ("thinking", "types", "enabled"),
    "adaptive-thinking": ("thinking", "types", "adaptive"),
    "effort": ("effort",),
    "structured-outputs": ("structured_outputs",),
}
_MOST_PAGES = 50
_BAD_KEY = re.compile(r"(invalid|incorrect|missing|provide|no)\b.{0,20}(key|token)|key.{0,30}required", re.I)
_RESTRICTED_KEY = re.compile(r"scope|permission|not allowed", re.I)


def hosted_kind(endpoint: Endpoint) -> str | None:
    """The kind of a service that its address gives away."""
    if is_azure(endpoint.url):
        return "azure"
    host = f".{urlsplit(endpoint.url).hostname}"
    return next((kind for domain, kind in _HOSTED.items() if host.endswith(f".{domain}")), None)


class Listing:
    def __init__(self, client: ProbeClient) -> None:
        self._kind = hosted_kind(client.endpoint) or "generic"
        speaks_anthropic = self._kind == "anthropic" or client.endpoint.api == "anthropic"
        self._client = replace(client, api="anthropic") if speaks_anthropic else client
        self._url = api_url(client.endpoint, "models")
        self._paged_url = anthropic_url(client.endpoint, "models?limit=1000")

    async def fetch(self) -> tuple[ProbeReply, ServerInfo]:
        """The last answer, and what was learnt: no models if that answer was no listing."""
        answer = await self._first_page(self._client)
        if self._kind == "generic" and self._client.api != "anthropic" and _may_be_anthropic(answer):
            client = replace(self._client, api="anthropic")
            again = await self._first_page(client)
            # Other services copy the shape of Anthropic's errors, so only a listing settles it.
            if _is_anthropic_listing(again):
                self._client, answer = client, again
            elif again.inconclusive or refuses_key(again):
                answer = again
        if self._kind == "generic" and _is_anthropic_listing(answer):
            self._kind = "anthropic"
        listed = entries(answer.body, "data", "id")
        if self._kind == "anthropic":
            return await self._anthropic(answer, listed)
        if listed is None or self._kind == "azure":  # Azure lists its catalogue, not the deployments.
            return answer, ServerInfo(self._kind)
        is_vllm = "vllm" in owners(answer)
        models = tuple(_model(name, entry, is_vllm) for name, entry in listed.items())
        kind = "vllm" if is_vllm else self._kind
        return answer, ServerInfo(kind, models=models, listing_is_complete=is_vllm)

    async def _first_page(self, client: ProbeClient) -> ProbeReply:
        return await client.ask(self._paged_url if client.api == "anthropic" else self._url)

    async def _anthropic(
        self, answer: ProbeReply, page: dict[str, Any] | None
    ) -> tuple[ProbeReply, ServerInfo]:
        listed: dict[str, Any] = {}
        for _ in range(_MOST_PAGES):
            if page is None:
                return answer, ServerInfo("anthropic", "anthropic")
            listed |= page
            last = text(answer.body, "last_id")
            if not (last and flag(answer.body, "has_more")):
                break
            answer = await self._client.ask(f"{self._paged_url}&after_id={quote(last, safe='')}")
            page = entries(answer.body, "data", "id")
        models = tuple(_anthropic_model(name, entry) for name, entry in listed.items())
        return answer, ServerInfo("anthropic", "anthropic", models)


def owners(answer: ProbeReply) -> set[str]:
    listed = entries(answer.body, "data", "id") or {}
    return {owner for entry in listed.values() if (owner := text(entry, "owned_by"))}


def refuses_key(answer: ProbeReply) -> bool:
    """The key itself is bad. One that merely may not list models can still chat."""
    said = answer.complaint
    if answer.status != 401 or _RESTRICTED_KEY.search(said):
        return False
    return (
        bool(_BAD_KEY.search(said))
        or dig(answer.data, "error", "type") == "authentication_error"
        or dig(answer.data, "error", "code") == "invalid_api_key"
        or dig(answer.data, "error") == "Unauthorized"  # vLLM
    )


def is_too_large(answer: ProbeReply) -> bool:
    return answer.fault is not None and answer.fault.code is ErrorCode.SERVER


def _may_be_anthropic(answer: ProbeReply) -> bool:
    is_its_refusal = answer.status in (400, 401) and dig(answer.data, "type") == "error"
    return is_its_refusal or _is_anthropic_listing(answer)


def _is_anthropic_listing(answer: ProbeReply) -> bool:
    listed = entries(answer.body, "data", "id") or {}
    return any(dig(entry, "type") == "model" and "object" not in entry for entry in listed.values())


def _model(name: str, entry: Any, is_vllm: bool) -> ModelInfo:
    taken = words(entry, "supported_parameters")  # OpenRouter's.
    return ModelInfo(
        name,
        aliases=other_names(name, name.removeprefix("models/")),  # Gemini lists a prefix that is optional.
        window=size(entry, "max_model_len") or size(entry, "context_length") or size(entry, "context_window"),
        max_output=size(entry, "top_provider", "max_completion_tokens"),
        vision=takes_images(entry),
        weights=text(entry, "root") if is_vllm else None,
        capabilities=frozenset(taken) if taken else None,
    )


def _anthropic_model(name: str, entry: Any) -> ModelInfo:
    offered = dig(entry, "capabilities")
    capabilities = {
        ours for ours, path in _ANTHROPIC_CAPABILITIES.items() if flag(offered, *path, "supported")
    }
    if flag(offered, "thinking", "types", "disabled", "supported") is False:
        capabilities.add("always-thinks")
    undated = re.sub(r"-\d{8}$", "", name)
    return ModelInfo(
        name,
        aliases=other_names(name, undated),
        window=size(entry, "max_input_tokens"),
        max_output=size(entry, "max_tokens"),
        vision=flag(offered, "image_input", "supported"),
        capabilities=frozenset({"tools", *capabilities}) if offered else None,
    )


# llama-server, alone or as a router of several models.

READY_STATES = ("loaded", "sleeping")
"""A sleeping model wakes by itself, and the router refuses to load it again."""

_SAMPLES = 64
_SAMPLE_BYTES = 4096


async def read_llama(client: ProbeClient, props: ProbeReply) -> ServerInfo | None:
    is_router = dig(props.body, "role") == "router"
    if not is_router and dig(props.body, "default_generation_settings") is None:
        return None
    answer = await client.native("/v1/models")
    if answer.inconclusive:
        raise answer.error()
    listed = entries(answer.body, "data", "id")
    if listed is None:
        return ServerInfo("llama-server")
    if is_router or any(text(entry, "status", "value") for entry in listed.values()):
        models = await asyncio.gather(*(_routed_model(client, name, entry) for name, entry in listed.items()))
        return ServerInfo(
            "llama-router", models=tuple(models), listing_is_complete=True, loads_on_demand=True
        )
    models = [await _llama_model(client, name, entry, props.body) for name, entry in listed.items()]
    return ServerInfo("llama-server", models=tuple(models), listing_is_complete=True)


async def _llama_model(client: ProbeClient, name: str, entry: Any, props: Any) -> ModelInfo:
    path = text(props, "model_path") or name
    file = PureWindowsPath(path).name  # Splits at either kind of slash.
    described = f"{path} {size(entry, 'meta', 'n_params')} {size(entry, 'meta', 'size')}"
    model = ModelInfo(
        name,
        aliases=other_names(name, *(words(entry, "aliases") or ()), path, file, file.removesuffix(".gguf")),
        loaded=True,
        max_window=size(entry, "meta", "n_ctx_train"),
        weights=await _fingerprint(client, path) or described,
    )
    return _as_loaded(model, props)


async def _routed_model(client: ProbeClient, name: str, entry: Any) -> ModelInfo:
    # Only what the router shows in every state may identify the weights.
    arguments = dict(pairwise(words(entry, "status", "args") or ()))
    path = arguments.get("--model") or arguments.get("-m") or text(entry, "path")
    model = ModelInfo(
        name,
        aliases=other_names(name, *(words(entry, "aliases") or ())),
        loaded=text(entry, "status", "value") in READY_STATES,
        max_window=size(entry, "meta", "n_ctx_train"),
        vision=takes_images(entry),
        weights=(await _fingerprint(client, path) or path) if path else arguments.get("--hf-repo"),
    )
    if not model.loaded:
        return model
    props = await client.native(f"/props?model={quote(name, safe='')}&autoload=false")
    return _as_loaded(model, props.body)


def _as_loaded(model: ModelInfo, props: Any) -> ModelInfo:
    vision = flag(props, "modalities", "vision")
    signs = [flag(props, "chat_template_caps", each) for each in ("supports_tools", "supports_tool_calls")]
    return replace(
        model,
        window=size(props, "default_generation_settings", "n_ctx"),
        slots=size(props, "total_slots"),
        vision=model.vision if vision is None else vision,
        capabilities=None if signs[0] is None else frozenset({"tools"} if any(signs) else ()),
    )


async def _fingerprint(client: ProbeClient, path: str) -> str | None:
    """The server gives no digest, and a fine-tune saved over its base has the same name and size."""
    if not (client.endpoint.is_local and path.endswith(".gguf") and Path(path).is_absolute()):
        return None
    return await asyncio.to_thread(_sample_digest, Path(path))


def _sample_digest(path: Path) -> str | None:
    try:
        if not path.is_file():
            return None
        length = path.stat().st_size
        digest = hashlib.sha256(str(length).encode())
        with path.open("rb") as file:
            for index in range(_SAMPLES):
                file.seek(length * index // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return None
    return digest.hexdigest()


# LM Studio's own listings: v1 from version 0.4, v0 before it.


async def read_lmstudio_v1(client: ProbeClient, answer: ProbeReply) -> ServerInfo | None:
    listed = entries(answer.body, "models", "key")
    if listed is None:
        return None
    return _lmstudio_server([_v1_model(name, entry) for name, entry in listed.items()])


async def read_lmstudio_v0(client: ProbeClient, answer: ProbeReply) -> ServerInfo | None:
    listed = entries(answer.body, "data", "id")
    # A gateway that gives its one listing under any path has no `state`.
    if not listed or not all(text(entry, "state") for entry in listed.values()):
        return None
    return _lmstudio_server([_v0_model(name, entry) for name, entry in listed.items()])


def _lmstudio_server(models: list[ModelInfo]) -> ServerInfo:
    return ServerInfo("lmstudio", models=tuple(models), listing_is_complete=True, loads_on_demand=True)


def _v1_model(name: str, entry: Any) -> ModelInfo:
    instances = entries(entry, "loaded_instances", "id") or {}
    offered = dig(entry, "capabilities")
    able = {"tools": flag(offered, "trained_for_tool_use"), "thinking": dig(offered, "reasoning")}

    def least(setting: str) -> int | None:
        """Any instance may be the one that answers."""
        return min(filter(None, (size(each, "config", setting) for each in instances.values())), default=None)

    return ModelInfo(
        name,
        # Its API cannot load another of the `variants`, and would answer with the selected one.
        aliases=other_names(name, *instances, text(entry, "selected_variant")),
        loaded=bool(instances),
        window=least("context_length"),
        max_window=size(entry, "max_context_length"),
        vision=flag(offered, "vision"),
        slots=least("parallel"),
        weights=_weights(name, text(entry, "quantization", "name"), size(entry, "size_bytes")),
        capabilities=frozenset(each for each in able if able[each]) if offered else None,
    )


def _v0_model(name: str, entry: Any) -> ModelInfo:
    offered = words(entry, "capabilities")
    loaded = entry["state"] == "loaded"
    return ModelInfo(
        name,
        loaded=loaded,
        window=size(entry, "loaded_context_length") if loaded else None,
        max_window=size(entry, "max_context_length"),
        vision={"vlm": True, "llm": False}.get(text(entry, "type") or ""),
        weights=_weights(name, text(entry, "publisher"), text(entry, "quantization")),
        capabilities=frozenset({"tools"}) if offered and "tool_use" in offered else None,
    )


def _weights(*parts: str | int | None) -> str:
    return " ".join(str(part) for part in parts if part)


# Ollama's own listings: what it has, what is loaded, and what each model can do.

_SHOWN_AT_ONCE = 8
_CLOUD_NAME = r"(?i)[:-]cloud$"
"""Ollama passes these to its own service, whether or not they were pulled."""


class _Details(Struct, frozen=True):
    capabilities: tuple[str, ...] | None
    max_window: int | None


class OllamaReader:
    def __init__(self) -> None:
        self._shown: dict[str, _Details] = {}
        """By digest: `/api/show` reads the model's file, so each is asked about once."""
        self._showing = asyncio.Semaphore(_SHOWN_AT_ONCE)

    async def read(self, client: ProbeClient, tags: ProbeReply) -> ServerInfo | None:
        listed = entries(tags.body, "models", "name")
        if listed is None or dig(tags.body, "data") is not None:  # llama-server's imitation has `data`.
            return None
        running, details = await asyncio.gather(
            client.native("/api/ps"),
            asyncio.gather(*(self._details(client, name, entry) for name, entry in listed.items())),
        )
        loaded = entries(running.body, "models", "name")
        models = tuple(
            _ollama_model(name, entry, shown, loaded)
            for (name, entry), shown in zip(listed.items(), details, strict=True)
        )
        return ServerInfo(
            "ollama", "ollama", models, listing_is_complete=True, loads_on_demand=True, unlisted=_CLOUD_NAME
        )

    async def _details(self, client: ProbeClient, name: str, entry: Any) -> _Details:
        listed = _Details(words(entry, "capabilities"), size(entry, "details", "context_length"))
        if listed.capabilities and listed.max_window:
            return listed
        key = f"{name} {text(entry, 'digest')}"
        if key not in self._shown:
            async with self._showing:
                answer = await client.native("/api/show", {"model": name})
            if answer.inconclusive:
                return listed
            facts = dig(answer.body, "model_info")
            trained = size(facts, f"{text(facts, 'general.architecture')}.context_length")
            capabilities = words(answer.body, "capabilities") or listed.capabilities
            self._shown[key] = _Details(capabilities, trained or listed.max_window)
        return self._shown[key]


def _ollama_model(name: str, entry: Any, details: _Details, loaded: dict[str, Any] | None) -> ModelInfo:
    short = name.removesuffix(":latest")
    is_remote = text(entry, "remote_host") is not None
    running = dig(loaded, name)
    return ModelInfo(
        name,
        aliases=other_names(name, short, name.lower(), short.lower()),
        loaded=None if loaded is None or is_remote else running is not None,
        window=size(running, "context_length"),
        max_window=details.max_window,
        vision="vision" in details.capabilities if details.capabilities else None,
        weights=text(entry, "digest"),
        capabilities=frozenset(details.capabilities) if details.capabilities else None,
    )
