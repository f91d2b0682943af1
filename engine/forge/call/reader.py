"""From the bytes of a response to a raw reply, whichever transport brought them."""

from typing import Any

from msgspec.structs import astuple, replace

from forge.call.echoes import StreamScrubber, without_keys
from forge.call.model_names import check_model
from forge.core import limits
from forge.core.calls import Listener
from forge.core.chat import Reply, Thought, ToolCall, Usage
from forge.core.errors import CallError, ErrorCode
from forge.core.events import BlockEnd, BlockStart, Finish, StreamEvent, UsageReport
from forge.core.servers import HttpResponse, Target
from forge.core.settings import Settings
from forge.core.stages import Dialect, Translator


class ReplyReader:
    __slots__ = (
        "_dialect",
        "_listener",
        "_scrubber",
        "_settings",
        "_target",
        "builder",
        "first_token",
        "is_with_listener",
    )

    def __init__(
        self, dialect: Dialect, target: Target, settings: Settings, listener: Listener | None
    ) -> None:
        self._dialect = dialect
        self._target = target
        self._settings = settings
        self._listener = listener
        self._scrubber = StreamScrubber(target.endpoint.keys) if listener and target.endpoint.keys else None
        self.builder = ReplyBuilder()
        self.is_with_listener = False
        self.first_token: float | None = None
        """Seconds from the send, if the transport measures it."""

    def translator(self, *, streamed: bool) -> Translator:
        return self._dialect.translator(self._target, streamed)

    async def read(self, whole: HttpResponse) -> None:
        if whole.status != 200:
            raise self.refusal(whole)
        translator = self.translator(streamed=False)
        await self.take(translator.feed(whole.body) + translator.end())

    async def take(self, events: list[StreamEvent]) -> None:
        self.builder.add(events)
        if self._listener is not None:
            self.is_with_listener = True
            await self._listener(self._scrubber.feed(events) if self._scrubber else events)
            self.is_with_listener = False

    def refusal(self, whole: HttpResponse) -> CallError:
        # Scrubbed before the dialect shortens it, which could leave half a key.
        body = self._settings.scrub(whole.body.decode(errors="replace")).encode()
        error = self._dialect.classify(replace(whole, body=body), self._target)
        error.status = error.status or whole.status
        return error

    def reply(self) -> Reply:
        reply, finish, target = self.builder.reply(), self.builder.finish, self._target
        if finish and finish.model and finish.model != target.model:
            check_model(finish.model, target)
        reply.model, reply.endpoint = target.model, target.endpoint.id
        return without_keys(reply, target.endpoint.keys) if target.endpoint.keys else reply


class ReplyBuilder:
    __slots__ = ("_blocks", "_pieces", "_signatures", "finish", "usage")

    def __init__(self) -> None:
        self._blocks: list[BlockStart] = []
        self._pieces: dict[int, list[str]] = {}
        self._signatures: dict[int, Any] = {}
        self.usage: Usage | None = None
        self.finish: Finish | None = None

    def add(self, events: list[StreamEvent]) -> None:
        pieces = self._pieces
        for event in events:
            if type(event) is BlockStart:
                self._blocks.append(event)
                pieces[event.index] = []
            elif type(event) is BlockEnd:
                self._signatures[event.index] = event.signature
            elif type(event) is UsageReport:
                counts = astuple(event.usage)
                is_possible = min(counts) >= 0 and max(counts) <= limits.REPORTED_TOKENS
                self.usage = event.usage if is_possible else None
            elif type(event) is Finish:
                self.finish = event
            else:
                pieces[event.index].append(event.text)  # type: ignore[union-attr]

    def reply(self) -> Reply:
        if self.finish is None:
            raise CallError(ErrorCode.STREAM_CLOSED, "the reply ended before it was finished")
        reply = Reply("", self.finish.reason, self.usage)
        for block in self._blocks:
            text, signature = "".join(self._pieces[block.index]), self._signatures.get(block.index)
            if block.kind == "text":
                reply.text += text
            elif block.kind == "reasoning":
                reply.thoughts += (Thought(text, signature),)
            else:
                reply.tool_calls += (ToolCall(block.id, block.name, text or "{}", signature),)
        if reply.finish_reason in ("stop", "tool_calls") and not (reply.text.strip() or reply.tool_calls):
            only = " but reasoning" if reply.thoughts else ""
            raise CallError(ErrorCode.EMPTY_RESPONSE, f"the model finished with no content{only}")
        return reply
