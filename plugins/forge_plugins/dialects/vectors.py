"""Embeddings in OpenAI's form and in Ollama's, and reranking in the form of Cohere and Jina."""

import binascii
from collections.abc import Callable
from math import nan
from typing import Any

from msgspec import Struct, json

from forge import CallError, ErrorCode, HttpRequest, Reply, Request, Target, Usage
from forge.dialects import BAD_JSON, key_headers, native_url, not_a_reply, packed

_Numbers = list[float | None]
"""llama.cpp writes null for what is not a number."""


def openai_request(request: Request, target: Target, url_of: Callable[[Target, str], str]) -> HttpRequest:
    if target.server.kind == "ollama":
        return ollama_request(request, target)  # Its /v1/embeddings cuts a long text, whatever it is told.
    body: dict[str, Any] = {"model": target.model}
    if request.purpose == "rerank":
        route, texts = "rerank", request.texts
        body |= {"query": request.messages[0].content, "documents": texts, "top_n": len(texts)}
    else:
        route = "embeddings"
        size = _dimensions(request, "output_dimension" if target.server.kind == "mistral" else "dimensions")
        body |= {"input": request.texts, "encoding_format": "base64", **size}
    return HttpRequest(url_of(target, route), key_headers(target.endpoint, "openai"), body, False)


def ollama_request(request: Request, target: Target) -> HttpRequest:
    if request.purpose == "rerank":
        raise CallError(ErrorCode.MODEL_NOT_FOUND, "Ollama has no route for reranking")
    body = {"model": target.model, "input": request.texts, "truncate": False, **_dimensions(request)}
    if window := target.settings.context_window:
        body["options"] = {"num_ctx": window}
    endpoint = target.endpoint
    return HttpRequest(native_url(endpoint, "api/embed"), key_headers(endpoint, "ollama"), body, False)


def _dimensions(request: Request, name: str = "dimensions") -> dict[str, Any]:
    return {name: request.dimensions} if request.dimensions else {}


class _Item(Struct, gc=False):
    index: int | None = None
    embedding: str | _Numbers | None = None
    relevance_score: float | None = None

    def vector(self) -> bytes:
        if isinstance(self.embedding, str):
            return binascii.a2b_base64(self.embedding, strict_mode=True)
        if self.embedding is None and self.relevance_score is None:
            raise ValueError
        return _vector([self.relevance_score] if self.embedding is None else self.embedding)


class _Usage(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Body(Struct):
    model: str | None = None
    data: list[_Item] | None = None
    results: list[_Item] | None = None
    usage: _Usage | None = None
    embeddings: list[_Numbers] | None = None
    prompt_eval_count: int | None = None


_decode = json.Decoder(_Body).decode


def read_vectors(payload: bytes) -> Reply:
    try:
        body = _decode(payload)
        if body.embeddings is not None:
            vectors = tuple(map(_vector, body.embeddings))
        elif items := body.data or body.results:
            vectors = tuple(item.vector() for item in _in_order(items))
        else:
            raise not_a_reply(payload)
    except (*BAD_JSON, ValueError):
        raise not_a_reply(payload) from None
    counts = body.usage or _Usage()
    tokens = body.prompt_eval_count or counts.prompt_tokens or counts.total_tokens
    return Reply("", "stop", Usage(tokens, 0) if tokens else None, model=body.model or "", vectors=vectors)


def _in_order(items: list[_Item]) -> list[_Item]:
    """Gemini leaves out an index of 0. Rerankers sort by score, so only an index places their results."""
    if all(item.index is None and item.embedding is not None for item in items):
        return items
    items = sorted(items, key=lambda item: item.index or 0)
    if [item.index or 0 for item in items] != list(range(len(items))):
        raise CallError(ErrorCode.INVALID_OUTPUT, "the reply's indexes do not name each text once")
    return items


def _vector(numbers: _Numbers) -> bytes:
    return packed([nan if each is None else each for each in numbers])
