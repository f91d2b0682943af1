"""What the model is shown of the memories and of the chat so far."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from forge.call.scope import CallScope
from forge.core.chat import Message, Request
from forge.core.errors import CallError
from forge.core.settings import Route
from forge.store.chat_records import ChatMessage, Memory

Exchange = tuple[Message, Message]
_MOST_EXCHANGES = 10
_TOKENS_FOR_REPLY = 4096


def memory_prompt(memories: Sequence[Memory]) -> str:
    lines = [f"- {each.key}: {each.value} (confidence {each.confidence:g})" for each in memories]
    heading = "What you remember about the user, with a confidence from 0 to 1. Use it where it helps."
    return "\n".join([heading, *lines]) if lines else ""


def exchanges(kept: Sequence[ChatMessage]) -> list[Exchange]:
    """The recent questions that were answered. Any other may be what the server refused."""
    return [
        (Message("user", question.content), Message("assistant", reply.content))
        for question, reply in pairwise(kept)
        # A file that was damaged may have lost half of an exchange.
        if question.role == "user" and reply.id == question.id + 1
        if reply.status != "failed" and reply.content.strip()
    ][-_MOST_EXCHANGES:]


def with_history(request: Request, history: Sequence[Exchange]) -> Request:
    *system, question = request.messages
    return replace(request, messages=(*system, *(each for pair in history for each in pair), question))


async def fitting(
    history: list[Exchange], request: Request, route: Route, scope: CallScope
) -> list[Exchange]:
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
