"""Where a job's results go, decided in the same way for `forge run`, `forge merge` and `forge.run`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from forge.results.placing import is_same_file
from forge.results.verdicts import red_until_written
from forge.runs.job import Job, JobOptions, open_job


class Destinations(Struct, frozen=True):
    output: Path | None = None
    metrics_file: Path | None = None
    junit: Path | None = None
    summary: Path | None = None
    report: Path | None = None
    baseline: Path | None = None
    """An earlier output to compare with. It is only read."""
    registry: Path | None = None
    """The one that the command names, which no result may replace."""
    own_files: bool = True
    """Whether the pipeline's own files are written: its `exports`, and its `output` if no other is given."""


@contextmanager
def open_job_for(given: Destinations, options: JobOptions) -> Iterator[tuple[Job, Destinations]]:
    """The job, and where its results go. Neither a sample nor a shard may replace the whole output."""
    with red_until_written(options.pipeline, asdict(given)), open_job(options) as job:
        own_files, whole = given.own_files and options.limit is None, job.pipeline.output
        output = given.output or (whole if own_files else None)
        if str(output) == "-":
            output = None
        if output and job.share and whole and is_same_file(output, whole):
            output = job.share.shard.file_beside(output)
        yield job, replace(given, output=output, own_files=own_files, registry=options.registry)
