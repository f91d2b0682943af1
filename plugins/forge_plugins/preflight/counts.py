"""Counts a request's tokens: exactly where the server can, and otherwise by estimate."""

import re
import struct
import zlib
from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING, Any

from msgspec import json
from msgspec.structs import replace

from forge import Dialect, Image, Preflight, Request, StageContext, Target
from forge.dialects import anthropic_url, native_url
from forge_plugins.discovery.probes import ProbeClient, dig, size, text

if TYPE_CHECKING:
    from tiktoken import Encoding

_ANTHROPIC_FIELDS = ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config")
_VLLM_FIELDS = ("model", "messages", "tools", "chat_template_kwargs")
_MISSING_STATUSES = (404, 405, 501)


class ServerCounts:
    """Token counts from the servers that can give one without running the model."""

    def __init__(self, context: StageContext[Preflight], timeout: float) -> None:
        self._context = context
        self._timeout = timeout
        self._missing: set[tuple[str, str]] = set()

    async def count(self, request: Request, target: Target) -> int | None:
        """None if the server cannot say. Counts the body that the dialect would send."""
        kind = target.server.kind
        if kind == "llama-router" and not (target.info and target.info.loaded):
            return None  # Asking would load the model, and push out another.
        client = ProbeClient(self._context.http, target.endpoint, self._timeout, target.api)
        if target.api == "anthropic":
            url = anthropic_url(target.endpoint, "messages/count_tokens")
            body = _only(self._body(request, target), _ANTHROPIC_FIELDS)
            return size(await self._ask(client, target, url, body), "input_tokens")
        if target.api == "openai" and kind == "vllm":
            body = _only(self._body(request, target), _VLLM_FIELDS)
            return size(
                await self._ask(client, target, native_url(target.endpoint, "tokenize"), body), "count"
            )
        if target.api == "openai" and kind in ("llama-server", "llama-router"):
            return await self._from_llama(client, request, target)
        return None

    async def _from_llama(self, client: ProbeClient, request: Request, target: Target) -> int | None:
        root = native_url(target.endpoint, "")
        body = self._body(request, target)
        counted = await self._ask(client, target, f"{root}v1/chat/completions/input_tokens", body)
        if count := size(counted, "input_tokens"):
            return count
        # Older builds count the text alone, which is a floor if there are images; they refuse the rest.
        prompt = text(await self._ask(client, target, f"{root}apply-template", body), "prompt")
        if prompt is None:
            return None
        asked = {"model": body.get("model"), "content": prompt, "add_special": True}
        tokens = dig(await self._ask(client, target, f"{root}tokenize", asked), "tokens")
        return len(tokens) if isinstance(tokens, list) else None

    def _body(self, request: Request, target: Target) -> dict[str, Any]:
        dialect: Dialect = self._context.stage(f"translation:{target.api}")
        return dialect.build(request, replace(target, endpoint=replace(target.endpoint, stream=False))).body

    async def _ask(self, client: ProbeClient, target: Target, url: str, body: dict[str, Any]) -> Any:
        if (url, target.model) in self._missing:
            return None
        answer = await client.ask(url, body)
        if answer.status in _MISSING_STATUSES:
            self._missing.add((url, target.model))
        return answer.body


def _only(body: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    return {field: body[field] for field in fields if field in body}


# Token counts that need no server.

_FRAME_TOKENS = 4
"""What a chat template puts around a message."""
_REPLY_OPENING_TOKENS = 3
_BYTES_PER_TOKEN = 4
_PIECE_CHARS = 8192
"""tiktoken's time grows with the square of an unbroken run, and a very long one makes it panic."""
_SPACE_STARTS = b"\t\n\v\f\r\x1c\x1d\x1e\x1f \xc2\xe1\xe2\xe3"
"""The first byte of each kind of space. Counting them is quicker than making the words."""
_PIECE = re.compile(r"[A-Za-z]{1,10}|[^\w\s]+|\w")


def estimate(request: Request, target: Target, encoding: Encoding | None) -> int:
    """The likely count, by `encoding` or else by length."""
    total = _REPLY_OPENING_TOKENS + _FRAME_TOKENS * len(request.messages)
    for part in _texts(request):
        total += ceil(len(_bytes(part)) / _BYTES_PER_TOKEN) if encoding is None else _encoded(part, encoding)
    images = (image for message in request.messages for image in message.images)
    return total + sum(_image_tokens(image, target) for image in images)


def count_pieces(text: str) -> int:
    """About as many as a small vocabulary makes tokens, for figures and Chinese as well as for prose."""
    return len(_PIECE.findall(text))


def fewest_tokens(text: str, above: int) -> int:
    """A floor for any tokenizer, which long runs of one character do not raise; 0 unless it is `above`.

    Tokenizers split at spaces, so a word takes a token; and a token is one of fewer than a million, so
    it cannot carry six bytes of what is left when the text is compressed.
    """
    data = _bytes(text)
    words = text.split() if len(data) - len(data.translate(None, _SPACE_STARTS)) >= above else []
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


# What an image costs in tokens, by each service's published rule.

_ASSUMED_SIZE = (1024, 1024)
_BASE_AND_TILE = {"gpt-4o-mini": (2833, 5667), "gpt-5": (70, 140), "o1": (75, 150), "o3": (75, 150)}
_USUAL_BASE_AND_TILE = (85, 170)
_CLAUDE_PIXELS_PER_TOKEN = 750
_CLAUDE_MOST_TOKENS = 1600
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def _image_tokens(image: Image, target: Target) -> int:
    """Models with no published rule are counted as gpt-4o is."""
    try:
        width, height = _dimensions(image.data) or _ASSUMED_SIZE
    except struct.error:
        width, height = _ASSUMED_SIZE
    width, height = max(width, 1), max(height, 1)
    model = target.model.rpartition("/")[2]
    if model.startswith("claude"):
        return min(ceil(width * height / _CLAUDE_PIXELS_PER_TOKEN), _CLAUDE_MOST_TOKENS)
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    tiles = ceil(width * scale / 512) * ceil(height * scale / 512)
    rules = (rule for prefix, rule in _BASE_AND_TILE.items() if model.startswith(prefix))
    base, tile = next(rules, _USUAL_BASE_AND_TILE)
    return base + tile * tiles


def _dimensions(data: bytes) -> tuple[int, ...] | None:
    if data.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", data, 16)
    if data.startswith(b"GIF8"):
        return struct.unpack_from("<HH", data, 6)
    if data.startswith(b"\xff\xd8"):
        at = 2
        for _ in range(1000):
            marker, length = struct.unpack_from(">xBH", data, at)
            if marker in _JPEG_FRAME_MARKERS:
                return struct.unpack_from(">HH", data, at + 5)[::-1]
            at += 2 + length
    return None
