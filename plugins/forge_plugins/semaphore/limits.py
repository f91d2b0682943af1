"""How many calls one model on one endpoint may have in flight.

The limit is the stated one, or else one found by trials. Refusals and congestion each cap it further.
"""

import sys
from collections.abc import Callable
from math import inf

from msgspec import Struct

from forge import Attempt, CallError, ErrorCode, Target
from forge_plugins.semaphore.finder import LimitFinder, timeouts_waited
from forge_plugins.semaphore.queue import Waiter

_ONE_AT_A_TIME = ("ollama", "lmstudio")
_LONGEST_PAUSE = 60


class Ceiling(Struct):
    """A `max_concurrent` that several `ModelLimit`s share: a model's or an endpoint's."""

    limit: int = sys.maxsize
    in_flight: int = 0


class ModelLimit:
    def __init__(self, model: Ceiling, endpoint: Ceiling, start_at: int, on_room: Callable[[], None]) -> None:
        """`on_room` is called when the limit rises although no call has ended."""
        self.in_flight = 0
        self._streaming = 0
        self._on_room = on_room
        self.listed_as = ""
        self.backoff = Backoff()
        self._congestion = Congestion()
        self._model = model
        self._endpoint = endpoint
        self._stated: int | None = None
        self._finder = LimitFinder(start_at)

    def configure(self, target: Target) -> None:
        of_model, of_endpoint, info = (
            target.settings.max_concurrent,
            target.endpoint.max_concurrent,
            target.info,
        )
        self._model.limit = of_model or sys.maxsize
        self._endpoint.limit = of_endpoint or sys.maxsize
        self._stated = of_model or of_endpoint or (info.slots if info else None)
        if not self._stated and target.server.kind in _ONE_AT_A_TIME:
            self._stated = 1
        self.listed_as = info.id if info else target.model

    def has_room(self) -> bool:
        return (
            self.in_flight < (self._stated or self._finder.limit)
            and self.in_flight < self.backoff.cap
            and self.in_flight < self._congestion.cap
            and self._model.in_flight < self._model.limit
            and self._endpoint.in_flight < self._endpoint.limit
        )

    def enter(self, waiter: Waiter) -> None:
        self.in_flight += 1
        self._model.in_flight += 1
        self._endpoint.in_flight += 1
        waiter.limit, waiter.position = self, self.in_flight
        waiter.trial, waiter.episode = self._finder.trial, self.backoff.episode
        waiter.congestion = self._congestion.changes

    def first_token(self, waiter: Waiter, seconds: float) -> None:
        waiter.is_streaming = True
        self._streaming += 1
        if not self._stated and self._finder.began(seconds, self._streaming):
            self._on_room()

    def leave(self, waiter: Waiter, attempt: Attempt | None, now: float) -> None:
        self._streaming -= waiter.is_streaming
        self.in_flight -= 1
        self._model.in_flight -= 1
        self._endpoint.in_flight -= 1
        waiter.limit = None
        if attempt is None:
            return
        if (error := attempt.error) is None:
            self.backoff.answered(waiter.episode, waiter.position, attempt.seconds, now)
            self._congestion.answered(waiter.congestion, waiter.position, timeouts_waited(attempt))
            if not self._stated:
                self._finder.answered(attempt, waiter.trial, waiter.position)
        elif is_overload(error):
            self.backoff.refused(waiter.episode, self.in_flight, pause_for(error), now)
            if error.code is ErrorCode.RATE_LIMIT and error.retry_after is None and not self.in_flight:
                self.backoff.rest(now)
        elif is_congestion(error):
            self._congestion.failed(waiter.congestion, self.in_flight + 1)
            if not self._stated:
                self._finder.failed(waiter.trial)


def is_congestion(error: CallError) -> bool:
    """The server took the call, and may have failed it only because it had taken too many."""
    return error.shared_window or (error.code is ErrorCode.TIMEOUT and not error.unreachable)


def is_overload(error: CallError) -> bool:
    if error.code is ErrorCode.QUOTA:  # It may come as a 429, but fewer calls would not help.
        return False
    return error.code is ErrorCode.RATE_LIMIT or error.status in (429, 503, 529)


def pause_for(error: CallError) -> float:
    """A longer `Retry-After` is left to the engine: calls held here could not move to another endpoint."""
    seconds = error.retry_after or 0
    return seconds if 0 < seconds <= _LONGEST_PAUSE else 0


# A cap on calls in flight that a server's refusals (429, 503, 529) set.

_GROWTH = 4
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.05, 1.0
_LONGEST_QUIET = 300
_QUIET_PER_PAUSE = 30
"""A refused try may pause the whole endpoint; this keeps that to 3% of the time."""


class Backoff:
    """Falls to the number of calls that the server kept, then tries 1, 4, 16... more.

    A try that ends near where it began has found the server's real limit, so the next comes much later.
    """

    def __init__(self) -> None:
        self.cap = sys.maxsize
        self.episode = 0
        """Counts runs of refusals. Calls that were sent together make one run."""
        self.resting_until = -inf
        self._rest = _SHORTEST_REST_SECONDS
        self._kept = sys.maxsize
        self._tried_from: int | None = None
        self._trying = False
        self._misses = self._misses_before = 0
        self._quiet_until = 0.0
        self._seconds = 0.0

    def refused(self, episode: int, in_flight: int, pause: float, now: float) -> None:
        if episode == self.episode:
            self.episode += 1
            self._tried_from = self._kept if self._trying else None
            self._misses_before = self._misses
        self._trying = False
        self._kept = min(self.cap, in_flight)
        self.cap = max(1, self._kept)
        start = self._tried_from
        if start is not None and abs(self._kept - start) <= 1 + start // 8:
            self._misses = min(self._misses_before + 1, 4)
            quiet = max(2 * 2**self._misses * self._seconds, _QUIET_PER_PAUSE * pause)
            self._quiet_until = now + min(quiet, _LONGEST_QUIET)
        else:
            self._misses, self._quiet_until = 0, now

    def rest(self, now: float) -> None:
        """For when even one call at a time is too fast, and the server does not say how long to wait."""
        self.resting_until = now + self._rest
        self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)

    def answered(self, episode: int, position: int, seconds: float, now: float) -> None:
        self._rest = max(self._rest / 2, _SHORTEST_REST_SECONDS)
        self._seconds += (seconds - self._seconds) / 8
        if episode == self.episode and position >= self.cap and now >= self._quiet_until:
            self.cap = self._kept + max(1, _GROWTH * (position - self._kept))
            self._trying = True


# A cap on calls in flight for a server that takes more than it can serve, and does not say so.

_FIRST_REST_REPLIES, _LONGEST_REST_REPLIES = 8, 128


class Congestion:
    """Falls on a sign of too many calls, rests for some replies, and then grows by half at a time.

    Each fall makes the next rest longer, since a try that goes too far may cost replies.
    """

    def __init__(self) -> None:
        self.cap = sys.maxsize
        self.changes = 0
        """A call that was granted before the latest change says little about the present cap."""
        self._rest = 0
        self._next_rest = _FIRST_REST_REPLIES

    def failed(self, changes: int, in_flight: int) -> None:
        """Calls that were sent together fail together, and halve it once."""
        if changes == self.changes and in_flight > 1:
            self._lower(changes, in_flight // 2)

    def answered(self, changes: int, position: int, timeouts_waited: float) -> None:
        if timeouts_waited > 1:
            # It outlasted its timeout in the server's queue. Keep the calls that wait half as long.
            self._lower(changes, max(1, int(position / timeouts_waited / 2)))
        elif changes == self.changes and position >= self.cap:
            if self._rest:
                self._rest -= 1
            else:
                self.cap += max(1, self.cap // 2)
                self.changes += 1

    def _lower(self, changes: int, cap: int) -> None:
        self.cap = min(self.cap, cap)
        if changes == self.changes:
            self.changes += 1
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST_REPLIES)
