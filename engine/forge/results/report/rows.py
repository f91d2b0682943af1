"""One row as the pages see it: its results, and the tags by which it is found.

A tag is a filter that the row meets, such as `check=polite`. A row's tags are one query string, so that
the console's index and the script of a report find the same rows without knowing what a filter means.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from string import ascii_uppercase
from typing import Any
from urllib.parse import quote

from msgspec import Struct, convert, json

from forge.core.summary import Summary
from forge.plugins import Plugins
from forge.results.output_rows import Facts, Labels
from forge.results.scores import label_text
from forge.results.text import combination_finder

OUTCOMES = {
    "failed": "Failed",
    "missed": "Failed check",
    "wrong": "Wrong",
    "pending": "Pending",
    "ok": "Passed",
}
"""Worst first. `wrong` is a row whose only fault is a prediction that is not the expected one."""
TAG_CHARS = 200


class ReadRow(Struct):
    id: int
    phase: int
    combination: int
    cells: dict[str, Any]
    facts: Facts
    results: dict[str, bool | None]
    """For each check, and each score that is right or wrong: whether it is right. None leaves it out."""
    tags: str = ""

    @property
    def missed(self) -> list[str]:
        return [name for name, passed in self.facts.checks.items() if passed is False]

    @property
    def labels(self) -> dict[str, Labels]:
        scores = self.facts.scores.items()
        return {name: each for name, each in scores if type(each) is Labels and each.expected is not None}

    @property
    def numbers(self) -> dict[str, float]:
        scores = self.facts.scores.items()
        return {f"{name}: number": each for name, each in scores if type(each) is float or type(each) is int}

    @property
    def outcome(self) -> str:
        if self.facts.status != "ok" or False not in self.results.values():
            return self.facts.status
        if self.missed:
            return "missed"
        return "ok" if all(self.results[name] for name in self.labels) else "wrong"


@lru_cache(4096)
def tag(name: str, value: object) -> str:
    return f"{name}={quote(str(value)[:TAG_CHARS], safe=':', errors='replace')}&"


def joined(tags: Iterable[str]) -> str:
    """Each tag then has an & on both sides."""
    return "&" + "".join(tags)


def cause_name(step: str | None, code: str) -> str:
    return f"{code} in {step}" if step else code


class RowReader:
    """Reads the rows of one phase."""

    def __init__(self, summary: Summary, phase: int) -> None:
        self.phase = phase
        count = len(summary.combinations)
        self.names = list(ascii_uppercase[:count]) if count <= 26 else [str(n + 1) for n in range(count)]
        """What each combination is called."""
        self._combination_of = combination_finder([each.matrix for each in summary.combinations])
        scores = [score for each in summary.combinations for score in each.scores]
        self._good = {each.name: each.max is None or each.min is not None for each in scores if each.is_share}
        self._with_confusion = {each.name for each in scores if each.confusion}
        self._is_right = Plugins().builtin("aggregates", "accuracy")().per_row

    def read(self, id: int, line: bytes, *, is_own: bool = True) -> ReadRow:
        """Another run's row is judged as this run's are."""
        cells = json.decode(line)
        facts = convert(cells.pop("_forge", None), Facts)
        results = facts.checks.copy()
        for name, score in facts.scores.items():
            if type(score) is Labels:
                if score.expected is not None:
                    results[name] = bool(self._is_right((score.predicted, score.expected)))
            elif type(score) is bool or (score is None and name in self._good):
                results[name] = score is self._good.get(name, True)
        return ReadRow(
            id, self.phase, self._combination_of(facts.matrix) if is_own else 0, cells, facts, results
        )

    def tags(self, row: ReadRow) -> Iterator[str]:
        facts = row.facts
        yield tag("phase", self.phase)
        yield tag("combination", self.names[row.combination])
        yield tag("outcome", row.outcome)
        if facts.status == "failed" and facts.error:
            yield tag("cause", cause_name(facts.error.step, facts.error.code))
        for name in row.missed:
            yield tag("check", name)
        if any([entry.fallback_from for entry in facts.steps.values()]):  # noqa: C419
            yield tag("outcome", "fallback")
        if any([entry.repairs for entry in facts.steps.values()]):  # noqa: C419
            yield tag("outcome", "repaired")
        for name, score in facts.scores.items():
            if type(score) is Labels and score.expected is not None:
                yield tag("score", f"{name}: {'right' if row.results[name] else 'wrong'}")
                if name in self._with_confusion:
                    yield tag("expected", f"{name}: {label_text(score.expected)}")
                    if score.predicted is not None:
                        yield tag("predicted", f"{name}: {label_text(score.predicted)}")
            elif type(score) is bool:
                yield tag("score", f"{name}: {str(score).lower()}")
            else:
                yield tag("score", f"{name}: {'number' if isinstance(score, int | float) else 'missing'}")
        for source, value in facts.slices.items():
            yield tag("slice", f"{source}: {label_text(value)}")
