"""`forge store`: what is stored, a row's requests with their replies, and pruning."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

from msgspec import json

from forge.call.answers import fault_for_step, tidied
from forge.call.vectors import from_stored
from forge.core.calls import AskOptions
from forge.core.chat import Message, Reply, Request
from forge.core.errors import CallError, Problem, UsageError
from forge.core.servers import ServerInfo, Target
from forge.core.settings import Endpoint, ModelSettings, Route
from forge.core.text import counted
from forge.core.vectors import unpacked
from forge.results.text import label
from forge.runs.job import Job
from forge.runs.plan.replay import Replay
from forge.runs.plan.targets import Unknown, unknown
from forge.runs.plan.text import message_lines, request_lines, table
from forge.runs.row import RowRun, WorkItem
from forge.steps.context import Context
from forge.steps.node import Node
from forge.store.prune import holdings, prune, size_of
from forge.store.replies import TOOL, Store, StoredReply
from forge.templating.values import NeedsSkippedStep

_DAY_SECONDS = 86400
_MOST_TEXTS_SHOWN = 30
_MORE_TEXTS = "Its other texts to embed or rerank are not shown."


class Transcript:
    def __init__(self, job: Job, store: Store, *, runs_code: bool) -> None:
        self.lines: list[str] = []
        self._step_lines: dict[str, list[str]] = {}
        self._conversations: dict[str, list[tuple[Message, ...]]] = {}
        """For each step, the conversations shown so far."""
        self._used: list[StoredReply] = []
        self.replay = Replay(job, store, runs_code=runs_code, on_use=self._used.append)
        self._targets = self.replay.targets
        self._one_call_at_a_time = asyncio.Lock()

    def begin(self, phase: Job) -> tuple[()]:
        return ()

    async def run_row(self, item: WorkItem, run: RowRun) -> None:
        self._step_lines = {node.name: [] for node in item.graph.nodes}
        self._conversations = {node.name: [] for node in item.graph.nodes}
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
                self._add(request, how)

    def _as_sent(self, request: Request, reply: Reply) -> Request:
        """The built-in dialects use the same words, so no server need be asked which one it takes."""
        endpoint = Endpoint(reply.endpoint, "", api="openai", json_mode="none")
        target = Target(endpoint, reply.model, ModelSettings(), ServerInfo(), None)
        return self._targets.as_sent(request, target) if reply.is_worded else request

    def _add(self, request: Request, how: AskOptions) -> None:
        step = how.lineage.step
        lines, conversations = self._step_lines[step], self._conversations[step]
        if request.purpose is not None and len(conversations) >= _MOST_TEXTS_SHOWN:  # As for a corpus.
            lines += [] if _MORE_TEXTS in lines else ["", _MORE_TEXTS]
            return
        title, shown = f"{step}: request {len(conversations) + 1}", 0
        for number, conversation in enumerate(conversations, 1):
            if (
                len(conversation) < len(request.messages)
                and request.messages[: len(conversation)] == conversation
            ):
                title, shown = (
                    f"{step}: request {len(conversations) + 1}, which continues {number}",
                    len(conversation),
                )
        stored = next((each for each in self._used if each.model != TOOL), None)
        raw = stored and from_stored(stored.reply)
        lines += [
            "",
            title,
            *request_lines(self._as_sent(request, raw) if raw and not shown else request, shown),
        ]
        if not raw:
            conversations.append(request.messages)
            lines.append("  no reply is stored")
            return
        reply = tidied(raw, request, self.replay.scope.settings)
        conversations.append((*request.messages, reply.as_message()))
        facts = [f"{reply.model} on {reply.endpoint}", f"finish: {reply.finish_reason}"]
        if reply.vectors:
            numbers = unpacked(reply.vectors[0])
            facts[1] = (
                f"score: {numbers[0]:g}" if request.purpose == "rerank" else f"{len(numbers):,} numbers"
            )
        elif reply.usage:
            facts.append(f"{reply.usage.input_tokens:,} tokens in, {reply.usage.output_tokens:,} out")
        if reply.fallback_from:
            facts.append(f"fallback from {reply.fallback_from}")
        lines.append(f"  -- reply from {'; '.join(facts)}")
        lines += () if reply.vectors else message_lines(reply.as_message())
        if fault := fault_for_step(reply, request, how):
            lines.append(f"  a run would ask again:\n{fault}")


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def info_lines(store: Store) -> Iterator[str]:
    if not store.file.path.exists():
        yield f"Nothing is stored in {store.file.path}"
        return
    yield f"{store.file.path}: {_size(size_of(store))}"
    for column in ("model", "pipeline"):
        rows = [[column, "replies", "size", "tokens in", "tokens out", "oldest", "newest"]]
        for name, count, size, tokens_in, tokens_out, *times in holdings(store, column):
            days = [time.strftime("%Y-%m-%d", time.localtime(each)) for each in times]
            name = "(tool results)" if name == TOOL else name
            rows.append([name, f"{count:,}", _size(size), f"{tokens_in:,.0f}", f"{tokens_out:,.0f}", *days])
        yield from ("", *table(rows))


async def replies_in_use(job: Job, store: Store, *, runs_code: bool) -> set[int]:
    used: set[int] = set()
    replay = Replay(job, store, runs_code=runs_code, on_use=lambda stored: used.add(stored.id))
    for phase, left_out in zip(job.pipeline.phases, replay.left_out, strict=True):
        steps, hidden = phase.variants[0].steps, set(left_out)
        for _ in steps:
            hidden |= {name for name, step in steps.items() if not hidden.isdisjoint(step.node.needs)}
        unknown = [name for name in steps if name in hidden and steps[name].askers]
        for later in phase.later if left_out else ():
            unknown += [
                name for name, step in later.variants[0].steps.items() if step.askers or step.revision
            ]
        if unknown:
            message = f"cannot tell which replies {unknown[0]} uses without running {', '.join(left_out)}"
            calls_app = any(steps[name].apps for name in left_out)
            remedy = "Give each http step a revision" if calls_app else "Add --run-code"
            raise UsageError(Problem(message, hint=f"{remedy}, or prune by age alone."))
    await replay.run()
    return used


def prune_lines(
    store: Store, keep: set[int], days: float | None, *, all_pipelines: bool, dry_run: bool
) -> Iterator[str]:
    was = _size(size_of(store))
    before = float("inf") if days is None else time.time() - days * _DAY_SECONDS
    pruned = prune(store, keep, before, all_pipelines=all_pipelines, dry_run=dry_run)
    share = f"{pruned.dropped:,} of {counted(pruned.total, 'reply', 'replies')}"
    if dry_run:
        yield f"Would drop {share}."
    else:
        yield f"Dropped {share}. The store was {was}, and is {_size(size_of(store))}."
    if pruned.for_others:
        kept = pruned.for_others
        yield f"Kept {kept:,} that other pipelines bought or used; --all-pipelines drops them too."
