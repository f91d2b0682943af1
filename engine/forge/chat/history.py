"""What the model is shown of the memories and of the chat so far."""

from collections.abc import Sequence

from msgspec.structs import replace

from forge.call.scope import CallScope
from forge.chat.records import ChatMessage, Memory
from forge.core.chat import Message, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Route

MOST_MESSAGES = 20
_TOKENS_FOR_REPLY = 4096


def memory_prompt(memories: Sequence[Memory]) -> str:
    lines = [f"- {each.key}: {each.value} (confidence {each.confidence:g})" for each in memories]
    heading = "What you remember about the user, with a confidence from 0 to 1. Use it where it helps."
    return "\n".join([heading, *lines]) if lines else ""


def exchanges(kept: Sequence[ChatMessage]) -> list[list[Message]]:
    """Each recent question, with its reply if that has text and did not fail."""
    found = []
    for question, reply in zip(kept[::2], kept[1::2], strict=True):
        if reply.status != "failed" and reply.content.strip():
            found.append([Message("user", question.content), Message("assistant", reply.content)])
        elif not (reply.error and reply.error.code in (ErrorCode.OVERFLOW, ErrorCode.REFUSED)):
            found.append([Message("user", question.content)])
    found = found[-MOST_MESSAGES:]
    while sum(map(len, found)) > MOST_MESSAGES:
        del found[0]
    return found


def with_history(request: Request, history: Sequence[list[Message]]) -> Request:
    """Questions in a row become one message, since many chat templates refuse roles that do not alternate."""
    *messages, question = request.messages
    for message in (*(message for exchange in history for message in exchange), question):
        if not messages or messages[-1].role != message.role:
            messages.append(message)
        elif messages[-1].content != message.content:
            messages[-1] = Message(message.role, f"{messages[-1].content}\n\n{message.content}")
    return replace(request, messages=tuple(messages))


async def fitting(
    history: list[list[Message]], request: Request, route: Route, scope: CallScope
) -> list[list[Message]]:
    """The newest exchanges that leave room for a reply, as the pre-flight stage counts."""
    if not history:
        return history
    try:
        target = await scope.first_target(route)
    except CallError:
        return history  # The call itself reports it.
    served = target.info and (target.info.window or target.info.max_window)
    if not (windows := [each for each in (target.settings.context_window, served) if each]):
        return history
    room = min(windows) - (request.max_tokens or min(min(windows) // 4, _TOKENS_FOR_REPLY))
    while history:
        whole = with_history(request, history)
        if (
            whole.most_input_tokens() <= room
            or await scope.service.stages.preflight.count(whole, target) <= room
        ):
            break
        history = history[1:]
    return history
