"""`reduce`: one answer about a list of any length, from answers about its parts."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct, json
from msgspec.structs import replace

from forge.core.calls import AskOptions, RunStopped, Work, leaves_pending
from forge.core.chat import Message, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.values import digest
from forge.steps.concurrency import run_all
from forge.steps.context import Context
from forge.steps.parts import Mark, cut_into_parts, halves
from forge.steps.prompt import PromptStep
from forge.templating.compiler import Expression
from forge.templating.values import NeedsSkippedStep, shown

ITEMS = "items"

# These decide the parts, and so the requests: users pay again for any change to them.
_BYTES_PER_TOKEN = 3
"""Fewer than in prose. No tokenizer is used, since parts must not depend on which can be had."""
_MOST_KEPT_FOR_A_REPLY = 8192


class ReduceStep(Struct):
    items: Expression
    step: PromptStep
    batch_size: int | None

    async def __call__(self, context: Context) -> Any:
        items = self.items(context.names)
        if not isinstance(items, list):
            raise CallError(ErrorCode.TEMPLATE, f"reduce must give a list, not {shown(items)}")
        if not items:
            raise NeedsSkippedStep
        if None in items:
            message = f"item {items.index(None) + 1} of {len(items):,} is null, and reduce drops no item"
            raise CallError(ErrorCode.TEMPLATE, f"{message}. To go on without nulls, add | reject('none').")
        window = await self._window(context) if len(items) > 1 else None
        pieces = _Pieces(items, lambda place: digest(items[place]), range(len(items) + 1))
        pieces = await _Round(self, context, window, pieces, is_first=True).run()
        while len(pieces.values) > 1:
            pieces = await _Round(self, context, window, pieces, is_first=False).run()
        return pieces.values[0]

    async def _window(self, context: Context) -> int | None:
        ask = partial(context.session.caller.window, self.step.asker.route(context.names))
        window = await ask(AskOptions(context.lineage))
        if window is None and self.batch_size is None:
            window = await ask(AskOptions(context.lineage, fresh=True))  # The server may say by now.
            if window is None:
                message = "reduce needs the model's window, and its server does not say"
                hint = "Give the model a context_window, or the step a batch_size."
                raise CallError(ErrorCode.STEP, f"{message}. {hint}")
        return window


class _Pieces(NamedTuple):
    """The items, or the replies about some of them each."""

    values: list[Any]
    mark: Mark
    """Decides the cuts. It comes from the items alone, so a reply that changes moves none."""
    edges: Sequence[int]
    """The place of the first item that each one covers, and then the number of items."""


class _Round:
    """Asks about each part of a list, which gives a shorter one."""

    def __init__(
        self,
        reduce: ReduceStep,
        context: Context,
        window: int | None,
        pieces: _Pieces,
        *,
        is_first: bool,
    ) -> None:
        self._step = reduce.step
        self._batch_size = reduce.batch_size
        self._context = context
        self._window = window
        self._pieces = pieces
        self._is_first = is_first
        self._least = 1 if is_first else 2
        """So many are sent whatever their size seems to be, and are not split if they overflow."""
        self._answers: dict[range, Any] = {}
        self._errors: dict[int, CallError] = {}

    async def run(self) -> _Pieces:
        parts, (values, mark, edges) = [], self._pieces
        least = len(values) if self._all_fit() else self._least
        for part in cut_into_parts(len(values), mark, self._fits, least=least, most=self._batch_size):
            parts.append(part)
            await asyncio.sleep(0)  # Rendering a long list would hold up other rows.
        await self._answer_all(*parts)
        if errors := [self._errors[start] for start in sorted(self._errors)]:
            raise min(errors, key=lambda each: (not isinstance(each, RunStopped), not leaves_pending(each)))
        answered = sorted(self._answers, key=lambda part: part.start)
        return _Pieces(
            [self._answers[part] for part in answered],
            [digest(mark(part[-1])) for part in answered].__getitem__,
            [0, *(edges[part.stop] for part in answered)],
        )

    def _all_fit(self) -> bool:
        """A list that looks short is tried whole, which saves rendering it at each length on the way."""
        values = self._pieces.values
        if self._window and len(values) <= (self._batch_size or self._window):
            with suppress(CallError):  # The search then says which items are at fault.
                return len(json.encode(values)) <= self._window and self._fits(range(len(values)))
        return False

    def _fits(self, part: range) -> bool:
        if self._window is None:
            return True
        try:
            size = Request(tuple(self._step.rendered(self._names(part)))).most_input_tokens()
        except CallError as error:
            raise self._explained(error, part) from None
        reply = self._step.asker.request.max_tokens or min(self._window // 4, _MOST_KEPT_FOR_A_REPLY)
        return size / _BYTES_PER_TOKEN + reply <= self._window

    async def _answer_all(self, *parts: range) -> None:
        await run_all(iter(parts), self._answer, self._context.session.limit)

    async def _answer(self, part: range) -> None:
        """A failure stops no other part, so that the next run has only that one to ask."""
        may_split = len(part) > self._least
        if len(part) < self._least:
            self._answers[part] = self._pieces.values[part.start]  # It waits for the next round.
            return
        context = replace(self._context, names=self._names(part))
        try:
            if not (may_split and await self._has_overflowed(context)):
                self._answers[part] = await self._step(context)
                return
        except CallError as error:
            if not (may_split and error.code is ErrorCode.OVERFLOW):
                self._errors[part.start] = self._explained(error, part)
                return
            await self._has_overflowed(context, now=True)
        await self._answer_all(*halves(self._pieces.mark, part))

    async def _has_overflowed(self, context: Context, *, now: bool = False) -> bool:
        """An overflow is kept in the store, so that a rerun splits the same parts without a server."""

        async def note() -> Message:
            if not now:
                raise CallError(ErrorCode.ABORTED, "nothing is noted")  # As a replay says of what it lacks.
            return Message("tool", "overflow")

        asker, names = self._step.asker, context.names
        asked = self._step.rendered(names), asker.request.max_tokens, asker.route(names).model
        work = Work(("overflow", digest(asked), digest(names[ITEMS])), self._window, is_shared=True)
        with suppress(CallError):
            await context.session.caller.stored(work, note, AskOptions(context.lineage))
            return True
        return False

    def _names(self, part: range) -> dict[str, Any]:
        return {**self._context.names, ITEMS: self._pieces.values[part.start : part.stop]}

    def _explained(self, error: CallError, part: range) -> CallError:
        if leaves_pending(error):
            return error
        covered = range(self._pieces.edges[part.start], self._pieces.edges[part.stop])
        where = f"items {covered.start + 1} to {covered.stop}" if covered[1:] else f"item {covered.stop}"
        if not self._is_first:
            where = f"the replies about {where}"
        if error.code is ErrorCode.OVERFLOW and self._is_first:
            where += " is too large alone, so split it with `chunks`"
        elif error.code is ErrorCode.OVERFLOW:
            where += " are too long to go in one prompt, so ask for shorter ones"
        elif error.code is ErrorCode.TEMPLATE and not self._is_first:
            where += f" are now the prompt's `{ITEMS}`, so it must take replies too"
        return type(error)(error.code, f"{where}: {error.message}")
