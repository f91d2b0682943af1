"""A worker's caller, which passes to the driver all that needs a key, the store or the driver's files."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from forge.cluster.post import DRIVER, Mailbox
from forge.core.calls import AskOptions, Work
from forge.core.chat import Image, Message, Reply, Request
from forge.core.digests import digest
from forge.core.errors import CallError
from forge.core.events import RunEvent
from forge.core.settings import Route


class RemoteCaller:
    """A Caller and a RunControl. `service.DriverService` is the other end."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._numbers = count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._working_steps: set[tuple[str, int]] = set()
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()

    def tell(self, method: str, *arguments: Any) -> None:
        self._mailbox.send(DRIVER, None, method, arguments)

    async def call(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        self._mailbox.send(DRIVER, number, method, arguments)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._answers[number]

    def answered(self, number: int, outcome: Any) -> None:
        if (answer := self._answers.get(number)) is not None and not answer.done():
            (answer.set_exception if isinstance(outcome, CallError) else answer.set_result)(outcome)

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        """The listener hears the reply all at once, as it would a stored one."""
        reply: Reply = await self.call("ask", request, route, replace(how, listener=None))
        return reply

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        """No lock is held across workers, which may die with it. The first result kept is everyone's."""
        how = replace(how, listener=None)
        async with self._locks.setdefault(digest((work, work.is_shared or how.lineage.path)), asyncio.Lock()):
            result: Message | None = await self.call("stored", work, None, how)
            return result or await self.call("stored", work, await make(), how)

    def scrub(self, text: str) -> str:
        return text  # The driver does, as only it knows the keys.

    async def read_image(self, name: object, folder: Path) -> Image:
        image: Image = await self.call("read_image", name)
        return image

    def halt(self, cause: CallError) -> None:
        self.tell("stop", cause)

    def note_result(self, step: str, combination: int, error: CallError | None) -> None:
        """After a success, the driver needs to know no more."""
        if (step, combination) not in self._working_steps:
            self.tell("result", step, combination, error)
            if error is None:
                self._working_steps.add((step, combination))

    def forward(self, event: RunEvent) -> None:
        self.tell("emit", pickle.dumps(event))
