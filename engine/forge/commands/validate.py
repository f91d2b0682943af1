"""`forge validate`."""

from typing import Any

import click

from forge.commands.frame import job_options


@click.command()
@job_options
def validate(**options: Any) -> None:
    """Check a pipeline and its input, and call no model."""
    from forge.core.text import counted
    from forge.runs.job import JobOptions, open_job
    from forge.runs.sessions import calls_for

    with open_job(JobOptions(**options)) as job:
        calls_for(job.pipeline)
        steps = counted(len(job.pipeline.step_names), "step")
        click.echo(f"{options['pipeline']} is valid: {steps}, {counted(job.size, 'row')}")
