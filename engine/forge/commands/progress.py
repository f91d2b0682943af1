"""A progress bar on a terminal, and an occasional plain line anywhere else."""

import asyncio
import logging
import sys
import time
from datetime import timedelta

from forge.call.scope import ScopeStatus
from forge.commands.logs import logs_as_json
from forge.core import limits
from forge.core.text import printable
from forge.runs.execution import Execution

log = logging.getLogger("forge")


class Progress:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._started = time.monotonic()
        self._phase = execution.phase
        self._reused_rows = 0
        self._is_idle = False

    async def show(self, *, rows_go_to_terminal: bool) -> None:
        """Runs until it is cancelled."""
        if sys.stderr.isatty() and not rows_go_to_terminal and not logs_as_json():
            await self._bar()
        next_line = self._started + limits.PROGRESS_LINE_SECONDS
        while True:
            await self._tick()
            if time.monotonic() >= next_line:
                next_line = time.monotonic() + limits.PROGRESS_LINE_SECONDS
                tally = self._execution.tally
                counts = {"done": tally.done, "failed": tally.failed, "rows": self._execution.phase.size}
                data = {"event": "progress", **counts, "waiting": self._waiting_for()}
                log.info("%s", self._figures(), extra={"data": data})

    async def _bar(self) -> None:
        await self._tick()
        from rich import console, progress

        columns = progress.BarColumn(24), progress.TextColumn("{task.description}", markup=False)
        screen = console.Console(stderr=True)
        with progress.Progress(
            *columns, console=screen, auto_refresh=False, transient=True, redirect_stdout=False
        ) as bar:
            rows = bar.add_task("", total=self._execution.phase.size)
            while True:
                bar.update(
                    rows,
                    total=self._execution.phase.size,
                    completed=self._execution.tally.done,
                    description=self._figures(),
                    refresh=True,
                )
                await self._tick()

    async def _tick(self) -> None:
        before = self._work_done()
        await asyncio.sleep(limits.PROGRESS_TICK_SECONDS)
        self._is_idle = self._work_done() == before
        if self._phase is not self._execution.phase:
            self._phase, self._started, self._reused_rows = self._execution.phase, time.monotonic(), 0
        if not (calls := self._calls()).attempts:
            # Rows from the store, and a model's download, say nothing of how long the rest will take.
            self._reused_rows = self._execution.tally.done
            if not calls.in_flight:
                self._started = time.monotonic()

    def _work_done(self) -> int:
        return self._execution.tally.done + self._calls().answered

    def _figures(self) -> str:
        tally, size = self._execution.tally, self._execution.phase.size
        number = self._execution.phase.binding.phase + 1
        phase = f"phase {number} of {len(self._execution.job.phases)}: " * bool(self._execution.job.later)
        parts = [f"{phase}{tally.done:,}/{size:,} rows"]
        if waited_for := self._waiting_for():
            # The pace so far says nothing of when the wait will end.
            return f"{parts[0]}, {tally.failed:,} failed, waiting for {waited_for}"
        if rate := (tally.done - self._reused_rows) / max(
            time.monotonic() - self._started, limits.PROGRESS_TICK_SECONDS
        ):
            parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min")
            parts.append(f"{timedelta(seconds=round((size - tally.done) / rate))} left")
        parts.append(f"{tally.failed:,} failed")
        parts.append(f"{self._calls().in_flight} in flight")
        return ", ".join(parts)

    def _waiting_for(self) -> str | None:
        """What the run waits for, if it stood still for a tick: the gap between two calls is no wait."""
        cause = self._calls().waiting_for if self._is_idle else None
        return cause and printable(cause)

    def _calls(self) -> ScopeStatus:
        return self._execution.scope.status() if self._execution.scope else ScopeStatus()
