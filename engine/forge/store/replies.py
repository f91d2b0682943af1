"""`store.sqlite`: replies, the calls that claim them, and the runs that bought them."""

import asyncio
import sqlite3
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from forge.core.errors import SetupError
from forge.store.database import Database

VERSION = 2
TOOL = "(tool)"
"""Stands for the model where the store holds a tool's result."""

_VERSION_1 = """
    CREATE TABLE IF NOT EXISTS runs (
        id INTEGER PRIMARY KEY, pipeline TEXT NOT NULL, started REAL NOT NULL,
        finished INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS replies (key, model, asked, revision, weights, run, reply);
    CREATE TABLE IF NOT EXISTS shared (key);
    CREATE TABLE IF NOT EXISTS own_faults (key BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS batches (
        name TEXT PRIMARY KEY, id TEXT, size INTEGER NOT NULL, created REAL NOT NULL, pipeline TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS batch_items (
        item BLOB NOT NULL UNIQUE, batch TEXT NOT NULL, status INTEGER, body BLOB);
    CREATE INDEX IF NOT EXISTS items_of_batch ON batch_items (batch)
"""
# Version 1 holds no requests, so its replies keep their old keys until a run reaches them.
_TO_VERSION_2 = """
    ALTER TABLE replies RENAME TO old;
    CREATE TABLE replies (
        id INTEGER PRIMARY KEY AUTOINCREMENT, model TEXT NOT NULL, asked TEXT NOT NULL,
        revision TEXT NOT NULL, weights TEXT, server TEXT, run INTEGER NOT NULL, reply BLOB NOT NULL,
        checksum INTEGER NOT NULL, shared INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE claims (
        key BLOB NOT NULL, lineage BLOB NOT NULL, reply_id INTEGER NOT NULL, owner BLOB NOT NULL DEFAULT x'',
        basis BLOB NOT NULL DEFAULT x'', position INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (key, lineage, reply_id)) WITHOUT ROWID;
    INSERT INTO replies SELECT rowid, model, asked, revision, weights, NULL, run, reply,
        crc32(CAST(reply AS BLOB)), key IN shared FROM old;
    INSERT INTO claims (key, lineage, reply_id) SELECT key, x'', rowid FROM old;
    DROP TABLE old;
    DROP TABLE shared;
    DROP TABLE IF EXISTS shards;
    ALTER TABLE runs ADD job BLOB;
    ALTER TABLE runs ADD fresh INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE runs ADD baseline INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE runs ADD bought INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE batch_items ADD request BLOB
"""
# A new reply or run must not inherit what still points at a lost one.
_REPAIRS = (
    "DELETE FROM claims WHERE reply_id NOT IN (SELECT id FROM replies)",
    "INSERT OR IGNORE INTO runs (id, pipeline, started, finished) SELECT DISTINCT run, '', 0, 1 FROM replies",
)
_COLUMNS = "model, asked, revision, weights, server, run, CAST(reply AS BLOB), checksum, shared, id"
_CLAIMED = (
    f"SELECT basis, {_COLUMNS} FROM claims JOIN replies ON id = reply_id"
    " WHERE key = ? AND lineage = ? ORDER BY reply_id DESC"
)


def _migrate(db: sqlite3.Connection, version: int) -> None:
    db.create_function("crc32", 1, zlib.crc32)
    for statement in f"{_VERSION_1};{_TO_VERSION_2}".split(";"):
        db.execute(statement)


class StoredReply(Struct, gc=False):
    model: str
    asked: str
    """The first model of the chain, which is not `model` after a fallback."""
    revision: str
    weights: str | None
    server: str | None
    """None if version 1 stored it, and no run has used it since."""
    run: int
    reply: bytes
    checksum: int
    shared: bool = False
    """Several pipelines rely on it, so pruning one of them leaves it for the others."""
    id: int = 0
    """0 until it is written."""


class Claim(NamedTuple):
    """Says that a call has a reply. forge.call.cache explains the fields."""

    key: bytes
    lineage: bytes
    owner: bytes = b""
    basis: bytes = b""
    position: int = 0


class RunKind(NamedTuple):
    """What makes two runs the same command."""

    job: bytes = b""
    """A digest of its input, vars, limit and shard."""
    fresh: bool = False
    baseline: bool = False


class Store:
    """Until `begin_run`, nothing that it is given is written."""

    def __init__(self, folder: Path | None, pipeline: Path | None, *, create: bool = True) -> None:
        self.file = Database(
            folder and folder / "store.sqlite", VERSION, _migrate, create=create, repairs=_REPAIRS
        )
        self.pipeline = _name_of(pipeline, folder) if pipeline and folder else ""
        self.run = 0
        self.failure: SetupError | None = None
        self.on_failure: Callable[[], object] = bool
        """Told at once of a failed write, after which every reply bought would be lost."""
        self.collected: set[bytes] = set()
        """Batch items that have been read, and go with the next commit."""
        self._unwritten: dict[tuple[bytes, bytes], list[tuple[Claim, StoredReply]]] = {}
        self._changes: list[tuple[str, tuple[object, ...]]] = []
        self._is_foreign: dict[int, bool] = {}
        self._has_bought = False
        self._commit: asyncio.Handle | None = None

    def begin_run(self, kind: RunKind) -> None:
        added = "INSERT INTO runs (pipeline, started, job, fresh, baseline) VALUES (?, ?, ?, ?, ?)"
        self.run = self.file.execute(added, (self.pipeline, time.time(), *kind)).lastrowid or 0

    def finish_run(self, *, whole_input: bool) -> None:
        """It also finishes earlier runs of its job and, with the whole input, its pipeline's plain runs."""
        self.flush()
        self.file.execute(
            "UPDATE runs SET finished = 1 WHERE id <= ?1 AND pipeline = ?2 AND NOT finished"
            " AND (job = (SELECT job FROM runs WHERE id = ?1) OR (?3 AND NOT fresh))",
            (self.run, self.pipeline, whole_input),
        )

    def unfinished_runs(self, job: bytes) -> dict[int, RunKind]:
        """Those of a job's earlier runs that bought something and then stopped."""
        query = (
            "SELECT id, fresh, baseline FROM runs WHERE pipeline = ? AND job = ? AND bought AND NOT finished"
        )
        return {run: RunKind(job, *kind) for run, *kind in self.file.read(query, (self.pipeline, job))}

    def has_replies(self) -> bool:
        return bool(self.file.read("SELECT 1 FROM replies LIMIT 1"))

    def has_version_1_replies(self) -> bool:
        """They have the lowest ids, and their runs name no job."""
        first = "SELECT run FROM replies ORDER BY id LIMIT 1"
        return bool(self.file.read(f"SELECT 1 FROM runs WHERE job IS NULL AND id = ({first})"))

    def claimed(self, key: bytes, lineage: bytes) -> list[tuple[bytes, StoredReply]]:
        """A call's own replies, newest first, each with the basis of its claim."""
        if self.run and not self.file.connection.in_transaction:
            # The look-ups of one turn of the event loop share a lock, which costs more than they do.
            self.file.read("BEGIN")
            self._commit_soon()
        found = [(row[0], StoredReply(*row[1:])) for row in self.file.read(_CLAIMED, (key, lineage))]
        if unwritten := self._unwritten.get((key, lineage)):
            return [(claim.basis, stored) for claim, stored in reversed(unwritten)] + found
        return found

    def claims_on(self, key: bytes) -> list[tuple[int, int, bytes, bytes, int]]:
        """Each claim on one request's replies: the reply's id and run, then owner, basis and position."""
        query = (
            "SELECT id, run, owner, basis, position FROM claims JOIN replies ON id = reply_id WHERE key = ?"
        )
        return self.file.read(query, (key,))

    def reply(self, reply_id: int) -> StoredReply | None:
        rows = self.file.read(f"SELECT {_COLUMNS} FROM replies WHERE id = ?", (reply_id,))
        return StoredReply(*rows[0]) if rows else None

    def put(self, claim: Claim, stored: StoredReply) -> None:
        """What arrives in one turn of the event loop is committed together, before any new send."""
        if self.failure is not None:
            raise self.failure
        self._unwritten.setdefault(claim[:2], []).append((claim, stored))
        self._commit_soon()

    def drop_claim(self, key: bytes, lineage: bytes, stored: StoredReply) -> None:
        self._change(
            "DELETE FROM claims WHERE key = ? AND lineage = ? AND reply_id = ?", key, lineage, stored.id
        )

    def drop_reply(self, key: bytes, lineage: bytes, stored: StoredReply) -> None:
        self.drop_claim(key, lineage, stored)
        self._change("DELETE FROM replies WHERE id = ?", stored.id)

    def note_server(self, stored: StoredReply) -> None:
        self._change("UPDATE replies SET server = ? WHERE id = ?", stored.server, stored.id)

    def note_use(self, stored: StoredReply) -> None:
        if not stored.shared and self.is_shared(stored):
            self._change("UPDATE replies SET shared = 1 WHERE id = ?", stored.id)

    def is_shared(self, stored: StoredReply) -> bool:
        """Whether a pipeline other than this one relies on it."""
        if stored.run not in self._is_foreign:
            own = "SELECT 1 FROM runs WHERE id = ? AND pipeline = ?"
            self._is_foreign[stored.run] = not self.file.read(own, (stored.run, self.pipeline))
        return stored.shared or self._is_foreign[stored.run]

    def collect(self, item: bytes) -> None:
        """Drop a batch's result in the commit that keeps its reply, so that a kill cannot lose both."""
        self.collected.add(item)
        self._change("DELETE FROM batch_items WHERE item = ?", item)

    def note_own_fault(self, key: bytes) -> None:
        """So that a later run, in which only such calls are left, does not take them for an outage."""
        self._change("INSERT OR IGNORE INTO own_faults VALUES (?)", key)

    def had_own_fault(self, key: bytes) -> bool:
        return bool(self.file.read("SELECT 1 FROM own_faults WHERE key = ?", (key,)))

    def own_faults(self) -> set[bytes]:
        return {key for (key,) in self.file.read("SELECT key FROM own_faults")}

    def flush(self) -> None:
        if self.run and (self._unwritten or self._changes):
            for stored, reply_id in self.file.write(self._write):
                stored.id, self._has_bought = reply_id, True
            self._unwritten.clear()
            self._changes.clear()
            self.collected.clear()

    def close(self) -> None:
        if self._commit is not None:
            self._commit.cancel()
        try:
            self.flush()
        finally:
            self.file.close()

    def _change(self, statement: str, *values: object) -> None:
        if self.run:
            self._changes.append((statement, values))
            self._commit_soon()

    def _commit_soon(self) -> None:
        if self._commit is None and self.run:
            self._commit = asyncio.get_running_loop().call_soon(self._end_turn)

    def _end_turn(self) -> None:
        self._commit = None
        try:
            self.file.connection.rollback()
            self.flush()
        except SetupError as error:
            self.failure = error
            self.on_failure()

    def _write(self, db: sqlite3.Connection) -> list[tuple[StoredReply, int]]:
        """Gives the new replies' ids, which hold only once this is committed."""
        for statement, values in self._changes:
            db.execute(statement, values)
        (last,) = db.execute("SELECT ifnull(max(seq), 0) FROM sqlite_sequence").fetchone()
        new, claims = [], []
        for each in self._unwritten.values():
            for claim, stored in each:
                if not stored.id:
                    new.append((stored, last := last + 1))
                claims.append((*claim, stored.id or last))
        db.executemany(
            "INSERT INTO replies (model, asked, revision, weights, server, run, reply, checksum, shared, id)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [(*astuple(stored)[:-1], reply_id) for stored, reply_id in new],
        )
        db.executemany(
            "INSERT OR REPLACE INTO claims (key, lineage, owner, basis, position, reply_id)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            claims,
        )
        if new and not self._has_bought:
            db.execute("UPDATE runs SET bought = 1 WHERE id = ?", (self.run,))
        return new


def _name_of(pipeline: Path, folder: Path) -> str:
    """Tells apart files of one name that share a store, and survives moving a project with its store."""
    path, home = pipeline.resolve(), folder.resolve().parent
    return (path.relative_to(home) if path.is_relative_to(home) else path).as_posix()
