"""Puts the routes together."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from forge.core import limits
from forge.serve import (
    chat_api,
    console,
    endpoints_api,
    gateway,
    runs_api,
    runtime_api,
    status_api,
    tasks_api,
)
from forge.serve.guard import add_security_headers, guard
from forge.serve.host import HOST, Host
from forge.serve.reloading import keep_current


def build_app(host: Host) -> web.Application:
    app = web.Application(middlewares=[guard], client_max_size=limits.REQUEST_BYTES)
    app[HOST] = host
    app.cleanup_ctx.append(_serving)
    app.on_response_prepare.append(add_security_headers)
    status_api.install(app)
    tasks_api.install(app)
    gateway.install(app)
    chat_api.install(app)
    console.install(app)
    endpoints_api.install(app)
    runs_api.install(app)
    runtime_api.install(app)
    return app


async def _serving(app: web.Application) -> AsyncIterator[None]:
    async with app[HOST].service:
        reloading = asyncio.create_task(keep_current(app[HOST]))
        yield
        reloading.cancel()
