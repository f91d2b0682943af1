"""The store's record of one pipeline's batches, and of their results until a call takes them."""

import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forge.call.recall import digest
from forge.call.store import Store
from forge.call.store_file import create_private
from forge.core.servers import HttpResponse

_KEPT_SECONDS = 31 * 86400  # Neither provider keeps results for longer.


class Batch(NamedTuple):
    name: str
    """forge's own, chosen before it is submitted."""
    id: str | None
    """The provider's. None until it is known to have arrived."""
    size: int
    created: float


class Book:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._db = store.db
        self._lock: sqlite3.Connection | None = None

    def try_lock(self) -> bool:
        """One run at a time tends a pipeline's batches. A killed run's lock goes with it."""
        file = self._store.path.with_name(f"batches-{digest(self._store.pipeline).hex()[:12]}.lock")
        with self._store.reporting("lock"):
            create_private(file)
            self._lock = self._lock or sqlite3.connect(file, timeout=0, isolation_level=None)
            try:
                self._lock.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                return False
        return True

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def has_batches(self) -> bool:
        found = self._db.execute("SELECT 1 FROM batches WHERE pipeline = ?", (self._store.pipeline,))
        return bool(found.fetchall())

    def has_unfinished_batches(self) -> bool:
        """No run has since finished the job that they were submitted for."""
        found = self._db.execute(
            "SELECT 1 FROM batches JOIN runs USING (pipeline)"
            " WHERE pipeline = ? AND NOT finished AND started <= created",
            (self._store.pipeline,),
        )
        return bool(found.fetchall())

    def batch_of(self, item: bytes) -> Batch | None:
        if item in self._store.collected:
            return None
        query = "SELECT name, id, size, created FROM batch_items JOIN batches ON name = batch WHERE item = ?"
        found = self._db.execute(query, (item,)).fetchone()
        return Batch._make(found) if found else None

    def result(self, item: bytes) -> HttpResponse | None:
        query = "SELECT status, body FROM batch_items WHERE item = ? AND status"
        found = self._db.execute(query, (item,)).fetchone()
        return HttpResponse(found[0], {}, found[1]) if found else None

    def has_id(self, batch_id: str) -> bool:
        return self._db.execute("SELECT 1 FROM batches WHERE id = ?", (batch_id,)).fetchone() is not None

    def add(self, name: str, items: Sequence[bytes]) -> Batch:
        batch = Batch(name, None, len(items), time.time())
        self._store.flush()  # A retried item's last result must be gone first.
        with self._store.transaction():
            self._db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", (*batch, self._store.pipeline))
            added = "INSERT INTO batch_items (item, batch) VALUES (?, ?)"
            self._db.executemany(added, ((item, name) for item in items))
        return batch

    def note_id(self, name: str, batch_id: str) -> None:
        with self._store.transaction():
            self._db.execute("UPDATE batches SET id = ? WHERE name = ?", (batch_id, name))

    def note_results(self, name: str, results: Iterable[tuple[bytes, HttpResponse]]) -> None:
        """Of two results for one item, a success is kept."""
        with self._store.transaction():
            self._db.executemany(
                "UPDATE batch_items SET status = ?, body = ?"
                " WHERE item = ? AND batch = ? AND status IS NOT 200",
                ((result.status, result.body, item, name) for item, result in results),
            )

    def note_missing(self, name: str, result: HttpResponse) -> None:
        with self._store.transaction():
            filled = "UPDATE batch_items SET status = ?, body = ? WHERE batch = ? AND status IS NULL"
            self._db.execute(filled, (result.status, result.body, name))

    def drop_unanswered(self, name: str) -> int:
        """Gives how many of the batch's calls had no reply."""
        with self._store.transaction():
            dropped = "DELETE FROM batch_items WHERE batch = ? AND status IS NOT 200"
            return self._db.execute(dropped, (name,)).rowcount

    def forget(self, name: str) -> None:
        with self._store.transaction():
            self._db.execute("DELETE FROM batch_items WHERE batch = ?", (name,))
            self._db.execute("DELETE FROM batches WHERE name = ?", (name,))

    def tidy(self) -> list[Batch]:
        """Drop the batches that have nothing more to give. Gives those whose results are yet to come."""
        self._store.flush()
        left = []
        batches = self._db.execute(
            "SELECT name, id, size, created, count(item), count(status) FROM batches"
            " LEFT JOIN batch_items ON batch = name WHERE pipeline = ? GROUP BY name",
            (self._store.pipeline,),
        )
        for *fields, items, results in batches.fetchall():
            batch = Batch._make(fields)
            if not items or batch.created < time.time() - _KEPT_SECONDS:
                self.forget(batch.name)
            elif results < items:
                left.append(batch)
        return left
