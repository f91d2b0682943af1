"""Compiles templates and expressions once, checks their filters, and notes the names that each uses."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes, pass_context
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from forge.core.errors import CallError, ErrorCode, Problem, UsageError, suggest
from forge.core.steps import Names
from forge.core.yaml12 import KeyPath
from forge.plugins import Plugins
from forge.templating import values
from forge.templating.sandbox import Rendering, Sandbox, Strictness, joined
from forge.templating.values import SKIPPED, NeedsSkippedStep

_ONE_EXPRESSION = re.compile(r"\s*\{\{((?:(?!\{\{).)*)\}\}\s*", re.DOTALL)
_RESULT = "forge_result"
FORGE = "_forge"


def sole_expression(source: str) -> str | None:
    """What is between the braces, if `source` is one `{{ expression }}` and nothing else."""
    match = _ONE_EXPRESSION.fullmatch(source)
    return match[1] if match else None


class Compiled:
    def __init__(self, source: str, tree: nodes.Template, compiler: Compiler, is_condition: bool) -> None:
        sandbox, self._nested = compiler.sandbox, compiler.nested
        self.source = source
        self.fields = frozenset(_field_paths(tree))
        """Each `a.b.c` in it, as a tuple."""
        self.forge_paths = frozenset(_forge_paths(tree))
        """Each `_forge.steps.NAME` in it, with the fields that follow."""
        self.compared = list(_compared(tree))
        """For each use of `similarity`: the names on one side, and those on the other."""
        self.trials = compiler.trials(source, tree)
        """Expressions that raise if a filter's arguments are bad, whatever it will be applied to."""
        nesting = _Nesting(self._nested.values)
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

    def _run(self, rendering: Rendering) -> Any:
        raise NotImplementedError

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, values.NeedsSkippedStep | CallError):
            return error
        source = " ".join(self.source.split())
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, TemplateError | TypeError | ValueError):
            cause = str(error)
        return CallError(ErrorCode.TEMPLATE, f"{cause}, in `{source[:80]}{'…' if len(source) > 80 else ''}`")


def _compared(tree: nodes.Template) -> Iterator[tuple[set[str], set[str]]]:
    def names_in(*parts: nodes.Node | None) -> set[str]:
        return {each.name for each in nodes.List(list(filter(None, parts))).find_all(nodes.Name)}

    for each in tree.find_all(nodes.Filter):
        is_mapped = each.name == "map" and each.args[:1] == [nodes.Const("similarity")]
        if each.name == "similarity" or is_mapped:
            yield names_in(each.node), names_in(*each.args, *each.kwargs)


class Template(Compiled):
    def __call__(self, names: Names) -> str:
        try:
            return self._run(Rendering(self._sandbox, names, None, {}))  # type: ignore[arg-type]
        except Exception as error:
            raise self._failure(error) from None

    def _run(self, rendering: Rendering) -> str:
        return joined(self._render(rendering))


class Expression(Compiled):
    def __call__(self, names: Names) -> Any:
        try:
            return self._run(Rendering(self._sandbox, names, None, {}))  # type: ignore[arg-type]
        except Exception as error:
            raise self._failure(error) from None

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
        for use in _always_applied(tree):
            function = self.sandbox.filters[use.name]
            if hasattr(function, "tries_rows") and not isinstance(use.node, nodes.Const):
                trial = deepcopy(use, {id(self.sandbox): self.sandbox})
                trial.node = nodes.Const(vars(function)["trial_value"])
                body = nodes.Template([nodes.Assign(nodes.Name(_RESULT, "store"), trial)])
                trials.append(Expression(source, body, self, False))
        return trials

    def url_template(self, source: str) -> Template:
        """What each `{{ }}` gives is percent-encoded, so data cannot choose a route or add a parameter."""
        return self._template(source, _percent_encoding)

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


class _Nesting(NodeTransformer):
    """Sends each `name.a.b` whose name may hold a template through `NestedTemplates.read`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.paths: list[tuple[str, ...]] = []

    def visit_Name(self, node: nodes.Name | nodes.Getattr | nodes.Getitem) -> nodes.Node:
        path = _path(node)
        if path is None or path[0] not in self._names or node.ctx != "load":
            return self.generic_visit(node)
        self.paths.append(path)
        fields = [nodes.Const(field) for field in path[1:]]
        return nodes.Filter(nodes.Name(path[0], "load"), "_nested", fields, [], None, None)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if not isinstance(method := node.node, nodes.Getattr):
            return self.generic_visit(node)
        node.node = method.node  # The method's name is not a field.
        self.generic_visit(node)
        method.node, node.node = node.node, method
        return node

    visit_Getattr = visit_Getitem = visit_Name


def _percent_encoding(tree: nodes.Template) -> None:
    for use in tree.find_all(nodes.Filter):
        if use.name == "urlencode":
            raise UsageError(Problem("data in a path is escaped already", hint="Remove '| urlencode'."))
    for output in tree.find_all(nodes.Output):
        output.nodes = [
            part
            if isinstance(part, nodes.TemplateData)
            else nodes.Filter(part, "_percent_encoded", [], [], None, None)
            for part in output.nodes
        ]


def _syntax_error(noun: str, error: Exception, hint: str) -> UsageError:
    if isinstance(error, TemplateSyntaxError):
        return UsageError(Problem(f"bad {noun}: {error.message}", line=error.lineno, hint=hint))
    cause = "a number in it is too long" if isinstance(error, ValueError) else "it is nested too deeply"
    return UsageError(f"bad {noun}: {cause}")


def _field_paths(tree: nodes.Node) -> Iterator[tuple[str, ...]]:
    methods = {id(call.node) for call in tree.find_all(nodes.Call)}
    rebound = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
        if id(node) not in methods and (path := _path(node)) and path[0] not in rebound:
            yield path


def _forge_paths(node: nodes.Node) -> Iterator[tuple[str, ...]]:
    """A step must be named outright, so that it is known to be a dependency."""
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        parts = [node.node.node, *node.iter_child_nodes(exclude=("node",))]  # A method's name is no field.
    elif (path := _path(node)) and path[0] == FORGE:
        if len(path) < 3 or path[1] != "steps":
            hint = "Write _forge.steps.NAME.FIELD, as in _forge.steps.reply.output_tokens."
            raise UsageError(Problem(f"{'.'.join(path)} names no step", line=node.lineno, hint=hint))
        yield path
        return
    else:
        parts = list(node.iter_child_nodes())
    for part in parts:
        yield from _forge_paths(part)


def _path(node: nodes.Node) -> tuple[str, ...] | None:
    match node:
        case nodes.Name(name=name):
            return (name,)
        case nodes.Getattr(node=owner, attr=key) | nodes.Getitem(node=owner, arg=nodes.Const(value=str(key))):
            start = _path(owner)
            return (*start, key) if start else None
    return None


def applied_filter(use: nodes.Filter) -> nodes.Filter:
    """`map('f', x)` applies `f(x)`."""
    match use:
        case nodes.Filter(name="map", args=[nodes.Const(value=str(name)), *args]):
            return nodes.Filter(
                use.node, name, args, use.kwargs, use.dyn_args, use.dyn_kwargs, lineno=use.lineno
            )
    return use


def check_arguments(use: nodes.Filter, function: Callable[..., Any]) -> None:
    """A filter that has a `trial_value` is also tried on it, if its arguments are literals."""
    if use.dyn_args or use.dyn_kwargs or hasattr(function, "jinja_pass_arg"):
        return
    keywords = {str(each.key): each.value for each in use.kwargs}
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    try:
        signature.bind(None, *use.args, **keywords)
        if hasattr(function, "trial_value"):
            literal = {key: _literal(each) for key, each in keywords.items()}
            function(function.trial_value, *map(_literal, use.args), **literal)
    except nodes.Impossible:
        pass
    except (TypeError, ValueError) as error:
        raise UsageError(Problem(f"the filter '{use.name}': {error}", line=use.lineno)) from None


def _literal(node: nodes.Expr) -> Any:
    match node:
        case nodes.Const():
            return node.value
        case nodes.Neg():
            return -_literal(node.node)
        case nodes.List() | nodes.Tuple():
            return [_literal(each) for each in node.items]
        case nodes.Dict():
            return {_literal(pair.key): _literal(pair.value) for pair in node.items}
    raise nodes.Impossible


def _always_applied(node: nodes.Node) -> Iterator[nodes.Filter]:
    """The filters that no condition or loop stands before."""
    if isinstance(node, nodes.Filter):
        yield applied_filter(node)
    if isinstance(node, nodes.CondExpr | nodes.If):
        yield from _always_applied(node.test)
    elif isinstance(node, nodes.And | nodes.Or):
        yield from _always_applied(node.left)
    elif isinstance(node, nodes.Expr | nodes.Template | nodes.Output | nodes.Assign):
        for child in node.iter_child_nodes():
            yield from _always_applied(child)


def is_template(value: Any) -> bool:
    return isinstance(value, str) and ("{{" in value or "{%" in value)


def templates_in(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if is_template(value):
        yield path, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from templates_in(each, (*path, key))


class NestedTemplates:
    def __init__(self, written: Mapping[KeyPath, Any]) -> None:
        """`written` has each value by its place: ("vars", NAME) or ("matrix", NAME, INDEX)."""
        self.places: dict[str, KeyPath] = {}
        """Where the text of each template first stands."""
        self.values: dict[str, list[Any]] = {}
        """For each name, those of its values that hold a template."""
        self.compiled: dict[str, Compiled] = {}
        """By text. One that is missing here has a problem, which has been reported."""
        for path, value in written.items():
            if found := list(templates_in(value, path)):
                self.values.setdefault(str(path[1]), []).append(value)
                for place, text in found:
                    self.places.setdefault(text, place)
        # By identity, as a loop or `set` can give the same name to data, which must stay text.
        self._written = {id(value) for values in self.values.values() for value in values}

    def reached(self, compiled: Compiled, chosen: Mapping[str, Any]) -> list[str]:
        """The templates that it reads, at any depth. A name not in `chosen` may have any of its values."""
        found: dict[str, None] = {}
        unread = [compiled]
        while unread:
            for text in self._read_by(unread.pop(), chosen):
                if text not in found:
                    found[text] = None
                    unread.append(self.compiled[text])
        return list(found)

    def cycle(self) -> list[KeyPath]:
        """The places of templates that each read the next, and the last of which is the first."""
        reads = {text: list(self._read_by(each, {})) for text, each in self.compiled.items()}
        try:
            TopologicalSorter(reads).prepare()
        except CycleError as error:
            return [self.places[text] for text in reversed(error.args[1])]
        return []

    @pass_context
    def read(self, rendering: Rendering, value: Any, *fields: str) -> Any:
        """`value.a.b`, with only that part of it filled."""
        if id(value) in self._written:
            value, fields = _descend(value, fields)
            try:
                value = self._filled(value, rendering)
            except NeedsSkippedStep:
                return SKIPPED
        for field in fields:
            value = rendering.environment.getattr(value, field)
        return value

    def _filled(self, value: Any, rendering: Rendering) -> Any:
        if isinstance(value, dict):
            return {key: self._filled(each, rendering) for key, each in value.items()}
        if isinstance(value, list):
            return [self._filled(each, rendering) for each in value]
        if isinstance(value, str) and value in self.compiled:
            return self.compiled[value].within(rendering)
        return value

    def _read_by(self, compiled: Compiled, chosen: Mapping[str, Any]) -> Iterator[str]:
        for name, *fields in compiled.nested_paths:
            for value in [chosen[name]] if name in chosen else self.values[name]:
                part, _ = _descend(value, tuple(fields))
                yield from (text for _, text in templates_in(part) if text in self.compiled)


def _descend(value: Any, fields: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    """As far as the written value goes. The other fields are those of what a template gives."""
    while fields and isinstance(value, dict) and fields[0] in value:
        value, fields = value[fields[0]], fields[1:]
    return value, fields
