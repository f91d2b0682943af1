"""The files that a run leaves behind."""

from functools import partial
from pathlib import Path

from forge.core.errors import SetupError
from forge.core.formats import RowFile
from forge.core.summary import Summary
from forge.pipeline.files import writer_for
from forge.results.figures import json_of
from forge.results.junit import junit_of
from forge.results.placing import partial_name, place, place_bytes, place_result
from forge.runs.baseline import Baseline
from forge.runs.destinations import Destinations
from forge.runs.exports import Exports
from forge.runs.fitting import Fitter
from forge.runs.history import Stamp
from forge.runs.job import Job
from forge.runs.overwriting import check_overwrites
from forge.runs.seals import Sealer


class Publisher:
    """Checks every destination when it is made, which is before any call."""

    def __init__(self, job: Job, to: Destinations, inputs: list[Path]) -> None:
        self._to = to
        self._job = job
        self.output: Stamp | None = None
        config = job.pipeline.config
        self._exports = Exports(job) if to.own_files and not job.share else None
        self.sealer = (
            Sealer(job, job.share.shard, to.output, seeks_drift=bool(to.baseline)) if job.share else None
        )
        self._writer = to.output and (self.sealer or writer_for(to.output, config.plugins))
        if check_input := getattr(self._writer, "check_input", None):
            check_input(job.intake.rows)
        self._fitter = Fitter(job, to)
        row_files = [*filter(None, [to.output]), *(self._exports.paths if self._exports else [])]
        others = filter(None, [to.metrics_file, to.junit, to.summary, to.report])
        check_overwrites(job, to, [*row_files, *map(partial_name, row_files), *others], inputs)
        self._baseline = Baseline(to.baseline, job) if to.baseline else None

    def publish(self, rows: RowFile, summary: Summary) -> None:
        """Adds rows that fit no file, and the baseline, to `summary`. Verdicts are written last."""
        try:
            self._fitter.fit_all(rows, summary)
        except OSError as error:
            raise SetupError(f"cannot write the rows: {error.strerror or error}") from None
        if self._job.share and self.sealer:
            summary.shard = self._job.share.note
            for combination in summary.combinations:
                combination.may_fail = self._job.pipeline.may_fail(self._job.intake.count)
            self.sealer.seal(rows, summary)
        self._write_rows(rows, summary)
        if self._baseline and not summary.shard:
            self._baseline.judge(rows, summary)
        if self._to.report:
            from forge.results.report import write_report

            place(self._to.report, partial(write_report, summary, rows))
        if self._to.summary:
            place_bytes(self._to.summary, json_of(summary))
        if self._to.junit:
            place_bytes(self._to.junit, junit_of(summary))

    def close(self) -> None:
        if self._baseline:
            self._baseline.close()

    def _write_rows(self, rows: RowFile, summary: Summary) -> None:
        if self._to.output and self._writer:
            # A shard may have no ok row, and the merge must not find an earlier file in its place.
            is_good = summary.is_complete and bool(summary.ok or summary.shard)
            path, status = place_result(self._to.output, partial(self._writer.write, rows), is_good=is_good)
            self.output, summary.output = Stamp.of(path, status), str(path)
        if self._exports and summary.is_complete and summary.ok:
            self._exports.write(rows, is_good=not summary.has_too_many_failures)
