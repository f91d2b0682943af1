"""`forge run`."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from forge.commands.frame import FILE, RESULT_FILES, job_options, on_signals, result_options
from forge.commands.printing import conclude, row_printer
from forge.commands.streams import Streams, spool_streams
from forge.core.loop import run_loop

if TYPE_CHECKING:
    from forge.core.summary import Summary
    from forge.runs.execution import Execution
    from forge.runs.scheduler import Scheduler
    from forge.runs.shards import Shard


@click.command()
@job_options
@result_options
@click.option("--fresh", is_flag=True, help="Ask everything again, whatever is stored.")
@click.option("--batch", is_flag=True, help="Use batch APIs: half the price, and up to a day for each step.")
@click.option("--shard", metavar="I/N", help="Run share I of N of the rows, for `forge merge` to join.")
@click.option("--own-limits", is_flag=True, help="The shard has its own servers: do not divide their limits.")
@click.option("--ray", metavar="ADDRESS", help="Run the rows on a Ray cluster: HOST:PORT, auto or local.")
@click.option("--metrics-port", type=click.IntRange(1, 65535), metavar="N", help="Serve metrics on loopback.")
@click.option("--metrics-file", type=FILE, help="Write Prometheus metrics to a file.")
def run(fresh: bool, batch: bool, ray: str | None, metrics_port: int | None, **options: Any) -> None:
    """Run a pipeline over its rows."""
    if ray is not None and batch:
        raise click.UsageError("--batch leaves the work to the provider, so it cannot go with --ray.")
    files = {name: options.pop(name) for name in (*RESULT_FILES, "metrics_file")}
    streams = spool_streams()
    stdout = streams.stdout
    # What a plugin or a python step prints must not land among the rows.
    with _rare_collections(), redirect_stdout(sys.stderr):
        from forge.runs.execution import Execution
        from forge.runs.job import JobOptions
        from forge.runs.outputs import Destinations, UnfitRows, open_job_for

        shard = _shard(options.pop("shard"), options.pop("own_limits"))
        with (
            open_job_for(Destinations(**files), JobOptions(**options, shard=shard)) as (job, to),
            _scheduler(ray) as scheduler,
        ):
            echo = (
                None
                if to.output
                else UnfitRows(job, to).before(row_printer(stdout, is_sealed=bool(job.share)))
            )
            execution = Execution(
                job, to, fresh=fresh, batch=batch, metrics_port=metrics_port, echo=echo, scheduler=scheduler
            )
            summary = run_loop(
                _watched(execution, streams, rows_go_to_terminal=not to.output and stdout.isatty())
            )
            streams.finish_rows()
    conclude(summary)


def _scheduler(ray: str | None) -> AbstractContextManager[Scheduler]:
    from forge.runs.scheduler import LocalScheduler

    if ray is None:
        return nullcontext(LocalScheduler())
    from forge.runs.ray.connection import connected

    return connected(ray)


def _shard(given: str | None, own_limits: bool) -> Shard | None:
    from forge.runs.shards import Shard

    if given is None:
        if own_limits:
            raise click.UsageError("--own-limits goes with --shard")
        return None
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", given)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter(
            f"{given!r} is not I/N with I from 1 to N, such as 2/4", param_hint="--shard"
        )
    return Shard(int(found[1]), int(found[2]), own_limits)


async def _watched(execution: Execution, streams: Streams, *, rows_go_to_terminal: bool) -> Summary:
    import asyncio

    from forge.commands.progress import Progress

    def interrupt(number: int) -> None:
        streams.hurry(number)
        loop.call_soon_threadsafe(execution.interrupt, number)

    loop = asyncio.get_running_loop()
    progress = asyncio.create_task(Progress(execution).show(rows_go_to_terminal=rows_go_to_terminal))
    try:
        with on_signals(interrupt):
            return await execution.run()
    finally:
        progress.cancel()
        await asyncio.gather(progress, return_exceptions=True)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Thousands of waiting rows make each garbage collection slow, and a run makes few cycles."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, 10, 10)
    try:
        yield
    finally:
        gc.set_threshold(*before)
