"""A model's Markdown as HTML that runs nothing and loads nothing."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Sequence
from functools import cache
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from msgspec.structs import replace

from forge.chat.events import ChatEvent, Done, Html, SpecialistEvent, Text
from forge.core import limits
from forge.store.chats import ChatMessage, Work

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_MOST_NESTING = 20
_MOST_CELLS = 100_000
_BATCH_SECONDS = 0.05
_RESTS_PER_RENDER = 5


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        tokens[index].attrs |= {"target": "_blank", "rel": "noopener noreferrer nofollow"}
        return self.renderToken(tokens, index, options, env)

    def th_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        # The console's content security policy allows no style attribute.
        if style := tokens[index].attrs.pop("style", None):
            tokens[index].attrs["align"] = str(style).removeprefix("text-align:")
        return self.renderToken(tokens, index, options, env)

    td_open = th_open


@cache
def _parser() -> MarkdownIt:
    options = {"html": False, "breaks": True, "maxNesting": _MOST_NESTING}
    # Each use of a reference repeats its address, so a short text could make a huge page.
    parser = _Parser("js-default", options, renderer_cls=_Renderer).disable(["image", "reference"])
    parser.render("a")  # It compiles its rules on first use, which threads must not share.
    return parser


def html_of(markdown: str) -> str:
    """Plain text if it is too large, or so deep that the parser would leave some out."""
    if len(markdown) <= limits.MARKDOWN_CHARS and _most_cells(markdown) <= _MOST_CELLS:
        parser = _parser()
        tokens = parser.parse(markdown)
        if all(token.level < _MOST_NESTING - 1 for token in tokens):
            return str(parser.renderer.render(tokens, parser.options, {}))
    return f"<pre>{escape(markdown)}</pre>"


def _most_cells(markdown: str) -> int:
    """A table's short rows are filled out to its width."""
    lines = markdown.splitlines()
    return len(lines) * max((line.count("|") for line in lines), default=0)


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
        self._text += "".join(event.text for event in events if isinstance(event, Text))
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
