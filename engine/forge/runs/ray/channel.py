"""Messages between the driver and running blocks. Only an actor can be called, so they go through one."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

DRIVER = "driver"
_MOST_WAITING_CALLS = 100_000

Envelope = tuple[str, bytes]
"""Whom it is to, or from, and a pickled message."""


class Broker:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Envelope]] = {DRIVER: asyncio.Queue()}

    async def post(self, sender: str, envelopes: list[Envelope]) -> None:
        self._queues.setdefault(sender, asyncio.Queue())
        for to, message in envelopes:
            if to in self._queues:
                self._queues[to].put_nowait((sender, message))

    async def collect(self, name: str) -> list[Envelope]:
        queue = self._queues.setdefault(name, asyncio.Queue())
        return [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]

    async def close(self, name: str) -> None:
        if queue := self._queues.pop(name, None):
            queue.put_nowait((name, b""))  # Ends a `collect` that nobody waits for any more.


def actor_on(node: str, kind: type, *arguments: Any) -> Any:
    """It takes no CPU from the blocks, and ends with the driver."""
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    actor: Any = ray.remote(kind)
    options = actor.options(num_cpus=0, max_concurrency=_MOST_WAITING_CALLS, scheduling_strategy=here)
    return options.remote(*arguments)


class Channel:
    """One party's end. Messages arrive in the order in which they were sent, many to a Ray call."""

    def __init__(self, broker: Any, name: str) -> None:
        self._broker = broker
        self._name = name
        self._outgoing: list[Envelope] = []
        self._has_outgoing = asyncio.Event()

    def send(self, to: str, *message: Any) -> None:
        self._outgoing.append((to, pickle.dumps(message)))
        self._has_outgoing.set()

    async def deliver(self) -> None:
        while True:
            await self._has_outgoing.wait()
            self._has_outgoing.clear()
            envelopes, self._outgoing = self._outgoing, []
            await self._broker.post.remote(self._name, envelopes)

    async def receive(self, handle: Callable[..., None]) -> None:
        while True:
            for sender, message in await self._broker.collect.remote(self._name):
                handle(sender, *pickle.loads(message))
