"""Anthropic's protocol: reads the body of `POST /v1/messages`, and writes the reply whole or in events."""

from collections.abc import Iterator, Sequence
from secrets import token_hex
from typing import Annotated, Any, Literal

from msgspec import DecodeError, Meta, json

from forge.core.chat import Effort, Image, Message, Reply, Request, Thought, ToolCall, ToolSpec, Usage
from forge.core.errors import CallError, ErrorCode
from forge.core.events import BlockEnd, BlockStart, ReasoningDelta, StreamEvent, TextDelta
from forge.serve.gateway.protocol import (
    SIGNATURE_MARK,
    ClientRequest,
    Count,
    ModelName,
    RequestPart,
    decoded,
    image_from,
    only_defaults,
    packed,
    refuse,
    tool_choice_among,
    unpacked,
)

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "refusal": "refusal"}
_NO_USAGE = Usage(0, 0)
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":%b}\n\n'


class _Cacheable(RequestPart, kw_only=True):
    cache_control: Any = None


class _Text(_Cacheable, tag="text"):
    text: str
    citations: Annotated[list[Any], Meta(max_length=0)] | None = None
    parsed_output: Any = None  # The official client adds its own reading to what it sends back.


class _Source(RequestPart):
    type: Literal["base64"]
    data: str
    media_type: str = ""


class _Image(_Cacheable, tag="image"):
    source: _Source


class _Thinking(_Cacheable, tag="thinking"):
    thinking: str
    signature: str | None = None


class _Redacted(_Cacheable, tag="redacted_thinking"):
    data: str


class _ToolUse(_Cacheable, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None
    toolset_name: None = None


class _ToolResult(_Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] | None = None
    is_error: bool | None = None


class _User(RequestPart, tag_field="role", tag="user"):
    content: str | list[_Text | _Image | _ToolResult]


class _Assistant(RequestPart, tag_field="role", tag="assistant"):
    content: str | list[_Text | _Thinking | _Redacted | _ToolUse]


class _Tool(_Cacheable):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    type: Literal["custom"] | None = None
    strict: bool | None = None


class _ToolChoice(RequestPart):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Reasoning(RequestPart):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized"] | None = None


class _Format(RequestPart):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(RequestPart):
    format: _Format | None = None
    effort: Effort | None = None


class _Body(_Cacheable):
    messages: Annotated[list[_User | _Assistant], Meta(min_length=1)]
    model: ModelName | None = None
    system: str | list[_Text] | None = None
    stream: bool | None = None
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: tuple[str, ...] | None = None
    thinking: _Reasoning | None = None
    output_config: _Output | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    metadata: Any = None
    service_tier: Literal["auto"] | None = None


_DECODER = json.Decoder(_Body)


def read_message(data: bytes) -> ClientRequest:
    body = decoded(_DECODER, data)
    messages = [Message("system", _text(body.system))] if body.system else []
    cached, length = _marked_length(body.system or ""), _length(messages)
    for turn in body.messages:
        said = list(_from_user(turn)) if isinstance(turn, _User) else [_from_assistant(turn)]
        if marked := _marked_length(turn.content):
            cached = length + marked
        messages += said
        length += _length(said)
    tools, output = body.tools or [], body.output_config or _Output()
    request = Request(
        tuple(messages),
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or (),
        reasoning_budget=_budget(body.thinking, output.effort),
        schema=output.format.schema if output.format else None,
        tools=tuple(ToolSpec(tool.name, tool.description or "", tool.input_schema) for tool in tools),
        tool_choice=_tool_choice(body.tool_choice, tools) if body.tool_choice else None,
        shared_prefix=length if body.cache_control else cached,
    )
    strict = tuple(tool.name for tool in tools if tool.strict)
    return ClientRequest(request, body.model, bool(body.stream), strict_tools=strict)


def _budget(thinking: _Reasoning | None, effort: Effort | None) -> int | Effort | None:
    if thinking is None:
        return effort
    return "none" if thinking.type == "disabled" else thinking.budget_tokens or effort or "high"


def _tool_choice(choice: _ToolChoice, tools: list[_Tool]) -> str | None:
    only_defaults(choice, {"disable_parallel_tool_use": False})
    if (choice.type == "tool") != (choice.name is not None):
        refuse("tool_choice", "`name` and the type `tool` go together")
    mode = "required" if choice.type == "any" else choice.type
    return tool_choice_among([tool.name for tool in tools], mode, choice.name)


def _from_user(turn: _User) -> Iterator[Message]:
    if isinstance(turn.content, str):
        yield Message("user", turn.content)
        return
    images: list[Image] = []
    for block in turn.content:
        parts: str | Sequence[_Cacheable] = [block]
        if isinstance(block, _ToolResult):
            parts, id = block.content or "", _id_and_signature(block.tool_use_id)[0]
            yield Message("tool", _text(parts), tool_call_id=id, is_error=bool(block.is_error))
        # Few servers take an image in a tool's result, so those follow in the user's message.
        if not isinstance(parts, str):
            images += (image_from(part.source.data, "source") for part in parts if type(part) is _Image)
    if (text := _text(turn.content)) or images or not any(type(each) is _ToolResult for each in turn.content):
        yield Message("user", text, tuple(images))


def _from_assistant(turn: _Assistant) -> Message:
    thoughts: list[Thought] = []
    calls: list[ToolCall] = []
    for block in () if isinstance(turn.content, str) else turn.content:
        match block:
            case _Thinking():
                thoughts.append(_signed_thought(block.thinking, block.signature or ""))
            case _Redacted():
                thoughts.append(_redacted_thought(block.data))
            case _ToolUse():
                id, signature = _id_and_signature(block.id)
                calls.append(ToolCall(id, block.name, json.encode(block.input).decode(), signature))
    return Message("assistant", _text(turn.content), tool_calls=tuple(calls), thoughts=tuple(thoughts))


def _text(content: str | Sequence[_Cacheable]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.text for block in content if isinstance(block, _Text))


def _length(messages: list[Message]) -> int:
    return sum(len(message.content) for message in messages)


def _marked_length(content: str | Sequence[_Cacheable]) -> int:
    """The characters up to the last `cache_control`. What follows it may differ from call to call."""
    if isinstance(content, str):
        return 0
    marks = [number for number, block in enumerate(content, 1) if block.cache_control]
    return max(1, len(_text(content[: marks[-1]]))) if marks else 0


class MessageWriter:
    """Blocks may not overlap here, and a call's id holds its signature, so tool calls go out last, whole."""

    def __init__(self) -> None:
        self._index = -1
        self._open: str | None = None
        self._calls: set[int] = set()

    def whole(self, reply: Reply, speed: float) -> dict[str, Any]:
        text = [{"type": "text", "text": reply.text}] if reply.text else []
        content = [*map(_thinking_block, reply.thoughts), *text, *_tool_uses(reply)]
        return _message(reply.model, content, _REASONS[reply.finish_reason], _usage(reply.usage, speed))

    def start(self, model: str) -> bytes:
        return _event("message_start", message=_message(model, [], None, _usage(None, 0)))

    def events(self, events: list[StreamEvent]) -> bytes:
        return b"".join(map(self._take, events)) or _event("ping")

    def end(self, reply: Reply, speed: float) -> bytes:
        frames = []
        for block in _tool_uses(reply):
            frames.append(self._begin(block | {"input": {}}))
            arguments = json.encode(block["input"]).decode()
            frames.append(self._delta({"type": "input_json_delta", "partial_json": arguments}))
        delta = {"stop_reason": _REASONS[reply.finish_reason], "stop_sequence": None}
        frames += self._close(), _event("message_delta", delta=delta, usage=_usage(reply.usage, speed))
        return b"".join(frames) + _event("message_stop")

    def failure(self, body: dict[str, Any]) -> bytes:
        return b"event: error\ndata: %b\n\n" % json.encode(body)

    def _take(self, event: StreamEvent) -> bytes:
        match event:
            case TextDelta():
                begun = b"" if self._open == "text" else self._begin({"type": "text", "text": ""})
                return begun + self._delta({"type": "text_delta", "text": event.text})
            case ReasoningDelta():
                return self._think({"type": "thinking_delta", "thinking": event.text})
            case BlockStart(kind="tool-call"):
                self._calls.add(event.index)
            case BlockEnd() if event.index not in self._calls:
                return self._sign(event.signature) + self._close()
        return b""

    def _sign(self, signature: Any) -> bytes:
        if signature is None:
            return b""
        block = _thinking_block(Thought("", signature))
        if "signature" not in block:
            return self._begin(block)
        return self._think({"type": "signature_delta", "signature": block["signature"]})

    def _think(self, delta: dict[str, str]) -> bytes:
        begun = b"" if self._open == "thinking" else self._begin(_thinking_block(Thought("")))
        return begun + self._delta(delta)

    def _begin(self, block: dict[str, Any]) -> bytes:
        closed = self._close()
        self._index, self._open = self._index + 1, block["type"]
        return closed + _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: dict[str, str]) -> bytes:
        return _DELTA % (self._index, json.encode(delta))

    def _close(self) -> bytes:
        was_open, self._open = self._open, None
        return _event("content_block_stop", index=self._index) if was_open else b""


def _event(type: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (type.encode(), json.encode({"type": type, **fields}))


def _message(model: str, content: list[Any], reason: str | None, usage: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": f"msg_{token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": reason,
        "stop_sequence": None,
        "usage": usage,
    }


def _tool_uses(reply: Reply) -> list[dict[str, Any]]:
    blocks = []
    for call in reply.tool_calls:
        try:
            arguments = json.decode(call.arguments, type=dict[str, Any])
        except DecodeError, RecursionError:
            if reply.finish_reason == "length":
                continue  # The stop reason says that the reply was cut.
            message = f"the model's arguments for '{call.name}' are not a JSON object"
            raise CallError(ErrorCode.INVALID_OUTPUT, message) from None
        blocks.append({"type": "tool_use", "id": _signed_id(call), "name": call.name, "input": arguments})
    return blocks


def _usage(usage: Usage | None, speed: float) -> dict[str, Any]:
    usage = usage or _NO_USAGE
    return {
        "input_tokens": max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "tokens_per_second": speed,
    }


def _signed_id(call: ToolCall) -> str:
    """A `tool_use` block has no other field that every client sends back."""
    return call.id if call.signature is None else call.id + packed(call.signature)


def _id_and_signature(signed: str) -> tuple[str, Any]:
    id, mark, rest = signed.partition(SIGNATURE_MARK)
    return id, unpacked(rest, "tool_use.id") if mark else None


def _thinking_block(thought: Thought) -> dict[str, str]:
    """Anthropic's own signatures stay as they are, so a conversation can move between it and forge."""
    match thought.signature:
        case {"anthropic": {"data": str(data)}}:
            return {"type": "redacted_thinking", "data": data}
        case {"anthropic": {"signature": str(signature)}}:
            pass
        case other:
            signature = "" if other is None else packed(other)
    return {"type": "thinking", "thinking": thought.text, "signature": signature}


def _signed_thought(text: str, signature: str) -> Thought:
    if signature.startswith(SIGNATURE_MARK):
        return Thought(text, unpacked(signature, "signature"))
    return Thought(text, {"anthropic": {"signature": signature}} if signature else None)


def _redacted_thought(data: str) -> Thought:
    return Thought("", {"anthropic": {"data": data}})
