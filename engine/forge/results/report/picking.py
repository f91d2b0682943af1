"""Which rows a report holds, when it cannot hold them all."""

import random
from collections.abc import Iterator
from itertools import chain, zip_longest
from urllib.parse import parse_qsl

from msgspec import Struct

from forge.results.report.index import RunIndex
from forge.results.report.pairing import FLIPS, Pairing
from forge.results.report.rows import OUTCOMES

MOST_ROWS = 1_000
_LEAST_PASSED = 50
_MOST_KINDS = 200


class Kind(Struct):
    """Rows that are worth a look for one reason."""

    name: str
    ids: list[int]
    held: int = 0


class Picked(Struct):
    ids: set[int]
    kinds: list[Kind]
    total: int


def pick(index: RunIndex, pairing: Pairing | None) -> Picked:
    """Kinds take turns, so that none crowds out a rare one. An input comes with all its combinations."""
    everything = index.find("rows", {})
    if len(everything) <= MOST_ROWS:
        return Picked(set(everything), [], len(everything))
    kinds, ids = [kind for kind in _kinds(index, pairing) if kind.ids], set[int]()
    passed = Kind(OUTCOMES["ok"], index.find("rows", {"outcome": "ok"}))
    draw = random.Random(0).sample  # From the whole run, and the same rows each time.

    def take(sources: list[list[int]], most: int) -> None:
        queues = [draw(each, min(len(each), MOST_ROWS)) for each in sources]
        for id in filter(None, chain.from_iterable(zip_longest(*queues))):
            if len(ids) >= most:
                return
            if id not in ids and len(ids) + len(whole := index.input_of(id)) <= most:
                ids.update(whole)

    take([passed.ids], _LEAST_PASSED)
    take([kind.ids for kind in kinds], MOST_ROWS)
    take([everything], MOST_ROWS)
    for kind in (*kinds, passed):
        kind.held = len(ids.intersection(kind.ids))
    return Picked(ids, [*kinds, passed], len(everything))


def _kinds(index: RunIndex, pairing: Pairing | None) -> Iterator[Kind]:
    for flip in ("broke", "fixed") if pairing else ():
        assert pairing is not None
        yield Kind(f"{FLIPS[flip]} since the baseline", index.find(pairing.table, {"flip": flip}))
    if index.has_matrix:
        yield Kind("Inputs on which the results differ", index.find("inputs", {"differ": "results"}))
    faults = [
        each for each in index.counts if each.startswith(("cause=", "check=")) or each.endswith("%20wrong&")
    ]
    for each in sorted(faults, key=index.counts.__getitem__)[:_MOST_KINDS]:
        [(name, value)] = parse_qsl(each)
        if name in ("cause", "check", "score"):
            yield Kind(f"Failed {value}" if name == "check" else value, index.find("rows", {name: value}))
    yield Kind(OUTCOMES["pending"], index.find("rows", {"outcome": "pending"}))
    for phase in range(1, index.run.last_phase):
        yield Kind(f"Phase {phase}", index.find("rows", {"phase": str(phase)}))
