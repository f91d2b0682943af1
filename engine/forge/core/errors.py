"""Every error that forge raises on purpose.

ForgeError
├── UsageError   a bad pipeline, input or command line; no model was called (exit 2)
├── SetupError   a plugin's set-up or a write failed (exit 70)
└── CallError    a call or a step failed; its `code` says what happens next
"""

import re
import sys
from collections.abc import Iterable
from enum import StrEnum
from importlib.util import find_spec

from msgspec import Struct

from forge.core.chat import Reply


class ErrorCode(StrEnum):
    TRANSPORT = "TRANSPORT"
    TIMEOUT = "TIMEOUT"
    SERVER = "SERVER"
    RATE_LIMIT = "RATE_LIMIT"
    STREAM_CLOSED = "STREAM_CLOSED"
    QUOTA = "QUOTA"
    MODEL_NOT_FOUND = "MODEL_NOT_FOUND"
    AUTH = "AUTH"
    OVERFLOW = "OVERFLOW"
    INVALID_REQUEST = "INVALID_REQUEST"
    UNSUPPORTED_CONTENT = "UNSUPPORTED_CONTENT"
    EMPTY_RESPONSE = "EMPTY_RESPONSE"
    TRUNCATED = "TRUNCATED"
    REFUSED = "REFUSED"
    INVALID_OUTPUT = "INVALID_OUTPUT"
    TEMPLATE = "TEMPLATE"
    STEP = "STEP"
    BUDGET = "BUDGET"
    ABORTED = "ABORTED"


class ForgeError(Exception):
    """The root of forge's errors."""


class Problem(Struct, frozen=True):
    """One thing wrong with what the user gave, and where."""

    message: str
    file: str | None = None
    line: int | None = None
    hint: str | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        text = f"{place}: {self.message}" if place else self.message
        return f"{text}\n  {self.hint}" if self.hint else text


class UsageError(ForgeError):
    """A bad pipeline, input or command line. Holds every problem that was found."""

    def __init__(self, *problems: Problem | str) -> None:
        self.problems = [Problem(each) if isinstance(each, str) else each for each in problems]
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class SetupError(ForgeError):
    """A plugin could not be set up, or something could not be written."""


class NoRowsLeft(SetupError):
    """Reshaping dropped every row of the first input, which ends a run as failed rows do."""


class CallError(ForgeError):
    """A failed call or step."""

    def __init__(
        self,
        code: ErrorCode,
        message: str,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        unreachable: bool = False,
        shared_window: bool = False,
        should_retry: bool | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.status = status
        """The HTTP status, if the server refused with one."""
        self.retry_after = retry_after
        """Seconds that the server asked us to wait."""
        self.unreachable = unreachable
        """No connection was made, so the request cannot be to blame."""
        self.shared_window = shared_window
        """The window that overflowed holds all the server's active calls, so this one may fit alone."""
        self.should_retry = should_retry
        """Whether the same request may succeed there, if the server says so apart from its status."""
        self.reply: Reply | None = None
        """One that came whole and was no answer, as when it was cut short. Its tokens still count."""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def suggest(name: str, known: Iterable[str], noun: str = "names") -> str:
    """A hint for an unknown name: the nearest known one, or else a list of them."""
    import difflib

    options = list(known)
    folded = {option.casefold(): option for option in options}
    if near := difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.7):
        return f"Did you mean '{folded[near[0]]}'?"
    if not options:
        return f"There are no {noun} here."
    return f"Known {noun}: {', '.join(options[:20])}{', …' if len(options) > 20 else ''}."


def missing_extra(extra: str, purpose: str) -> UsageError:
    """The error for a feature whose optional libraries are not installed."""
    hint = f"Install it with: {_install_command(extra)}"
    return UsageError(Problem(f"{purpose} needs forge's '{extra}' extra", hint=hint))


def _install_command(extra: str) -> str:
    """It names the libraries: forge is on no index, and its clone or wheel may be gone."""
    from importlib.metadata import requires

    declared = (each.partition(";") for each in requires("forge-pipelines") or ())
    libraries = [library.strip() for library, _, marker in declared if extra in re.split("['\"]", marker)]
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv's environments have no pip.
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return " ".join(map(_quoted, [*installer, *libraries]))


def _quoted(word: str) -> str:
    """In double quotes, which Windows reads too."""
    return word if re.fullmatch(r"[\w/\\:.-]+", word) else f'"{word}"'
