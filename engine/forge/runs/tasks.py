"""Tasks: pipeline files in one folder, each run by name on one row."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from forge.call.scope import CallScope
from forge.call.vectors import SameModel
from forge.core.errors import CallError, ErrorCode, Problem, UsageError, suggest
from forge.core.formats import Row, RowFile
from forge.core.summary import NO_INPUT, Summary
from forge.pipeline.config import Config, Stamp, stamp_of
from forge.pipeline.model import InputSpec
from forge.results.gates import verdict_of
from forge.results.tally import Tally
from forge.runs.execution import Execution
from forge.runs.inputs import input_files
from forge.runs.job import Job, JobOptions, open_job, opened_in_thread, pipeline_for
from forge.runs.outputs import Destinations
from forge.runs.phases import Handover
from forge.runs.scheduler import LocalScheduler, OrderedLines, RowQueue, RowSink
from forge.runs.sessions import LocalControl, calls_for, observers_of, unstored_session
from forge.runs.tables import read_tables
from forge.steps.context import Session
from forge.store.scratch import scratch_folder

_CALLS_AT_ONCE = 256
_SETTLING_NANOSECONDS = 10**9
"""A file that is newer than this may have changed as it was read, or change again with the same stamp."""


class UnknownTask(UsageError):
    pass


class _LoadedTask:
    """A task that is compiled, and whose corpus is indexed, for as long as none of its files changes."""

    def __init__(self, options: JobOptions) -> None:
        settled = time.time_ns() - _SETTLING_NANOSECONDS
        self._options = options
        self.pipeline = pipeline_for(options)
        for phase in self.pipeline.phases:
            _refuse_chosen_files(phase.config)
        with scratch_folder(tidies=False) as folder:
            read_tables(self.pipeline.config, folder)
        self.pipeline.config.document.raise_problems()
        self.same_model = SameModel()
        self._stamps = self._read_stamps()
        self.may_be_reused = all(each.changed < settled for each in self._stamps.values() if each)

    def is_current(self, options: JobOptions) -> bool:
        return (
            self.may_be_reused and options.host is self._options.host and self._read_stamps() == self._stamps
        )

    def _read_stamps(self) -> dict[Path, Stamp | None]:
        config = self.pipeline.config
        files = [self._options.pipeline, config.folder / ".env", *config.included]
        files += config.plugins.files.values()
        for table in config.tables.values():
            files += input_files(InputSpec(table.source["path"], folder=config.folder))
        return {file: stamp_of(file) for file in files}


class Tasks:
    def __init__(self, host: Config, folder: Path | None = None) -> None:
        self.folder = folder or Path(host.environment.get("FORGE_TASKS") or host.folder / "tasks")
        self._loaded: dict[Path, _LoadedTask] = {}
        self._loading = defaultdict[Path, asyncio.Lock](asyncio.Lock)

    def find(self, task_id: str) -> Path:
        """The id may come from a caller, so it is looked up among the files and never made into a path."""
        files = {path.stem: path for suffix in ("yml", "yaml") for path in self.folder.glob(f"*.{suffix}")}
        if task_id not in files:
            hint = suggest(task_id[:100], sorted(files), "tasks")
            raise UnknownTask(Problem(f"there is no task {task_id[:100]!r} in {self.folder}", hint=hint))
        return files[task_id]

    async def execute(self, task_id: str, inputs: Mapping[str, Any], host: CallScope, *, fresh: bool) -> Row:
        options = JobOptions(self.find(task_id), [inputs], host=host.settings)
        async with opened_in_thread(open_job(options)) as job:
            _check_one_row(job, task_id)
            execution = Execution(job, Destinations(own_files=False), fresh=fresh, host=host.service)
            summary = await execution.run()
            if not summary.has_last_phase:
                raise _why_it_ended(summary, execution.rows)
            return _only_row(execution.rows)

    async def answer(self, task_id: str, inputs: Mapping[str, Any], host: CallScope) -> Row:
        """For a gateway's caller: nothing is stored, no input names a file, and the host's budget holds."""
        for name in (each for each in inputs if each.partition(".")[0] == "_forge"):
            raise UsageError(f"the input {name[:100]!r} is forge's own; rename it")
        options = JobOptions(self.find(task_id), [inputs], host=host.settings)
        task = await self._load(options)
        with open_job(options, task.pipeline) as job:
            _check_one_row(job, task_id)
            scope = calls_for(job.pipeline, host.service, host.budget)
            observers = observers_of(job.pipeline.config.plugins, scope)
            async with scope.service:
                with unstored_session(scope, observers, _CALLS_AT_ONCE, task.same_model) as session:
                    try:
                        return await _last_row(job, scope, session)
                    finally:
                        if session.stopped_by and session.stopped_by.code is ErrorCode.INVALID_OUTPUT:
                            task.may_be_reused = False  # The model that embedded its corpus has changed.

    async def _load(self, options: JobOptions) -> _LoadedTask:
        async with self._loading[path := options.pipeline]:
            if path not in self._loaded or not self._loaded[path].is_current(options):
                self._loaded[path] = await asyncio.to_thread(_LoadedTask, options)
            return self._loaded[path]


def _check_one_row(job: Job, task_id: str) -> None:
    if job.size != 1 and not job.later:
        raise UsageError(f"the task '{task_id}' makes {job.size} rows of one; a task gives one row")


def _refuse_chosen_files(config: Config) -> None:
    for name, keys in [("defaults", config.section("defaults")), *config.section("steps").items()]:
        for key in ("images", "read"):
            paths = keys.get(key) or []
            if any("{" in path for path in ([paths] if isinstance(paths, str) else paths)):
                raise UsageError(f"{name}: '{key}' is a template, so a caller could choose a local file")


async def _last_row(job: Job, scope: CallScope, session: Session) -> Row:
    async def run(phase: Job, *sinks: RowSink) -> RowFile:
        rows = RowFile(phase.scratch / "output.jsonl")
        with rows.path.open("wb") as lines, closing(OrderedLines(lines.write)) as in_order:
            await RowQueue(phase, scope, session, [*sinks, in_order]).run(LocalScheduler(), asyncio.Event())
        return rows

    for phase, following in pairwise(job.phases):
        rows = await run(phase, tally := Tally(phase.pipeline))
        if (summary := tally.summary()).exit_code:
            raise _why_it_ended(summary, rows)
        try:
            await asyncio.to_thread(Handover(phase, rows, following).run)
        except UsageError as error:
            raise CallError(ErrorCode.STEP, f"phase {following.binding.phase + 1}: {error}") from None
        session.control = LocalControl(scope)
    last = job.phases[-1]
    return last.graphs[0].shown(_only_row(await run(last)))


def _why_it_ended(summary: Summary, rows: RowFile) -> CallError:
    """For a phase after which no other started."""
    if summary.stop and summary.stop.code == NO_INPUT:
        return CallError(ErrorCode.STEP, summary.stop.message)
    for row in rows if summary.exit_code != 1 else ():
        _if_ok(row)
    return CallError(ErrorCode.STEP, f"a phase did not pass: {verdict_of(summary).reason}")


def _only_row(rows: RowFile) -> Row:
    first, *others = islice(rows, 2)
    if others:
        raise CallError(ErrorCode.STEP, "the last phase gave several rows; a task gives one row")
    return _if_ok(first)


def _if_ok(row: Row) -> Row:
    if error := row["_forge"]["error"]:
        raise CallError(ErrorCode(error["code"]), f"{error['step']}: {error['message']}")
    return row
