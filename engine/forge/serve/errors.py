"""Failures as responses, in the shape of the protocol that was asked. Handlers just raise."""

import logging
import math
from typing import Any

import msgspec
from aiohttp import web

from forge.core.errors import CallError, ErrorCode, UsageError
from forge.serve.host import HOST

log = logging.getLogger("forge")

_STATUSES = {
    ErrorCode.TIMEOUT: 504,
    ErrorCode.RATE_LIMIT: 429,
    ErrorCode.QUOTA: 429,
    ErrorCode.BUDGET: 429,
    ErrorCode.MODEL_NOT_FOUND: 404,
    ErrorCode.OVERFLOW: 400,
    ErrorCode.INVALID_REQUEST: 400,
    ErrorCode.UNSUPPORTED_CONTENT: 400,
    ErrorCode.TEMPLATE: 422,
    ErrorCode.STEP: 422,
    ErrorCode.ABORTED: 503,
}
"""The rest are 502. That includes AUTH: the key that was refused is the gateway's, not the caller's."""
_OPENAI_CODES = {
    ErrorCode.OVERFLOW: "context_length_exceeded",
    ErrorCode.RATE_LIMIT: "rate_limit_exceeded",
    ErrorCode.QUOTA: "insufficient_quota",
}
_WORTH_RETRYING = (
    ErrorCode.TRANSPORT,
    ErrorCode.TIMEOUT,
    ErrorCode.SERVER,
    ErrorCode.RATE_LIMIT,
    ErrorCode.STREAM_CLOSED,
    ErrorCode.ABORTED,
)
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


class HttpError(Exception):
    """A failure with its own status. `param` names the request's field that is to blame."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.headers = headers or {}
        self.details = details
        """For Anthropic's shape, which has no `code`."""


def error_response(request: web.Request, error: Exception) -> web.Response:
    failure = _http_error(request, error)
    body = msgspec.json.encode(error_body(request, failure))
    return web.Response(
        body=body, status=failure.status, headers=failure.headers, content_type="application/json"
    )


def error_body(request: web.Request, error: Exception) -> dict[str, Any]:
    """Also the last event of a stream that fails after it began."""
    failure = _http_error(request, error)
    status, message = failure.status, request.app[HOST].scrub(failure.message)
    message = message.encode(errors="backslashreplace").decode()  # It may quote bytes that were not UTF-8.
    if request.path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        details = {"details": failure.details} if failure.details else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": failure.param, "code": failure.code}}


def _http_error(request: web.Request, error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case CallError():
            return _failed_call(error)
        case UsageError() | msgspec.DecodeError():
            return HttpError(400, str(error))
        case web.HTTPNotFound() if request.match_info.http_exception:
            return HttpError(404, f"there is nothing at {request.path}")
        case web.HTTPException():
            kept = {name: error.headers[name] for name in ("Allow", "Retry-After") if name in error.headers}
            return HttpError(error.status, error.text or error.reason, headers=kept)
    log.error("%s %s crashed", request.method, request.path, exc_info=error)
    return HttpError(500, "forge or a plugin crashed; the gateway's log has the cause")


def _failed_call(error: CallError) -> HttpError:
    status = 503 if error.status in (503, 529) else _STATUSES.get(error.code, 502)
    headers = {"x-forge-error": error.code.value}
    if error.code not in _WORTH_RETRYING:
        headers["x-should-retry"] = "false"  # Both official clients obey it.
    elif error.retry_after is not None and math.isfinite(error.retry_after):
        headers["Retry-After"] = str(math.ceil(error.retry_after))
    code = _OPENAI_CODES.get(error.code, error.code.value.lower())
    return HttpError(status, error.message, code=code, headers=headers)
