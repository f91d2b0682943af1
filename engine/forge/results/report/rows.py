"""The report's rows: one pass counts their tokens and chooses those to list, which are then cut to fit."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any, Literal

from msgspec import Struct, field, json

from forge.core.formats import RowFile
from forge.core.text import one_line
from forge.results.text import combination_finder

_MOST_ROWS = 1_000
Outcome = Literal["failed", "missed", "pending", "ok"]
"""`missed` is a row that was answered, and failed a check."""
_PAGE_CHARS = 3_000_000
_CELL_CHARS = 20_000
_MOST_CELLS = 100
_PREVIEW_CHARS = 160
_MARKUP_CHARS = 100
"""What a cell costs the page besides its value."""


class _RowError(Struct):
    step: str | None
    code: str
    message: str


class _StepEntry(Struct):
    model: str
    endpoint: str
    input_tokens: int | None
    output_tokens: int | None
    fallback_from: str | None = None
    repairs: int = 0


class Facts(Struct):
    row: int
    status: Literal["ok", "failed", "pending"]
    error: _RowError | None
    checks: dict[str, bool | None]
    matrix: dict[str, Any]
    steps: dict[str, _StepEntry]
    scores: dict[str, Any] = {}

    @property
    def missed(self) -> tuple[str, ...]:
        return tuple([name for name, passed in self.checks.items() if passed is False])

    @property
    def outcome(self) -> Outcome:
        return "missed" if self.status == "ok" and self.missed else self.status


class _Line(Struct):
    """Decoding to this skips the cells, however large they are."""

    facts: Facts = field(name="_forge")


class _Chosen(Struct):
    combination: int
    facts: Facts
    line: bytes


class RowScan:
    def __init__(self, rows: RowFile, matrices: list[dict[str, Any]]) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        # By step and model: how many rows took each number of tokens. None is a number that was not given.
        self.input_tokens: defaultdict[tuple[str, str], Counter[int | None]] = defaultdict(Counter)
        self.output_tokens: defaultdict[tuple[str, str], Counter[int | None]] = defaultdict(Counter)
        self._rows = rows
        self._decode = json.Decoder(_Line).decode
        self._kinds: defaultdict[Outcome, defaultdict[Hashable, list[tuple[int, int]]]]
        self._kinds = defaultdict(lambda: defaultdict(list))
        offset, combination_of = 0, combination_finder(matrices)
        with rows.path.open("rb") as lines:
            for line in lines:
                facts = self._decode(line).facts
                self._add(facts, offset, combination_of(facts.matrix))
                offset += len(line)

    def _add(self, facts: Facts, offset: int, combination: int) -> None:
        outcome = facts.outcome
        self.outcomes[outcome] += 1
        for step, entry in facts.steps.items():
            self.input_tokens[step, entry.model][entry.input_tokens] += 1
            self.output_tokens[step, entry.model][entry.output_tokens] += 1
        cause = (facts.error.step, facts.error.code) if facts.error else facts.missed
        alike = self._kinds[outcome][combination, cause]
        if len(alike) < _MOST_ROWS:
            alike.append((offset, combination))

    @property
    def listed(self) -> int:
        return min(self.outcomes.total(), _MOST_ROWS)

    def chosen(self) -> Iterator[_Chosen]:
        """The rows to list, worst first. Kinds take turns, so none crowds out a rare one."""
        order: tuple[Outcome, ...] = ("failed", "missed", "pending", "ok")
        ranked = chain(self._in_turns("failed", "missed"), self._in_turns("pending"), self._in_turns("ok"))
        picks = sorted(islice(ranked, _MOST_ROWS), key=lambda pick: (order.index(pick[0]), pick[1]))
        with self._rows.path.open("rb") as lines:
            for _, offset, combination in picks:
                lines.seek(offset)
                line = lines.readline()
                yield _Chosen(combination, self._decode(line).facts, line)

    def _in_turns(self, *outcomes: Outcome) -> Iterable[tuple[Outcome, int, int]]:
        queues = [
            [(outcome, *row) for row in alike]
            for outcome in outcomes
            for alike in self._kinds[outcome].values()
        ]
        return filter(None, chain.from_iterable(zip_longest(*queues)))


class Cell(Struct):
    name: str
    text: str
    cut: int
    """How many characters were left off."""
    is_json: bool


class ListedRow(Struct):
    combination: int
    facts: Facts
    error: Cell | None
    cells: list[Cell]
    cells_cut: int

    @property
    def preview(self) -> str:
        return one_line("  ·  ".join(cell.text[:_PREVIEW_CHARS] for cell in self.cells[:6]), _PREVIEW_CHARS)


def listed_rows(scan: RowScan) -> Iterator[ListedRow]:
    for chosen in scan.chosen():
        yield _listed(chosen, _PAGE_CHARS // scan.listed)


def _listed(chosen: _Chosen, allowance: int) -> ListedRow:
    values: dict[str, Any] = json.decode(chosen.line)
    del values["_forge"]
    names = list(values)
    most = min(_MOST_CELLS, allowance // _MARKUP_CHARS)
    # Steps come last, so a row that is too wide loses its middle.
    kept = names if len(names) <= most else names[: most // 2] + names[-(most // 2) :]
    cells = [_cell(name, values[name]) for name in kept]
    error = _cell("error", chosen.facts.error.message) if chosen.facts.error else None
    _share([*cells, error] if error else cells, allowance)
    return ListedRow(chosen.combination, chosen.facts, error, cells, len(names) - len(kept))


def _cell(name: str, value: Any) -> Cell:
    if isinstance(value, str):
        return Cell(name, value, 0, is_json=False)
    return Cell(name, json.format(json.encode(value)).decode(), 0, is_json=True)


def _share(cells: list[Cell], allowance: int) -> None:
    """Short cells stay whole, and long ones share what is left."""
    for place, cell in enumerate(sorted(cells, key=lambda cell: len(cell.text))):
        size = min(len(cell.text), allowance // (len(cells) - place), _CELL_CHARS)
        cell.text, cell.cut = cell.text[:size], len(cell.text) - size
        allowance -= size
