"""Sends the texts that many rows want embedded or scored in shared requests, called packs.

Steps ask for one text at a time, so the store holds each text once and only misses come here.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from forge.call.caller import CacheMiss, Miss
from forge.call.routing import ResolvedRoute
from forge.core import limits
from forge.core.calls import leaves_pending
from forge.core.chat import Reply, Request, Usage
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import Target

Send = Callable[[Request, ResolvedRoute, Miss], Awaitable[Reply]]

_QUIET_SECONDS = 0.01
_MAY_BE_ONE_TEXTS_FAULT = (ErrorCode.OVERFLOW, ErrorCode.INVALID_REQUEST, ErrorCode.REFUSED, ErrorCode.SERVER)


class PackSize(Struct):
    texts: int = 0
    characters: int = 0

    def take(self, request: Request, most_texts: int = limits.PACK_TEXTS) -> bool:
        """False if there is no room for the request's text. The first always fits."""
        characters = self.characters + len(request.messages[-1].content)
        if self.texts and (self.texts >= most_texts or characters > limits.PACK_CHARS):
            return False
        self.texts, self.characters = self.texts + 1, characters
        return True


def pack_key(request: Request, route: ResolvedRoute, miss: CacheMiss) -> Hashable:
    """Equal for texts that may share a request."""
    lineage = miss.how.lineage
    return route, request.dimensions, request.messages[:-1], lineage.step, lineage.combination


class _Text(Struct):
    request: Request
    miss: CacheMiss
    answer: asyncio.Future[Reply]


class _Pack:
    def __init__(self, route: ResolvedRoute) -> None:
        self.route = route
        self.texts: list[_Text] = []
        self.size = PackSize()
        self.is_full = asyncio.Event()
        self.waiters = 0
        self.task: asyncio.Task[None] | None = None


class Packer:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._open: dict[Hashable, _Pack] = {}
        self._most_texts: dict[ResolvedRoute, int] = {}
        """For a route that refused a pack and then took both its halves."""

    async def fetch(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> Reply:
        key, most = pack_key(request, route, miss), self._most_texts.get(route, limits.PACK_TEXTS)
        pack = self._open.get(key)
        if pack is None or not pack.size.take(request, most):
            if pack is not None:
                pack.is_full.set()
            pack = self._open[key] = _Pack(route)
            pack.size.take(request)
            pack.task = asyncio.create_task(self._fill_and_send(key, pack))
        pack.texts.append(text := _Text(request, miss, asyncio.get_running_loop().create_future()))
        pack.waiters += 1
        try:
            return await text.answer
        finally:
            pack.waiters -= 1
            if text.answer.cancelled() and not pack.waiters and pack.task is not None:
                self._close(key, pack)
                pack.task.cancel()

    def _close(self, key: Hashable, pack: _Pack) -> None:
        if self._open.get(key) is pack:
            del self._open[key]

    async def _fill_and_send(self, key: Hashable, pack: _Pack) -> None:
        """A pack goes once it is full, or no text has joined it for a moment."""
        seen = 0
        while not pack.is_full.is_set() and seen != len(pack.texts):
            seen = len(pack.texts)
            try:
                await asyncio.wait_for(pack.is_full.wait(), _QUIET_SECONDS)
            except TimeoutError:
                await asyncio.sleep(0)  # If the loop was held up, rows that were ready have yet to run.
        self._close(key, pack)
        await self._answer(pack.texts, pack.route)
        pack.texts.clear()

    async def _answer(self, texts: list[_Text], route: ResolvedRoute) -> bool:
        """Gives each text its reply or its error. True if all have a reply."""
        first, miss = texts[0].request, _PackMiss(texts)
        messages = (*first.messages[:-1], *(each.request.messages[-1] for each in texts))
        try:
            await self._send(replace(first, messages=messages), route, miss)
        except Exception as error:
            if len(texts) > 1 and _may_pass_in_parts(error):
                return await self._halve(texts, route, error)
            for text in texts:
                if not text.answer.done():
                    text.answer.set_exception(copy(error) if isinstance(error, CallError) else error)
            return False
        for text, reply in zip(texts, miss.replies, strict=True):
            if not text.answer.done():
                text.answer.set_result(reply)
        return True

    async def _halve(self, texts: list[_Text], route: ResolvedRoute, refusal: Exception) -> bool:
        """One half after the other, so that a step whose every text is refused is soon given up."""
        middle = (len(texts) + 1) // 2
        answered = [await self._answer(half, route) for half in (texts[:middle], texts[middle:])]
        if all(answered) and isinstance(refusal, CallError) and refusal.code is not ErrorCode.SERVER:
            self._most_texts[route] = min(middle, self._most_texts.get(route, middle))
        return all(answered)


def _may_pass_in_parts(error: Exception) -> bool:
    return (
        isinstance(error, CallError) and error.code in _MAY_BE_ONE_TEXTS_FAULT and not leaves_pending(error)
    )


class _PackMiss:
    """Keeps a pack's reply as one reply for each text."""

    def __init__(self, texts: Sequence[_Text]) -> None:
        self._texts = texts
        self.how, self.emit = texts[0].miss.how, texts[0].miss.emit
        self.replies: list[Reply] = []

    def keep(self, reply: Reply, target: Target, weights: str | None) -> None:
        if weights is not None:
            kind = "embedded" if target.endpoint.runtime else target.server.kind
            reply.weights = f"{kind} {weights[-16:]}"
        # A server counts only the whole pack. These even shares add up to that, for `forge store info`.
        share, rest = divmod(reply.usage.input_tokens if reply.usage else 0, len(self._texts))
        for place, (text, vector) in enumerate(zip(self._texts, reply.vectors, strict=True)):
            usage = reply.usage and Usage(share + (place < rest), 0)
            self.replies.append(replace(reply, usage=usage, vectors=(vector,)))
            text.miss.keep(self.replies[-1], target, weights)

    def failed_before(self) -> bool:
        return any(text.miss.failed_before() for text in self._texts)

    def note_own_fault(self) -> None:
        if len(self._texts) == 1:
            self._texts[0].miss.note_own_fault()
