"""The `forge` command. Each subcommand imports what it needs when it runs, so that start-up is quick."""

import click

from forge.commands.frame import Commands
from forge.commands.models import models
from forge.commands.plan import plan, store, validate
from forge.commands.run import diff, merge, run
from forge.commands.serve import chat, serve, view
from forge.commands.setup import doctor, init, plugins


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="forge-pipelines", prog_name="forge")
def main() -> None:
    """Run YAML pipelines of model calls over a prompt set.

    To begin: forge init my-job, then forge run my-job/pipeline.yaml
    """


for command in (run, merge, diff, init, validate, plan, store, view, serve, chat, doctor, models, plugins):
    main.add_command(command)
