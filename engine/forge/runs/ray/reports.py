"""A worker's calls to objects on the driver.

Ray can call only an actor, and the driver is none. So a worker gathers its calls into a report, which the
driver fetches. One Ray call costs as much as several rows do, and a report carries hundreds.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from itertools import count
from math import inf
from typing import Any, Concatenate

from forge.core.errors import CallError

Answers = list[tuple[int, Any]]
"""The number of each question, and its result or CallError."""

_LONGEST_PUT_OFF_SECONDS = 0.25
_ENOUGH_CALLS = 1024


class Outbox:
    def __init__(self) -> None:
        self.seconds_apart = 0.0
        """The least time between two reports."""
        self.can_wait: Callable[[], bool] = bool
        """Whether a report may be put off a little longer, because nothing is held up by it."""
        self.before_report: list[Callable[[], None]] = []
        self._calls: list[tuple[int, Callable[..., Any], tuple[Any, ...], int]] = []
        self._numbers = count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._is_due = asyncio.Event()
        self._sent_at = -inf

    def wake(self) -> None:
        self._is_due.set()

    def tell(self, receiver: int, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._calls.append((receiver, method, arguments, 0))
        self._is_due.set()

    def ask(
        self, receiver: int, method: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> asyncio.Future[Any]:
        self._calls.append((receiver, method, arguments, number := next(self._numbers)))
        self._is_due.set()
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        return answer

    async def report(self) -> bytes:
        """Waits until there is something to say."""
        await self._is_due.wait()
        clock = asyncio.get_running_loop().time
        await asyncio.sleep(self._sent_at + self.seconds_apart - clock())
        latest = self._sent_at + _LONGEST_PUT_OFF_SECONDS
        while clock() < latest and len(self._calls) < _ENOUGH_CALLS and self.can_wait():
            await asyncio.sleep(self.seconds_apart / 2)
        for add_news in self.before_report:
            add_news()
        self._is_due.clear()
        calls, self._calls, self._sent_at = self._calls, [], clock()
        return pickle.dumps(calls)

    def answered(self, answers: bytes) -> None:
        for number, outcome in pickle.loads(answers):
            if not (answer := self._answers.pop(number)).done():
                (answer.set_exception if isinstance(outcome, CallError) else answer.set_result)(outcome)


class Remote[T]:
    """Stands for one of the Inbox's receivers. Calls begin there in the order in which they were made."""

    def __init__(self, outbox: Outbox, receiver: int) -> None:
        self._outbox = outbox
        self._receiver = receiver

    def tell[**P](self, method: Callable[Concatenate[T, P], None], *arguments: P.args, **_: P.kwargs) -> None:
        self._outbox.tell(self._receiver, method, arguments)

    def ask[**P, R](
        self, method: Callable[Concatenate[T, P], Awaitable[R]], *arguments: P.args, **_: P.kwargs
    ) -> asyncio.Future[R]:
        return self._outbox.ask(self._receiver, method, arguments)


class Inbox:
    """The driver's end, for one worker."""

    def __init__(
        self,
        receivers: Sequence[object],
        send: Callable[[bytes], object],
        start: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        """`start` looks after an answer that has to wait, which may outlive the worker."""
        self._receivers = receivers
        self._send = send
        self._start = start
        self._answers: Answers = []
        self._loop = asyncio.get_running_loop()

    def take(self, report: bytes) -> bytes:
        """Gives the answers that are ready. Later ones go to `send`."""
        for receiver, method, arguments, number in pickle.loads(report):
            outcome = method(self._receivers[receiver], *arguments)
            if number:
                # Begun at once, to keep its place among the calls. Most answers never wait.
                task = asyncio.Task(self._answer(number, outcome), loop=self._loop, eager_start=True)
                if task.done():
                    task.result()
                else:
                    self._start(_until_done(task))
        return self._take_answers()

    async def _answer(self, number: int, work: Awaitable[Any]) -> None:
        try:
            outcome = await work
        except CallError as error:
            outcome = error
        if not self._answers:
            self._loop.call_soon(self._send_answers)
        self._answers.append((number, outcome))

    def _send_answers(self) -> None:
        if self._answers:
            self._send(self._take_answers())

    def _take_answers(self) -> bytes:
        answers, self._answers = self._answers, []
        return pickle.dumps(answers)


async def _until_done(task: asyncio.Task[None]) -> None:
    await task
