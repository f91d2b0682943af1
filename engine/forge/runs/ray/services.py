"""What rows on a worker need of the driver: the end on the driver, and the one on the worker."""

import asyncio
import logging
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from forge.core.calls import AppRequest, AskOptions, Lineage, Work
from forge.core.chat import Image, Message, Reply, Request
from forge.core.errors import CallError
from forge.core.events import RunEvent
from forge.core.formats import Row
from forge.core.settings import Route
from forge.core.values import digest
from forge.pipeline.config import Config
from forge.pipeline.texts import FolderTexts
from forge.runs.ray.reports import Remote
from forge.steps.context import Session, TextOf

log = logging.getLogger("forge")

_SECONDS_BEFORE_REPEAT = 15


class _NotStored(Exception):
    pass


class DriverService:
    """One for all workers. The methods that they wait for are async."""

    def __init__(self, session: Session, config: Config, finish: Callable[[int, Row, int], None]) -> None:
        self._session = session
        self._folder = config.folder
        self._text_of = FolderTexts(config)
        self._finish = finish
        self._has_lost_event = False
        self._lately_logged: set[str] = set()

    def finish(self, place: int, row: Row, reused: int) -> None:
        if error := row["_forge"]["error"]:
            error["message"] = self._session.control.scrub(error["message"])
        self._finish(place, row, reused)

    def stop(self, cause: CallError) -> None:
        self._session.stop(cause)

    def log(self, level: int, message: str) -> None:
        """Many workers meet the same trouble."""
        if message not in self._lately_logged:
            self._lately_logged.add(message)
            asyncio.get_running_loop().call_later(_SECONDS_BEFORE_REPEAT, self._lately_logged.remove, message)
            log.log(level, "%s", message)

    def emit(self, event: bytes) -> None:
        try:
            heard = pickle.loads(event)
            if heard.type == "value-failed":
                heard.data["error"]["message"] = self._session.control.scrub(heard.data["error"]["message"])
            self._session.emit(heard)
        except (ImportError, AttributeError) as error:
            if not self._has_lost_event:
                log.warning("an event from a Ray worker holds a class that only the worker has: %s", error)
            self._has_lost_event = True

    def note_result(self, step: str, combination: int, error: CallError | None) -> None:
        self._session.control.note_result(step, combination, error)

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        return await self._session.caller.ask(request, route, how)

    async def call_app(self, request: AppRequest, lineage: Lineage) -> Any:
        return await self._session.caller.call_app(request, lineage)

    async def window(self, route: Route, how: AskOptions) -> int | None:
        return await self._session.caller.window(route, how)

    async def read_image(self, name: object) -> Image:
        return await self._session.control.read_image(name, self._folder)

    async def read_text(self, name: str) -> str:
        return await self._text_of(name)

    async def list_tools(self, server: str) -> Message:
        return await self._session.control.list_tools(server)

    async def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> Message:
        return await self._session.control.call_tool(server, tool, arguments)

    async def stored(self, work: Work, result: Message | None, how: AskOptions) -> Message | None:
        """The stored result. If there is none, `result` becomes it."""

        async def offered() -> Message:
            if result is None:
                raise _NotStored
            if work.is_step_result:
                return result  # It is the step's value, which no model is told of here.
            return replace(result, content=self._session.control.scrub(result.content))

        with suppress(_NotStored):
            return await self._session.caller.stored(work, offered, how)
        return None


class RemoteCaller:
    """A Caller that leaves every call to the driver."""

    def __init__(self, driver: Remote[DriverService], scrub: Callable[[str], str] = str) -> None:
        self._driver = driver
        self._scrub = scrub
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        """The listener hears the reply all at once, as it would a stored one."""
        return await self._driver.ask(DriverService.ask, request, route, replace(how, listener=None))

    async def window(self, route: Route, how: AskOptions) -> int | None:
        return await self._driver.ask(DriverService.window, route, how)

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        """No lock is held across workers, which may die with it. The first result kept is everyone's."""
        how = replace(how, listener=None)
        async with self._locks.setdefault(digest((work, work.is_shared or how.lineage.path)), asyncio.Lock()):
            if result := await self._driver.ask(DriverService.stored, work, None, how):
                return result
            made = await make()
            if not work.is_step_result:
                made = replace(made, content=self._scrub(made.content))
            return await self._driver.ask(DriverService.stored, work, made, how) or made

    async def call_app(self, request: AppRequest, lineage: Lineage) -> Any:
        return await self._driver.ask(DriverService.call_app, request, lineage)


class RemoteControl:
    """A RunControl. The files, the MCP servers and the observers are on the driver."""

    def __init__(self, driver: Remote[DriverService]) -> None:
        self.without_keys: Callable[[str], str] = str
        """Clears text of the keys that the worker has. The driver clears it of its own."""
        self.on_halt: Callable[[], object] = bool
        self._driver = driver
        self._working_steps: set[tuple[str, int]] = set()

    def scrub(self, text: str) -> str:
        return self.without_keys(text)

    async def read_image(self, name: object, folder: Path) -> Image:
        return await self._driver.ask(DriverService.read_image, name)

    async def read_text(self, name: str, text_of: TextOf) -> str:
        return await self._driver.ask(DriverService.read_text, name)

    async def list_tools(self, server: str) -> Message:
        return await self._driver.ask(DriverService.list_tools, server)

    async def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> Message:
        return await self._driver.ask(DriverService.call_tool, server, tool, arguments)

    def halt(self, cause: CallError) -> None:
        self.on_halt()
        self._driver.tell(DriverService.stop, cause)

    def note_result(self, step: str, combination: int, error: CallError | None) -> None:
        """After a success, the driver needs to know no more."""
        if (step, combination) not in self._working_steps:
            told = error and CallError(error.code, self.scrub(error.message))
            self._driver.tell(DriverService.note_result, step, combination, told)
            if error is None:
                self._working_steps.add((step, combination))

    def forward(self, event: RunEvent) -> None:
        self._driver.tell(DriverService.emit, pickle.dumps(event))


class RemoteLog(logging.Handler):
    def __init__(self, driver: Remote[DriverService], scrub: Callable[[str], str]) -> None:
        super().__init__()
        self._driver = driver
        self._scrub = scrub
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        message = self._scrub(self.format(record))
        self._loop.call_soon_threadsafe(self._driver.tell, DriverService.log, record.levelno, message)
