"""The Jinja environment: the bounds on what a template may do, and the rewriting that makes it strict."""

from collections.abc import Callable, Iterable
from functools import reduce, wraps
from typing import Any
from urllib.parse import quote

from jinja2 import StrictUndefined, Undefined, nodes, pass_context
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from forge.core import limits
from forge.core.errors import suggest
from forge.templating import values

_COMPARING_TESTS = {
    "eq": ("eq", "==", "equalto"),
    "ne": ("ne", "!="),
    "lt": ("lt", "<", "lessthan"),
    "lteq": ("le", "<="),
    "gt": ("gt", ">", "greaterthan"),
    "gteq": ("ge", ">="),
    "in": ("in",),
}
# Jinja's own versions would work on Python's spelling of a list, an object or null.
_TEXT_FILTERS = ("capitalize", "lower", "upper", "title", "trim", "wordcount", "center", "striptags")
_OPERATORS = {"+": values.add, "*": values.multiply, "**": values.power}


class Rendering(Context):
    """One use of a template."""

    passes = 0

    def count(self, passes: int) -> None:
        self.passes += passes
        if self.passes > limits.TEMPLATE_PASSES:
            raise ValueError(f"it makes more than {limits.TEMPLATE_PASSES:,} loop passes and calls")


@pass_context
def counted(rendering: Rendering, items: Iterable[Any]) -> list[Any]:
    items = list(items)
    rendering.count(len(items))
    return items


def joined(pieces: Iterable[str], between: str = "") -> str:
    kept, length = [], -len(between)
    for piece in pieces:
        kept.append(piece)
        length += len(piece) + len(between)
        if length > limits.RENDERED_CHARS:
            raise ValueError(f"it renders more than {limits.RENDERED_CHARS:,} characters")
    return between.join(kept)


def _comparing(op: str) -> Any:
    return lambda left, right: values.compare(left, op, right)


def _on_text(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *args, **kwargs: function(values.as_text(value), *args, **kwargs)


def _data(value: Any) -> Any:
    return values.plain(values.defined(value))


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(_OPERATORS)
    concat = staticmethod(joined)

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=values.as_text, optimized=False)
        self.functions = {name: self.globals[name] for name in ("range", "dict", "namespace")}
        """Bound like any other name, so that a column may be called `range`."""
        self.globals.clear()
        self.filters |= {name: _on_text(self.filters[name]) for name in _TEXT_FILTERS}
        self.filters |= {
            "default": values.default,
            "d": values.default,
            "int": values.strict_number(int),
            "float": values.strict_number(float),
            "join": self._join,
            "string": values.as_text,
            "tojson": values.as_json,
            "_compare": values.compare,
            "_counted": counted,
            "_defined": values.defined,
            "_method": self._method,
            "_percent_encoded": lambda value: quote(values.as_text(value), safe=""),
            "_truth": values.truth,
            "_strict_truth": values.strict_truth,
        }
        del self.filters["random"]  # A request that changes by itself could never be reused.
        self.tests["none"] = lambda value: value is values.SKIPPED or values.defined(value) is None
        for op, names in _COMPARING_TESTS.items():
            self.tests |= dict.fromkeys(names, _comparing(op))

    def add_filter(self, name: str, function: Callable[..., Any]) -> None:
        @wraps(function)
        def on_data(*args: Any, **kwargs: Any) -> Any:
            return function(*map(_data, args), **{key: _data(each) for key, each in kwargs.items()})

        self.filters[name] = on_data

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field, never a method: `order.items` is data. Calls are rewritten to `_method`."""
        if type(obj) is dict:
            if attribute in obj:
                return obj[attribute]
            return self.undefined(f"there is no field '{attribute}'. {suggest(attribute, obj, 'fields')}")
        if isinstance(obj, Undefined):
            return obj
        if obj is None or isinstance(obj, str | list | int | float):
            return self.undefined(f"{values.shown(obj)} has no field '{attribute}'")
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(values.defined(argument), str) or isinstance(obj, Undefined):
            return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _OPERATORS[operator](left, right)

    def call(self, rendering: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        rendering.count(1)
        return super().call(rendering, function, *args, **kwargs)

    def _method(self, obj: Any, name: str) -> Any:
        return super().getattr(values.defined(obj), name)

    def _join(self, items: Any, d: str = "", attribute: str | int | None = None) -> str:
        if attribute is not None:
            items = map(make_attrgetter(self, attribute), items)
        return joined(map(values.as_text, items), d)


def _filtered(node: nodes.Expr, name: str, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(args), [], None, None, lineno=node.lineno)


class Strictness(NodeTransformer):
    """Sends comparisons, truth tests, loops and method calls through `values` and the limits above."""

    def __init__(self, *, is_condition: bool) -> None:
        self._is_condition = is_condition
        self._truth = "_strict_truth" if is_condition else "_truth"

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        self.generic_visit(node)
        lefts = [node.expr, *(operand.expr for operand in node.ops)]
        pairs: list[nodes.Expr] = [
            _filtered(left, "_compare", nodes.Const(right.op), right.expr)
            for left, right in zip(lefts, node.ops, strict=False)
        ]
        return reduce(nodes.And, pairs)

    def visit_Call(self, node: nodes.Call) -> nodes.Call:
        self.generic_visit(node)
        if isinstance(node.node, nodes.Getattr):
            node.node = _filtered(node.node.node, "_method", nodes.Const(node.node.attr))
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return _filtered(nodes.List([self.visit(each) for each in node.nodes]), "join")

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_counted")  # type: ignore[arg-type]
        return node

    def visit_Not(self, node: nodes.Not) -> nodes.Not:
        node.node = _filtered(self.visit(node.node), self._truth)
        if self._is_condition:
            node.node = _filtered(node.node, "_defined")
        return node

    def visit_And(self, node: nodes.BinExpr) -> nodes.BinExpr:
        self.generic_visit(node)
        node.left = _filtered(node.left, self._truth)
        return node

    def visit_If(self, node: nodes.If | nodes.CondExpr) -> nodes.Node:
        self.generic_visit(node)
        node.test = _filtered(node.test, self._truth)  # type: ignore[arg-type]
        if isinstance(node, nodes.CondExpr) and node.expr2 is None:
            node.expr2 = nodes.Const("")
        return node

    visit_Or = visit_And
    visit_CondExpr = visit_If
