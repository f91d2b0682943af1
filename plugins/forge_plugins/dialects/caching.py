"""Where to mark a prompt for a provider's cache, which charges for a write and pays back on each read."""

from hashlib import sha256
from typing import Any

from msgspec import Struct

from forge import Message, Request, Target
from forge_plugins.dialects import prompting
from forge_plugins.dialects.learning import Refused

# About the 512 tokens below which no model caches. A mark on too short a prefix costs nothing.
_LEAST_CACHED_CHARS = 2000
_MOST_CHARS_GIVEN_UP = 400
_LEAST_OPENAI_TOKENS = 1024
_EXPLICIT = {"mode": "explicit"}
_BREAKPOINT = {"prompt_cache_breakpoint": _EXPLICIT}
CLAUDES_MARK = {"cache_control": {"type": "ephemeral"}}


class Caching(Struct, frozen=True):
    """What an OpenAI-style request says about the cache."""

    message: int
    """The message in which the cached prefix ends, or -1."""
    offset: int
    mark: dict[str, Any]
    options: dict[str, Any] = {}

    def parts(self, text: str, kind: str) -> list[dict[str, Any]]:
        rest = [{"type": kind, "text": text[self.offset :]}] if text[self.offset :] else []
        return [{"type": kind, "text": text[: self.offset], **self.mark}, *rest]


def for_openai(
    request: Request, messages: tuple[Message, ...], target: Target, refused: Refused
) -> Caching | None:
    """None where the server's own caching is free, or forge knows nothing of it."""
    kind = target.server.kind
    if kind not in ("openai", "azure", "openrouter") or "cache_control" in refused:
        return None
    if kind == "openrouter" and "claude" in target.model:
        return Caching(*end_of_prefix(request, messages), CLAUDES_MARK)
    if prompting.gpt_version(target.model) < (5, 6) or request.most_input_tokens() < _LEAST_OPENAI_TOKENS:
        return None
    if {"prompt_cache_options", "prompt_cache_retention"} & {
        *(request.extra_body or ()),
        *(request.extras or ()),
    }:
        # The caller has its own plan for the cache, of which only a gateway client's mark is left to send.
        if not (request.extras and request.shared_prefix):
            return None
        return Caching(*end_of_prefix(request, messages, in_replies=False), _BREAKPOINT)
    number, offset = end_of_prefix(request, messages, in_replies=False)
    # Left alone, it charges to cache the whole prompt, which pays only if the conversation goes on.
    goes_on = request.is_conversation or (prompting.may_call_tools(request) and not request.is_last_turn)
    options: dict[str, Any] = {} if goes_on else {"prompt_cache_options": _EXPLICIT}
    if number >= 0 and not goes_on:  # A conversation's mark moves, and a new key would lose its cache.
        prefix = "".join(each.content for each in messages[:number]) + messages[number].content[:offset]
        options["prompt_cache_key"] = sha256(prefix.encode(errors="replace")).hexdigest()[:32]
    return Caching(number, offset, _BREAKPOINT, options)


def _shared_length(request: Request, messages: tuple[Message, ...]) -> int:
    """`messages` may have notes, which move the end of the shared text if they come before it."""
    if messages is request.messages or not request.shared_prefix:
        return request.shared_prefix
    system = len(request.messages[0].content) if request.messages[0].role == "system" else 0
    if request.shared_prefix < system:
        return request.shared_prefix
    return request.shared_prefix + len(messages[0].content) - system


def end_of_prefix(
    request: Request, messages: tuple[Message, ...], *, in_replies: bool = True
) -> tuple[int, int]:
    """The message in which the cached prefix ends, and where. A line's end is preferred."""
    mark, shared = (-1, 0), _shared_length(request, messages)
    if shared < _LEAST_CACHED_CHARS:
        return mark
    for number, message in enumerate(messages):
        text = message.content
        if message.images or message.documents or message.tool_calls or message.role == "tool":
            break  # Requests that share their text need not share these.
        can_mark = in_replies or message.role != "assistant"
        if shared < len(text):
            start = max(0, shared - _MOST_CHARS_GIVEN_UP)
            cut = text.rfind("\n", start, shared) + 1
            if not cut and start:
                cut = max(0, text.rfind(" ", start, shared)) or shared
            # No block may be blank.
            return (number, cut) if can_mark and text[:cut].strip() and text[cut:].strip() else mark
        if can_mark and text.strip():
            mark = (number, len(text))
        shared -= len(text)
    return mark
