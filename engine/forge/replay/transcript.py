"""A row's requests, each with its stored reply."""

import asyncio
from typing import Any

from msgspec import json

from forge.call.verify import fault_in, tidied
from forge.core.calls import AskOptions
from forge.core.chat import Message, Reply, Request
from forge.core.errors import CallError
from forge.core.servers import ServerInfo, Target
from forge.core.settings import Endpoint, ModelSettings, Route
from forge.replay.replay import Replay, Unknown, unknown
from forge.replay.sizing import Targets
from forge.replay.wording import message_lines, request_lines
from forge.results.text import label
from forge.runs.job import Job
from forge.runs.row import RowRun, WorkItem
from forge.steps.context import Context
from forge.steps.node import Node
from forge.store.replies import TOOL, Store, StoredReply
from forge.templating.values import NeedsSkippedStep


class Transcript:
    def __init__(self, job: Job, store: Store, *, runs_code: bool) -> None:
        self.lines: list[str] = []
        self._step_lines: dict[str, list[str]] = {}
        self._talks: dict[str, list[tuple[Message, ...]]] = {}
        """For each step, the conversations shown so far."""
        self._used: list[StoredReply] = []
        self.replay = Replay(job, store, runs_code=runs_code, on_use=self._used.append)
        self._targets = Targets(self.replay.scope.service)
        self._one_call_at_a_time = asyncio.Lock()

    async def run_row(self, item: WorkItem, run: RowRun) -> None:
        self._step_lines = {node.name: [] for node in item.graph.nodes}
        self._talks = {node.name: [] for node in item.graph.nodes}
        await run.run()
        self.lines.append(
            f"Row {item.number}" + (f", {label(item.graph.matrix)}" if item.graph.matrix else "")
        )
        for name, lines in self._step_lines.items():
            self.lines += lines or ["", f"{name}: not reached"]
        self.lines.append("")

    async def run_step(self, node: Node, context: Context) -> Any:
        lines = self._step_lines[node.name]
        try:
            value = await node.run(context)
        except NeedsSkippedStep:
            lines += ["", f"{node.name}: skipped"]
            raise
        except CallError as error:
            lines += ["", f"{node.name}: no value\n{error.message if isinstance(error, Unknown) else error}"]
            raise
        lines += ["", f"{node.name}: value\n{json.encode(value).decode()}"]
        return value

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        if how.fresh:
            raise unknown("these replies gave no usable answer, so a run would ask again")
        async with self._one_call_at_a_time:
            self._used.clear()
            try:
                return await self.replay.caller.ask(request, route, how)
            finally:
                self._add(how.lineage.step, request, how.allow_truncated)

    def _as_sent(self, request: Request, reply: Reply) -> Request:
        """The built-in dialects use the same words, so no server need be asked which one it takes."""
        endpoint = Endpoint(reply.endpoint, "", api="openai", json_mode="none")
        target = Target(endpoint, reply.model, ModelSettings(), ServerInfo(), None)
        return self._targets.as_sent(request, target) if reply.is_worded else request

    def _add(self, step: str, request: Request, allow_truncated: bool) -> None:
        lines, talks = self._step_lines[step], self._talks[step]
        title, shown = f"{step}: request {len(talks) + 1}", 0
        for number, talk in enumerate(talks, 1):
            if len(talk) < len(request.messages) and request.messages[: len(talk)] == talk:
                title, shown = f"{step}: request {len(talks) + 1}, which continues {number}", len(talk)
        stored = next((each for each in self._used if each.model != TOOL), None)
        raw = stored and json.decode(stored.reply, type=Reply)
        lines += [
            "",
            title,
            *request_lines(self._as_sent(request, raw) if raw and not shown else request, shown),
        ]
        if not raw:
            talks.append(request.messages)
            lines.append("  no reply is stored")
            return
        reply = tidied(raw, request, self.replay.scope.settings)
        talks.append((*request.messages, reply.as_message()))
        facts = [f"{reply.model} on {reply.endpoint}", f"finish: {reply.finish_reason}"]
        if reply.usage:
            facts.append(f"{reply.usage.input_tokens:,} tokens in, {reply.usage.output_tokens:,} out")
        if reply.fallback_from:
            facts.append(f"fallback from {reply.fallback_from}")
        lines += [f"  -- reply from {'; '.join(facts)}", *message_lines(reply.as_message())]
        if fault := fault_in(reply, allow_truncated):
            lines.append(f"  a run would ask again:\n{fault}")
