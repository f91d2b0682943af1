"""Gathers calls into batches, submits each once, and wakes the calls when it ends."""

import asyncio
import logging
import secrets
import time
from collections.abc import Coroutine
from copy import copy
from typing import Any

from forge.batches.poller import BatchCancelled, BatchLost, BatchPoller, item_id
from forge.call.scope import CallScope
from forge.call.transport import BatchGone
from forge.core.calls import RunStopped
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpRequest, HttpResponse, Target
from forge.core.stages import BatchApi
from forge.core.text import counted
from forge.store.batches import Batch, BatchItem, BatchTable

log = logging.getLogger("forge")

_QUIET_SECONDS, _MOST_QUIET_SECONDS = 0.25, 3
_MOST_GATHERING_SECONDS = 300


class _Wave:
    def __init__(self, api: BatchApi, target: Target) -> None:
        self.api = api
        self.target = target
        self.name = secrets.token_hex(8)
        self.lines: dict[BatchItem, bytes] = {}
        self.bytes = 0
        self.is_full = False


class Waves:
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
            if seen == len(wave.lines) and not (self._scope.in_flight or self._scope.live_transport.waiting):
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
