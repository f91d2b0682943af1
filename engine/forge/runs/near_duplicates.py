"""Keeps each vector that is not close to one kept before it. The same vectors always give the same choice."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray
from usearch.index import Index, Matches

from forge.templating.values import shown

Vectors = NDArray[np.float32]

COMPARED_EXACTLY = 10_000
"""So many of the kept vectors are compared with every later one. The rest are searched through an index."""
_BLOCK = 256
_CANDIDATES = 8
_ROUNDING = 1e-6
"""In 32 bits, a vector's cosine with itself may fall this short of 1."""
_INDEX_ERROR = 0.1
"""The index holds 8 bits of each number, so it only proposes, and the vector on disk decides."""
_NUMBERS = frozenset((int, float))


class NearDuplicates:
    def __init__(self, similar: float) -> None:
        self._least = similar - _ROUNDING
        self._first: Vectors = np.empty((0, 0), np.float32)
        self._first_count = 0
        self._index: Index | None = None
        self._indexed = tempfile.TemporaryFile()  # noqa: SIM115

    def checked(self, value: Any) -> Vectors:
        """`value` at length 1. Raises ValueError unless it can be compared with those before."""
        if type(value) is not list or not value or not _NUMBERS.issuperset(map(type, value)):
            raise ValueError(f"`similar` needs a vector, as an embed step gives, not {shown(value)}")
        if not self._first.size:
            self._first = np.empty((COMPARED_EXACTLY, len(value)), np.float32)
        if len(value) != (size := self._first.shape[1]):
            raise ValueError(f"this vector has {len(value):,} numbers, and those before it have {size:,}")
        try:
            vector = np.array(value, np.float64)
        except OverflowError:
            raise ValueError("this vector holds a number that is too large") from None
        if not (largest := np.abs(vector).max()):
            raise ValueError("this vector is all zeros, so it has no direction")
        vector /= largest
        unit: Vectors = (vector / np.linalg.norm(vector)).astype(np.float32)
        return unit

    def judged[T](self, things: Iterable[tuple[T, Vectors | None]]) -> Iterator[tuple[T, bool]]:
        """Each thing, and whether it is kept. One without a vector is."""
        for block in batched(things, _BLOCK, strict=False):
            vectors = [vector for _, vector in block if vector is not None]
            verdicts = iter(self._add(np.stack(vectors)) if vectors else ())
            for thing, vector in block:
                yield thing, vector is None or next(verdicts)

    def _add(self, block: Vectors) -> list[bool]:
        is_kept = (block @ self._first[: self._first_count].T).max(axis=1, initial=-1) < self._least
        if self._index is not None and len(rest := block[is_kept]):
            found = self._index.search(rest, _CANDIDATES)  # On every core, since a search changes nothing.
            matches = [found] if isinstance(found, Matches) else found
            for place, candidates in zip(np.flatnonzero(is_kept), matches, strict=True):
                is_kept[place] = not self._is_among(candidates, block[place])
        is_close = np.tril(block @ block.T >= self._least, -1)
        for place in np.flatnonzero(is_kept & is_close.any(axis=1)):
            is_kept[place] = not (is_close[place] & is_kept).any()
        self._keep(block[is_kept])
        verdicts: list[bool] = is_kept.tolist()
        return verdicts

    def _is_among(self, found: Matches, vector: Vectors) -> bool:
        for key in found.keys[found.distances <= 1 - self._least + _INDEX_ERROR]:
            self._indexed.seek(int(key) * vector.nbytes)
            if np.frombuffer(self._indexed.read(vector.nbytes), np.float32) @ vector >= self._least:
                return True
        return False

    def _keep(self, vectors: Vectors) -> None:
        first, rest = np.split(vectors, [COMPARED_EXACTLY - self._first_count])
        self._first[self._first_count : self._first_count + len(first)] = first
        self._first_count += len(first)
        if not len(rest):
            return
        if self._index is None:
            self._index = Index(
                ndim=rest.shape[1],
                metric="cos",
                dtype="i8",
                connectivity=32,
                expansion_add=64,
                expansion_search=96,
            )
        start = len(self._index)
        self._indexed.seek(start * rest[0].nbytes)
        self._indexed.write(rest.tobytes())
        # With more threads, the graph would depend on their timing, and a resumed run could keep other rows.
        self._index.add(np.arange(start, start + len(rest)), rest, threads=1)

    def close(self) -> None:
        self._indexed.close()
