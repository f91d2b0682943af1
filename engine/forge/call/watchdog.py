"""The first-token, idle and total timeouts of one send."""

import asyncio
from types import TracebackType

from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Timeouts

_SECONDS_BEFORE_ARMING = 0.05


class Arming:
    """Gives a send its own timer only once it has lasted a moment, so that a quick one costs none."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.unarmed: set[Watchdog] = set()
        self._is_due = False

    def add(self, watchdog: Watchdog) -> None:
        self.unarmed.add(watchdog)
        if not self._is_due:
            self._is_due = True
            self.loop.call_later(_SECONDS_BEFORE_ARMING, self._arm)

    def _arm(self) -> None:
        self._is_due = False
        while self.unarmed:
            self.unarmed.pop().check()


class Watchdog:
    """Cancels the task when a timeout passes, and raises TIMEOUT in its place.

    Progress only notes the time; one timer checks it now and then, so a token costs no timer.
    """

    __slots__ = (
        "_arming",
        "_expired",
        "_last",
        "_loop",
        "_streamed",
        "_task",
        "_timeouts",
        "_timer",
        "first",
        "started",
    )

    def __init__(self, timeouts: Timeouts, streamed: bool, arming: Arming) -> None:
        self._timeouts = timeouts
        self._streamed = streamed
        self._arming = arming
        self._loop = arming.loop
        self._timer: asyncio.TimerHandle | None = None
        self._task = asyncio.current_task(self._loop)
        self._expired: str | None = None
        self.started = self._last = self._loop.time()
        self.first: float | None = None
        """When the first token came."""

    def __enter__(self) -> None:
        self._arming.add(self)

    def progress(self) -> None:
        self._last = self._loop.time()
        if self.first is None:
            self.first = self._last

    def check(self) -> None:
        timeouts, now = self._timeouts, self._loop.time()
        due, cause, seconds = self.started + timeouts.total, "no complete reply", timeouts.total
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
        self._arming.unarmed.discard(self)
        if self._timer is not None:
            self._timer.cancel()
        if self._expired and self._task and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise CallError(ErrorCode.TIMEOUT, self._expired) from None
