"""A call's attributes, as OpenTelemetry's GenAI conventions name them."""

from typing import Any

from msgspec import DecodeError, json

from forge import Message, Reply, Request

OPERATIONS = {None: "chat", "embed": "embeddings", "rerank": "rerank"}
_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini"}
_SAMPLING = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "max_tokens", "seed")
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}


def of_call(data: dict[str, Any]) -> dict[str, Any]:
    """From an `attempt-completed` event of a model. None stands for what is not known."""
    request, reply, usage = data["request"], data["reply"], data["usage"]
    attributes = {
        "operation.name": OPERATIONS[request.purpose],
        "provider.name": _PROVIDERS.get(data["provider"], data["provider"]),
        "request.model": data["model"],
        **{f"request.{name}": getattr(request, name) for name in _SAMPLING},
        "output.type": None if request.schema is None else "json",
    }
    if reply is not None:
        attributes |= {"response.model": reply.model, "response.finish_reasons": [_finish_reason(reply)]}
    if usage is not None:
        attributes |= {
            "usage.input_tokens": usage.input_tokens,
            "usage.output_tokens": usage.output_tokens,
            "usage.cache_read.input_tokens": usage.cached_tokens or None,
            "usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        }
    return {f"gen_ai.{name}": value for name, value in attributes.items()}


def content_of(request: Request, reply: Reply | None) -> dict[str, str]:
    content = {"gen_ai.input.messages": list(map(_message, request.messages))}
    if reply is not None and request.purpose is None:
        content["gen_ai.output.messages"] = [
            _message(reply.as_message()) | {"finish_reason": _finish_reason(reply)}
        ]
    return {name: json.encode(messages).decode() for name, messages in content.items()}


def _finish_reason(reply: Reply) -> str:
    return _FINISH_REASONS.get(reply.finish_reason, reply.finish_reason)


def _message(message: Message) -> dict[str, Any]:
    """Without its images, which are too large for a span."""
    parts: list[dict[str, Any]] = [{"type": "reasoning", "content": each.text} for each in message.thoughts]
    if message.role == "tool":
        parts.append({"type": "tool_call_response", "id": message.tool_call_id, "response": message.content})
    elif message.content:
        parts.append({"type": "text", "content": message.content})
    for call in message.tool_calls:
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": _parsed(call.arguments)}
        )
    return {"role": message.role, "parts": parts}


def _parsed(arguments: str) -> Any:
    try:
        return json.decode(arguments)
    except DecodeError, RecursionError:
        return arguments
