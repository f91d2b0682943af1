"""The index of a kept run: a temporary file, made when the run is opened."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import batched, chain, compress, dropwhile, groupby, islice
from typing import Any

from msgspec import json

from forge.core.calls import PHASE_SHIFT
from forge.results.report.kept import UNREADABLE, KeptRun, Lines
from forge.results.report.rows import OUTCOMES, ReadRow, RowReader, joined, tag
from forge.store.run_files import CallPlace, KeptCall, PhaseLayout, frames
from forge.store.scratch import scratch_db

_TABLES = (
    "CREATE TABLE rows (id INTEGER PRIMARY KEY, tags, input)",
    "CREATE TABLE texts (id INTEGER PRIMARY KEY, text)",
    "CREATE TABLE lines (id INTEGER PRIMARY KEY, phase, line)",
    "CREATE TABLE inputs (id INTEGER PRIMARY KEY, tags)",
    "CREATE TABLE calls (phase, row, combination, frame, first, last)",
)
_RANKS = {outcome: rank for rank, outcome in enumerate(OUTCOMES)}
_BATCH = 64
_ROWS_TO_GUESS_FROM = 1_000
_SHORTEST_VECTOR = 32

Query = Mapping[str, str]
"""Tags that a row must have, by name; and `search`, and `least` and `most` for a `score` that is a number."""


class Listing:
    """The ids in one list, by tag and by rank. It is in memory, at four bytes for each tag of each."""

    def __init__(self) -> None:
        self.by_tag = defaultdict[str, array[int]](lambda: array("I"))
        self._by_rank = defaultdict[int, array[int]](lambda: array("I"))

    def add(self, id: int, rank: int, tags: Iterable[str]) -> None:
        self._by_rank[rank].append(id)
        for each in tags:
            self.by_tag[each].append(id)

    @cached_property
    def counts(self) -> Counter[str]:
        """To be read once all are added."""
        return Counter({name: len(ids) for name, ids in self.by_tag.items()})

    def in_order(self) -> Iterator[int]:
        return chain.from_iterable(self._by_rank[rank] for rank in sorted(self._by_rank))


class RunIndex:
    def __init__(self, run: KeptRun, *, is_searched: bool = True) -> None:
        self.run = run
        self.db = scratch_db(*_TABLES)
        phases = enumerate(run.summary.phases_run, 1)
        self.readers = {phase: RowReader(summary, phase) for phase, summary in phases}
        self.layouts: dict[int, PhaseLayout] = {}
        self.listings = {"rows": Listing(), "inputs": Listing()}
        """By the name of the table that has their tags as text. A comparison adds its own."""
        self._numbers = defaultdict[str, tuple[array[int], array[float]]](lambda: (array("I"), array("d")))
        """By score: the rows that have a number, and those numbers."""
        self._input_ids = array("I", [0])
        """For each row of the first phase, the first row with its input."""
        self.outcomes: Counter[str] = Counter()
        """Of the last phase, as are the tokens."""
        self.tokens: defaultdict[str, Counter[tuple[int | None, int | None]]] = defaultdict(Counter)
        """By step and model: how many rows took each number of tokens in and out."""
        self.absence = None if run.last_phase in run.rows else run.absence
        self.calls_missing = run.layout.calls_missing
        self._is_searched = is_searched
        self._has_inputs = False
        try:
            for phase, lines in run.rows.items() if self.absence is None else ():
                self._add_phase(phase, lines)
        except UNREADABLE as error:
            self.absence = f"The rows are not shown: they cannot be read ({error})."
        try:
            self._add_calls()
        except UNREADABLE as error:
            self.calls_missing = f"The run's calls cannot be read ({error})."

    def close(self) -> None:
        self.db.close()

    @property
    def counts(self) -> Counter[str]:
        """How many rows have each tag."""
        return self.listings["rows"].counts

    @property
    def has_matrix(self) -> bool:
        """Only the first phase gives every combination the same inputs."""
        return self._has_inputs

    def _add_phase(self, phase: int, lines: Lines) -> None:
        reader, known = self.readers[phase], self.run.layout.phases
        self.layouts[phase] = known[phase - 1] if known else _guessed_layout(reader, lines)
        width = len(reader.names) if phase == 1 else 1
        for batch in batched(enumerate(lines(), self.run.first_id(phase)), _BATCH * width, strict=False):
            rows = [reader.read(*each) for each in batch]
            self.db.executemany(
                "INSERT INTO lines VALUES (?, ?, ?)", [(id, phase, line) for id, line in batch]
            )
            if self._is_searched:
                self.db.executemany("INSERT INTO texts VALUES (?, ?)", map(_searched, rows))
            entries = []
            groups = groupby(rows, lambda row: row.facts.row if width > 1 else row.id)
            for group in [list(each) for _, each in groups]:
                entries += [self._entry(row, group[0].id) for row in group]
                if width > 1:
                    self._add_input(group)
            self.db.executemany("INSERT INTO rows VALUES (?, ?, ?)", entries)

    def _entry(self, row: ReadRow, input_id: int) -> tuple[Any, ...]:
        tags = list(self.readers[row.phase].tags(row))
        row.tags, outcome = joined([*tags, f"row={row.facts.row}&"]), row.outcome
        if row.phase == len(self.readers):
            self.outcomes[outcome] += 1
            for step, entry in row.facts.steps.items():
                self.tokens[f"{step} · {entry.model}"][entry.input_tokens, entry.output_tokens] += 1
        for name, number in row.numbers.items() if row.facts.scores else ():
            self._numbers[name][0].append(row.id)
            self._numbers[name][1].append(number)
        self.listings["rows"].add(row.id, _RANKS[outcome] - row.phase * len(_RANKS), tags)
        return row.id, row.tags, input_id

    def _add_input(self, rows: list[ReadRow]) -> None:
        """It has the tags of all its rows, and those that compare them."""
        self._has_inputs |= len(rows) > 1
        first, names, steps = rows[0], self.readers[1].names, self.layouts[1].steps
        judged = [row for row in rows if row.facts.status != "pending"]
        tags = [
            tag("passes" if result else "fails", f"{name}: {names[row.combination]}")
            for row in judged
            for name, result in row.results.items()
            if result is not None
        ]
        verdicts = [(row.facts.status, row.results, row.numbers) for row in judged]
        differences = {
            "results": any(each != verdicts[0] for each in verdicts),
            "answers": any(row.cells.get(step) != first.cells.get(step) for row in rows for step in steps),
        }
        own = [tag("differ", name) for name, differs in differences.items() if differs]
        own = [*(own or [tag("differ", "nothing")]), *tags]
        self._input_ids.extend([first.id] * len(rows))
        shared = {f"{each}&" for row in rows for each in row.tags.split("&") if each}
        rank = 0 if differences["results"] else 1 if differences["answers"] else 2
        self.listings["inputs"].add(first.id, rank, own)
        self.db.execute("INSERT INTO inputs VALUES (?, ?)", (first.id, joined([*own, *sorted(shared)])))

    def _add_calls(self) -> None:
        decode = json.Decoder(CallPlace).decode_lines
        for offset, lines in frames(self.run.calls) if self.run.calls else ():
            spans: dict[tuple[int, int, int], list[int]] = {}
            for place, call in enumerate(decode(lines)):
                spans.setdefault(_row_of(call), [place, place])[1] = place
            entries = [(*row, offset, *span) for row, span in spans.items()]
            self.db.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)", entries)
        self.db.execute("CREATE INDEX calls_of_rows ON calls (phase, row, combination)")

    def calls_of(self, row: ReadRow) -> Iterator[KeptCall]:
        """In the order in which they ended. Raises one of UNREADABLE."""
        own, decode = (row.phase, row.facts.row, row.combination), json.Decoder(KeptCall).decode
        query = (
            "SELECT frame, first, last FROM calls WHERE (phase, row, combination) = (?, ?, ?) ORDER BY frame"
        )
        for offset, first, last in self.db.execute(query, own).fetchall():
            assert self.run.calls is not None
            _, lines = next(frames(self.run.calls, offset))
            calls = map(decode, lines.split(b"\n", last + 1)[first : last + 1])
            yield from (call for call in calls if _row_of(call) == own)

    def row(self, id: int) -> ReadRow | None:
        query = "SELECT phase, line, tags FROM lines JOIN rows USING (id) WHERE id = ?"
        if (found := self.db.execute(query, (id,)).fetchone()) is None:
            return None
        row = self.readers[found[0]].read(id, found[1])
        row.tags = found[2]
        return row

    def rows(self, ids: Iterable[int]) -> list[ReadRow]:
        return list(filter(None, map(self.row, ids)))

    def input_of(self, id: int) -> list[int]:
        """The rows of every combination for the input that this row has."""
        own = "SELECT input FROM rows WHERE id = ?1"
        query = f"SELECT id FROM rows WHERE id BETWEEN ?1 - ?2 AND ?1 + ?2 AND input = ({own})"
        return [each for (each,) in self.db.execute(query, (id, len(self.readers[1].names)))]

    def tags_in(self, table: str, id: int) -> str:
        return str(self.db.execute(f"SELECT tags FROM {table} WHERE id = ?", (id,)).fetchone()[0])

    def find(self, table: str, query: Query) -> list[int]:
        """The ids that match in `rows`, `inputs` or a comparison's table, those most worth a look first."""
        listing = self.listings[table]
        found: set[int] | None = None
        for name, value in query.items():
            ids: Iterable[int] | None = listing.by_tag.get(tag(name, value))
            if ids is None:
                ids = self._rows_with(name, value, query)
                if table == "inputs":  # An input is found by any of its rows.
                    ids = [self._input_ids[id] for id in ids if id < len(self._input_ids)]
            found = set(ids) if found is None else found.intersection(ids)
        return list(listing.in_order() if found is None else filter(found.__contains__, listing.in_order()))

    def _rows_with(self, name: str, value: str, query: Query) -> Iterable[int]:
        if name in ("least", "most"):
            ids, numbers = self._numbers.get(query.get("score", ""), ((), ()))
            limit = float(value)
            return compress(ids, map(limit.__le__ if name == "least" else limit.__ge__, numbers))
        if name == "search":
            source, wanted = "texts WHERE instr(text, ?)", value.lower()
        elif name == "row":
            source, wanted = "rows WHERE instr(tags, ?)", f"&{tag(name, value)}"
        else:
            return self.listings["rows"].by_tag.get(tag(name, value), ())
        (found,) = self.db.execute(f"SELECT json_group_array(id) FROM {source}", (wanted,)).fetchone()
        return json.decode(found, type=list[int])


def _row_of(call: CallPlace) -> tuple[int, int, int]:
    return (call.position >> PHASE_SHIFT) + 1, call.row, call.combination


def is_vector(value: Any) -> bool:
    return type(value) is list and len(value) >= _SHORTEST_VECTOR and type(value[0]) is float


def _searched(row: ReadRow) -> tuple[int, str]:
    texts = [
        value if type(value) is str else json.encode(value).decode()
        for value in row.cells.values()
        if value is not None and not is_vector(value)
    ]
    if row.facts.error:
        texts.append(row.facts.error.message)
    return row.id, "\n".join(texts).lower()


def _guessed_layout(reader: RowReader, lines: Lines) -> PhaseLayout:
    """Steps follow the input in a row, so they start at the first that a model answered."""
    columns: dict[str, None] = {}
    answered: set[str | None] = set()
    for line in islice(lines(), _ROWS_TO_GUESS_FROM):
        row = reader.read(0, line)
        columns |= dict.fromkeys(row.cells)
        answered.update(row.facts.steps, [row.facts.error.step] if row.facts.error else [])
    steps = list(dropwhile(lambda name: name not in answered, columns))
    return PhaseLayout([name for name in columns if name not in steps], steps)
