"""A pipeline's `exports`: further files, shaped from the rows that are ok."""

import logging
from functools import partial
from itertools import cycle

from msgspec import json

from forge.core.formats import RowFile
from forge.core.text import counted
from forge.pipeline.files import writer_for
from forge.results.placing import place_result
from forge.runs.job import Job

log = logging.getLogger("forge")


class Exports:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.paths = [export.path for export in job.pipeline.exports]
        self._writers = [writer_for(path, job.pipeline.config.plugins) for path in self.paths]

    def write(self, rows: RowFile, *, is_good: bool) -> None:
        """`rows` is the whole output."""
        shaped = RowFile(self._job.scratch / "export.jsonl")
        for export, writer in zip(self._job.pipeline.exports, self._writers, strict=True):
            count = 0
            with shaped.path.open("wb") as lines:
                for row, graph in zip(rows, cycle(self._job.graphs)):
                    if row.pop("_forge")["status"] == "ok" and (line := graph.exported(export, row)):
                        lines.write(json.encode(line) + b"\n")
                        count += 1
            path, _ = place_result(export.path, partial(writer.write, shaped), is_good=is_good)
            log.log(
                logging.INFO if count else logging.WARNING, "Exported %s to %s", counted(count, "row"), path
            )
