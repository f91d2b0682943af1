"""How a refusal by HTTP status is classified."""

import json
import time
from email.utils import formatdate

import pytest

from forge import Endpoint, HttpResponse, ModelSettings, ServerInfo, Target
from forge_plugins.dialects.openai import OpenAIDialect

TARGET = Target(Endpoint("box", "http://host"), "qwen", ModelSettings(), ServerInfo(), None)


def classify(status, body="", headers=None):
    data = body if isinstance(body, str) else json.dumps(body)
    return OpenAIDialect(None).classify(HttpResponse(status, headers or {}, data.encode()), TARGET)


def error(message="No.", **fields):
    return {"error": {"message": message, **fields}}


TABLE = {
    "OVERFLOW": [
        (400, error(code="context_length_exceeded")),
        (400, error("prompt is too long: 210000 tokens > 200000 maximum")),
        (400, error(type="exceed_context_size_error", code=400)),
        (400, {"object": "error", "message": "This model's maximum context length is 4096 tokens."}),
        (400, {"error": "the input length exceeds the context length"}),
        (400, {"error": "The model is loaded with context length of only 4096 tokens, which is not enough."}),
        (500, error("Context size has been exceeded.")),
        (413, "<html>Too large</html>"),
    ],
    "QUOTA": [
        (429, error(type="insufficient_quota")),
        (429, error(code="project_spend_limit_exceeded")),
        (429, error(code="organization_usage_limit_exceeded")),
        (429, error(details={"error_code": "enforced_spend_limit_reached"})),
        (400, error("Your credit balance is too low to access the API.")),
        (400, error("You have reached your specified API usage limits.")),
        (402, error(type="billing_error")),
    ],
    "RATE_LIMIT": [
        (429, ""),
        (429, error("Rate limit reached. Add a payment method at example.com/account/billing.")),
        (429, [error("You exceeded your current quota. Please retry in 3s.", status="RESOURCE_EXHAUSTED")]),
    ],
    "SERVER": [
        (500, ""),
        (502, "<html>"),
        (503, error("Loading model")),
        (529, error()),
        (409, ""),
        (204, ""),
    ],
    "TIMEOUT": [(408, ""), (504, "")],
    "AUTH": [(401, error()), (403, error(type="permission_error")), (400, [error("API key not valid.")])],
    "MODEL_NOT_FOUND": [
        (404, {"error": "model 'qwen' not found"}),
        (400, error(code="model_not_found")),
        (403, error("The project has no access to it", code="model_not_found")),
        (400, error("qwen is not a valid model ID")),
    ],
    "UNSUPPORTED_CONTENT": [
        (500, error("image input is not supported - hint: you may need to provide the mmproj")),
        (500, {"error": "this model is missing data required for image input"}),
        (400, error("qwen is not a multimodal model")),
        (404, error("No endpoints found that support image input")),
    ],
    "REFUSED": [(400, error(code="content_filter")), (403, error("Your input was flagged"))],
    "INVALID_REQUEST": [
        (400, error("messages: text content blocks must be non-empty")),
        (400, error("Invalid value for max_tokens")),
        (422, {"detail": [{"loc": ["body", "x"], "msg": "Field required", "input": "prompt is too long"}]}),
        (
            400,
            error("1 validation error: [{'msg': 'Field required', 'input': 'My credit balance is wrong'}]"),
        ),
        (500, {"error": "invalid JSON schema in format"}),
    ],
}


@pytest.mark.parametrize(
    ("code", "status", "body"), [(code, *case) for code in TABLE for case in TABLE[code]]
)
def test_codes(code, status, body):
    found = classify(status, body)
    assert (found.code, found.status) == (code, status)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "3"}, 3),
        ({"retry-after-ms": "250", "Retry-After": "1"}, 0.25),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": "-1"}, 0),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "soon"}, None),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert classify(429, headers=headers).retry_after == seconds


def test_retry_after_as_a_date_makes_a_402_a_rate_limit():
    found = classify(402, headers={"Retry-After": formatdate(time.time() + 3600, usegmt=True)})
    assert (found.code, found.retry_after) == ("RATE_LIMIT", pytest.approx(3600, abs=60))


def test_messages_say_what_to_fix():
    assert "check the url of endpoint 'box'" in classify(404, "404 page not found").message
    assert "url" not in classify(404, {"error": "model 'qwen' not found"}).message
    redirect = classify(308, headers={"Location": "https://host/v1?token=secret"}).message
    assert "https://host/v1" in redirect and "secret" not in redirect
    assert classify(502, "<html><title>Bad Gateway</title>…").message == "HTTP 502: a web page (Bad Gateway)"


def test_a_long_message_is_cut_between_words_so_no_part_of_a_key_is_left():
    message = classify(401, error("\x1b[31mbad\n" + "word " * 75 + "sk-" + "k" * 60 + " more" * 9000)).message
    assert len(message) < 420 and message.isprintable() and "sk-" not in message
