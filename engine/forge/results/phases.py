"""Where each phase's rows went, in words that each kind of summary shares."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from forge.core.summary import RowFlow, Summary
from forge.core.text import counted
from forge.results.gates import Gate, gates_of
from forge.results.text import (
    in_combination,
    statuses,
)


class PhaseView(Struct):
    name: str
    flow: RowFlow | None
    summary: Summary | None
    """None if it did not start."""
    is_earlier: bool
    """It passed, and the run's own rows and gates are a later phase's."""

    @property
    def account(self) -> str:
        if (flow := self.flow) is None:
            return "not started"
        parts = [f"{counted(flow.rows_in, 'row')} in"]
        parts += [f"explode added {flow.added:,}"] * bool(flow.added)
        parts += [f"{key} dropped {count:,}" for key, count in flow.dropped.items()]
        parts += [f"group_by merged {flow.merged:,} into others"] * bool(flow.merged)
        return f"{', '.join(parts)}; {statuses(self.summary) if self.summary else 'not started'}"

    @property
    def parts(self) -> list[tuple[str, int]]:
        """What became of its rows: their statuses, and then why the others did not reach its steps."""
        flow, own = self.flow or RowFlow(), self.summary
        parts = [("ok", own.ok), ("failed", own.failed), ("pending", own.pending)] if own else []
        parts += [(f"Dropped by {key}", count) for key, count in flow.dropped.items()]
        return [part for part in (*parts, ("Merged by group_by", flow.merged)) if part[1]]

    @property
    def line(self) -> str:
        return f"{self.name.capitalize()}: {self.account}"

    @property
    def gates(self) -> list[tuple[str, Gate]]:
        """Each with the words that name its combination."""
        combinations = self.summary.combinations if self.summary else []
        return [(in_combination(each.matrix), gate) for each in combinations for gate in gates_of(each, None)]

    @property
    def counts(self) -> dict[str, Any]:
        own = self.summary
        ended = {"rows_out": own.ok, "failed": own.failed, "pending": own.pending} if own else {}
        nothing = {"started": own is not None, "rows_out": 0, "failed": 0, "pending": 0}
        return nothing | asdict(self.flow or RowFlow()) | ended


def phase_views(summary: Summary) -> Iterator[PhaseView]:
    """A shard has only some of the rows, so it cannot account for them."""
    if summary.phases and not summary.shard:
        for number, (phase, own) in enumerate(zip_longest(summary.phases, summary.phases_run), 1):
            name = f"phase {number}" if len(summary.phases) > 1 else "input"
            yield PhaseView(name, phase.flow, own, phase.summary is not None)


def named_phases(summary: Summary) -> Iterator[tuple[str, Summary]]:
    for number, phase in enumerate(summary.phases_run, 1):
        yield f" in phase {number}" * (len(summary.phases) > 1), phase
