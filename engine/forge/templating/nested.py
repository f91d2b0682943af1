"""Templates that are written inside `vars` and `matrix`, and are filled when another template reads them."""

from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any

from jinja2 import nodes, pass_context
from jinja2.visitor import NodeTransformer

from forge.core.yaml12 import KeyPath
from forge.templating.sandbox import Rendering
from forge.templating.syntax import path_of
from forge.templating.values import SKIPPED, NeedsSkippedStep

if TYPE_CHECKING:
    from forge.templating.compiler import Compiled


class NestedReads(NodeTransformer):
    """Sends each `name.a.b` whose name may hold a template through `NestedTemplates.read`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.paths: list[tuple[str, ...]] = []

    def visit_Name(self, node: nodes.Name | nodes.Getattr | nodes.Getitem) -> nodes.Node:
        path = path_of(node)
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
