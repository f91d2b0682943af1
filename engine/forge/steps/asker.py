"""Gets one good answer from a model: tool calls are answered, and misses are sent back for repair."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.core.calls import AskOptions, FailedEarlier
from forge.core.chat import Message, Reply, Request, ToolSpec
from forge.core.errors import CallError, ErrorCode
from forge.core.events import (
    BlockEnd,
    BlockStart,
    Finish,
    ReasoningDelta,
    StreamEvent,
    TextDelta,
    ToolCallDelta,
)
from forge.core.settings import Route
from forge.core.steps import Names, StepContext
from forge.steps.answers import AnswerSchema, Miss
from forge.steps.context import Context
from forge.steps.mcp import McpChoice, with_mcp_tools
from forge.steps.record import StepReplies, call_as_data
from forge.steps.tools import Tool, answer_call
from forge.templating.compiler import Expression

FaultFinder = Callable[[StepContext, Any], Awaitable[str | None]]

_AGAIN = "Reply again with only the corrected answer."
_AGAIN_AS_JSON = "Reply again with only the corrected JSON."
_AGAIN_AFTER_REVIEW = "Do the task, and reply again."


def is_repair(message: Message) -> bool:
    return message.role == "user" and message.content.endswith((_AGAIN, _AGAIN_AS_JSON, _AGAIN_AFTER_REVIEW))


class Review(Struct, frozen=True):
    find_fault: FaultFinder
    send_back: bool


class ModelAsker(Struct):
    request: Request
    """Everything but the messages and the schema."""
    route: Callable[[Names], Route]
    schema: Callable[[Names], AnswerSchema] | None
    ensure: Expression | None
    repairs: int
    allow_truncated: bool
    tools: dict[str, Tool]
    max_turns: int
    allow_refusal: bool = False
    offered: Callable[[Names], tuple[ToolSpec, ...]] | None = None
    """With `run_tools: false`: the tools for a row, whose calls are the answer."""
    mcp: list[McpChoice] = []

    async def __call__(
        self,
        context: StepContext,
        messages: Sequence[Message],
        *,
        on_event: Callable[[StreamEvent], None] | None = None,
        find_fault: FaultFinder | None = None,
        send_back: bool = False,
    ) -> Any:
        assert isinstance(context, Context)
        listener = on_event and EventForwarder(on_event)
        review = Review(find_fault, send_back) if find_fault else None
        return await self.converse(context, tuple(messages), listener, review)

    async def converse(
        self,
        context: Context,
        messages: tuple[Message, ...],
        listener: EventForwarder | None = None,
        review: Review | None = None,
    ) -> Any:
        """Gives the value. The replies are added to the context's record."""
        if self.mcp:
            tools = await with_mcp_tools(self.tools, self.mcp, context)
            asker = replace(self, tools=tools, mcp=[])
            asker.request = replace(self.request, tools=tuple(tool.spec for tool in tools.values()))
            return await asker.converse(context, messages, listener, review)
        schema = self.schema(context.names) if self.schema else None
        seed = None if self.request.seed is None else self.request.seed + context.lineage.sample
        request = replace(self.request, messages=messages, seed=seed, schema=schema and schema.schema)
        if self.offered is not None:
            request = replace(request, tools=(*self.offered(context.names), *request.tools))
        size = context.session.limit.call_bytes
        for message in messages:
            size += len(message.content)
            for image in message.images:
                size += len(image.data)
        context.session.limit.held += size
        replies = StepReplies()
        try:
            try:
                return await self._exchange(context, request, schema, replies, listener, review, fresh=False)
            except _Unusable as error:
                if not replies.replies[-1].reused:
                    raise
                if context.may_fail:
                    raise FailedEarlier(error.code, error.message) from None
            replies = StepReplies()  # What failed in an earlier run is asked again, from the start.
            return await self._exchange(context, request, schema, replies, listener, review, fresh=True)
        finally:
            context.session.limit.held -= size
            context.record.add(replies)

    async def _exchange(
        self,
        context: Context,
        request: Request,
        schema: AnswerSchema | None,
        replies: StepReplies,
        listener: EventForwarder | None,
        review: Review | None,
        *,
        fresh: bool,
    ) -> Any:
        session, route = context.session, self.route(context.names)
        how = AskOptions(
            context.lineage,
            fresh,
            context.may_fail,
            self.allow_truncated,
            listener,
            self.allow_refusal,
            is_last_turn=self.offered is not None,
        )
        turns = repairs = 0  # Counted here, since `replies` also gathers those of a review.
        while True:
            try:
                reply = await session.caller.ask(request, route, how)
            except CallError as error:
                if error.reply is not None:
                    replies.replies.append(error.reply)
                raise
            replies.replies.append(reply)
            if not session.window.is_measured.is_set():
                session.window.first_reply(len(reply.text) + len(reply.reasoning))
            if listener:
                listener.finish(reply)
            if session.observers:
                context.emit("reply-received", request=request, reply=reply)
            if reply.tool_calls and self.offered is None and reply.finish_reason != "refusal":
                turns += 1
                answers = await self._use_tools(context, request, replies, how, turns)
            else:
                try:
                    value = self._value(reply, schema, context)
                except Miss as miss:
                    if repairs == self.repairs:
                        said = reply.text if len(reply.text) <= 200 else f"{reply.text[:200]}…"
                        message = f"{miss}, after {repairs} repairs. The last reply: {said!r}"
                        raise _Unusable(ErrorCode.INVALID_OUTPUT, message) from None
                    # Servers refuse a conversation in which a tool call has no result.
                    answers = [
                        Message("tool", f"{miss}.", tool_call_id=call.id, is_error=True)
                        for call in reply.tool_calls
                    ] or [Message("user", f"{miss}. {_AGAIN_AS_JSON if schema else _AGAIN}")]
                else:
                    # The review's replies join these, so that they are dropped with it if it is asked again.
                    if not (
                        review and (fault := await review.find_fault(replace(context, record=replies), value))
                    ):
                        break
                    if not review.send_back or repairs == self.repairs:
                        raise _Unusable(ErrorCode.STEP, fault)
                    answers = [
                        Message("user", f"That will not do, as {fault.rstrip('.')}. {_AGAIN_AFTER_REVIEW}")
                    ]
                repairs += 1
                replies.repairs += 1
            request = replace(request, messages=(*request.messages, reply.as_message(), *answers))
        if reply.tool_calls:
            replies.tool_uses += tuple((call, None) for call in reply.tool_calls)
        if request.logprobs and reply.logprob is not None:
            replies.logprobs += (reply.logprob,)
        return value

    async def _use_tools(
        self, context: Context, request: Request, replies: StepReplies, how: AskOptions, turn: int
    ) -> list[Message]:
        if not self.tools:
            raise _Unusable(ErrorCode.INVALID_OUTPUT, "the model called a tool, but the step has none")
        if turn > self.max_turns:
            message = f"the model was still calling tools after {self.max_turns} turns (max_turns)"
            raise _Unusable(ErrorCode.STEP, message)
        calls = replies.replies[-1].tool_calls
        # If one fails, the others still finish, so that what they did is stored.
        outcomes = await asyncio.gather(
            *(
                answer_call(call, place, self.tools, request, context, how)
                for place, call in enumerate(calls)
            ),
            return_exceptions=True,
        )
        answers = []
        for call, answer in zip(calls, outcomes, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            answers.append(answer)
            replies.tool_uses += ((call, answer.content),)
            if answer.is_error:
                replies.tool_errors += (f"{call.name}: {answer.content}",)
        return answers

    def _value(self, reply: Reply, schema: AnswerSchema | None, context: Context) -> Any:
        step = context.lineage.step
        value: Any = reply.text
        if self.offered is not None:
            value = {"text": reply.text, "calls": [call_as_data(call) for call in reply.tool_calls]}
        if reply.finish_reason == "refusal":
            return value  # To send it back for repair would be to press the model to give in.
        if schema:
            value = schema.parse(reply.text)
        if self.ensure is not None and not self.ensure({**context.names, step: value}):
            raise Miss(f"The reply, as `{step}`, must meet this condition: {self.ensure.source}")
        return value


class _Unusable(CallError):
    """The replies were whole, but gave no value."""


class EventForwarder:
    def __init__(self, on_event: Callable[[StreamEvent], None]) -> None:
        self._on_event = on_event
        self._has_streamed = False

    async def __call__(self, events: list[StreamEvent]) -> None:
        self._has_streamed = True
        for event in events:
            self._on_event(event)

    def finish(self, reply: Reply) -> None:
        if not self._has_streamed:
            self._replay(reply)
        self._has_streamed = False
        self._on_event(Finish(reply.finish_reason, reply.model))

    def _replay(self, reply: Reply) -> None:
        blocks: list[tuple[BlockStart, StreamEvent]] = []
        if reply.reasoning:
            blocks.append((BlockStart(0, "reasoning"), ReasoningDelta(0, reply.reasoning)))
        if reply.text:
            blocks.append((BlockStart(len(blocks), "text"), TextDelta(len(blocks), reply.text)))
        for index, call in enumerate(reply.tool_calls, len(blocks)):
            blocks.append(
                (BlockStart(index, "tool-call", call.id, call.name), ToolCallDelta(index, call.arguments))
            )
        for start, delta in blocks:
            for event in (start, delta, BlockEnd(start.index)):
                self._on_event(event)
