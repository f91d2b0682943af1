"""What forge and the child process that parses documents say to each other."""

from msgspec import Struct


class Order(Struct, frozen=True):
    kind: str
    """The module that parses it."""
    path: bytes
    seconds: float
    memory: int


class Reading(Struct, frozen=True):
    text: str = ""
    warning: str | None = None
    fault: str | None = None


class Unreadable(Exception):
    """A parser's refusal. Its message is the cause, for the user."""
