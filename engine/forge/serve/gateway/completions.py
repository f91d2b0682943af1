"""OpenAI's protocol: reads the body of `POST /v1/chat/completions`, and writes the reply or its chunks."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, json

from forge.core.chat import Message, Reply, Request, Thought, ToolCall, Usage
from forge.core.events import BlockEnd, BlockStart, ReasoningDelta, StreamEvent, TextDelta, ToolCallDelta
from forge.serve.gateway.content import (
    Conversation,
    OpenAIPart,
    Piece,
    RefusalPart,
    content_of,
    document_from,
    image_at,
)
from forge.serve.gateway.extras import AnyEffort, OpenAIBody, with_extras, within_range
from forge.serve.gateway.protocol import (
    ClientRequest,
    Count,
    RequestPart,
    decoded,
    described,
    listed_tokens,
    new_id,
    only_defaults,
    packed,
    refuse,
    tool_choice_among,
    tool_spec,
    unpacked,
)

_REASONS = {"stop": "stop", "length": "length", "tool_calls": "tool_calls", "refusal": "content_filter"}
_TEXT_CHUNK = b'%b[{"index":0,"delta":{"content":%b},"finish_reason":null}]}\n\n'


class _Text(OpenAIPart, tag="text"):
    text: str

    def pieces(self) -> Sequence[Piece]:
        return (self.text,)


class _ImageUrl(RequestPart):
    url: str
    detail: str | None = None


class _Image(OpenAIPart, tag="image_url"):
    image_url: _ImageUrl

    def pieces(self) -> Sequence[Piece]:
        return (image_at(self.image_url.url, self.image_url.detail),)


class _FileData(RequestPart):
    file_data: str
    filename: str | None = None


class _File(OpenAIPart, tag="file"):
    file: _FileData

    def pieces(self) -> Sequence[Piece]:
        return (document_from(self.file.file_data, "file_data", self.file.filename),)


class _Invocation(RequestPart):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The official client adds its own reading to what it sends back.


class _Extra(RequestPart):
    forge: str


class _Call(RequestPart):
    id: str
    function: _Invocation
    type: Literal["function"] | None = None
    index: int | None = None
    extra_content: _Extra | None = None


class _Message(RequestPart):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Image | _File | RefusalPart] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning_signature: str | None = None
    refusal: str | None = None
    annotations: Any = None
    parsed: Any = None
    audio: None = None
    function_call: None = None


class _Function(RequestPart):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(RequestPart):
    function: _Function
    type: Literal["function"] = "function"


class _Schema(RequestPart):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Format(RequestPart):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(RequestPart):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _Body(OpenAIBody):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    stream_options: _StreamOptions | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | tuple[str, ...] | None = None
    seed: int | None = None
    reasoning_effort: AnyEffort | None = None
    response_format: _Format | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    logprobs: bool | None = None
    logit_bias: dict[str, int | float] | None = None
    verbosity: str | None = None
    prediction: Any = None
    # As in _DEFAULTS.
    n: Any = None
    modalities: Any = None


_DEFAULTS = {"n": 1, "modalities": ["text"]}
_OWN_EXTRAS = ("logit_bias", "verbosity", "prediction")
_DECODER = json.Decoder(_Body)


def read_completion(data: bytes) -> ClientRequest:
    body = decoded(_DECODER, data)
    only_defaults(body, _DEFAULTS)
    tools = [tool.function for tool in body.tools or ()]
    if body.top_logprobs and not body.logprobs:
        refuse("top_logprobs", "it needs `logprobs: true`")
    conversation = Conversation()
    for message in body.messages:
        _add(message, conversation)
    choice = body.tool_choice
    mode, name = (None, choice.function.name) if isinstance(choice, _Tool) else (choice, None)
    request = Request(
        conversation.messages(),
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        repeat_penalty=body.repetition_penalty if body.repeat_penalty is None else body.repeat_penalty,
        max_tokens=min(filter(None, (body.max_tokens, body.max_completion_tokens)), default=None),
        stop=(body.stop,) if body.stop and isinstance(body.stop, str) else tuple(body.stop or ()),
        seed=body.seed,
        reasoning_budget=within_range(body.reasoning_effort),
        schema=_schema(body.response_format),
        tools=tuple(tool_spec(tool.name, tool.description, tool.parameters) for tool in tools),
        tool_choice=tool_choice_among([tool.name for tool in tools], mode, name),
        shared_prefix=conversation.cached,
        logprobs=body.logprobs or None,
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    request = with_extras(request, body.extras(_OWN_EXTRAS), body.reasoning_effort)
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    strict = tuple(tool.name for tool in tools if tool.strict)
    return ClientRequest(request, body.model, bool(body.stream), include_usage, strict)


def _schema(wanted: _Format | None) -> dict[str, Any] | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        refuse("response_format", "`json_schema` and the type of that name go together")
    if given := wanted.json_schema:
        return described(given.schema, given.description)
    return {"type": "object"} if wanted.type == "json_object" else None


def _add(given: _Message, conversation: Conversation) -> None:
    role, content = given.role, content_of(given.content or given.refusal or "")
    if (role == "tool") != (given.tool_call_id is not None):
        refuse("tool_call_id", "a tool's message needs one, and no other takes one")
    if role == "assistant":
        calls = tuple(map(_tool_call_from, given.tool_calls or ()))
        message = Message(role, content.text, tool_calls=calls, thoughts=_thoughts(given), name=given.name)
    elif given.tool_calls or given.reasoning_content:
        refuse("tool_calls" if given.tool_calls else "reasoning_content", "it is for an assistant's message")
    elif role == "tool":
        message = Message(role, content.text, tool_call_id=given.tool_call_id)
    else:
        message = Message("user" if role == "user" else "system", content.text, name=given.name)
    conversation.add(message, content)


def _thoughts(given: _Message) -> tuple[Thought, ...]:
    if given.reasoning_signature:
        return tuple(unpacked(given.reasoning_signature, "reasoning_signature", list[Thought]))
    return (Thought(given.reasoning_content),) if given.reasoning_content else ()


def _tool_call_from(call: _Call) -> ToolCall:
    signature = unpacked(call.extra_content.forge, "extra_content") if call.extra_content else None
    return ToolCall(call.id, call.function.name, call.function.arguments, signature)


class CompletionWriter:
    def __init__(self, asked: ClientRequest) -> None:
        self._include_usage = asked.include_usage
        self._top_logprobs = asked.request.top_logprobs
        self._head = b""
        """What every chunk starts with."""
        self._calls: dict[int, int] = {}
        """Each tool call's number, by its block."""

    def whole(self, reply: Reply, speed: float) -> dict[str, Any]:
        content = reply.text or (None if reply.tool_calls else "")
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reply.thoughts:
            message |= {"reasoning_content": reply.reasoning, **_signed_thoughts(reply)}
        if reply.tool_calls:
            message["tool_calls"] = [
                _call(call.id, call.name, call.arguments) | _signed_call(call.signature)
                for call in reply.tool_calls
            ]
        choice = {"index": 0, "message": message, "finish_reason": _REASONS[reply.finish_reason]}
        if self._top_logprobs is not None:
            choice["logprobs"] = _logprobs(reply, self._top_logprobs)
        usage = _usage(reply.usage, speed)
        return {**_envelope("chat.completion", reply.model), "choices": [choice], "usage": usage}

    def start(self, model: str) -> bytes:
        self._head = b'data: %b,"choices":' % json.encode(_envelope("chat.completion.chunk", model))[:-1]
        return self._chunk({"role": "assistant", "content": ""})

    def events(self, events: list[StreamEvent]) -> bytes:
        chunks = []
        for event in events:
            if type(event) is TextDelta:
                chunks.append(_TEXT_CHUNK % (self._head, json.encode(event.text)))
            elif delta := self._delta(event):
                chunks.append(self._chunk(delta))
        return b"".join(chunks)

    def end(self, reply: Reply, speed: float) -> bytes:
        chunks = b""
        if self._top_logprobs is not None:
            logprobs = _logprobs(reply, self._top_logprobs)
            choice = {"index": 0, "delta": {}, "logprobs": logprobs, "finish_reason": None}
            chunks = b"%b%b}\n\n" % (self._head, json.encode([choice]))
        chunks += self._chunk(_signed_thoughts(reply), json.encode(_REASONS[reply.finish_reason]))
        if self._include_usage:
            chunks += b'%b[],"usage":%b}\n\n' % (self._head, json.encode(_usage(reply.usage, speed)))
        return chunks + b"data: [DONE]\n\n"

    def failure(self, body: dict[str, Any]) -> bytes:
        return b"data: %b\n\n" % json.encode(body)

    def _delta(self, event: StreamEvent) -> dict[str, Any] | None:
        match event:
            case ReasoningDelta():
                return {"reasoning_content": event.text}
            case BlockStart(kind="tool-call"):
                self._calls[event.index] = len(self._calls)
                call = _call(event.id, event.name, "")
            case ToolCallDelta():
                call = {"function": {"arguments": event.text}}
            case BlockEnd() if event.signature is not None and event.index in self._calls:
                call = {"function": {"arguments": ""}, **_signed_call(event.signature)}
            case _:
                return None
        return {"tool_calls": [{"index": self._calls[event.index], **call}]}

    def _chunk(self, delta: dict[str, Any], reason: bytes = b"null") -> bytes:
        return b'%b[{"index":0,"delta":%b,"finish_reason":%b}]}\n\n' % (
            self._head,
            json.encode(delta),
            reason,
        )


def _envelope(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{new_id()}", "object": kind, "created": int(time.time()), "model": model}


def _call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(reply: Reply, top: int) -> dict[str, Any]:
    return {"content": listed_tokens(reply, top) or None, "refusal": None}


def _signed_call(signature: Any) -> dict[str, Any]:
    return {} if signature is None else {"extra_content": {"forge": packed(signature)}}


def _signed_thoughts(reply: Reply) -> dict[str, Any]:
    """A signature holds for one block's exact text, so the blocks travel with it."""
    is_signed = any(thought.signature is not None for thought in reply.thoughts)
    return {"reasoning_signature": packed(reply.thoughts)} if is_signed else {}


def _usage(usage: Usage | None, speed: float) -> dict[str, Any] | None:
    if usage is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "tokens_per_second": speed,
    }
