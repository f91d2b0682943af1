"""A SQLite file of the store's folder: how it is opened, written, locked and, if damaged, recovered."""

import logging
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from forge.core.errors import SetupError

log = logging.getLogger("forge")

MOUNT_TABLE = Path("/proc/self/mounts")
_NETWORK_TYPES = re.compile(
    r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb\w*|afs|9p|panfs|wekafs|virtiofs|fuse\..+"
)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_IN_MEMORY = Path(":memory:")
_SALVAGED_AT_ONCE = 16

Migration = Callable[[sqlite3.Connection, int], None]
"""Brings a database from the given version, which is 0 for a new one, to the current version."""


class Database:
    def __init__(
        self,
        path: Path | None,
        version: int,
        migrate: Migration,
        *,
        create: bool = True,
        repairs: Sequence[str] = (),
        patience: float = 60,
    ) -> None:
        """It lives in memory if it has no path or, without `create`, if it is not there.

        `repairs` are statements that make its tables agree again after damage has lost some rows.
        `patience` is how many seconds it waits for another's lock.
        """
        self.path = path or _IN_MEMORY
        self._version = version
        self._migrate = migrate
        self._repairs = repairs
        self._patience = patience
        with self.reporting("open"):
            if path and create:
                create_private(path)
            self._recovering(self._open)

    def read(self, query: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            return self.connection.execute(query, values).fetchall()
        except sqlite3.Error:
            with self.reporting("read"):
                return self._recovering(lambda: self.connection.execute(query, values).fetchall())

    def write[T](self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `change` in one transaction."""
        with self.reporting("write"):
            return self._recovering(lambda: self._transact(change))

    def execute(self, statement: str, values: Sequence[Any] = ()) -> sqlite3.Cursor:
        return self.write(lambda db: db.execute(statement, values))

    def close(self) -> None:
        self.connection.close()

    @contextmanager
    def reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot {verb} the store {self.path}: {error}. FORGE_STORE moves it.") from None

    def _transact[T](self, change: Callable[[sqlite3.Connection], T]) -> T:
        with self.connection as db:
            db.rollback()  # Ends the look-ups, whose view may be too old to write on.
            db.execute("BEGIN IMMEDIATE")
            return change(db)

    def _open(self) -> None:
        place = self.path if self.path.exists() else _IN_MEMORY
        db = self.connection = sqlite3.connect(
            place, timeout=self._patience, isolation_level=None, check_same_thread=False
        )
        # WAL needs memory that all its users share, which machines on a network do not have.
        mode, sync = ("TRUNCATE", "FULL") if is_on_network(place) else ("WAL", "NORMAL")
        for attempts_left in range(50, -1, -1):
            try:
                db.execute(f"PRAGMA journal_mode = {mode}")
                break
            except sqlite3.OperationalError as error:
                # This one statement does not wait for a lock, and two first runs can meet here.
                if not attempts_left or "locked" not in str(error):
                    raise
                time.sleep(0.05)
        db.executescript(
            f"PRAGMA synchronous = {sync}; PRAGMA wal_autocheckpoint = 10000; PRAGMA cache_size = -16000"
        )
        self._transact(self._upgrade)

    def _upgrade(self, db: sqlite3.Connection) -> None:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > self._version:
            raise SetupError(f"{self.path} was written by a newer forge; upgrade, or set FORGE_STORE")
        if version < self._version:
            self._migrate(db, version)
            db.execute(f"PRAGMA user_version = {self._version}")

    def _recovering[T](self, work: Callable[[], T]) -> T:
        try:
            return work()
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGE:
                raise
            self._set_aside(error)
        return work()

    def _set_aside(self, cause: Exception) -> None:
        self.connection.close()
        aside = self.path.with_stem(f"{self.path.stem}.damaged-{time.time_ns()}")
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(f"{aside}{suffix}")
        create_private(self.path)
        _salvage(aside, self.path, self._repairs)
        log.warning(
            "%s was damaged (%s). It is now %s, and what could be read is kept.", self.path, cause, aside
        )
        self._open()


def _salvage(damaged: Path, new: Path, repairs: Sequence[str]) -> None:
    """Copies the tables a few rows at a time, so that a bad page loses only the rows near it."""
    with closing(sqlite3.connect(damaged)) as source, closing(sqlite3.connect(new)) as target, target:
        try:
            source.execute("PRAGMA writable_schema = ON")  # Without it, a file cut short does not open.
            (version,) = source.execute("PRAGMA user_version").fetchone()
            query = "SELECT type, name, sql FROM sqlite_schema WHERE name NOT LIKE 'sqlite%'"
            parts = source.execute(query).fetchall()
        except sqlite3.DatabaseError:
            return
        target.executescript(";".join([*(sql for *_, sql in parts), f"PRAGMA user_version = {version}"]))
        for table, sql in (part[1:] for part in parts if part[0] == "table"):
            for query, bounds in _slices(source, table, sql, damaged.stat().st_size):
                with suppress(sqlite3.DatabaseError):
                    for row in source.execute(query, bounds):
                        target.execute(
                            f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * len(row))})", row
                        )
        with suppress(sqlite3.DatabaseError):  # So that a lost row's id is not given to another.
            if last_ids := source.execute("SELECT name, seq FROM sqlite_sequence").fetchall():
                target.execute("DELETE FROM sqlite_sequence")
                target.executemany("INSERT INTO sqlite_sequence VALUES (?, ?)", last_ids)
        for statement in repairs:
            with suppress(sqlite3.OperationalError):  # An older version may lack the table.
                target.execute(statement)


def _slices(db: sqlite3.Connection, table: str, sql: str, size: int) -> Iterator[tuple[str, Sequence[Any]]]:
    """Queries that cover a table. Each table without row ids has a digest as its first column."""
    edges: Sequence[Any]
    if "WITHOUT ROWID" in sql:
        column = db.execute(f"PRAGMA table_info({table})").fetchone()[1]
        edges = [b"", *(number.to_bytes(2) for number in range(1, 2**16)), b"\xff" * 64]
    else:
        column, last = "rowid", size // 32  # If the last page is bad too, no more rows than this can fit.
        with suppress(sqlite3.DatabaseError):
            last = db.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] or 0
        edges = range(0, last + _SALVAGED_AT_ONCE + 1, _SALVAGED_AT_ONCE)
    query = f"SELECT * FROM {table} WHERE {column} >= ? AND {column} < ?"
    return ((query, bounds) for bounds in pairwise(edges))


def is_on_network(path: Path) -> bool:
    """Known on Linux, from the table of mounts, and on Windows for a share's own path."""
    if path == _IN_MEMORY:
        return False
    path = path.resolve()
    if not MOUNT_TABLE.exists():
        return path.drive.startswith("\\\\")
    lines = (line.split() for line in MOUNT_TABLE.read_text(errors="replace").splitlines())
    types = {Path(folder.replace("\\040", " ")): kind for _, folder, kind, *_ in lines}
    return bool(_NETWORK_TYPES.fullmatch(next((types[each] for each in path.parents if each in types), "")))


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_bytes(b"*\n")


def create_private(file: Path) -> None:
    """Make a file of the store's folder, if it is not there, for this user alone."""
    make_private_folder(file.parent)
    if not file.exists():  # Closing a file drops this process's locks on it.
        file.touch(mode=0o600)
