"""Finds a Parquet type that holds every value of a column without loss."""

from typing import Any

from msgspec import json

from forge_plugins.formats.flat import MOST_FIELDS

JSON_MARK = {b"forge.encoding": b"json"}
"""Field metadata: the values fit no one type, so each is stored as JSON text."""

_DEEPEST = 24
_SCALARS = {bool: "bool", int: "int64", float: "double", str: "string"}


class Shape:
    """What has been seen at one place in the rows."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kind: type | None = None
        self._mixed = False
        self._largest_integer = 0
        self._children: dict[str, Shape] = {}

    def add(self, value: Any) -> None:
        if value is None or self._mixed:
            return
        kind = type(value)
        if kind is int:
            self._largest_integer = max(self._largest_integer, abs(value))
        if self._kind in (None, kind):
            self._kind = kind
        elif {self._kind, kind} == {int, float}:
            self._kind = float
        else:
            self._mixed = True
        if self._depth > _DEEPEST or self._largest_integer >= (2**53 if self._kind is float else 2**63):
            self._mixed = True
        elif kind is dict:
            for key, item in value.items():
                self._child(key).add(item)
            self._mixed |= self._depth > 0 and len(self._children) > MOST_FIELDS
        elif kind is list:
            element = self._child("element")
            for item in value:
                element.add(item)

    def fields(self, arrow: Any) -> list[Any]:
        return [child._field(arrow, name) for name, child in self._children.items()]

    def stored(self, value: Any) -> Any:
        if value is None:
            return None
        if self._is_json:
            return json.encode(value).decode()
        if self._kind is dict:
            return {key: self._children[key].stored(item) for key, item in value.items()}
        return list(map(self._children["element"].stored, value)) if self._kind is list else value

    @property
    def _is_json(self) -> bool:
        # Parquet has no struct without fields.
        return self._mixed or (self._kind is dict and self._depth > 0 and not self._children)

    def _child(self, name: str) -> Shape:
        if name not in self._children:
            self._children[name] = Shape(self._depth + 1)
        return self._children[name]

    def _field(self, arrow: Any, name: str) -> Any:
        if self._is_json:
            return arrow.field(name, arrow.string(), metadata=JSON_MARK)
        if self._kind is dict:
            return arrow.field(name, arrow.struct(self.fields(arrow)))
        if self._kind is list:
            return arrow.field(name, arrow.list_(*self.fields(arrow)))
        return arrow.field(name, arrow.type_for_alias(_SCALARS[self._kind or str]))
