"""The web server: its port, its routes, who may ask, and how it stops."""

import asyncio
import hmac
import ipaddress
import logging
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from forge.core import limits
from forge.core.errors import Problem, UsageError
from forge.serve import (
    chat_api,
    console,
    gateway,
    runs_api,
    runtime_api,
    status_api,
)
from forge.serve.bodies import with_body
from forge.serve.errors import HttpError, error_response
from forge.serve.host import HOST, KEY_VARIABLE, Host, keep_current
from forge.serve.kept_runs import KeptRuns

log = logging.getLogger("forge")
_DRAIN_SECONDS = 30
_READS = ("GET", "HEAD")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


async def listen(host: Host, address: str, port: int, signals: asyncio.Queue[int]) -> int:
    """Serve until a signal comes. Gives the exit code, which is 0 unless a request was cut off."""
    if host.key is None and not _is_loopback(address):
        hint = f"Set {KEY_VARIABLE} to a long random text, which callers then send as their key."
        raise UsageError(Problem(f"--host {address} lets other machines in, so it needs a key", hint=hint))
    runner = web.AppRunner(
        _build_app(host),
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    try:
        site, origin = await start_site(runner, address, port)
        log.info("Serving on %s", origin)
        signal = await signals.get()
        host.is_draining = True
        await site.stop()
        return 0 if await _drained(host, signals) else 128 + signal
    finally:
        await runner.cleanup()


async def start_site(runner: web.AppRunner, address: str, port: int) -> tuple[web.TCPSite, str]:
    """Also gives its URL."""
    site = web.TCPSite(runner, address, port, backlog=limits.OPEN_REQUESTS)
    try:
        await site.start()
    except OSError as error:
        raise UsageError(f"cannot listen on {address}:{port}: {error.strerror}") from None
    name, port = runner.addresses[0][:2]
    return site, f"http://{f'[{name}]' if ':' in name else name}:{port}"


async def _drained(host: Host, signals: asyncio.Queue[int]) -> bool:
    """A second signal ends the wait."""
    log.info("Stopping. %d open requests have %d s to finish.", host.open_requests, _DRAIN_SECONDS)
    clock = asyncio.get_running_loop().time
    deadline = clock() + _DRAIN_SECONDS
    while host.open_requests and signals.empty() and clock() < deadline:
        await asyncio.sleep(0.02)
    return not host.open_requests


def _build_app(host: Host) -> web.Application:
    app = web.Application(middlewares=[_guard])
    app[HOST] = host
    app.cleanup_ctx.append(_serving)
    app.on_response_prepare.append(add_security_headers)
    status_api.install(app)
    gateway.install(app)
    chat_api.install(app)
    console.install(app)
    runs_api.install(app, KeptRuns(lambda: host.config.store_folder))
    runtime_api.install(app)
    return app


async def _serving(app: web.Application) -> AsyncIterator[None]:
    async with app[HOST].service:
        reloading = asyncio.create_task(keep_current(app[HOST]))
        yield
        reloading.cancel()


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    host = request.app[HOST]
    try:
        check_caller(request, host.key)
        if request.method in _READS:
            return await handler(request)
        return await with_body(request, handler, host)
    except Exception as error:
        if request.writer.output_size:
            raise  # Too late for a status. A broken connection at least cannot pass for a whole reply.
        return error_response(request, error)


async def add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def check_caller(request: web.Request, key: str | None) -> None:
    headers, authority = request.headers, request.host.lower()
    # A page can point its own name at this machine. With a key it gains nothing, so any name will do.
    if key is None and not _is_loopback(_name_in(authority)):
        raise HttpError(403, "without FORGE_API_KEY, the Host must be localhost or a loopback address")
    if request.method in _READS and _is_console_file(request):
        return
    origin = headers.get("Origin")
    is_foreign = origin is not None and origin.lower() not in (f"http://{authority}", f"https://{authority}")
    # Images, frames and links carry no Origin.
    if is_foreign or headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        raise HttpError(403, "another site's page may not use this gateway")
    if key is not None and not _has_key(request, key):
        message = "send the gateway's FORGE_API_KEY as 'Authorization: Bearer KEY' or as x-api-key"
        raise HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _name_in(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _is_console_file(request: web.Request) -> bool:
    """Goes by the route that will answer, since a path can be spelt in many ways."""
    resource = request.match_info.route.resource
    return resource is not None and resource.canonical.split("/")[1:2] in ([""], ["static"])


def _has_key(request: web.Request, key: str) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    wanted = key.encode(errors="surrogateescape")
    return any(hmac.compare_digest(each.encode(errors="surrogateescape"), wanted) for each in offered)
