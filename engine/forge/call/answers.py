"""From a raw reply to its answer, whole or as it streams, or to the reason why it has none."""

from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from forge.call.markers import (
    LeakCutter,
    ReasoningSplitter,
    Trimmer,
    split_reasoning,
    trimmed,
    without_leak,
    without_turn_end,
)
from forge.call.vectors import fault_in_vector
from forge.core.calls import AskOptions, Listener
from forge.core.chat import Reply, Request, Thought
from forge.core.errors import CallError, ErrorCode
from forge.core.events import (
    BlockEnd,
    BlockStart,
    Finish,
    ReasoningDelta,
    StreamEvent,
    TextDelta,
    ToolCallDelta,
    UsageReport,
)
from forge.core.servers import Target
from forge.core.settings import Settings

_text_of = attrgetter("text")


def tidied(raw: Reply, request: Request, settings: Settings) -> Reply:
    """The reply with its reasoning apart, and without leaked markers or turns, or white space round it."""
    if raw.vectors:
        return raw
    opener_may_be_missing = (
        "</think>" in raw.text
        and not raw.thoughts
        and not any("</think>" in message.content for message in request.messages)
    )
    reasoning, text = split_reasoning(raw.text, opener_may_be_missing)
    kept = without_turn_end(without_leak(text) if settings.model(raw.model).transcript_guard else text)
    answer = trimmed(kept)
    if answer == raw.text:
        return raw
    return replace(
        raw,
        text=answer,
        untrimmed=None if answer == kept else kept,
        thoughts=(*raw.thoughts, Thought(reasoning)) if reasoning else raw.thoughts,
        # The answer had ended before the limit was reached.
        finish_reason="stop" if kept != text and raw.finish_reason == "length" else raw.finish_reason,
    )


def fault_for_step(reply: Reply, request: Request, how: AskOptions) -> CallError | None:
    if reply.vectors:
        return fault_in_vector(reply.vectors[0], request, reply)
    if how.allow_refusal and reply.finish_reason == "refusal":
        return None
    fault = fault_in(reply, how.allow_truncated)
    if fault is None and request.logprobs and reply.logprob is None:
        cause = f"{reply.model} on {reply.endpoint} gave no log probabilities"
        return CallError(ErrorCode.INVALID_OUTPUT, f"{cause}; remove logprobs, or ask another server")
    return fault


def fault_in(reply: Reply, allow_truncated: bool) -> CallError | None:
    has_content = bool(reply.tool_calls or reply.text.strip())
    if reply.finish_reason == "refusal":
        return CallError(ErrorCode.REFUSED, f"the model or its filter refused: {reply.text[:200]!r}")
    if reply.finish_reason == "length" and not (allow_truncated and has_content and not reply.tool_calls):
        count = f" after {reply.usage.output_tokens} tokens" if reply.usage else ""
        advice = ", or set allow_truncated" if has_content and not allow_truncated else ""
        return CallError(
            ErrorCode.TRUNCATED, f"the reply hit the length limit{count}; raise max_tokens{advice}"
        )
    if not has_content:
        return CallError(ErrorCode.EMPTY_RESPONSE, "the model finished with no content but reasoning")
    return None


class LiveEvents:
    """Moves tagged reasoning into a block of its own, and passes on only text that `tidied` keeps.

    Usage and finish are kept back: they go out only once the whole reply has been checked.
    """

    def __init__(self, target: Target, listener: Listener) -> None:
        self._listener = listener
        self._splitter = ReasoningSplitter()
        self._cutter = LeakCutter() if target.settings.transcript_guard else None
        self._trimmer = Trimmer()
        self._indexes: dict[int, int] = {}
        self._blocks = 0
        self._open: BlockStart | None = None
        self._out: list[StreamEvent] = []
        self.has_sent = False

    async def __call__(self, events: list[StreamEvent]) -> None:
        for kind, alike in groupby(events, type):
            if kind is TextDelta:  # Pieces that came together go on as one.
                self._add(*self._splitter.feed("".join(map(_text_of, alike))))
            else:
                for event in alike:
                    self._take(event)
        if self._out:
            out, self._out, self.has_sent = self._out, [], True
            await self._listener(out)

    def _take(self, event: StreamEvent) -> None:
        match event:
            case BlockStart() if event.kind != "text":
                self._close()
                self._indexes[event.index] = self._blocks
                self._out.append(BlockStart(self._blocks, event.kind, event.id, event.name))
                self._blocks += 1
            case ReasoningDelta() | ToolCallDelta():
                self._out.append(type(event)(self._indexes[event.index], event.text))
            case BlockEnd() if event.index in self._indexes:
                self._out.append(BlockEnd(self._indexes[event.index], event.signature))
            case Finish():
                self._add(*self._splitter.end())
                if self._cutter is not None:
                    self._answer(self._trimmer.feed(self._cutter.end()))
                self._answer(self._trimmer.end())
                self._close()
            case UsageReport() | BlockStart() | BlockEnd():
                pass

    def _add(self, reasoning: str, answer: str) -> None:
        if reasoning:
            self._out.append(ReasoningDelta(self._block_for(reasoning=True), reasoning))
        self._answer(self._trimmer.feed(self._cutter.feed(answer) if self._cutter else answer))

    def _answer(self, text: str) -> None:
        if text:
            block = self._open
            index = block.index if block and block.kind == "text" else self._block_for(reasoning=False)
            self._out.append(TextDelta(index, text))

    def _block_for(self, *, reasoning: bool) -> int:
        if self._open is None or (self._open.kind == "reasoning") != reasoning:
            self._close()
            self._open = BlockStart(self._blocks, "reasoning" if reasoning else "text")
            self._out.append(self._open)
            self._blocks += 1
        return self._open.index

    def _close(self) -> None:
        if self._open is not None:
            self._out.append(BlockEnd(self._open.index))
            self._open = None
