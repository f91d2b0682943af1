"""Public helpers for writing a dialect. The built-in dialects are made of them."""

from forge.dialects.addresses import anthropic_url, api_url, is_azure, key_headers, native_url
from forge.dialects.decoding import Blocks, FinishReasons, JsonTranslator, PartialReply
from forge.dialects.failures import BAD_JSON, classify, error_in_reply
from forge.dialects.framing import Framing, Lines, ServerSentEvents, WholeBody

__all__ = [
    "BAD_JSON",
    "Blocks",
    "FinishReasons",
    "Framing",
    "JsonTranslator",
    "Lines",
    "PartialReply",
    "ServerSentEvents",
    "WholeBody",
    "anthropic_url",
    "api_url",
    "classify",
    "error_in_reply",
    "is_azure",
    "key_headers",
    "native_url",
]
