"""Runs jobs side by side, with only so much work in memory at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence

from forge.core import limits

_MOST_HELD = 24 * limits.MB


class RowLimit:
    """How many extra workers a run may have, and how much text they may hold between them."""

    def __init__(self, workers: int, most_held: int = _MOST_HELD) -> None:
        self.spare_workers = workers
        self.held = 0
        self._most_held = most_held

    @property
    def is_full(self) -> bool:
        return self.held > self._most_held


def side_by_side[T](work: Callable[[T], Awaitable[None]], jobs: Sequence[T]) -> Awaitable[None]:
    """Do a few jobs at once."""
    return work(jobs[0]) if len(jobs) == 1 else run_all(iter(jobs), work, RowLimit(len(jobs) - 1))


async def run_all[T](jobs: Iterator[T], work: Callable[[T], Awaitable[None]], limit: RowLimit) -> None:
    """Do every job. One worker always runs, so nested use cannot deadlock; more join while there is room."""
    is_adding = False

    async def worker(is_extra: bool) -> None:
        nonlocal is_adding
        for job in jobs:
            if not is_adding and limit.spare_workers > 0 and not limit.is_full:
                is_adding = True
                group.create_task(extra_worker())  # noqa: F821
            await work(job)
            if is_extra and limit.is_full:
                return

    async def extra_worker() -> None:
        nonlocal is_adding
        is_adding = False
        limit.spare_workers -= 1
        try:
            await worker(True)
        finally:
            limit.spare_workers += 1

    try:
        async with asyncio.TaskGroup() as group:
            await worker(False)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        del extra_worker  # It and `worker` refer to each other, which would keep all that `work` holds.
