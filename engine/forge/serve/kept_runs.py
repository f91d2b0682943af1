"""The runs of a store folder: their list, and the few that are open."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any

from msgspec import Struct, json

from forge.core import limits
from forge.core.summary import Summary
from forge.results.gates import Verdict, verdict_of
from forge.results.report.index import RunIndex
from forge.results.report.kept import UNREADABLE, KeptRun, kept_in
from forge.results.report.pairing import Pairing
from forge.serve.errors import HttpError
from forge.store.history import SUMMARY, VERSION_1_ROWS, FileId, RunRecord, record_named, records_in

OUTPUT = "output"
"""The id of a file that `forge view` was given, if no kept run wrote it."""
_RERUN = "Run it again to see them; stored replies are reused."
_MOST_PAIRINGS = 3


class _Open(Struct):
    index: RunIndex
    stamp: object
    pairings: dict[tuple[object, ...], Pairing] = {}


class KeptRuns:
    def __init__(self, store_folder: Callable[[], Path], output: KeptRun | None = None) -> None:
        self.store_folder = store_folder
        self._output = output
        self._open: dict[str, _Open] = {}
        """The one that was used last comes last."""
        self._outline = lru_cache(2 * limits.RECORDED_RUNS)(_outline)
        self.lock = threading.Lock()
        """To be held while an index is asked for and used."""

    def listing(self) -> dict[str, Any]:
        store = self.store_folder()
        records = list(records_in(store))
        names = _distinct_names({record.pipeline for _, record in records})
        runs = [self._entry(folder, record) | {"name": names[record.pipeline]} for folder, record in records]
        return {"store": str(store.absolute()), "runs": runs}

    def _entry(self, folder: Path, record: RunRecord) -> dict[str, Any]:
        verdict, marks, has_report = _unjudged(record), record.marks, False
        if record.exit_code is not None:
            with suppress(*UNREADABLE):
                (verdict, selection), has_report = self._outline(folder), True
                marks = marks or selection
        fields = ("pipeline", "rows", "started", "updated", "counts", "exit_code", "output")
        return {
            "id": folder.name,
            "live": record.is_live,
            "has_report": has_report,
            "marks": marks,
            **verdict._asdict(),
            **{name: getattr(record, name) for name in fields},
        }

    def index(self, id: str) -> RunIndex:
        """Raises HttpError if there is no such run."""
        for name, opened in list(self._open.items()):
            if opened.stamp != self._stamp(name):  # What was pruned must not live on here.
                self._open.pop(name).index.close()
        if id not in self._open:
            stamp = self._stamp(id)
            self._open[id] = _Open(RunIndex(self._run(id)), stamp)
        self._open[id] = self._open.pop(id)
        if len(self._open) > limits.OPEN_RUNS:
            self._open.pop(next(iter(self._open))).index.close()
        return self._open[id].index

    def pairing(self, id: str, against: str | None, phase: int | None = None) -> Pairing | None:
        """Against another run, or else the baseline. None if it has no baseline."""
        index, pairings = self.index(id), self._open[id].pairings
        if not (against or index.run.baseline):
            return None
        phase = phase if against and phase in index.layouts else index.run.last_phase
        if (key := (against, against and self._stamp(against), phase)) not in pairings:
            try:
                pairings[key] = Pairing(index, phase or 1, self._run(against) if against else None)
            except UNREADABLE as error:
                raise HttpError(410, f"These runs cannot be compared: {error}.") from None
            if len(pairings) > _MOST_PAIRINGS:
                pairings.pop(next(iter(pairings))).close()
        return pairings[key]

    def close(self) -> None:
        with self.lock:
            while self._open:
                self._open.popitem()[1].index.close()

    def _stamp(self, id: str) -> object:
        """It changes when the run's rows or calls go."""
        if (found := record_named(self.store_folder(), id)) is None:
            return None
        folder, record = found
        return frozenset(folder.glob("*.json*")), record.version == 1 and _lost_rows(*found)

    def _run(self, id: str) -> KeptRun:
        if id == OUTPUT and self._output:
            return self._output
        if (found := record_named(self.store_folder(), id)) and found[1].exit_code is not None:
            with suppress(*UNREADABLE):
                return _kept_run(*found)
        raise HttpError(404, "There are no results of that run. It may have made way for newer ones.")


def _kept_run(folder: Path, record: RunRecord) -> KeptRun:
    run = kept_in(folder, _summary(folder))
    run.absence = f"The rows are no longer kept: they were pruned, or made way for newer runs. {_RERUN}"
    if record.version == 1:
        run.layout.calls_missing = (
            "An earlier version of forge recorded this run, and did not keep what was sent."
        )
        if cause := _lost_rows(folder, record):
            run.absence = f"The rows are not shown: {cause}. {_RERUN}"
        else:
            path = Path(record.rows_file.path) if record.rows_file else folder / VERSION_1_ROWS
            run.rows[run.last_phase] = partial(_plain_lines, path)
    return run


def _lost_rows(folder: Path, record: RunRecord) -> str | None:
    """Version 1 copied few rows beside the record, and left many to the output."""
    stamp = record.rows_file
    if stamp is None and record.copied_bytes is None:
        return "they were too large to copy, and went to no JSONL file"
    path = Path(stamp.path) if stamp else folder / VERSION_1_ROWS
    try:
        status = path.stat()
    except OSError:
        return f"{path} is gone"
    is_intact = FileId.of(path, status) == stamp if stamp else status.st_size == record.copied_bytes
    return None if is_intact else f"{path} has changed since this run"


def _plain_lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as lines:
        yield from lines


def _summary(folder: Path) -> Summary:
    return json.decode((folder / SUMMARY).read_bytes(), type=Summary)


def _outline(folder: Path) -> tuple[Verdict, list[str]]:
    """With the marks that a record of version 1 lacks."""
    summary = _summary(folder)
    return verdict_of(summary), [f"--{summary.selection.by}"] if summary.selection else []


def _unjudged(record: RunRecord) -> Verdict:
    if record.is_live:
        return Verdict("warn", "Running", "")
    if record.error is not None:
        return Verdict("bad", "Crashed", record.error)
    if record.exit_code is not None:
        return Verdict("warn", "Ended", f"It exited with {record.exit_code}; its summary cannot be read.")
    return Verdict("bad", "Lost", "It was killed or is suspended. The same command resumes it.")


def _distinct_names(paths: set[str]) -> dict[str, str]:
    """Each file's name, with as many of its folders as tell it from the others."""
    parts = {path: PurePath(path).parts for path in paths}

    def name(own: tuple[str, ...]) -> str:
        depths = range(1, len(own))
        depth = next((n for n in depths if sum(each[-n:] == own[-n:] for each in parts.values()) == 1), 0)
        return PurePath(*own[-depth:]).as_posix()

    return {path: name(own) for path, own in parts.items()}
