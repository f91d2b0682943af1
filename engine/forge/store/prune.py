"""What a store holds, and dropping what is no longer wanted."""

import sqlite3
from collections.abc import Container
from typing import NamedTuple

from forge.core.errors import Problem, UsageError
from forge.store.replies import Store

_WITH_RUNS = "replies JOIN runs ON runs.id = replies.run"


class Holding(NamedTuple):
    name: str
    replies: int
    bytes: int
    input_tokens: float
    output_tokens: float
    oldest: float
    newest: float


class Pruned(NamedTuple):
    dropped: int
    total: int
    for_others: int
    """Kept only because other pipelines bought or used them."""


def size_of(store: Store) -> int:
    path = store.file.path
    return sum(file.stat().st_size for file in (path, path.with_name(f"{path.name}-wal")) if file.exists())


def holdings(store: Store, by: str) -> list[Holding]:
    """`by` is `model` or `pipeline`."""
    blob = "CAST(reply AS BLOB)"  # A vector follows its reply's JSON, on a new line.
    text = f"CAST(iif(instr({blob}, x'0a'), substr({blob}, 1, instr({blob}, x'0a')), reply) AS TEXT)"
    tokens = f"total(iif(json_valid({text}), json_extract({text}, '$.usage.{{}}_tokens'), 0))".format
    query = (
        f"SELECT {by}, count(*), sum(length(reply)), {tokens('input')}, {tokens('output')},"
        f" min(started), max(started) FROM {_WITH_RUNS} GROUP BY 1 ORDER BY 1"
    )
    return list(map(Holding._make, store.file.read(query)))


def lock_exclusively(store: Store) -> None:
    """Keep everyone else out until the store is closed. Any open connection to a WAL file prevents it."""
    try:
        store.file.connection.executescript(
            "PRAGMA busy_timeout = 500; PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; END"
        )
    except sqlite3.OperationalError as error:
        hint = "Prune when no run is using it."
        raise UsageError(Problem(f"cannot have {store.file.path} alone: {error}", hint=hint)) from None


def prune(store: Store, keep: Container[int], before: float, *, all_pipelines: bool, dry_run: bool) -> Pruned:
    """Drops the replies that were bought before that time, but for those whose id is in `keep`."""
    dropped: list[int] = []
    total = for_others = 0

    def delete(db: sqlite3.Connection) -> None:
        db.executemany("DELETE FROM replies WHERE id = ?", zip(dropped))
        db.execute("DELETE FROM claims WHERE reply_id NOT IN (SELECT id FROM replies)")

    with store.file.reporting("prune"):
        query = f"SELECT replies.id, started, pipeline = ? AND NOT shared FROM {_WITH_RUNS}"
        for reply_id, started, is_own in store.file.connection.execute(query, (store.pipeline,)):
            total += 1
            if started < before and reply_id not in keep:
                if all_pipelines or is_own:
                    dropped.append(reply_id)
                else:
                    for_others += 1
        if dropped and not dry_run:
            store.file.write(delete)
            store.file.connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
    return Pruned(len(dropped), total, for_others)
