"""`forge plan`."""

from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from forge.commands.frame import job_options
from forge.core.loop import run_loop

if TYPE_CHECKING:
    from forge.pipeline.config import Config
    from forge.store.replies import Store

code_option = click.option(
    "--run-code", is_flag=True, help="Run python steps, so that the steps after them can be followed."
)


@click.command()
@job_options
@code_option
@click.option("--batch", is_flag=True, help="Price the calls as `forge run --batch` would send them.")
def plan(run_code: bool, batch: bool, **options: Any) -> None:
    """Show what a run would ask and cost, and call no model."""
    from forge.runs.job import JobOptions, open_job
    from forge.runs.plan.planner import Planner
    from forge.runs.plan.text import plan_lines
    from forge.runs.sessions import calls_for

    with open_job(JobOptions(**options)) as job, existing_store(job.pipeline.config) as store:
        calls_for(job.pipeline)  # Refuses a budget that a run would refuse.
        planner = Planner(job, store, runs_code=run_code, batch=batch)
        run_loop(planner.replay.run(planner))
        say(plan_lines(planner), job.pipeline.config)


def existing_store(config: Config) -> closing[Store]:
    from forge.store.replies import Store

    return closing(Store(config.store_folder, config.path, create=False))


def say(lines: Iterable[str], config: Config) -> None:
    from forge.runs.plan.text import harmless

    click.echo("\n".join(harmless(lines, config.settings)).rstrip())
