"""What all the calls of one run, or of one server, share."""

import asyncio
from functools import cached_property
from itertools import count

from forge.call.batching import Batches
from forge.call.breaker import BreakerBoard
from forge.call.budget import Budget
from forge.call.http import HttpClient
from forge.call.ledger import Ledger
from forge.call.servers import Servers
from forge.call.stages import Stages
from forge.call.watchdog import Arming


class Dispatcher:
    def __init__(self, stages: Stages, http: HttpClient, budget: Budget | None) -> None:
        self.stages = stages
        self.http = http
        self.budget = budget
        self.servers = Servers(stages.discovery)
        self.breakers = BreakerBoard()
        self.ledger = Ledger()
        self.batches: Batches | None = None
        self.arrivals = count()
        self.in_flight = 0
        self.waiting = 0
        self.is_halted = False

    @cached_property
    def arming(self) -> Arming:
        return Arming()

    def lend(self, budget: Budget | None) -> Dispatcher:
        lent = Dispatcher(self.stages, self.http, budget)
        lent.servers, lent.breakers, lent.arrivals = self.servers, self.breakers, self.arrivals
        return lent

    async def drain(self) -> None:
        """Send nothing more, and wait for what is in flight: it is being paid for."""
        self.is_halted = True
        while self.in_flight:
            await asyncio.sleep(0.01)
