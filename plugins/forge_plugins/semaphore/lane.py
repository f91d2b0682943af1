"""One model on one endpoint: how many calls it may have in flight."""

import sys

from msgspec import Struct

from forge import Attempt, CallError, ErrorCode, Target
from forge_plugins.semaphore.backoff import Backoff
from forge_plugins.semaphore.congestion import Congestion
from forge_plugins.semaphore.finder import LimitFinder, timeouts_waited
from forge_plugins.semaphore.ticket import Ticket

_ONE_AT_A_TIME = ("ollama", "lmstudio")
_LONGEST_PAUSE = 60


class Ceiling(Struct):
    """A `max_concurrent` that several lanes share: a model's or an endpoint's."""

    limit: int = sys.maxsize
    in_flight: int = 0


class Lane:
    def __init__(self, model: Ceiling, endpoint: Ceiling, start_at: int) -> None:
        self.in_flight = 0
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

    def enter(self, ticket: Ticket) -> None:
        self.in_flight += 1
        self._model.in_flight += 1
        self._endpoint.in_flight += 1
        ticket.lane, ticket.position = self, self.in_flight
        ticket.trial, ticket.episode = self._finder.trial, self.backoff.episode
        ticket.congestion = self._congestion.changes

    def leave(self, ticket: Ticket, attempt: Attempt | None, now: float) -> None:
        self.in_flight -= 1
        self._model.in_flight -= 1
        self._endpoint.in_flight -= 1
        ticket.lane = None
        if attempt is None:
            return
        if (error := attempt.error) is None:
            self.backoff.answered(ticket.episode, ticket.position, attempt.seconds, now)
            self._congestion.answered(ticket.congestion, ticket.position, timeouts_waited(attempt))
            if not self._stated:
                self._finder.answered(attempt, ticket.trial, ticket.position)
        elif is_overload(error):
            self.backoff.refused(ticket.episode, self.in_flight, pause_for(error), now)
            if error.code is ErrorCode.RATE_LIMIT and error.retry_after is None and not self.in_flight:
                self.backoff.rest(now)
        elif is_congestion(error):
            self._congestion.failed(ticket.congestion, self.in_flight + 1)
            if not self._stated:
                self._finder.failed(ticket.trial)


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
