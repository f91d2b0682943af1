"""Public helpers for writing a dialect. The built-in dialects are made of them."""

from forge.core.text import common_length
from forge.core.vectors import packed
from forge.dialects.decoding import Blocks, JsonTranslator, PartialReply
from forge.dialects.failures import BAD_JSON, classify, error_in_reply, not_a_reply
from forge.dialects.framing import Framing, Lines, ServerSentEvents, WholeBody
from forge.dialects.requests import anthropic_url, api_url, fields_set, is_azure, key_headers, native_url

__all__ = [
    "BAD_JSON",
    "Blocks",
    "Framing",
    "JsonTranslator",
    "Lines",
    "PartialReply",
    "ServerSentEvents",
    "WholeBody",
    "anthropic_url",
    "api_url",
    "classify",
    "common_length",
    "error_in_reply",
    "fields_set",
    "is_azure",
    "key_headers",
    "native_url",
    "not_a_reply",
    "packed",
]
