"""Compiles templates and expressions once, checks their filters, and notes the names that each uses."""

import re
from collections.abc import Callable
from copy import deepcopy
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.parser import Parser

from forge.core.errors import CallError, ErrorCode, Problem, UsageError, suggest
from forge.core.steps import Names
from forge.plugins import Plugins
from forge.templating import values
from forge.templating.nested import NestedReads, NestedTemplates
from forge.templating.sandbox import Rendering, Sandbox, Strictness, joined
from forge.templating.syntax import (
    FORGE,
    always_applied,
    applied_filter,
    check_arguments,
    compared_names,
    field_paths,
    forge_paths,
    percent_encode,
)

_ONE_EXPRESSION = re.compile(r"\s*\{\{((?:(?!\{\{).)*)\}\}\s*", re.DOTALL)
_RESULT = "forge_result"


def sole_expression(source: str) -> str | None:
    """What is between the braces, if `source` is one `{{ expression }}` and nothing else."""
    match = _ONE_EXPRESSION.fullmatch(source)
    return match[1] if match else None


class Compiled[T = Any]:
    def __init__(self, source: str, tree: nodes.Template, compiler: Compiler, is_condition: bool) -> None:
        sandbox, self._nested = compiler.sandbox, compiler.nested
        self.source = source
        self.fields = frozenset(field_paths(tree))
        """Each `a.b.c` in it, as a tuple."""
        self.forge_paths = frozenset(forge_paths(tree))
        """Each `_forge.steps.NAME` in it, with the fields that follow."""
        self.compared = list(compared_names(tree))
        """For each use of `similarity`: the names on one side, and those on the other."""
        self.trials = compiler.trials(source, tree)
        """Expressions that raise if a filter's arguments are bad, whatever it will be applied to."""
        nesting = NestedReads(self._nested.values)
        tree = nesting.visit(tree) if self._nested.values else tree
        tree = Strictness(is_condition=is_condition).visit(tree).set_lineno(1)
        tree.set_environment(sandbox)
        self.variables = frozenset(meta.find_undeclared_variables(tree)) - {FORGE}
        self.own_names = self.variables | {path[2] for path in self.forge_paths}
        """Its variables, and the steps that it reads through `_forge.steps`."""
        self.nested_paths = [path for path in nesting.paths if path[0] in self.variables]
        """What it reads of the vars and matrix values that hold templates."""
        self._sandbox = sandbox
        self._render = sandbox.from_string(tree).root_render_func

    @cached_property
    def names(self) -> frozenset[str]:
        """Its own, and those of any template that it may read."""
        nested = self._nested
        return self.own_names.union(*(nested.compiled[text].own_names for text in nested.reached(self, {})))

    def __call__(self, names: Names) -> T:
        try:
            return self._run(Rendering(self._sandbox, names, None, {}))  # type: ignore[arg-type]
        except Exception as error:
            raise self._failure(error) from None

    def within(self, outer: Rendering) -> Any:
        """Its value for the template that reads it, whose names and limits it shares."""
        outer.count(1)
        inner = Rendering(self._sandbox, outer.parent, None, {})
        inner.passes = outer.passes
        try:
            return self._run(inner)
        except Exception as error:
            raise self._failure(error) from None
        finally:
            outer.passes = inner.passes

    def _run(self, rendering: Rendering) -> T:
        raise NotImplementedError

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, values.NeedsSkippedStep | CallError):
            return error
        source = " ".join(self.source.split())
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, TemplateError | TypeError | ValueError):
            cause = str(error)
        return CallError(ErrorCode.TEMPLATE, f"{cause}, in `{source[:80]}{'…' if len(source) > 80 else ''}`")


class Template(Compiled[str]):
    def _run(self, rendering: Rendering) -> str:
        return joined(self._render(rendering))


class Expression(Compiled):
    def _run(self, rendering: Rendering) -> Any:
        for _ in self._render(rendering):
            pass
        return self._checked(values.plain(values.defined(rendering.vars[_RESULT])))

    def _checked(self, value: Any) -> Any:
        return value


class Condition(Expression):
    def _checked(self, value: Any) -> bool:
        if not isinstance(value, bool):
            raise TypeError(f"a condition must be true or false, but this gives {values.shown(value)}")
        return value


class Compiler:
    """Its methods raise UsageError, with the line counted inside the source."""

    def __init__(self, plugins: Plugins, nested: NestedTemplates | None = None) -> None:
        self._plugins = plugins
        self.nested = nested or NestedTemplates({})
        self.sandbox = Sandbox()
        self.sandbox.filters["_nested"] = self.nested.read
        for offer in plugins.listed("filters"):
            self.sandbox.add_filter(offer.name, plugins.find("filters", offer.name, "filter"))
        self.template: Callable[[str], Template] = cache(self._template)
        self.expression: Callable[[str], Expression] = cache(lambda text: self._expression(text, Expression))
        self.condition: Callable[[str], Expression] = cache(lambda text: self._expression(text, Condition))

    def nested_template(self, source: str) -> Compiled:
        """One `{{ expression }}` keeps its type. Other text keeps the last newline, which Jinja drops."""
        inside = sole_expression(source)
        if inside and source == f"{{{{{inside.strip('-+')}}}}}" and "}}" not in inside:
            return self.expression(source)
        return self.template(source + "\n" * source.endswith("\n"))

    def trials(self, source: str, tree: nodes.Template) -> list[Expression]:
        """For each filter that sets `tries_rows`: its use on its `trial_value`."""
        trials = []
        for use in always_applied(tree):
            function = self.sandbox.filters[use.name]
            if hasattr(function, "tries_rows") and not isinstance(use.node, nodes.Const):
                trial = deepcopy(use, {id(self.sandbox): self.sandbox})
                trial.node = nodes.Const(vars(function)["trial_value"])
                body = nodes.Template([nodes.Assign(nodes.Name(_RESULT, "store"), trial)])
                trials.append(Expression(source, body, self, False))
        return trials

    def url_template(self, source: str) -> Template:
        """What each `{{ }}` gives is percent-encoded, so data cannot choose a route or add a parameter."""
        return self._template(source, percent_encode)

    def _template(self, source: str, rewrite: Callable[[nodes.Template], None] | None = None) -> Template:
        try:
            tree = self._checked(self.sandbox.parse(source))
            if rewrite:
                rewrite(tree)
            return Template(source, tree, self, False)
        except (TemplateSyntaxError, RecursionError, SyntaxError, ValueError) as error:
            hint = "To keep braces as text, put them between {% raw %} and {% endraw %}."
            raise _syntax_error("template", error, hint) from None

    def _expression(self, source: str, kind: type[Expression]) -> Expression:
        try:
            parser = Parser(self.sandbox, sole_expression(source) or source, state="variable")
            expression = parser.parse_expression()
            if not parser.stream.eos:
                parser.fail(f"unexpected '{parser.stream.current.value}'")
            tree = nodes.Template([nodes.Assign(nodes.Name(_RESULT, "store"), expression)])
            return kind(source, self._checked(tree), self, kind is Condition)
        except (TemplateSyntaxError, RecursionError, SyntaxError, ValueError) as error:
            hint = "An expression has no {{ }}, and text in it is quoted: label == 'yes' and score > 3"
            raise _syntax_error("expression", error, hint) from None

    def _checked(self, tree: nodes.Template) -> nodes.Template:
        for node in tree.find_all(
            (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends, nodes.Block)
        ):
            hint = "Load the other file under 'files' and use it by name."
            raise UsageError(Problem("a template cannot include another", line=node.lineno, hint=hint))
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str) and any(
                "\ud800" <= each <= "\udfff" for each in constant.value
            ):
                hint = "Write the character itself, or as \\U and eight digits."
                raise UsageError(Problem("a \\u escape is half a character", line=constant.lineno, hint=hint))
        for test in tree.find_all(nodes.Test):
            if test.name not in self.sandbox.tests:
                hint = suggest(test.name, self.sandbox.tests, "tests")
                raise UsageError(Problem(f"unknown test '{test.name}'", line=test.lineno, hint=hint))
        for use in map(applied_filter, tree.find_all(nodes.Filter)):
            if use.name not in self.sandbox.filters:
                self._add_installed_filter(use)
            check_arguments(use, self.sandbox.filters[use.name])
        return tree

    def _add_installed_filter(self, use: nodes.Filter) -> None:
        if all(offer.name != use.name for offer in self._plugins.everything("filters")):
            known = (name for name in self.sandbox.filters if name[0] != "_")
            hint = self._plugins.hint(use.name, known, "filters")
            raise UsageError(Problem(f"unknown filter '{use.name}'", line=use.lineno, hint=hint))
        self.sandbox.add_filter(use.name, self._plugins.find("filters", use.name, "filter"))


def _syntax_error(noun: str, error: Exception, hint: str) -> UsageError:
    if isinstance(error, TemplateSyntaxError):
        return UsageError(Problem(f"bad {noun}: {error.message}", line=error.lineno, hint=hint))
    cause = "a number in it is too long" if isinstance(error, ValueError) else "it is nested too deeply"
    return UsageError(f"bad {noun}: {cause}")
