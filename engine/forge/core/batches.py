"""What a dialect offers if its provider has a batch API."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from msgspec import Struct

from forge.core.servers import HttpRequest, HttpResponse, Target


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
