"""A real MCP server, on the SDK. With the argument `http` it listens on loopback and prints its port."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

shop = MCPServer("shop", log_level="ERROR")


def note(file, line):
    with open(file, "a") as output:
        print(line, file=output)


@shop.tool()
def price(part: str, quantity: int = 1) -> int:
    """The price of so many of one part."""
    note("priced", part)
    if part != "tyre":
        raise ToolError(f"we sell no {part}")
    return 32 * quantity


@shop.tool()
def variables() -> str:
    return json.dumps(dict(os.environ))


@shop.tool()
def photo() -> Image:
    return Image(data=b"png", format="png")


@shop.tool()
async def die() -> str:
    print(f"fatal: {os.environ.get('SHOP_TOKEN')} has expired", file=sys.stderr, flush=True)
    os._exit(7)


@shop.tool()
async def hang() -> str:
    """Deaf to its input and to SIGTERM, and with a child of its own."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    note("pids", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid)
    note("hanging", "")
    time.sleep(100)
    return "late"


@shop.tool()
async def dawdle() -> str:
    await asyncio.sleep(100)
    return "late"


def serve_http():
    import uvicorn
    from starlette.responses import Response

    app = shop.streamable_http_app()

    async def guarded(scope, receive, send):
        is_known = dict(scope.get("headers", ())).get(b"authorization") == b"Bearer open-sesame"
        await (app if is_known or scope["type"] != "http" else Response(status_code=401))(
            scope, receive, send
        )

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([listener])


if __name__ == "__main__":
    note("pids", os.getpid())
    if os.path.exists("closed"):
        sys.exit("the shop is closed")
    if sys.argv[1:] == ["http"]:
        serve_http()
    else:
        print("Welcome to the shop", flush=True)  # As careless servers do.
        shop.run()
