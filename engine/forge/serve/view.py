"""`forge view`: the Runs pages alone, on loopback and behind a random key. It reads no endpoint."""

import asyncio
import html
import logging
import os
import secrets
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
_KEY = web.AppKey("key", str)
_NO_KEY = "Open the whole address that forge view printed. Its key is new each time that it starts."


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


async def view(runs: KeptRuns, first: str, port: int, signals: asyncio.Queue[int], *, opens: bool) -> None:
    """Serves until a signal comes. With `opens`, it starts a browser."""
    app = web.Application(middlewares=[_guard])
    app[_KEY] = secrets.token_hex(24)
    app.on_response_prepare.append(add_security_headers)
    console.install(app, "view.html")
    runs_api.install(app, runs)
    runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=0.5)
    await runner.setup()
    try:
        _, origin = await start_site(runner, "127.0.0.1", port)
        address = f"{origin}/?key={app[_KEY]}#/runs/{first}".removesuffix("/")
        log.info("Viewing on %s (Ctrl+C stops it)", address)
        with _in_browser(address, runs.store_folder()) if opens else nullcontext():
            await signals.get()
    finally:
        await runner.cleanup()


@contextmanager
def _in_browser(address: str, store: Path) -> Iterator[None]:
    """Other users can read a browser's arguments, so it is given a private file that leads to the key."""
    # A browser that is a snap cannot read the temporary folder.
    folder = store if store.is_dir() and os.access(store, os.W_OK) else None
    with tempfile.NamedTemporaryFile("w", prefix="view-", suffix=".html", dir=folder) as page:
        page.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(address)}">')
        page.flush()
        # `open` waits for a browser that BROWSER names.
        threading.Thread(target=webbrowser.open, args=[Path(page.name).as_uri()], daemon=True).start()
        yield


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        check_caller(request, request.app[_KEY])
        return await handler(request)
    except HttpError as error:
        message = _NO_KEY if error.status == web.HTTPUnauthorized.status_code else error.message
        return web.json_response({"error": {"message": message}}, status=error.status, headers=error.headers)
