"""Adds HTML to kept messages, and to a reply's events as they come."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from forge.chat.events import ChatEvent, Done, Html, Restarted, SpecialistEvent, Text
from forge.chat.markdown import html_of
from forge.store.chat_records import ChatMessage, Work

_BATCH_SECONDS = 0.05
_RESTS_PER_RENDER = 5


def with_html(message: ChatMessage) -> ChatMessage:
    if message.role == "user":
        return message
    return replace(message, html=html_of(message.content), work=[_rendered(each) for each in message.work])


def _rendered(work: Work) -> Work:
    return replace(work, html=html_of(work.content))


class LiveHtml:
    """Gathers a reply's events into batches with their HTML. The longer a render takes, the rarer it is."""

    def __init__(self) -> None:
        self._waiting: list[ChatEvent] = []
        self._text = ""
        self._rendered_length = 0
        self._next_render = 0.0

    def add(self, event: ChatEvent) -> None:
        self._waiting.append(event)

    async def batches(self, replying: asyncio.Task[Any]) -> AsyncIterator[list[ChatEvent]]:
        while self._waiting or not replying.done():
            await asyncio.wait([replying], timeout=_BATCH_SECONDS)
            events, self._waiting = self._waiting, []
            if events or self._render_is_due():
                yield await asyncio.to_thread(self._with_html, events)
        replying.result()

    def _render_is_due(self) -> bool:
        return len(self._text) > self._rendered_length and time.monotonic() >= self._next_render

    def _with_html(self, events: list[ChatEvent]) -> list[ChatEvent]:
        for event in events:
            if isinstance(event, Text):
                self._text += event.text
            elif isinstance(event, Restarted):
                self._text, self._rendered_length = "", 0
        events = [
            SpecialistEvent(_rendered(each.work)) if isinstance(each, SpecialistEvent) else each
            for each in events
        ]
        if events and isinstance(last := events[-1], Done):
            events[-1] = Done(with_html(last.message))
        elif self._render_is_due():
            started = time.monotonic()
            events.append(Html(html_of(self._text)))
            self._rendered_length = len(self._text)
            self._next_render = started + (time.monotonic() - started) * (1 + _RESTS_PER_RENDER)
        return events
