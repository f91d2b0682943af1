"""OpenAI's batch API: a JSONL file is uploaded, and results come back in two files."""

import secrets
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from msgspec import Raw, Struct, json

from forge import BatchState, HttpRequest, HttpResponse
from forge_plugins.dialects.addresses import api_url
from forge_plugins.dialects.batching import Created, ProviderBatches, decoded, failure, unstreamed

_ROUTE = "/v1/chat/completions"
_ENDED = ("completed", "failed", "expired", "cancelled")


class _Counts(Struct):
    completed: int = 0
    failed: int = 0


class _Errors(Struct):
    data: list[dict[str, Any]] | None = None


class _Batch(Struct):
    id: str
    status: str
    created_at: float = 0
    metadata: dict[str, Any] | None = None
    request_counts: _Counts | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _Errors | None = None


class _Page(Struct):
    data: list[_Batch]
    has_more: bool = False


class _Response(Struct):
    status_code: int
    body: Raw = Raw(b"null")


class _Result(Struct):
    custom_id: str | None = None
    response: _Response | None = None
    error: Any = None


class OpenAIBatches(ProviderBatches):
    most_requests = 50_000
    most_bytes = 200_000_000
    mixes_models = False

    async def is_offered(self) -> bool:
        """Gateways copy the routes but not the price, so only OpenAI counts, or a plain proxy to it."""
        if self._target.server.kind == "openai":
            return True
        response = await self._fetch(self._url("batches?limit=1"))
        if response.status in (429, 502, 503, 504):
            self._read(response, _Page)
        return "openai-version" in response.headers

    def line(self, item: str, sent: HttpRequest) -> bytes:
        return json.encode({"custom_id": item, "method": "POST", "url": _ROUTE, "body": unstreamed(sent)})

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        order = {
            "input_file_id": await self._upload(name, lines),
            "endpoint": _ROUTE,
            "completion_window": "24h",
            "metadata": {"forge": name},
        }
        return self._read(await self._fetch(self._url("batches"), order), Created).id

    async def _upload(self, name: str, lines: Sequence[bytes]) -> str:
        boundary = secrets.token_hex(16)
        field = f"--{boundary}\r\nContent-Disposition: form-data; name="
        head = f'{field}"purpose"\r\n\r\nbatch\r\n{field}"file"; filename="forge-{name}.jsonl"\r\n\r'
        form = Raw(b"\n".join([head.encode(), *lines, f"\r\n--{boundary}--\r\n".encode()]))
        response = await self._fetch(self._url("files"), form, f"multipart/form-data; boundary={boundary}")
        return self._read(response, Created).id

    async def candidates(self, name: str, size: int, since: float) -> list[str]:
        after = ""
        while True:
            page = self._read(await self._fetch(self._url(f"batches?limit=100{after}")), _Page)
            found = [batch.id for batch in page.data if (batch.metadata or {}).get("forge") == name]
            if found or not (page.has_more and page.data) or page.data[-1].created_at < since:
                return found
            after = f"&after={quote(page.data[-1].id, safe='')}"

    async def poll(self, batch: str) -> BatchState:
        found = self._read(await self._fetch(self._url(f"batches/{quote(batch, safe='')}")), _Batch)
        counts, fault = found.request_counts or _Counts(), None
        if found.status == "failed" and found.errors and found.errors.data:
            error = found.errors.data[0]
            fault = failure(429 if error.get("code") == "token_limit_exceeded" else 400, error)
        files = filter(None, (found.output_file_id, found.error_file_id))
        urls = tuple(self._url(f"files/{quote(file, safe='')}/content") for file in files)
        done = counts.completed + counts.failed
        return BatchState(found.status in _ENDED, done, urls, fault, found.status == "cancelled")

    def result(self, line: bytes) -> tuple[str, HttpResponse]:
        found = decoded(line, _Result)
        if found.error or found.response is None:
            return found.custom_id or "", failure(500, found.error or "the result holds no response")
        return found.custom_id or "", HttpResponse(found.response.status_code, {}, bytes(found.response.body))

    def _url(self, path: str) -> str:
        return api_url(self._target.endpoint, path)
