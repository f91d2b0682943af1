"""Gathers calls into batches, submits each once, and wakes the calls when it ends."""

import asyncio
import logging
import secrets
import time
from collections.abc import Coroutine
from copy import copy
from typing import Any

from forge.batches.book import Batch, Book
from forge.batches.watch import BatchCancelled, BatchLost, Watch, item_id
from forge.call.batching import BatchGone
from forge.call.governor import Governor
from forge.call.journey import RunStopped
from forge.core.batches import BatchApi
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpRequest, HttpResponse, Target
from forge.core.text import counted

log = logging.getLogger("forge")

_QUIET_SECONDS, _MOST_QUIET_SECONDS = 0.25, 3
_MOST_GATHERING_SECONDS = 300


class _Wave:
    def __init__(self, api: BatchApi, target: Target) -> None:
        self.api = api
        self.target = target
        self.name = secrets.token_hex(8)
        self.lines: dict[bytes, bytes] = {}
        self.bytes = 0
        self.is_full = False


class Waves:
    def __init__(self, governor: Governor, book: Book, *, submits: bool, fresh: bool) -> None:
        self._governor = governor
        self._dispatcher = governor.dispatcher
        self._book = book
        self._submits = submits
        self._fresh = fresh
        self._open: dict[tuple[str, str], _Wave] = {}
        self._gathered: dict[bytes, str] = {}
        """The batch of each item that is not in the book yet."""
        self._waiters: dict[str, list[asyncio.Future[BaseException | None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._submitting = asyncio.Lock()
        self._cancelled: BatchCancelled | None = None
        self.watches: set[Watch] = set()

    async def response(self, item: bytes, sent: HttpRequest, api: BatchApi, target: Target) -> HttpResponse:
        """From the batch that holds the item already, or else from a new one."""
        while True:
            if batch := self._book.batch_of(item):
                if result := self._book.result(item):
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
            if (error := await waiter) and not (error is self._cancelled and self._book.result(item)):
                raise copy(error) if isinstance(error, CallError) else error

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _gather(self, item: bytes, sent: HttpRequest, api: BatchApi, target: Target) -> str:
        group = target.endpoint.id, "" if api.mixes_models else target.model
        wave = self._open.get(group) or _Wave(api, target)
        line = api.line(item_id(wave.name, item), sent)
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
        if not await self._watch(batch, wave.api, wave.target):
            self._book.forget(batch.name)
            assert error is not None
            raise error

    async def _fill(self, wave: _Wave) -> None:
        """Wait until calls stop coming, and no live call is about to bring more."""
        deadline, seen = time.monotonic() + _MOST_GATHERING_SECONDS, 0
        while not wave.is_full and time.monotonic() < deadline:
            if seen == len(wave.lines) and not (self._dispatcher.in_flight or self._dispatcher.waiting):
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
        if self._dispatcher.is_halted:
            raise RunStopped(ErrorCode.ABORTED, "the run stopped first")
        batch = self._book.add(wave.name, list(lines))  # First, so that no kill leaves a batch unknown.
        self._dispatcher.in_flight += 1
        try:
            batch_id = await wave.api.submit(wave.name, list(lines.values()))
        except CallError as error:
            if 300 <= (error.status or 0) < 500 and error.status != 408:
                self._book.forget(batch.name)
                raise
            cause = self._governor.settings.scrub(error.message)
            log.warning("%s may not have got a batch (%s); looking for it.", wave.target.endpoint.id, cause)
            return batch, error
        finally:
            self._dispatcher.in_flight -= 1
        self._book.note_id(batch.name, batch_id)
        log.info(
            "Submitted batch %s to %s: %s", batch_id, wave.target.endpoint.id, counted(batch.size, "call")
        )
        return batch._replace(id=batch_id), None

    async def _attach(self, batch: Batch, api: BatchApi, target: Target) -> None:
        try:
            exists = await self._watch(batch, api, target)
        except BatchLost:
            if not self._fresh:
                raise
            exists = False
        if not exists:
            self._book.forget(batch.name)

    async def _watch(self, batch: Batch, api: BatchApi, target: Target) -> bool:
        self.watches.add(watch := Watch(batch, api, target, self._governor, self._book))
        try:
            return await watch.collect()
        except BatchCancelled as error:
            self._cancelled = self._cancelled or error
            raise self._cancelled from None
        finally:
            self.watches.discard(watch)
