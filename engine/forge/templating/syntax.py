"""Reads a template's syntax tree: the fields and steps that it names, and the filters that it applies."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import nodes

from forge.core.errors import Problem, UsageError

FORGE = "_forge"


def compared_names(tree: nodes.Template) -> Iterator[tuple[set[str], set[str]]]:
    def names_in(*parts: nodes.Node | None) -> set[str]:
        return {each.name for each in nodes.List(list(filter(None, parts))).find_all(nodes.Name)}

    for each in tree.find_all(nodes.Filter):
        is_mapped = each.name == "map" and each.args[:1] == [nodes.Const("similarity")]
        if each.name == "similarity" or is_mapped:
            yield names_in(each.node), names_in(*each.args, *each.kwargs)


def percent_encode(tree: nodes.Template) -> None:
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


def field_paths(tree: nodes.Node) -> Iterator[tuple[str, ...]]:
    methods = {id(call.node) for call in tree.find_all(nodes.Call)}
    rebound = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
        if id(node) not in methods and (path := path_of(node)) and path[0] not in rebound:
            yield path


def forge_paths(node: nodes.Node) -> Iterator[tuple[str, ...]]:
    """A step must be named outright, so that it is known to be a dependency."""
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        parts = [node.node.node, *node.iter_child_nodes(exclude=("node",))]  # A method's name is no field.
    elif (path := path_of(node)) and path[0] == FORGE:
        if len(path) < 3 or path[1] != "steps":
            hint = "Write _forge.steps.NAME.FIELD, as in _forge.steps.reply.output_tokens."
            raise UsageError(Problem(f"{'.'.join(path)} names no step", line=node.lineno, hint=hint))
        yield path
        return
    else:
        parts = list(node.iter_child_nodes())
    for part in parts:
        yield from forge_paths(part)


def path_of(node: nodes.Node) -> tuple[str, ...] | None:
    match node:
        case nodes.Name(name=name):
            return (name,)
        case nodes.Getattr(node=owner, attr=key) | nodes.Getitem(node=owner, arg=nodes.Const(value=str(key))):
            start = path_of(owner)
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
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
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


def always_applied(node: nodes.Node) -> Iterator[nodes.Filter]:
    """The filters that no condition or loop stands before."""
    if isinstance(node, nodes.Filter):
        yield applied_filter(node)
    if isinstance(node, nodes.CondExpr | nodes.If):
        yield from always_applied(node.test)
    elif isinstance(node, nodes.And | nodes.Or):
        yield from always_applied(node.left)
    elif isinstance(node, nodes.Expr | nodes.Template | nodes.Output | nodes.Assign):
        for child in node.iter_child_nodes():
            yield from always_applied(child)
