"""What one invocation may spend, and what it has spent."""

import asyncio
import random
from collections import defaultdict, deque
from typing import Protocol

from forge.core.calls import RunStopped
from forge.core.chat import Request
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import Target
from forge.core.settings import Ceilings
from forge.core.stages import Attempt
from forge.core.summary import ModelUse

Amounts = dict[str, float]

_SAMPLE_SIZE = 5000

RAISING_THE_COST = frozenset(
    ("n", "best_of", "max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "model")
)


ONE_CALL: Amounts = {"usd": 0, "tokens": 0, "calls": 1}


class Spending(Protocol):
    """A budget, or a Ray worker's lease on one."""

    async def reserve(self, request: Request, target: Target) -> Amounts: ...

    async def spend_a_call(self) -> None: ...

    def refund(self, reserved: Amounts) -> None: ...

    def settle(self, reserved: Amounts, attempt: Attempt | None) -> None: ...


def most_cost(request: Request, target: Target) -> Amounts:
    # Sent JSON can outgrow the request's own text when a dialect spells out the schema or a reminder.
    prompt = request.most_input_tokens() + (len(repr(request.extra_body)) if request.extra_body else 0)
    reply = request.max_tokens or 0
    price = target.settings.price
    return {"usd": price.most(prompt, reply) if price else 0, "tokens": prompt + reply, "calls": 1}


def cost_of(attempt: Attempt | None, reserved: Amounts) -> Amounts:
    """With no usage to go by, a send that the server may have worked on costs what was reserved."""
    if attempt and attempt.usage:
        tokens = attempt.usage.input_tokens + attempt.usage.output_tokens
        return {"usd": attempt.cost or 0, "tokens": tokens, "calls": 1}
    if attempt and attempt.error and (attempt.error.unreachable or (attempt.error.status or 0) >= 300):
        return ONE_CALL
    return reserved


def out_of_budget(name: str, spent: float, ceiling: float) -> RunStopped:
    message = f"budget.{name}: {spent:g} of {ceiling:g} is spent, and the next call could pass it"
    return RunStopped(ErrorCode.BUDGET, message)


class Budget:
    """Reserves the most that a send can cost, and settles on what it did cost."""

    def __init__(self, ceilings: Ceilings, outer: Spending | None = None) -> None:
        """`outer` is that of the gateway that runs a task, which holds as well."""
        self._outer = outer
        self._ceilings: Amounts = {
            name: value
            for name in ceilings.__struct_fields__
            if (value := getattr(ceilings, name)) is not None
        }
        self._committed: Amounts = dict.fromkeys(self._ceilings, 0)
        self._open = 0
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def reserve(self, request: Request, target: Target) -> Amounts:
        if self._outer is None:
            return await self._reserve(request, target)
        reserved = await self._outer.reserve(request, target)
        try:
            return await self._reserve(request, target)
        except BaseException:
            self._outer.refund(reserved)
            raise

    def _check_bounded(self, request: Request, target: Target) -> None:
        """A run checks its steps before it starts, so only a gateway's callers are refused here."""
        if "usd" in self._ceilings or "tokens" in self._ceilings:
            if request.max_tokens is None:
                raise _unbounded("the request needs max_tokens")
            for key in RAISING_THE_COST.intersection(request.extra_body or ()):
                raise _unbounded(f"the request may not set '{key}'")
            if request.extras and "prediction" in request.extras:  # What is rejected of it is billed too.
                raise _unbounded("the request may not set 'prediction'")
        if "usd" in self._ceilings and request.extras:
            if request.extras.get("service_tier") not in (None, "default", "flex"):
                raise _unbounded("the request may not set a dearer 'service_tier'")
            if "inference_geo" in request.extras:
                raise _unbounded("the request may not set 'inference_geo', which has its own prices")
        if "usd" in self._ceilings and target.settings.price is None:
            raise _unbounded(f"'{target.model}' needs a price in the gateway's file")

    async def _reserve(self, request: Request, target: Target) -> Amounts:
        self._check_bounded(request, target)
        return await self._take(most_cost(request, target))

    async def spend_a_call(self) -> None:
        """For a request to an app, whose tokens and cost cannot be known."""
        await self._take(ONE_CALL)
        try:
            if self._outer is not None:
                await self._outer.spend_a_call()
        finally:
            self._close(ONE_CALL, ONE_CALL)

    async def _take(self, wanted: Amounts) -> Amounts:
        while short := [
            name for name, top in self._ceilings.items() if self._committed[name] + wanted[name] > top
        ]:
            if not self._open:
                raise out_of_budget(short[0], self._committed[short[0]], self._ceilings[short[0]])
            self._waiters.append(asyncio.get_running_loop().create_future())
            await self._waiters[-1]
        self._open += 1
        for name in self._committed:
            self._committed[name] += wanted[name]
        return wanted

    def refund(self, reserved: Amounts) -> None:
        """Nothing was sent."""
        self._close(reserved, dict.fromkeys(reserved, 0))
        if self._outer is not None:
            self._outer.refund(reserved)

    def settle(self, reserved: Amounts, attempt: Attempt | None) -> None:
        self._close(reserved, cost_of(attempt, reserved))
        if self._outer is not None:
            self._outer.settle(reserved, attempt)

    def _close(self, reserved: Amounts, used: Amounts) -> None:
        self._open -= 1
        for name in self._committed:
            self._committed[name] += used[name] - reserved[name]
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)


def _unbounded(need: str) -> CallError:
    return CallError(ErrorCode.INVALID_REQUEST, f"the gateway has a budget, so {need}")


class UsageTotals:
    """What was sent and spent, by model, whichever metrics stage is in use."""

    def __init__(self) -> None:
        self.models: defaultdict[str, ModelUse] = defaultdict(ModelUse)
        self.reused = 0

    @property
    def calls(self) -> int:
        return sum(model.calls for model in self.models.values())

    def add(self, attempt: Attempt) -> None:
        model = self.models[attempt.target.model]
        model.calls += 1
        if usage := attempt.usage:
            model.input_tokens += usage.input_tokens
            model.output_tokens += usage.output_tokens
            model.cached_tokens += usage.cached_tokens
        if attempt.cost is not None:
            model.usd = (model.usd or 0) + attempt.cost
        if attempt.error is not None:
            model.failed_calls += 1
            if attempt.target.settings.price:
                model.usd = model.usd or 0.0
        elif len(model.seconds) < _SAMPLE_SIZE:
            model.seconds.append(attempt.seconds)
        elif (place := int(random.random() * (model.calls - model.failed_calls))) < _SAMPLE_SIZE:
            model.seconds[place] = attempt.seconds
