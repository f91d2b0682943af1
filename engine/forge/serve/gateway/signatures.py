"""Carries servers' opaque signatures through a client and back, as text that either protocol can hold."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

from msgspec import DecodeError, json

from forge.core.chat import Thought, ToolCall
from forge.serve.gateway.reading import refuse

_MARK = "__forge_"


def packed(value: Any) -> str:
    return _MARK + urlsafe_b64encode(json.encode(value)).decode().rstrip("=")


def unpacked(text: str, field: str, kind: Any = Any) -> Any:
    try:
        return json.decode(urlsafe_b64decode(text.removeprefix(_MARK) + "=="), type=kind)
    except ValueError, DecodeError, RecursionError:
        refuse(field, "it is not as forge gave it")


def signed_id(call: ToolCall) -> str:
    """A `tool_use` block has no other field that every client sends back."""
    return call.id if call.signature is None else call.id + packed(call.signature)


def id_and_signature(signed: str) -> tuple[str, Any]:
    id, mark, rest = signed.partition(_MARK)
    return id, unpacked(rest, "tool_use.id") if mark else None


def thinking_block(thought: Thought) -> dict[str, str]:
    """Anthropic's own signatures stay as they are, so a conversation can move between it and forge."""
    match thought.signature:
        case {"anthropic": {"data": str(data)}}:
            return {"type": "redacted_thinking", "data": data}
        case {"anthropic": {"signature": str(signature)}}:
            pass
        case other:
            signature = "" if other is None else packed(other)
    return {"type": "thinking", "thinking": thought.text, "signature": signature}


def signed_thought(text: str, signature: str) -> Thought:
    if signature.startswith(_MARK):
        return Thought(text, unpacked(signature, "signature"))
    return Thought(text, {"anthropic": {"signature": signature}} if signature else None)


def redacted_thought(data: str) -> Thought:
    return Thought("", {"anthropic": {"data": data}})
