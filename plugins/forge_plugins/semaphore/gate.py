"""One endpoint: which waiting call it would take next, and when."""

import logging
from math import inf

from msgspec import Struct

from forge import Attempt, CallError, Target
from forge_plugins.semaphore.lane import Ceiling, Lane, is_overload, pause_for
from forge_plugins.semaphore.order import Queue
from forge_plugins.semaphore.rates import Rates
from forge_plugins.semaphore.residency import Residency
from forge_plugins.semaphore.ticket import Ticket

_log = logging.getLogger("forge")
_SECONDS_BETWEEN_NOTICES = 15


class Feed(Struct, frozen=True):
    """A lane as one member of one pool."""

    gate: Gate
    lane: Lane
    queue: Queue
    member: int


Offer = tuple[Feed, Ticket]


class Gate:
    def __init__(self, target: Target) -> None:
        self.ceiling = Ceiling()
        self.feeds: list[Feed] = []
        self.last_granted = 0
        self.wake_at = inf
        """When to ask again, if only time kept `offer` from making one."""
        self._endpoint = target.endpoint
        self._rates = Rates()
        self._residency: Residency | None = None
        self._paused_until = self._next_notice = -inf

    def configure(self, target: Target, now: float) -> None:
        self._endpoint = target.endpoint
        if target.server.loads_on_demand:
            self._residency = self._residency or Residency()
            self._residency.observe(target.server, now)
        else:
            self._residency = None

    def offer(self, now: float) -> Offer | None:
        self.wake_at = inf
        residency = self._residency
        best = outsider = None
        for feed in self.feeds:
            if feed.queue.root.waiting and feed.lane.has_room():
                if now < feed.lane.backoff.resting_until:
                    self.wake_at = min(self.wake_at, feed.lane.backoff.resting_until)
                    continue
                offer = feed, feed.queue.next_for(feed.member, now)
                if residency is not None and feed.lane.listed_as not in residency.models:
                    outsider = _earlier(outsider, offer, now)
                else:
                    best = _earlier(best, offer, now)

        ready_at = self._paused_until
        if outsider is not None and residency is not None:
            overdue = now >= outsider[1].due and _earlier(best, outsider, now) is outsider
            if best is None or overdue:
                best = None if self.ceiling.in_flight else outsider
                ready_at = ready_at if overdue else max(ready_at, residency.free_at)
        if best is None:
            return None
        if ready_at <= now and (self._endpoint.rpm or self._endpoint.tpm):
            ready_at = self._rates.ready_at(best[1].request, self._endpoint, now)
            if ready_at > now + 1:
                self._notify(logging.INFO, "is at its rpm or tpm", ready_at - now, now)
        if ready_at <= now:
            return best
        self.wake_at = min(self.wake_at, ready_at)
        return None

    def enter(self, lane: Lane, ticket: Ticket, now: float) -> None:
        lane.enter(ticket)
        self.last_granted = ticket.number
        if self._residency is not None:
            self._residency.use(lane.listed_as)
        if self._endpoint.rpm or self._endpoint.tpm:
            ticket.charge = self._rates.reserve(ticket.request, now)

    def leave(self, lane: Lane, ticket: Ticket, attempt: Attempt | None, now: float) -> None:
        lane.leave(ticket, attempt, now)
        if self._residency is not None:
            self._residency.keep(now)
        if ticket.charge is not None:
            self._rates.settle(ticket.charge, ticket.request, attempt, now)
        if attempt is not None and attempt.error is not None:
            self._heed(attempt.error, now)

    def _heed(self, error: CallError, now: float) -> None:
        pause = pause_for(error)
        self._paused_until = max(self._paused_until, now + pause)
        if pause or is_overload(error) or error.shared_window:
            self._notify(logging.WARNING, f"is busy ({error.status or error.code})", pause, now)

    def _notify(self, level: int, cause: str, wait: float, now: float) -> None:
        if now >= self._next_notice:
            self._next_notice = now + _SECONDS_BETWEEN_NOTICES
            action = f"waiting {wait:.3g} s" if wait else "calls are waiting so that fewer go at once"
            data = {"endpoint": self._endpoint.id, "wait_seconds": wait}
            _log.log(level, "%s %s; %s", self._endpoint.id, cause, action, extra={"data": data})


def _earlier(held: Offer | None, other: Offer, now: float) -> Offer:
    return other if held is None or other[1].rank(now) < held[1].rank(now) else held
