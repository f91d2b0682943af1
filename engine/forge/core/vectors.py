"""Requests to embed and to rerank, and the form of what they give: little-endian 32-bit floats."""

import sys
from array import array
from collections.abc import Iterable

from forge.core.chat import Message, Request

_BYTES_PER_NUMBER = 4


def embed_request(texts: Iterable[str], dimensions: int | None = None) -> Request:
    messages = tuple([Message("user", text) for text in texts])
    return Request(messages, max_tokens=0, purpose="embed", dimensions=dimensions)


def rerank_request(query: str, documents: Iterable[str]) -> Request:
    messages = (Message("system", query), *(Message("user", each) for each in documents))
    return Request(messages, max_tokens=0, purpose="rerank")


def packed(numbers: Iterable[float]) -> bytes:
    """Numbers in the form of `Reply.vectors`."""
    return _little_endian(array("f", numbers)).tobytes()


def unpacked(vector: bytes) -> list[float]:
    return _little_endian(array("f", vector)).tolist()


def size_of(vector: bytes) -> int:
    return len(vector) // _BYTES_PER_NUMBER


def is_whole(vector: bytes) -> bool:
    return bool(vector) and not len(vector) % _BYTES_PER_NUMBER


def _little_endian(numbers: array[float]) -> array[float]:
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers
