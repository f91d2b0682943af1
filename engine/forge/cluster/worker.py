"""The Ray task: runs one block of rows, and reports each to the driver as it finishes."""

import asyncio
import secrets
from contextlib import ExitStack
from functools import cache
from typing import Any

import ray
from msgspec import Struct

from forge.cluster.post import Mailbox
from forge.cluster.remote import RemoteCaller
from forge.core.errors import CallError, ForgeError
from forge.core.formats import Row
from forge.runs.row import Graph, RowRun, WorkItem
from forge.runs.scratch import scratch_folder
from forge.steps.context import Session
from forge.steps.crew import share

_SECONDS_TO_USE_LAST_REPLIES = 0.2
_WORKERS = 1024


class Item(Struct):
    """A WorkItem, with its graph's index in place of the graph."""

    place: int
    number: int
    row: Row
    variant: int
    marks: dict[str, tuple[bytes, int]]


class Bench:
    """What a worker process keeps between blocks, so that a plugin loads once, and on one event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.Runner()
        self._kept = ExitStack()
        self._graphs: dict[str, list[Graph]] = {}

    def graphs(self, parcel: ray.ObjectRef) -> list[Graph]:  # type: ignore[type-arg]
        if (name := parcel.hex()) not in self._graphs:
            self._graphs[name] = ray.get(parcel).unpack(self._kept.enter_context(scratch_folder()))
        return self._graphs[name]


_bench = cache(Bench)


def run_block(office: Any, parcel: list[Any], block: int, items: list[Item]) -> str | None:
    """`parcel` is in a list so that Ray passes the reference. Gives the fault, if the set-up failed."""
    try:
        graphs = _bench().graphs(parcel[0])
    except ForgeError as error:
        return str(error)
    tasks = [WorkItem(each.place, each.number, each.row, graphs[each.variant], each.marks) for each in items]
    _bench().loop.run(_Attempt(Mailbox(office, secrets.token_hex(8)), block).run(tasks))
    return None


class _Attempt:
    def __init__(self, mailbox: Mailbox, block: int) -> None:
        self._block = block
        self._mailbox = mailbox
        self._driver = RemoteCaller(mailbox)
        self._session = Session(self._driver, self._driver, {}, _WORKERS)
        self._running: dict[int, RowRun] = {}
        self._halted = asyncio.Event()

    async def run(self, tasks: list[WorkItem]) -> None:
        async with asyncio.TaskGroup() as group:
            post = [group.create_task(self._mailbox.deliver())]
            post.append(group.create_task(self._mailbox.receive(self._handle)))
            wanted, is_observed = await self._driver.call("begin", self._block)
            if is_observed:
                self._session.observers["on the driver"] = self._driver.forward
            left = (task for task in tasks if task.place in wanted)
            rows = group.create_task(share(left, self._run_row, self._session.window))
            halted = group.create_task(self._halted.wait())
            await asyncio.wait([rows, halted], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([rows], timeout=_SECONDS_TO_USE_LAST_REPLIES)
            rows.cancel()
            await asyncio.wait([rows])
            for place in list(self._running):
                self._report(place)
            self._session.close()
            await self._driver.call("end")
            for task in (*post, halted):
                task.cancel()

    async def _run_row(self, task: WorkItem) -> None:
        if self._session.stopped_by is None:
            run = self._running[task.place] = RowRun(task, self._session)
            await run.run()
            self._report(task.place)

    def _report(self, place: int) -> None:
        run = self._running.pop(place)
        self._driver.tell("finish", self._block, place, run.output(), run.reused)

    def _handle(self, _: str, number: int | None, *message: Any) -> None:
        if number is not None:
            self._driver.answered(number, *message)
        else:
            self._stop(*message)

    def _stop(self, cause: CallError, is_final: bool) -> None:
        self._session.stopped_by = cause
        if is_final:
            self._halted.set()
