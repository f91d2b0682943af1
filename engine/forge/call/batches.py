"""The transport that gathers a run's calls into providers' batches, and submits each batch once."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from copy import copy

from msgspec import Struct

from forge.call.caller import CacheMiss
from forge.call.markers import guarded
from forge.call.reader import ReplyReader
from forge.call.routing import Backend
from forge.call.scope import CallScope
from forge.call.transport import Call
from forge.call.waves import Entry, Waves
from forge.core.errors import CallError
from forge.core.servers import HttpRequest, Target
from forge.core.stages import Attempt, BatchApi, BatchDialect, Slot
from forge.core.text import counted
from forge.core.values import digest
from forge.store.batches import BatchItem, BatchTable
from forge.store.locks import run_lock
from forge.store.replies import Store

log = logging.getLogger("forge")


class _BatchSlot(Struct, frozen=True):
    """A batched call takes no part of an endpoint's live limits."""

    target: Target
    shared_prefix: int = 0

    def release(self, attempt: Attempt | None) -> None:
        pass


class BatchTransport:
    """Without `submits`, it only collects what earlier runs submitted."""

    def __init__(self, scope: CallScope, store: Store, *, submits: bool, fresh: bool) -> None:
        self._scope = scope
        self._store = store
        self._submits = submits
        self._table = BatchTable(store)
        self._waves = Waves(scope, self._table, submits=submits, fresh=fresh)
        self._apis: dict[str, BatchApi | None] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._has_turn = False
        self._unclaimed: dict[bytes, dict[bytes, None]] = {}
        """By request: the items that earlier runs left, and that no call of this run has taken."""
        self._taken: dict[bytes, bytes] = {}
        self._adopted: set[bytes] = set()

    @asynccontextmanager
    async def open(self, stopping: asyncio.Event) -> AsyncIterator[None]:
        self._scope.batches = self
        holder = "Another run of this pipeline is tending its batches"
        async with run_lock(
            self._store.file, ("batches", self._store.pipeline), holder, stopping
        ) as has_lock:
            self._has_turn = has_lock
            if has_lock and self._table.tidy() and not self._submits:
                log.info(
                    "An earlier run left batches. Calls that are in them wait for them; the rest run live."
                )
            for request, item in self._table.items():
                self._unclaimed.setdefault(request, {})[item] = None
            try:
                yield
            finally:
                for probe in self._probes.values():
                    probe.cancel()
                await self._waves.aclose()
                for batch in self._table.tidy() if has_lock else ():
                    log.warning(
                        "Batch %s (%s) is left running. The next run that needs its replies collects them.",
                        batch.id or batch.name,
                        counted(batch.size, "call"),
                    )

    def holds(self, call: Call, backend: Backend | Target) -> bool:
        return self._table.batch_of(self._item(call, backend).name) is not None

    async def discover(self, target: Target) -> None:
        if (name := target.endpoint.id) not in self._apis:
            if name not in self._probes:
                self._probes[name] = asyncio.create_task(self._probe(target))
            try:
                await asyncio.shield(self._probes[name])
            except CallError as error:
                raise copy(error) from None

    async def admit(self, call: Call, targets: Sequence[Target]) -> Slot | None:
        able = [target for target in targets if self._apis[target.endpoint.id]]
        holding = (target for target in able if self.holds(call, target))
        chosen = next(holding, able[0] if able and self._submits else None)
        return _BatchSlot(chosen) if chosen else None

    def price_share(self, target: Target) -> float:
        api = self._apis[target.endpoint.id]
        return api.price_share if api else 1

    async def send(
        self, call: Call, sent: HttpRequest, target: Target, backend: Backend, reader: ReplyReader
    ) -> None:
        """The result stays in the store until it has been read."""
        item, api = self._item(call, target), self._apis[target.endpoint.id]
        assert api is not None
        request = guarded(call.request) if target.settings.transcript_guard else call.request
        response = await self._waves.response(item, Entry(request, sent, target), api)
        try:
            await reader.read(response)
        except CallError:
            self._store.collect(item.name)
            raise
        self._store.collect(item.name)

    def waiting_for(self) -> str | None:
        if not self._has_turn:
            return "another run of this pipeline"
        if not (pollers := self._waves.pollers):
            return None
        places = ", ".join(sorted({each.target.endpoint.id for each in pollers}))
        done, size = sum(each.done for each in pollers), sum(each.batch.size for each in pollers)
        batches = counted(len(pollers), "batch", "batches")
        return f"{batches} on {places} ({done:,} of {size:,} calls done)"

    def _item(self, call: Call, asked: Backend | Target) -> BatchItem:
        """As with replies, a call takes its own item, else another of its request, else a new one."""
        assert isinstance(call.miss, CacheMiss)
        lookup, settings = call.miss.lookup, self._scope.settings.model(asked.model)
        whose = (
            self._store.pipeline,
            asked.endpoint.root,
            asked.model,
            settings.revision,
            settings.transcript_guard,
        )
        own, request = digest((lookup.own_key(), whose)), digest((lookup.key, whose))
        if (left := self._unclaimed.get(request)) is None:
            return BatchItem(own, request)
        if own not in self._taken:
            new = digest((own, self._store.run)) if own in self._adopted else own
            name = self._taken[own] = own if own in left else next(iter(left), new)
            left.pop(name, None)
            self._adopted.add(name)
        return BatchItem(self._taken[own], request)

    async def _probe(self, target: Target) -> None:
        try:
            endpoint, dialect = target.endpoint, self._scope.service.stages.dialect(target.api)
            api = dialect.batch_api(target) if isinstance(dialect, BatchDialect) else None
            if self._submits and not (api and await api.is_offered()):
                log.warning("%s has no batch API that forge can use, so its calls run live.", endpoint.id)
                api = None
            self._apis[endpoint.id] = api
        finally:
            del self._probes[target.endpoint.id]
