"""Fails the rows that a file's format cannot hold, so that the others can be written."""

from collections.abc import Callable
from itertools import count

from msgspec import json

from forge.core.errors import ErrorCode
from forge.core.formats import Row, RowFile
from forge.core.summary import Summary
from forge.core.text import one_line
from forge.pipeline.files import writer_for
from forge.results.tally import Tally
from forge.runs.destinations import Destinations
from forge.runs.job import Job

Echo = Callable[[bytes], object]


class Fitter:
    """Asks the writers that have `unfit`. A shard leaves this to the merge, which writes those files."""

    def __init__(self, job: Job, to: Destinations) -> None:
        self._job = job
        plugins = job.pipeline.config.plugins
        output = None if job.share else to.output
        self._unfit = output and getattr(writer_for(output, plugins), "unfit", None)
        self._exports = [
            (export, unfit)
            for export in (job.pipeline.exports if to.own_files and not job.share else ())
            if (unfit := getattr(writer_for(export.path, plugins), "unfit", None))
        ]

    def fit(self, place: int, row: Row) -> bool:
        """Changes the row if it must, and says whether it did. `place` is its line in the output."""
        facts, changed = row["_forge"], False
        for column, reason in self._unfit(row).items() if self._unfit else ():
            changed = True
            if column != "_forge":
                row[column] = None
                _fail(facts, column, reason)
            elif facts["error"]:
                facts["error"]["message"] = one_line(facts["error"]["message"], 2000)
        for export, unfit in self._exports if facts["status"] == "ok" else ():
            values = {column: value for column, value in row.items() if column != "_forge"}
            shaped = self._job.graphs[place % len(self._job.graphs)].exported(export, values)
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
            for place, row in enumerate(rows):
                self.fit(place, row)
                tally.add(place, row)
                lines.write(json.encode(row) + b"\n")
        fitted.replace(rows.path)
        counted = tally.summary()
        summary.combinations, summary.causes = counted.combinations, counted.causes

    def before(self, echo: Echo) -> Echo:
        """Rows are printed before the files are written, and must agree with them."""
        places = count()

        def fitted(line: bytes) -> None:
            row = json.decode(line)
            echo(json.encode(row) + b"\n" if self.fit(next(places), row) else line)

        return fitted if self._exports else echo


def _fail(facts: Row, step: str, message: str) -> None:
    if facts["status"] == "ok":
        facts.update(status="failed", error={"step": step, "code": ErrorCode.STEP.value, "message": message})
