"""One call's way down its chain: whom to ask next, and what each failure costs it."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from forge.call.breaker import BreakerBoard, asks_for_long_rest, is_unavailable
from forge.call.lanes import Itinerary, Lane
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import Target
from forge.core.settings import Timeouts
from forge.core.stages import Decision

log = logging.getLogger("forge")

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 8.0
_LONGEST_STRETCH = 4
_MOST_COLLISIONS = 12
"""Enough for any limit to halve down to one call."""


class RunStopped(CallError):
    """No row can go on, so this one stays pending and the run ends."""


class _Visit(Struct):
    """How a lane has failed this call."""

    cause: CallError
    served: int
    """Once the lane has served more calls than this, it has served others since."""
    spent: int = 0
    is_permanent: bool = False
    stretch: int = 1
    """By how much the next send's timeouts are multiplied."""
    collisions: int = 0
    """How often it and other calls filled a shared window."""


class Journey:
    def __init__(
        self, itinerary: Itinerary, board: BreakerBoard, failed_before: Callable[[], bool], row: int | None
    ) -> None:
        self._row = row
        self._itinerary = itinerary
        self._board = board
        self._failed_before = failed_before
        self._pools = itinerary.pools
        self._visits: dict[Lane, _Visit] = {}
        self._done: set[Lane] = set()
        self._overflowed: set[str] = set()
        self._waiting_since: float | None = None
        self._is_suspect = False
        """The call failed while others were served, so its failures say nothing of the server."""

    def every_lane(self) -> list[Lane]:
        chains = self._itinerary.pools, *self._itinerary.overflow.values()
        return [lane for pools in chains for pool in pools for lane in pool]

    def choose(self) -> list[Lane]:
        """The lanes to ask now; a lane that is due a probe stands alone. Empty if there are none."""
        for pool in self._pools:
            lanes = []
            for lane in pool:
                if lane not in self._done:
                    if lane.breaker.probe_is_due:
                        return [lane]
                    if lane.breaker.opened_at is None:
                        lanes.append(lane)
            if lanes:
                return lanes
        if self._worth_waiting_for():
            return []
        # The call spends its own retries, whatever the breakers say.
        left = [lane for lane in self._lanes() if lane not in self._done]
        return [lane for lane in left if not (lane.breaker.is_out or lane.breaker.in_outage)][:1]

    async def wait(self, max_outage: float) -> None:
        """Nobody can be asked now. Wait out an outage, or raise what ends the call."""
        if not (down := self._worth_waiting_for()):
            raise self._exhausted()
        now = asyncio.get_running_loop().time()
        self._waiting_since = self._waiting_since or now
        deadline = max(self._waiting_since, *(lane.breaker.opened_at or 0 for lane in down)) + max_outage
        if now >= deadline:
            waited = f" for {max_outage:g} s (max_outage)" if max_outage else ""
            raise self._report(RunStopped, f"no endpoint answered{waited}")
        self._done.difference_update(down)
        for lane in self._visits.keys() & down:
            self._visits[lane].spent = 0
        if not any(lane.breaker.probe_is_due for lane in down):
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._board.next_change()

    def with_timeouts(self, lane: Lane, target: Target) -> Target:
        """After a timeout the next send waits longer, or a slow reply would be paid for and never come."""
        if (visit := self._visits.get(lane)) is None or visit.stretch == 1:
            return target
        usual, by = target.endpoint.timeout, visit.stretch
        longer = Timeouts(usual.connect, by * usual.first_token, by * usual.idle, by * usual.total)
        return replace(target, endpoint=replace(target.endpoint, timeout=longer))

    def failed(
        self,
        lane: Lane,
        error: CallError,
        decision: Decision,
        *,
        probe: bool,
        sent: bool,
        batched: bool,
        alone: bool,
    ) -> float:
        """Take in a failure. Gives the seconds to wait before going on, or raises what ends the call."""
        breaker = lane.breaker
        is_first = lane not in self._visits
        # A server that has begun to refuse work still finishes what it had taken.
        taken = breaker.in_flight if is_unavailable(error) else 0
        visit = self._visits.setdefault(lane, _Visit(error, breaker.served + taken))
        visit.cause = error
        if sent and not batched and error.code is ErrorCode.TIMEOUT and not error.unreachable:
            visit.stretch = min(2 * visit.stretch, _LONGEST_STRETCH)
        match decision:
            case Decision.RETRY if batched:
                # Items fail by the thousand, and a probe would take hours, so the breaker is not told.
                return self._spend_retry(lane, visit)
            case Decision.RETRY if not probe and self._was_crowded_out(lane, visit):
                return max(error.retry_after or 0, _FIRST_BACKOFF * random.uniform(0.5, 1))
            case Decision.RETRY:
                self._blame(lane, visit, is_first=is_first, probe=probe)
                return self._spend_retry(lane, visit)
            case Decision.SKIP:
                self._done.add(lane)
                visit.is_permanent = True
                if sent:
                    breaker.open(error, out=True)
                return 0
            case Decision.OVERFLOW if (
                error.shared_window and not alone and visit.collisions < _MOST_COLLISIONS
            ):
                visit.collisions += 1  # The semaphore sends fewer at once, so it costs no retry.
                return _FIRST_BACKOFF * random.uniform(0.5, 1)
            case Decision.OVERFLOW if error.shared_window and visit.spent < lane.endpoint.retries:
                return self._spend_retry(lane, visit)  # Another client may have filled it.
            case Decision.OVERFLOW if self._turn_to_overflow(lane.model):
                return 0
            case Decision.STOP:
                raise RunStopped(error.code, f"{breaker.name}: {error.message}", status=error.status)
        raise error

    def passed_over(self, answering: Lane) -> tuple[Lane, str] | None:
        """The lane that should have answered, and why it did not, if this answer is a fallback."""
        for pool in self._itinerary.pools:
            if answering in pool:
                break
            for lane in pool:
                if lane.is_expected or lane.model != answering.model:
                    cause = self._cause(lane)
                    return lane, cause.code if cause else "UNAVAILABLE"
        return None

    @property
    def may_be_to_blame(self) -> bool:
        """A server that had been serving failed on this call, and did not say that it was unavailable."""
        return self._is_suspect or any(
            lane.breaker.served and lane.breaker.in_outage and not is_unavailable(visit.cause)
            for lane, visit in self._visits.items()
        )

    def _was_crowded_out(self, lane: Lane, visit: _Visit) -> bool:
        """We sent too much at once. That is the semaphore's to mend, and costs this call no retry."""
        if visit.cause.code is not ErrorCode.RATE_LIMIT or asks_for_long_rest(visit.cause):
            return False
        served, visit.served = visit.served, lane.breaker.served
        return lane.breaker.served > served or lane.breaker.in_flight > 0

    def _blame(self, lane: Lane, visit: _Visit, *, is_first: bool, probe: bool) -> None:
        """Tell the breaker what the failure shows of the server."""
        breaker, error = lane.breaker, visit.cause
        if not (self._is_suspect or error.unreachable or error.code is ErrorCode.RATE_LIMIT):
            self._is_suspect = breaker.served > visit.served or (is_first and self._failed_before())
        is_servers = error.unreachable or (is_unavailable(error) and not self._is_suspect)
        if is_servers or (is_first and not self._is_suspect):
            breaker.failed(error, None if is_servers else self._row)
        if probe or asks_for_long_rest(error) or (is_servers and visit.spent >= lane.endpoint.retries):
            breaker.open(error)

    def _spend_retry(self, lane: Lane, visit: _Visit) -> float:
        if lane.breaker.in_outage:
            return 0
        visit.spent += 1
        if visit.spent > lane.endpoint.retries:
            self._done.add(lane)
        if lane not in self.choose():
            return 0
        log.debug("retrying %s after %s", lane.breaker.name, visit.cause)
        backoff = min(_FIRST_BACKOFF * 2.0 ** min(visit.spent - 1, 16), _LONGEST_BACKOFF)
        return max(visit.cause.retry_after or 0, backoff * random.uniform(0.75, 1))

    def _turn_to_overflow(self, model: str) -> bool:
        """Go on to the model's `on_overflow`, then to what is left of an earlier one. False if none is."""
        left = self._pools if self._overflowed else []
        self._overflowed.add(model)
        pools = dict.fromkeys(map(tuple, self._itinerary.overflow[model] + left))
        self._pools = [[lane for lane in pool if lane.model not in self._overflowed] for pool in pools]
        return any(self._pools)

    def _worth_waiting_for(self) -> list[Lane]:
        """The lanes that are in an outage, unless another lane is serving other calls."""
        lanes = [lane for lane in self._lanes() if not self._is_ruled_out(lane)]
        if any(lane.breaker.served and lane.breaker.opened_at is None for lane in lanes):
            return []
        return [lane for lane in lanes if lane.breaker.in_outage]

    def _exhausted(self) -> CallError:
        if not (lanes := self._lanes()):
            message = f"no endpoint serves '{self._itinerary.first_model}'"
            return RunStopped(ErrorCode.MODEL_NOT_FOUND, message)
        causes = [self._cause(lane) for lane in lanes if not self._is_ruled_out(lane)]
        is_hopeless = all(cause and cause.unreachable for cause in causes)
        return self._report(RunStopped if is_hopeless else CallError, "no endpoint answered")

    def _report(self, kind: type[CallError], headline: str) -> CallError:
        causes = {lane: cause for lane in self._lanes() if (cause := self._cause(lane))}
        first = next((causes[lane] for lane in causes if lane.is_expected), next(iter(causes.values())))
        details = "; ".join(f"{lane.breaker.name}: {cause}" for lane, cause in causes.items())
        return kind(first.code, f"{headline}: {details}", status=first.status, retry_after=first.retry_after)

    def _lanes(self) -> list[Lane]:
        return [lane for pool in self._pools for lane in pool]

    def _cause(self, lane: Lane) -> CallError | None:
        return self._visits[lane].cause if lane in self._visits else lane.breaker.cause

    def _is_ruled_out(self, lane: Lane) -> bool:
        return lane.breaker.is_out or (lane in self._visits and self._visits[lane].is_permanent)
