"""One connection to an MCP server, over the official SDK."""

import asyncio
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from msgspec import json

from forge.core.chat import Message, ToolSpec
from forge.core.settings import McpServer
from forge.runtime import supervisor

log = logging.getLogger("forge")

_MOST_PAGES = 1000
_LAST_LINES = 3

# It logs a traceback for each stray line that a server prints, with the line cut where a key may be.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)


class ServerFault(Exception):
    """The server gave no answer. The text says why, and may hold keys."""


class Connection:
    """The SDK must be entered and left in one task, so a task of its own holds it for all the rows."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._client: Client | None = None
        self._settled = asyncio.Event()
        self._closing = asyncio.Event()
        self._cause: str | None = None
        self._last_words: deque[str] = deque(maxlen=_LAST_LINES)
        self._reading: threading.Thread | None = None
        self._unshown: set[str] = set()
        self._holder = asyncio.create_task(self._hold())
        self._holder.add_done_callback(lambda _: self._settled.set())

    @property
    def is_usable(self) -> bool:
        return not (self._closing.is_set() or self.is_closed)

    @property
    def is_closed(self) -> bool:
        return self._holder.done()

    def close(self, cause: str | None = None) -> None:
        """Calls in flight fail with `cause`."""
        self._cause = self._cause or cause
        if not self._settled.is_set() and not self._closing.is_set():
            self._holder.cancel()
        self._closing.set()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._holder])

    async def tools(self) -> list[ToolSpec]:
        async def listed(client: Client) -> list[ToolSpec]:
            specs, cursor = [], None
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                specs += [
                    ToolSpec(tool.name, tool.description or "", tool.input_schema) for tool in page.tools
                ]
                if not (cursor := page.next_cursor):
                    return specs
            raise ServerFault(f"its list of tools had not ended after {_MOST_PAGES:,} pages")

        return await self._ask(listed)

    async def call(self, tool: str, arguments: dict[str, Any]) -> Message:
        async def called(client: Client) -> Message:
            try:
                result = await client.call_tool(tool, arguments)
            except MCPError as error:
                if error.code != types.INVALID_PARAMS:
                    raise
                return Message("tool", error.message, is_error=True)  # The model can mend its arguments.
            parts = [self._text_of(block, tool) for block in result.content]
            if not parts and result.structured_content is not None:
                parts = [json.encode(result.structured_content).decode()]
            return Message("tool", "\n".join(parts), is_error=bool(result.is_error))

        return await self._ask(called)

    def _text_of(self, block: types.ContentBlock, tool: str) -> str:
        match block:
            case types.TextContent():
                return block.text
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                return text
            case types.ResourceLink():
                return f"{block.name}: {block.uri}"
        if tool not in self._unshown:
            self._unshown.add(tool)
            log.warning(
                "%s.%s gave %s content; a model is shown only text", self._server.name, tool, block.type
            )
        return f"[{block.type} content that cannot be shown]"

    async def _ask[T](self, work: Callable[[Client], Awaitable[T]]) -> T:
        await self._settled.wait()
        if self._client is None:
            raise await self._fault("it was closed")
        try:
            async with asyncio.timeout(self._server.timeout):
                return await work(self._client)
        except TimeoutError:
            raise ServerFault(self._silence()) from None
        except Exception as error:
            is_lost = isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED
            if not is_lost and self.is_usable:
                raise ServerFault(_described(error)) from None
            self.close()
            raise await self._fault(_described(error)) from None

    async def _fault(self, otherwise: str) -> ServerFault:
        """With what the transport and the server said as they ended."""
        await self.wait_closed()
        if self._reading is not None and self._reading.is_alive():
            await asyncio.to_thread(self._reading.join, 1)
        said = f". Its last output: {' | '.join(self._last_words)}" if self._last_words else ""
        return ServerFault((self._cause or otherwise) + said)

    def _silence(self) -> str:
        return f"no answer within {self._server.timeout:g} s (its timeout)"

    async def _hold(self) -> None:
        transport = self._over_http() if self._server.url else self._over_stdio()
        try:
            async with asyncio.timeout(self._server.timeout) as start, Client(transport) as self._client:
                start.reschedule(None)
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._cause = self._cause or (self._silence() if start.expired() else _described(error))
        finally:
            self._client = None

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        command = self._server.command
        if sys.platform != "win32":  # There the SDK's job object ends the server with forge.
            command = (
                sys.executable,
                "-I",
                "-S",
                supervisor.__file__,
                supervisor.GROUP,
                str(os.getpid()),
                *command,
            )
        parameters = StdioServerParameters(
            command=command[0], args=list(command[1:]), env=dict(self._server.env), cwd=self._server.folder
        )
        ours, theirs = os.pipe()
        self._reading = threading.Thread(target=self._read, args=(ours,), daemon=True)
        self._reading.start()
        with open(theirs, "w") as errors:
            async with stdio_client(parameters, errors) as streams:
                yield streams

    def _read(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as output:
            self._last_words.extend(filter(None, map(str.strip, output)))

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        async def note_refusal(response: httpx2.Response) -> None:
            """The SDK's own error leaves the status out."""
            if response.request.method == "POST" and response.status_code in (401, 403):
                self._cause = f"HTTP {response.status_code} {response.reason_phrase}"
                self._closing.set()

        http = httpx2.AsyncClient(
            headers=dict(self._server.headers), timeout=None, event_hooks={"response": [note_refusal]}
        )
        async with http, streamable_http_client(self._server.url, http_client=http) as streams:
            yield streams


def _described(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError):
        return error.message
    return str(error) if isinstance(error, ServerFault) else f"{type(error).__name__}: {error}"
