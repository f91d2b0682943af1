"""What forge and the child process that parses documents say to each other."""

from msgspec import Struct

RAISED = str.maketrans("0123456789+-\u2212", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
"""How every parser writes a superscript."""


class ParseRequest(Struct, frozen=True):
    kind: str
    """The module that parses it."""
    path: bytes
    seconds: float
    memory: int


class ParseResult(Struct, frozen=True):
    text: str = ""
    lack: str | None = None
    """What the document shows and the text only has a note for."""
    fault: str | None = None


class Unreadable(Exception):
    """A parser's refusal. Its message is the cause, for the user."""
