"""The Protocols of step kinds: what `uses` names."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from forge.core.chat import Message
from forge.core.events import StreamEvent
from forge.core.formats import Row

Names = Mapping[str, Any]
"""What templates and expressions can see for one row."""
type Prepare[T] = Callable[[Iterator[tuple[Row, Any]]], T]
"""Makes something, such as an index, of a table's rows, each of which comes with a value."""


class StepContext(Protocol):
    """One run of a step: for one row, item and sample."""

    @property
    def names(self) -> Names: ...

    @property
    def branch(self) -> str:
        """Tells apart the items, samples and matrix combinations of one row's step. The same in every run."""

    @property
    def observed(self) -> bool:
        """Whether anyone receives what `emit` is given."""

    def emit(self, type: str, **data: Any) -> None:
        """Tell the run's observers."""

    async def call(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """Call a function, sync or async, without holding up other rows."""


class Asker(Protocol):
    """Asks a model as a prompt step does: governed, budgeted, stored, validated and repaired."""

    async def __call__(
        self,
        context: StepContext,
        messages: Sequence[Message],
        *,
        on_event: Callable[[StreamEvent], None] | None = None,
        find_fault: Callable[[StepContext, Any], Awaitable[str | None]] | None = None,
        send_back: bool = False,
    ) -> Any:
        """The reply's text, or its JSON if there is a schema. Raises CallError.

        Equal messages from one asker in one context are one question, and get one answer.

        `on_event` gets each reply's blocks, then `Finish`; a stored reply comes all at once. A retried
        reply starts again at block 0. `find_fault` may ask models, through the context that it is given.
        A fault that it returns fails the call with `STEP`, and the next run asks again. With `send_back`,
        the model is first told of the fault and answers again, up to `repairs` times.
        """


class Embedder(Protocol):
    """Embeds texts with one model: governed, budgeted and stored. No other model ever answers."""

    async def __call__(self, context: StepContext, texts: Sequence[str]) -> Sequence[list[float]]:
        """A vector for each text, in order. Raises CallError; OVERFLOW for a text that is too long.

        Each text is stored once, and shares a request with whichever others are waiting. The numbers are
        32-bit floats, and may not be normalised. In a plan, those that are not stored are made up.
        """


class Reranker(Protocol):
    """Scores documents against a query with one model: governed, budgeted and stored."""

    async def __call__(self, context: StepContext, query: str, documents: Sequence[str]) -> list[float]:
        """A score for each document, in order. Higher is better, on the server's own scale."""


class App(Protocol):
    """An endpoint with `api: http`. Requests have its key, limits, retries and timeouts."""

    @property
    def id(self) -> str: ...

    async def __call__(self, context: StepContext, method: str, path: str, json: Any = ...) -> Any:
        """The response's JSON, or else its text. Raises CallError for any status but 2xx."""


class Results(Protocol):
    """Stores a step's results under its `revision`. With no revision, nothing is stored."""

    async def __call__(self, context: StepContext, inputs: Any, make: Callable[[], Awaitable[Any]]) -> Any:
        """The result stored for `inputs`, or else what `make` gives. Both are JSON data."""


class StepSetup(Protocol):
    """What a step kind's factory is given, once, before any call. It raises UsageError to refuse."""

    @property
    def options(self) -> Mapping[str, Any]:
        """The step's `with`."""

    @property
    def keys(self) -> Mapping[str, Any]:
        """All of the step's own keys, as they are written."""

    @property
    def folder(self) -> Path:
        """The pipeline's folder, which its paths are relative to."""

    def options_as[T](self, kind: type[T]) -> T:
        """`options` checked against a dataclass or msgspec Struct."""

    def template(self, source: str, *, percent_encode: bool = False) -> Callable[[Names], str]:
        """Compile a template. The steps that it names become dependencies.

        With `percent_encode`, what each `{{ }}` gives is escaped for a URL.
        """

    def data(self, given: Any) -> Callable[[Names], Any]:
        """Compile the templates among the strings of JSON data. One `{{ expression }}` keeps its type."""

    def expression(self, source: str, *, optional: bool = False) -> Callable[[Names], Any]:
        """Compile an expression. The steps that it names become dependencies.

        If `optional`, a name that the pipeline lacks is undefined, and not an error.
        """

    def asker(self, *, pinned: bool = False, defaults: Mapping[str, Any] | None = None, **keys: Any) -> Asker:
        """`keys` are a prompt step's: `model`, `schema`, `tools`, `temperature` and so on.

        They beat the step's own keys, which beat the pipeline's `defaults`. If `defaults` is given, it
        takes their place, and counts as a preset. If `pinned`, no other model answers for the one named.
        """

    def embedder(self, *, model: str | None = None, dimensions: int | None = None) -> Embedder:
        """They beat the step's own `model` and `dimensions`. The pipeline's `defaults` give neither."""

    def reranker(self, *, model: str) -> Reranker:
        """`model` may be a template over `vars` and `matrix`, as a step's may."""

    def table[T](self, source: str | Mapping[str, Any], value: str, prepare: Prepare[T]) -> Callable[[], T]:
        """Reads `source` as `input` is read, and has `prepare` go through it once, before any call.

        `value` is an expression over each row. The result gives what `prepare` made, once rows run. Steps
        with equal arguments share it. `prepare` may block, and raises UsageError to refuse. `forge plan`
        runs a step that has a table.
        """

    def app(self, endpoint: str) -> App:
        """By its id, which may use vars and matrix values."""

    def results(self) -> Results:
        """Lets the step take `revision`. With one, `forge plan` runs the step, so all its work goes here."""

    def module(self, name: str) -> ModuleType:
        """Import a `.py` file beside the pipeline, once for the run, or else an installed module."""


class Step(Protocol):
    async def __call__(self, context: StepContext) -> Any:
        """The step's value, which must be JSON data. Any exception fails the row."""


StepFactory = Callable[[StepSetup], Step]
