"""`forge view`: the Runs pages alone, on loopback. It reads no endpoint, so it needs no server and no key."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from forge.core.compression import format_of
from forge.core.errors import Problem, UsageError
from forge.pipeline.config import check_exists
from forge.pipeline.environment import Environment
from forge.runs.output_file import run_of_output
from forge.serve import console, runs_api
from forge.serve.app import add_security_headers, check_caller, start_site
from forge.serve.errors import HttpError
from forge.serve.kept_runs import OUTPUT, KeptRuns
from forge.store.history import FileId, records_in

log = logging.getLogger("forge")


def runs_for(target: Path | None) -> tuple[KeptRuns, str]:
    """The runs to show, and the id of the one to open, if any. Raises UsageError if there are none."""
    if target is not None:
        check_exists(target)
    if target is None or format_of(target) in ("yaml", "yml"):
        store = _store_beside(target.parent if target else Path())
        if not (records := list(records_in(store))):
            hint = "Start one with `forge run`, or give a JSONL output to view."
            raise UsageError(Problem(f"no run is kept in {store}", hint=hint))
        own = (
            folder.name
            for folder, record in records
            if target and record.exit_code is not None and Path(record.pipeline).resolve() == target.resolve()
        )
        return KeptRuns(lambda: store), next(own, "")
    # A pipeline is most often beside its output, or just above it.
    stores = list(map(_store_beside, (target.parent, target.absolute().parent.parent, Path())))
    for store in stores:
        if found := _run_that_wrote(target, store):
            return KeptRuns(lambda: found.parent.parent), found.name
    nearest = next(filter(Path.is_dir, stores), stores[0])
    return KeptRuns(lambda: nearest, run_of_output(target)), OUTPUT


def _store_beside(folder: Path) -> Path:
    return Environment(folder).store_folder(folder)


def _run_that_wrote(output: Path, store: Path) -> Path | None:
    """Its folder, if it still has its rows. The output may have been moved since."""
    now = FileId.of(output, output.stat())
    for folder, record in records_in(store):
        if (
            record.rows_file
            and replace(record.rows_file, path=now.path) == now
            and any(folder.glob("rows-*"))
        ):
            return folder
    return None


async def view(
    runs: KeptRuns, first: str, port: int, on_ready: Callable[[str], object], signals: asyncio.Queue[int]
) -> None:
    """Serves until a signal comes. `on_ready` is given the address."""
    app = web.Application(middlewares=[_guard])
    app.on_response_prepare.append(add_security_headers)
    console.install(app, "view.html")
    runs_api.install(app, runs)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        _, origin = await start_site(runner, "127.0.0.1", port)
        address = f"{origin}/#/runs/{first}".removesuffix("/")
        log.info("Viewing on %s (Ctrl+C stops it)", address)
        on_ready(address)
        await signals.get()
    finally:
        await runner.cleanup()


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        check_caller(request, None)
        return await handler(request)
    except HttpError as error:
        return web.json_response({"error": {"message": error.message}}, status=error.status)
