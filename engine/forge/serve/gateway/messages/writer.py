"""Writes a reply as a message of Anthropic's protocol, whole or in events."""

from typing import Any

from msgspec import DecodeError, json

from forge.core.chat import Reply, Thought, Usage
from forge.core.errors import CallError, ErrorCode
from forge.core.events import BlockEnd, BlockStart, ReasoningDelta, StreamEvent, TextDelta
from forge.serve.gateway.protocol import (
    new_id,
    packed,
    signed_id,
)

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "refusal": "refusal"}
_NO_USAGE = Usage(0, 0)
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":%b}\n\n'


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
        "id": f"msg_{new_id()}",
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
        blocks.append({"type": "tool_use", "id": signed_id(call), "name": call.name, "input": arguments})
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


def _thinking_block(thought: Thought) -> dict[str, str]:
    """Anthropic's own signatures stay as they are, so a conversation can move between it and forge."""
    match thought.signature:
        case {"anthropic": {"after": _}}:  # It came amid the answer, and must go back in that place.
            signature = packed(thought.signature)
        case {"anthropic": {"data": str(data)}}:
            return {"type": "redacted_thinking", "data": data}
        case {"anthropic": {"signature": str(signature)}}:
            pass
        case other:
            signature = "" if other is None else packed(other)
    return {"type": "thinking", "thinking": thought.text, "signature": signature}
