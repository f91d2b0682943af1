"""Anthropic's Message Batches."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

from msgspec import Raw, Struct, json

from forge import BatchState, HttpRequest, HttpResponse
from forge_plugins.dialects.addresses import anthropic_url
from forge_plugins.dialects.batching import Created, ProviderBatches, decoded, failure, unstreamed

_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class _Batch(Struct):
    id: str
    processing_status: str
    created_at: datetime
    request_counts: dict[str, int]
    cancel_initiated_at: str | None = None


class _Page(Struct):
    data: list[_Batch]
    has_more: bool = False


class _Error(Struct):
    error: dict[str, Any] = {}


class _Outcome(Struct):
    type: str
    message: Raw = Raw(b"null")
    error: _Error | None = None


class _Result(Struct):
    custom_id: str
    result: _Outcome


class AnthropicBatches(ProviderBatches):
    most_requests = 100_000
    most_bytes = 256_000_000 - len('{"requests":[]}')
    mixes_models = True

    async def is_offered(self) -> bool:
        response = await self._fetch(self._url("?limit=1"))
        if response.status in (400, 404, 405, 501):
            return False
        self._read(response, _Page)
        return True

    def line(self, item: str, sent: HttpRequest) -> bytes:
        return json.encode({"custom_id": item, "params": unstreamed(sent)})

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        response = await self._fetch(self._url(""), {"requests": [Raw(line) for line in lines]})
        return self._read(response, Created).id

    async def candidates(self, name: str, size: int, since: float) -> list[str]:
        """A batch carries no name, so its size and age are all there is to go by."""
        found, after = [], ""
        while True:
            page = self._read(await self._fetch(self._url(f"?limit=1000{after}")), _Page)
            recent = [batch for batch in page.data if batch.created_at.timestamp() >= since]
            found += [batch.id for batch in recent if sum(batch.request_counts.values()) == size]
            if not (page.has_more and recent):
                return found
            after = f"&after_id={quote(page.data[-1].id, safe='')}"

    async def poll(self, batch: str) -> BatchState:
        url = self._url(f"/{quote(batch, safe='')}")
        found = self._read(await self._fetch(url), _Batch)
        done = sum(count for name, count in found.request_counts.items() if name != "processing")
        has_ended, is_cancelled = found.processing_status == "ended", found.cancel_initiated_at is not None
        # Not its `results_url`, which could take the key to another host.
        return BatchState(has_ended, done, (f"{url}/results",), is_cancelled=is_cancelled)

    def result(self, line: bytes) -> tuple[str, HttpResponse]:
        found = decoded(line, _Result)
        outcome = found.result
        if outcome.type == "succeeded":
            return found.custom_id, HttpResponse(200, {}, bytes(outcome.message))
        error = outcome.error.error if outcome.error else {"message": f"the batch left it {outcome.type}"}
        return found.custom_id, failure(_STATUS_OF_TYPE.get(str(error.get("type")), 500), error)

    def _url(self, rest: str) -> str:
        return anthropic_url(self._target.endpoint, f"messages/batches{rest}")
