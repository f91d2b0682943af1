"""`forge store`."""

from pathlib import Path
from typing import Any

import click

from forge.commands.frame import FILE, job_options
from forge.commands.plan import code_option, existing_store, say
from forge.core.errors import Problem, UsageError
from forge.core.loop import run_loop


@click.group()
def store() -> None:
    """Look into the stored replies, or prune them."""


@store.command()
@click.argument("pipeline", type=FILE)
def info(pipeline: Path) -> None:
    """Show the store's size, and its contents by model and by pipeline."""
    from forge.pipeline.config import read_config
    from forge.runs.plan.stored import info_lines

    config = read_config(pipeline, needs_endpoints=False)
    config.document.raise_problems()
    with existing_store(config) as opened:
        say(info_lines(opened), config)


@store.command()
@job_options
@click.option("--row", type=click.IntRange(1), default=1, metavar="N", help="As in _forge.row; default 1.")
@code_option
def show(row: int, run_code: bool, **options: Any) -> None:
    """Show a row's requests, replies, reasoning and tool results."""
    from forge.core.text import counted
    from forge.runs.job import JobOptions, open_job
    from forge.runs.plan.stored import Transcript

    with open_job(JobOptions(**options)) as job, existing_store(job.pipeline.config) as opened:
        if row > job.checked_input.count:
            raise UsageError(
                f"there is no row {row}: the input has {counted(job.checked_input.count, 'row')}"
            )
        transcript = Transcript(job, opened, runs_code=run_code)
        run_loop(transcript.replay.run(transcript, row))
        say(transcript.lines, job.pipeline.config)


@store.command()
@job_options
@click.option("--unused", is_flag=True, help="Drop replies that this pipeline and input do not use.")
@click.option(
    "--older-than", type=click.FloatRange(0), metavar="DAYS", help="Drop replies bought before then."
)
@click.option("--all-pipelines", is_flag=True, help="Also those that other pipelines bought or used.")
@click.option("--dry-run", is_flag=True, help="Only say how many would go.")
@code_option
def prune(
    unused: bool, older_than: float | None, all_pipelines: bool, dry_run: bool, run_code: bool, **options: Any
) -> None:
    """Drop replies and give their space back. With both conditions, a reply must meet both."""
    from forge.pipeline.config import read_config
    from forge.runs.job import JobOptions, open_job
    from forge.runs.plan import stored
    from forge.store.history import drop_copied_rows
    from forge.store.prune import hold_alone

    if not unused and older_than is None:
        raise UsageError("say what to drop: --unused, --older-than DAYS, or both")
    if options["limit"]:
        raise UsageError(Problem("prune takes no --limit", hint="It would drop every other row's replies."))
    config = read_config(options["pipeline"], options["registry"], needs_endpoints=False)
    config.document.raise_problems()
    with existing_store(config) as opened:
        if not dry_run:
            hold_alone(opened)
        keep: set[int] = set()
        if unused:
            with open_job(JobOptions(**options)) as job:
                keep = run_loop(stored.replies_in_use(job, opened, runs_code=run_code))
        say(
            stored.prune_lines(opened, keep, older_than, all_pipelines=all_pipelines, dry_run=dry_run), config
        )
        if not dry_run:
            drop_copied_rows(config.store_folder, None if all_pipelines else config.path)
