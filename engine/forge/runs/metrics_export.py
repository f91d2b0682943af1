"""Makes a run's metrics visible: on a port, in a file, or both."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from forge.core.errors import UsageError
from forge.core.stages import Metrics
from forge.results.atomic_write import place

PROMETHEUS_TEXT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_SECONDS_BETWEEN_WRITES = 15


@asynccontextmanager
async def exposed(metrics: Metrics, port: int | None, file: Path | None) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        if port is not None:
            await stack.enter_async_context(_on_port(metrics, port))
        if file is not None:
            await stack.enter_async_context(_in_file(metrics, file))
        yield


@asynccontextmanager
async def _on_port(metrics: Metrics, port: int) -> AsyncIterator[None]:
    from aiohttp import web

    async def show(request: web.BaseRequest) -> web.Response:
        return web.Response(body=metrics.exposition(), headers=PROMETHEUS_TEXT)

    runner = web.ServerRunner(web.Server(show, access_log=None))
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        except OSError as error:
            raise UsageError(f"--metrics-port {port}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _in_file(metrics: Metrics, path: Path) -> AsyncIterator[None]:
    def write() -> None:
        place(path, lambda file: file.write_bytes(metrics.exposition()))

    async def keep_writing() -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_WRITES)
            write()

    writing = asyncio.create_task(keep_writing())
    try:
        yield
    finally:
        writing.cancel()
    write()
