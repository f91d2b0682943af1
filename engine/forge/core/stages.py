"""The seven stages of the governed call, as the Protocols that plugins implement.

The engine owns the attempt loop, the breaker, the budget and the store; stages decide and adapt.
A stage object serves one run on one event loop. If it has `async def aclose()`, that is awaited
when the run ends.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from forge.core.chat import Reply, Request, Usage
from forge.core.errors import CallError
from forge.core.events import StreamEvent
from forge.core.servers import Http, HttpRequest, HttpResponse, ServerInfo, Target
from forge.core.settings import Endpoint, Route, Settings
from forge.core.values import checked_options


class Discovery(Protocol):
    """Learns what a server is and what it holds. Asked before every attempt, so it caches."""

    async def discover(self, endpoint: Endpoint) -> ServerInfo:
        """Raises CallError if the server is down or refuses the key; a missing listing is no error."""

    def forget(self, endpoint: Endpoint) -> None:
        """Drop what is cached: a model was loaded, the settings changed, or health is being probed."""


class Autoload(Protocol):
    """Loads a model before it is asked, so that loading does not count against a timeout."""

    async def ensure_loaded(self, target: Target) -> bool:
        """Best effort. True if the model had to be loaded, so discovery and pre-flight run again."""


class Preflight(Protocol):
    """Refuses a request that the model cannot take whole."""

    async def check(self, request: Request, target: Target) -> None:
        """Raises CallError (OVERFLOW, UNSUPPORTED_CONTENT) before anything is sent."""

    def verify(self, request: Request, target: Target, reply: Reply) -> None:
        """Raises CallError (OVERFLOW) if the reply shows that the server cut the prompt."""

    async def count(self, request: Request, target: Target) -> int:
        """The request's input tokens, as exactly as can be had without calling the model."""


class Attempt(Struct, frozen=True):
    """One send and how it ended."""

    target: Target
    seconds: float
    first_token_seconds: float | None = None
    usage: Usage | None = None
    cost: float | None = None
    error: CallError | None = None


class Slot(Protocol):
    """The right to have one request in flight.

    If it has `first_token(seconds)`, that is called when a streamed reply has begun and is not yet whole.
    """

    @property
    def target(self) -> Target: ...

    @property
    def shared_prefix(self) -> int:
        """Leading characters that the request shares with its neighbours in the queue, or 0."""

    def release(self, attempt: Attempt | None) -> None:
        """Called exactly once; with None if nothing was sent or the call was cancelled."""


class Semaphore(Protocol):
    """Decides when a call may go, and to which member of a pool."""

    async def acquire(self, request: Request, targets: Sequence[Target], arrival: int) -> Slot:
        """Wait for a slot on any of `targets`. A cancelled wait must not leak one.

        `arrival` numbers calls in the order in which they began; a retry keeps its number.
        """


class Candidate(Struct, frozen=True):
    endpoint: Endpoint
    model: str
    if_listed: bool = False
    """The pipeline does not say that the endpoint serves this model; its listing decides."""


Chain = Sequence[Sequence[Candidate]]
"""Pools in the order in which they are tried. The members of a pool share the load."""


class Decision(Enum):
    RETRY = auto()
    """Try again up to the endpoint's `retries`, then go down the chain. Feeds the breaker."""
    SKIP = auto()
    """The endpoint is out for this model; go down the chain."""
    OVERFLOW = auto()
    """Go to the overflow chain."""
    FAIL = auto()
    """This call fails."""
    STOP = auto()
    """The run stops."""


class Fallback(Protocol):
    """Says who is asked in which order, and what a failure means. Chains are asked for once."""

    def chain(self, route: Route, settings: Settings) -> Chain: ...

    def overflow_chain(self, model: str, route: Route, settings: Settings) -> Chain:
        """Whom to ask when a request is too long for `model`."""

    def decide(self, error: CallError) -> Decision: ...


class Translator(Protocol):
    """Turns one reply's bytes into events, with no I/O. Raises CallError for a reply that is not one."""

    def feed(self, data: bytes) -> list[StreamEvent]:
        """Any split of the same bytes gives the same events. Events count as progress; pings give none."""

    def end(self) -> list[StreamEvent]:
        """The body is over. Closes open blocks, then gives usage and, last, Finish."""


class Dialect(Protocol):
    """A wire format: the `translation` stage, chosen by an endpoint's `api`."""

    def build(self, request: Request, target: Target) -> HttpRequest:
        """Raises CallError (INVALID_REQUEST) for a field that the user set and that cannot be sent."""

    def translator(self, target: Target, streamed: bool) -> Translator:
        """For a 200. `streamed` says how the body came, which may not be how it was asked for."""

    def classify(self, response: HttpResponse, target: Target) -> CallError:
        """For any other status."""

    def learn(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> None:
        """Note what an INVALID_REQUEST shows that the server refuses.

        If `build` then gives another body, that is sent at no cost in retries.
        """


@runtime_checkable
class VectorDialect(Protocol):
    """A dialect that also takes requests with a `purpose`: to embed, or to rerank."""

    def build_vectors(self, request: Request, target: Target) -> HttpRequest:
        """Raises CallError (MODEL_NOT_FOUND) if the server has no such route. It must cut no text."""

    def read_vectors(self, payload: bytes) -> Reply:
        """From a 200's body: `vectors` in the texts' order, and any `usage` and `model`. Raises CallError."""


class Metrics(Protocol):
    """Counts what happens. Called for every attempt, so it must be cheap."""

    def attempted(self, attempt: Attempt) -> None: ...

    def refused(self, model: str, error: CallError) -> None:
        """A call failed outside a send: in discovery or pre-flight, or over a reply's content."""

    def queued(self, model: str, change: int) -> None:
        """A call began (1) or ended (-1) waiting for a slot."""

    def listing(self, outcome: str) -> None:
        """Discovery's cache gave a `hit`, a `miss` or an `error`."""

    def fell_back(self, source: str, destination: str, reason: str) -> None: ...

    def exposition(self) -> bytes:
        """Everything so far, in Prometheus's text format."""


class StageContext[StageT](Struct, frozen=True):
    """What a stage's factory is given."""

    options: Mapping[str, Any]
    """The pipeline's `with`."""
    http: Http
    builtin: Callable[..., StageT]
    """Makes the built-in stage, for a plugin that wraps it. Keyword arguments are its options."""
    stage: Callable[[str], Any]
    """The run's object for another stage, by its name in `stages`; `translation:API` for a dialect."""

    def options_as[OptionsT](self, kind: type[OptionsT]) -> OptionsT:
        """`options` checked against a dataclass or msgspec Struct."""
        return checked_options(self.options, kind)


type StageFactory[StageT] = Callable[[StageContext[StageT]], StageT]


class BatchState(Struct, frozen=True):
    has_ended: bool
    done: int = 0
    """How many of its requests are finished, either way."""
    results: tuple[str, ...] = ()
    """The URLs of its JSONL results. The key goes with them, so they are built from the endpoint's own."""
    failure: HttpResponse | None = None
    """Why the batch as a whole failed, as a live call would have been told."""
    is_cancelled: bool = False
    """Its owner cancelled it, so the same run does not submit its calls again."""
    queue_limit: int | None = None
    """With a `failure`: none of it was run, because the provider queues only this many tokens."""


class BatchApi(Protocol):
    """One endpoint's batch API. Its async methods raise CallError."""

    most_requests: int
    most_bytes: int
    """For all the lines of a batch, with one byte between them."""
    price_share: float
    """The part of the live price that a batched call costs."""
    mixes_models: bool
    headers: Mapping[str, str]
    """For fetching results."""

    async def is_offered(self) -> bool: ...

    def line(self, item: str, sent: HttpRequest) -> bytes:
        """A live request as an entry of a batch, under the id `item`."""

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        """Gives the provider's id for the batch. It must not try twice."""

    async def candidates(self, name: str, size: int, since: float) -> list[str]:
        """The ids of all batches that could be the one submitted as `name`, whose id never came back."""

    async def poll(self, batch: str) -> BatchState: ...

    def result(self, line: bytes) -> tuple[str, HttpResponse]:
        """A line of results, as its item's id and the response that a live call would have had."""


@runtime_checkable
class BatchDialect(Protocol):
    def batch_api(self, target: Target) -> BatchApi | None:
        """None if this kind of server has none."""
