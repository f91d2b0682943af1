"""The ceiling on what one invocation may spend."""

import asyncio
from collections import deque

from msgspec import Struct

from forge.call.journey import RunStopped
from forge.core.chat import Request
from forge.core.errors import ErrorCode
from forge.core.servers import Target
from forge.core.stages import Attempt

Amounts = dict[str, float]

RAISING_THE_COST = frozenset(("n", "best_of", "max_tokens", "max_completion_tokens", "n_predict", "model"))


class Ceilings(Struct, frozen=True):
    usd: float | None = None
    tokens: int | None = None
    calls: int | None = None


class Budget:
    """Reserves the most that a send can cost, and settles on what it did cost."""

    def __init__(self, ceilings: Ceilings) -> None:
        self._ceilings: Amounts = {
            name: value
            for name in ceilings.__struct_fields__
            if (value := getattr(ceilings, name)) is not None
        }
        self._committed: Amounts = dict.fromkeys(self._ceilings, 0)
        self._open = 0
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def reserve(self, request: Request, target: Target) -> Amounts:
        # Sent JSON can outgrow the request's own text when a dialect spells out the schema or a reminder.
        prompt = request.most_input_tokens() + (len(repr(request.extra_body)) if request.extra_body else 0)
        reply = request.max_tokens or 0
        price = target.settings.price
        usd = price.most(prompt, reply) if price else 0
        wanted = {"usd": usd, "tokens": prompt + reply, "calls": 1}
        while short := [
            name for name, top in self._ceilings.items() if self._committed[name] + wanted[name] > top
        ]:
            if not self._open:
                name = short[0]
                spent = f"{self._committed[name]:g} of {self._ceilings[name]:g} is spent"
                raise RunStopped(ErrorCode.BUDGET, f"budget.{name}: {spent}, and the next call could pass it")
            self._waiters.append(asyncio.get_running_loop().create_future())
            await self._waiters[-1]
        self._open += 1
        for name in self._committed:
            self._committed[name] += wanted[name]
        return wanted

    def settle(self, reserved: Amounts, attempt: Attempt | None) -> None:
        """With no usage to go by, a send that the server may have worked on costs what was reserved."""
        used = reserved
        if attempt and attempt.usage:
            tokens = attempt.usage.input_tokens + attempt.usage.output_tokens
            used = {"usd": attempt.cost or 0, "tokens": tokens, "calls": 1}
        elif attempt and attempt.error and (attempt.error.unreachable or (attempt.error.status or 0) >= 300):
            used = {"usd": 0, "tokens": 0, "calls": 1}
        self._close(reserved, used)

    def _close(self, reserved: Amounts, used: Amounts) -> None:
        self._open -= 1
        for name in self._committed:
            self._committed[name] += used[name] - reserved[name]
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)


class BudgetWithin(Budget):
    """A task's own ceilings, inside those of the gateway that runs it."""

    def __init__(self, ceilings: Ceilings, outer: Budget) -> None:
        super().__init__(ceilings)
        self._outer = outer

    async def reserve(self, request: Request, target: Target) -> Amounts:
        reserved = await self._outer.reserve(request, target)
        try:
            return await super().reserve(request, target)
        except BaseException:
            self._outer._close(reserved, dict.fromkeys(reserved, 0))
            raise

    def _close(self, reserved: Amounts, used: Amounts) -> None:
        super()._close(reserved, used)
        self._outer._close(reserved, used)
