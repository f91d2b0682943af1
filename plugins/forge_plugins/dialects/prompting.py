"""Says in words what a server has no control for, and what every request builder shares."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import json, structs

from forge import Document, Effort, Image, Message, Request, Target, ToolCall, ToolSpec
from forge.dialects import BAD_JSON
from forge_plugins.dialects.learning import Refused, leave_out

_TOKENS_OF_EFFORT: dict[Effort, int] = {
    "none": 0,
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 24576,
}
_REMINDERS: dict[Effort, str] = {
    "none": "Answer directly, without reasoning first.",
    "minimal": "Reason as little as you can before you answer.",
    "low": "Reason briefly before you answer.",
    "medium": "Reason with moderate care before you answer.",
    "high": "Reason thoroughly before you answer.",
}


def as_effort(budget: int | Effort) -> Effort:
    if isinstance(budget, str):
        return budget
    # Few models have the level `minimal`.
    return "none" if budget <= 0 else "low" if budget <= 4096 else "medium" if budget <= 16384 else "high"


def as_tokens(budget: int | Effort) -> int:
    return _TOKENS_OF_EFFORT[budget] if isinstance(budget, str) else max(0, budget)


def reasoning_reminder(budget: int | Effort) -> str:
    if isinstance(budget, int) and budget > 0:
        return f"Keep your reasoning under {budget} tokens, then answer."
    return _REMINDERS[as_effort(budget)]


def schema_note(schema: dict[str, Any]) -> str:
    return (
        f"Give your final answer as JSON alone, valid under this JSON Schema:\n{json.encode(schema).decode()}"
    )


def with_notes(messages: tuple[Message, ...], notes: Sequence[str], refused: Refused) -> tuple[Message, ...]:
    """Notes join the system message, where a server's prompt cache covers them."""
    if not notes:
        return messages
    if messages and messages[0].role == "system":
        return (
            structs.replace(messages[0], content="\n\n".join([messages[0].content, *notes])),
            *messages[1:],
        )
    if "system" in refused and messages and messages[0].role == "user":  # As on some Gemma templates.
        return (
            structs.replace(messages[0], content="\n\n".join([*notes, messages[0].content])),
            *messages[1:],
        )
    return (Message("system", "\n\n".join(notes)), *messages)


@lru_cache(maxsize=256)
def gpt_version(model: str) -> tuple[int, int]:
    """(0, 0) for any other model. Azure writes 3.5 as 35."""
    found = re.match(r"(?:ft:|openai/)?gpt-(\d)(?!\d)(?:\.(\d+))?", model.lower())
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def streams(request: Request, target: Target) -> bool:
    """A stream may leave out the log probability of a token that adds no text, or refuse to give any."""
    return target.endpoint.stream and not request.logprobs


def may_call_tools(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def function_spec(tool: ToolSpec) -> dict[str, Any]:
    return {"type": "function", "function": structs.asdict(tool)}


def offered_tools(request: Request, target: Target) -> tuple[tuple[ToolSpec, ...], str | None]:
    """The tools and the choice to send. Local servers ignore some choices, so fewer tools are offered."""
    tools, choice, kind = request.tools, request.tool_choice, target.server.kind
    is_ollama = "ollama" in (kind, target.api)
    if choice is None or not (is_ollama or kind in ("llama-server", "llama-router", "lmstudio")):
        return tools, choice
    if choice in ("auto", "none"):
        return tools if choice == "auto" else (), None
    if is_ollama:
        leave_out(request, "tool_choice", "Ollama cannot force a tool call")
        return tools, None
    return tuple(tool for tool in tools if choice in ("required", tool.name)), "required"


def parsed_arguments(call: ToolCall) -> dict[str, Any]:
    """For servers that take only an object. The tool's result tells the model of any that were malformed."""
    try:
        return json.decode(call.arguments, type=dict[str, Any])
    except BAD_JSON:
        return {}


def result_text(message: Message) -> str:
    """A message's content, for servers with no flag for a tool's failure."""
    if message.is_error and not message.content.lower().startswith("error"):
        return f"Error: {message.content}"
    return message.content


def base64_of(file: Image | Document) -> str:
    return b64encode(file.data).decode()


def data_url(file: Image | Document) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


def own_signature(signature: Any, api: str) -> dict[str, Any]:
    """What this dialect put in a signature. Another's means nothing to this server."""
    own = signature.get(api) if isinstance(signature, dict) else None
    return own if isinstance(own, dict) else {}


def merged(body: dict[str, Any], extra: dict[str, Any] | None) -> dict[str, Any]:
    """`extra` laid over `body`, object by object, so that one added option does not remove the others."""
    if not extra:
        return body
    result = dict(body)
    for key, value in extra.items():
        both_objects = isinstance(value, dict) and isinstance(body.get(key), dict)
        same_kind = both_objects and value.get("type", body[key].get("type")) == body[key].get("type")
        result[key] = merged(body[key], value) if same_kind else value
    return result
