"""Chats, messages and memories, as they are kept and as the console's JSON."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from forge.core import limits
from forge.core.errors import UsageError

Status = Literal["replying", "complete", "stopped", "cut", "failed", "interrupted"]
Name = Annotated[str, Meta(max_length=limits.MODEL_NAME_CHARS)]


def _check(what: str, text: str, most: int) -> None:
    if not text.strip():
        raise UsageError(f"{what} cannot be blank")
    if len(text) > most:
        raise UsageError(f"{what} can have at most {most:,} characters, and this has {len(text):,}")


class Chat(Struct):
    id: int
    title: str
    """Empty until it is renamed or has a message."""
    updated: float
    """Seconds since 1970."""
    model: str | None = None
    preset: str | None = None
    agent: bool = False
    """These three are as they were last picked."""


class ChatChange(Struct, forbid_unknown_fields=True):
    title: str | UnsetType = UNSET
    model: Name | UnsetType | None = UNSET
    preset: Name | UnsetType | None = UNSET
    agent: bool | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.title is not UNSET:
            self.title = self.title.strip()
            _check("a title", self.title, limits.CHAT_NAME_CHARS)


class Prompt(Struct, forbid_unknown_fields=True):
    content: str
    model: Name | None = None
    preset: Name | None = None
    agent: bool = False
    replaces: int | None = None
    """The id of a question, which goes with all that follows it."""

    def __post_init__(self) -> None:
        _check("a message", self.content, limits.CHAT_MESSAGE_CHARS)


class Spent(Struct):
    """None where the server does not say."""

    input_tokens: int | None
    output_tokens: int | None
    tokens_per_second: float | None
    seconds: float


class ChatError(Struct):
    code: str
    message: str


class Work(Struct):
    """One specialist's part in an agent's reply."""

    number: int
    """Its step in the plan, from 1."""
    specialist: str
    status: Literal["thinking", "reviewing", "completed", "failed", "stopped"] = "thinking"
    thinking: str = ""
    """Its reasoning, tool calls and text so far, as plain text."""
    content: str = ""
    html: str = ""


class ChatMessage(Struct):
    id: int
    role: Literal["user", "assistant"]
    content: str = ""
    html: str = ""
    """A reply's `content`, safe to put in a page. Every other field is plain text."""
    reasoning: str = ""
    status: Status = "complete"
    error: ChatError | None = None
    model: str | None = None
    usage: Spent | None = None
    plan: dict[str, Any] | None = None
    """As in docs/how-to/use-tools-and-agents.md: title, overview, status and steps."""
    work: list[Work] = []

    def stop_work(self) -> None:
        """A stopped agent tells nothing, and must not be kept as still at work."""
        for work in self.work:
            if work.status in ("thinking", "reviewing"):
                work.status = "stopped"
        if plan := self.plan:
            stopped = {work.number for work in self.work if work.status == "stopped"}
            for step in plan["steps"]:
                if step["number"] in stopped or step["status"] == "running":
                    for part in (plan, step, *step["sub_steps"]):
                        part["status"] = "stopped"
            if plan["status"] == "running":
                plan["status"] = "stopped"


class Fact(Struct, forbid_unknown_fields=True):
    key: str
    value: str
    confidence: float = 1.0

    def __post_init__(self) -> None:
        self.key = self.key.strip()
        _check("a memory's key", self.key, limits.CHAT_NAME_CHARS)
        _check("a memory's value", self.value, limits.MEMORY_CHARS)
        if not 0 <= self.confidence <= 1:
            raise UsageError("a confidence is a number from 0 to 1")


class Memory(Struct):
    id: int
    key: str
    value: str
    confidence: float
