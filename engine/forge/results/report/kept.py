"""A run that has ended, and where its rows and calls can be read."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import MsgspecError, Struct, json

from forge.core.errors import UsageError
from forge.core.summary import Summary
from forge.store.run_files import BASELINE, CALLS, LAYOUT, Layout, lines_of, rows_name

Lines = Callable[[], Iterator[bytes]]
"""Gives rows as JSON, from the start each time. Reading them raises one of UNREADABLE."""
UNREADABLE = (OSError, ValueError, KeyError, MsgspecError, UsageError, sqlite3.Error)


class KeptRun(Struct):
    summary: Summary
    rows: dict[int, Lines]
    """By phase, from 1."""
    layout: Layout
    calls: Path | None = None
    baseline: Lines | None = None
    absence: str = "The rows are not shown: they could not be kept."
    """What to say if `rows` lacks the last phase."""
    is_judged: bool = True
    """False for an output file alone, which does not say what its gates were."""

    @property
    def last_phase(self) -> int:
        return len(self.summary.phases_run)

    def first_id(self, phase: int) -> int:
        """Rows are numbered from 1, through all the phases."""
        return 1 + sum(each.rows for each in self.summary.phases_run[: phase - 1])


def kept_in(folder: Path, summary: Summary) -> KeptRun:
    """`folder` holds what is left of the files of a RunFiles."""

    def lines(name: str) -> Lines | None:
        return partial(lines_of, folder / name) if (folder / name).exists() else None

    layout = Layout()
    with suppress(*UNREADABLE):
        layout = json.decode((folder / LAYOUT).read_bytes(), type=Layout)
    phases = range(1, len(summary.phases_run) + 1)
    rows = {phase: found for phase in phases if (found := lines(rows_name(phase)))}
    calls = folder / CALLS if (folder / CALLS).exists() else None
    return KeptRun(summary, rows, layout, calls, lines(BASELINE))
