"""What the providers' batch APIs have in common."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, json

from forge import CallError, ErrorCode, Http, HttpRequest, HttpResponse, Target
from forge_plugins.dialects.addresses import key_headers
from forge_plugins.dialects.failures import BAD_JSON, classify

_ANSWER_SECONDS = 60


class Created(Struct):
    id: str


class ProviderBatches:
    price_share = 0.5

    def __init__(self, http: Http, target: Target, api: str) -> None:
        self._http = http
        self._target = target
        self.headers: Mapping[str, str] = key_headers(target.endpoint, api)

    async def _fetch(
        self, url: str, body: Any = None, content_type: str = "application/json"
    ) -> HttpResponse:
        endpoint, headers = self._target.endpoint, {**self.headers, "Content-Type": content_type}
        timeout = _ANSWER_SECONDS if body is None else endpoint.timeout.total
        return await self._http.fetch(endpoint, url, headers=headers, json=body, timeout=timeout)

    def _read[T](self, response: HttpResponse, kind: type[T]) -> T:
        if response.status != 200:
            raise classify(response, self._target)
        return decoded(response.body, kind)


def decoded[T](data: bytes, kind: type[T]) -> T:
    try:
        return json.decode(data, type=kind)
    except BAD_JSON as error:
        raise CallError(ErrorCode.SERVER, f"the batch API's answer cannot be read: {error}") from None


def unstreamed(sent: HttpRequest) -> dict[str, Any]:
    return {name: value for name, value in sent.body.items() if name not in ("stream", "stream_options")}


def failure(status: int, error: object) -> HttpResponse:
    return HttpResponse(status, {}, json.encode({"error": error}))
