"""What passes from one phase to the next: its rows, and whose the stored replies are."""

import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager

from msgspec import Struct, json

from forge.core.calls import PHASE_SHIFT, basis_of
from forge.core.errors import SetupError, UsageError
from forge.core.formats import Row, RowFile
from forge.core.summary import RowFlow
from forge.results.text import combination_finder, in_combination
from forge.runs.inputs import CheckedInput, InputCopy
from forge.runs.job import Job
from forge.runs.reshape import SKIPPED_COLUMNS, Numbered, Reshaper, no_rows_left
from forge.store.scratch import Occurrences, scratch_db


class Interrupted(Exception):
    pass


class Handover(Struct):
    """The ok rows of a phase that has ended, on their way to the next."""

    ended: Job
    rows: RowFile
    next: Job
    is_stopped: Callable[[], bool] = bool
    skipped: Collection[str] = ()
    """Keys that are to drop nothing, because a plan made up the values that they read."""

    def run(self) -> None:
        """Gives the next phase its input. Raises UsageError if rows cannot be reshaped, or none is left."""
        pipeline, reshaping = self.next.pipeline, self.next.input.reshaping
        flow, counts = self.next.checked_input.flow, []
        wanted = pipeline.names
        is_inherited = bool(self.ended.checked_input.exploded_from)
        are_exploded = (is_inherited or bool(reshaping.explode)) and reshaping.group_by is None
        try:
            with closing(InputCopy(self.next.checked_input.rows.path)) as copy, self._apart() as rows_of:
                for index, variant in enumerate(pipeline.variants):
                    functions, constants = pipeline.functions, pipeline.constants | variant.matrix
                    reshaper = Reshaper(
                        reshaping, functions, constants, flow, wanted, self.skipped, follows_steps=True
                    )
                    rows = self._watched(reshaper.reshaped(self._watched(rows_of(index))))
                    if is_inherited:
                        rows = self._from_sources(rows, index)
                    counts.append(copy.add(rows, are_exploded=are_exploded))
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot keep rows in {self.next.scratch}: {error}. TMPDIR moves it.") from None
        for variant, count in zip(pipeline.variants, counts, strict=True):
            if not count:
                raise UsageError(no_rows_left(flow, in_combination(variant.matrix)))
        copy.columns.pop(SKIPPED_COLUMNS, None)
        self.next.checked_input = CheckedInput(
            copy.rows, sum(counts), list(copy.columns), None, True, copy.exploded_from, flow, counts
        )

    def _watched(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        for each in rows:
            if self.is_stopped():
                raise Interrupted
            yield each

    def _from_sources(self, rows: Iterator[Numbered], combination: int) -> Iterator[Numbered]:
        return ((self.ended.source_of(number, combination), row) for number, row in rows)

    @contextmanager
    def _apart(self) -> Iterator[Callable[[int], Iterator[Numbered]]]:
        if len(graphs := self.ended.graphs) == 1:
            yield lambda _: _ok_rows(iter(self.rows))
            return
        combination_of = combination_finder([graph.matrix for graph in graphs])
        with closing(scratch_db("CREATE TABLE lines (combination, line)")) as db:
            lines = ((combination_of(row["_forge"]["matrix"]), json.encode(row)) for row in self.rows)
            db.executemany("INSERT INTO lines VALUES (?, ?)", lines)
            db.execute("CREATE INDEX apart ON lines (combination)")
            own = "SELECT line FROM lines WHERE combination = ? ORDER BY rowid"
            yield lambda index: _ok_rows(json.decode(line) for (line,) in db.execute(own, (index,)))


def _ok_rows(rows: Iterator[Row]) -> Iterator[Numbered]:
    for row in rows:
        if (facts := row.pop("_forge"))["status"] == "ok":
            if skipped := facts.get("skipped"):
                row[SKIPPED_COLUMNS] = skipped
            yield facts["row"], row


def flow_of(job: Job) -> RowFlow:
    """The first input is reshaped once, for every combination."""
    return job.checked_input.flow.times(1 if job.binding.phase else len(job.graphs))


class PhaseOwners:
    """The Owners of forge.call.cache, for all phases. Each phase's are counted when first needed."""

    def __init__(self, first: Job) -> None:
        self.phase = 0
        """The one that is running. Later ones have no rows yet."""
        self._phases = first.phases
        self._counted: list[Occurrences] = []

    def has(self, mark: bytes) -> bool:
        self._counted += [job.owners() for job in self._phases[len(self._counted) : self.phase + 1]]
        return any(mark in each for each in self._counted)

    def may_come_later(self, owner: bytes, basis: bytes, position: int) -> bool:
        if not self.phase < (phase := position >> PHASE_SHIFT) < len(self._phases):
            return False
        return any(
            basis == basis_of(owner, graph.origins[node.name].recipe, sample)
            for graph in self._phases[phase].graphs
            for node in graph.storing
            for sample in range(node.samples or 1)
        )

    def close(self) -> None:
        for each in self._counted:
            each.close()
