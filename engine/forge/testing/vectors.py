"""The fake server's embeddings and reranking. Texts that share words have close vectors and high scores."""

import base64
import hashlib
import math
import re
import struct
from collections.abc import Sequence
from functools import lru_cache

from forge.testing.kinds.generic import Generic, Refusal
from forge.testing.script import Call, Json, count_tokens


def fake_vector(text: str, model: str = "fake", size: int = 64) -> list[float]:
    """Of unit length: the sum of a vector for each word, which differs from model to model."""
    words = [_word_vector(word, model, size) for word in _words(text) or [text]]
    total = [sum(numbers) for numbers in zip(*words, strict=True)]
    length = math.hypot(*total)
    return [number / length for number in total]


@lru_cache(4096)
def _word_vector(word: str, model: str, size: int) -> list[float]:
    return [byte - 127.5 for byte in hashlib.shake_128(f"{model} {word}".encode()).digest(size)]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


async def prepare(kind: Generic, call: Call) -> str:
    """Refuses what the real server would, and names the model that answers."""
    model = await kind.choose_model(call)
    if not call.texts or "" in call.texts:
        raise Refusal(400, "input cannot be empty")
    if window := kind.window(model):
        for text in call.texts:
            if (tokens := count_tokens(f"{call.body.get('query', '')} {text}")) > window:
                kind.check_long_text(call, tokens, window)
    return model


def usual_results(kind: Generic, call: Call, model: str) -> Sequence[object]:
    if "query" in call.body:
        wanted = set(_words(call.body["query"]))
        return [len(wanted.intersection(_words(text))) / (len(wanted) or 1) for text in call.texts]
    size = (kind.takes_dimensions and call.body.get("dimensions")) or kind.machine.dimensions
    return [fake_vector(text, model, size) for text in call.texts]


def reply(kind: Generic, call: Call, model: str, results: Sequence[object]) -> Json:
    tokens = sum(min(count_tokens(text), kind.window(model) or len(text)) for text in call.texts)
    name, usage = kind.name_in_reply(call, model), {"prompt_tokens": tokens, "total_tokens": tokens}
    if call.api == "ollama":
        return {"model": name, "embeddings": results, "prompt_eval_count": tokens}
    if "query" in call.body:
        scored: list[Json] = [{"index": index, "relevance_score": each} for index, each in enumerate(results)]
        scored.sort(key=lambda each: -each["relevance_score"])
        return {"model": name, "results": scored[: call.body.get("top_n")], "usage": usage}
    if call.body.get("encoding_format") == "base64":
        results = list(map(_base64, results))
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(results)]
    return {"object": "list", "model": name, "data": data, "usage": usage}


def _base64(vector: object) -> object:
    if not isinstance(vector, list):
        return vector
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
