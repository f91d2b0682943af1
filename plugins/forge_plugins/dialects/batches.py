"""The batch APIs of OpenAI and Anthropic."""

import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

from msgspec import Raw, Struct, json

from forge import BatchState, CallError, ErrorCode, Http, HttpRequest, HttpResponse, Target
from forge.dialects import BAD_JSON, anthropic_url, api_url, classify, key_headers

# OpenAI's batch API: a JSONL file is uploaded, and results come back in two files.

_ENDED = ("completed", "failed", "expired", "cancelled")


class _Counts(Struct):
    completed: int = 0
    failed: int = 0


class _Errors(Struct):
    data: list[dict[str, Any]] | None = None


class _OpenAIBatch(Struct):
    id: str
    status: str
    created_at: float = 0
    metadata: dict[str, Any] | None = None
    request_counts: _Counts | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _Errors | None = None


class _OpenAIPage(Struct):
    data: list[_OpenAIBatch]
    has_more: bool = False


class _Response(Struct):
    status_code: int
    body: Raw = Raw(b"null")


class _OpenAIResult(Struct):
    custom_id: str | None = None
    response: _Response | None = None
    error: Any = None


class OpenAIBatches:
    price_share = 0.5
    most_requests = 50_000
    most_bytes = 200_000_000
    mixes_models = False

    def __init__(self, http: Http, target: Target) -> None:
        self._target = target
        self._client = _Client(http, target, "openai")
        self.headers = self._client.headers

    async def is_offered(self) -> bool:
        """Gateways copy the routes but not the price, so only OpenAI counts, or a plain proxy to it."""
        if self._target.server.kind == "openai":
            return True
        response = await self._client.fetch(self._url("batches?limit=1"))
        if response.status in (429, 502, 503, 504):
            self._client.read(response, _OpenAIPage)
        return "openai-version" in response.headers

    def line(self, item: str, sent: HttpRequest) -> bytes:
        route = "/v1/responses" if sent.url.endswith("/responses") else "/v1/chat/completions"
        return json.encode({"custom_id": item, "method": "POST", "url": route, "body": _unstreamed(sent)})

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        order = {
            "input_file_id": await self._upload(name, lines),
            "endpoint": json.decode(lines[0])["url"],
            "completion_window": "24h",
            "metadata": {"forge": name},
        }
        return self._client.read(await self._client.fetch(self._url("batches"), order), _Created).id

    async def _upload(self, name: str, lines: Sequence[bytes]) -> str:
        boundary = secrets.token_hex(16)
        field = f"--{boundary}\r\nContent-Disposition: form-data; name="
        head = f'{field}"purpose"\r\n\r\nbatch\r\n{field}"file"; filename="forge-{name}.jsonl"\r\n\r'
        form = Raw(b"\n".join([head.encode(), *lines, f"\r\n--{boundary}--\r\n".encode()]))
        response = await self._client.fetch(
            self._url("files"), form, f"multipart/form-data; boundary={boundary}"
        )
        return self._client.read(response, _Created).id

    async def candidates(self, name: str, size: int, since: float) -> list[str]:
        after = ""
        while True:
            page = self._client.read(
                await self._client.fetch(self._url(f"batches?limit=100{after}")), _OpenAIPage
            )
            found = [batch.id for batch in page.data if (batch.metadata or {}).get("forge") == name]
            if found or not (page.has_more and page.data) or page.data[-1].created_at < since:
                return found
            after = f"&after={quote(page.data[-1].id, safe='')}"

    async def poll(self, batch: str) -> BatchState:
        found = self._client.read(
            await self._client.fetch(self._url(f"batches/{quote(batch, safe='')}")), _OpenAIBatch
        )
        counts, fault, limit = found.request_counts or _Counts(), None, None
        if found.status == "failed" and found.errors and found.errors.data:
            error = found.errors.data[0]
            is_full = error.get("code") == "token_limit_exceeded"
            fault = _failure(429 if is_full else 400, error)
            if is_full and (stated := re.search(r"Limit: (\d[\d,]{0,20})", str(error.get("message")))):
                limit = int(stated[1].replace(",", ""))
        files = filter(None, (found.output_file_id, found.error_file_id))
        urls = tuple(self._url(f"files/{quote(file, safe='')}/content") for file in files)
        done = counts.completed + counts.failed
        return BatchState(found.status in _ENDED, done, urls, fault, found.status == "cancelled", limit)

    def result(self, line: bytes) -> tuple[str, HttpResponse]:
        found = _decoded(line, _OpenAIResult)
        if found.error or found.response is None:
            return found.custom_id or "", _failure(500, found.error or "the result holds no response")
        return found.custom_id or "", HttpResponse(found.response.status_code, {}, bytes(found.response.body))

    def _url(self, path: str) -> str:
        return api_url(self._target.endpoint, path)


# Anthropic's Message Batches.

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


class _AnthropicBatch(Struct):
    id: str
    processing_status: str
    created_at: datetime
    request_counts: dict[str, int]
    cancel_initiated_at: str | None = None


class _AnthropicPage(Struct):
    data: list[_AnthropicBatch]
    has_more: bool = False


class _Error(Struct):
    error: dict[str, Any] = {}


class _Outcome(Struct):
    type: str
    message: Raw = Raw(b"null")
    error: _Error | None = None


class _AnthropicResult(Struct):
    custom_id: str
    result: _Outcome


class AnthropicBatches:
    price_share = 0.5
    most_requests = 100_000
    most_bytes = 256_000_000 - len('{"requests":[]}')
    mixes_models = True

    def __init__(self, http: Http, target: Target) -> None:
        self._target = target
        self._client = _Client(http, target, "anthropic")
        self.headers = self._client.headers

    async def is_offered(self) -> bool:
        response = await self._client.fetch(self._url("?limit=1"))
        if response.status in (400, 404, 405, 501):
            return False
        self._client.read(response, _AnthropicPage)
        return True

    def line(self, item: str, sent: HttpRequest) -> bytes:
        return json.encode({"custom_id": item, "params": _unstreamed(sent)})

    async def submit(self, name: str, lines: Sequence[bytes]) -> str:
        response = await self._client.fetch(self._url(""), {"requests": [Raw(line) for line in lines]})
        return self._client.read(response, _Created).id

    async def candidates(self, name: str, size: int, since: float) -> list[str]:
        """A batch carries no name, so its size and age are all there is to go by."""
        found, after = [], ""
        while True:
            page = self._client.read(
                await self._client.fetch(self._url(f"?limit=1000{after}")), _AnthropicPage
            )
            recent = [batch for batch in page.data if batch.created_at.timestamp() >= since]
            found += [batch.id for batch in recent if sum(batch.request_counts.values()) == size]
            if not (page.has_more and recent):
                return found
            after = f"&after_id={quote(page.data[-1].id, safe='')}"

    async def poll(self, batch: str) -> BatchState:
        url = self._url(f"/{quote(batch, safe='')}")
        found = self._client.read(await self._client.fetch(url), _AnthropicBatch)
        done = sum(count for name, count in found.request_counts.items() if name != "processing")
        has_ended, is_cancelled = found.processing_status == "ended", found.cancel_initiated_at is not None
        # Not its `results_url`, which could take the key to another host.
        return BatchState(has_ended, done, (f"{url}/results",), is_cancelled=is_cancelled)

    def result(self, line: bytes) -> tuple[str, HttpResponse]:
        found = _decoded(line, _AnthropicResult)
        outcome = found.result
        if outcome.type == "succeeded":
            return found.custom_id, HttpResponse(200, {}, bytes(outcome.message))
        error = outcome.error.error if outcome.error else {"message": f"the batch left it {outcome.type}"}
        return found.custom_id, _failure(_STATUS_OF_TYPE.get(str(error.get("type")), 500), error)

    def _url(self, rest: str) -> str:
        return anthropic_url(self._target.endpoint, f"messages/batches{rest}")


# What the providers' batch APIs have in common.

_ANSWER_SECONDS = 60


class _Created(Struct):
    id: str


class _Client:
    """One endpoint's batch routes, asked with its key."""

    def __init__(self, http: Http, target: Target, api: str) -> None:
        self._http = http
        self._target = target
        self.headers: Mapping[str, str] = key_headers(target.endpoint, api)

    async def fetch(self, url: str, body: Any = None, content_type: str = "application/json") -> HttpResponse:
        endpoint, headers = self._target.endpoint, {**self.headers, "Content-Type": content_type}
        timeout = _ANSWER_SECONDS if body is None else endpoint.timeout.total
        return await self._http.fetch(endpoint, url, headers=headers, json=body, timeout=timeout)

    def read[T](self, response: HttpResponse, kind: type[T]) -> T:
        if response.status != 200:
            raise classify(response, self._target)
        return _decoded(response.body, kind)


def _decoded[T](data: bytes, kind: type[T]) -> T:
    try:
        return json.decode(data, type=kind)
    except BAD_JSON as error:
        raise CallError(ErrorCode.SERVER, f"the batch API's answer cannot be read: {error}") from None


def _unstreamed(sent: HttpRequest) -> dict[str, Any]:
    return {name: value for name, value in sent.body.items() if name not in ("stream", "stream_options")}


def _failure(status: int, error: object) -> HttpResponse:
    return HttpResponse(status, {}, json.encode({"error": error}))
