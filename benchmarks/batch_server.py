"""A provider whose batches end at once. It prints its loopback port, and keeps only each request's id."""

import json
import socket

import replies
from aiohttp import web

routes = web.RouteTableDef()
items: list[list[str]] = []
"""Of each uploaded file. A file and its batch are both named by their place here."""


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": replies.MODEL, "object": "model"}]})


@routes.get("/v1/batches")
async def listing(request: web.Request) -> web.Response:
    return web.json_response({"data": []}, headers={"openai-version": "2020-10-01"})


@routes.post("/v1/files")
async def upload(request: web.Request) -> web.Response:
    lines = (await request.read()).splitlines()
    items.append([json.loads(line)["custom_id"] for line in lines if line.startswith(b"{")])
    return web.json_response({"id": str(len(items) - 1)})


@routes.post("/v1/batches")
async def create(request: web.Request) -> web.Response:
    return web.json_response({"id": (await request.json())["input_file_id"]})


@routes.get("/v1/batches/{name}")
async def poll(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    return web.json_response({"id": name, "status": "completed", "output_file_id": name})


@routes.get("/v1/files/{name}/content")
async def results(request: web.Request) -> web.Response:
    response = {"status_code": 200, "body": replies.openai(["text "] * 32)[0]}
    answered = items[int(request.match_info["name"])]
    return web.Response(
        text="\n".join(json.dumps({"custom_id": each, "response": response}) for each in answered)
    )


if __name__ == "__main__":
    app = web.Application(client_max_size=2**28)
    app.add_routes(routes)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None)
