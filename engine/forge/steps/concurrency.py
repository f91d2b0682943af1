"""Runs jobs side by side, with only so much work in memory at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence

from forge.core import limits

_ROWS_IN_MEAN = 32


class RowLimit:
    """How many extra workers a run may have, and how many bytes of prompts they may hold between them."""

    def __init__(
        self, workers: int, most_waiting: int = limits.WAITING_PROMPT_BYTES, call_bytes: int = 0
    ) -> None:
        self.spare_workers = workers
        self.held = 0
        self.call_bytes = call_bytes
        """What each call counts for, on top of its prompt."""
        self.share_waiting: Callable[[], float] = lambda: 1
        """The share of the calls under way that are not in flight."""
        self._most_waiting = most_waiting

    def is_full(self) -> bool:
        """Prompts in flight have more room than those that wait, so that a server's slots are filled."""
        return self.held > self._most_waiting and (
            self.held > limits.PROMPT_BYTES or self.held * self.share_waiting() > self._most_waiting
        )


class RowWindow:
    """How many rows may be under way, going by the size of those that have lately ended."""

    def __init__(self, most_bytes: int = limits.WINDOW_BYTES, first: int = limits.FIRST_WINDOW_ROWS) -> None:
        """No more than `first` rows start before a reply has come or a row has ended."""
        self.rows = first
        self.least = 1
        """This many may be under way, however large they are."""
        self.is_measured = asyncio.Event()
        self._most_bytes = most_bytes
        self._first = first
        self._ended = 0
        self._mean_bytes = 1.0

    def begin(self, input_row_bytes: float) -> None:
        self.is_measured.clear()
        self._ended, self._mean_bytes = 0, max(1, input_row_bytes)
        self.rows = max(self.least, min(self._first, int(self._most_bytes / self._mean_bytes)))

    def first_reply(self, reply_bytes: int) -> None:
        """It stands in for a row, which may have many steps to go."""
        self._resize(self._mean_bytes + reply_bytes)

    def ended(self, row_bytes: int) -> None:
        self._ended += 1
        self._resize(self._mean_bytes + (row_bytes - self._mean_bytes) / min(self._ended, _ROWS_IN_MEAN))

    def _resize(self, mean_bytes: float) -> None:
        self._mean_bytes = mean_bytes
        self.rows = max(self.least, int(self._most_bytes / mean_bytes))
        self.is_measured.set()


def side_by_side[T](work: Callable[[T], Awaitable[None]], jobs: Sequence[T]) -> Awaitable[None]:
    """Do a few jobs at once."""
    return work(jobs[0]) if len(jobs) == 1 else run_all(iter(jobs), work, RowLimit(len(jobs) - 1))


async def run_all[T](
    jobs: Iterator[T],
    work: Callable[[T], Awaitable[None]],
    limit: RowLimit,
    has_enough: Callable[[], bool] = bool,
) -> None:
    """Do every job. One worker always runs, so nested use cannot deadlock; more join while there is room."""
    is_adding = False

    async def worker(is_extra: bool) -> None:
        nonlocal is_adding
        for job in jobs:
            if not is_adding and limit.spare_workers > 0 and not (has_enough() or limit.is_full()):
                is_adding = True
                group.create_task(extra_worker())  # noqa: F821
            await work(job)
            if is_extra and (has_enough() or limit.is_full()):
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
