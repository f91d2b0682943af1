"""`forge store info` and `forge store prune`, as lines of text."""

import time
from collections.abc import Iterator

from forge.core.errors import Problem, UsageError
from forge.core.text import counted
from forge.replay.replay import Replay
from forge.replay.wording import table
from forge.runs.job import Job
from forge.store.prune import holdings, prune, size_of
from forge.store.replies import TOOL, Store

_DAY_SECONDS = 86400


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def info_lines(store: Store) -> Iterator[str]:
    if not store.file.path.exists():
        yield f"Nothing is stored in {store.file.path}"
        return
    yield f"{store.file.path}: {_size(size_of(store))}"
    for column in ("model", "pipeline"):
        rows = [[column, "replies", "size", "tokens in", "tokens out", "oldest", "newest"]]
        for name, count, size, tokens_in, tokens_out, *times in holdings(store, column):
            days = [time.strftime("%Y-%m-%d", time.localtime(each)) for each in times]
            name = "(tool results)" if name == TOOL else name
            rows.append([name, f"{count:,}", _size(size), f"{tokens_in:,.0f}", f"{tokens_out:,.0f}", *days])
        yield from ("", *table(rows))


async def replies_in_use(job: Job, store: Store, *, runs_code: bool) -> set[int]:
    used: set[int] = set()
    replay = Replay(job, store, runs_code=runs_code, on_use=lambda stored: used.add(stored.id))
    steps = job.pipeline.variants[0].steps
    hidden = set(replay.left_out)
    for _ in steps:
        hidden |= {name for name, step in steps.items() if not hidden.isdisjoint(step.node.needs)}
    if unknown := [name for name in steps if name in hidden and steps[name].askers]:
        message = f"cannot tell which replies {unknown[0]} uses without running {', '.join(replay.left_out)}"
        raise UsageError(Problem(message, hint="Add --run-code, or prune by age alone."))
    await replay.run()
    return used


def prune_lines(
    store: Store, keep: set[int], days: float | None, *, all_pipelines: bool, dry_run: bool
) -> Iterator[str]:
    was = _size(size_of(store))
    before = float("inf") if days is None else time.time() - days * _DAY_SECONDS
    pruned = prune(store, keep, before, all_pipelines=all_pipelines, dry_run=dry_run)
    share = f"{pruned.dropped:,} of {counted(pruned.total, 'reply', 'replies')}"
    if dry_run:
        yield f"Would drop {share}."
    else:
        yield f"Dropped {share}. The store was {was}, and is {_size(size_of(store))}."
    if pruned.for_others:
        kept = pruned.for_others
        yield f"Kept {kept:,} that other pipelines bought or used; --all-pipelines drops them too."
