"""Standard output and error that never make a command wait for whoever reads them."""

import io
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Buffer, Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from tempfile import SpooledTemporaryFile
from typing import Any, Self, TextIO

import click

from forge.commands.frame import Terminated
from forge.core import limits
from forge.core.errors import SetupError
from forge.core.loop import on_signals

_SIGNALS = {128 + number: number for number in (signal.SIGINT, signal.SIGTERM)}
_SECONDS_AFTER_SIGNAL = 2
_CHUNK = limits.MB


class Spool(io.RawIOBase):
    """Takes bytes at once, and a thread passes them on. A long backlog waits on disk."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._backlog = SpooledTemporaryFile(8 * limits.MB)  # noqa: SIM115
        self._sent = self._size = 0
        self._changed = threading.Condition()
        self._failure: OSError | None = None
        self._process: int | None = os.getpid()
        """The one whose thread passes bytes on. A fork has no such thread."""
        threading.Thread(target=self._pass_on, name="forge-spool", daemon=True).start()

    def write(self, data: Buffer) -> int:
        if self._failure:
            raise self._failure
        if os.getpid() != self._process:
            return int(self._target.write(data))
        with self._changed:
            self._backlog.seek(self._size)
            self._size += (count := self._backlog.write(data))
            self._changed.notify_all()
        return count

    def drain(self, keep_waiting: Callable[[], bool]) -> bool:
        """Says whether the reader took it all. Raises OSError if it could not be written."""
        with self._changed:
            while self._size and not self._failure and keep_waiting():
                self._changed.wait(0.1)
        if self._failure:
            raise self._failure
        return not self._size

    def write_through(self) -> None:
        """For a library that kept the stream and writes at exit, when the thread may be cut off."""
        self._process = None

    def _pass_on(self) -> None:
        try:
            while chunk := self._next_chunk():
                while chunk:
                    if (count := self._target.write(chunk)) is None:
                        time.sleep(0.01)  # Another program made the pipe non-blocking, and it is full.
                    chunk = chunk[count:]
        except OSError as error:
            self._failure = error

    def _next_chunk(self) -> memoryview:
        with self._changed:
            if self._sent == self._size and not self.closed:
                self._sent = self._size = 0
                self._backlog.truncate(0)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._size or self.closed)
            if self.closed:
                return memoryview(b"")
            self._backlog.seek(self._sent)
            chunk = self._backlog.read(_CHUNK)
            self._sent += len(chunk)
            return memoryview(chunk)

    def close(self) -> None:
        with self._changed:
            super().close()
            self._backlog.close()
            self._changed.notify_all()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._target.fileno())

    def isatty(self) -> bool:
        return bool(self._target.isatty())


class Streams:
    """Stands in for both. At the end it waits for their readers, but only briefly after a signal."""

    def __init__(self) -> None:
        self._spools: dict[tuple[int, int], Spool] = {}
        self._redirects = ExitStack()
        self._signal: int | None = None
        self._deadline: float | None = None

    def __enter__(self) -> Self:
        self.stdout = self._redirects.enter_context(redirect_stdout(self._spooled(sys.stdout)))
        self._stderr = self._redirects.enter_context(redirect_stderr(self._spooled(sys.stderr)))
        return self

    def __exit__(self, _: object, ending: BaseException | None, __: object) -> None:
        if isinstance(ending, click.exceptions.Exit):
            self._signal = self._signal or _SIGNALS.get(ending.exit_code)
        is_cut = False
        with self._redirects, on_signals(self.hurry):
            for stream in (self._stderr, self.stdout):
                with suppress(OSError):
                    is_cut |= not self._deliver(stream)
        if not is_cut:
            for spool in self._spools.values():
                spool.write_through()
        elif self._signal:
            raise click.exceptions.Exit(128 + self._signal)

    def hurry(self, signal: int) -> None:
        """For whoever handles a signal without ending the command at once."""
        self._signal = self._signal or signal

    def finish_rows(self) -> None:
        """A run has not succeeded until its rows were read."""
        try:
            is_read = self._deliver(self.stdout)
        except OSError as error:
            raise SetupError(f"cannot write the rows: {error.strerror}") from None
        if not is_read:
            self._deadline = None  # Standard error may still have a reader.
            raise KeyboardInterrupt if self._signal == signal.SIGINT else Terminated

    def _spooled(self, stream: TextIO) -> TextIO:
        if (identity := _pipe_or_terminal(stream)) is None:
            return stream
        stream.flush()
        # Two streams to one place share a spool, which keeps their lines whole and in order.
        if identity not in self._spools:
            self._spools[identity] = Spool(getattr(stream.buffer, "raw", stream.buffer))
        spool: Any = self._spools[identity]
        return io.TextIOWrapper(spool, stream.encoding, stream.errors, line_buffering=True)

    def _deliver(self, stream: TextIO) -> bool:
        stream.flush()
        spool = getattr(stream, "buffer", None)
        return spool.drain(self._has_time) if isinstance(spool, Spool) else True

    def _has_time(self) -> bool:
        if self._signal is None:
            return True
        self._deadline = self._deadline or time.monotonic() + _SECONDS_AFTER_SIGNAL
        return time.monotonic() < self._deadline


def spool_streams() -> Streams:
    """For the rest of the command, with its last error message."""
    return click.get_current_context().find_root().with_resource(Streams())


def _pipe_or_terminal(stream: TextIO) -> tuple[int, int] | None:
    try:
        status = os.fstat(stream.fileno())
    except OSError, AttributeError:
        return None
    # Windows gives every pipe the inode 0.
    return None if stat.S_ISREG(status.st_mode) else (status.st_dev, status.st_ino or stream.fileno())
