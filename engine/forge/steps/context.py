"""What a step can reach while it runs."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from forge.core.calls import Caller, Lineage
from forge.core.chat import Image, Message
from forge.core.errors import CallError
from forge.core.events import RunEvent
from forge.core.hookspecs import Observer
from forge.core.observers import notify
from forge.core.values import digest
from forge.steps.concurrency import RowLimit, RowWindow
from forge.steps.record import StepReplies

_THREADS = 32

TextOf = Callable[[str], Awaitable[str]]
"""From the name of a file on this machine to its text."""


class RunControl(Protocol):
    """What rows need of their run, which is in another process for a Ray worker."""

    def scrub(self, text: str) -> str: ...

    async def read_image(self, name: object, folder: Path) -> Image: ...

    async def read_text(self, name: str, text_of: TextOf) -> str: ...

    async def list_tools(self, server: str) -> Message:
        """An MCP server's ToolSpecs, as JSON. Raises CallError, as `call_tool` does."""

    async def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> Message: ...

    def halt(self, cause: CallError) -> None:
        """No more calls are to be sent."""

    def note_result(self, step: str, combination: int, error: CallError | None) -> None:
        """How a step that asks a model ended for one row."""


class Session:
    """What all the rows of a run share."""

    def __init__(
        self, caller: Caller, control: RunControl, observers: dict[str, Observer], workers: int
    ) -> None:
        self.caller = caller
        self.control = control
        self.observers = observers
        self.limit = RowLimit(workers)
        self.window = RowWindow()
        # Not the loop's own pool, which name look-ups and token counts need.
        self.threads = ThreadPoolExecutor(_THREADS, "forge-step")
        self.listings: dict[str, Any] = {}
        """What came of asking each MCP server for its tools."""
        self.listing_locks: dict[str, asyncio.Lock] = {}
        self._failed_observers: set[str] = set()
        self.stopped_by: CallError | None = None
        self.stopping = asyncio.Event()

    def stop(self, cause: CallError) -> None:
        """Send nothing more. The first cause is the one reported."""
        if self.stopped_by is None:
            self.stopped_by = cause
            self.control.halt(cause)
            self.stopping.set()

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    def emit(self, event: RunEvent) -> None:
        notify(self.observers, event, self._failed_observers)


class Context(Struct):
    session: Session
    names: dict[str, Any]
    lineage: Lineage
    record: StepReplies
    may_fail: bool = False
    """The step may do without this answer, so one that failed in an earlier run is not yet asked again."""

    @property
    def branch(self) -> str:
        return digest(self.lineage.path).hex()

    @property
    def observed(self) -> bool:
        return bool(self.session.observers)

    def emit(self, type: str, **data: Any) -> None:
        if self.session.observers:
            self.session.emit(RunEvent(type, data, self.lineage.row, self.lineage.step))

    async def call(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(**arguments)
        work = partial(_without_exit, function, arguments)
        result = await asyncio.get_running_loop().run_in_executor(self.session.threads, work)
        return await result if inspect.isawaitable(result) else result


def _without_exit(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except (SystemExit, StopIteration) as error:
        # The first would end the run with the function's exit code, and the second would hang it.
        raise RuntimeError(f"it raised {error!r}") from None
