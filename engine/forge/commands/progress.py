"""A progress bar on a terminal, and an occasional plain line anywhere else."""

import asyncio
import logging
import os
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import Any, TextIO

from forge.call.scope import ScopeStatus
from forge.commands.logs import logs_as_json
from forge.core import limits
from forge.core.text import printable
from forge.runs.execution import Execution

log = logging.getLogger("forge")

_BAR_WIDTH = 20


class _Terminal:
    """Stands in for standard error, and takes the bar away before anything else is written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._drawn = 0
        self._is_mid_line = False
        self._lock = threading.RLock()  # Python steps print from threads.

    def draw(self, share: float, figures: str) -> None:
        full, empty = "█░" if self._stream.encoding.lower().startswith("utf") else "#-"
        bar = (full * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, empty)
        with self._lock, suppress(OSError):
            if not self._is_mid_line:
                # A line that wrapped could not be written over.
                room = (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1
                line = f"{bar} {figures}" if len(bar) + len(figures) < room else figures[:room]
                self._stream.write(f"\r{line.ljust(min(self._drawn, room))}\r")
                self._drawn = len(line)

    def erase(self) -> None:
        with self._lock, suppress(OSError):
            if self._drawn:
                self._stream.write(" " * self._drawn + "\r")
                self._drawn = 0

    def write(self, text: str) -> int:
        with self._lock:
            if text:
                self.erase()
                self._is_mid_line = not text.endswith("\n")
            return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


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
        terminal: Any = _Terminal(sys.stderr)
        # While a run lasts, what its code prints goes to standard error.
        with redirect_stderr(terminal), redirect_stdout(terminal):
            try:
                while True:
                    share = self._execution.tally.done / max(self._execution.phase.size, 1)
                    terminal.draw(min(share, 1), self._figures())
                    await self._tick()
            finally:
                terminal.erase()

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
