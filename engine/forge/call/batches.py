"""The transport that gathers a run's calls into providers' batches, and submits each batch once."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from copy import copy
from typing import Any

from msgspec import Struct

from forge.call.batch_poller import BatchCancelled, BatchLost, BatchPoller, item_id
from forge.call.caller import CacheMiss
from forge.call.reader import ReplyReader
from forge.call.routing import Backend
from forge.call.scope import CallScope
from forge.call.transport import BatchGone, Call
from forge.core.calls import RunStopped
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpRequest, HttpResponse, Target
from forge.core.stages import Attempt, BatchApi, BatchDialect, Slot
from forge.core.text import counted
from forge.core.values import digest
from forge.store.batches import Batch, BatchItem, BatchTable
from forge.store.locks import turn
from forge.store.replies import Store

log = logging.getLogger("forge")

_QUIET_SECONDS, _MOST_QUIET_SECONDS = 0.25, 3
_MOST_GATHERING_SECONDS = 300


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
        self._waves = _Waves(scope, self._table, submits=submits, fresh=fresh)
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
        rival = "Another run of this pipeline is tending its batches"
        async with turn(self._store.file, ("batches", self._store.pipeline), rival, stopping) as has_turn:
            self._has_turn = has_turn
            if has_turn and self._table.tidy() and not self._submits:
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
                for batch in self._table.tidy() if has_turn else ():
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
        response = await self._waves.response(item, sent, api, target)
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


class _Wave:
    def __init__(self, api: BatchApi, target: Target) -> None:
        self.api = api
        self.target = target
        self.name = secrets.token_hex(8)
        self.lines: dict[BatchItem, bytes] = {}
        self.bytes = 0
        self.is_full = False


class _Waves:
    """Gathers calls into batches, and wakes them when their batch ends."""

    def __init__(self, scope: CallScope, table: BatchTable, *, submits: bool, fresh: bool) -> None:
        self._scope = scope
        self._table = table
        self._submits = submits
        self._fresh = fresh
        self._open: dict[tuple[str, str], _Wave] = {}
        self._gathered: dict[BatchItem, str] = {}
        """The batch of each item that is not in the table yet."""
        self._waiters: dict[str, list[asyncio.Future[BaseException | None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._submitting = asyncio.Lock()
        self._cancelled: BatchCancelled | None = None
        self.pollers: set[BatchPoller] = set()

    async def response(
        self, item: BatchItem, sent: HttpRequest, api: BatchApi, target: Target
    ) -> HttpResponse:
        """From the batch that holds the item already, or else from a new one."""
        while True:
            if batch := self._table.batch_of(item.name):
                if result := self._table.result(item.name):
                    return result
                name = batch.name
                if name not in self._waiters:
                    log.info("Attaching to batch %s on %s", batch.id or name, target.endpoint.id)
                    self._start(name, self._attach(batch, api, target))
            elif not self._submits:
                raise BatchGone(ErrorCode.SERVER, "the provider does not have its batch", status=404)
            else:
                name = self._gathered.get(item) or self._gather(item, sent, api, target)
            self._waiters[name].append(waiter := asyncio.get_running_loop().create_future())
            # A cancelled batch may have finished this call first.
            if (error := await waiter) and not (error is self._cancelled and self._table.result(item.name)):
                raise copy(error) if isinstance(error, CallError) else error

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _gather(self, item: BatchItem, sent: HttpRequest, api: BatchApi, target: Target) -> str:
        group = target.endpoint.id, "" if api.mixes_models else target.model
        wave = self._open.get(group) or _Wave(api, target)
        line = api.line(item_id(wave.name, item.name), sent)
        if len(line) >= api.most_bytes:
            message = f"the request is larger than a batch may be ({api.most_bytes:,} bytes)"
            raise CallError(ErrorCode.OVERFLOW, message, status=413)
        if wave.is_full or len(wave.lines) >= api.most_requests or wave.bytes + len(line) >= api.most_bytes:
            wave.is_full = True
            del self._open[group]
            return self._gather(item, sent, api, target)
        if not wave.lines:
            self._open[group] = wave
            self._start(wave.name, self._send(wave))
        wave.lines[item], self._gathered[item] = line, wave.name
        wave.bytes += len(line) + 1
        return wave.name

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        def wake(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            for waiter in self._waiters.pop(name):
                if not waiter.done():
                    waiter.set_result(error)

        self._waiters[name] = []
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(wake)

    async def _send(self, wave: _Wave) -> None:
        await self._fill(wave)
        async with self._submitting:  # One body in memory at a time.
            batch, error = await self._submit(wave)
        if not await self._poll(batch, wave.api, wave.target):
            self._table.forget(batch.name)
            assert error is not None
            raise error

    async def _fill(self, wave: _Wave) -> None:
        """Wait until calls stop coming, and no live call is about to bring more."""
        deadline, seen = time.monotonic() + _MOST_GATHERING_SECONDS, 0
        while not wave.is_full and time.monotonic() < deadline:
            if seen == len(wave.lines) and not (self._scope.in_flight or self._scope.queued):
                break
            seen = len(wave.lines)
            await asyncio.sleep(min(_QUIET_SECONDS + seen / 5000, _MOST_QUIET_SECONDS))
        wave.is_full = True

    async def _submit(self, wave: _Wave) -> tuple[Batch, CallError | None]:
        """With an error, the batch may or may not have arrived."""
        lines, wave.lines = wave.lines, {}
        for item in lines:
            del self._gathered[item]
        if self._cancelled:
            raise self._cancelled
        if self._scope.is_halted:
            raise RunStopped(ErrorCode.ABORTED, "the run stopped first")
        batch = self._table.add(wave.name, list(lines))  # First, so that no kill leaves a batch unknown.
        self._scope.in_flight += 1
        try:
            batch_id = await wave.api.submit(wave.name, list(lines.values()))
        except CallError as error:
            if 300 <= (error.status or 0) < 500 and error.status != 408:
                self._table.forget(batch.name)
                raise
            cause = self._scope.settings.scrub(error.message)
            log.warning("%s may not have got a batch (%s); looking for it.", wave.target.endpoint.id, cause)
            return batch, error
        finally:
            self._scope.in_flight -= 1
        self._table.note_id(batch.name, batch_id)
        log.info(
            "Submitted batch %s to %s: %s", batch_id, wave.target.endpoint.id, counted(batch.size, "call")
        )
        return batch._replace(id=batch_id), None

    async def _attach(self, batch: Batch, api: BatchApi, target: Target) -> None:
        try:
            exists = await self._poll(batch, api, target)
        except BatchLost:
            if not self._fresh:
                raise
            exists = False
        if not exists:
            self._table.forget(batch.name)

    async def _poll(self, batch: Batch, api: BatchApi, target: Target) -> bool:
        self.pollers.add(poller := BatchPoller(batch, api, target, self._scope, self._table))
        try:
            return await poller.collect()
        except BatchCancelled as error:
            self._cancelled = self._cancelled or error
            raise self._cancelled from None
        finally:
            self.pollers.discard(poller)
