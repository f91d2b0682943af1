"""Keeps one chosen embedded server: starts, stops and replaces it, and restarts it after a crash."""

import asyncio
import time
from collections.abc import Callable

from forge.runtime.server import EmbeddedServer, Status

WATCH_SECONDS = 0.1
DRAIN_SECONDS = 30
"""How long a replaced server may go on with the calls that it has."""
_LONGEST_REST = 30
_STEADY_SECONDS = 60
"""After this long in service, a crash is again restarted at once."""


def rest_before_restart(failures: int) -> float:
    return 0 if failures == 0 else float(min(2 ** (failures - 1), _LONGEST_REST))


class Manager:
    def __init__(self, on_ready: Callable[[], None]) -> None:
        self.server: EmbeddedServer | None = None
        self._on_ready = on_ready
        self._leaving: dict[EmbeddedServer, asyncio.Task[None]] = {}
        self._failures = 0
        self._refusal: str | None = None
        """Set by `stop`. It passes to the next server, so that only `start` undoes it."""

    @property
    def status(self) -> Status:
        status = self.server.status if self.server else "stopped"
        is_waiting = status in ("stopped", "starting")
        return "stopping" if is_waiting and any(each.is_running for each in self._leaving) else status

    @property
    def is_active(self) -> bool:
        return self.server is not None and self.server.status not in ("stopped", "stopping")

    def choose(self, server: EmbeddedServer | None) -> None:
        """The caller retires the one before. If that was in service, this one takes over."""
        if server is self.server:
            return
        was_active, self.server, self._failures = self.is_active, server, 0
        if server:
            server.before_launch = self._wait_turn
            server.refusal = self._refusal
            if was_active and not self._refusal:
                server.begin(at_once=True)

    def retire(self, server: EmbeddedServer, is_busy: Callable[[], bool]) -> None:
        """Let it finish its calls, then end it. A call that still names it cannot start it again."""
        server.refusal, server.before_launch = "its model was replaced while this call waited", None
        if server not in self._leaving:
            self._leaving[server] = asyncio.create_task(self._drain(server, is_busy))

    async def start(self) -> None:
        server = self.server
        assert server
        while server.status == "stopping":
            await asyncio.sleep(WATCH_SECONDS)
        if server is self.server:
            self._failures, self._refusal, server.refusal = 0, None, None
            server.begin(at_once=True)

    async def stop(self) -> None:
        assert self.server
        self._refusal = "the local model was stopped; start it on the console's Models page"
        self.server.refusal = self._refusal
        await asyncio.gather(*(server.stop() for server in {self.server, *self._leaving}))

    async def watch(self) -> None:
        ready_since = None
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            server = self.server
            if server is None or server.status != "ready":
                ready_since = None
                if server and server.status == "degraded" and not server.refusal:
                    server.begin()
            elif ready_since is None:
                ready_since = time.monotonic()
                self._on_ready()
            elif time.monotonic() - ready_since > _STEADY_SECONDS:
                self._failures = 0

    async def _wait_turn(self) -> None:
        """Two models may not fit in memory at once, and a model that keeps crashing must not spin."""
        if self.server and self.server.status == "degraded":
            due = time.monotonic() + rest_before_restart(self._failures)
            self._failures += 1
            while self._failures and time.monotonic() < due:  # `start` cuts the rest short.
                await asyncio.sleep(WATCH_SECONDS)
        if self._leaving:
            await asyncio.wait(list(self._leaving.values()))

    async def _drain(self, server: EmbeddedServer, is_busy: Callable[[], bool]) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        try:
            while server.refusal and server.is_running and is_busy() and time.monotonic() < deadline:
                await asyncio.sleep(WATCH_SECONDS)
            if server.refusal:  # Else it was chosen again meanwhile.
                await server.stop()
        finally:
            del self._leaving[server]
