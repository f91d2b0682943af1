"""Makes runs that would buy the same replies take turns. A killed run's lock goes with it."""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from forge.core.values import digest
from forge.store.database import Database, create_private

log = logging.getLogger("forge")

_SECONDS_BETWEEN_TRIES = 0.1


@asynccontextmanager
async def run_lock(
    store: Database, name: object, holder: str, stopping: asyncio.Event
) -> AsyncIterator[bool]:
    """Gives False if `stopping` was set before the lock was free."""
    file = store.path.with_name(f"{digest(name).hex()[:16]}.lock")
    with store.reporting("lock"):
        if not (lock := try_lock(file)):
            log.info("%s; waiting for it to end, so that nothing is bought twice.", holder)
        while not (lock or stopping.is_set()):
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
            lock = try_lock(file)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            release(file, lock)


def release(file: Path, lock: sqlite3.Connection) -> None:
    with suppress(OSError):
        file.unlink()
    lock.close()


def try_lock(file: Path) -> sqlite3.Connection | None:
    """SQLite's lock works on every platform, and between threads as between processes."""
    create_private(file)
    lock = None
    try:
        before = file.stat()
        lock = sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
        if file.stat().st_ino == before.st_ino:  # Else its last holder has just deleted it.
            return lock
    except FileNotFoundError:
        pass
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
    if lock is not None:
        lock.close()
    return None
