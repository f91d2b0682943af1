"""How values behave in templates: as JSON data, with no quiet conversions."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import StrictUndefined, TemplateRuntimeError, Undefined
from msgspec import json

from forge.core import limits

_NUMBER_BITS = limits.NUMBER_DIGITS * math.log2(10)

_NUMERIC = re.compile(r"\s*[-+]?(\d++\.?\d*|\.\d+)\s*")
_KINDS: dict[type, str] = {
    str: "text",
    int: "a number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    tuple: "a list",
    dict: "an object",
}
_ORDERINGS = {"lt": operator.lt, "lteq": operator.le, "gt": operator.gt, "gteq": operator.ge}


class NeedsSkippedStep(TemplateRuntimeError):
    """A template used the value of a step that was skipped."""


class _Skipped(StrictUndefined):
    """A skipped step's value. It may be tested for or given a `default`; any other use raises."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


SKIPPED = _Skipped(hint="the step was skipped", exc=NeedsSkippedStep)


def defined(value: Any) -> Any:
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    return value


_SCALARS = frozenset({str, int, bool, type(None)})


def plain(value: Any) -> Any:
    """JSON data: lazy sequences become lists, and skipped steps null."""
    if (kind := type(value)) in _SCALARS:
        return value
    if kind is list:
        return [each if type(each) in _SCALARS else plain(each) for each in value]
    if isinstance(value, Undefined):
        return None if value is SKIPPED else defined(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{value} is not a JSON number")
        return float(value)
    if kind is dict or isinstance(value, Mapping):
        return {as_text(key): each if type(each) in _SCALARS else plain(each) for key, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, bytes | set):
        return [plain(each) for each in value]
    raise TypeError(f"a {type(value).__name__} is not JSON data")


def as_json(value: Any, indent: int | None = None) -> str:
    return json.format(json.encode(plain(defined(value))), indent=indent or 0).decode()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def shown(value: Any) -> str:
    text = as_json(value)
    return f"{_KINDS.get(type(value), 'null')} ({text if len(text) <= 60 else text[:60] + '…'})"


def truth(value: Any) -> Any:
    """The operand of an `if`, `and`, `or` or `not`. A CSV's "false" is text, which Jinja takes for true."""
    if isinstance(value, str) and len(value) < 8 and value.strip().lower() == "false":
        raise TypeError(f"{shown(value)} is used as a condition; compare it, as in == '{value}'")
    return value


def strict_truth(value: Any) -> Any:
    """The same inside a condition, where no text will do."""
    if isinstance(value, str):
        raise TypeError(f"{shown(value)} is used as a condition; compare it with == or !=")
    return value


def compare(left: Any, op: str, right: Any) -> bool:
    if op in ("in", "notin"):
        return _contains(defined(right), defined(left)) == (op == "in")
    if op in ("eq", "ne"):
        if type(left) is type(right) and type(left) in _SCALARS:
            return bool(left == right) == (op == "eq")
        if left is not None and right is not None:
            defined(left), defined(right)
        return _equal(plain(left), plain(right)) == (op == "eq")
    _check_kinds(defined(left), defined(right))
    _refuse_numeric_text(left, right, "are compared letter by letter")
    if left is None or right is None:
        raise TypeError(f"{shown(left)} cannot be ordered against {shown(right)}")
    return bool(_ORDERINGS[op](left, right))


def _equal(left: Any, right: Any) -> bool:
    _check_kinds(left, right)
    if left == right:
        return True
    if isinstance(left, list) and isinstance(right, list):
        for pair in zip(left, right, strict=False):
            _equal(*pair)
    elif isinstance(left, dict) and isinstance(right, dict):
        for key in left.keys() & right.keys():
            _equal(left[key], right[key])
    return False


def _contains(container: Any, value: Any) -> bool:
    if isinstance(container, str):
        _check_kinds(value, container)
        return value in container
    items = list(container)
    if value in items:
        return True
    if not any(_KINDS.get(type(item)) == _KINDS.get(type(value)) for item in items):
        for item in items:
            _check_kinds(value, item)
    return False


def _check_kinds(left: Any, right: Any) -> None:
    kinds = _KINDS.get(type(left)), _KINDS.get(type(right))
    if kinds[0] != kinds[1] and None not in kinds:
        hint = "; convert the text with | number" if set(kinds) == {"text", "a number"} else ""
        raise TypeError(f"{shown(left)} is compared with {shown(right)}{hint}")


def _refuse_numeric_text(left: Any, right: Any, consequence: str) -> None:
    if all(isinstance(each, str) and _NUMERIC.fullmatch(each) for each in (left, right)):
        raise TypeError(f"{shown(left)} and {shown(right)} {consequence}; convert them with | number")


def add(left: Any, right: Any) -> Any:
    _refuse_numeric_text(left, right, "would be joined, not added (~ joins)")
    if isinstance(left, str | list | tuple) and type(left) is type(right):
        check_length(len(left) + len(right))
    return left + right


def multiply(left: Any, right: Any) -> Any:
    for sequence, times in ((left, right), (right, left)):
        if isinstance(sequence, str | list | tuple) and isinstance(times, int):
            if isinstance(sequence, str) and _NUMERIC.fullmatch(sequence):
                raise TypeError(f"{shown(sequence)} would be repeated; convert it with | number")
            check_length(len(as_text(sequence)) * times)
    if isinstance(left, int) and isinstance(right, int):
        check_bits(left.bit_length() + right.bit_length())
    return left * right


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and base:
        check_bits(math.log2(abs(base)) * exponent)
    return base**exponent


def strict_number(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """Jinja's `int` and `float` give 0 for what is not a number."""

    def to_number(value: Any, default: Any = ...) -> Any:
        for attempt in (convert, lambda text: convert(float(text))):
            try:
                return attempt(defined(value))
            except TypeError, ValueError:
                continue
        if default is ...:
            raise ValueError(f"{shown(value)} is not a number")
        return default

    return to_number


def default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    is_missing = value is None or isinstance(value, Undefined) or (boolean and not value)
    return default_value if is_missing else value


def check_length(length: int) -> None:
    if length > limits.RENDERED_CHARS:
        raise ValueError(f"the result is longer than {limits.RENDERED_CHARS:,}")


def check_bits(bits: float) -> None:
    if bits > _NUMBER_BITS:
        raise ValueError(f"the result has more than {limits.NUMBER_DIGITS:,} digits")
