"""Tasks: pipeline files in one folder, each run by name on one row."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from forge.call.scope import CallScope
from forge.core.errors import CallError, ErrorCode, Problem, UsageError, suggest
from forge.core.formats import Row, RowFile
from forge.core.summary import NO_INPUT, Summary
from forge.pipeline.config import Config
from forge.results.gates import verdict_of
from forge.results.tally import Tally
from forge.runs.execution import Execution
from forge.runs.job import Job, JobOptions, open_job, opened_in_thread
from forge.runs.outputs import Destinations
from forge.runs.phases import Handover
from forge.runs.scheduler import LocalScheduler, OrderedLines, RowQueue
from forge.runs.sessions import LocalControl, calls_for, observers_of, unstored_session

_CALLS_AT_ONCE = 256


class UnknownTask(UsageError):
    pass


class Tasks:
    def __init__(self, host: Config, folder: Path | None = None) -> None:
        self.folder = folder or Path(host.environment.get("FORGE_TASKS") or host.folder / "tasks")

    def find(self, task_id: str) -> Path:
        """The id may come from a caller, so it is looked up among the files and never made into a path."""
        files = {path.stem: path for suffix in ("yml", "yaml") for path in self.folder.glob(f"*.{suffix}")}
        if task_id not in files:
            hint = suggest(task_id[:100], sorted(files), "tasks")
            raise UnknownTask(Problem(f"there is no task {task_id[:100]!r} in {self.folder}", hint=hint))
        return files[task_id]

    async def execute(self, task_id: str, inputs: Mapping[str, Any], host: CallScope, *, fresh: bool) -> Row:
        async with self._job(task_id, inputs, host) as job:
            execution = Execution(job, Destinations(own_files=False), fresh=fresh, host=host.service)
            summary = await execution.run()
            if not summary.has_last_phase:
                raise _why_it_ended(summary, execution.rows)
            return _only_row(execution.rows)

    async def answer(self, task_id: str, inputs: Mapping[str, Any], host: CallScope) -> Row:
        """For a gateway's caller: nothing is stored, no input names a file, and the host's budget holds."""
        for name in (each for each in inputs if each.partition(".")[0] == "_forge"):
            raise UsageError(f"the input {name[:100]!r} is forge's own; rename it")
        async with self._job(task_id, inputs, host) as job:
            for phase in job.pipeline.phases:
                _refuse_chosen_files(phase.config)
            scope = calls_for(job.pipeline, host.service, host.budget)
            async with scope.service:
                return await _unstored_row(job, scope)

    @asynccontextmanager
    async def _job(self, task_id: str, inputs: Mapping[str, Any], host: CallScope) -> AsyncIterator[Job]:
        path = await asyncio.to_thread(self.find, task_id)
        async with opened_in_thread(open_job(JobOptions(path, [inputs], host=host.settings))) as job:
            if job.size != 1 and not job.later:
                raise UsageError(f"the task '{task_id}' makes {job.size} rows of one; a task gives one row")
            yield job


def _refuse_chosen_files(config: Config) -> None:
    for name, keys in [("defaults", config.section("defaults")), *config.section("steps").items()]:
        for key in ("images", "read"):
            paths = keys.get(key) or []
            if any("{" in path for path in ([paths] if isinstance(paths, str) else paths)):
                raise UsageError(f"{name}: '{key}' is a template, so a caller could choose a local file")


async def _unstored_row(job: Job, scope: CallScope) -> Row:
    with unstored_session(scope, observers_of(job.pipeline.config.plugins, scope), _CALLS_AT_ONCE) as session:

        async def run(phase: Job) -> tuple[RowFile, Tally]:
            rows, tally = RowFile(phase.scratch / "output.jsonl"), Tally(phase.pipeline)
            with rows.path.open("wb") as lines, closing(OrderedLines(lines.write)) as sink:
                await RowQueue(phase, scope, session, [tally, sink]).run(LocalScheduler(), asyncio.Event())
            return rows, tally

        for phase, following in pairwise(job.phases):
            rows, tally = await run(phase)
            if (summary := tally.summary()).exit_code:
                raise _why_it_ended(summary, rows)
            try:
                await asyncio.to_thread(Handover(phase, rows, following).run)
            except UsageError as error:
                raise CallError(ErrorCode.STEP, f"phase {following.binding.phase + 1}: {error}") from None
            session.control = LocalControl(scope)
        rows, _ = await run(last := job.phases[-1])
    return last.graphs[0].shown(_only_row(rows))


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
