"""`forge run`, `forge merge` and `forge diff`: the commands that end in a verdict."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from forge.commands.frame import FILE, freeze_modules, job_options
from forge.commands.streams import Streams, spool_streams
from forge.core.errors import Problem, UsageError
from forge.core.loop import on_signals, rare_collections, run_loop

if TYPE_CHECKING:
    from forge.core.figures import Flip, MaxDrop
    from forge.core.formats import Row
    from forge.core.summary import Summary
    from forge.pipeline.config import Config
    from forge.runs.execution import Execution
    from forge.runs.scheduler import Scheduler
    from forge.runs.shards import Shard


_RESULT_FILES = ("output", "junit", "summary", "report", "baseline")


def _result_options[T: Callable[..., Any]](command: T) -> T:
    """Where the rows and the verdicts go."""
    for option in (
        click.option("--report", type=FILE, help="Write a report as one HTML file."),
        click.option("--summary", type=FILE, help="Write the figures as JSON."),
        click.option("--junit", type=FILE, help="Write the gates as JUnit XML."),
        click.option("--baseline", type=FILE, help="An earlier JSONL output; fail a check whose rate fell."),
        click.option("-o", "--output", type=FILE, help="Where rows go, by extension; - is standard output."),
    ):
        command = option(command)
    return command


@click.command()
@job_options
@_result_options
@click.option("--until-decided", is_flag=True, help="Draw rows only until the gates' verdict is known.")
@click.option("--fresh", is_flag=True, help="Ask everything again, whatever is stored.")
@click.option("--batch", is_flag=True, help="Use batch APIs: half the price, and up to a day for each step.")
@click.option("--shard", metavar="I/N", help="Run share I of N of the rows, for `forge merge` to join.")
@click.option("--own-limits", is_flag=True, help="The shard has its own servers: do not divide their limits.")
@click.option("--ray", metavar="ADDRESS", help="Run the rows on a Ray cluster: HOST:PORT, auto or local.")
@click.option(
    "--worker-calls", is_flag=True, help="With --ray: workers call the endpoints, with their own keys."
)
@click.option("--metrics-port", type=click.IntRange(1, 65535), metavar="N", help="Serve metrics on loopback.")
@click.option("--metrics-file", type=FILE, help="Write Prometheus metrics to a file.")
def run(
    fresh: bool, batch: bool, ray: str | None, worker_calls: bool, metrics_port: int | None, **options: Any
) -> None:
    """Run a pipeline over its rows."""
    if ray is not None and batch:
        raise click.UsageError("--batch leaves the work to the provider, so it cannot go with --ray.")
    if ray is None and worker_calls:
        raise click.UsageError("--worker-calls goes with --ray")
    files = {name: options.pop(name) for name in (*_RESULT_FILES, "metrics_file")}
    streams = spool_streams()
    stdout = streams.stdout
    # What a plugin or a python step prints must not land among the rows.
    with rare_collections(), redirect_stdout(sys.stderr):
        from forge.runs.execution import Execution
        from forge.runs.job import JobOptions
        from forge.runs.outputs import Destinations, UnfitRows, open_job_for

        freeze_modules()
        shard = _shard(options.pop("shard"), options.pop("own_limits"))
        with (
            open_job_for(Destinations(**files), JobOptions(**options, shard=shard)) as (job, to),
            _scheduler(ray, job.pipeline.config if worker_calls else None) as scheduler,
        ):
            echo = (
                None
                if to.output
                else UnfitRows(job.phases[-1], to).before(_row_printer(stdout, is_sealed=bool(job.share)))
            )
            execution = Execution(
                job, to, fresh=fresh, batch=batch, metrics_port=metrics_port, echo=echo, scheduler=scheduler
            )
            summary = run_loop(
                _watched(execution, streams, rows_go_to_terminal=not to.output and stdout.isatty())
            )
            streams.finish_rows()
    _conclude(summary)


def _scheduler(ray: str | None, calls_of: Config | None) -> AbstractContextManager[Scheduler]:
    from forge.runs.scheduler import LocalScheduler

    if ray is None:
        return nullcontext(LocalScheduler())
    from forge.runs.ray.connection import connected

    return connected(ray, calls_of)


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


@click.command()
@job_options
@click.argument("shards", metavar="FILES...", nargs=-1, required=True, type=FILE)
@_result_options
def merge(shards: tuple[Path, ...], **options: Any) -> None:
    """Join the files of `run --shard`, and apply the gates."""
    files = {name: options.pop(name) for name in _RESULT_FILES}
    streams = spool_streams()
    with redirect_stdout(sys.stderr):
        from forge.runs.job import JobOptions
        from forge.runs.merge import merge_shards
        from forge.runs.outputs import Destinations, open_job_for

        with open_job_for(Destinations(**files), JobOptions(**options, offline=True)) as (job, to):
            summary = merge_shards(job, list(shards), to, None if to.output else _row_printer(streams.stdout))
            streams.finish_rows()
    _conclude(summary)


def _row_printer(stdout: TextIO, *, is_sealed: bool = False) -> Callable[[bytes], object]:
    """A terminal and a CI runner act on what they read. A shard's seal needs the very bytes."""
    from forge.core.text import printable_json

    if stdout.isatty() or (not is_sealed and not os.environ.keys().isdisjoint(("CI", "TF_BUILD"))):
        return lambda line: stdout.buffer.write(printable_json(line.decode()).encode())
    return stdout.buffer.write


def _conclude(summary: Summary) -> None:
    from forge.commands.logs import log_summary
    from forge.results.summaries import summary_lines

    log_summary(summary_lines(summary), summary)
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        _append_markdown(summary, Path(page))
    raise click.exceptions.Exit(summary.exit_code)


def _append_markdown(summary: Summary, page: Path) -> None:
    from forge.commands.logs import log
    from forge.results.summaries import markdown_of

    try:
        with page.open("a", encoding="utf-8", errors="replace") as file:
            file.write(markdown_of(summary))
    except OSError as error:
        # Nobody asked for it, and a container may inherit the variable without the file.
        log.warning("cannot add to GITHUB_STEP_SUMMARY, %s: %s", page, error.strerror)


def _max_drop(text: str) -> MaxDrop:
    if text == "chance":
        return "chance"
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError(f"{text} is neither a number from 0 to 1 nor chance")


def _better(text: str) -> tuple[str, str]:
    name, _, way = text.rpartition("=")
    if not name or way not in ("higher", "lower", "ignore"):
        raise ValueError(f"{text} is not NAME=higher, NAME=lower or NAME=ignore")
    return name, way


@click.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@click.option("--key", "keys", multiple=True, metavar="COLUMN", help="Match rows on this; may be repeated.")
@click.option(
    "--max-drop",
    type=_max_drop,
    default="0",
    metavar="SHARE",
    help="How much worse a check or score may get: 0 to 1, or chance.",
)
@click.option(
    "--score",
    "better",
    type=_better,
    multiple=True,
    metavar="NAME=WAY",
    help="Which way is better for a score: higher, lower, or ignore; may be repeated.",
)
def diff(
    old: Path, new: Path, keys: tuple[str, ...], max_drop: MaxDrop, better: tuple[tuple[str, Any], ...]
) -> None:
    """Compare the checks and scores in two runs' JSONL output."""
    from forge.core.text import one_line
    from forge.results.gates import baseline_gate
    from forge.results.text import answer_lines, flip_of, in_combination, overlap_of
    from forge.runs.diff import diff_outputs

    def show(row: Row, check: str, _: object, flip: Flip) -> None:
        click.echo(flip_of(flip, f" {one_line(check)}{in_combination(row['_forge']['matrix'])}"))
        for line in answer_lines(flip):
            click.echo(line)

    spool_streams()
    overlap, comparisons, unjudged = diff_outputs(old, new, list(keys), max_drop, dict(better), show)
    click.echo(overlap_of(overlap))
    held = True
    for matrix, by_check in comparisons:
        for name, comparison in by_check.items():
            gate = baseline_gate(name, comparison)
            click.echo(f"{gate.verdict} {gate.name}{in_combination(matrix)}: {gate.figures}")
            held &= gate.held
    if held and unjudged:
        name = one_line(unjudged[0])
        hint = f"Add --score {name}=higher, {name}=lower or {name}=ignore."
        message = f"{one_line(', '.join(unjudged))} changed, and the rows do not say which way is better"
        raise UsageError(Problem(message, hint=hint))
    raise click.exceptions.Exit(0 if held else 1)
