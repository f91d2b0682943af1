"""Compiles the templates of one step, check or export, and notes what they name."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.core.errors import Problem, UsageError, suggest
from forge.core.steps import Names, Prepare
from forge.core.yaml12 import KeyPath
from forge.pipeline.config import Config
from forge.pipeline.document import read_text
from forge.pipeline.tables import Table, View, named_in
from forge.templating.compiler import Compiled, Compiler, Expression, Template, sole_expression
from forge.templating.nested import is_template


class Use(Struct, frozen=True):
    """A template or expression, and where it stands."""

    compiled: Compiled
    path: KeyPath
    shapes_request: bool
    """It feeds what is sent or computed, unlike a `when` or an `ensure`."""
    locals: frozenset[str] = frozenset()
    """Names that are bound just there: `item`, or a step's own name in its `ensure`."""
    file: str | None = None
    is_optional: bool = False
    """Its names need not exist."""
    reader: KeyPath | None = None
    """For a template in vars or matrix: the key whose template reads it."""

    @property
    def names(self) -> frozenset[str]:
        return self.compiled.own_names - self.locals


class Scope:
    def __init__(self, config: Config, compiler: Compiler, constants: Mapping[str, Any]) -> None:
        self.config = config
        self.constants = constants
        """vars, files and one combination's matrix values."""
        self.uses: list[Use] = []
        self.locals: frozenset[str] = frozenset()
        self._compiler = compiler

    def template(self, source: str, path: KeyPath) -> Template:
        return self._noted(self._compiler.template(source), path)

    def url_template(self, source: str, path: KeyPath) -> Template:
        return self._noted(self._compiler.url_template(source), path)

    def template_file(self, name: str, path: KeyPath) -> Template:
        file = self.config.plugins.locate(name)
        source = read_text(file)
        try:
            template = self._compiler.template(source)
        except UsageError as error:
            raise UsageError(*(replace(problem, file=str(file)) for problem in error.problems)) from None
        self._note(Use(template, path, True, self.locals, str(file)))
        return template

    def expression(self, source: str | float | bool, path: KeyPath, *, optional: bool = False) -> Expression:
        return self._noted(self._compiler.expression(str(source)), path, optional)

    def condition(self, source: str | bool, path: KeyPath, *also: str) -> Expression:
        condition = self._compiler.condition(str(source))
        self._note(Use(condition, path, False, self.locals.union(also)))
        return condition

    def value(self, source: str, path: KeyPath) -> Template | Expression:
        """A template, or the value itself if `source` is one `{{ expression }}`."""
        return (
            self.template(source, path) if sole_expression(source) is None else self.expression(source, path)
        )

    def constant(self, given: Any, path: KeyPath) -> Any:
        """A setting, which may be written with vars and matrix values but not with data."""
        if not is_template(given):
            return given
        before = len(self.uses)
        compiled = self.value(given, path)
        if unknown := sorted(self.names_since(before) - self.constants.keys()):
            hint = suggest(unknown[0], self.constants, "vars or matrix values")
            if path[-1] == "model":
                hint += " Data can choose a model only through 'complexity' and 'routes'."
            raise UsageError(Problem(f"'{unknown[0]}' is not in vars, files or matrix", hint=hint))
        return compiled(self.constants)

    def tree(self, given: Any, path: KeyPath) -> Callable[[Names], Any]:
        """Data with templates among its strings."""
        if isinstance(given, dict):
            fields = {key: self.tree(each, (*path, key)) for key, each in given.items()}
            return lambda names: {key: each(names) for key, each in fields.items()}
        if isinstance(given, list):
            items = [self.tree(each, (*path, index)) for index, each in enumerate(given)]
            return lambda names: [each(names) for each in items]
        if is_template(given):
            return self.value(given, path)
        return lambda names: given

    def table[T](
        self, source: str | Mapping[str, Any], value: str, prepare: Prepare[T], path: KeyPath
    ) -> Callable[[], T]:
        """`value` sees the table's columns, so it is not noted among the uses."""
        keys = {"path": source} if isinstance(source, str) else dict(source)
        keys["path"] = self.constant(keys.get("path"), path)
        if not isinstance(keys["path"], str) or keys["path"] in ("", "-"):
            raise UsageError("it needs the path of a file, or a glob")
        functions, constants = self._compiler.sandbox.functions, named_in(value, self.constants)
        wanted = View(
            self._compiler.expression(value), prepare, functions, constants, self.config.document, path
        )
        table = Table(keys, self.constants)
        view = self.config.tables.setdefault(table.key, table).view(wanted)
        return lambda: view.prepared

    def names_since(self, count: int) -> set[str]:
        """Those in all but the first `count` uses."""
        return {name for use in self.uses[count:] for name in use.compiled.own_names}

    def _noted[T: Compiled](self, compiled: T, path: KeyPath, is_optional: bool = False) -> T:
        self._note(Use(compiled, path, True, self.locals, is_optional=is_optional))
        return compiled

    def _note(self, use: Use) -> None:
        nested = self._compiler.nested
        self.uses.append(use)
        self.uses += [
            Use(nested.compiled[text], nested.places[text], use.shapes_request, use.locals, reader=use.path)
            for text in nested.reached(use.compiled, self.constants)
        ]
