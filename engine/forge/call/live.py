"""A reply's events as its caller should see them while it streams."""

from forge.call.reasoning import ReasoningSplitter
from forge.call.transcript import LeakCutter
from forge.call.trimming import Trimmer
from forge.core.calls import Listener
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
        self.has_spoken = False

    async def __call__(self, events: list[StreamEvent]) -> None:
        for event in events:
            self._take(event)
        if self._out:
            out, self._out, self.has_spoken = self._out, [], True
            await self._listener(out)

    def _take(self, event: StreamEvent) -> None:
        match event:
            case TextDelta():
                self._say(*self._splitter.feed(event.text))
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
                self._say(*self._splitter.end())
                if self._cutter is not None:
                    self._answer(self._trimmer.feed(self._cutter.end()))
                self._answer(self._trimmer.end())
                self._close()
            case UsageReport() | BlockStart() | BlockEnd():
                pass

    def _say(self, reasoning: str, answer: str) -> None:
        if reasoning:
            self._out.append(ReasoningDelta(self._block_for(reasoning=True), reasoning))
        self._answer(self._trimmer.feed(self._cutter.feed(answer) if self._cutter else answer))

    def _answer(self, text: str) -> None:
        if text:
            self._out.append(TextDelta(self._block_for(reasoning=False), text))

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
