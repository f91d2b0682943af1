"""The tools that a step takes from MCP servers, which are known only once a server has listed them."""

import asyncio
import logging
import re
from functools import partial
from typing import Any

from msgspec import Struct, json

from forge.core.calls import AskOptions, RunStopped, Work
from forge.core.chat import Message, ToolSpec
from forge.core.errors import CallError, ErrorCode, suggest
from forge.core.settings import McpServer
from forge.core.values import digest
from forge.steps.context import Context
from forge.steps.tools import Tool, ToolUnavailable

log = logging.getLogger("forge")

ALL = "*"
_LONGEST_NAME = 64


class McpTool:
    def __init__(self, server: McpServer, listed: ToolSpec) -> None:
        self._server, self._name = server.name, listed.name
        # Providers refuse a dot in a name.
        name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{server.name}_{listed.name}")
        if len(name) > _LONGEST_NAME:
            name = f"{name[: _LONGEST_NAME - 9]}_{digest(name).hex()[:8]}"
        self.spec = ToolSpec(name, listed.description, listed.parameters)
        self.version = digest((server.version, listed))

    async def run(self, arguments: str, context: Context) -> Message:
        checked = json.decode(arguments.strip() or "{}", type=dict[str, Any])
        try:
            return await context.session.control.call_tool(self._server, self._name, checked)
        except CallError as error:
            raise ToolUnavailable(error.code, error.message) from None


class McpChoice(Struct, frozen=True):
    """`server.tool` or `server.*` in a step's `tools`."""

    server: McpServer
    tool: str


async def with_mcp_tools(
    tools: dict[str, Tool], choices: list[McpChoice], context: Context
) -> dict[str, Tool]:
    tools = tools.copy()
    for choice in choices:
        if (listed := await _listing(choice.server, context)) is None:
            continue
        chosen = [tool for name, tool in listed.items() if choice.tool in (ALL, name)]
        if not chosen:
            lack = (
                "tools." if not listed else f"tool '{choice.tool}'. {suggest(choice.tool, listed, 'tools')}"
            )
            raise RunStopped(ErrorCode.STEP, f"the MCP server '{choice.server.name}' has no {lack}")
        for tool in chosen:
            if tools.setdefault(tool.spec.name, tool) is not tool:
                raise RunStopped(ErrorCode.STEP, f"the model would see two tools named '{tool.spec.name}'")
    return tools


async def _listing(server: McpServer, context: Context) -> dict[str, McpTool] | None:
    """Once for all rows, which share a failure too."""
    session = context.session
    async with session.listing_locks.setdefault(server.name, asyncio.Lock()):
        if server.name not in session.listings:
            try:
                session.listings[server.name] = await _listed(server, context)
            except CallError as error:
                session.listings[server.name] = error
    listed: dict[str, McpTool] | CallError | None = session.listings[server.name]
    if isinstance(listed, CallError):
        raise CallError(listed.code, listed.message)
    return listed


async def _listed(server: McpServer, context: Context) -> dict[str, McpTool] | None:
    """As the server lists them now, or else as they were last stored. None in a plan if none are stored."""
    session, work = context.session, Work(("MCP tools", server.name), server.version, is_shared=True)
    ask = partial(session.control.list_tools, server.name)
    try:
        listing = await session.caller.stored(work, ask, AskOptions(context.lineage, fresh=True))
    except CallError as error:
        fault, is_replay = error, error.code is ErrorCode.ABORTED

        async def not_stored() -> Message:
            raise fault

        try:
            listing = await session.caller.stored(work, not_stored, AskOptions(context.lineage))
        except CallError:
            if not is_replay:
                raise
            log.warning("No run has listed the tools of '%s' yet, so they are left out here.", server.name)
            return None
        if not is_replay:
            log.warning("Going on with the tools that were stored, since %s", fault.message)
    return {each.name: McpTool(server, each) for each in json.decode(listing.content, type=list[ToolSpec])}
