"""What only the gateway's clients send, such as `Request.extras`: which servers take it, and in what form."""

from collections.abc import Callable, Collection, Mapping
from operator import not_
from typing import Any

from msgspec import Struct

from forge import CallError, Document, ErrorCode, Request, Target
from forge_plugins.dialects import prompting
from forge_plugins.dialects.learning import Refused


class _Place(Struct, frozen=True):
    """Where a field goes in one API's body."""

    api: str
    kinds: Collection[str] | None = None
    """The kinds of server that act on it; None for all. Others would refuse it, or ignore it unseen."""
    path: str | None = None
    """Keys joined by dots. By default it is the field's own name."""
    convert: Callable[[Any], Any] | None = None
    """Gives None for a value that this API has no form for."""


def _only_thinking(kwargs: Mapping[str, Any]) -> bool | None:
    switch = kwargs.get("enable_thinking")
    return switch if len(kwargs) == 1 and isinstance(switch, bool) else None


_OPENAI = ("openai", "azure")
_ROUTERS = ("openrouter", "generic")
_ENGINES = ("llama-server", "llama-router", "vllm")
_ON_OPENAI = _Place("openai", _OPENAI), _Place("responses", _OPENAI)
_ON_ANTHROPIC = (_Place("anthropic", ("anthropic",)),)

_PLACES: dict[str, tuple[_Place, ...]] = {
    "parallel_tool_calls": (
        _Place("openai", (*_OPENAI, *_ROUTERS, *_ENGINES)),
        _Place("responses"),
        _Place("anthropic", ("anthropic",), "tool_choice.disable_parallel_tool_use", not_),
    ),
    "logit_bias": (_Place("openai", (*_OPENAI, *_ROUTERS, *_ENGINES, "lmstudio")),),
    "min_p": (_Place("openai", (*_ROUTERS, *_ENGINES)), _Place("ollama", None, "options.min_p")),
    "chat_template_kwargs": (
        _Place("openai", ("generic", *_ENGINES)),
        _Place("ollama", None, "think", _only_thinking),
    ),
    "reasoning_effort": (
        _Place("openai", (*_OPENAI, "generic", "vllm")),
        _Place("openai", ("openrouter",), "reasoning.effort"),
        _Place("responses", None, "reasoning.effort"),
        _Place("anthropic", ("anthropic",), "output_config.effort"),
    ),
    "verbosity": (_Place("openai", (*_OPENAI, *_ROUTERS)), _Place("responses", _OPENAI, "text.verbosity")),
    "inference_geo": _ON_ANTHROPIC,
    "user": (*_ON_OPENAI, _Place("anthropic", ("anthropic",), "metadata.user_id")),
    "service_tier": (
        *_ON_OPENAI,
        _Place("anthropic", ("anthropic",), None, {"default": "standard_only"}.get),
    ),
    **dict.fromkeys(("store", "metadata", "prediction"), (_Place("openai", _OPENAI),)),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key", "prompt_cache_retention"), _ON_OPENAI),
    "prompt_cache_options": _ON_OPENAI,
}


def with_extras(
    body: dict[str, Any], request: Request, target: Target, api: str, refused: Refused
) -> dict[str, Any]:
    """`body` with the request's `extras` and then its `extra_body`. Raises for an extra that cannot go."""
    for field, value in request.extras.items() if request.extras else ():
        if field in request.optional and ("extra", field) in refused:
            continue
        if placed := _placed(field, value, target, api):
            body = prompting.merged(body, placed)
        elif field not in request.optional:
            reason = f"{target.endpoint.id} ({target.server.kind}, api: {api}) has no such setting"
            raise CallError(ErrorCode.INVALID_REQUEST, f"'{field}' cannot be sent: {reason}")
    return prompting.merged(body, request.extra_body)


def _placed(field: str, value: Any, target: Target, api: str) -> dict[str, Any] | None:
    for place in _PLACES.get(field, ()):
        if place.api == api and (place.kinds is None or target.server.kind in place.kinds):
            if place.convert and (value := place.convert(value)) is None:
                return None
            for key in reversed((place.path or field).split(".")):
                value = {key: value}
            return dict(value)
    return None


_READ_DOCUMENTS = (*_OPENAI, *_ROUTERS, "anthropic")


def check_documents(request: Request, target: Target, api: str) -> None:
    """Raises for a PDF that the server would refuse, or would drop and answer without."""
    for message in request.messages:
        if message.documents and (api == "ollama" or target.server.kind not in _READ_DOCUMENTS):
            lack = f"{target.model} on {target.endpoint.id} takes no PDF document; send its text"
            raise CallError(ErrorCode.UNSUPPORTED_CONTENT, lack)


def file_of(document: Document) -> dict[str, str]:
    """In OpenAI's form, which needs a name."""
    return {"filename": document.name or "document.pdf", "file_data": prompting.data_url(document)}
