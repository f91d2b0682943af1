"""From a raw reply to an answer, or to the reason why it is none."""

from msgspec.structs import replace

from forge.call.reasoning import split_reasoning
from forge.call.transcript import without_leak
from forge.call.trimming import trimmed, without_turn_end
from forge.core.chat import Reply, Request, Thought
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Settings


def tidied(raw: Reply, request: Request, settings: Settings) -> Reply:
    """The reply with its reasoning apart, and without leaked markers or turns, or white space round it."""
    opener_may_be_missing = (
        "</think>" in raw.text
        and not raw.thoughts
        and not any("</think>" in message.content for message in request.messages)
    )
    reasoning, text = split_reasoning(raw.text, opener_may_be_missing)
    kept = without_turn_end(without_leak(text) if settings.model(raw.model).transcript_guard else text)
    answer = trimmed(kept)
    if answer == raw.text:
        return raw
    return replace(
        raw,
        text=answer,
        untrimmed=None if answer == kept else kept,
        thoughts=(*raw.thoughts, Thought(reasoning)) if reasoning else raw.thoughts,
        # The answer had ended before the limit was reached.
        finish_reason="stop" if kept != text and raw.finish_reason == "length" else raw.finish_reason,
    )


def fault_in(reply: Reply, allow_truncated: bool) -> CallError | None:
    has_content = bool(reply.tool_calls or reply.text.strip())
    if reply.finish_reason == "refusal":
        return CallError(ErrorCode.REFUSED, f"the model or its filter refused: {reply.text[:200]!r}")
    if reply.finish_reason == "length" and not (allow_truncated and has_content and not reply.tool_calls):
        count = f" after {reply.usage.output_tokens} tokens" if reply.usage else ""
        advice = ", or set allow_truncated" if has_content and not allow_truncated else ""
        return CallError(
            ErrorCode.TRUNCATED, f"the reply hit the length limit{count}; raise max_tokens{advice}"
        )
    if not has_content:
        return CallError(ErrorCode.EMPTY_RESPONSE, "the model finished with no content but reasoning")
    return None
