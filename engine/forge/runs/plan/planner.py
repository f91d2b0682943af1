"""Counts what a run would do, going on with made-up answers where a reply is not stored."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from copy import copy
from functools import partial
from hashlib import shake_128
from typing import Any, cast

from msgspec import Struct

from forge.call.caller import CacheMiss
from forge.call.packs import PackSize, pack_key
from forge.call.routing import ResolvedRoute
from forge.core.calls import AskOptions, Lineage
from forge.core.chat import Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Price, Route
from forge.core.steps import Names
from forge.core.vectors import packed, size_of
from forge.pipeline.names import ROW
from forge.pipeline.reshaping import ROWS
from forge.runs.job import Job
from forge.runs.plan.guesses import AssumedTrue, AssumedValid, made_up
from forge.runs.plan.replay import Replay
from forge.runs.plan.targets import TokenCounter, Unknown
from forge.runs.row import RowRun, WorkItem
from forge.steps.answers import AnswerSchema
from forge.steps.asker import ModelAsker
from forge.steps.context import Context
from forge.steps.node import Node
from forge.store.replies import Store
from forge.templating.compiler import Expression

ASSUMED_REPLY_TOKENS = 256
_MOST_LISTED_ROWS = 10
_MOST_MADE_UP_TOKENS = 8192
_REFUSALS = (ErrorCode.OVERFLOW, ErrorCode.UNSUPPORTED_CONTENT, ErrorCode.MODEL_NOT_FOUND)
_MADE_UP_DIMENSIONS = 384
_COMPARING_KEYS = frozenset({"unique", "group_by", "top"})
"""What these do with a row depends on the other rows. `sort` changes which are kept only through `top`."""


class Spending(Struct):
    calls: int = 0
    input_tokens: int = 0


class Failures(Struct):
    message: str
    """The first row's."""
    count: int = 0
    rows: list[int] = []
    last_row: int = 0

    def add(self, row: int) -> None:
        self.count += 1
        if row != self.last_row and len(self.rows) < _MOST_LISTED_ROWS:
            self.rows.append(row)
        self.last_row = row


class StepPlan(Struct):
    counter: TokenCounter
    models: dict[tuple[str, Price | None], Spending] = {}
    estimated_calls: int = 0
    """Those of the calls that follow from a made-up answer."""
    texts: int = 0
    """To be embedded or reranked. Many share a call."""
    stored: int = 0
    stored_output_tokens: int = 0
    stored_with_usage: int = 0
    max_tokens: int | None = None
    first_request: tuple[int, Request] | None = None
    """With its row; never one that holds a made-up answer."""
    failures: dict[tuple[str, bool], Failures] = {}
    """By error code, and whether a made-up answer had a part in them."""
    doubtful_error: str | None = None
    """The first that a made-up answer may have caused. A run may meet it too."""

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.models.values())

    @property
    def reply_tokens(self) -> int:
        if self.stored_with_usage:
            return round(self.stored_output_tokens / self.stored_with_usage)
        if self.texts and self.max_tokens is None:
            return 0
        return self.max_tokens or ASSUMED_REPLY_TOKENS


class Planner:
    """Where a reply is not stored, it counts a call and goes on with a made-up answer."""

    def __init__(self, job: Job, store: Store, *, runs_code: bool, batch: bool) -> None:
        self.job = job
        self.replay = Replay(job, store, runs_code=runs_code, guess=self._guess)
        service = self.replay.scope.service
        self.targets = self.replay.targets
        self._batch = batch
        self.steps: defaultdict[str, StepPlan] = defaultdict(lambda: StepPlan(TokenCounter(service)))
        self.cut_short: dict[str, int] = defaultdict(int)
        """How many rows could not be followed through each step."""
        self._planned: set[tuple[bytes, str]] = set()
        self._packs: dict[Hashable, PackSize] = {}
        self._vector_sizes: dict[tuple[str | None, str | None], int] = {}
        """Of the stored vectors, by model and purpose."""
        self._one_call_at_a_time = asyncio.Lock()
        self._row = 0
        self._guessed_steps: set[str] = set()
        self._guessed_lineages: dict[int, Lineage] = {}
        self._ended: set[str] = set()
        self._is_estimate = False
        self._has_just_guessed = False
        self.earlier: list[Planner] = []
        """As it stood at the end of each phase before this one."""
        self.guessed_columns: set[str] = set()
        """Those of this phase's input that may hold a made-up answer."""
        self.skipped: list[str] = []
        """The keys of that input that read one, and so drop no row."""
        self.lacks_rows = False
        """Some rows of an earlier phase could not be followed."""
        self.may_have_other_rows = False
        """The rows of this phase need not be among those of a run, so its counts bound nothing."""
        self._guessed_in_any_row: set[str] = set()
        self._assume_conditions()

    def begin(self, phase: Job) -> list[str]:
        self.earlier.append(copy(self))
        reshaping, guessed = phase.input.reshaping, self.guessed_columns | self._guessed_in_any_row
        if guessed:
            guessed |= {ROW, ROWS, *reshaping.explode, *(reshaping.group_by or ())}
        filters = {"where": reshaping.where, "unique": reshaping.unique}
        self.skipped = [key for key, each in filters.items() if each and not guessed.isdisjoint(each.names)]
        self.lacks_rows |= bool(self.cut_short)
        if (self.lacks_rows or guessed) and not _COMPARING_KEYS.isdisjoint(reshaping.keys):
            self.may_have_other_rows = True
        self.job, self.guessed_columns, self._guessed_in_any_row = phase, guessed, set()
        self.steps, self.cut_short = defaultdict(self.steps.default_factory), defaultdict(int)
        self._assume_conditions()
        return self.skipped

    def _assume_conditions(self) -> None:
        def follows_a_guess(names: frozenset[str]) -> bool:
            return not (self._guessed_steps.isdisjoint(names) and self.guessed_columns.isdisjoint(names))

        def assumed_schema(schema: Callable[[Names], AnswerSchema], names: Names) -> Any:
            return AssumedValid(schema(names), lambda: self._has_just_guessed)

        for step in (each for variant in self.job.pipeline.variants for each in variant.steps.values()):
            if (when := step.node.when) is not None:
                items = step.node.for_each if "item" in when.names else None
                names = frozenset((*when.names, *(items.names if items else ())))
                step.node.when = cast(Expression, AssumedTrue(when, partial(follows_a_guess, names)))
            for asker, _ in step.askers:
                if not isinstance(asker, ModelAsker):
                    continue
                if asker.ensure is not None:
                    asker.ensure = cast(Expression, AssumedTrue(asker.ensure, lambda: self._has_just_guessed))
                if asker.schema is not None:
                    asker.schema = partial(assumed_schema, asker.schema)

    async def run_row(self, item: WorkItem, run: RowRun) -> None:
        self._row, self._guessed_steps, self._guessed_lineages, self._ended = item.number, set(), {}, set()
        await run.run()
        self._guessed_in_any_row |= self._guessed_steps

    async def run_step(self, node: Node, context: Context) -> Any:
        plan = self.steps[node.name]
        if follows_a_guess := self._follows_a_guess(node.name):
            self._guessed_steps.add(node.name)
        try:
            return await node.run(context)
        except CallError as error:
            may_be_the_guess = node.name in self._guessed_steps and error.code not in _REFUSALS
            if may_be_the_guess or isinstance(error, Unknown):
                self._cut_short(node.name)
                if not isinstance(error, Unknown):
                    plan.doubtful_error = plan.doubtful_error or error.message
            else:
                kind = error.code.value, follows_a_guess
                plan.failures.setdefault(kind, Failures(error.message)).add(self._row)
            raise
        finally:
            plan.stored += context.record.reused_results
            for reply in context.record.replies:
                plan.stored += reply.reused
                if reply.reused and reply.usage:
                    plan.stored_with_usage += 1
                    plan.stored_output_tokens += reply.usage.output_tokens

    def _follows_a_guess(self, name: str) -> bool:
        needs = self.job.pipeline.variants[0].steps[name].node.needs
        return bool(self.guessed_columns) or not self._guessed_steps.isdisjoint(needs)

    def _cut_short(self, name: str) -> None:
        if name not in self._ended:
            self._ended.add(name)
            self.cut_short[name] += 1
            for node in self.job.graphs[0].nodes:
                if name in node.needs:
                    self._cut_short(node.name)

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        name = how.lineage.step
        plan = self.steps[name]
        is_estimate = id(how.lineage) in self._guessed_lineages or self._follows_a_guess(name)
        if request.purpose == "embed":  # The texts of one step do not follow from one another.
            is_estimate = self._follows_a_guess(name)
        if plan.first_request is None and not is_estimate:
            plan.first_request = self._row, request
            with suppress(CallError):  # Reported if the reply is not stored.
                plan.first_request = (
                    self._row,
                    (await self.targets.choose(request, self.replay.resolve(route)))[1],
                )
        async with self._one_call_at_a_time:
            self._is_estimate = is_estimate
            reply = await self.replay.caller.ask(request, route, how)
        self._has_just_guessed = not reply.reused
        if reply.reused and reply.vectors and not request.dimensions:
            self._vector_sizes[route.model, request.purpose] = size_of(reply.vectors[0])
        if not reply.reused:
            self._guessed_steps.add(name)
            self._guessed_lineages[id(how.lineage)] = how.lineage
        return reply

    async def _guess(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> Reply:
        name, key = miss.how.lineage.step, miss.lookup.own_key()
        plan = self.steps[name]
        if request.max_tokens:
            plan.max_tokens = max(plan.max_tokens or 0, request.max_tokens)
        if (key, route.first_model) not in self._planned:
            target, sent = await self.targets.choose(request, route)
            self._planned.add((key, route.first_model))
            tokens = await plan.counter.count(sent, self.targets.offline(target))
            price = target.settings.price and target.settings.price.tier(tokens)
            if price and self._batch and request.purpose is None:
                price = await self.targets.batch_price(target, price)
            spending = plan.models.setdefault((target.model, price), Spending())
            is_new_call = request.purpose is None or not self._joins_a_pack(request, route, miss)
            spending.calls += is_new_call
            plan.texts += request.purpose is not None
            spending.input_tokens += tokens
            plan.estimated_calls += self._is_estimate and is_new_call
        if request.purpose is not None:
            usual = 1 if request.purpose == "rerank" else _MADE_UP_DIMENSIONS
            size = request.dimensions or self._vector_sizes.get((route.first_model, request.purpose), usual)
            return Reply("", "stop", vectors=(packed(byte - 127.5 for byte in shake_128(key).digest(size)),))
        tokens = min(plan.reply_tokens, _MOST_MADE_UP_TOKENS)
        # A plugin's step may give up on some choices, and its first is the likeliest to let it go on.
        varied = self.job.pipeline.variants[0].steps[name].kind == "prompt"
        return Reply(made_up(request.schema, key, tokens, varied=varied), "stop", logprob=0)

    def _joins_a_pack(self, request: Request, route: ResolvedRoute, miss: CacheMiss) -> bool:
        """As it would if every pack were filled."""
        key = pack_key(request, route, miss)
        if key in self._packs and self._packs[key].take(request):
            return True
        self._packs[key] = PackSize()
        self._packs[key].take(request)
        return False
