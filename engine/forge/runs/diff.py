"""`forge diff`: compares two outputs, with no pipeline to say what their gates are."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Literal

from forge.core.errors import Problem, UsageError, suggest
from forge.core.figures import ALPHA, MaxDrop, Overlap, ScoreChange
from forge.core.values import canonical_json
from forge.plugins import Plugins
from forge.results.changes import Changes, ComparedScore, Comparisons
from forge.results.output_rows import USUAL_AGGREGATES, OutputScan, finished_rows
from forge.results.paired import Measure
from forge.runs.baseline import EarlierRun, OnFlip, require_overlap

_KEY_HINT = "--key names the columns that identify a row."
Better = Literal["higher", "lower", "ignore"]


def diff_outputs(
    old: Path, new: Path, keys: list[str], max_drop: MaxDrop, better: Mapping[str, Better], on_flip: OnFlip
) -> tuple[Overlap, Comparisons, list[str]]:
    """Also gives the scores that moved too far, and of which nothing says which way is better."""
    plugins = Plugins()
    scan = OutputScan(finished_rows(new, plugins))
    for name in better:
        if name not in scan.scores:
            raise UsageError(Problem(f"it has no score '{name}'", str(new), hint=suggest(name, scan.scores)))
    scores = _compared_scores(scan, plugins, max_drop, better)
    if not (scan.checks or scores):
        raise UsageError(Problem("it has no checks or scores to compare", str(new)))
    for key in keys:
        if key not in scan.columns:
            hint = suggest(key, scan.columns, "columns")
            raise UsageError(Problem(f"the key '{key}' is not a column", str(new), hint=hint))
    columns = keys or scan.input_columns(finished_rows(new, plugins))
    sides = {mark: side for side, mark in enumerate(scan.matrices)}
    changes = Changes(list(scan.matrices.values()), dict.fromkeys(scan.checks, max_drop), scores)
    with closing(EarlierRun(old, plugins, columns)) as earlier:
        rows = finished_rows(new, plugins)
        overlap = earlier.compare(
            rows, changes, lambda _, row: sides[canonical_json(row["_forge"]["matrix"])], on_flip
        )
    comparisons = changes.comparisons
    hint = f"Rows were matched on matrix values and the columns {', '.join(columns[:20])}. {_KEY_HINT}"
    require_overlap(overlap, comparisons, hint, "--score NAME=ignore")
    if not keys and overlap.only_old and overlap.only_new:
        # One of those columns may be a step's, and then the rows that changed are the ones left out.
        raise UsageError(Problem("each file has rows that the other lacks", hint=hint))
    changes.finish()
    unjudged = {
        scores[title].measure.name: None
        for _, by_title in comparisons
        for title, change in by_title.items()
        if isinstance(change, ScoreChange) and not change.is_gate and _has_moved(change, max_drop)
    }
    return overlap, comparisons, [name for name in unjudged if name not in better]


def _compared_scores(
    scan: OutputScan, plugins: Plugins, max_drop: MaxDrop, better: Mapping[str, Better]
) -> dict[str, ComparedScore]:
    """Rows do not say which aggregate a score has, so it takes the usual ones."""
    scores, is_right = {}, plugins.builtin("aggregates", "accuracy")().per_row
    for name, kinds in scan.scores.items():
        way = better.get(name, None if "value" in kinds else "higher")
        is_gate = way in ("higher", "lower")
        for aggregate in USUAL_AGGREGATES.get(tuple(sorted(kinds)), ()):
            counting = plugins.builtin("aggregates", aggregate)()
            measure = Measure(name, counting, has_expected="value" not in kinds, is_right=is_right)
            scores[f"{name} ({aggregate})"] = ComparedScore(
                measure,
                ScoreChange(max_drop if is_gate else None, way == "lower"),
                aggregate == "accuracy" or (aggregate == "mean" and is_gate),
            )
    return scores


def _has_moved(change: ScoreChange, most: MaxDrop) -> bool:
    if change.missing or change.drop is None:
        return bool(change.missing)
    return change.p is not None and change.p <= ALPHA if most == "chance" else abs(change.drop) > most
