"""A worker: the actor that runs blocks of rows on one CPU."""

import asyncio
import logging
import pickle
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

from forge.call.keys import CommandKey
from forge.core.calls import Caller, RunStopped
from forge.core.errors import CallError, ErrorCode, ForgeError, SetupError, UsageError
from forge.core.formats import Row
from forge.core.loop import allow_many_files, rare_collections
from forge.core.settings import Settings
from forge.plugins import Plugins
from forge.runs.ray.access import KeylessSettings
from forge.runs.ray.calls import CallService, CallSetup, WorkerCalls
from forge.runs.ray.leases import Name, Units
from forge.runs.ray.reports import Outbox, Remote
from forge.runs.ray.services import DriverService, RemoteCaller, RemoteControl, RemoteLog
from forge.runs.ray.setup import WorkerSetup
from forge.runs.row import RowRun, WorkItem
from forge.runs.sessions import LEAST_ROWS_UNDER_WAY, rows_under_way
from forge.steps.concurrency import run_all
from forge.steps.context import Session
from forge.store.scratch import scratch_folder

log = logging.getLogger("forge")

_SECONDS_TO_USE_LAST_REPLIES = 0.2
_LEAST_SECONDS_APART, _MOST_SECONDS_APART = 0.05, 1
_REPORTS_A_SECOND = 200
"""From all workers together, with `--worker-calls`."""

Item = tuple[int, int, Row, int, dict[str, tuple[bytes, int]]]
"""The fields of a WorkItem, with its graph's index in place of the graph."""


class Worker:
    """Ray may begin calls to it in any order, so the driver waits for `start` before it makes others."""

    async def start(
        self, setup: WorkerSetup, calling: CallSetup | None, workers: int, is_observed: bool
    ) -> ForgeError | None:
        """Gives the fault, if it cannot."""
        self._stack = AsyncExitStack()
        self._outbox = Outbox()
        self._driver = Remote[DriverService](self._outbox, 0)
        self._control = RemoteControl(self._driver)
        self._calls: WorkerCalls | None = None
        self._running: dict[int, RowRun] = {}
        self._blocks: set[asyncio.Task[None]] = set()
        self._fault: BaseException | None = None
        self._has_ended = False
        root = self._stack.enter_context(scratch_folder())
        try:
            self._graphs, plugins = setup.unpack(root)
        except ForgeError as error:
            return SetupError(f"a Ray worker cannot set the pipeline up: {error}")
        caller: Caller = RemoteCaller(self._driver, self._control.scrub)
        if calling is not None:
            try:
                caller = await self._start_calls(calling, root / setup.folder, plugins, workers, caller)
            except ForgeError as error:
                return CallError(ErrorCode.AUTH, f"a Ray worker cannot make calls: {error}")
        rows = rows_under_way(self._calls.scope) if self._calls else LEAST_ROWS_UNDER_WAY
        observers: dict[str, Any] = {"on the driver": self._control.forward} if is_observed else {}
        self._session = self._stack.enter_context(closing(Session(caller, self._control, observers, rows)))
        if self._calls is not None and is_observed:
            self._calls.caller.emit = self._session.emit
        log.addHandler(RemoteLog(self._driver, self._control.scrub))
        log.setLevel(logging.INFO)
        log.propagate = False
        return None

    async def _start_calls(
        self, setup: CallSetup, folder: Path, plugins: Plugins, workers: int, others: Caller
    ) -> WorkerCalls:
        allow_many_files()
        self._stack.enter_context(rare_collections())
        settings, driver = setup.settings.with_keys(folder), Remote[CallService](self._outbox, 1)
        calls = self._calls = WorkerCalls(setup, settings, plugins, workers, self._outbox, driver, others)
        self._control.without_keys, self._control.on_halt = settings.scrub, calls.scope.halt
        await self._stack.enter_async_context(calls.scope.service)
        return calls

    async def run(self, block: bytes, workers: int) -> None:
        """Rows come back in reports, as they finish."""
        if self._calls is not None:
            seconds = workers / _REPORTS_A_SECOND
            self._outbox.seconds_apart = min(max(_LEAST_SECONDS_APART, seconds), _MOST_SECONDS_APART)
            for lease in self._calls.leases.values():
                lease.share_among(workers)
        items: list[Item] = pickle.loads(block)
        rows = (
            WorkItem(place, number, row, self._graphs[graph], marks)
            for place, number, row, graph, marks in items
        )
        task = asyncio.create_task(run_all(rows, self._run_row, self._session.limit))
        self._blocks.add(task)
        task.add_done_callback(self._end_block)

    async def report(self, answers: bytes | None) -> tuple[bytes, bool]:
        """Takes the answers to the report before. Gives the next, and whether it is the last."""
        if answers is not None:
            self._outbox.answered(answers)
        report = await self._outbox.report()
        if self._fault is not None:
            raise self._fault
        return report, self._has_ended

    async def answer(self, answers: bytes) -> None:
        self._outbox.answered(answers)

    async def grant(self, name: Name, grant: Units | RunStopped) -> None:
        assert self._calls is not None
        self._calls.leases[name].granted(grant)

    async def give_up(self, steps: dict[tuple[str, int], CallError]) -> None:
        assert self._calls is not None
        self._calls.scope.given_up |= steps

    async def stop(self, cause: CallError) -> None:
        """Begins no more, and waits for its calls in flight."""
        self._session.stopped_by = self._session.stopped_by or cause
        if self._calls is not None:
            await self._calls.scope.drain()

    async def end(self) -> None:
        """Rows that are under way are pending, but keep the steps that they finished."""
        if self._blocks:
            await asyncio.wait(self._blocks, timeout=_SECONDS_TO_USE_LAST_REPLIES)
        for block in self._blocks:
            block.cancel()
        await asyncio.gather(*self._blocks, return_exceptions=True)
        for place in list(self._running):
            self._report(place)
        await self._stack.aclose()
        for lease in self._calls.leases.values() if self._calls else ():
            lease.end()
        self._has_ended = True
        self._outbox.wake()

    async def _run_row(self, item: WorkItem) -> None:
        if self._session.stopped_by is None:
            run = self._running[item.place] = RowRun(item, self._session)
            await run.run()
            self._report(item.place)

    def _report(self, place: int) -> None:
        run = self._running.pop(place)
        self._driver.tell(DriverService.finish, place, run.output(), run.reused)

    def _end_block(self, task: asyncio.Task[None]) -> None:
        self._blocks.remove(task)
        if not task.cancelled() and task.exception() is not None:
            self._fault = task.exception()
            self._outbox.wake()


def fault_of_node(keyless: KeylessSettings) -> str | None:
    """Why workers on this node could not call the endpoints."""

    async def run_key_commands(settings: Settings) -> None:
        for endpoint in (*settings.endpoints, *settings.apps):
            if endpoint.key_command is not None:
                await CommandKey(endpoint, endpoint.key_command).current()

    try:
        with scratch_folder() as folder:
            asyncio.run(run_key_commands(keyless.with_keys(folder)))
    except UsageError as error:
        return str(error)
    except CallError as error:
        return error.message
    return None
