"""Reshapes a stream of rows. Whatever must see them all keeps them in SQLite, so memory stays flat."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from hashlib import sha256
from itertools import chain
from typing import Any

from msgspec import json

from forge.core import limits
from forge.core.errors import CallError, Problem, UsageError, suggest
from forge.core.formats import Row
from forge.core.summary import RowFlow
from forge.core.text import counted
from forge.core.values import canonical_json
from forge.pipeline.names import ROW, columns_for, two_meanings
from forge.pipeline.reshaping import COUNT, ROWS, Reshaping
from forge.runs.scoring import reader_of
from forge.store.scratch import scratch_db
from forge.templating.values import SKIPPED, NeedsSkippedStep, shown

log = logging.getLogger("forge")

EARLIER_ERROR = "_forge"
"""Where a row keeps the error that it had before the run. Reshaping never drops such a row."""
SKIPPED_COLUMNS = "_forge.skipped"
"""Where a row of a later phase lists the columns that are null because a step was skipped."""
Numbered = tuple[int, Row]
"""A row, and the number of the row that it was made from."""

_MOST_SORT_KEYS = 16
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_encode, _decode = json.Encoder().encode, json.Decoder().decode


def no_rows_left(flow: RowFlow, where: str = "") -> str:
    dropped = ", ".join(f"{key} dropped {count:,}" for key, count in flow.dropped.items())
    return f"no row is left{where}: {dropped or 'none was ok in the phase before'}"


def without_skipped(row: Row) -> Row:
    return {key: row[key] for key in row if key != SKIPPED_COLUMNS} if SKIPPED_COLUMNS in row else row


class Reshaper:
    """Raises UsageError, with the key and the row, for a value that a key cannot take."""

    def __init__(
        self,
        reshaping: Reshaping,
        functions: Mapping[str, Any],
        constants: Mapping[str, Any],
        flow: RowFlow,
        wanted: Collection[str],
        skipped: Collection[str] = (),
        *,
        follows_steps: bool = False,
    ) -> None:
        """Counts into `flow`. Groups have `rows` only if it is `wanted`. `skipped` keys drop nothing."""
        self._reshaping = reshaping
        self._functions = functions
        self._constants = constants
        self._flow = flow
        self._with_members = ROWS in wanted or ROW in wanted
        self._skipped = skipped
        self._follows_steps = follows_steps

    def reshaped(self, rows: Iterable[Numbered]) -> Iterator[Numbered]:
        stream = self._counted(rows)
        for key in self._reshaping.keys:
            if key not in self._skipped:
                stream = getattr(self, f"_{key}")(stream)
        return stream

    def _counted(self, rows: Iterable[Numbered]) -> Iterator[Numbered]:
        for each in rows:
            self._flow.rows_in += 1
            yield each

    def _drop(self, key: str, count: int = 1) -> None:
        if count:
            self._flow.dropped[key] = self._flow.dropped.get(key, 0) + count

    def _reader(self, key: str, expression: Any, if_skipped: Any = None) -> Callable[[int, Row], Any]:
        known = {**self._functions, **self._constants}
        constants = {name: value for name, value in known.items() if name in expression.names}
        taken = sorted(expression.names & {ROW, *self._constants})
        wanted = expression.names.difference(taken)
        read = expression if key == "where" else reader_of(expression)

        def value_of(number: int, row: Row) -> Any:
            names, skipped = {ROW: without_skipped(row), **constants}, row.get(SKIPPED_COLUMNS, ())
            for name in taken:
                if name in row:
                    raise UsageError(Problem(f"{key}: {two_meanings(name)}", hint="Rename one of them."))
            for name in wanted:
                if (column := _column_in(row, name)) is not None:
                    names[name] = SKIPPED if column in skipped else row[column]
            try:
                value = read(names)
                return if_skipped if skipped and value is None else value
            except NeedsSkippedStep:
                return if_skipped
            except CallError as error:
                raise _fault(key, number, error.message) from None

        return value_of

    def _explode(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        columns = self._reshaping.explode
        readers = [self._reader("explode", expression) for expression in columns.values()]
        empty = 0
        for number, row in rows:
            if EARLIER_ERROR in row:
                yield number, {**dict.fromkeys(columns), **row}
                continue
            lists = [read(number, row) for read in readers]
            for value in lists:
                if not isinstance(value, list | None):
                    raise _fault("explode", number, f"it needs a list, not {shown(value)}")
            lists = [value or [] for value in lists]
            if len({len(value) for value in lists}) > 1:
                raise _fault("explode", number, "the lists are not of one length")
            if not lists[0]:
                empty += 1
                self._drop("explode")
            for nth, items in enumerate(zip(*lists, strict=True)):
                self._flow.added += nth > 0
                yield number, self._with_cells(row, dict(zip(columns, items, strict=True)))
        if empty:
            log.warning("explode: an empty list gives no row, so it dropped %s", counted(empty, "row"))

    def _with_cells(self, row: Row, cells: Row) -> Row:
        """A null in a step's list is an item that was skipped or failed."""
        if self._follows_steps and (None in cells.values() or SKIPPED_COLUMNS in row):
            others = [column for column in row.get(SKIPPED_COLUMNS, ()) if column not in cells]
            cells[SKIPPED_COLUMNS] = others + [column for column in cells if cells[column] is None]
        return row | cells

    def _where(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        holds = self._reader("where", self._reshaping.where)
        for number, row in rows:
            if EARLIER_ERROR in row or holds(number, row):
                yield number, row
            else:
                self._drop("where")

    def _unique(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        by, similar = self._reshaping.unique, self._reshaping.similar
        if similar is not None:
            yield from self._dissimilar(rows, self._reader("unique", by), similar)
            return
        read = self._reader("unique", by, if_skipped=SKIPPED)

        def mark(place: int, number: int, row: Row) -> bytes | int:
            value = SKIPPED if EARLIER_ERROR in row else read(number, row)
            return place if value is SKIPPED else _mark(value)

        marked = ((mark(place, *each), each[0], _encode(each[1])) for place, each in enumerate(rows))
        with closing(scratch_db("CREATE TABLE seen (mark, number, line)")) as db:
            count = db.executemany("INSERT INTO seen VALUES (?, ?, ?)", marked).rowcount
            db.execute("CREATE TABLE firsts AS SELECT min(rowid) AS place FROM seen GROUP BY mark ORDER BY 1")
            self._drop("unique", count - db.execute("SELECT count(*) FROM firsts").fetchone()[0])
            firsts = (
                "SELECT number, line FROM firsts CROSS JOIN seen ON seen.rowid = place ORDER BY firsts.rowid"
            )
            for number, line in db.execute(firsts):
                yield number, _decode(line)

    def _dissimilar(
        self, rows: Iterator[Numbered], read: Callable[[int, Row], Any], similar: float
    ) -> Iterator[Numbered]:
        from forge.runs.near_duplicates import NearDuplicates

        def with_vectors() -> Iterator[tuple[Numbered, Any]]:
            for number, row in rows:
                value = None if EARLIER_ERROR in row else read(number, row)
                try:
                    yield (number, row), None if value is None else index.checked(value)
                except ValueError as error:
                    raise _fault("unique", number, str(error)) from None

        with closing(NearDuplicates(similar)) as index:
            for each, is_kept in index.judged(with_vectors()):
                if is_kept:
                    yield each
                else:
                    self._drop("unique")

    def _group_by(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        keys = self._reshaping.group_by or {}
        readers = {name: each and self._reader("group_by", each) for name, each in keys.items()}
        columns = _NamedColumns("group_by", [name for name, read in readers.items() if read is None])

        def marked() -> Iterator[tuple[bytes | int, int, bytes, bytes | None]]:
            for place, (number, row) in enumerate(rows):
                cells = {name: row[column] for name, column in columns.in_row(row)}
                if EARLIER_ERROR in row:
                    alone = dict.fromkeys(keys) | cells | {EARLIER_ERROR: row[EARLIER_ERROR]}
                    yield place, number, _encode(alone), None
                    continue
                values = {
                    name: read(number, row) if read else cells.get(name) for name, read in readers.items()
                }
                member = _encode(without_skipped(row)) if self._with_members else None
                yield _mark(values), number, _encode(values), member

        with closing(scratch_db("CREATE TABLE members (mark, number, keys, line)")) as db:
            db.executemany("INSERT INTO members VALUES (?, ?, ?, ?)", marked())
            columns.check()
            db.execute("CREATE INDEX by_mark ON members (mark)")
            db.execute(
                "CREATE TABLE found AS SELECT min(rowid) AS place, count(*) AS size FROM members"
                " GROUP BY mark ORDER BY 1"
            )
            groups = (
                "SELECT mark, number, keys, size FROM found CROSS JOIN members ON members.rowid = place"
                " ORDER BY found.rowid"
            )
            for mark, number, values, size in db.execute(groups):
                self._flow.merged += size - 1
                group = _decode(values) | {COUNT: size}
                if self._with_members and EARLIER_ERROR not in group:
                    lines = db.execute("SELECT line FROM members WHERE mark = ? ORDER BY rowid", (mark,))
                    group[ROWS] = list(_members(lines, number))
                yield number, group

    def _sort(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        read, keys = self._reader("sort", self._reshaping.sort), _SortKeys()

        for first in rows:
            if EARLIER_ERROR not in first[1]:
                break
            yield first
        else:
            return
        failed = [None] * len(keys.of(first[0], read(*first)))
        columns = [f"key{place}" for place in range(len(failed))]
        keyed = (
            (number, _encode(row), *(failed if EARLIER_ERROR in row else keys.of(number, read(number, row))))
            for number, row in chain([first], rows)
        )
        direction = "DESC" if self._reshaping.descending else "ASC"
        order = ", ".join(f"{column} {direction} NULLS LAST" for column in columns)
        with closing(scratch_db(f"CREATE TABLE unsorted (number, line, {', '.join(columns)})")) as db:
            db.executemany(f"INSERT INTO unsorted VALUES (?, ?{', ?' * len(columns)})", keyed)
            keys.warn()
            for number, line in db.execute(f"SELECT number, line FROM unsorted ORDER BY {order}, rowid"):
                yield number, _decode(line)

    def _top(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        left = self._reshaping.top or 0
        for number, row in rows:
            if EARLIER_ERROR in row or left:
                left -= EARLIER_ERROR not in row
                yield number, row
            else:
                self._drop("top")

    def _keep(self, rows: Iterator[Numbered]) -> Iterator[Numbered]:
        columns = _NamedColumns("keep", self._reshaping.keep or [])
        for number, row in rows:
            kept = {column: row[column] for _, column in columns.in_row(row)}
            yield number, kept | {note: row[note] for note in (EARLIER_ERROR, SKIPPED_COLUMNS) if note in row}
        columns.check()


def _fault(key: str, number: int, message: str) -> UsageError:
    return UsageError(f"{key}, row {number}: {message}")


def _column_in(row: Row, name: str) -> str | None:
    return name if name in row else _loose_match(name, tuple(row))


@lru_cache(1024)
def _loose_match(name: str, columns: tuple[str, ...]) -> str | None:
    return found[0] if len(found := columns_for(name, columns)) == 1 else None


class _NamedColumns:
    """The columns that a key lists. A row may lack one, but a name that no row has is a mistake."""

    def __init__(self, key: str, names: list[str]) -> None:
        self._key = key
        self._names = names
        self._unseen = set(names)
        self._others: dict[str, None] = {}

    def in_row(self, row: Row) -> list[tuple[str, str]]:
        """Each name, with the column that it means."""
        found = [(name, column) for name in self._names if (column := _column_in(row, name)) is not None]
        if self._unseen and EARLIER_ERROR not in row:
            self._unseen.difference_update(name for name, _ in found)
            self._others |= dict.fromkeys(row)
        return found

    def check(self) -> None:
        for name in sorted(self._unseen) if self._others else ():
            hint = suggest(name, self._others, "columns")
            raise UsageError(Problem(f"{self._key}: '{name}' is not a column", hint=hint))


def _mark(value: Any) -> bytes:
    """Equal for equal values, whatever the order of their keys, and for 1 and 1.0."""
    if b".0" in (text := canonical_json(value)):
        text = canonical_json(json.Decoder(float_hook=_whole_if_possible).decode(text))
    return sha256(text).digest()[:16]


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _members(lines: Iterable[tuple[bytes]], first: int) -> Iterator[Row]:
    size = 0
    for (line,) in lines:
        if (size := size + len(line)) > limits.ROW_BYTES:
            message = f"group_by: the group of row {first} is larger than {limits.ROW_BYTES // limits.MB} MB"
            raise UsageError(
                Problem(
                    message, hint="Drop the columns that it does not need, with `keep` in a phase before."
                )
            )
        yield _decode(line)


class _SortKeys:
    """SQLite would put any number before any text, so each key is held to one kind."""

    def __init__(self) -> None:
        self._kinds: list[str | None] = []
        self._number_widths: list[set[int] | None] = []
        """For a key whose texts are all numbers: how many digits they have."""

    def of(self, number: int, value: Any) -> list[Any]:
        parts = list(value) if type(value) is list else [value]
        if not self._kinds:
            if not 0 < len(parts) <= _MOST_SORT_KEYS:
                raise _fault("sort", number, f"a list of keys has 1 to {_MOST_SORT_KEYS} items")
            self._kinds, self._number_widths = [None] * len(parts), [set() for _ in parts]
        if len(parts) != len(self._kinds):
            raise _fault("sort", number, f"{shown(value)} has another number of keys than the rows before")
        for place, part in enumerate(parts):
            if part is None:
                continue
            if isinstance(part, list | dict):
                raise _fault("sort", number, f"it needs a number or text, not {shown(part)}")
            kind = "text" if isinstance(part, str) else "numbers"
            if (before := self._kinds[place] or kind) != kind:
                raise _fault("sort", number, f"{shown(part)} cannot be sorted among {before}")
            self._kinds[place] = kind
            if kind == "numbers":
                parts[place] = part if abs(part) < 2**63 else float(part)
            elif (widths := self._number_widths[place]) is not None:
                widths.add(len(part.partition(".")[0]))
                self._number_widths[place] = widths if _NUMBER.fullmatch(part) else None
        return parts

    def warn(self) -> None:
        if any(widths and len(widths) > 1 for widths in self._number_widths):
            log.warning(
                "sort: these numbers are text, so '10' comes before '9'. Add | number to sort by size."
            )
