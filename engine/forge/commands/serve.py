"""`forge serve` and `forge chat`: the commands that keep a file's models open; and `forge view`."""

from pathlib import Path

import click

from forge.commands.frame import FILE, export_dotenv, log_option, registry_option
from forge.commands.streams import spool_streams
from forge.core.loop import on_signals


@click.command()
@click.argument("pipeline", type=FILE, required=False, callback=export_dotenv)
@click.option("--host", "address", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8642, show_default=True, help="0 takes a free one."
)
@registry_option
@log_option
def serve(pipeline: Path | None, address: str, port: int, registry: Path | None) -> None:
    """Offer a file's models as a gateway, with a web console."""
    import asyncio

    from forge.core.loop import run_loop
    from forge.serve.app import listen
    from forge.serve.host import Host

    async def until_signalled() -> int:
        loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
        with on_signals(lambda number: loop.call_soon_threadsafe(signals.put_nowait, number)):
            return await listen(Host(pipeline, registry), address, port, signals)

    spool_streams()
    raise click.exceptions.Exit(run_loop(until_signalled()))


@click.command()
@click.argument("target", metavar="[PIPELINE | OUTPUT.jsonl]", type=FILE, required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@click.option("--no-open", is_flag=True, help="Only print the address; do not open a browser.")
def view(target: Path | None, port: int, no_open: bool) -> None:
    """Study kept runs, or an output file, in a browser. It needs no model server."""
    import asyncio
    import os
    import sys

    from forge.core.loop import run_loop
    from forge.serve import view

    runs, first = view.runs_for(target)
    # Without a display, a browser for the terminal would take it over.
    has_display = sys.platform in ("darwin", "win32") or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    opens = bool(has_display) and sys.stderr.isatty() and not no_open

    async def until_signalled() -> None:
        loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
        with on_signals(lambda number: loop.call_soon_threadsafe(signals.put_nowait, number)):
            await view.view(runs, first, port, signals, opens=opens)

    run_loop(until_signalled())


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
    from forge.commands.terminal import ChatState, talk
    from forge.pipeline.config import read_config
    from forge.serve.host import Host

    host, opened = Host(pipeline, registry), AsyncExitStack()
    config = host.config
    if not config.settings.endpoints:
        read_config(pipeline, registry).document.raise_problems()  # It says how to name one.
    with closing(LoopThread()) as thread:
        try:
            thread.wait(opened.enter_async_context(host.service))
            all_answered = talk(ChatState(config, host.calls, thread, model, preset, agent))
        finally:
            thread.wait(opened.aclose())
    if not all_answered:
        raise click.exceptions.Exit(1)
