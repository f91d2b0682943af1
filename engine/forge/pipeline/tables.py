"""Rows that a step reads beside the pipeline's input, such as a corpus to search."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from forge.core.errors import CallError, Problem, UsageError, suggest
from forge.core.formats import Row, RowFile
from forge.core.steps import Prepare
from forge.core.values import digest
from forge.core.yaml12 import KeyPath
from forge.pipeline.document import Document
from forge.plugins import setting_up
from forge.templating.compiler import Expression


class View(Struct):
    """What one function makes of a table's rows, and of an expression's value for each."""

    value: Expression
    prepare: Prepare[Any]
    functions: Mapping[str, Any]
    constants: Mapping[str, Any]
    document: Document
    path: KeyPath
    prepared: Any = None


class Table:
    """One for each source, however many steps and matrix combinations name it. A job fills it."""

    def __init__(self, source: dict[str, Any], constants: Mapping[str, Any]) -> None:
        self.source = source
        """As `input` would have it."""
        self.constants = named_in(source, constants)
        self.key = digest((source, self.constants))
        self.files: list[Path] = []
        self.rows = RowFile(Path())
        self.columns: list[str] = []
        self.views: list[View] = []

    def view(self, wanted: View) -> View:
        """An equal one that is there already, so that its work is done once."""

        def identity(view: View) -> object:
            return view.value.source, view.prepare, named_in(view.value.source, view.constants)

        if (found := next((each for each in self.views if identity(each) == identity(wanted)), None)) is None:
            self.views.append(found := wanted)
        return found

    def fill(self, rows: RowFile, columns: list[str]) -> None:
        """Problems go to the document of each view."""
        self.rows, self.columns = rows, columns
        for view in self.views:
            with self.reporting(view), setting_up(f"the step '{view.path[-2]}'"):
                view.prepared = view.prepare(self._pairs(view, self._meanings(view)))

    @contextmanager
    def reporting(self, view: View) -> Iterator[None]:
        """Places problems at the step, and names the source in those that do not."""

        def named(problem: Problem) -> Problem:
            path = self.source["path"]
            is_named = problem.file or path in problem.message
            return problem if is_named else replace(problem, message=f"{path}: {problem.message}")

        with view.document.at(*view.path):
            try:
                yield
            except UsageError as error:
                raise UsageError(*map(named, error.problems)) from None

    def _meanings(self, view: View) -> dict[str, str]:
        """The column that each name means."""
        from forge.pipeline.names import ROW, columns_for, two_meanings  # It imports the step compiler.

        meant = {}
        for name in sorted(view.value.names):
            if name == ROW or name in view.constants:
                if name in self.columns:
                    raise UsageError(Problem(two_meanings(name), hint="Rename one of them."))
            elif len(found := columns_for(name, self.columns)) == 1:
                meant[name] = found[0]
            elif name not in view.functions:
                hint = suggest(name, self.columns, "columns")
                raise UsageError(Problem(f"it has no column '{name}'", hint=hint))
        return meant

    def _pairs(self, view: View, columns: dict[str, str]) -> Iterator[tuple[Row, Any]]:
        for number, row in enumerate(self.rows, 1):
            if "_forge" in row:
                raise UsageError(f"row {number}: {row['_forge']['message']}")
            cells = {name: row[column] for name, column in columns.items() if column in row}
            try:
                yield row, view.value({**view.functions, **view.constants, "row": row, **cells})
            except CallError as error:
                raise UsageError(f"row {number}: {error.message}") from None


def named_in(given: Any, constants: Mapping[str, Any]) -> dict[str, Any]:
    """Those that its expressions may use. Combinations that agree on them share the work."""
    words = set(re.findall(r"\w+", re.sub(r"\\[nt]", " ", json.encode(given).decode())))
    return {name: value for name, value in constants.items() if name in words}
