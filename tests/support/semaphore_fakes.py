"""Simulated servers for the semaphore, on a loop whose clock jumps to the next timer."""

import asyncio
import random
import selectors

from forge import (
    Attempt,
    CallError,
    Endpoint,
    ErrorCode,
    Message,
    ModelSettings,
    Request,
    ServerInfo,
    StageContext,
    Target,
    Usage,
)
from forge_plugins.semaphore import AdaptiveSemaphore


class JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting and no timer is set"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = JumpingSelector()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now


def simulate(coroutine):
    faults = []
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: faults.append(context))
        result = runner.run(coroutine)
    assert not faults
    return result


def now():
    return asyncio.get_running_loop().time()


def semaphore(**options):
    return AdaptiveSemaphore(StageContext(options, None, None, None))


def target(name="e", model="m", *, of_model=None, server=None, **endpoint):
    server = server or ServerInfo()
    settings = ModelSettings(max_concurrent=of_model)
    return Target(Endpoint(name, "http://unused", **endpoint), model, settings, server, server.find(model))


def ask(*texts, **fields):
    return Request(tuple(Message("user", text) for text in texts or ["hi"]), **fields)


class Server:
    """A mean reply takes a second. Calls past `slots` queue, and those past `refuse_above` get a 429."""

    def __init__(self, slots=10**6, *, refuse_above=10**6, retry_after=None, slowness=1.0, outage=(0, 0)):
        self.slots = asyncio.Semaphore(slots)
        self.refuse_above, self.retry_after = refuse_above, retry_after
        self.slowness, self.outage = slowness, outage
        self.in_flight = self.peak = self.refusals = self.timeouts = 0
        self.sends = []

    async def send(self, target, size, on_first_token=lambda seconds: None):
        start = now()
        down = self.outage[0] <= start < self.outage[1]
        if down or self.in_flight >= self.refuse_above:
            self.refusals += 1
            await asyncio.sleep(0.02)
            code, status = (ErrorCode.SERVER, 503) if down else (ErrorCode.RATE_LIMIT, 429)
            return Attempt(
                target, 0.02, error=CallError(code, "", status=status, retry_after=self.retry_after)
            )
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        self.sends.append((start, self.in_flight))
        first_token = await self.serve(size, lambda: on_first_token(now() - start)) - start
        self.in_flight -= 1
        self.timeouts += first_token > target.endpoint.timeout.first_token
        return Attempt(target, now() - start, first_token, Usage(50, round(200 * size)))

    async def serve(self, size, begin):
        async with self.slots:
            unit = self.slowness * self.jitter()
            await asyncio.sleep(0.05 * unit)
            first_token = now()
            begin()
            await asyncio.sleep(0.95 * size * unit)
        return first_token

    def jitter(self):
        return random.Random(len(self.sends)).uniform(0.8, 1.2)


class QuietServer(Server):
    """Sends nothing until its reply is whole."""

    async def serve(self, size, begin):
        await super().serve(size, lambda: None)
        return now()


def sizes(count, seed=0, spread=0.8):
    generator = random.Random(seed)
    return [generator.lognormvariate(-(spread**2) / 2, spread) for _ in range(count)]


async def job(work, *members, window=1000):
    """Sends every size through a pool of (target, server) pairs, and gives the time taken."""
    gate, rows, start = semaphore(), enumerate(work), now()
    servers = {each.endpoint.id: server for each, server in members}
    pool, request = [each for each, _ in members], ask()

    async def worker():
        for arrival, size in rows:
            while True:
                slot = await gate.acquire(request, pool, arrival)
                attempt = await servers[slot.target.endpoint.id].send(slot.target, size, slot.first_token)
                slot.release(attempt)
                if attempt.error is None:
                    break
                await asyncio.sleep(0.5)

    await asyncio.gather(*(worker() for _ in range(window)))
    return now() - start


async def calls(gate, requests, pool, seconds=lambda slot: 1.0, usage=None):
    """Asks for everything at once. Gives (arrival, time, endpoint, shared prefix) in the order granted."""
    granted = []

    async def call(arrival, request):
        slot = await gate.acquire(request, pool, arrival)
        granted.append((arrival, now(), slot.target.endpoint.id, slot.shared_prefix))
        await asyncio.sleep(seconds(slot))
        slot.release(Attempt(slot.target, seconds(slot), usage=usage))

    await asyncio.gather(*(call(*each) for each in enumerate(requests)))
    return granted


async def room(gate, pool, most=2000):
    """How many slots can be had now."""
    waits = [asyncio.create_task(gate.acquire(ask(), pool, 0)) for _ in range(most)]
    await asyncio.sleep(0.5)
    held = [wait.result() for wait in waits if not wait.cancel()]
    await asyncio.wait(waits)
    for slot in held:
        slot.release(None)
    return len(held)
