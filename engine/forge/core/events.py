"""The events that a reply is translated into, and those that observers of a run receive."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from forge.core.chat import FinishReason, Usage

BlockKind = Literal["text", "reasoning", "tool-call"]


class BlockStart(Struct, gc=False):
    """A block opens. Blocks are numbered from 0 in the order in which they open."""

    type: ClassVar[str] = "block-start"
    index: int
    kind: BlockKind
    id: str = ""
    name: str = ""
    """A tool call's id and name."""


class TextDelta(Struct, gc=False):
    type: ClassVar[str] = "text-delta"
    index: int
    text: str


class ReasoningDelta(Struct, gc=False):
    type: ClassVar[str] = "reasoning-delta"
    index: int
    text: str


class ToolCallDelta(Struct, gc=False):
    """A piece of a tool call's arguments."""

    type: ClassVar[str] = "tool-call-delta"
    index: int
    text: str


class BlockEnd(Struct):
    type: ClassVar[str] = "block-end"
    index: int
    signature: Any = None
    """Opaque JSON data that the server wants back with this block."""


class UsageReport(Struct):
    type: ClassVar[str] = "usage"
    usage: Usage


class Finish(Struct):
    """Always the last event."""

    type: ClassVar[str] = "finish"
    reason: FinishReason
    model: str | None = None
    """The model that the server says answered."""
    logprob: float | None = None
    """The sum over the reply's tokens, if the server gave them."""
    tokens: tuple[dict[str, Any], ...] = ()
    """The entries that `logprob` is the sum of."""


StreamEvent = BlockStart | TextDelta | ReasoningDelta | ToolCallDelta | BlockEnd | UsageReport | Finish


class RunEvent(Struct, frozen=True):
    """Something that happened in a run. docs/reference/plugins.md lists the types and their data."""

    type: str
    data: dict[str, Any]
    row: int | None = None
    step: str | None = None
