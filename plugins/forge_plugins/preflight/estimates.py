"""Token counts that need no server."""

import zlib
from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING

from msgspec import json

from forge import Request, Target
from forge_plugins.preflight.images import image_tokens

if TYPE_CHECKING:
    from tiktoken import Encoding

_FRAME_TOKENS = 4
"""What a chat template puts around a message."""
_REPLY_OPENING_TOKENS = 3
_BYTES_PER_TOKEN = 4
_PIECE_CHARS = 8192
"""tiktoken's time grows with the square of an unbroken run, and a very long one makes it panic."""


def estimate(request: Request, target: Target, encoding: Encoding | None) -> int:
    """The likely count, by `encoding` or else by length."""
    total = _REPLY_OPENING_TOKENS + _FRAME_TOKENS * len(request.messages)
    for text in _texts(request):
        total += ceil(len(_bytes(text)) / _BYTES_PER_TOKEN) if encoding is None else _encoded(text, encoding)
    images = (image for message in request.messages for image in message.images)
    return total + sum(image_tokens(image, target) for image in images)


def fewest_tokens(text: str, above: int) -> int:
    """A floor for any tokenizer, which long runs of one character do not raise; 0 unless it is `above`.

    Tokenizers split at spaces, so a word takes a token; and a token is one of fewer than a million, so
    it cannot carry six bytes of what is left when the text is compressed.
    """
    words, data = text.split(), _bytes(text)
    by_words = sum(word[0].isalnum() for word in words) * 9 // 10 if len(words) > above else 0
    by_entropy = len(zlib.compress(data)) // 6 - 16 if len(data) // 6 > above else 0
    return floor if (floor := max(by_words, by_entropy)) > above else 0


def fewest_input_tokens(request: Request, above: int) -> int:
    """Leaves out tools and images, which a server may render in its own way."""
    return fewest_tokens("\n".join(message.content for message in request.messages), above)


def _texts(request: Request) -> Iterator[str]:
    for message in request.messages:
        yield message.content
        for call in message.tool_calls:
            yield f"{call.name} {call.arguments}"
    if request.tools:
        yield json.encode(request.tools).decode()


def _encoded(text: str, encoding: Encoding) -> int:
    total = start = 0
    while start < len(text):
        end = start + _PIECE_CHARS
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        total += len(encoding.encode_ordinary(text[start:end]))
        start = end
    return total


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
