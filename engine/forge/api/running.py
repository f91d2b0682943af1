"""`forge.run` and `forge.arun`."""

import asyncio
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, Unpack

from forge.api.portal import Portal
from forge.core.errors import UsageError, suggest
from forge.core.formats import Row, RowFile
from forge.core.summary import Summary
from forge.runs.execution import Execution
from forge.runs.job import JobOptions, aside
from forge.runs.outputs import Destinations, open_job_for

AnyPath = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]] | AnyPath

_FILE_OPTIONS = ("output", "junit", "summary", "report", "baseline")


class RunOptions(TypedDict, total=False):
    """As the options of `forge run`."""

    vars: Mapping[str, Any]
    limit: int
    fresh: bool
    batch: bool
    registry: AnyPath
    output: AnyPath
    junit: AnyPath
    summary: AnyPath
    report: AnyPath
    baseline: AnyPath


class Result:
    """A run's rows and figures. Iterating over it reads the rows from disk one at a time."""

    def __init__(self, summary: Summary, rows: RowFile) -> None:
        self.summary = summary
        folder = tempfile.mkdtemp(prefix="forge-result-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._file = RowFile(rows.path.rename(Path(folder, rows.path.name)))

    def __iter__(self) -> Iterator[Row]:
        yield from self._file

    @cached_property
    def rows(self) -> list[Row]:
        return list(self)

    @property
    def exit_code(self) -> int:
        """What `forge run` would exit with: 0 if every gate held."""
        return self.summary.exit_code

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={getattr(self.summary, name)}" for name in ("ok", "failed", "pending"))
        return f"Result({counts}, exit_code={self.exit_code})"


async def arun(pipeline: AnyPath, rows: Rows | None = None, **options: Unpack[RunOptions]) -> Result:
    """Run a pipeline over `rows` (dicts, or a file), or else over its own input.

    Raises UsageError before any call if either is bad. Failed rows and gates are in the result.
    """
    for name in options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unknown option '{name}'. {suggest(name, RunOptions.__annotations__, 'options')}")
    given: Mapping[str, Any] = options
    paths = {name: Path(given[name]) for name in (*_FILE_OPTIONS, "registry") if given.get(name) is not None}
    source = os.fspath(rows) if isinstance(rows, os.PathLike) else rows
    if (limit := options.get("limit")) is not None and limit < 1:
        raise UsageError(f"limit must be at least 1, not {limit}")
    wanted = JobOptions(Path(pipeline), source, options.get("vars", {}), paths.pop("registry", None), limit)
    # Other rows must not replace the files that the pipeline's own input made.
    files = Destinations(own_files=rows is None, **paths)
    async with aside(open_job_for(files, wanted)) as (job, to):
        fresh, batch = options.get("fresh", False), options.get("batch", False)
        execution = await asyncio.to_thread(Execution, job, to, fresh=fresh, batch=batch)
        return Result(await execution.run(), execution.rows)


def run(pipeline: AnyPath, rows: Rows | None = None, **options: Unpack[RunOptions]) -> Result:
    """As `arun`, but waits. It may be called while an event loop runs, as in a notebook."""
    with closing(Portal()) as portal:
        return portal.wait(arun(pipeline, rows, **options))
