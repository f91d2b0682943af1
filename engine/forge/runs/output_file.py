"""An output file as a run that can be viewed, with the figures that its rows alone can give."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import json

from forge.core.compression import format_of
from forge.core.errors import Problem, UsageError
from forge.core.formats import Row
from forge.pipeline.config import Config, check_exists, read_config
from forge.pipeline.model import Check, InputSpec, Pipeline, Score, Variant
from forge.results.output_rows import OTHER_FORMATS, USUAL_AGGREGATES, OutputScan, output_rows
from forge.results.report.kept import KeptRun
from forge.results.tally import Tally
from forge.store.run_files import Layout
from forge.templating.compiler import Compiler

_HINT = "Give a pipeline, or the JSONL output of `forge run` or `forge merge`."
_NO_CALLS = "An output file does not hold what was sent. View the pipeline to see its kept runs, which do."


def run_of_output(path: Path) -> KeptRun:
    """Raises UsageError unless it is forge's JSONL output."""
    check_exists(path)
    if format_of(path) in OTHER_FORMATS:
        raise UsageError(
            Problem("no kept run wrote it, and only JSONL can be viewed alone", str(path), hint=_HINT)
        )
    config = read_config(None, offline=True)

    def rows() -> Iterator[Row]:
        return output_rows(path, config.plugins, _HINT)

    scan = OutputScan(rows())
    tally = Tally(_pipeline_of(scan, config))
    for place, row in enumerate(rows()):
        tally.add(place, row)
    summary = tally.summary()
    summary.pipeline = str(path)
    if len({row["_forge"]["row"] for row in islice(rows(), len(scan.matrices))}) > 1:
        summary.comparisons = []  # It is a later phase's, in which each combination has rows of its own.
    return KeptRun(summary, {1: lambda: map(json.encode, rows())}, Layout([], _NO_CALLS), is_judged=False)


def _pipeline_of(scan: OutputScan, config: Config) -> Pipeline:
    """Enough of one to count rows by. Its expressions are never run, and nothing in it can fail."""
    unknown = Compiler(config.plugins).expression("true")
    scores = []
    for name, kinds in scan.scores.items():
        aggregate = USUAL_AGGREGATES.get(tuple(sorted(kinds)), [None])[0]
        if aggregate is not None:
            counting = config.plugins.builtin("aggregates", aggregate)()
            expected = None if "value" in kinds else unknown
            by = dict.fromkeys(scan.slices, unknown)
            scores.append(Score(name, unknown, expected, aggregate, counting, None, by, None, None, None))
    return Pipeline(
        config=config,
        constants={},
        functions={},
        input=InputSpec(),
        output=None,
        variants=[Variant(matrix, {}) for matrix in scan.matrices.values()],
        checks=[Check(name, unknown, None, 0, 1) for name in scan.checks],
        scores=scores,
        exports=[],
        late_uses=[],
        max_failed_rows="100%",
        ceilings=None,
    )
