"""`forge serve`."""

from pathlib import Path

import click

from forge.commands.frame import FILE, export_dotenv, log_option, on_signals, registry_option
from forge.commands.streams import spool_streams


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
