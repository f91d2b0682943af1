"""OpenAI's chat completions, and the servers that imitate them: the dialect and its requests."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from msgspec import Struct, field

from forge import (
    BatchApi,
    CallError,
    Dialect,
    Effort,
    HttpRequest,
    Image,
    JsonMode,
    Message,
    Request,
    StageContext,
    Target,
    ToolCall,
    Translator,
)
from forge.dialects import api_url, classify, is_azure, key_headers
from forge_plugins.dialects import extras, prompting, schemas, vectors
from forge_plugins.dialects.learning import (
    ReasonsByModel,
    Refusals,
    Refused,
    json_mode,
    mentions,
    setting_names,
    settings,
)
from forge_plugins.dialects.openai.reply import openai_translator
from forge_plugins.dialects.prompting import as_effort, as_tokens

_UNKNOWN_FIELD = r"unsupported|not supported|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed)"


class OpenAIDialect:
    classify = staticmethod(classify)
    read_vectors = staticmethod(vectors.read_vectors)

    def __init__(self, context: StageContext[Dialect]) -> None:
        self._refusals = Refusals()
        self._reasons = ReasonsByModel()
        self._context = context

    def build(self, request: Request, target: Target) -> HttpRequest:
        return _build_request(request, target, self._refusals.of(target))

    def build_vectors(self, request: Request, target: Target) -> HttpRequest:
        return vectors.openai_request(request, target, _url)

    def translator(self, target: Target, streamed: bool) -> Translator:
        return openai_translator(streamed, self._reasons.of(target, streamed))

    def batch_api(self, target: Target) -> BatchApi | None:
        from forge_plugins.dialects.batches import OpenAIBatches

        return (
            OpenAIBatches(self._context.http, target) if target.server.kind in ("openai", "generic") else None
        )

    def learn(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> None:
        complaint, body = error.message.lower(), sent.body
        refused, flavour = self._refusals.of(target), _flavour_of(target)
        if "stream_options" in body and re.search("stream_options|include_usage", complaint):
            self._refusals.note_for_server(target, "stream_options")
        cap = flavour.names["max_tokens"]
        if cap in body and mentions(complaint, cap) and re.search(_UNKNOWN_FIELD, complaint):
            refused.add("cap")
        mode: JsonMode = "none"
        if "response_format" in body and "response_format" not in (request.extra_body or ()):
            mode = "schema" if "json_schema" in body["response_format"] else "object"
        self._refusals.learn(
            error, request, target, sent=body, names=_field_names(flavour, refused), mode=mode
        )


_OTHER_CAP = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


def _build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    flavour, endpoint = _flavour_of(target), target.endpoint
    controls = settings(request, _field_names(flavour, refused), refused, _unsendable(flavour, target))
    controls.update(flavour.always_sent)
    notes: list[str] = []
    if (budget := request.reasoning_budget) is not None:
        has_control = ("reasoning", budget) not in refused
        if has_control:
            controls.update(flavour.reasoning(budget))
        if not has_control or flavour.may_ignore_reasoning:
            notes.append(prompting.reasoning_reminder(budget))
    if request.schema is not None:
        response_format, shown = _response_format(request.schema, request, target, refused)
        if response_format:
            controls["response_format"] = response_format
        if not shown:
            notes.append(prompting.schema_note(request.schema))
    if request.tools:
        controls.update(_tools(request, target))
    if request.logprobs:
        controls["logprobs"] = True
        if request.top_logprobs:  # llama.cpp takes 0 to mean no figures at all.
            controls["top_logprobs"] = request.top_logprobs

    extras.check_documents(request, target, "openai")
    messages = prompting.with_notes(request.messages, notes, refused)
    body = {"model": target.model, "messages": [_message(each) for each in messages], **controls}
    body["stream"] = prompting.streams(request, target)
    if endpoint.stream and "stream_options" not in refused:
        body["stream_options"] = {"include_usage": True}
    body = extras.with_extras(body, request, target, "openai")
    if not body["stream"]:
        body.pop("stream_options", None)
    return HttpRequest(_url(target), key_headers(endpoint, "openai"), body, bool(body["stream"]), messages)


def _field_names(flavour: _Flavour, refused: Refused) -> Mapping[str, str]:
    if "cap" in refused:
        return {**flavour.names, "max_tokens": _OTHER_CAP[flavour.names["max_tokens"]]}
    return flavour.names


def _url(target: Target, route: str = "chat/completions") -> str:
    endpoint = target.endpoint
    url = api_url(endpoint, route)
    # Azure's dated API has a route for each deployment.
    if "api-version=20" in endpoint.query and is_azure(endpoint.url):
        return url.replace("/openai/v1/", f"/openai/deployments/{quote(target.model, safe='')}/")
    return url


def _response_format(
    schema: dict[str, Any], request: Request, target: Target, refused: Refused
) -> tuple[dict[str, Any] | None, bool]:
    """The format to ask for, and whether it shows the model the whole schema."""
    flavour = _flavour_of(target)
    if prompting.may_call_tools(request) and not flavour.shows_schema:
        return None, False  # A grammar would keep the model from calling any tool.
    if flavour.strict_subset and schema.get("type") != "object":
        return None, False
    mode = json_mode(request, target, refused)
    if mode != "schema":
        return {"type": "json_object"} if mode == "object" else None, False
    fitted = schemas.fit(schema, schemas.OPENAI_STRICT)
    if fitted and (flavour.strict_subset or fitted.schema == schema):
        described = {"name": "answer", "schema": fitted.schema, "strict": True}
        shown = flavour.shows_schema and not fitted.loosened
    else:
        described, shown = {"name": "answer", "schema": schema}, flavour.shows_schema
    return {"type": "json_schema", "json_schema": described}, shown


def _tools(request: Request, target: Target) -> dict[str, Any]:
    tools, choice = prompting.offered_tools(request, target)
    controls: dict[str, Any] = {"tools": [prompting.function_spec(tool) for tool in tools]} if tools else {}
    if choice in ("auto", "none", "required"):
        controls["tool_choice"] = choice
    elif choice:
        controls["tool_choice"] = {"type": "function", "function": {"name": choice}}
    return controls


def _message(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        wire.update(content=prompting.result_text(message), tool_call_id=message.tool_call_id)
    if message.name:
        wire["name"] = message.name
    if message.images or message.documents:
        files = [{"type": "file", "file": extras.file_of(each)} for each in message.documents]
        text = [{"type": "text", "text": message.content}] if message.content else []
        wire["content"] = [*files, *text, *map(_image_part, message.images)]
    if message.tool_calls:
        wire["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
        # Reasoning goes back only in the field in which this kind of server gave it.
        signature = prompting.own_signature(message.tool_calls[0].signature, "openai")
        if details := signature.get("reasoning_details"):
            wire["reasoning_details"] = details
        elif field := signature.get("reasoning_field"):
            wire[field] = "".join(thought.text for thought in message.thoughts)
    return wire


def _image_part(image: Image) -> dict[str, Any]:
    detail = {"detail": image.detail} if image.detail else {}
    return {"type": "image_url", "image_url": {"url": prompting.data_url(image), **detail}}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    # Chat templates parse the arguments, and fail the whole request over malformed ones.
    arguments = call.arguments if prompting.parsed_arguments(call) else "{}"
    wire = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
    if extra := prompting.own_signature(call.signature, "openai").get("extra_content"):
        wire["extra_content"] = extra
    return wire


# How each kind of server differs from the others.


def _effort(budget: int | Effort) -> dict[str, Any]:
    return {"reasoning_effort": as_effort(budget)}


def _openrouter(budget: int | Effort) -> dict[str, Any]:
    in_tokens = isinstance(budget, int) and budget > 0
    return {"reasoning": {"max_tokens": budget} if in_tokens else {"effort": as_effort(budget)}}


def _llama_server(budget: int | Effort) -> dict[str, Any]:
    tokens = as_tokens(budget)
    if not tokens:
        return {"chat_template_kwargs": {"enable_thinking": False}}
    template = {"enable_thinking": True, "reasoning_effort": as_effort(budget)}
    # The field was renamed, and each build ignores the name that it does not know.
    return {
        "chat_template_kwargs": template,
        "reasoning_budget_tokens": tokens,
        "thinking_budget_tokens": tokens,
    }


def _vllm(budget: int | Effort) -> dict[str, Any]:
    if not as_tokens(budget):
        return {"chat_template_kwargs": {"enable_thinking": False}}
    control = _effort(budget) if isinstance(budget, str) else {"thinking_token_budget": budget}
    return {"chat_template_kwargs": {"enable_thinking": True}, **control}


class _Flavour(Struct, frozen=True):
    names: Mapping[str, str] = field(default_factory=setting_names)
    unsendable: Mapping[str, str] = {}
    reasoning: Callable[[int | Effort], dict[str, Any]] = _effort
    may_ignore_reasoning: bool = False
    shows_schema: bool = False
    """The server shows the schema to the model, and lets it call tools as well. Others only mask tokens."""
    strict_subset: bool = False
    always_sent: Mapping[str, Any] = {}


def _lacking(reason: str, *fields: str) -> dict[str, str]:
    return dict.fromkeys(fields, reason)


_OPENAI = _Flavour(
    setting_names(max_tokens="max_completion_tokens"),
    _lacking("OpenAI's API has no such setting", "top_k", "repeat_penalty"),
    shows_schema=True,
    strict_subset=True,
)
_LLAMA_SERVER = _Flavour(reasoning=_llama_server)
_GENERIC = _Flavour(setting_names(repeat_penalty="repetition_penalty"), may_ignore_reasoning=True)
_FLAVOURS = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "gemini": _Flavour(
        unsendable=_lacking("Gemini's chat route has no such setting", "top_k", "repeat_penalty")
    ),
    "openrouter": _Flavour(
        setting_names(repeat_penalty="repetition_penalty"),
        reasoning=_openrouter,
        strict_subset=True,
        # Left alone, it drops the middle of a prompt that is too long for a small window.
        always_sent={"plugins": [{"id": "context-compression", "enabled": False}]},
    ),
    "lmstudio": _Flavour(may_ignore_reasoning=True),
    "ollama": _Flavour(
        unsendable=_lacking("Ollama ignores it on /v1; use 'api: ollama'", "top_k", "repeat_penalty")
    ),
    "llama-server": _LLAMA_SERVER,
    "llama-router": _LLAMA_SERVER,
    "vllm": _Flavour(setting_names(repeat_penalty="repetition_penalty"), reasoning=_vllm),
}


def _flavour_of(target: Target) -> _Flavour:
    return _FLAVOURS.get(target.server.kind, _GENERIC)


def _unsendable(flavour: _Flavour, target: Target) -> Mapping[str, str]:
    """Each setting that cannot go to this model, and why."""
    taken = target.info.capabilities if target.info and target.server.kind == "openrouter" else None
    if not taken:
        return flavour.unsendable
    ignored = (each for each, name in flavour.names.items() if name not in taken and each != "max_tokens")
    return _lacking(f"OpenRouter ignores it for {target.model}", *ignored)
