"""The store's record of one pipeline's batches, and of their results until a call takes them."""

import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forge.core.servers import HttpResponse
from forge.store.replies import Store

_KEPT_SECONDS = 31 * 86400  # Neither provider keeps results for longer.


class Batch(NamedTuple):
    name: str
    """forge's own, chosen before it is submitted."""
    id: str | None
    """The provider's. None until it is known to have arrived."""
    size: int
    created: float


class BatchItem(NamedTuple):
    name: bytes
    """Names one call: its request, its lineage, and who is asked."""
    request: bytes
    """The same without the lineage."""


class BatchTable:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._file = store.file
        self._pipeline = (store.pipeline,)

    def has_batches(self) -> bool:
        return bool(self._file.read("SELECT 1 FROM batches WHERE pipeline = ?", self._pipeline))

    def has_unfinished_batches(self) -> bool:
        """No run has since finished the job that they were submitted for."""
        query = (
            "SELECT 1 FROM batches JOIN runs USING (pipeline)"
            " WHERE pipeline = ? AND NOT finished AND started <= created"
        )
        return bool(self._file.read(query, self._pipeline))

    def items(self) -> list[tuple[bytes, bytes]]:
        """The request and the name of each call that is in a batch, in the order of submission."""
        query = (
            "SELECT request, item FROM batch_items JOIN batches ON name = batch"
            " WHERE pipeline = ? AND request IS NOT NULL ORDER BY batch_items.rowid"
        )
        return self._file.read(query, self._pipeline)

    def batch_of(self, item: bytes) -> Batch | None:
        if item in self._store.collected:
            return None
        query = "SELECT name, id, size, created FROM batch_items JOIN batches ON name = batch WHERE item = ?"
        found = self._file.read(query, (item,))
        return Batch._make(found[0]) if found else None

    def result(self, item: bytes) -> HttpResponse | None:
        found = self._file.read("SELECT status, body FROM batch_items WHERE item = ? AND status", (item,))
        return HttpResponse(found[0][0], {}, found[0][1]) if found else None

    def has_id(self, batch_id: str) -> bool:
        return bool(self._file.read("SELECT 1 FROM batches WHERE id = ?", (batch_id,)))

    def add(self, name: str, items: Sequence[BatchItem]) -> Batch:
        batch = Batch(name, None, len(items), time.time())

        def insert(db: sqlite3.Connection) -> None:
            db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", (*batch, *self._pipeline))
            added = "INSERT INTO batch_items (item, request, batch) VALUES (?, ?, ?)"
            db.executemany(added, ((*item, name) for item in items))

        self._store.flush()  # A retried item's last result must be gone first.
        self._file.write(insert)
        return batch

    def note_id(self, name: str, batch_id: str) -> None:
        self._file.execute("UPDATE batches SET id = ? WHERE name = ?", (batch_id, name))

    def note_results(self, name: str, results: Iterable[tuple[bytes, HttpResponse]]) -> None:
        """Of two results for one item, a success is kept."""
        noted = (
            "UPDATE batch_items SET status = ?, body = ? WHERE item = ? AND batch = ? AND status IS NOT 200"
        )
        rows = [(result.status, result.body, item, name) for item, result in results]
        self._file.write(lambda db: db.executemany(noted, rows))

    def note_missing(self, name: str, result: HttpResponse) -> None:
        filled = "UPDATE batch_items SET status = ?, body = ? WHERE batch = ? AND status IS NULL"
        self._file.execute(filled, (result.status, result.body, name))

    def drop_unanswered(self, name: str) -> int:
        """Gives how many of the batch's calls had no reply."""
        return self._file.execute(
            "DELETE FROM batch_items WHERE batch = ? AND status IS NOT 200", (name,)
        ).rowcount

    def forget(self, name: str) -> None:
        def delete(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM batch_items WHERE batch = ?", (name,))
            db.execute("DELETE FROM batches WHERE name = ?", (name,))

        self._file.write(delete)

    def tidy(self) -> list[Batch]:
        """Drop the batches that have nothing more to give. Gives those whose results are yet to come."""
        self._store.flush()
        left = []
        query = (
            "SELECT name, id, size, created, count(item), count(status) FROM batches"
            " LEFT JOIN batch_items ON batch = name WHERE pipeline = ? GROUP BY name"
        )
        for *fields, items, results in self._file.read(query, self._pipeline):
            batch = Batch._make(fields)
            if not items or batch.created < time.time() - _KEPT_SECONDS:
                self.forget(batch.name)
            elif results < items:
                left.append(batch)
        return left
