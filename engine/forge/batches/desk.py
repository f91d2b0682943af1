"""Decides which of a run's calls go by batch, and gives the attempt loop their replies."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from copy import copy

from msgspec.structs import replace

from forge.batches.book import Book
from forge.batches.waves import Waves
from forge.call.governor import Governor
from forge.call.recall import digest
from forge.call.store import Store
from forge.core.batches import BatchApi, BatchDialect
from forge.core.errors import CallError
from forge.core.servers import HttpRequest, HttpResponse, Target
from forge.core.settings import Endpoint
from forge.core.text import counted

log = logging.getLogger("forge")

_SECONDS_BETWEEN_TRIES = 0.2


class Desk:
    """Without `submits`, it only collects what earlier runs submitted."""

    def __init__(self, governor: Governor, store: Store, *, submits: bool, fresh: bool) -> None:
        self._governor = governor
        self._store = store
        self._submits = submits
        self._book = Book(store)
        self._waves = Waves(governor, self._book, submits=submits, fresh=fresh)
        self._apis: dict[str, BatchApi | None] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._has_turn = False

    @asynccontextmanager
    async def open(self, stopping: asyncio.Event) -> AsyncIterator[None]:
        self._governor.dispatcher.batches = self
        try:
            await self._take_turn(stopping)
            yield
        finally:
            for probe in self._probes.values():
                probe.cancel()
            await self._waves.aclose()
            try:
                for batch in self._book.tidy() if self._has_turn else ():
                    log.warning(
                        "Batch %s (%s) is left running. The next run that needs its replies collects them.",
                        batch.id or batch.name,
                        counted(batch.size, "call"),
                    )
            finally:
                self._book.unlock()

    async def _take_turn(self, stopping: asyncio.Event) -> None:
        if not self._book.try_lock():
            log.info("Another run of this pipeline is tending its batches; waiting for it to end.")
            while not self._book.try_lock():
                with suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), _SECONDS_BETWEEN_TRIES)
                    return
        self._has_turn = True
        if self._book.tidy() and not self._submits:
            log.info("An earlier run left batches. Calls that are in them wait for them; the rest run live.")

    def holds(self, key: bytes, endpoint: Endpoint, model: str) -> bool:
        return self._book.batch_of(self._item(key, endpoint, model)) is not None

    async def discover(self, target: Target) -> None:
        if (name := target.endpoint.id) not in self._apis:
            if name not in self._probes:
                self._probes[name] = asyncio.create_task(self._probe(target))
            try:
                await asyncio.shield(self._probes[name])
            except CallError as error:
                raise copy(error) from None

    def choose(self, key: bytes, targets: list[Target]) -> Target | None:
        able = [target for target in targets if self._apis[target.endpoint.id]]
        holding = (target for target in able if self.holds(key, target.endpoint, target.model))
        return next(holding, able[0] if able and self._submits else None)

    def priced(self, target: Target) -> Target:
        api, price = self._apis[target.endpoint.id], target.settings.price
        if api is None or price is None:
            return target
        return replace(target, settings=replace(target.settings, price=price.times(api.price_share)))

    async def send(
        self, key: bytes, sent: HttpRequest, target: Target, read: Callable[[HttpResponse], Awaitable[None]]
    ) -> None:
        item, api = self._item(key, target.endpoint, target.model), self._apis[target.endpoint.id]
        assert api is not None
        response = await self._waves.response(item, sent, api, target)
        try:
            await read(response)
        except CallError:
            self._store.collect(item)
            raise
        self._store.collect(item)

    def waiting_for(self) -> str | None:
        if not self._has_turn:
            return "another run of this pipeline"
        if not (watches := self._waves.watches):
            return None
        places = ", ".join(sorted({watch.target.endpoint.id for watch in watches}))
        done, size = sum(watch.done for watch in watches), sum(watch.batch.size for watch in watches)
        batches = counted(len(watches), "batch", "batches")
        return f"{batches} on {places} ({done:,} of {size:,} calls done)"

    def _item(self, key: bytes, endpoint: Endpoint, model: str) -> bytes:
        settings = self._governor.settings.model(model)
        whose = self._store.pipeline, endpoint.root, model, settings.revision, settings.transcript_guard
        return digest((key, whose))

    async def _probe(self, target: Target) -> None:
        try:
            endpoint, dialect = target.endpoint, self._governor.stages.dialect(target.api)
            api = dialect.batch_api(target) if isinstance(dialect, BatchDialect) else None
            if self._submits and not (api and await api.is_offered()):
                log.warning("%s has no batch API that forge can use, so its calls run live.", endpoint.id)
                api = None
            self._apis[endpoint.id] = api
        finally:
            del self._probes[target.endpoint.id]
