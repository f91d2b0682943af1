"""Works out each combination's scores, and compares the best combination with the others."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from typing import Any

from forge.core.aggregates import Aggregate
from forge.core.errors import ForgeError
from forge.core.figures import Contrast, LabelResult, Rate, ScoreChange, ScoreResult, Slice
from forge.core.summary import Combination
from forge.core.text import one_line
from forge.pipeline.model import Pipeline, Score
from forge.plugins import Plugins
from forge.results.paired import MISSING, Measure, Pair, PairedRows, Record, is_pass_or_fail, present
from forge.results.statistics import Blocks, add_totals, figure_of, holm
from forge.templating.values import as_text

_OF_LABELS = ("accuracy", "macro_f1", "kappa")
_OF_LISTS = ("accuracy", "precision", "recall", "f1")
_MOST_LABELS = 1000
_MOST_SLICES = 1000
_OTHER_SLICES = "(others)"
_BATCH = 10_000


def measure_of(score: Score, rows: PairedRows) -> Measure:
    failure = score.lower_is_better if rows.is_boolean(score.name) else None
    return Measure(score.name, score.aggregate, has_expected=score.expected is not None, failure=failure)


def paired_rows(pipeline: Pipeline, sides: int) -> PairedRows:
    return PairedRows(sides, [score.name for score in pipeline.scores if score.expected is None])


@contextmanager
def noting_faults(result: ScoreResult | ScoreChange) -> Iterator[None]:
    """A plugin's aggregate that fails must not cost the run its output."""
    try:
        yield
    except ForgeError:
        raise
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {error}")
        result.error = result.error or f"its aggregate failed: {cause}"


class _Total:
    """An aggregate of rows that needs no interval."""

    def __init__(self, aggregate: Aggregate) -> None:
        self._aggregate = aggregate
        self._totals: dict[Any, float] = {}
        self.rows = self.missing = 0

    def add(self, rows: list[Any]) -> None:
        per_row = self._aggregate.per_row
        self.add_counted(list(map(per_row, rows)) if per_row else rows)

    def add_counted(self, column: list[Any]) -> None:
        values = present(column)
        if len(values) < len(column):
            self.missing += column.count(MISSING)
        if values:
            add_totals(self._totals, self._aggregate.count(values))
            self.rows += len(values)

    @property
    def value(self) -> float | None:
        return figure_of(self._aggregate, self._totals.items()) if self.rows else None


class _Agreement:
    """All that is reported of labels or lists, whichever aggregate the score has."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._confusion: Counter[tuple[Any, Any]] = Counter()
        self._of_lists = self._totals(_OF_LISTS)

    def _totals(self, names: tuple[str, ...]) -> dict[str, _Total]:
        return {name: _Total(self._plugins.builtin("aggregates", name)()) for name in names}

    def add(self, pairs: list[tuple[Any, Any]]) -> None:
        if lists := [pair for pair in pairs if type(pair[1]) is list]:
            for total in self._of_lists.values():
                total.add(lists)
            pairs = [pair for pair in pairs if type(pair[1]) is not list]
        self._confusion.update(pairs)

    def report(self, result: ScoreResult) -> None:
        totals = self._of_lists
        if self._confusion:
            if totals["accuracy"].rows:
                return  # Some rows have lists and some labels, and only their accuracy means anything.
            totals = self._totals(_OF_LABELS)
            for pairs in batched(self._confusion.elements(), _BATCH, strict=False):
                for total in totals.values():
                    total.add(list(pairs))
            self._report_labels(result)
        result.figures = {name: value for name, total in totals.items() if (value := total.value) is not None}

    def _report_labels(self, result: ScoreResult) -> None:
        if len({expected for _, expected in self._confusion}) > _MOST_LABELS:
            return
        rows: dict[str, Counter[str | None]] = {}
        given: Counter[str | None] = Counter()
        for (predicted, expected), count in self._confusion.items():
            label = None if predicted is None else label_text(predicted)
            rows.setdefault(label_text(expected), Counter())[label] += count
            given[label] += count
        for label, counts in sorted(rows.items()):
            right, n = counts[label], counts.total()
            precision, f1 = right / (given[label] or 1), 2 * right / (given[label] + n)
            result.labels[label] = LabelResult(precision, right / n, f1, n, counts[None])
            common = counts.most_common(_MOST_LABELS)
            result.confusion[label] = {each: count for each, count in common if each is not None}


def label_text(value: Any) -> str:
    """3.0 is the label 3."""
    return as_text(int(value) if type(value) is float and value.is_integer() else value)


class _Scoring:
    """One score of one combination."""

    def __init__(self, score: Score, rows: PairedRows, may_miss: int, plugins: Plugins) -> None:
        self.measure = measure_of(score, rows)
        self.blocks = Blocks(score.aggregate)
        self.result = ScoreResult(
            name=score.name,
            aggregate=score.aggregate_name,
            may_miss=may_miss,
            min=score.min,
            max=score.max,
            max_drop=score.max_drop,
            is_share=True,
        )
        self._is_exploded = rows.is_exploded
        self._slices: dict[str, dict[str, _Total]] = {source: {} for source in score.by}
        self._agreement = _Agreement(plugins) if score.expected else None
        has_two_gates = self.measure.failure is not None and None not in (score.min, score.max)
        self._highest = _Total(score.aggregate) if has_two_gates else None

    def add(self, records: list[Record], places: dict[str, dict[str, list[int]]]) -> None:
        """One block. `places` has where in it the rows of each slice are."""
        measure, result = self.measure, self.result
        column = measure.column(records)
        counted = measure.counted(column)
        self.blocks.add(values := present(counted))
        if len(values) < len(counted):
            result.missing += counted.count(MISSING)
        result.is_share = result.is_share and is_pass_or_fail(measure.aggregate, values)
        if self._agreement:
            self._agreement.add(present(column))
        if self._highest:
            self._highest.add(present(Measure(measure.name, failure=True).column(records)))
        for source, slices in self._slices.items():
            for text, indexes in places[source].items():
                name = text if text in slices or len(slices) < _MOST_SLICES else _OTHER_SLICES
                if name not in slices:
                    slices[name] = _Total(measure.aggregate)
                slices[name].add_counted([counted[index] for index in indexes])

    def finish(self) -> None:
        result, blocks = self.result, self.blocks
        result.n = blocks.rows
        result.is_share = result.is_share and bool(blocks.rows)
        if blocks.rows:
            result.value = blocks.value
            if result.is_share and not self._is_exploded:
                result.interval = Rate(passed=round(blocks.value * blocks.rows), checked=blocks.rows).interval
            elif result.is_share and blocks.value in (0, 1):
                # Resampling rows that all agree would claim certainty.
                count = len(blocks.blocks)
                result.interval = Rate(passed=round(blocks.value * count), checked=count).interval
            elif (interval := blocks.interval) and interval[0] < interval[1]:
                result.interval = interval
        result.highest = self._highest.value if self._highest else None
        for source, slices in self._slices.items():
            result.by[source] = {
                text: Slice(total.value, total.rows, total.missing)
                for text, total in sorted(slices.items())
                if total.rows or total.missing
            }
        if self._agreement:
            self._agreement.report(result)


def _places(records: list[Record], source: str) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for index, value in enumerate([record.slices.get(source) for record in records]):
        places.setdefault(value if type(value) is str else label_text(value), []).append(index)
    return places


def add_scores(pipeline: Pipeline, rows: PairedRows, combinations: list[Combination]) -> list[Contrast]:
    """Gives each combination its scores, and returns the comparisons between them."""
    plugins = pipeline.config.plugins
    sides = [
        [_Scoring(score, rows, each.may_fail, plugins) for score in pipeline.scores] for each in combinations
    ]
    sources = {source for score in pipeline.scores for source in score.by}
    keys = 0
    for block in rows.blocks() if pipeline.scores else ():
        keys += len(block[0])
        for scorings, records in zip(sides, block, strict=True):
            places = {source: _places(records, source) for source in sources}
            for scoring in scorings:
                with noting_faults(scoring.result):
                    scoring.add(records, places)
    for combination, scorings in zip(combinations, sides, strict=True):
        for scoring in scorings:
            with noting_faults(scoring.result):
                scoring.finish()
        combination.scores = [scoring.result for scoring in scorings]
    if len(combinations) < 2:
        return []
    comparers = [
        _Comparer.of_score(score, [scorings[index] for scorings in sides], rows, keys)
        for index, score in enumerate(pipeline.scores)
        if not any(scorings[index].result.error for scorings in sides)
    ]
    for index, check in enumerate(pipeline.checks):
        rates = [each.checks[index].rate for each in combinations]
        ranks = {side: (True, rate) for side, rate in enumerate(rates) if rate is not None}
        comparers.append(_Comparer(Measure(check.name, is_check=True), ranks, rows))
    reading = [comparer for comparer in comparers if comparer.unread]
    for block in rows.blocks() if reading else ():
        for comparer in reading:
            comparer.add(block)
    return [contrast for comparer in comparers for contrast in comparer.contrasts(combinations)]


class _Comparer:
    """One measure of the best combination against each other's."""

    def __init__(self, measure: Measure, ranks: dict[int, tuple[bool, float]], rows: PairedRows) -> None:
        """`ranks` has the combinations that have a value. The highest is the best."""
        self._measure = measure
        self._best = max(ranks, key=ranks.__getitem__, default=0)
        others = sorted(ranks.keys() - {self._best}, key=lambda side: (ranks[side], -side), reverse=True)
        self._pairs = {side: Pair(measure.aggregate, is_exploded=rows.is_exploded) for side in others}
        self.unread = self._pairs.copy()
        """The pairs that need to be given the rows."""
        self._scorings: list[_Scoring] = []
        self._lower_is_better = False

    @classmethod
    def of_score(cls, score: Score, scorings: list[_Scoring], rows: PairedRows, keys: int) -> _Comparer:
        """A combination cannot win by failing its hard rows."""
        ranks = {
            side: (
                result.missing <= result.may_miss,
                -result.value if score.lower_is_better else result.value,
            )
            for side, scoring in enumerate(scorings)
            if (result := scoring.result).value is not None
        }
        comparer = cls(scorings[0].measure, ranks, rows)
        comparer._scorings, comparer._lower_is_better = scorings, score.lower_is_better
        best = scorings[comparer._best]
        for side, pair in comparer._pairs.items():
            own = scorings[side]
            # If neither lacks a row, they are counted already. A pass rate's test needs the rows that differ.
            is_share = best.result.is_share and own.result.is_share
            if best.blocks.rows == own.blocks.rows == keys and not is_share:
                pair.a, pair.b, pair.is_share = best.blocks, own.blocks, False
                del comparer.unread[side]
        return comparer

    def add(self, block: list[list[Record]]) -> None:
        measure = self._measure
        best = measure.counted(measure.column(block[self._best]))
        for side, pair in self.unread.items():
            pair.add(best, measure.counted(measure.column(block[side])))

    def contrasts(self, combinations: list[Combination]) -> list[Contrast]:
        pairs = {side: pair for side, pair in self._pairs.items() if pair.a.rows}
        if not self._scorings:
            return self._corrected(pairs, combinations)
        best = self._scorings[self._best]
        for side, pair in pairs.items():
            # A side that lost no row has been resampled already.
            own = self._scorings[side].blocks
            pair.a = best.blocks if best.blocks.rows == pair.a.rows else pair.a
            pair.b = own if own.rows == pair.b.rows else pair.b
        with noting_faults(best.result):
            return self._corrected(pairs, combinations)
        return []

    def _corrected(self, pairs: dict[int, Pair], combinations: list[Combination]) -> list[Contrast]:
        """Every pair of combinations counts as a test, since the data chose which to compare."""
        count = len(self._pairs) + 1
        ps = holm([pair.difference.p for pair in pairs.values()], count * (count - 1) // 2)
        return [
            Contrast(
                self._measure.name,
                combinations[self._best].matrix,
                combinations[side].matrix,
                pair.difference.difference,
                pair.difference.interval,
                p,
                pair.a.rows,
                pair.is_share,
                self._lower_is_better,
            )
            for (side, pair), p in zip(pairs.items(), ps, strict=True)
        ]
