"""Turns a server's complaint into an error code and a short message."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any

from msgspec import DecodeError, json

from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpResponse, Target

BAD_JSON = (DecodeError, UnicodeError, RecursionError)

_MESSAGE_CHARS = 400
_SEARCHED_CHARS = 4000
_DEEPEST_WRAPPING = 6

# Patterns are compiled on first use, so a run with no failure does not pay for them.
_QUOTA = (
    r"insufficient[_ ](quota|credits?|balance|funds)|credit[_ ]balance|spend(ing)?[_ ]limit|billing_"
    r"|usage[_ ]limit|out of credits?|budget[_ ](has been )?exceeded|exceeded your current quota"
)
_PASSING_QUOTA = r"resource_exhausted|retry in|per.?minute"
_ABOVE_THE_RATE = r"request too large for .{0,200}tokens per"
"""One request needs more than the account's whole allowance, so no wait would help."""
_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|(prompt|input) is too long|request_too_large"
    r"|maximum (context|model|prompt) length|input token count.{0,40}exceeds|context.?(window.?)?overflow"
    r"|(exceed|greater than|larger than|longer than|overflows).{0,60}context[ _](length|size|window|limit)"
    r"|context[ _](length|size|window).{0,60}(exceed|not enough|too small)|reached context length"
    r"|input.{0,30} too large to process|maximum input length|must have less than \d+ tokens"
)
_SHARED_WINDOW = "context size has been exceeded"
"""llama.cpp says this to every active call when together they fill its window."""
_UNSUPPORTED_CONTENT = (
    r"(image|vision|multi-?modal).{0,60}(not |un|only )supported|not a multi-?modal model|mmproj"
    r"|(not support|n't support|that support).{0,30}(image|vision|multi-?modal)|required for image input"
)
_NO_MODEL = (
    r"model_not_found|deploymentnotfound|(unknown|invalid|no such) model\b|not a valid model|no models loaded"
    r"|\bmodel:? (\S+ )?(was |is )?(not found|does not exist)|does not support (embeddings|reranking)"
)
_BAD_KEY = (
    r"invalid_api_key|api_key_invalid|authentication_error|api key (not valid|expired)|incorrect api key"
)
_FILTERED = r"content_filter|content_policy_violation|flagged"
_CALLERS_FAULT = (
    r"json schema conversion failed|invalid json schema|(parse|initialize) (grammar|samplers)"
    r"|requires --jinja|jinja exception|failed to (load|process|decode) image|image: unknown format"
    r"|vocabulary required for format|only supported in v1/responses"
)
_MODELS_FAULT = ("tool_use_failed", "json_validate_failed")
"""Groq's codes for a reply that it could not parse. It sends them as a 400."""
_ECHO = r", 'input': |input_value="  # Pydantic's validation errors quote the request.
_STATUS_OF_TYPE = (
    ("rate_limit|too_many_requests", 429),
    ("overloaded|unavailable", 503),
    ("permission_error", 403),
    ("not_found_error", 404),
    ("invalid_request|badrequest", 400),
)


def classify(response: HttpResponse, target: Target) -> CallError:
    status, headers = response.status, {name.lower(): value for name, value in response.headers.items()}
    if 300 <= status < 400:
        place = excerpt(headers.get("location", "nowhere").partition("?")[0])
        message = f"HTTP {status}: redirected to {place}; forge follows no redirect, so correct the url"
        return CallError(ErrorCode.MODEL_NOT_FOUND, message, status=status)
    complaint = _Complaint(response.body)
    wait = retry_after(headers)
    wait = complaint.retry_delay if wait is None else wait
    message = f"HTTP {status}: {complaint.message}"
    if status in (404, 405) and target.model not in message and not re.search(_NO_MODEL, complaint.searched):
        message += f"; check the url of endpoint '{target.endpoint.id}' and the model's name"
    error = complaint.error(message, status, wait)
    error.should_retry = {"true": True, "false": False}.get(
        headers.get("x-should-retry", ""), error.should_retry
    )
    return error


def error_in_reply(payload: bytes) -> CallError:
    """For an error that came under a 200."""
    complaint = _Complaint(payload)
    if "unexpected endpoint" in complaint.searched:  # LM Studio's 404.
        return CallError(ErrorCode.MODEL_NOT_FOUND, f"{complaint.message}; check the endpoint's url")
    implied = (status for words, status in _STATUS_OF_TYPE if re.search(words, complaint.searched))
    status = complaint.status or next(implied, None)
    return complaint.error(complaint.message, status, complaint.retry_delay)


def not_a_reply(payload: bytes) -> CallError:
    complaint = _Complaint(payload)
    if complaint.is_error:
        return error_in_reply(payload)
    return CallError(ErrorCode.SERVER, f"the server sent no model reply but: {complaint.message}")


def excerpt(text: str) -> str:
    """One short printable line. It ends at a space, so that no key is cut and so escapes scrubbing."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[:_SEARCHED_CHARS]).split())
    if len(line) <= _MESSAGE_CHARS:
        return line
    return re.sub(r"[\w.+/=~-]*$", "", line[:_MESSAGE_CHARS]).rstrip() + " …"


def _code(status: int, text: str, wait: float | None) -> ErrorCode:
    if status in (401, 407):
        return ErrorCode.AUTH
    if status == 402:
        return ErrorCode.QUOTA if wait is None else ErrorCode.RATE_LIMIT
    if re.search(_QUOTA, text) and not re.search(_PASSING_QUOTA, text):
        return ErrorCode.QUOTA
    if status in (413, 429) and re.search(_ABOVE_THE_RATE, text):
        return ErrorCode.OVERFLOW
    if status == 429:
        return ErrorCode.RATE_LIMIT
    if status == 413:
        return ErrorCode.RATE_LIMIT if "rate_limit" in text else ErrorCode.OVERFLOW
    # A gateway's 502 to 504 speaks of its own upstream, whatever its words.
    if status <= 501:
        for words, code in (
            (_OVERFLOW, ErrorCode.OVERFLOW),
            (_UNSUPPORTED_CONTENT, ErrorCode.UNSUPPORTED_CONTENT),
            (_NO_MODEL, ErrorCode.MODEL_NOT_FOUND),
            (_CALLERS_FAULT, ErrorCode.INVALID_REQUEST),
        ):
            if re.search(words, text):
                return code
    if status in (408, 504):
        return ErrorCode.TIMEOUT
    if status in (409, 425) or not 400 <= status < 500:
        return ErrorCode.SERVER
    if re.search(_FILTERED, text):
        return ErrorCode.REFUSED
    if status == 403 or re.search(_BAD_KEY, text):
        return ErrorCode.AUTH
    return ErrorCode.MODEL_NOT_FOUND if status in (404, 405, 410) else ErrorCode.INVALID_REQUEST


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(0.0, seconds)
    if "retry-after" not in headers:
        return None
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(headers["retry-after"])
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except ValueError, OverflowError:
        return None


class _Complaint:
    """An error body, unwrapped. Echoes of the request are left out, so a prompt's words decide nothing."""

    def __init__(self, body: bytes) -> None:
        self.status: int | None = None
        self.is_error = False
        self.retry_delay: float | None = None
        self._is_daily_limit = False
        self._labels: list[str] = []
        text = self._unwrap(body.decode("utf-8-sig", errors="replace"), 0)
        text = re.split(_ECHO, text[:_SEARCHED_CHARS], maxsplit=1)[0]
        self.message = excerpt(text) or "an empty body"
        self.searched = " ".join([*self._labels, text]).lower()

    def error(self, message: str, status: int | None, wait: float | None) -> CallError:
        if any(label in self._labels for label in _MODELS_FAULT):
            return CallError(ErrorCode.INVALID_OUTPUT, message, status=status, should_retry=True)
        if self._is_daily_limit:  # It comes with a delay of seconds all the same.
            return CallError(ErrorCode.QUOTA, message, status=status)
        code, is_shared = _code(status or 500, self.searched, wait), _SHARED_WINDOW in self.searched
        return CallError(code, message, status=status, retry_after=wait, shared_window=is_shared)

    def _note_google_detail(self, detail: dict[str, Any]) -> None:
        if delay := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s", str(detail.get("retryDelay"))):
            self.retry_delay = float(delay[1])
        violations = detail.get("violations")
        for each in violations if isinstance(violations, list) else ():
            self._is_daily_limit |= isinstance(each, dict) and "PerDay" in str(each.get("quotaId"))

    def _unwrap(self, value: Any, depth: int) -> str:
        if depth > _DEEPEST_WRAPPING or value is None:
            return ""
        if isinstance(value, list):
            return "; ".join(self._unwrap(item, depth + 1) for item in value[:5])
        if isinstance(value, dict):
            return self._unwrap_object(value, depth)
        text = str(value).strip()
        if text.startswith("<") and (not depth or re.match(r"<(!doctype|html)", text, re.IGNORECASE)):
            title = re.search(r"<title>([^<]*)", text[:_SEARCHED_CHARS], re.IGNORECASE)
            return f"a web page ({title[1].strip()})" if title else "a web page"
        try:
            return (text.startswith(("{", "[")) and self._unwrap(json.decode(text), depth + 1)) or text
        except BAD_JSON:
            return text

    def _unwrap_object(self, fields: dict[str, Any], depth: int) -> str:
        self.is_error |= bool(fields.get("error")) or fields.get("object") == "error"
        for key in ("code", "type", "status"):
            label = fields.get(key)
            if isinstance(label, str | int) and re.fullmatch(r"[45]\d\d", str(label)):
                self.status = self.status or int(label)
            elif isinstance(label, str):
                self._labels.append(label[:100])
        if isinstance(details := fields.get("details"), dict):
            self._labels.append(str(details.get("error_code"))[:100])
        for detail in details if isinstance(details, list) else ():
            if isinstance(detail, dict):
                self._note_google_detail(detail)
        parts = (fields.get(key) for key in ("error", "message", "detail", "msg"))
        text = ": ".join(filter(None, (self._unwrap(part, depth + 1) for part in parts)))
        if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter.
            text = f"{text}: {self._unwrap(metadata['raw'], depth + 1)}"
        place = fields.get("param") or fields.get("loc")
        place = ".".join(map(str, place[:8])) if isinstance(place, list) else place
        return f"{place}: {text}" if isinstance(place, str) and place not in text else text
