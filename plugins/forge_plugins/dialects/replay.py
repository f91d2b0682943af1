"""Sends a model's turn back in the order in which it was written, as signed reasoning demands."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from forge import Message, Thought, ToolCall
from forge_plugins.dialects.learning import Refused, thought_key
from forge_plugins.dialects.prompting import own_signature


class Position(Struct):
    """How much of a reply's answer has come."""

    characters: int = 0
    calls: int = 0

    def note(self) -> dict[str, Any]:
        """For a thought's signature, since a Message keeps its thoughts, text and calls apart."""
        return {"after": [self.characters, self.calls]} if self.characters or self.calls else {}


def in_order(message: Message, api: str, refused: Refused) -> Iterator[Thought | str | ToolCall]:
    """Leaves out blank text, and the thoughts that the server has refused."""
    text, written, called = message.content, 0, 0
    for thought in (*message.thoughts, None):
        characters, calls = _after(thought, api) if thought else (len(text), len(message.tool_calls))
        if text[written:characters].strip():
            yield text[written:characters]
            written = characters
        yield from message.tool_calls[called:calls]
        called = max(called, calls)
        if thought and not (refused and thought_key(thought) in refused):
            yield thought


def _after(thought: Thought, api: str) -> tuple[int, int]:
    match own_signature(thought.signature, api).get("after"):
        case [int(characters), int(calls)] if characters >= 0 and calls >= 0:
            return characters, calls
    return 0, 0
