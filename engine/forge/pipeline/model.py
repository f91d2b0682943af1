"""A checked pipeline."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from forge.core.aggregates import Aggregate
from forge.core.figures import MaxDrop
from forge.core.settings import Ceilings
from forge.pipeline.config import Config
from forge.pipeline.reshaping import Reshaping
from forge.pipeline.scope import Use
from forge.pipeline.steps import CompiledStep
from forge.templating.compiler import Expression


class InputSpec(Struct, frozen=True):
    path: str | None = None
    rows: Any = None
    """Rows given inline or by a program, in place of a path."""
    folder: Path = Path()
    """What `path` is relative to."""
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    key: str | None = None
    reshaping: Reshaping = Reshaping()


class Check(Struct, frozen=True):
    name: str
    that: Expression
    when: Expression | None
    min_rate: float
    max_drop: MaxDrop


class Score(Struct, frozen=True):
    name: str
    value: Expression
    """Or `predicted`, if there is an `expected`."""
    expected: Expression | None
    aggregate_name: str
    aggregate: Aggregate
    when: Expression | None
    by: dict[str, Expression]
    min: float | None
    max: float | None
    max_drop: MaxDrop | None

    @property
    def lower_is_better(self) -> bool:
        return self.max is not None and self.min is None


class Export(Struct, frozen=True):
    path: Path
    where: Expression | None
    columns: dict[str, Expression] | None


class Variant(Struct):
    """The steps, compiled for one combination of matrix values."""

    matrix: dict[str, Any]
    steps: dict[str, CompiledStep]


class Pipeline(Struct):
    """One phase, which holds those after it."""

    config: Config
    constants: dict[str, Any]
    """vars and files, by name."""
    functions: dict[str, Any]
    """Such as `range`; any other meaning of a name beats these."""
    input: InputSpec
    output: Path | None
    variants: list[Variant]
    checks: list[Check]
    scores: list[Score]
    exports: list[Export]
    late_uses: list[Use]
    """Those of checks, scores and exports, which see every step."""
    max_failed_rows: int | str
    ceilings: Ceilings | None
    later: list[Pipeline] = []

    @property
    def phases(self) -> list[Pipeline]:
        return [self, *self.later]

    @property
    def names(self) -> set[str]:
        """All that this phase and the later ones read by name."""
        read = {name for phase in self.phases for use in phase.uses for name in use.names}
        return read.union(*(phase.input.reshaping.names for phase in self.phases))

    @property
    def step_names(self) -> list[str]:
        steps = self.config.document.data.get("steps")
        return list(steps) if isinstance(steps, dict) else []

    @property
    def uses(self) -> list[Use]:
        steps = [step for variant in self.variants for step in variant.steps.values()]
        return [use for step in steps for use in step.uses] + self.late_uses

    def may_fail(self, rows: int) -> int:
        """How many of so many rows may fail."""
        if isinstance(self.max_failed_rows, str):
            return int(rows * float(self.max_failed_rows.rstrip(" %")) / 100 + 1e-9)
        # A count that suits the whole input could cover all of a sample, or of a later phase's few groups.
        return min(self.max_failed_rows, max(0, rows - 1))
