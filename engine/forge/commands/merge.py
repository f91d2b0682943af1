"""`forge merge`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from forge.commands.frame import FILE, RESULT_FILES, job_options, result_options
from forge.commands.printing import conclude, row_printer
from forge.commands.streams import spool_streams


@click.command()
@job_options
@click.argument("shards", metavar="FILES...", nargs=-1, required=True, type=FILE)
@result_options
def merge(shards: tuple[Path, ...], **options: Any) -> None:
    """Join the files of `run --shard`, and apply the gates."""
    files = {name: options.pop(name) for name in RESULT_FILES}
    streams = spool_streams()
    with redirect_stdout(sys.stderr):
        from forge.runs.job import JobOptions
        from forge.runs.merge import merge_shards
        from forge.runs.outputs import Destinations, open_job_for

        with open_job_for(Destinations(**files), JobOptions(**options, offline=True)) as (job, to):
            summary = merge_shards(job, list(shards), to, None if to.output else row_printer(streams.stdout))
            streams.finish_rows()
    conclude(summary)
