"""Ollama's native chat route, the only one on which it can be told not to cut a prompt."""

from functools import partial
from typing import Any

from msgspec import Struct, json

from forge import (
    CallError,
    Dialect,
    Effort,
    FinishReason,
    HttpRequest,
    JsonMode,
    Message,
    Request,
    StageContext,
    Target,
    Translator,
    Usage,
)
from forge.dialects import (
    JsonTranslator,
    Lines,
    PartialReply,
    WholeBody,
    classify,
    error_in_reply,
    key_headers,
    native_url,
)
from forge_plugins.dialects import extras, prompting, vectors
from forge_plugins.dialects.learning import (
    Refusals,
    Refused,
    json_mode,
    setting_names,
    settings,
)


class OllamaDialect:
    classify = staticmethod(classify)
    build_vectors = staticmethod(vectors.ollama_request)
    read_vectors = staticmethod(vectors.read_vectors)

    def __init__(self, context: StageContext[Dialect]) -> None:
        self._refusals = Refusals()

    def build(self, request: Request, target: Target) -> HttpRequest:
        return _build_request(request, target, self._refusals.of(target))

    def translator(self, target: Target, streamed: bool) -> Translator:
        reply = PartialReply()
        return JsonTranslator(
            reply, Lines() if streamed else WholeBody(), partial(_read, reply), decode=_decode
        )

    def learn(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> None:
        wanted = sent.body.get("format")
        mode: JsonMode = "none" if wanted is None else "object" if wanted == "json" else "schema"
        self._refusals.learn(
            error, request, target, sent=sent.body["options"] or {}, names=_OPTION_NAMES, mode=mode
        )


_OPTION_NAMES = setting_names(max_tokens="num_predict")


def _build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    options = settings(request, _OPTION_NAMES, refused, {})
    if target.settings.context_window:
        options["num_ctx"] = target.settings.context_window
    controls: dict[str, Any] = {"options": options, "truncate": False, "shift": False}
    notes: list[str] = []
    if (budget := request.reasoning_budget) is not None:
        think = _think(budget, target, refused)
        if think is not None:
            controls["think"] = think
        if think is not False:  # Most models take any level as plain "on".
            notes.append(prompting.reasoning_reminder(budget))
    if request.schema is not None:
        notes.append(prompting.schema_note(request.schema))
        # A format would keep the model from calling any tool.
        mode = "none" if prompting.may_call_tools(request) else json_mode(request, target, refused)
        if mode != "none":
            controls["format"] = request.schema if mode == "schema" else "json"
    if request.tools and (tools := prompting.offered_tools(request, target)[0]):
        controls["tools"] = [prompting.function_spec(tool) for tool in tools]
    if request.logprobs:
        controls["logprobs"] = True
        if request.top_logprobs:
            controls["top_logprobs"] = request.top_logprobs

    extras.check_documents(request, target, "ollama")
    messages = prompting.with_notes(request.messages, notes, refused)
    endpoint = target.endpoint
    body = {"model": target.model, "messages": _messages(messages), **controls}
    body["stream"] = prompting.streams(request, target)
    body = extras.with_extras(body, request, target, "ollama", refused)
    return HttpRequest(
        native_url(endpoint, "api/chat"),
        key_headers(endpoint, "ollama"),
        body,
        bool(body["stream"]),
        messages,
    )


def _think(budget: int | Effort, target: Target, refused: Refused) -> str | bool | None:
    effort = prompting.as_effort(budget)
    capabilities = target.info and target.info.capabilities
    if ("reasoning", budget) in refused or (
        effort != "none" and capabilities and "thinking" not in capabilities
    ):
        return None
    return False if effort == "none" else "low" if effort == "minimal" else effort


def _messages(messages: tuple[Message, ...]) -> list[dict[str, Any]]:
    tool_names: dict[str | None, str] = {}
    wire_messages = []
    for message in messages:
        wire: dict[str, Any] = {"role": message.role, "content": prompting.result_text(message)}
        if message.images:
            wire["images"] = [prompting.base64_of(image) for image in message.images]
        if message.tool_calls:
            tool_names.update((call.id, call.name) for call in message.tool_calls)
            wire["tool_calls"] = [
                {
                    "id": call.id,
                    "function": {"name": call.name, "arguments": prompting.parsed_arguments(call)},
                }
                for call in message.tool_calls
            ]
            if thinking := "".join(thought.text for thought in message.thoughts):
                wire["thinking"] = thinking
        if message.role == "tool":
            wire.update(tool_call_id=message.tool_call_id, tool_name=tool_names.get(message.tool_call_id, ""))
        wire_messages.append(wire)
    return wire_messages


# Decodes Ollama's reply: one JSON object, or one on each line.

_REASONS: dict[str, FinishReason] = {"stop": "stop", "tool_calls": "stop", "length": "length"}


class _Function(Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Chunk(Struct, gc=False):
    model: str | None = None
    message: _Message | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    logprobs: Any = None
    error: Any = None


_decode = json.Decoder(_Chunk).decode


def _read(reply: PartialReply, chunk: _Chunk, payload: bytes) -> None:
    if chunk.error:
        raise error_in_reply(payload)
    if message := chunk.message:
        if message.thinking:
            reply.blocks.reasoning(message.thinking)
        if message.content:
            reply.blocks.text(message.content)
        for call in message.tool_calls or ():
            index = reply.blocks.start_call(call.id, call.function.name)
            reply.blocks.arguments(index, json.encode(call.function.arguments or {}).decode())
            reply.blocks.end_call(index)
    if chunk.logprobs:
        reply.note_logprobs(chunk.logprobs)
    if chunk.prompt_eval_count or chunk.eval_count:
        reply.usage = Usage(chunk.prompt_eval_count or 0, chunk.eval_count or 0)
    if chunk.done:
        reply.model = chunk.model or None
        reply.note_reason(chunk.done_reason or "stop", _REASONS)
        reply.is_complete = True
