"""The records that runs leave in their store folder, for the console to list."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from msgspec import MsgspecError, Struct, json

from forge.core import limits
from forge.core.errors import SetupError
from forge.core.summary import ModelUse, Summary
from forge.store.database import make_private_folder

log = logging.getLogger("forge")

VERSION = 2
RECORD, SUMMARY = "record.json", "summary.json"
VERSION_1_ROWS = "rows.jsonl"
LOST_AFTER_SECONDS = 20
_HEARTBEAT_SECONDS = 1


class Counts(Struct):
    done: int = 0
    failed: int = 0
    calls: int = 0
    reused: int = 0
    tokens: int = 0
    usd: float | None = None

    def add_spending(self, models: dict[str, ModelUse], reused: int) -> None:
        self.reused += reused
        for use in list(models.values()):
            self.calls += use.calls
            self.tokens += use.input_tokens + use.output_tokens
            if use.usd is not None:
                self.usd = (self.usd or 0) + use.usd


class FileId(Struct, frozen=True):
    """Tells a file from any that later takes its name."""

    path: str
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> Self:
        return cls(str(path.absolute()), status.st_ino, status.st_size, status.st_mtime_ns)


class RunRecord(Struct, kw_only=True):
    version: int = VERSION
    pipeline: str
    rows: int
    started: float
    updated: float
    counts: Counts
    exit_code: int | None = None
    """Set once the run has left its summary."""
    error: str | None = None
    """Set if it ended without one."""
    output: str | None = None
    marks: list[str] = []
    """What sets it apart from a plain run of the whole input, such as `--limit 5`."""
    rows_file: FileId | None = None
    """The output as it was written. Version 1 kept large rows only there."""
    copied_bytes: int | None = None
    """Set if version 1 copied the rows beside the record."""

    @property
    def has_ended(self) -> bool:
        return self.exit_code is not None or self.error is not None

    @property
    def is_live(self) -> bool:
        return not self.has_ended and abs(time.time() - self.updated) < LOST_AFTER_SECONDS


def records_in(store_folder: Path) -> Iterator[tuple[Path, RunRecord]]:
    """Each run's folder and record, newest first, less those that this version cannot read."""
    for folder in _folders(store_folder):
        if record := _read(folder):
            yield folder, record


def record_named(store_folder: Path, name: str) -> tuple[Path, RunRecord] | None:
    """The name may come from a caller, so it is looked up among the records and never made into a path."""
    folder = next((each for each in _folders(store_folder) if each.name == name), None)
    return (folder, record) if folder and (record := _read(folder)) else None


def drop_copied_rows(store_folder: Path, pipeline: Path | None) -> None:
    """Of every pipeline, if none is given. Names are compared, as the store may have moved since a run."""
    for folder in _folders(store_folder):
        record = _read(folder)
        if pipeline is None or record is None or Path(record.pipeline).name == pipeline.name:
            for file in _data_files(folder):
                try:
                    file.unlink(missing_ok=True)
                except OSError as error:
                    raise SetupError(f"cannot delete {file}: {error.strerror}") from None


def _data_files(folder: Path) -> list[Path]:
    """The files that hold a run's rows and calls."""
    return list(folder.glob("*.jsonl*"))


def _make_room(store_folder: Path, newest: Path) -> None:
    """The oldest runs lose their rows and calls. The one that has just ended never does."""
    size = 0
    for folder in sorted(_folders(store_folder), key=lambda folder: folder != newest):
        files = _data_files(folder)
        size += sum(file.stat().st_size for file in files)
        for file in files if size > limits.RECORDED_BYTES and folder != newest else ():
            file.unlink(missing_ok=True)


def _folders(store_folder: Path) -> list[Path]:
    return sorted(store_folder.glob(f"runs/{'[0-9]' * 19}-*"), reverse=True)


def _read(folder: Path) -> RunRecord | None:
    try:
        record = json.decode((folder / RECORD).read_bytes(), type=RunRecord)
    except OSError, ValueError, MsgspecError:
        return None
    return record if record.version <= VERSION else None


class Recorder:
    """Keeps one run's record. It does nothing until `begin`, and no fault of its own reaches the run."""

    def __init__(self, count: Callable[[], Counts], scrub: Callable[[str], str]) -> None:
        self._count = count
        self._scrub = scrub
        self._over = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def begin(self, store_folder: Path, pipeline: Path | None, rows: int, marks: Sequence[str]) -> None:
        with _ignoring_errors():
            now, name = time.time(), str(pipeline.absolute()) if pipeline else ""
            self._record = RunRecord(
                pipeline=name, rows=rows, started=now, updated=now, counts=Counts(), marks=list(marks)
            )
            make_private_folder(store_folder)
            self._folder = store_folder / "runs" / f"{time.time_ns()}-{os.urandom(3).hex()}"
            self._folder.mkdir(mode=0o700, parents=True)
            self._save()
            # A thread, so that a run still shows life while it writes a large file.
            heartbeat = threading.Thread(
                target=self._keep_saving, args=[store_folder], name="forge-record", daemon=True
            )
            heartbeat.start()
            self._heartbeat = heartbeat

    def expect(self, rows: int) -> None:
        """A later phase has begun, which counts its own rows."""
        if self._heartbeat is not None:
            self._record.rows = rows

    def finish(self, summary: Summary, files: Path, output: FileId | None) -> None:
        """Takes over what is in `files`, the folder of a RunFiles."""
        if not self._stop_heartbeat():
            return
        record = self._record
        with _ignoring_errors():
            for file in files.iterdir():
                # A rename makes it appear whole, though the move may be a copy.
                Path(shutil.move(file, self._folder / "moving.tmp")).replace(self._folder / file.name)
        with _ignoring_errors():
            (self._folder / "moving.tmp").unlink(missing_ok=True)
            _make_room(self._folder.parent.parent, self._folder)
        with _ignoring_errors():
            record.exit_code, record.output, record.rows_file = summary.exit_code, summary.output, output
            (self._folder / SUMMARY).write_bytes(json.encode(summary))
        with _ignoring_errors():
            self._save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._stop_heartbeat():
            with _ignoring_errors():
                self._record.error = self._scrub(str(error) or type(error).__name__)[:2000]
                self._save()

    def _stop_heartbeat(self) -> bool:
        heartbeat, self._heartbeat = self._heartbeat, None
        if heartbeat is not None:
            self._over.set()
            heartbeat.join()
        return heartbeat is not None

    def _keep_saving(self, store_folder: Path) -> None:
        with _ignoring_errors():
            for folder in _folders(store_folder)[limits.RECORDED_RUNS :]:
                if not ((record := _read(folder)) and record.is_live):
                    shutil.rmtree(folder, ignore_errors=True)
        while not self._over.wait(_HEARTBEAT_SECONDS):
            with _ignoring_errors():
                self._save()

    def _save(self) -> None:
        self._record.updated, self._record.counts = time.time(), self._count()
        draft = self._folder / "record.tmp"
        draft.write_bytes(json.encode(self._record))
        draft.replace(self._folder / RECORD)


@contextmanager
def _ignoring_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.debug("cannot keep the run's record: %s", error)
