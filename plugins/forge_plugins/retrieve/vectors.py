"""An exact search by cosine, over one matrix of 32-bit floats for each model."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from copy import copy
from statistics import mode
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forge import CallError, Embedder, ErrorCode, Row, StepContext
from forge_plugins.retrieve.corpus import Corpus, Hit

_TEXTS_AT_ONCE = 1024
"""Enough for several requests side by side. Only so many vectors are ever Python lists."""
_DECIMALS = 6
_SECONDS_A_FAULT_HOLDS = 30
"""Not for ever, since a gateway keeps an index from request to request."""


class VectorIndexes:
    """Those of one corpus. Vectors of two models never meet."""

    def __init__(self, pairs: Iterable[tuple[Row, Any]]) -> None:
        self._corpus = Corpus(pairs)
        self._indexes: dict[bytes, VectorIndex] = {}

    def of(self, model: bytes) -> VectorIndex:
        if model not in self._indexes:
            self._indexes[model] = VectorIndex(self._corpus)
        return self._indexes[model]


class VectorIndex:
    """The first row that searches it has the corpus embedded, and the others wait."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._matrix: NDArray[np.float32] = np.empty((0, 0), np.float32)
        self._filled = 0
        self._fault: CallError | None = None
        self._retry_at = 0.0
        self._lock = asyncio.Lock()

    async def search(self, context: StepContext, embed: Embedder, query: str, top: int) -> list[Hit]:
        if self._filled < self._corpus.size:
            async with self._lock:
                await self._fill(context, embed)
        vectors = await embed(context, [query])
        async with self._lock:
            hits: list[Hit] = await context.call(self._best, vectors=vectors, top=top)
        return hits

    async def _fill(self, context: StepContext, embed: Embedder) -> None:
        if self._fault is not None and time.monotonic() < self._retry_at:
            raise copy(self._fault)
        while self._filled < self._corpus.size:
            texts = await context.call(self._corpus.texts, start=self._filled, count=_TEXTS_AT_ONCE)
            try:
                vectors = await embed(context, texts)
            except CallError as error:
                if error.code not in (ErrorCode.BUDGET, ErrorCode.ABORTED):
                    error.message = f"cannot embed the corpus: {error.message}"
                    self._fault = copy(error)  # Each later row would only pay to meet it again.
                    self._retry_at = time.monotonic() + _SECONDS_A_FAULT_HOLDS
                raise
            await context.call(self._put, start=self._filled, vectors=vectors)
            self._filled += len(texts)

    def _put(self, start: int, vectors: Sequence[list[float]]) -> None:
        if start == 0:
            self._matrix = np.empty((self._corpus.size, mode(map(len, vectors))), np.float32)
        self._matrix[start : start + len(vectors)] = self._of_unit_length(vectors)

    def _best(self, vectors: Sequence[list[float]], top: int) -> list[Hit]:
        # Unlike a matrix product, einsum sums every row alike, so equal texts get equal scores.
        scores = np.einsum("ij,j->i", self._matrix, self._of_unit_length(vectors)[0])
        scores = scores.astype(np.float64).round(_DECIMALS)
        beaten = max(0, len(scores) - top)
        places = np.flatnonzero(scores >= np.partition(scores, beaten)[beaten])
        places = places[np.argsort(-scores[places], kind="stable")[:top]]
        return self._corpus.hits(zip(places.tolist(), scores[places].tolist(), strict=True))

    def _of_unit_length(self, vectors: Sequence[list[float]]) -> NDArray[np.float32]:
        # A run stops if a model's vectors differ in size. In a plan, those that are made up may.
        size = self._matrix.shape[1]
        block = np.array(
            [each if len(each) == size else np.resize(each, size) for each in vectors], np.float32
        )
        lengths = np.linalg.norm(block, axis=1, keepdims=True)
        block /= np.where(lengths > 0, lengths, 1)
        return block
