"""Puts the shards of a job back together as the output of a single run."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import json

from forge.core.errors import Problem, SetupError, UsageError
from forge.core.formats import RowFile
from forge.core.summary import ModelUse, PhaseResult, Summary
from forge.results.tally import Tally
from forge.runs.inputs import input_files
from forge.runs.job import Job
from forge.runs.outputs import Destinations, Publisher, UnfitRows
from forge.runs.phases import flow_of
from forge.runs.shards import VERSION, Origin, ShardFooter, origin_of, read_footer
from forge.store.history import Counts, Recorder
from forge.store.scratch import InOrder

_MOST_NAMED = 20
_AGAIN = "Copy the file byte for byte, line endings included, or run that shard again."
_DIFFERENCES = {
    "pipeline": ("from another pipeline", "Its steps, checks or exports, or a file that they name, differ."),
    "vars": ("with other vars or files", "Give merge the --var options that the shards had."),
    "input": ("on another input", "Give merge the -i, --limit, --sample and --seed that the shards had."),
}


class _File(NamedTuple):
    path: Path
    footer: ShardFooter
    size: int
    """Of its rows."""


def merge_shards(
    job: Job, paths: list[Path], to: Destinations, echo: Callable[[bytes], object] | None = None
) -> Summary:
    """Raises UsageError, with nothing written, unless `paths` are all the shards of this job, each whole."""
    if job.later:
        raise UsageError("a pipeline with 'then' has no shards to merge")
    files = _checked(paths, origin_of(job))
    if to.baseline and (stale := [file.path for file in files if file.footer.may_hide_drift]):
        message, hint = "it reused stored replies, which hide drift", "Run that shard with --baseline too."
        raise UsageError(*(Problem(message, str(path), hint=hint) for path in stale))
    config, counts = job.pipeline.config, Counts()
    with (
        closing(Publisher(job, to, [*input_files(job.input), *paths])) as publisher,
        Recorder(lambda: counts, config.settings.scrub) as recorder,
    ):
        recorder.begin(config.store_folder, config.path, job.size, [*job.marks, "merge"])
        publisher.kept.layout.calls_missing = "A merge has no calls. Each shard's own run has them."
        rows = RowFile(job.scratch / "output.jsonl")
        try:
            summary = _interleave(job, files, rows)
            if echo is not None:
                echo = UnfitRows(job, to).before(echo)
                with rows.path.open("rb") as lines:
                    for line in lines:
                        echo(line)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot write the rows: {error}") from None
        _add_spending(summary, [file.footer for file in files])
        rows = publisher.end_phase(job, rows, summary)
        summary.phases = [PhaseResult(flow_of(job))] if job.input.reshaping.keys else []
        publisher.publish(rows, summary)
        counts.done, counts.failed = summary.rows, summary.failed
        counts.add_spending(summary.models, summary.reused)
        publisher.record(recorder, summary)
    return summary


def _checked(paths: list[Path], origin: Origin) -> list[_File]:
    files, problems = [], []
    for path in paths:
        try:
            files.append(_opened(path, origin))
        except UsageError as error:
            problems += error.problems
    if problems := problems or list(_faults_of_the_set(files)):
        raise UsageError(*problems)
    return sorted(files, key=lambda file: file.footer.shard)


def _opened(path: Path, origin: Origin) -> _File:
    def refusal(message: str, hint: str | None = None) -> UsageError:
        return UsageError(Problem(message, str(path), hint=hint))

    try:
        with path.open("rb") as file:
            footer, size = read_footer(file)
        if footer is None:
            raise refusal("it is cut short, or is not the output of `forge run --shard`", _AGAIN)
        if footer.version != VERSION:
            raise refusal("another version of forge wrote it", "Use one version for the shards and merge.")
        name = f"shard {footer.shard}/{footer.of}"
        for part, (how, hint) in _DIFFERENCES.items():
            if getattr(footer.origin, part) != getattr(origin, part):
                raise refusal(f"{name} was run {how}", hint)
        if not footer.complete:
            raise refusal(f"{name} is incomplete", "Run it again; it carries on from where it stopped.")
        found, checksum = _File(path, footer, size), hashlib.sha256()
        for line in _lines(found):
            checksum.update(line)
    except OSError as error:
        raise refusal(f"cannot read it: {error.strerror or error}") from None
    if checksum.hexdigest() != footer.sha256:
        raise refusal(f"the rows of {name} were changed after it wrote them", _AGAIN)
    return found


def _faults_of_the_set(files: list[_File]) -> Iterator[Problem]:
    first = files[0]
    count, asked = first.footer.of, first.footer.asked
    if other := next((file for file in files if file.footer.of != count), None):
        message = f"{first.path} is one of {count} shards, but {other.path} is one of {other.footer.of}"
        yield Problem(message, hint="Leave out the files of an earlier split.")
        return
    seen: dict[int, Path] = {}
    for path, footer, _ in files:
        if footer.shard in seen:
            yield Problem(f"shard {footer.shard}/{count} is given twice: {seen[footer.shard]} and {path}")
        seen[footer.shard] = path
        for what in sorted(asked.keys() | footer.asked.keys()):
            if (own := footer.asked.get(what)) != asked.get(what):
                yield Problem(f"{what} was {asked.get(what)!r} for {first.path}, but {own!r} for {path}")
    missing = (f"{index}/{count}" for index in range(1, count + 1) if index not in seen)
    if named := list(islice(missing, _MOST_NAMED)):
        more = count - len(seen) - len(named)
        yield Problem(f"missing: shard {', '.join(named)}{f' and {more:,} more' if more else ''}")


def _lines(file: _File) -> Iterator[bytes]:
    left = file.size
    with file.path.open("rb") as lines:
        while left and (line := lines.readline(left)):
            left -= len(line)
            yield line


def _interleave(job: Job, files: list[_File], rows: RowFile) -> Summary:
    """One file is open at a time, however many shards there are. Rows wait on disk for their turn."""
    tally, combinations = Tally(job.pipeline), len(job.graphs)
    with rows.path.open("wb") as spool, closing(InOrder(spool.write)) as in_order:
        for file in files:
            for number, line in enumerate(_lines(file)):
                row = json.decode(line)
                place = job.position(row["_forge"]["row"]) * combinations + number % combinations
                tally.add(place, row)
                in_order.add(place, line)
        if tally.done != job.size or spool.tell() != sum(file.size for file in files):
            raise UsageError(f"the shards do not hold each of the job's {job.size:,} rows once")
    return tally.summary()


def _add_spending(summary: Summary, footers: list[ShardFooter]) -> None:
    summary.reused = sum(footer.reused for footer in footers)
    summary.seconds = max(footer.seconds for footer in footers)
    for name in sorted({name for footer in footers for name in footer.models}):
        uses = [footer.models[name] for footer in footers if name in footer.models]
        prices = [use.usd for use in uses if use.usd is not None]
        counts = ("calls", "failed_calls", "input_tokens", "output_tokens", "cached_tokens")
        summary.models[name] = ModelUse(
            **{count: sum(getattr(use, count) for use in uses) for count in counts},
            usd=sum(prices) if prices else None,
            seconds=[each for use in uses for each in use.seconds],
        )
