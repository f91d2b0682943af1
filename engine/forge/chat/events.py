"""What happens during a reply. As JSON, each has its `type`."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from forge.store.chat_records import Chat, ChatError, ChatMessage, Spent, Work


class Started(Struct, tag_field="type", tag="start"):
    """Always first. The chat now has a title."""

    chat: Chat
    question: ChatMessage


class Text(Struct, tag_field="type", tag="text"):
    """To append."""

    text: str


class Reasoning(Struct, tag_field="type", tag="reasoning"):
    """To append."""

    text: str


class Restarted(Struct, tag_field="type", tag="restart"):
    """An agent's answer broke off and begins again. Drop the text and reasoning so far."""


class Html(Struct, tag_field="type", tag="html"):
    """All the text so far, rendered. It replaces the last."""

    html: str


class Planned(Struct, tag_field="type", tag="plan"):
    """The whole plan, whenever a status in it changes."""

    plan: dict[str, Any]


class SpecialistEvent(Struct, tag_field="type", tag="specialist"):
    """It replaces the work with the same `number`."""

    work: Work


class ThinkingEvent(Struct, tag_field="type", tag="thinking"):
    """To append to the `thinking` of the work with this `number`."""

    number: int
    text: str


class Used(Struct, tag_field="type", tag="usage"):
    usage: Spent


class Failed(Struct, tag_field="type", tag="error"):
    error: ChatError


class Done(Struct, tag_field="type", tag="done"):
    """Always last, after an error too. The reply as it is kept, which replaces all that was streamed."""

    message: ChatMessage


ChatEvent = (
    Started
    | Text
    | Reasoning
    | Restarted
    | Html
    | Planned
    | SpecialistEvent
    | ThinkingEvent
    | Used
    | Failed
    | Done
)
Emit = Callable[[ChatEvent], None]
