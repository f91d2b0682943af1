"""A corpus's rows and their texts, kept on disk."""

import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import json

from forge import Problem, Row, UsageError

SCORE = "score"


class Hit(NamedTuple):
    row: Row
    text: str
    score: float


class Corpus:
    """A row's place counts from 0, and leaves out rows whose text is blank, which match nothing."""

    def __init__(self, pairs: Iterable[tuple[Row, Any]]) -> None:
        # A temporary file, once it outgrows its cache.
        self.db = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        weakref.finalize(self, self.db.close)
        self.db.execute("PRAGMA journal_mode = OFF")
        self.db.execute("CREATE TABLE corpus (place INTEGER PRIMARY KEY, text, row)")
        entries = ((place, *entry) for place, entry in enumerate(_checked(pairs)))
        self.size = self.db.executemany("INSERT INTO corpus VALUES (?, ?, ?)", entries).rowcount
        if self.size < 1:
            raise UsageError("the text of every row is blank")

    def select(self, query: str, *values: object) -> list[Any]:
        """From any thread."""
        with self._lock:
            return self.db.execute(query, values).fetchall()

    def texts(self, start: int, count: int) -> list[str]:
        query = "SELECT text FROM corpus WHERE place >= ? ORDER BY place LIMIT ?"
        return [text for (text,) in self.select(query, start, count)]

    def hits(self, scores: Iterable[tuple[int, float]]) -> list[Hit]:
        hits = []
        for place, score in scores:
            [(row, text)] = self.select("SELECT row, text FROM corpus WHERE place = ?", place)
            hits.append(Hit(json.decode(row), text, score))
        return hits


def _checked(pairs: Iterable[tuple[Row, Any]]) -> Iterator[tuple[str, bytes]]:
    for number, (row, text) in enumerate(pairs, 1):
        if SCORE in row:
            hint = "Rename it, or leave it out with `keep`."
            raise UsageError(
                Problem(f"it has a column '{SCORE}', which retrieve adds to each row", hint=hint)
            )
        if not isinstance(text, str):
            raise UsageError(f"row {number}: `text` must give text, not {json.encode(text).decode()[:60]}")
        if text.strip():
            yield text, json.encode(row)
