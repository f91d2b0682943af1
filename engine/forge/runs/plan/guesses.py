"""The answers that a plan makes up where no reply is stored, and the conditions that let them pass."""

from collections.abc import Callable
from typing import Any

from msgspec import json

from forge.core.steps import Names
from forge.steps.answers import AnswerSchema
from forge.templating.compiler import Expression

LIST_LENGTH = 3
_MOST_DEPTH = 6
_MOST_ITEMS = 100
_CHARS_PER_TOKEN = 4


def made_up(schema: dict[str, Any] | None, key: bytes, tokens: int, *, varied: bool) -> str:
    """A reply of about so many tokens. Equal keys give equal replies, as calls that are shared do.

    With `varied`, replies are spread over an enum's choices; without, they take the first.
    """
    mark = key.hex()[:8]
    if schema is None:
        return _text(mark, tokens)
    shape = json.encode(_value(schema, schema, key[0] * varied, mark, 0)).decode()
    share = max(0, tokens - len(shape) // _CHARS_PER_TOKEN) // max(1, shape.count(mark))
    return shape.replace(mark, _text(mark, share))


def _text(mark: str, tokens: int) -> str:
    return mark + " the" * max(0, tokens - 4)


def _value(schema: Any, root: dict[str, Any], choice: int, text: str, depth: int) -> Any:
    if not isinstance(schema, dict) or depth > _MOST_DEPTH:
        return None
    if "const" in schema:
        return schema["const"]
    if choices := schema.get("enum"):
        return choices[choice % len(choices)]
    if reference := schema.get("$ref"):
        definitions = root.get("$defs") or root.get("definitions") or {}
        return _value(definitions.get(reference.rpartition("/")[2]), root, choice, text, depth + 1)
    kind = schema.get("type", "object" if "properties" in schema else None)
    if kind is None and (forms := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
        return _value(forms[0], root, choice, text, depth + 1)
    match next((each for each in kind if each != "null"), None) if isinstance(kind, list) else kind:
        case "object":
            fields = schema.get("properties", {}).items()
            return {name: _value(field, root, choice, text, depth + 1) for name, field in fields}
        case "array":
            length = max(schema.get("minItems", 0), min(schema.get("maxItems", LIST_LENGTH), LIST_LENGTH))
            item, places = schema.get("items", {}), range(min(int(length), _MOST_ITEMS))
            return [_value(item, root, choice, f"{text} {each}", depth + 1) for each in places]
        case "integer" | "number":
            return schema.get("minimum", 1)
        case "boolean":
            return True
    return text


class AssumedTrue:
    """Stands for a `when` or an `ensure`, which holds if it would be judging a made-up answer."""

    def __init__(self, condition: Expression, is_guess: Callable[[], bool]) -> None:
        self.names, self.source = condition.names, condition.source
        self._condition = condition
        self._is_guess = is_guess

    def __call__(self, names: Names) -> Any:
        return self._is_guess() or self._condition(names)


class AssumedValid:
    """Stands for a step's schema, which a made-up answer need not fit."""

    def __init__(self, real: AnswerSchema, is_guess: Callable[[], bool]) -> None:
        self.schema = real.schema
        self._real = real
        self._is_guess = is_guess

    def parse(self, text: str) -> Any:
        return json.decode(text) if self._is_guess() else self._real.parse(text)
