"""`forge plan`."""

from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from forge.commands.frame import job_options
from forge.core.loop import run_loop

if TYPE_CHECKING:
    from forge.call.store import Store
    from forge.pipeline.config import Config

code_option = click.option(
    "--run-code", is_flag=True, help="Run python steps, so that the steps after them can be followed."
)


@click.command()
@job_options
@code_option
def plan(run_code: bool, **options: Any) -> None:
    """Show what a run would ask and cost, and call no model."""
    from forge.replay.plan_text import plan_lines
    from forge.replay.planner import Planner
    from forge.runs.job import JobOptions, open_job

    with open_job(JobOptions(**options)) as job, existing_store(job.pipeline.config) as store:
        job.governor()  # Refuses a budget that a run would refuse.
        planner = Planner(job, store, runs_code=run_code)
        run_loop(planner.replay())
        say(plan_lines(planner), job.pipeline.config)


def existing_store(config: Config) -> closing[Store]:
    from forge.call.store import Store

    return closing(Store(config.store_folder, config.path, create=False))


def say(lines: Iterable[str], config: Config) -> None:
    from forge.replay.wording import harmless

    click.echo("\n".join(harmless(lines, config.settings)).rstrip())
