"""Compiles the keys of an `input` that reshape its rows."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from msgspec import Struct

from forge.core.errors import Problem, UsageError, missing_extra
from forge.core.yaml12 import KeyPath
from forge.pipeline.scope import Scope, Use
from forge.templating.compiler import Expression

RESHAPING_KEYS = ("explode", "where", "unique", "group_by", "sort", "top", "keep")
"""In the order in which they apply."""
COUNT, ROWS = "count", "rows"
"""The columns that a group has besides its keys."""


class Reshaping(Struct, frozen=True):
    keys: tuple[str, ...] = ()
    """Those that are given."""
    explode: dict[str, Expression] = {}
    where: Expression | None = None
    unique: Expression | None = None
    similar: float | None = None
    group_by: dict[str, Expression | None] | None = None
    """None for a key that is the column of its name."""
    sort: Expression | None = None
    descending: bool = False
    top: int | None = None
    keep: list[str] | None = None
    uses: list[Use] = []

    @property
    def names(self) -> set[str]:
        """All that it reads by name."""
        columns = [name for name, each in (self.group_by or {}).items() if each is None]
        return {name for use in self.uses for name in use.names}.union(columns, self.keep or ())


def compile_reshaping(given: dict[str, Any], scope: Scope) -> Reshaping:
    """`given` is the input's mapping, and `scope` is used for nothing else."""
    document, path = scope.config.document, ("input",)

    def compiled(compile: Callable[[str, KeyPath], Expression], source: Any, *key: str) -> Any:
        if source is not None:
            with document.at(*path, *key):
                expression = compile(source, (*path, *key))
                if expression.forge_paths:
                    hint = "Put the figure in a value step of the phase before, and use that."
                    raise UsageError(Problem("rows are reshaped without their _forge", hint=hint))
                if key[0] in ("unique", "sort") and not expression.names:
                    raise UsageError(Problem("it names no column, so all rows are alike", hint="Unquote it."))
                return expression
        return None

    def by(key: str) -> dict[str, Any]:
        keys: dict[str, Any] = given[key] if isinstance(given.get(key), dict) else {"by": given.get(key)}
        return keys | {"by": compiled(scope.expression, keys["by"], key)}

    explode = {
        column: compiled(scope.expression, source, "explode", column)
        for column, source in given.get("explode", {}).items()
    }
    where, unique = compiled(scope.condition, given.get("where"), "where"), by("unique")
    group_by = [group_by] if isinstance(group_by := given.get("group_by"), str) else group_by
    if isinstance(group_by, list):
        group_by = dict.fromkeys(group_by)
    elif group_by is not None:
        group_by = {
            name: compiled(scope.expression, each, "group_by", name) for name, each in group_by.items()
        }
    for name in {COUNT, ROWS}.intersection(group_by or ()):
        hint = f"Give it another name, as in {{old_{name}: {name}}}."
        document.report((*path, "group_by"), f"a group has its own '{name}'", hint)
    for key, columns in (("explode", explode), ("group_by", group_by), ("keep", given.get("keep"))):
        if "_forge" in (columns or ()):
            document.report((*path, key), "'_forge' is forge's own, and is no column")
    if "similar" in unique and not (find_spec("numpy") and find_spec("usearch")):
        with document.at(*path, "unique", "similar"):
            raise missing_extra("vectors", "finding near-duplicates")
    sort = by("sort")
    return Reshaping(
        keys=tuple(key for key in RESHAPING_KEYS if key in given),
        explode=explode,
        where=where,
        unique=unique["by"],
        similar=unique.get("similar"),
        group_by=group_by,
        sort=sort["by"],
        descending=sort.get("descending", False),
        top=int(given["top"]) if "top" in given else None,
        keep=given.get("keep"),
        uses=scope.uses,
    )
