"""A run's rows beside those of its baseline, or of any other run."""

from contextlib import closing
from itertools import count, islice
from typing import Any

from msgspec import json

from forge.core.figures import Comparison, Overlap
from forge.core.summary import Summary
from forge.core.values import canonical_json
from forge.results.changes import Changes, is_unanswered, match_mark
from forge.results.report.index import Listing, RunIndex
from forge.results.report.kept import KeptRun, Lines
from forge.results.report.rows import ReadRow, tag
from forge.store.scratch import Occurrences

FLIPS = {
    "broke": "Broke",
    "fixed": "Fixed",
    "changed": "Answer changed",
    "same": "Same",
    "unanswered": "Unanswered",
    "new": "Only in this run",
}
"""Those most worth a look come first."""
_numbers = count()


class Pairing:
    """It adds a table to the index, in which the rows of one phase have a `flip` among their tags."""

    def __init__(self, index: RunIndex, phase: int, other: KeptRun | None = None) -> None:
        """Without `other`, it is against the baseline. Raises one of UNREADABLE."""
        self.table = f"pairs_{next(_numbers)}"
        self.phase = phase
        self.overlap = Overlap("")
        self.listing = Listing()
        self._index, self._reader = index, index.readers[phase]
        self.summary = index.run.summary.phases_run[phase - 1]
        self.old_summary: Summary | None = None
        self.partners = list(range(len(self.summary.combinations)))
        """The other run's combination for each of this one's."""
        lines, first_id = index.run.baseline, 1
        if other is not None:
            is_last = phase == index.run.last_phase
            old_phase = other.last_phase if is_last else min(phase, other.last_phase)
            self.old_summary = other.summary.phases_run[old_phase - 1]
            self.partners = _partners(self.summary, self.old_summary)
            lines, first_id = other.rows.get(old_phase), other.first_id(old_phase)
        if lines is None or index.absence:
            raise ValueError("the rows are no longer kept")
        old_columns = {name for line in islice(lines(), 100) for name in json.decode(line)}
        key = index.layouts[phase].key
        self.columns = [name for name in key if name in old_columns or other is None] or key
        index.db.execute(f"CREATE TABLE {self.table} (id INTEGER PRIMARY KEY, tags, old)")
        index.db.execute(f"CREATE TABLE old_{self.table} (id INTEGER PRIMARY KEY, mark, nth, line)")
        self._add_old(lines, first_id)
        self.changes = self._compare()
        """For each combination, by the name of a check or of a score that is right or wrong."""
        index.listings[self.table] = self.listing

    def close(self) -> None:
        del self._index.listings[self.table]
        for table in (self.table, f"old_{self.table}"):
            self._index.db.execute(f"DROP TABLE {table}")

    def old_row(self, id: int) -> ReadRow | None:
        query = (
            f"SELECT id, line FROM old_{self.table} WHERE id = (SELECT old FROM {self.table} WHERE id = ?)"
        )
        found = self._index.db.execute(query, (id,)).fetchone()
        return self._reader.read(*found, is_own=False) if found else None

    def _add_old(self, lines: Lines, first_id: int) -> None:
        db = self._index.db
        with closing(Occurrences()) as seen:
            for id, line in enumerate(lines(), first_id):
                row = json.decode(line)
                mark = match_mark(row["_forge"]["matrix"], row, self.columns)
                db.execute(
                    f"INSERT INTO old_{self.table} VALUES (?, ?, ?, ?)", (id, mark, seen.count(mark), line)
                )
                self.overlap.only_old += 1
        db.execute(f"CREATE INDEX marks_{self.table} ON old_{self.table} (mark, nth)")

    def _compare(self) -> list[dict[str, Comparison]]:
        """Equal rows pair off in order, and flips are counted, as they are for a baseline's gates."""
        db, first = self._index.db, self.summary.combinations[0]
        names = dict.fromkeys(
            [each.name for each in first.checks] + [each.name for each in first.scores], 1.0
        )
        is_tested = self.old_summary is not None  # The summary has the baseline's tests.
        changes = Changes([{}] * len(self.partners), names, {}, only_counts=not is_tested)
        old_matrices = [each.matrix for each in (self.old_summary or self.summary).combinations]
        own = "SELECT id, line, tags FROM lines JOIN rows USING (id) WHERE phase = ?"
        partner = f"SELECT id, line FROM old_{self.table} WHERE mark = ? AND nth = ?"
        ranks = {tag("flip", name): rank for rank, name in enumerate(FLIPS)}
        with closing(Occurrences()) as seen:
            for id, line, tags in db.execute(own, (self.phase,)):
                new = self._reader.read(id, line)
                mark = match_mark(old_matrices[self.partners[new.combination]], new.cells, self.columns)
                found = db.execute(partner, (mark, seen.count(b"%d %b" % (new.combination, mark)))).fetchone()
                old = self._reader.read(*found, is_own=False) if found else None
                flips = self._flips(old, new, changes)
                self.listing.add(id, min(ranks.get(each, len(ranks)) for each in flips), flips)
                values = id, tags + "".join(flips), old and old.id
                db.execute(f"INSERT INTO {self.table} VALUES (?, ?, ?)", values)
        self.overlap.only_old -= db.execute(f"SELECT count(DISTINCT old) FROM {self.table}").fetchone()[0]
        if is_tested:
            changes.finish()
        return [
            {
                name: each
                for name, each in by_name.items()
                if isinstance(each, Comparison) and each.old.checked
            }
            for _, by_name in changes.comparisons
        ]

    def _flips(self, old: ReadRow | None, new: ReadRow, changes: Changes) -> list[str]:
        if old is None:
            self.overlap.only_new += 1
            return [tag("flip", "new")]
        if "pending" in (old.facts.status, new.facts.status) or (
            old.facts.error and is_unanswered(old.facts.error.code)
        ):
            self.overlap.unanswered += 1
            return [tag("flip", "unanswered")]
        self.overlap.matched += 1
        shared: dict[str, Any] = {
            "row": new.facts.row,
            "exploded_from": new.facts.exploded_from,
            "steps": {},
            "by_fallback": False,
        }
        flips: dict[str, None] = {}
        for name, _, passes in changes.add(
            new.combination, shared | {"checks": old.results}, shared | {"checks": new.results}
        ):
            word = "fixed" if passes else "broke"
            flips |= dict.fromkeys([tag("flip", word), tag(word, name)])
        if not new.results and old.facts.status != new.facts.status:
            flips[tag("flip", "fixed" if new.facts.status == "ok" else "broke")] = None
        if any(old.cells.get(step) != new.cells.get(step) for step in self._index.layouts[self.phase].steps):
            flips[tag("flip", "changed")] = None
        return list(flips) or [tag("flip", "same")]


def _partners(new: Summary, old: Summary) -> list[int]:
    """The one with the same values, or else the one in the same place, as when a prompt was edited."""
    places = {canonical_json(each.matrix): place for place, each in enumerate(old.combinations)}
    return [
        places.get(canonical_json(each.matrix), place % len(places))
        for place, each in enumerate(new.combinations)
    ]
