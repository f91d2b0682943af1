"""Keeps rows' checks and scores on disk, side by side, and compares two sides on the rows that both have.

A side is a matrix combination, or the old or the new run of one.
"""

import sqlite3
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct, json

from forge.core.aggregates import Aggregate
from forge.core.errors import SetupError
from forge.core.figures import ALPHA, Interval
from forge.results import statistics
from forge.results.statistics import Blocks
from forge.store.scratch import scratch_db

_BLOCKS = 200
_BUFFER_BYTES = 16 * 1024
_PASS_RATE = Aggregate.mean_of(lambda passed: passed)

MISSING: Any = object()
"""In a column: the row should have had a value. None is a row that is left out."""


class Record(Struct, array_like=True, gc=False):
    key: int
    side: int
    checks: dict[str, Any]
    scores: dict[str, Any]
    slices: dict[str, Any]


_NO_RECORD = Record(0, 0, {}, {}, {})


def _block_of(number: int) -> int:
    """The first rows have a block each. The rest are scattered, whatever order the input is in."""
    if number <= _BLOCKS:
        return number - 1
    mixed = number * 0x9E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B & 0xFFFFFFFF
    return (mixed ^ mixed >> 13) % _BLOCKS


class PairedRows:
    """Rows are dealt into blocks, which are read one at a time and are what is resampled."""

    def __init__(self, sides: int, values: list[str]) -> None:
        """`values` names the scores that have a `value`."""
        self._sides = sides
        self._buffers = [bytearray() for _ in range(_BLOCKS)]
        self._db = scratch_db("CREATE TABLE parts (block, lines)", "CREATE INDEX blocks ON parts (block)")
        weakref.finalize(self, self._db.close)
        self._encode = json.Encoder().encode_into
        self._types: dict[str, set[type]] = {name: set() for name in values}
        self.is_exploded = False

    def add(self, key: int, side: int, facts: Mapping[str, Any], source: Mapping[str, Any]) -> None:
        """Rows with one `key` are a pair. `facts` is the row's `_forge`, and `source` that of the pair."""
        if (number := source.get("exploded_from")) is not None:
            self.is_exploded = True
        block = _block_of(number or source["row"]) % _BLOCKS
        buffer, scores = self._buffers[block], facts.get("scores", {})
        for name, types in self._types.items():
            types.add(type(scores.get(name)))
        self._encode((key, side, facts["checks"], scores, facts.get("slices", {})), buffer, -1)
        buffer.append(10)
        if len(buffer) > _BUFFER_BYTES:
            self._query("INSERT INTO parts VALUES (?, ?)", block, buffer)
            buffer.clear()

    def is_boolean(self, name: str) -> bool:
        return self._types.get(name, set()) - {type(None)} == {bool}

    def blocks(self) -> Iterator[list[list[Record]]]:
        """For each block and side, a record for every key, in one order."""
        decode = json.Decoder(Record).decode_lines
        for block, buffer in enumerate(self._buffers):
            parts = [lines for (lines,) in self._query("SELECT lines FROM parts WHERE block = ?", block)]
            if records := decode(b"".join([*parts, buffer])):
                sides: list[dict[int, Record]] = [{} for _ in range(self._sides)]
                for record in records:
                    sides[record.side][record.key] = record
                keys = sorted(set().union(*sides))
                yield [[side.get(key, _NO_RECORD) for key in keys] for side in sides]

    def _query(self, query: str, *values: Any) -> list[Any]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise SetupError(f"cannot keep the scores in the temporary folder: {error}") from None


class Measure(Struct, frozen=True):
    """How a check or a score is read from rows."""

    name: str
    aggregate: Aggregate = _PASS_RATE
    is_check: bool = False
    has_expected: bool = False
    failure: bool | None = None
    """What a boolean is where the row failed. None for a number, which is missing there."""
    is_right: Callable[[Any], float] | None = None
    """For labels and lists whose flips are listed."""

    def column(self, records: list[Record]) -> list[Any]:
        """Each row as an aggregate takes it, or None, or MISSING."""
        name = self.name
        if self.is_check:
            return [each.checks.get(name) for each in records]
        if self.has_expected:
            entries = [each.scores.get(name) for each in records]
            return [
                each and (MISSING if each["expected"] is None else (each["predicted"], each["expected"]))
                for each in entries
            ]
        failure = MISSING if self.failure is None else self.failure
        entries = [each.scores.get(name, MISSING) for each in records]
        return [None if each is MISSING else failure if each is None else each for each in entries]

    def counted(self, column: list[Any]) -> list[Any]:
        """The column as the aggregate counts it."""
        if (per_row := self.aggregate.per_row) is None:
            return column
        return [each if each is None or each is MISSING else per_row(each) for each in column]

    def miss(self, earlier: Any) -> Any:
        """What a row counts as that had the value `earlier`, and now has none."""
        if self.has_expected:
            return None, earlier[1]
        return False if self.is_check else MISSING if self.failure is None else self.failure


def present(column: list[Any]) -> list[Any]:
    return [each for each in column if each is not None and each is not MISSING]


def is_pass_or_fail(aggregate: Aggregate, values: list[Any]) -> bool:
    return aggregate.per_row is not None and {*map(type, values)} <= {bool}


class Difference(NamedTuple):
    difference: float
    interval: Interval | None
    p: float

    def one_sided(self, *, upwards: bool) -> float:
        """Both tests are symmetric, so each tail is half of `p`."""
        return self.p / 2 if self.difference and (self.difference > 0) == upwards else 1 - self.p / 2


def _difference(difference: float, interval: Interval | None, p: float) -> Difference:
    """With few rows, or labels that are rare, an interval can be too narrow. It may not outdo the test."""
    if interval and p > ALPHA:
        interval = min(interval[0], 0), max(interval[1], 0)
    return Difference(difference, interval, p)


class Pair:
    """Two sides of one measure, `a` and `b`, over the rows that have a value in both."""

    def __init__(self, aggregate: Aggregate, *, is_exploded: bool) -> None:
        self.a, self.b = Blocks(aggregate), Blocks(aggregate)
        self.is_share = True
        self._is_exploded = is_exploded
        self._only_a = self._only_b = self._b_passed = 0

    def add(self, a: list[Any], b: list[Any]) -> None:
        """One block of each side's counted column."""
        if len(present(a)) < len(a) or len(present(b)) < len(b):
            both = [pair for pair in zip(a, b, strict=True) if None not in pair and MISSING not in pair]
            a, b = [pair[0] for pair in both], [pair[1] for pair in both]
        self.a.add(a)
        self.b.add(b)
        self.is_share = self.is_share and is_pass_or_fail(self.a.aggregate, a + b)
        if self.is_share:
            both_passed = sum(map(bool.__and__, a, b, strict=True))
            self._only_a += sum(a) - both_passed
            self._only_b += sum(b) - both_passed
            self._b_passed += sum(b)

    @property
    def _is_exact(self) -> bool:
        """McNemar's test needs rows that are independent, which those from one input row are not."""
        return self.is_share and not self._is_exploded

    @cached_property
    def difference(self) -> Difference:
        """Of a less b. There must be a row."""
        if self._is_exact:
            only, rows = (self._only_a, self._only_b), self.a.rows
            interval = statistics.paired_rate_interval(*only, rows)
            return _difference((only[0] - only[1]) / rows, interval, statistics.mcnemar(*only))
        a, b = self.a, self.b
        return _difference(
            a.value - b.value, statistics.difference_interval(a, b), statistics.permutation_p(a, b)
        )

    def detectable(self, alpha: float, *, upwards: bool) -> float | None:
        """About the least that `a` would have to be above or below `b` for a one-sided test to find it."""
        if not self._is_exact:
            return statistics.detectable_difference(self.a, self.b, alpha)
        fixed = self._only_b if upwards else self._only_a
        could_break = self.a.rows - self._b_passed if upwards else self._b_passed
        broke = statistics.detectable_breaks(fixed, could_break, alpha)
        return broke and (broke - fixed) / self.a.rows
