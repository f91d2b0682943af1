"""What a step can reach while it runs."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from forge.call.governor import Governor
from forge.call.recall import Recall, digest
from forge.core.chat import Image, Reply
from forge.core.errors import CallError
from forge.core.events import RunEvent
from forge.core.hookspecs import Observer
from forge.steps.crew import Window
from forge.steps.images import read_image

log = logging.getLogger("forge")

_THREADS = 32


class Session:
    """What all the rows of a run share."""

    def __init__(
        self, governor: Governor, recall: Recall, observers: dict[str, Observer], workers: int
    ) -> None:
        self.governor = governor
        self.recall = recall
        self.observers = observers
        self.window = Window(workers)
        # Not the loop's own pool, which name look-ups and token counts need.
        self.threads = ThreadPoolExecutor(_THREADS, "forge-step")
        self.tool_locks = WeakValueDictionary[bytes, asyncio.Lock]()
        self._failed_observers: set[str] = set()
        self.stopped_by: CallError | None = None
        self.stopping = asyncio.Event()

    def stop(self, cause: CallError) -> None:
        """Send nothing more. The first cause is the one reported."""
        self.stopped_by = self.stopped_by or cause
        self.governor.dispatcher.is_halted = True
        self.stopping.set()

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    async def read_image(self, name: object, folder: Path) -> Image:
        return read_image(name, folder)

    def emit(self, event: RunEvent) -> None:
        for name, observer in self.observers.items():
            try:
                observer(deepcopy(event))  # The data is the live results, which it must not change.
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if name not in self._failed_observers:
                    self._failed_observers.add(name)
                    log.warning("the observer %s failed on %s: %r; the run goes on", name, event.type, error)


class Record(Struct):
    """The replies behind one step's value for one row."""

    replies: list[Reply] = []
    repairs: int = 0

    def add(self, other: Record) -> None:
        self.replies += other.replies
        self.repairs += other.repairs

    def entry(self) -> dict[str, Any]:
        """The step's entry in `_forge.steps`. It does not depend on the order in which replies came."""
        lead, tokens_in, tokens_out, is_counted = self.replies[0], 0, 0, True
        for reply in self.replies:
            if reply is not lead:
                lead = max(
                    lead, reply, key=lambda each: (each.fallback_from or "", each.model, each.endpoint)
                )
            if reply.usage is None:
                is_counted = False
            else:
                tokens_in += reply.usage.input_tokens
                tokens_out += reply.usage.output_tokens
        entry: dict[str, Any] = {
            "model": lead.model,
            "endpoint": lead.endpoint,
            "input_tokens": tokens_in if is_counted else None,
            "output_tokens": tokens_out if is_counted else None,
        }
        if lead.fallback_from:
            entry["fallback_from"] = lead.fallback_from
        if self.repairs:
            entry["repairs"] = self.repairs
        return entry


class Context(Struct):
    session: Session
    names: dict[str, Any]
    row: int
    step: str
    identity: tuple[Any, ...]
    """Whose answer this is, in terms that survive reordering rows and editing the pipeline."""
    record: Record
    sample: int = 0
    may_fail: bool = False
    """The step may do without this answer, so one that failed in an earlier run is not yet asked again."""

    @property
    def branch(self) -> str:
        return digest(self.identity).hex()

    @property
    def observed(self) -> bool:
        return bool(self.session.observers)

    def emit(self, type: str, **data: Any) -> None:
        if self.session.observers:
            self.session.emit(RunEvent(type, data, self.row, self.step))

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
