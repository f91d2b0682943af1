"""The driver's answers to its workers. A call outlives the worker that asked, and its reply is stored."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from forge.cluster.post import DRIVER, Mailbox
from forge.core.calls import AskOptions, Work
from forge.core.chat import Image, Message, Reply, Request
from forge.core.errors import CallError
from forge.core.formats import Row
from forge.core.settings import Route
from forge.steps.context import Session

log = logging.getLogger("forge")


class _NotStored(Exception):
    pass


class DriverService:
    """Workers name its `on_` methods. Those that they wait for are async."""

    def __init__(
        self,
        office: Any,
        session: Session,
        folder: Path,
        group: asyncio.TaskGroup,
        finish: Callable[[int, Row, int], None],
    ) -> None:
        self._office = office
        self._session = session
        self._folder = folder
        self._group = group
        self._finish = finish
        self._mailbox = Mailbox(office, DRIVER)
        self._tasks: set[asyncio.Task[None]] = set()
        self._attempts: dict[int, str] = {}
        """The mailbox of each running block."""
        self._has_lost_event = False
        self.unfinished: dict[int, set[int]] = {}
        """The places of each block's rows that have not come back."""
        for work in (self._mailbox.deliver(), self._mailbox.receive(self._handle), self._pass_on_stop()):
            self._start(work)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def forget(self, block: int) -> None:
        if sender := self._attempts.pop(block, None):
            self._office.close.remote(sender)

    def tell_to_stop(self, *, is_final: bool) -> None:
        for sender in self._attempts.values():
            self._mailbox.send(sender, None, self._session.stopped_by, is_final)

    @property
    def has_running_blocks(self) -> bool:
        return bool(self._attempts)

    def _start(self, work: Any) -> None:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _pass_on_stop(self) -> None:
        await self._session.stopping.wait()
        self.tell_to_stop(is_final=False)

    def _handle(self, sender: str, number: int | None, name: str, arguments: tuple[Any, ...]) -> None:
        method = getattr(self, f"on_{name}")
        if number is None:
            method(sender, *arguments)
        else:
            self._start(self._answer(sender, number, method, arguments))

    async def _answer(self, sender: str, number: int, method: Any, arguments: tuple[Any, ...]) -> None:
        try:
            self._mailbox.send(sender, number, await method(sender, *arguments))
        except CallError as error:
            self._mailbox.send(sender, number, error)

    async def on_begin(self, sender: str, block: int) -> tuple[set[int], bool]:
        """The rows that are still wanted, and whether events are."""
        if block in self._attempts:
            log.warning("A Ray worker was lost; another takes its %d rows", len(self.unfinished[block]))
            self.forget(block)
        if self._session.stopped_by is not None or block not in self.unfinished:
            return set(), False
        self._attempts[block] = sender
        return self.unfinished[block], bool(self._session.observers)

    async def on_end(self, sender: str) -> None:
        """Its answer tells the worker that all its rows have arrived."""

    def on_finish(self, sender: str, block: int, place: int, row: Row, reused: int) -> None:
        if place in self.unfinished.get(block, ()):
            self.unfinished[block].remove(place)
            if error := row["_forge"]["error"]:
                error["message"] = self._session.control.scrub(error["message"])
            self._finish(place, row, reused)

    def on_stop(self, sender: str, cause: CallError) -> None:
        self._session.stop(cause)

    def on_emit(self, sender: str, event: bytes) -> None:
        try:
            self._session.emit(pickle.loads(event))
        except (ImportError, AttributeError) as error:
            if not self._has_lost_event:
                log.warning("an event from a Ray worker holds a class that only the worker has: %s", error)
            self._has_lost_event = True

    def on_result(self, sender: str, step: str, combination: int, error: CallError | None) -> None:
        self._session.control.note_result(step, combination, error)

    async def on_ask(self, sender: str, request: Request, route: Route, how: AskOptions) -> Reply:
        return await self._session.caller.ask(request, route, how)

    async def on_read_image(self, sender: str, name: object) -> Image:
        return await self._session.control.read_image(name, self._folder)

    async def on_stored(
        self, sender: str, work: Work, result: Message | None, how: AskOptions
    ) -> Message | None:
        """The stored result. If there is none, `result` becomes it."""

        async def offered() -> Message:
            if result is None:
                raise _NotStored
            return replace(result, content=self._session.control.scrub(result.content))

        with suppress(_NotStored):
            return await self._session.caller.stored(work, offered, how)
        return None
