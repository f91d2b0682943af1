"""`forge validate`, `forge plan` and `forge store`: the commands that read a job and call no model."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forge.commands.frame import FILE, job_options
from forge.core.errors import Problem, UsageError
from forge.core.loop import run_loop

if TYPE_CHECKING:
    from forge.pipeline.config import Config
    from forge.store.replies import Store

_code_option = click.option(
    "--run-code", is_flag=True, help="Run python steps, so that the steps after them can be followed."
)


@click.command()
@job_options
def validate(**options: Any) -> None:
    """Check a pipeline and its input, and call no model."""
    from forge.core.text import counted
    from forge.runs.job import JobOptions, open_job
    from forge.runs.sessions import calls_for

    with open_job(JobOptions(**options)) as job:
        calls_for(job.pipeline)
        steps = counted(sum(len(phase.step_names) for phase in job.pipeline.phases), "step")
        steps += f" in {len(job.phases)} phases" * bool(job.later)
        click.echo(f"{options['pipeline']} is valid: {steps}, {counted(job.size, 'row')}")


@click.command()
@job_options
@_code_option
@click.option("--batch", is_flag=True, help="Price the calls as `forge run --batch` would send them.")
def plan(run_code: bool, batch: bool, **options: Any) -> None:
    """Show what a run would ask and cost, and call no model."""
    from forge.runs.job import JobOptions, open_job
    from forge.runs.plan.planner import Planner
    from forge.runs.plan.text import plan_lines
    from forge.runs.sessions import calls_for

    with open_job(JobOptions(**options)) as job, _existing_store(job.pipeline.config) as store:
        calls_for(job.pipeline)  # Refuses a budget that a run would refuse.
        planner = Planner(job, store, runs_code=run_code, batch=batch)
        run_loop(planner.replay.run(planner))
        _say(plan_lines(planner), job.pipeline.config)


def _existing_store(config: Config) -> closing[Store]:
    from forge.store.replies import Store

    return closing(Store(config.store_folder, config.path, create=False))


def _say(lines: Iterable[str], config: Config) -> None:
    from forge.runs.plan.text import safe_lines

    click.echo("\n".join(safe_lines(lines, config.settings)).rstrip())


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
    with _existing_store(config) as opened:
        _say(info_lines(opened), config)


@store.command()
@job_options
@click.option("--row", type=click.IntRange(1), metavar="N", help="As in _forge.row; default the first.")
@click.option("--phase", type=click.IntRange(1), default=1, metavar="N", help="Whose row; default the first.")
@_code_option
def show(row: int | None, phase: int, run_code: bool, **options: Any) -> None:
    """Show a row's requests, replies, reasoning and tool results."""
    from forge.core.text import counted
    from forge.runs.job import JobOptions, open_job
    from forge.runs.plan.stored import Transcript

    with open_job(JobOptions(**options)) as job, _existing_store(job.pipeline.config) as opened:
        if phase > len(job.phases):
            raise UsageError(f"there is no phase {phase}: the pipeline has {len(job.phases)}")
        row = row or (next(job.items()).number if phase == 1 else 1)
        if phase == 1 and job.position(row) < 0:
            if job.sample and row <= job.sample.of_rows:
                raise UsageError(f"row {row} is not in this sample")
            count = job.sample.of_rows if job.sample else job.checked_input.count
            raise UsageError(f"there is no row {row}: the input has {counted(count, 'row')}")
        transcript = Transcript(job, opened, runs_code=run_code)
        run_loop(transcript.replay.run(transcript, (phase - 1, row)))
        if not transcript.lines:
            hint = transcript.replay.cut_off_by
            raise UsageError(Problem(f"the stored replies give phase {phase} no row {row}", hint=hint))
        _say(transcript.lines, job.pipeline.config)


@store.command()
@job_options
@click.option("--unused", is_flag=True, help="Drop replies that this pipeline and input do not use.")
@click.option(
    "--older-than", type=click.FloatRange(0), metavar="DAYS", help="Drop replies bought before then."
)
@click.option("--all-pipelines", is_flag=True, help="Also those that other pipelines bought or used.")
@click.option("--dry-run", is_flag=True, help="Only say how many would go.")
@_code_option
def prune(
    unused: bool, older_than: float | None, all_pipelines: bool, dry_run: bool, run_code: bool, **options: Any
) -> None:
    """Drop replies and give their space back. With both conditions, a reply must meet both."""
    from forge.pipeline.config import read_config
    from forge.runs.job import JobOptions, open_job
    from forge.runs.plan import stored
    from forge.store.history import drop_copied_rows
    from forge.store.prune import lock_exclusively

    if not unused and older_than is None:
        raise UsageError("say what to drop: --unused, --older-than DAYS, or both")
    for name in ("limit", "sample"):
        if options[name]:
            hint = "It would drop every other row's replies."
            raise UsageError(Problem(f"prune takes no --{name}", hint=hint))
    config = read_config(options["pipeline"], options["registry"], needs_endpoints=False)
    config.document.raise_problems()
    with _existing_store(config) as opened:
        if not dry_run:
            lock_exclusively(opened)
        keep: set[int] = set()
        if unused:
            with open_job(JobOptions(**options)) as job:
                keep = run_loop(stored.replies_in_use(job, opened, runs_code=run_code))
        _say(
            stored.prune_lines(opened, keep, older_than, all_pipelines=all_pipelines, dry_run=dry_run), config
        )
        if not dry_run:
            drop_copied_rows(config.store_folder, None if all_pipelines else config.path)
