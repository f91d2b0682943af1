"""The calls to one MCP server: started when first needed, limited, and given up on when it stays silent."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import json
from msgspec.structs import replace

from forge.core.chat import Message
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import McpServer
from forge.core.text import one_line
from forge.runtime.mcp_client import Connection, ServerFault

Scrub = Callable[[str], str]

_FAULTS_TO_PAUSE = 3
_PAUSE_SECONDS = 30


class ToolServer:
    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._slots = asyncio.Semaphore(server.max_concurrent)
        self._connections: list[Connection] = []
        """The last is the one in use. The others are closing."""
        self._faults = 0
        """Since the last answer. Calls that were in flight together count once."""
        self._faulted_at = 0.0
        self._cause = ""

    async def listing(self, scrub: Scrub) -> Message:
        """Its tools' specs as JSON, in the order of their names, since a server's own may vary."""
        specs = sorted(
            await self._ask(Connection.tools, "listing its tools", scrub), key=lambda each: each.name
        )
        return Message("tool", scrub(json.encode(specs).decode()))

    async def call(self, tool: str, arguments: dict[str, Any], scrub: Scrub) -> Message:
        """It is never sent twice, as the tool may have done its work before the server failed."""
        result = await self._ask(lambda connection: connection.call(tool, arguments), f"in '{tool}'", scrub)
        return replace(result, content=scrub(result.content))

    async def aclose(self) -> None:
        for connection in self._connections:
            connection.close()
        for connection in self._connections:
            await connection.wait_closed()

    async def _ask[T](self, work: Callable[[Connection], Awaitable[T]], doing: str, scrub: Scrub) -> T:
        async with self._slots:
            began = time.monotonic()
            # Otherwise each waiting row would sit out a whole timeout in its turn.
            if self._faults >= _FAULTS_TO_PAUSE and began - self._faulted_at < _PAUSE_SECONDS:
                raise self._error(f"keeps failing, so it was not asked: {self._cause}", scrub)
            connection = self._connected()
            try:
                answer = await work(connection)
            except ServerFault as fault:
                if began > self._faulted_at:
                    self._faults, self._faulted_at, self._cause = (
                        self._faults + 1,
                        time.monotonic(),
                        str(fault),
                    )
                if self._faults >= _FAULTS_TO_PAUSE:
                    connection.close(self._cause)
                raise self._error(f"failed {doing}: {fault}", scrub) from None
            self._faults = 0
            return answer

    def _connected(self) -> Connection:
        if not self._connections or not self._connections[-1].is_usable:
            self._connections = [each for each in self._connections if not each.is_closed]
            self._connections.append(Connection(self._server))
        return self._connections[-1]

    def _error(self, what: str, scrub: Scrub) -> CallError:
        return CallError(
            ErrorCode.STEP, one_line(scrub(f"the MCP server '{self._server.name}' {what}"), 1000)
        )
