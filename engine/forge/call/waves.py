"""Gathers calls into batches, submits each batch once, and wakes the calls when it ends."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.call.batch_poller import BatchCancelled, BatchLost, BatchPoller, QueueFull, item_id
from forge.call.prefixes import LEAST_SHARED, shared_prefixes
from forge.call.scope import CallScope
from forge.call.transport import BatchGone
from forge.core import limits
from forge.core.calls import RunStopped
from forge.core.chat import Request
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpRequest, HttpResponse, Target
from forge.core.stages import BatchApi
from forge.core.text import counted
from forge.store.batches import Batch, BatchItem, BatchTable

log = logging.getLogger("forge")

_QUIET_SECONDS, _MOST_QUIET_SECONDS = 0.25, 3
_MOST_GATHERING_SECONDS = 300
_WOKEN_AT_ONCE = 64
_BYTES_PER_TOKEN = 3
"""A first guess at how large a batch the provider's queue takes. Most text has nearer four."""
_MARK_BYTES = 512
"""Room in a line for a prompt cache's mark."""


class _Queue:
    """A provider's queue for one model. Once it has been full, batches go one at a time."""

    def __init__(self) -> None:
        self.most_bytes: float = inf
        self._batches = 0
        self._emptied = asyncio.Event()

    async def wait_for_turn(self) -> None:
        while self._batches and self.most_bytes < inf:
            await self._emptied.wait()

    @contextmanager
    def holding(self) -> Iterator[None]:
        self._batches += 1
        try:
            yield
        finally:
            self._batches -= 1
            self._emptied.set()
            self._emptied.clear()

    def shrink(self, limit: int, failed_alone: int | None) -> bool:
        """`failed_alone` is the bytes of a batch that had the queue to itself. False if no use."""
        if failed_alone is None:
            self.most_bytes = min(self.most_bytes, limit * _BYTES_PER_TOKEN)
        elif failed_alone > limit:
            self.most_bytes = min(self.most_bytes, max(limit, failed_alone // 2))
        else:
            return False  # No token is shorter than a byte, so someone else has filled the queue.
        return True


class Entry(Struct, frozen=True, gc=False):
    """One call, and what the dialect built for it."""

    request: Request
    sent: HttpRequest
    target: Target


class _Wave:
    def __init__(self, api: BatchApi, target: Target) -> None:
        self.api = api
        self.target = target
        self.name = secrets.token_hex(8)
        self.lines: dict[BatchItem, bytes] = {}
        self.long: dict[BatchItem, Entry] = {}
        """The calls whose prompts are long enough for a prompt cache."""
        self.bytes = 0
        self.is_full = False


class Waves:
    def __init__(self, scope: CallScope, table: BatchTable, *, submits: bool, fresh: bool) -> None:
        self._scope = scope
        self._table = table
        self._submits = submits
        self._fresh = fresh
        self._open: dict[tuple[str, str, str], _Wave] = {}
        self._queues = defaultdict[tuple[str, str], _Queue](_Queue)
        self._gathered: dict[BatchItem, str] = {}
        """The batch of each item that is not in the table yet."""
        self._waiters: dict[str, list[asyncio.Future[BaseException | None]]] = {}
        self._waking = 0
        """Batches that have ended, and whose calls have not all gone on."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._submitting = asyncio.Lock()
        self._cancelled: BatchCancelled | None = None
        self.pollers: set[BatchPoller] = set()

    async def response(self, item: BatchItem, entry: Entry, api: BatchApi) -> HttpResponse:
        """From the batch that holds the item already, or else from a new one."""
        target = entry.target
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
                name = self._gathered.get(item) or self._gather(item, entry, api)
            self._waiters[name].append(waiter := asyncio.get_running_loop().create_future())
            # A cancelled batch may have finished this call first.
            if (error := await waiter) and not (error is self._cancelled and self._table.result(item.name)):
                raise copy(error) if isinstance(error, CallError) else error

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _gather(self, item: BatchItem, entry: Entry, api: BatchApi) -> str:
        target, sent = entry.target, entry.sent
        group = target.endpoint.id, "" if api.mixes_models else target.model, sent.url
        wave = self._open.get(group) or _Wave(api, target)
        line = api.line(item_id(wave.name, item.name), sent)
        if len(line) >= api.most_bytes:
            message = f"the request is larger than a batch may be ({api.most_bytes:,} bytes)"
            raise CallError(ErrorCode.OVERFLOW, message, status=413)
        is_long = sum(len(message.content) for message in entry.request.messages) >= LEAST_SHARED
        size = len(line) + is_long * _MARK_BYTES
        most_bytes = min(api.most_bytes, limits.BATCH_BYTES, self._queue_of(target).most_bytes)
        has_room = wave.bytes + size < most_bytes
        if wave.is_full or len(wave.lines) >= api.most_requests or (wave.lines and not has_room):
            wave.is_full = True
            del self._open[group]
            return self._gather(item, entry, api)
        if not wave.lines:
            self._open[group] = wave
            self._start(wave.name, self._send(wave))
        wave.lines[item], self._gathered[item] = line, wave.name
        wave.bytes += size + 1
        if is_long:
            wave.long[item] = entry
        return wave.name

    def _queue_of(self, target: Target) -> _Queue:
        return self._queues[target.endpoint.id, target.model]

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        def wake(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            self._waking += 1
            self._wake(self._waiters.pop(name), error)

        self._waiters[name] = []
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(wake)

    def _wake(self, waiters: list[asyncio.Future[BaseException | None]], error: BaseException | None) -> None:
        """A few in each turn of the event loop, since a turn's replies are in memory until it ends."""
        for waiter in waiters[:_WOKEN_AT_ONCE]:
            if not waiter.done():
                waiter.set_result(error)
        del waiters[:_WOKEN_AT_ONCE]
        if waiters:
            asyncio.get_running_loop().call_soon(self._wake, waiters, error)
        else:
            self._waking -= 1

    async def _send(self, wave: _Wave) -> None:
        await self._fill(wave)
        queue = self._queue_of(wave.target)
        await queue.wait_for_turn()
        is_alone = queue.most_bytes < inf
        if wave.bytes > queue.most_bytes and len(wave.lines) > 1:
            self._take_lines(wave)  # Its calls gather again, in smaller waves.
            return
        with queue.holding():
            async with self._submitting:  # One body in memory at a time.
                batch, error = await self._submit(wave)
            try:
                exists = await self._poll(batch, wave.api, wave.target)
            except QueueFull as full:
                self._requeue(batch, wave.target, full, wave.bytes if is_alone else None)
                return
        if not exists:
            self._table.forget(batch.name)
            assert error is not None
            raise error

    def _requeue(self, batch: Batch, target: Target, full: QueueFull, failed_alone: int | None) -> None:
        """Nothing in the batch was run, so its calls go again at no cost in retries, if that can help."""
        is_hopeless = failed_alone is not None and batch.size == 1
        if is_hopeless or not self._queue_of(target).shrink(full.limit, failed_alone):
            self._table.note_missing(batch.name, full.failure)
            return
        self._table.forget(batch.name)
        log.warning(
            "%s queues at most %s tokens for %s, so smaller batches go one after another.",
            *(target.endpoint.id, f"{full.limit:,}", target.model),
        )

    def _take_lines(self, wave: _Wave) -> dict[BatchItem, bytes]:
        lines, wave.lines, wave.long = wave.lines, {}, {}
        for item in lines:
            del self._gathered[item]
        return lines

    def _mark_prefixes(self, wave: _Wave) -> None:
        """What its prompts share is known only now, so those calls are built again."""
        entries = list(wave.long.values())
        lengths = shared_prefixes([(each.target.model, each.request) for each in entries])
        for item, entry, length in zip(wave.long, entries, lengths, strict=True):
            if length:
                with suppress(CallError):
                    sent = self._scope.service.stages.build(
                        replace(entry.request, shared_prefix=length), entry.target
                    )
                    if sent.url == entry.sent.url:
                        wave.lines[item] = wave.api.line(item_id(wave.name, item.name), sent)

    async def _fill(self, wave: _Wave) -> None:
        """Wait until calls stop coming, and no live call is about to bring more."""
        deadline, seen = time.monotonic() + _MOST_GATHERING_SECONDS, 0
        while not wave.is_full and time.monotonic() < deadline:
            if seen == len(wave.lines) and not (self._scope.in_flight or self._scope.queued or self._waking):
                break
            seen = len(wave.lines)
            await asyncio.sleep(min(_QUIET_SECONDS + seen / 5000, _MOST_QUIET_SECONDS))
        wave.is_full = True

    async def _submit(self, wave: _Wave) -> tuple[Batch, CallError | None]:
        """With an error, the batch may or may not have arrived."""
        self._mark_prefixes(wave)
        lines = self._take_lines(wave)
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
            with self._queue_of(target).holding():
                exists = await self._poll(batch, api, target)
        except QueueFull as full:
            self._requeue(batch, target, full, None)
            return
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
