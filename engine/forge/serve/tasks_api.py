"""POST /v1/tasks/{id}: the body is the input row, and the response the output row."""

from typing import Any

from aiohttp import web
from msgspec import json

from forge.runs.tasks import UnknownTask
from forge.serve.errors import Refusal
from forge.serve.host import HOST


def install(app: web.Application) -> None:
    app.router.add_post("/v1/tasks/{id}", _run)


async def _run(request: web.Request) -> web.Response:
    host = request.app[HOST]
    try:
        inputs = json.decode(await request.read(), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body must be a JSON object of the task's inputs: {error}") from None
    try:
        row = await host.tasks.answer(request.match_info["id"], inputs, host.calls)
    except UnknownTask as error:
        raise Refusal(404, str(error), code="task_not_found") from None
    return web.Response(body=json.encode(row), content_type="application/json")
