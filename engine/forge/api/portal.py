"""An event loop on a thread of its own, so that sync calls work even inside a notebook's running loop."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future

from forge.core.loop import run_loop


class Portal:
    def __init__(self) -> None:
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._closing = asyncio.Event()

        async def stay_open() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._closing.wait()

        self._thread = threading.Thread(target=lambda: run_loop(stay_open()), name="forge", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def wait[T](self, work: Awaitable[T]) -> T:
        """Ctrl-C cancels the work."""

        async def awaited() -> T:
            return await work

        future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Returns once cancelled work has cleaned up."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
