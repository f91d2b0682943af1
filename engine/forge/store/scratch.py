"""Temporary files, and counting and reordering on disk, so that memory does not grow with the input."""

import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forge.core import limits

MOST_WAITING_IN_MEMORY = 8 * limits.MB
_MOST_MARKS_IN_MEMORY = 80_000


@contextmanager
def scratch_folder(*, tidies: bool = True) -> Iterator[Path]:
    """A private temporary folder. With `tidies`, those that killed runs left are removed."""
    with tempfile.TemporaryDirectory(prefix="forge-run-") as name, Path(name, "held").open("wb") as held:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(held, fcntl.LOCK_EX)
            Path(name, "held").rename(Path(name, "lock"))
            for lock in Path(name).parent.glob("forge-run-*/lock") if tidies else ():
                with suppress(OSError), lock.open("rb") as other:
                    fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.parent)
        yield Path(name)


def scratch_db(*tables: str) -> sqlite3.Connection:
    """A database that stays in memory while it is small, and is gone when it is closed."""
    db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    db.executescript(";".join(["PRAGMA journal_mode = OFF", "PRAGMA cache_size = -16000", *tables, "BEGIN"]))
    return db


class Occurrences:
    def __init__(self) -> None:
        self._in_memory: dict[bytes, int] = {}
        self._db: sqlite3.Connection | None = None

    def count(self, mark: bytes) -> int:
        """How many times `mark` has been counted, this one included."""
        if (times := self._in_memory.get(mark, 0)) or len(self._in_memory) < _MOST_MARKS_IN_MEMORY:
            self._in_memory[mark] = times + 1
            return times + 1
        self._db = self._db or scratch_db("CREATE TABLE seen (mark BLOB PRIMARY KEY, times) WITHOUT ROWID")
        if self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, 1)", (mark,)).rowcount:
            return 1
        again = "UPDATE seen SET times = times + 1 WHERE mark = ? RETURNING times"
        return int(self._db.execute(again, (mark,)).fetchone()[0])

    def __contains__(self, mark: object) -> bool:
        return mark in self._in_memory or bool(
            self._db and self._db.execute("SELECT 1 FROM seen WHERE mark = ?", (mark,)).fetchall()
        )

    def close(self) -> None:
        if self._db:
            self._db.close()


class InOrder:
    """Takes lines numbered from 0 in any order, and passes them on in order."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._next = 0
        self._waiting: dict[int, bytes] = {}
        self._waiting_bytes = 0
        self._on_disk = 0
        self._db: sqlite3.Connection | None = None

    def add(self, place: int, line: bytes) -> None:
        if place == self._next:
            due: bytes | None = line
            while due is not None:
                self._write(due)
                self._next += 1
                due = self._take(self._next)
        elif self._waiting_bytes < MOST_WAITING_IN_MEMORY:
            self._waiting[place] = line
            self._waiting_bytes += len(line)
        else:
            self._db = self._db or scratch_db("CREATE TABLE waiting (place INTEGER PRIMARY KEY, line)")
            self._db.execute("INSERT INTO waiting VALUES (?, ?)", (place, line))
            self._on_disk += 1

    def _take(self, place: int) -> bytes | None:
        if (line := self._waiting.pop(place, None)) is not None:
            self._waiting_bytes -= len(line)
        elif self._db and self._on_disk:
            taken = "DELETE FROM waiting WHERE place = ? RETURNING line"
            for (line,) in self._db.execute(taken, (place,)).fetchall():  # noqa: B007
                self._on_disk -= 1
        return line

    def close(self) -> None:
        if self._db:
            self._db.close()
