"""Takes an endpoint's keys out of a reply that repeats them, as a proxy that reports errors as text does."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import convert, json, to_builtins

from forge.core.chat import Reply
from forge.core.events import BlockEnd, BlockStart, ReasoningDelta, StreamEvent, TextDelta, ToolCallDelta
from forge.core.text import scrubbed

_Delta = TextDelta | ReasoningDelta | ToolCallDelta


def without_keys(reply: Reply, keys: Sequence[str]) -> Reply:
    encoded = json.encode(reply).lower()
    if not any(key.encode().lower() in encoded for key in keys):
        return reply
    return convert(_scrubbed_data(to_builtins(reply), keys), Reply)


def _scrubbed_data(value: Any, keys: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {scrubbed(name, keys): _scrubbed_data(each, keys) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed_data(each, keys) for each in value]
    return scrubbed(value, keys) if isinstance(value, str) else value


class StreamScrubber:
    """A key comes in pieces, so text that could be the start of one waits for what follows it."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [key.lower() for key in keys]
        self._initials = re.compile("|".join(re.escape(key[0]) for key in keys), re.I)
        self._longest = max(map(len, keys))
        self._held: dict[int, _Delta] = {}

    def feed(self, events: list[StreamEvent]) -> list[StreamEvent]:
        out: list[StreamEvent] = []
        for event in events:
            if isinstance(event, _Delta):
                out += self._due(event)
            elif isinstance(event, BlockStart):
                names = scrubbed(event.id, self._keys), scrubbed(event.name, self._keys)
                out.append(BlockStart(event.index, event.kind, *names))
            elif isinstance(event, BlockEnd):
                signature = _scrubbed_data(event.signature, self._keys)
                out += [*self._released([event.index]), BlockEnd(event.index, signature)]
            else:
                out += [*self._released(list(self._held)), event]
        return out

    def _due(self, delta: _Delta) -> list[_Delta]:
        held = self._held.pop(delta.index, None)
        text = scrubbed((held.text if held else "") + delta.text, self._keys)
        for initial in self._initials.finditer(text, max(0, len(text) - self._longest)):
            rest = text[initial.start() :]
            if any(key.startswith(rest.lower()) for key in self._keys):
                text, self._held[delta.index] = text[: initial.start()], type(delta)(delta.index, rest)
                break
        return [type(delta)(delta.index, text)] if text else []

    def _released(self, indexes: list[int]) -> list[_Delta]:
        return [self._held.pop(index) for index in indexes if index in self._held]
