"""The first-token, idle and total timeouts of one send."""

import asyncio
from collections import deque
from math import inf
from types import TracebackType

from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Timeouts

_SECONDS_BEFORE_TIMER = 0.05
_REPLIES_REMEMBERED = 4096


class Timers:
    """The sends to one model on one endpoint, and how far the server has got with them.

    It gives a send its own timer only once it has lasted a moment, so that a quick one costs none.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.unarmed: set[Watchdog] = set()
        self._is_due = False
        self._open = self._replies = 0
        self._reply_times: deque[float] = deque(maxlen=_REPLIES_REMEMBERED)

    def add(self, watchdog: Watchdog) -> None:
        self._open += 1
        self.unarmed.add(watchdog)
        if not self._is_due:
            self._is_due = True
            self.loop.call_later(_SECONDS_BEFORE_TIMER, self._arm)

    def remove(self, watchdog: Watchdog, *, answered: bool) -> None:
        self._open -= 1
        self.unarmed.discard(watchdog)
        if answered:
            self._replies += 1
            self._reply_times.append(self.loop.time())

    def time_of_reply(self, number: int) -> float:
        """When that reply came, or the latest one if it is yet to come."""
        later = max(0, self._replies - number)
        return self._reply_times[-1 - later] if later < len(self._reply_times) else -inf

    def _arm(self) -> None:
        self._is_due = False
        while self.unarmed:
            watchdog = self.unarmed.pop()
            # Sends that leave together arrive in any order, so each may be the last in the queue.
            watchdog.turn = self._replies + self._open - 1
            watchdog.check()


class Watchdog:
    """Cancels the task when a timeout passes, and raises TIMEOUT in its place.

    Progress only notes the time; one timer checks it now and then, so a token costs no timer.
    A server may queue a call without a word, so until the first token the clock starts again with each
    reply to a call that may be ahead of this one.
    """

    __slots__ = (
        "_clock_start",
        "_expired",
        "_last",
        "_loop",
        "_streamed",
        "_task",
        "_timeouts",
        "_timer",
        "_timers",
        "first",
        "started",
        "turn",
    )

    def __init__(self, timeouts: Timeouts, streamed: bool, timers: Timers) -> None:
        self._timeouts = timeouts
        self._streamed = streamed
        self._timers = timers
        self._loop = timers.loop
        self._timer: asyncio.TimerHandle | None = None
        self._task = asyncio.current_task(self._loop)
        self._expired: str | None = None
        self.started = self._clock_start = self._last = self._loop.time()
        self.turn = 0
        """Once the server has given this many replies, no call is ahead of this one."""
        self.first: float | None = None
        """When the first token came."""

    def __enter__(self) -> None:
        self._timers.add(self)

    def progress(self) -> None:
        self._last = self._loop.time()
        if self.first is None:
            self._skip_time_in_queue()
            self.first = self._last

    def _skip_time_in_queue(self) -> None:
        if self.turn:
            self._clock_start = max(self._clock_start, self._timers.time_of_reply(self.turn))

    def check(self) -> None:
        if self.first is None:
            self._skip_time_in_queue()
            self._last = self._clock_start
        timeouts, now = self._timeouts, self._loop.time()
        due, cause, seconds = self._clock_start + timeouts.total, "no complete reply", timeouts.total
        if self._streamed:
            allowed = timeouts.first_token if self.first is None else timeouts.idle
            if self._last + allowed < due:
                due, seconds = self._last + allowed, allowed
                cause = "no first token" if self.first is None else "no further token"
        if now < due:
            self._timer = self._loop.call_later(min(due - now, timeouts.idle), self.check)
        elif self._task is not None:
            self._expired = f"{cause} in {seconds:g} s"
            self._task.cancel()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timers.remove(self, answered=kind is None)
        if self._timer is not None:
            self._timer.cancel()
        if self._expired and self._task and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise CallError(ErrorCode.TIMEOUT, self._expired) from None
