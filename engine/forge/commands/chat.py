"""`forge chat`."""

from pathlib import Path

import click

from forge.commands.frame import FILE, export_dotenv, registry_option


@click.command()
@click.argument("pipeline", type=FILE, required=False, callback=export_dotenv)
@click.option("--model", help="In place of the file's default.")
@click.option("--preset", help="Sampling settings, such as chat or precise.")
@click.option("--agent", is_flag=True, help="Answer with a planner and specialists.")
@registry_option
def chat(
    pipeline: Path | None, model: str | None, preset: str | None, agent: bool, registry: Path | None
) -> None:
    """Chat with a file's models. /help lists the commands."""
    from contextlib import AsyncExitStack, closing

    from forge.api import LoopThread
    from forge.commands.chat_terminal.desk import Desk
    from forge.commands.chat_terminal.talk import talk
    from forge.pipeline.config import read_config
    from forge.serve.host import Host

    host, opened = Host(pipeline, registry), AsyncExitStack()
    config = host.config
    if not config.settings.endpoints:
        read_config(pipeline, registry).document.raise_problems()  # It says how to name one.
    with closing(LoopThread()) as thread:
        try:
            thread.wait(opened.enter_async_context(host.service))
            all_answered = talk(Desk(config, host.calls, thread, model, preset, agent))
        finally:
            thread.wait(opened.aclose())
    if not all_answered:
        raise click.exceptions.Exit(1)
