"""The files that a run leaves behind. Every one is checked before any call, and put in place at the end."""

__lazy_modules__ = ["forge.results.output_rows", "forge.runs.baseline"]

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct, json
from msgspec.structs import asdict, replace

from forge.core.certificates import BUNDLE_VARIABLES
from forge.core.errors import ErrorCode, Problem, SetupError, UsageError
from forge.core.formats import Row, RowFile
from forge.core.summary import Summary
from forge.core.text import counted, one_line
from forge.pipeline.config import writer_for
from forge.pipeline.endpoints import registry_file
from forge.results.atomic_write import (
    check_targets,
    is_same_file,
    partial_name,
    place,
    place_bytes,
    place_result,
    refuse_target,
)
from forge.results.ci_files import failed_until_written, json_of, junit_of
from forge.results.output_rows import finished_rows
from forge.results.tally import Tally
from forge.results.text import combination_finder
from forge.runs.baseline import Baseline
from forge.runs.job import Job, JobOptions, open_job
from forge.runs.row import Graph
from forge.runs.shards import ShardWriter
from forge.steps.prompt import media_type_of
from forge.store.history import FileId, Recorder
from forge.store.run_files import PhaseLayout, RunFiles

log = logging.getLogger("forge")
Echo = Callable[[bytes], object]
_IN_STORE = ("store.sqlite*", "chats.sqlite*", "runtime.json", "runs", "runs/**", ".gitignore", "**/*.lock")


class Destinations(Struct, frozen=True):
    output: Path | None = None
    metrics_file: Path | None = None
    junit: Path | None = None
    summary: Path | None = None
    report: Path | None = None
    baseline: Path | None = None
    """An earlier output to compare with. It is only read."""
    registry: Path | None = None
    """The one that the command names, which no result may replace."""
    own_files: bool = True
    """Whether the pipeline's own files are written: its `exports`, and its `output` if no other is given."""


@contextmanager
def open_job_for(given: Destinations, options: JobOptions) -> Iterator[tuple[Job, Destinations]]:
    """The job, and where its results go. Neither a sample nor a shard may replace the whole output."""
    with failed_until_written(options.pipeline, asdict(given)), open_job(options) as job:
        own_files, whole = given.own_files and not options.may_leave_rows_out, job.phases[-1].pipeline.output
        if given.baseline and job.later:
            hint = "Compare two outputs with `forge diff`."
            raise UsageError(Problem("--baseline cannot go with 'then'", hint=hint))
        output = given.output or (whole if own_files else None)
        if str(output) == "-":
            output = None
        if output and job.share and whole and is_same_file(output, whole):
            output = job.share.shard.file_beside(output)
        yield job, replace(given, output=output, own_files=own_files, registry=options.registry)


class Publisher:
    """Checks every destination when it is made, which is before any call."""

    def __init__(self, job: Job, to: Destinations, inputs: list[Path]) -> None:
        self._to = to
        self._job = job
        self.output: FileId | None = None
        self.shard_writer = (
            ShardWriter(job, job.share.shard, to.output, seeks_drift=bool(to.baseline)) if job.share else None
        )
        *earlier, last = job.phases
        self._files = [
            PhaseFiles(each, replace(to, output=each.pipeline.output if to.own_files else None))
            for each in earlier
        ]
        self._files.append(PhaseFiles(last, to, self.shard_writer))
        row_files = [path for files in self._files for path in files.paths]
        others = filter(None, [to.metrics_file, to.junit, to.summary, to.report])
        check_overwrites(job, to, [*row_files, *map(partial_name, row_files), *others], inputs)
        self.baseline = Baseline(to.baseline, job) if to.baseline else None
        config = job.pipeline.config
        self.kept = RunFiles(job.scratch / "kept", config.settings.current_secrets)
        if to.baseline and not job.share:
            self.kept.add_baseline(finished_rows(to.baseline, config.plugins))

    def end_phase(self, job: Job, rows: RowFile, summary: Summary) -> RowFile:
        """Every phase's rows pass through here. Writes its files, and gives the rows as they are shown."""
        files = self._files[job.binding.phase]
        try:
            files.unfit_rows.fit_all(rows, summary)
            # A shard keeps what is hidden, which the exports of the merge may read.
            shown = rows if job.share else job.shown_rows(rows)
        except OSError as error:
            raise SetupError(f"cannot write the rows: {error.strerror or error}") from None
        if job.binding.phase:
            summary.comparisons = []  # Each combination has rows of its own, so none are pairs.
        if job.share and self.shard_writer:
            summary.shard, summary.comparisons = job.share.note, []
            for combination in summary.combinations:
                combination.may_fail = job.pipeline.may_fail(job.checked_input.count)
            self.shard_writer.end(rows, summary)
        checks = {check.name: check.that.source for check in job.pipeline.checks}
        self.kept.add_phase(shown, PhaseLayout(job.key_columns, job.pipeline.step_names, checks))
        self.output = files.write(rows, shown, summary)
        return shown

    def publish(
        self, rows: RowFile, summary: Summary, amend: Callable[[Summary], None] | None = None
    ) -> None:
        """Adds the baseline and `amend`'s changes to the run's `summary`, and writes the verdicts."""
        summary.selection = self._job.selection()
        if self.baseline and not summary.shard:
            self.baseline.judge(rows, summary)
        if amend:
            amend(summary)
        self.kept.end()
        if self._to.report:
            from forge.results.report import write_report

            place(self._to.report, partial(write_report, self.kept.masked(summary), self.kept.folder))
        if self._to.summary:
            place_bytes(self._to.summary, json_of(summary))
        if self._to.junit:
            place_bytes(self._to.junit, junit_of(summary))

    def record(self, recorder: Recorder, summary: Summary) -> None:
        recorder.finish(self.kept.masked(summary), self.kept.folder, self.output)

    def close(self) -> None:
        if self.baseline:
            self.baseline.close()


class PhaseFiles:
    """One phase's output and exports."""

    def __init__(self, job: Job, to: Destinations, shard_writer: ShardWriter | None = None) -> None:
        self._output = to.output
        self._exports = Exports(job) if to.own_files and not job.share else None
        self._writer = to.output and (shard_writer or writer_for(to.output, job.pipeline.config.plugins))
        if check := getattr(self._writer, "check_input", None):
            check(job.shown_rows(job.checked_input.rows))
        self.unfit_rows = UnfitRows(job, to)
        self.paths = [*filter(None, [to.output]), *(self._exports.paths if self._exports else [])]

    def write(self, rows: RowFile, shown: RowFile, summary: Summary) -> FileId | None:
        written = None
        if self._output and self._writer:
            # A shard may have no ok row, and the merge must not find an earlier file in its place.
            is_good = summary.is_complete and bool(summary.ok or summary.shard)
            path, status = place_result(self._output, partial(self._writer.write, shown), is_good=is_good)
            written, summary.output = FileId.of(path, status), str(path)
        if self._exports and summary.is_complete and summary.ok:
            self._exports.write(rows, is_good=not summary.has_too_many_failures)
        return written


def _graph_finder(job: Job) -> Callable[[Row], Graph]:
    """From a row's `_forge`."""
    combination_of = combination_finder([graph.matrix for graph in job.graphs])
    return lambda facts: job.graphs[combination_of(facts["matrix"])]


class Exports:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.paths = [export.path for export in job.pipeline.exports]
        self._writers = [writer_for(path, job.pipeline.config.plugins) for path in self.paths]

    def write(self, rows: RowFile, *, is_good: bool) -> None:
        """`rows` is the whole output."""
        shaped, graph_of = RowFile(self._job.scratch / "export.jsonl"), _graph_finder(self._job)
        for export, writer in zip(self._job.pipeline.exports, self._writers, strict=True):
            count = 0
            with shaped.path.open("wb") as lines:
                for row in rows:
                    graph = graph_of(facts := row.pop("_forge"))
                    if facts["status"] == "ok" and (line := graph.exported(export, row, facts["steps"])):
                        lines.write(json.encode(line) + b"\n")
                        count += 1
            path, _ = place_result(export.path, partial(writer.write, shaped), is_good=is_good)
            log.log(
                logging.INFO if count else logging.WARNING, "Exported %s to %s", counted(count, "row"), path
            )


class UnfitRows:
    """Asks the writers that have `unfit`. A shard leaves this to the merge, which writes those files."""

    def __init__(self, job: Job, to: Destinations) -> None:
        self._job = job
        self._graph_of = _graph_finder(job)
        plugins = job.pipeline.config.plugins
        output = None if job.share else to.output
        self._unfit = output and getattr(writer_for(output, plugins), "unfit", None)
        self._exports = [
            (export, unfit)
            for export in (job.pipeline.exports if to.own_files and not job.share else ())
            if (unfit := getattr(writer_for(export.path, plugins), "unfit", None))
        ]

    def fit(self, row: Row) -> bool:
        """Changes the row if it must, and says whether it did."""
        facts, changed = row["_forge"], False
        graph = self._graph_of(facts)
        for column, reason in self._unfit(graph.shown(row)).items() if self._unfit else ():
            changed = True
            if column != "_forge":
                row[column] = None
                _fail(facts, column, reason)
            elif facts["error"]:
                facts["error"]["message"] = one_line(facts["error"]["message"], 2000)
        for export, unfit in self._exports if facts["status"] == "ok" else ():
            values = {column: value for column, value in row.items() if column != "_forge"}
            shaped = graph.exported(export, values, facts["steps"])
            for reason in unfit(shaped or {}).values():
                changed = True
                _fail(facts, f"exports.{export.path.name}", reason)
        return changed

    def fit_all(self, rows: RowFile, summary: Summary) -> None:
        """Rewrites `rows`, and counts them into `summary` anew."""
        if not (self._unfit or self._exports):
            return
        tally, fitted = Tally(self._job.pipeline), rows.path.with_name("fitted.jsonl")
        with fitted.open("wb") as lines:
            for number, row in enumerate(rows):
                self.fit(row)
                tally.add(number, row)
                lines.write(json.encode(row) + b"\n")
        fitted.replace(rows.path)
        counted = tally.summary()
        summary.combinations, summary.causes = counted.combinations, counted.causes
        summary.comparisons = counted.comparisons

    def before(self, echo: Echo) -> Echo:
        """Rows are printed before the files are written, and must agree with them."""
        has_hidden = bool(self._job.binding.hidden) and not self._job.share

        def fitted(line: bytes) -> None:
            row = json.decode(line)
            is_changed = self.fit(row) or has_hidden
            echo(json.encode(self._job.graphs[0].shown(row)) + b"\n" if is_changed else line)

        return fitted if self._exports or has_hidden else echo


def _fail(facts: Row, step: str, message: str) -> None:
    if facts["status"] == "ok":
        facts.update(status="failed", error={"step": step, "code": ErrorCode.STEP.value, "message": message})


def check_overwrites(job: Job, to: Destinations, targets: list[Path], inputs: list[Path]) -> None:
    store = job.pipeline.config.store_folder.resolve()
    for path in targets:
        if to.baseline and is_same_file(to.baseline, path):
            # A run that fell short would become the standard, and the same command would then pass.
            hint = "Compare with a copy of it, or write to another file."
            raise UsageError(Problem(f"this run would overwrite its baseline, {to.baseline}", hint=hint))
        if (real := path.resolve()).is_relative_to(store) and any(
            map(real.relative_to(store).full_match, _IN_STORE)
        ):
            raise refuse_target(path, "part of the store")
        if kind := _kind_only_read(path):
            raise refuse_target(path, f"{kind}, which a step may read")
    check_targets(targets, [*inputs, store, *_files_read(job, to.registry)])


def _files_read(job: Job, registry: Path | None) -> Iterator[Path]:
    config = job.pipeline.config
    yield from config.plugins.files.values()
    yield from config.included
    yield from (file for table in config.tables.values() for file in table.files)
    yield from filter(
        None, (config.path, config.folder / ".env", registry_file(registry, config.environment))
    )
    yield from (Path(each.runtime.model) for each in config.settings.endpoints if each.runtime)
    yield from (Path(name) for name in map(config.environment.get, BUNDLE_VARIABLES) if name)
    if job.input.path == "-":
        yield Path("/dev/stdin")


def _kind_only_read(path: Path) -> str | None:
    """Data may name an image, and code may import more code, so these are known only by their kind."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    if path.resolve().suffix == ".py":
        return "Python code"
    with path.open("rb") as file:
        return "an image" if media_type_of(file.read(12)) else None
