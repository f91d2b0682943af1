"""Limits that hold for a whole run, though many workers send the calls.

The driver has a Ledger for each limit. A worker sends only what its Lease on that limit covers, and asks
for more in blocks. A slot is free again when its call ends, a share of `rpm` or `tpm` a minute after it was
sent, and a share of the budget only as far as it was not spent.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Sequence
from operator import add, le, sub

from msgspec import Struct

from forge.call.budget import ONE_CALL, Amounts, cost_of, most_cost, out_of_budget
from forge.core.calls import RunStopped
from forge.core.chat import Request
from forge.core.servers import Target
from forge.core.settings import Ceilings, Settings
from forge.core.stages import Attempt, Semaphore, Slot

Units = tuple[int, ...]
"""So much of each thing that a limit counts. They are whole numbers, so that the books balance exactly."""
Name = tuple[str, str]

BUDGET: Name = ("budget", "")
_UNITS_IN = {"usd": 10**12, "tokens": 1, "calls": 1}
_MINUTE = 60.5
"""With a margin, as one request can take longer than another to reach the server."""
_FIRST_GUESS_OF_OUTPUT = 1024
_ONE = (1,)


def _plus(one: Units, other: Units) -> Units:
    return tuple(map(add, one, other, strict=True))


def _minus(one: Units, other: Units) -> Units:
    return tuple(map(sub, one, other, strict=True))


def _smaller(one: Units, other: Units) -> Units:
    return tuple(map(min, one, other, strict=True))


def _larger(one: Units, other: Units) -> Units:
    return tuple(map(max, one, other, strict=True))


def _fits(wanted: Units, room: Units) -> bool:
    return all(map(le, wanted, room, strict=True))


class Limit(Struct, frozen=True):
    capacity: Units
    window: float = 0
    """For a rate: how long a send counts."""
    ceilings: tuple[str, ...] = ()
    """For the budget: what each number counts."""

    @property
    def nothing(self) -> Units:
        return (0,) * len(self.capacity)


def limits_of(settings: Settings, ceilings: Ceilings | None) -> dict[Name, Limit]:
    limits: dict[Name, Limit] = {}
    for name, model in settings.models.items():
        if model.max_concurrent:
            limits["model", name] = Limit((model.max_concurrent,))
    for each in (*settings.endpoints, *settings.apps):
        if each.max_concurrent:
            limits["endpoint", each.id] = Limit((each.max_concurrent,))
        if each.rpm or each.tpm:
            capacity = tuple(max(1, int(rate or sys.maxsize)) for rate in (each.rpm, each.tpm))
            limits["rate", each.id] = Limit(capacity, _MINUTE / min(1, each.rpm or 1))
    if names := tuple(name for name in _UNITS_IN if getattr(ceilings, name, None) is not None):
        limits[BUDGET] = Limit(
            _in_units({name: getattr(ceilings, name) for name in names}, names), ceilings=names
        )
    return limits


def _in_units(amounts: Amounts, names: Sequence[str]) -> Units:
    return tuple([round(amounts[name] * _UNITS_IN[name]) for name in names])


class LeaseNews(Struct, frozen=True):
    """What has become of a lease since its last report."""

    returned: Units
    spent: Units
    least: Units | None
    """What the first call that waits needs, if one does."""
    most: Units


Holder = Callable[[Units | RunStopped], object]
"""Stands for a worker, and takes it a grant or the news that the budget is spent."""


class Ledger:
    """Grants one limit to the workers, in the order in which they asked."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._free = limit.capacity
        self._held: dict[Holder, Units] = {}
        self._asking: dict[Holder, tuple[Units, Units]] = {}

    def update(self, holder: Holder, news: LeaseNews) -> None:
        held = self._held.get(holder, self._limit.nothing)
        self._held[holder] = _minus(held, _plus(news.returned, news.spent))
        if news.least is None:
            self._asking.pop(holder, None)
        else:
            self._asking[holder] = news.least, news.most
        self._take_back(news.returned)

    def drop(self, holder: Holder) -> None:
        """The worker is gone, and may have used all that it held."""
        self._asking.pop(holder, None)
        held = self._held.pop(holder, self._limit.nothing)
        if self._limit.window:
            asyncio.get_running_loop().call_later(self._limit.window, self._take_back, held)
        self._take_back(self._limit.nothing if self._limit.window or self._limit.ceilings else held)

    def _take_back(self, units: Units) -> None:
        self._free = _plus(self._free, units)
        for holder, (least, most) in list(self._asking.items()):
            if _fits(least, self._free):
                even = tuple(each // len(self._asking) for each in self._free)
                block = _larger(least, _smaller(most, even))
                self._free = _minus(self._free, block)
                self._held[holder] = _plus(self._held[holder], block)
                holder(block)
            elif self._limit.ceilings and not any(map(any, self._held.values())):
                holder(self._refusal(least))
            else:
                return
            del self._asking[holder]

    def _refusal(self, wanted: Units) -> RunStopped:
        counts = zip(self._limit.ceilings, self._limit.capacity, self._free, wanted, strict=True)
        name, whole, free, _ = next(each for each in counts if each[3] > each[2])
        return out_of_budget(name, (whole - free) / _UNITS_IN[name], whole / _UNITS_IN[name])


class Lease:
    """A worker's part of one limit."""

    def __init__(self, limit: Limit, report_soon: Callable[[], None]) -> None:
        self.limit = limit
        self._report_soon = report_soon
        self._share = limit.capacity
        """What it may go on reusing. Any more is returned after one use, so that no worker starves."""
        self._idle = self._in_use = self._lately_taken = self._returned = self._spent = limit.nothing
        self._waiting: deque[tuple[Units, asyncio.Future[None]]] = deque()
        self._has_news = self._has_asked = False

    @property
    def has_urgent_news(self) -> bool:
        return any(self._returned) or (bool(self._waiting) and not self._has_asked)

    def share_among(self, workers: int) -> None:
        self._share = tuple(each // workers for each in self.limit.capacity)

    async def take(self, units: Units) -> None:
        """Raises RunStopped if the budget cannot cover it."""
        if not self._waiting and _fits(units, self._idle):
            self._use(units)
            return
        self._waiting.append((units, turn := asyncio.get_running_loop().create_future()))
        self._changed()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled() and turn.exception() is None:
                self.release(units)
            self._serve()
            raise

    def release(self, units: Units, spent: Units | None = None) -> None:
        self._in_use = _minus(self._in_use, units)
        if spent is not None:
            self._spent, units = _plus(self._spent, spent), _minus(units, spent)
        room = _minus(self._share, _plus(self._in_use, self._idle))
        kept = _smaller(units, _larger(room, self.limit.nothing))
        self._idle = _plus(self._idle, kept)
        self._returned = _plus(self._returned, _minus(units, kept))
        self._serve()

    def release_later(self, units: Units, used: Units, seconds: float) -> None:
        """For a rate: `used` counts for `seconds` more, whether it is less than was taken or more."""
        self.release(_minus(units, used))
        asyncio.get_running_loop().call_later(seconds, self.release, used)

    def granted(self, grant: Units | RunStopped) -> None:
        self._has_asked = False
        if isinstance(grant, RunStopped):
            while self._waiting:
                if not (turn := self._waiting.popleft()[1]).done():
                    turn.set_exception(RunStopped(grant.code, grant.message))
        else:
            self._idle = _plus(self._idle, grant)
        self._serve()

    def news(self) -> LeaseNews | None:
        """It keeps only what it is soon to use. While a call waits it keeps nothing, or two workers could
        each hold half of what both need."""
        if not self._has_news:
            return None
        nothing = self.limit.nothing
        spare = _plus(self._lately_taken, self._lately_taken)
        wanted = [units for units, turn in self._waiting if not turn.done()]
        kept = nothing if wanted else _larger(nothing, _smaller(self._idle, spare))
        most = tuple(map(sum, zip(spare, *wanted, strict=True)))
        returned = _plus(self._returned, _minus(self._idle, kept))
        news = LeaseNews(returned, self._spent, wanted[0] if wanted else None, most)
        self._idle, self._has_news, self._has_asked = kept, False, bool(wanted)
        self._lately_taken = self._returned = self._spent = nothing
        if any(kept):
            asyncio.get_running_loop().call_soon(self._changed)
        return news

    def end(self) -> None:
        """Its next news returns all that is idle."""
        self._lately_taken = self.limit.nothing
        self._changed()

    def _use(self, units: Units) -> None:
        self._idle = _minus(self._idle, units)
        self._in_use = _plus(self._in_use, units)
        self._lately_taken = _plus(self._lately_taken, units)

    def _serve(self) -> None:
        while self._waiting:
            units, turn = self._waiting[0]
            if not turn.done():
                if not _fits(units, self._idle):
                    break
                self._use(units)
                turn.set_result(None)
            self._waiting.popleft()
        self._changed()

    def _changed(self) -> None:
        self._has_news = True
        self._report_soon()


class LeasedBudget:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._names = lease.limit.ceilings

    async def reserve(self, request: Request, target: Target) -> Amounts:
        reserved = most_cost(request, target)
        await self._lease.take(_in_units(reserved, self._names))
        return reserved

    async def spend_a_call(self) -> None:
        await self._lease.take(units := _in_units(ONE_CALL, self._names))
        self._lease.release(units, spent=units)

    def refund(self, reserved: Amounts) -> None:
        self._lease.release(_in_units(reserved, self._names))

    def settle(self, reserved: Amounts, attempt: Attempt | None) -> None:
        spent = _in_units(cost_of(attempt, reserved), self._names)
        self._lease.release(_in_units(reserved, self._names), spent)


class LeasedSemaphore:
    """The pipeline's own stage orders a worker's calls. Each that it lets go then waits for its leases."""

    def __init__(self, stage: Semaphore, leases: dict[Name, Lease]) -> None:
        self._stage = stage
        self._leases = leases
        self._longest_output: dict[str, int] = {}

    async def acquire(self, request: Request, targets: Sequence[Target], arrival: int) -> Slot:
        slot = _LeasedSlot(await self._stage.acquire(request, targets, arrival), self._longest_output)
        target = slot.target
        try:
            # Every worker takes them in this order, so that no two wait for each other.
            for name in (("model", target.model), ("endpoint", target.endpoint.id)):
                if lease := self._leases.get(name):
                    await lease.take(_ONE)
                    slot.places.append(lease)
            if lease := self._leases.get(("rate", target.endpoint.id)):
                output = request.max_tokens or self._longest_output.get(target.model, _FIRST_GUESS_OF_OUTPUT)
                # Even a request larger than `tpm` goes, alone.
                units = 1, min(request.most_input_tokens() + output, lease.limit.capacity[1])
                await lease.take(units)
                slot.charge = lease, units
        except BaseException:
            slot.release(None)
            raise
        return slot


class _LeasedSlot:
    def __init__(self, slot: Slot, longest_output: dict[str, int]) -> None:
        self.target = slot.target
        self.places: list[Lease] = []
        self.charge: tuple[Lease, Units] | None = None
        self._slot = slot
        self._longest_output = longest_output

    @property
    def shared_prefix(self) -> int:
        return self._slot.shared_prefix

    def release(self, attempt: Attempt | None) -> None:
        for lease in self.places:
            lease.release(_ONE)
        if self.charge is not None:
            self._settle(*self.charge, attempt)
        self._slot.release(attempt)

    def _settle(self, lease: Lease, units: Units, attempt: Attempt | None) -> None:
        if attempt is None:
            lease.release(units)
            return
        if usage := attempt.usage:
            model = self.target.model
            self._longest_output[model] = max(usage.output_tokens, self._longest_output.get(model, 0))
        tokens = int(cost_of(attempt, {"tokens": units[1]})["tokens"])
        lease.release_later(units, (1, tokens), lease.limit.window - attempt.seconds)
