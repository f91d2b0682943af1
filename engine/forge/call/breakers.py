"""Whether each model on each endpoint is fit to be asked."""

import asyncio
import logging
import random
import time
from math import inf
from typing import Literal

from msgspec import Struct

from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Endpoint, RuntimeSpec

log = logging.getLogger("forge")

_FAILURES_TO_OPEN = 3
_FAILURES_THAT_PROVE_AN_OUTAGE = 10
_OVERLOADED = (502, 503, 529)
_LONGEST_RETRY_AFTER = 60


class Timings(Struct, frozen=True):
    """How long forge waits after failures, in seconds. Each wait doubles from the first to the longest."""

    first_backoff: float = 0.5
    """Before a call's retry."""
    longest_backoff: float = 8
    first_rest: float = 0.5
    """Before an open breaker lets one call probe."""
    longest_rest: float = 5
    rest_when_out: float = 60
    between_health_probes: float = 15
    failure_lasts: float = 10
    """With no call since, a failure this old no longer says how the model is."""


class BreakerStatus(Struct, frozen=True):
    state: Literal["closed", "open", "half-open", "out"] = "closed"
    cause: CallError | None = None
    """What last opened it, even if it has closed since."""
    in_outage: bool = False
    in_flight: int = 0
    served: int = 0
    failed_at: float = -inf
    """By `time.monotonic`."""
    is_failing: bool = False
    """It is resting, or failed a moment ago. Only a call closes a breaker, so `state` cannot say this."""


ServerKey = tuple[str, str, RuntimeSpec | None]


def server_key(endpoint: Endpoint) -> ServerKey:
    """An endpoint that is given another address or another embedded model starts with no history."""
    return endpoint.id, endpoint.url, endpoint.runtime


def is_unavailable(error: CallError) -> bool:
    """The error speaks of the server as a whole, not of one request."""
    return error.unreachable or error.status in _OVERLOADED or error.code is ErrorCode.RATE_LIMIT


def asks_for_long_rest(error: CallError) -> bool:
    """Its `Retry-After` is too long to sit out while another endpoint could answer."""
    return (error.retry_after or 0) > _LONGEST_RETRY_AFTER


class Breaker:
    """Opens on repeated failures. After a rest, one call may probe; any success closes it."""

    def __init__(self, name: str, all_breakers: Breakers) -> None:
        self.name = name
        self._all = all_breakers
        self._failures = 0
        self._failed_at = -inf
        self._failed_rows: set[int | None] = set()
        self._rest = all_breakers.timings.first_rest
        self._timer: asyncio.TimerHandle | None = None
        self.sent = 0
        self.served = 0
        self.in_flight = 0
        self.was_reached = False
        self.opened_at: float | None = None
        self.cause: CallError | None = None
        self.is_out = False
        """Its fault will not pass by itself: no credit, or no such model."""
        self.probe_is_due = False

    def status(self) -> BreakerStatus:
        rest = self.cause, self.in_outage, self.in_flight, self.served, self._failed_at
        if self.opened_at is None:
            return BreakerStatus("closed", *rest)
        is_recent = time.monotonic() - self._failed_at < self._all.timings.failure_lasts
        state: Literal["out", "half-open", "open"]
        state = "out" if self.is_out else "half-open" if self.probe_is_due else "open"
        return BreakerStatus(state, *rest, is_failing=is_recent or not self.probe_is_due)

    @property
    def in_outage(self) -> bool:
        """It is down, and there is reason to think that it will be back."""
        if self.opened_at is None or self.is_out or self.cause is None:
            return False
        if self.cause.unreachable:
            return self.was_reached or self.served > 0
        says_so = self.cause.status in _OVERLOADED or asks_for_long_rest(self.cause)
        is_one_row = len(self._failed_rows) == 1 and None not in self._failed_rows
        has_stopped = self.served > 0 and not is_one_row
        return has_stopped or says_so or self._failures >= _FAILURES_THAT_PROVE_AN_OUTAGE

    def succeeded(self) -> None:
        self.served += 1
        self._failures = 0
        if self._failed_rows:
            self._failed_rows.clear()
        if self.opened_at is not None:
            log.info("%s is serving again", self.name)
            self.opened_at, self.is_out, self.probe_is_due = None, False, False
            self._rest = self._all.timings.first_rest
            self._stop_resting()
            self._all.announce()

    def failed(self, error: CallError, row: int | None = None) -> None:
        """`row` is the one whose request may be the cause."""
        self._failures += 1
        self._failed_rows.add(row)
        if self._failures >= _FAILURES_TO_OPEN:
            self.open(error)

    def open(self, error: CallError, *, out: bool = False) -> None:
        self._failed_at = time.monotonic()
        if self.opened_at is None:
            log.warning("%s is %s: %s", self.name, "out" if out else "failing", error)
            self.opened_at = asyncio.get_running_loop().time()
        elif self._timer is not None and out == self.is_out and not asks_for_long_rest(error):
            return  # A call that was already in flight; the rest goes on.
        self.cause, self.is_out, self.probe_is_due = error, out, False
        rest = self._all.timings.rest_when_out if out else max(self._rest, error.retry_after or 0)
        self._rest = min(self._rest * 2, self._all.timings.longest_rest)
        self._stop_resting()
        self._timer = asyncio.get_running_loop().call_later(rest, self.invite_probe)
        self._all.announce()

    def invite_probe(self) -> None:
        if self.opened_at is not None:
            self._stop_resting()
            self.probe_is_due = True
            self._all.announce()

    def end_probe(self) -> None:
        """If the probe showed nothing either way, another call may try."""
        if self._timer is None:
            self.invite_probe()

    def _stop_resting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class Breakers:
    """Every breaker. It outlives a change of settings."""

    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self._breakers: dict[ServerKey, dict[str, Breaker]] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self.changes = 0

    def of(self, endpoint: Endpoint) -> dict[str, Breaker]:
        return self._breakers.setdefault(server_key(endpoint), {})

    def get(self, endpoint: Endpoint, model: str) -> Breaker:
        breakers = self.of(endpoint)
        if model not in breakers:
            breakers[model] = Breaker(f"{model} on {endpoint.id} ({endpoint.host})", self)
        return breakers[model]

    def announce(self) -> None:
        self.changes += 1
        waiters, self._waiters = self._waiters, []
        # The first to wake probes. Chance keeps a stretch of bad rows from passing for an outage.
        random.shuffle(waiters)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def next_change(self) -> asyncio.Future[None]:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        return waiter
