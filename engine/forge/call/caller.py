"""The caller of a run: it answers from the store, and buys only what the store lacks."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from math import nan
from typing import Any, Protocol

from msgspec import Struct, json
from msgspec.structs import replace

from forge.call.answers import fault_for_step, tidied
from forge.call.cache import Lookup, Replies
from forge.call.routing import ResolvedRoute
from forge.call.vectors import SameModel, from_stored, stored_form
from forge.core.calls import AppRequest, AskOptions, FailedEarlier, Lineage, RunStopped, Work, leaves_pending
from forge.core.chat import Message, Reply, Request
from forge.core.errors import CallError
from forge.core.events import RunEvent
from forge.core.servers import Target
from forge.core.settings import Route
from forge.core.values import digest

_encode = json.Encoder().encode

CallNoter = Callable[[Lineage, Request, Reply | None, CallError | None], None]
"""Told how each call ended, reused ones too. It never raises."""


class Miss(Protocol):
    """What the attempt loop needs of the store, for one reply or for a pack of them."""

    how: AskOptions
    emit: Callable[[RunEvent], None] | None

    def keep(self, reply: Reply, target: Target, weights: str | None) -> None: ...

    def failed_before(self) -> bool: ...

    def note_own_fault(self) -> None: ...


class CacheMiss(Struct, gc=False):
    """A reply that the store lacks."""

    how: AskOptions
    lookup: Lookup
    cache: Replies
    emit: Callable[[RunEvent], None] | None = None
    """Reaches the run's observers, if it has any. It never raises."""

    def keep(self, reply: Reply, target: Target, weights: str | None) -> None:
        self.cache.keep(self.lookup, stored_form(reply), target, weights)

    def failed_before(self) -> bool:
        """In an earlier run, this call failed on a server that was serving others."""
        return self.cache.had_own_fault(self.lookup)

    def note_own_fault(self) -> None:
        self.cache.note_own_fault(self.lookup)


class ReplySource(Protocol):
    """Where the replies that are not stored come from: servers in a run, guesses in a plan."""

    def resolve(self, route: Route) -> ResolvedRoute: ...

    def fetch(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> Awaitable[Reply]:
        """A raw reply. If it was paid for, `miss.keep` has it before anything else does."""

    async def listed_window(self, route: ResolvedRoute) -> int | None:
        """What the first server that can be reached says of its model's window. Raises CallError."""

    def rejected(self, model: str, fault: CallError) -> None:
        """A reply that it gave is no answer."""

    async def call_app(
        self, request: AppRequest, lineage: Lineage, emit: Callable[[RunEvent], None] | None = None
    ) -> Any: ...


class StoredCaller:
    def __init__(self, source: ReplySource, cache: Replies, same_model: SameModel | None = None) -> None:
        """`same_model` knows of vectors that an earlier caller gave, and that are still in use."""
        self._source = source
        self.cache = cache
        self._same_model = same_model or SameModel()
        self.emit: Callable[[RunEvent], None] | None = None
        self.note_call: CallNoter | None = None
        self._under_way: dict[object, list[asyncio.Future[CallError | None]]] = {}
        """For each reply or result being made, the equal calls that wait for it."""

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        resolved, fresh = self._source.resolve(route), how.fresh
        lookup = _lookup_of(request, resolved, how)
        try:
            while True:
                if (stored := await self.cache.find(lookup, fresh=fresh)) is not None:
                    raw = from_stored(stored.reply)
                    raw.reused = stored.run != self.cache.run
                    if stored.asked != resolved.first_model:
                        raw.fallback_from = None
                elif (wanted := (lookup.key, lookup.name, route)) in self._under_way:
                    await self._wait_for(wanted)
                    continue
                else:
                    miss = CacheMiss(how, lookup, self.cache, self.emit)
                    self._under_way[wanted] = []
                    try:
                        raw = await self._source.fetch(request, resolved, miss)
                    except BaseException as error:
                        self._wake(wanted, error)
                        if isinstance(error, CallError) and not leaves_pending(error):
                            self.cache.forget(lookup)
                        raise
                    self._wake(wanted)
                reply = tidied(raw, request, resolved.settings)
                fault = fault_for_step(reply, request, how)
                # No model gave a plan's made-up vector.
                if fault is None and request.purpose is not None and reply.model:
                    self._same_model.check(reply, request, resolved)
                    reply.usage = None  # Servers count a whole pack, and not each of its texts.
                if price := resolved.settings.model(reply.model).price:
                    reply.usd = price.of(reply.usage) * reply.price_share if reply.usage else nan
                if fault is None:
                    if self.note_call is not None:
                        self.note_call(how.lineage, request, reply, None)
                    return reply
                if not reply.reused:
                    self._source.rejected(reply.model, fault)
                elif how.may_fail:
                    fault = FailedEarlier(fault.code, fault.message)
                else:
                    fresh = True
                    continue
                fault.reply = reply
                raise fault
        except CallError as error:
            if self.note_call is not None and not leaves_pending(error):
                self.note_call(how.lineage, request, error.reply, error)
            raise

    async def window(self, route: Route, how: AskOptions) -> int | None:
        resolved = self._source.resolve(route)

        async def listed() -> Message:
            return Message("tool", str(await self._source.listed_window(resolved) or 0))

        if declared := resolved.declared_window():
            return declared
        model = resolved.first_model
        work = Work(("window", model), resolved.revisions.get(model), is_shared=True)
        return int((await self.stored(work, listed, how)).content) or None

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        def key(whose: object) -> bytes:
            return digest((*work.inputs, whose, work.version))

        cache, fresh = self.cache, how.fresh
        lineage = None if work.is_shared else how.lineage
        lookup = Lookup(
            key(None), partial(key, how.lineage.path), lineage, None, has_revision=work.is_step_result
        )
        while True:
            if (stored := await cache.find(lookup, fresh=fresh)) is not None:
                result = json.decode(stored.reply, type=Message)
                # A run tries a failed tool again. A replay, which is no run, shows what happened.
                if not result.is_error or cache.run in (stored.run, 0):
                    return result
                fresh = True
            elif (wanted := (lookup.key, lookup.name)) in self._under_way:
                await self._wait_for(wanted)
            else:
                self._under_way[wanted] = []
                try:
                    result = await make()
                except BaseException as error:
                    self._wake(wanted, error)
                    raise
                self._wake(wanted)
                cache.keep(lookup, _encode(result))
                return result

    async def call_app(self, request: AppRequest, lineage: Lineage) -> Any:
        if self.note_call is None:
            return await self._source.call_app(request, lineage, self.emit)
        text = f"{request.method} {request.path}\n\n{(request.body or b'').decode()}".strip()
        sent = Request((Message("user", text),))
        try:
            value = await self._source.call_app(request, lineage, self.emit)
        except CallError as error:
            if not leaves_pending(error):
                self.note_call(lineage, sent, None, error)
            raise
        text = value if isinstance(value, str) else _encode(value).decode()
        self.note_call(lineage, sent, Reply(text, "stop", endpoint=request.endpoint), None)
        return value

    def _wake(self, wanted: object, failure: BaseException | None = None) -> None:
        """The equal calls that waited share its error, or look in the store again."""
        for waiter in self._under_way.pop(wanted):
            if not waiter.done():
                waiter.set_result(shared_error(failure) if isinstance(failure, CallError) else None)

    async def _wait_for(self, wanted: object) -> None:
        self._under_way[wanted].append(waiter := asyncio.get_running_loop().create_future())
        if error := await waiter:
            raise copy(error)


def shared_error(failure: CallError) -> CallError | None:
    """For the equal calls that waited. One that was called off says nothing of those in another step."""
    is_called_off = leaves_pending(failure) and not isinstance(failure, RunStopped)
    return None if is_called_off else copy(failure)


def _lookup_of(request: Request, route: ResolvedRoute, how: AskOptions) -> Lookup:
    """At temperature 0, and for a vector or a score, equal requests share a reply."""
    if request.optional:
        request = replace(request, optional=())
    key = digest((request, None))
    if request.temperature == 0 or request.purpose is not None:
        return Lookup(key, lambda: key, None, route)
    return Lookup(key, lambda: digest((request, how.lineage.path)), how.lineage, route)
