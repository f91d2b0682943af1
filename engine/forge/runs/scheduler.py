"""Takes a job's rows from their source, through a scheduler, to the sinks, each exactly once."""

import asyncio
import operator
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Protocol

from msgspec import json

from forge.call.scope import CallScope
from forge.core.errors import SetupError
from forge.core.events import RunEvent
from forge.core.formats import Row
from forge.runs.job import Job
from forge.runs.row import RowRun, WorkItem
from forge.steps.concurrency import run_all, side_by_side
from forge.steps.context import Session
from forge.store.run_files import RunFiles
from forge.store.scratch import InOrder

_ROWS_BETWEEN_YIELDS = 256


class RowSink(Protocol):
    def add(self, place: int, row: Row) -> None:
        """Rows come as they finish. `place` is a row's line in the output, from 0."""


class Scheduler(Protocol):
    @property
    def waits_for_batches(self) -> bool: ...

    async def run(self, queue: RowQueue) -> None:
        """Starts and finishes each item of each of the queue's rounds. It is cancelled if the run stops."""


class RowQueue:
    def __init__(
        self,
        job: Job,
        scope: CallScope,
        session: Session,
        sinks: Sequence[RowSink],
        rounds: Iterable[int] | None = None,
        kept: RunFiles | None = None,
    ) -> None:
        """`rounds` says how many items go next, once the sinks have had all before. Without it, all go."""
        self.job = job
        self.scope = scope
        self.session = session
        self.kept = kept
        self.items: Iterator[WorkItem] = iter(())
        """Those of this round that have not been taken."""
        self.round_size = 0
        self.give_up = asyncio.Event()
        self._later = job.items()
        self._rounds = iter([job.size] if rounds is None else rounds)
        self._sinks = sinks
        is_measured = job.pipeline.checks or job.pipeline.scores
        self._is_exploded = bool(is_measured and job.checked_input.exploded_from)
        self._running: dict[int, RowRun] = {}

    async def run(self, scheduler: Scheduler, give_up: asyncio.Event) -> None:
        """Once the session stops, calls in flight have until `give_up`; rows that are left are pending."""
        self.give_up = give_up
        rows = asyncio.create_task(scheduler.run(self))
        endings = [asyncio.create_task(each) for each in (self._drained(), give_up.wait())]
        try:
            try:
                await asyncio.wait([rows, *endings], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in (rows, *endings):
                    task.cancel()
                await asyncio.wait([rows])
            if not rows.cancelled():
                rows.result()
            unstarted = ((item.place, self.start(item)) for item in self._left())
            for place, run in chain(sorted(self._running.items()), unstarted):
                self.finish(place, run.output(), run.reused)
        except sqlite3.Error as error:
            raise SetupError(f"cannot keep rows in the temporary folder: {error}") from error
        finally:
            self._later.close()

    @property
    def under_way(self) -> int:
        return len(self._running)

    def next_round(self) -> bool:
        """To be called when every item so far is finished. False if there are no more."""
        self.round_size = next(self._rounds, 0)
        self.items = islice(self._later, self.round_size)
        return self.round_size > 0

    def _left(self) -> Iterator[WorkItem]:
        yield from self.items
        while self.next_round():
            yield from self.items

    def start(self, item: WorkItem) -> RowRun:
        run = self._running[item.place] = RowRun(item, self.session)
        return run

    def finish(self, place: int, row: Row, reused: int) -> None:
        run = self._running.pop(place)
        self.scope.usage.reused += reused
        if self._is_exploded:
            facts = row["_forge"]
            facts["exploded_from"] = self.job.source_of(facts["row"], run.combination)
        for sink in self._sinks:
            sink.add(place, row)
        if self.session.observers:
            data = {"row": row, "combination": run.combination}
            self.session.emit(RunEvent("row-completed", data, row["_forge"]["row"]))

    async def _drained(self) -> None:
        await self.session.stopping.wait()
        await self.scope.drain()


class LocalScheduler:
    """Runs rows side by side in this process."""

    waits_for_batches = True

    async def run(self, queue: RowQueue) -> None:
        session, source = queue.session, queue.job.checked_input
        window, encode = session.window, json.Encoder().encode
        window.begin(source.rows.path.stat().st_size / (source.count or 1))

        async def run_row(item: WorkItem) -> None:
            run = queue.start(item)
            if session.stopped_by is not None:
                await asyncio.Future()  # Cancelled, and written as pending, once the calls in flight are in.
            await run.run()
            row = run.output()
            window.ended(len(encode(row)))
            queue.finish(item.place, row, run.reused)
            if item.place % _ROWS_BETWEEN_YIELDS == _ROWS_BETWEEN_YIELDS - 1:
                await asyncio.sleep(0)  # Stored rows never wait, and would keep signals and progress out.

        async def run_rows() -> None:
            await run_all(queue.items, run_row, session.limit, lambda: queue.under_way >= window.rows)

        async def run_more_rows() -> None:
            await window.is_measured.wait()  # The window may then have room, long before a row ends.
            await run_rows()

        while queue.next_round():
            await side_by_side(operator.call, (run_rows, run_more_rows))


class OrderedLines:
    """The sink that writes rows as JSON lines, in the input's order."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._in_order = InOrder(write)
        self._encode = json.Encoder().encode

    def add(self, place: int, row: Row) -> None:
        self._in_order.add(place, self._encode(row) + b"\n")

    def close(self) -> None:
        self._in_order.close()
