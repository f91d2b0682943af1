"""The interface between steps and calls."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from msgspec import Struct

from forge.core.chat import Message, Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.events import StreamEvent
from forge.core.settings import Route
from forge.core.values import digest

Listener = Callable[[list[StreamEvent]], Awaitable[None]]

PHASE_SHIFT = 56
"""A call's position has its phase above this bit."""


class RunStopped(CallError):
    """No row can go on, so this one stays pending and the run ends."""


class FailedEarlier(CallError):
    """An earlier run's reply gave no answer, and it was not asked for again."""


class StepGivenUp(CallError):
    """The step's first results all failed alike, so its other rows stay pending."""


def leaves_pending(error: CallError) -> bool:
    return isinstance(error, RunStopped | StepGivenUp) or error.code in (ErrorCode.BUDGET, ErrorCode.ABORTED)


class Lineage(Struct, frozen=True, gc=False):
    """Where in a job a call comes from. It decides which of several replies to one request the call keeps."""

    step: str
    row: int = 0
    combination: int = 0
    owner: tuple[Any, ...] = ()
    """The step's name with the matrix values, and the cells that it reads with their occurrence."""
    inputs: bytes = b""
    """A digest of all that decides what the step asks for this row: its definition and the cells."""
    position: int = 0
    """Orders the calls of a job."""
    branch: tuple[Any, ...] = ()
    """The item and the sample, if any."""
    sample: int = 0

    @property
    def path(self) -> tuple[Any, ...]:
        return self.owner + self.branch


def basis_of(owner: bytes, inputs: bytes, sample: int) -> bytes:
    """Names a call by all that decides its request: a job with this basis will ask the same again."""
    return digest((owner, inputs, sample))[:8]


class AskOptions(Struct, gc=False):
    lineage: Lineage
    fresh: bool = False
    """No reply from an earlier run will do."""
    may_fail: bool = False
    """A stored reply that gives no answer raises FailedEarlier, and is not asked for again."""
    allow_truncated: bool = False
    listener: Listener | None = None
    allow_refusal: bool = False
    is_last_turn: bool = False
    """Tools are only offered, so no request will carry on from the reply."""


class Work(Struct, frozen=True):
    """All that the result of some code, such as a tool, depends on."""

    inputs: tuple[Any, ...]
    version: Any
    is_shared: bool
    """Equal work has one result, whichever row it is for."""
    is_step_result: bool = False
    """`version` is a revision that the user gave, so the result cannot have drifted."""


class AppRequest(Struct, frozen=True):
    endpoint: str
    """The id of one of the settings' `apps`."""
    method: str
    path: str
    """With any query, percent-encoded."""
    body: bytes | None
    """JSON."""


class Caller(Protocol):
    """What steps ask. In a run it calls models and stores replies. Others replay, or ask a Ray driver."""

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        """A whole, verified answer. Raises CallError."""

    async def window(self, route: Route, how: AskOptions) -> int | None:
        """The window of the model that is asked first, if it is known. What a server says is kept."""

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        """The result kept for `work`, or else what `make` gives. An error is kept only for this run."""

    async def call_app(self, request: AppRequest, lineage: Lineage) -> Any:
        """The response's JSON, or else its text. It is not stored. Raises CallError."""
