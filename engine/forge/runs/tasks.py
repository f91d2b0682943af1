"""Tasks: pipeline files in one folder, each run by name on one row."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from msgspec import json

from forge.call.scope import CallScope
from forge.core.errors import CallError, ErrorCode, Problem, UsageError, suggest
from forge.core.formats import Row
from forge.pipeline.config import Config
from forge.runs.execution import Execution
from forge.runs.job import Job, JobOptions, aside, open_job
from forge.runs.outputs import Destinations
from forge.runs.scheduler import LocalScheduler, OrderedLines, RowQueue
from forge.runs.sessions import calls_for, observers_of, unstored_session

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
            await execution.run()
            (row,) = execution.rows
        return _if_ok(row)

    async def answer(self, task_id: str, inputs: Mapping[str, Any], host: CallScope) -> Row:
        """For a gateway's caller: nothing is stored, no input names a file, and the host's budget holds."""
        for name in (each for each in inputs if each.partition(".")[0] == "_forge"):
            raise UsageError(f"the input {name[:100]!r} is forge's own; rename it")
        async with self._job(task_id, inputs, host) as job:
            _refuse_chosen_files(job)
            scope = calls_for(job.pipeline, host.service, host.budget)
            async with scope.service:
                return _if_ok(await _unstored_row(job, scope))

    @asynccontextmanager
    async def _job(self, task_id: str, inputs: Mapping[str, Any], host: CallScope) -> AsyncIterator[Job]:
        path = await asyncio.to_thread(self.find, task_id)
        async with aside(open_job(JobOptions(path, [inputs], host=host.settings))) as job:
            if job.size != 1:
                raise UsageError(f"the task '{task_id}' makes {job.size} rows of one; a task gives one row")
            yield job


def _refuse_chosen_files(job: Job) -> None:
    config = job.pipeline.config
    for name, keys in [("defaults", config.section("defaults")), *config.section("steps").items()]:
        for key in ("images", "read"):
            paths = keys.get(key) or []
            if any("{" in path for path in ([paths] if isinstance(paths, str) else paths)):
                raise UsageError(f"{name}: '{key}' is a template, so a caller could choose a local file")


async def _unstored_row(job: Job, scope: CallScope) -> Row:
    with unstored_session(scope, observers_of(job.pipeline.config.plugins), _CALLS_AT_ONCE) as session:
        lines: list[bytes] = []
        with closing(OrderedLines(lines.append)) as sink:
            await RowQueue(job, scope, session, [sink]).run(LocalScheduler(), asyncio.Event())
    return json.decode(lines[0], type=dict)


def _if_ok(row: Row) -> Row:
    if error := row["_forge"]["error"]:
        raise CallError(ErrorCode(error["code"]), f"{error['step']}: {error['message']}")
    return row
