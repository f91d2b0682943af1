"""JSON Schema, checked in bounded time: this runs on the event loop."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from itertools import islice
from time import thread_time
from typing import Any

import attrs
import jsonschema_rs
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from forge.core.errors import suggest
from forge.core.values import compile_pattern

_NOTES = {"title", "description", "default", "examples", "$schema", "$id", "$defs", "definitions"}
_SIMPLE = {
    *("type", "enum", "const", "anyOf", "properties", "required", "additionalProperties", "items"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
    *("title", "description", "default", "examples"),
}
"""Keywords that take one pass over a value, and that both validators read alike."""
_DEADLINE: ContextVar[float] = ContextVar("deadline")
Faults = Iterator[ValidationError]


def validator_for(schema: Any) -> Validator:
    """Raises ValueError if `schema` is not a usable JSON Schema."""
    if not isinstance(schema, dict):
        raise ValueError("a schema is a mapping, such as {type: object, properties: ...}")
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("$schema is the address of a draft of JSON Schema")
    kind = validators.validator_for(schema, Draft202012Validator)
    for error in Validator(kind, kind.META_SCHEMA).faults(schema, 1, math.inf):
        raise ValueError(f"at {'.'.join(map(str, error.path)) or 'the top'}: {error.message}")
    resource = Resource.from_contents(schema, DRAFT202012)
    try:
        _check_keywords(resource, Registry().resolver_with_root(resource), {*kind.VALIDATORS, *_NOTES})
    except AttributeError, TypeError:  # `referencing` trusts whatever it walks into to be a schema.
        raise ValueError("a $ref or a keyword of an old draft leads to no schema") from None
    _check_patterns(parts := list(_subschemas(resource)))
    if all(part.keys() <= _SIMPLE for part in parts):
        with suppress(ValueError):
            return Validator(kind, schema, jsonschema_rs.Draft202012Validator(schema).is_valid)
    return Validator(kind, schema)


def _check_keywords(resource: Any, resolver: Any, known: set[str]) -> None:
    """JSON Schema ignores what it does not know, so a misspelt rule would check nothing."""
    schema = resource.contents
    if not isinstance(schema, dict):
        return
    for key in schema.keys() - known - {"then", "else", "$comment", "$anchor", "minContains", "maxContains"}:
        hint = suggest(key, known)
        if hint.startswith("Did"):
            raise ValueError(f"'{key}' is not a JSON Schema keyword. {hint}")
        if not schema.keys() & (known - _NOTES):
            raise ValueError(f"'{key}' is not a JSON Schema keyword. Fields go under 'properties'.")
    for key in schema.keys() & {"$ref", "$dynamicRef"}:
        try:
            target = resolver.lookup(schema[key]).contents
        except Unresolvable:
            raise ValueError(f"{key} '{schema[key]}' points at nothing inside the schema") from None
        if not isinstance(target, dict | bool):
            raise ValueError(f"{key} '{schema[key]}' points at something that is no schema")
    for part in resource.subresources():
        _check_keywords(part, resolver.in_subresource(part), known)


def _subschemas(resource: Any) -> Iterator[dict[str, Any]]:
    if isinstance(resource.contents, dict):
        yield resource.contents
        for part in resource.subresources():
            yield from _subschemas(part)


def _check_patterns(parts: list[dict[str, Any]]) -> None:
    # jsonschema would match the names itself, with no timeout.
    if {"unevaluatedProperties", "patternProperties"} <= {key for part in parts for key in part}:
        raise ValueError("with 'patternProperties', use 'additionalProperties', not 'unevaluatedProperties'")
    for part in parts:
        for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
            try:
                compile_pattern(pattern)
            except ValueError as error:
                raise ValueError(f"bad pattern {pattern[:80]!r}: {error}") from None


class Validator:
    def __init__(self, draft: Any, schema: Any, is_valid: Callable[[Any], bool] | None = None) -> None:
        """`is_valid` is far quicker, but cannot be stopped. What it does not pass is checked again."""
        self._is_valid = is_valid
        # An empty registry, so that a $ref never makes forge fetch anything.
        self._inner = _timed(draft)(schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER)

    def faults(self, value: Any, most: int, seconds: float) -> list[ValidationError]:
        """Raises TimeoutError after `seconds` of processor time."""
        with suppress(ValueError):
            if self._is_valid and self._is_valid(value):
                return []
        _DEADLINE.set(thread_time() + seconds)
        try:
            return list(islice(self._inner.iter_errors(value), most))
        except OverflowError as error:
            return [ValidationError(str(error))]


@cache
def _timed(draft: Any) -> Any:
    def enum(validator: Any, options: Any, value: Any, schema: Any) -> Faults:
        if not (isinstance(value, str) and value in options):
            yield from draft.VALIDATORS["enum"](validator, options, value, schema)

    def additional(validator: Any, rule: Any, value: Any, schema: Any) -> Faults:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {key: each for key, each in value.items() if not any(_finds(p, key) for p in patterns)}
            schema = {"properties": schema.get("properties", {})}
        yield from draft.VALIDATORS["additionalProperties"](validator, rule, value, schema)

    keywords = {"pattern": _pattern, "patternProperties": _pattern_properties, "uniqueItems": _unique_items}
    extend: Any = validators.extend
    timed = extend(draft, keywords | {"enum": enum, "additionalProperties": additional})
    timed.evolve = _enter_subschema
    return timed


def _enter_subschema(validator: Any, **changes: Any) -> Any:
    """jsonschema's own `evolve` would go back to an untimed validator wherever it meets `$schema`."""
    _seconds_left()
    return attrs.evolve(validator, **changes)


def _seconds_left() -> float:
    if (left := _DEADLINE.get() - thread_time()) <= 0:
        raise TimeoutError
    return left


def _finds(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).search(text, timeout=_seconds_left()) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Faults:
    if isinstance(value, str) and not _finds(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, rules: Any, value: Any, schema: Any) -> Faults:
    for key, each in value.items() if isinstance(value, dict) else ():
        for pattern, rule in rules.items():
            if _finds(pattern, key):
                yield from validator.descend(each, rule, path=key, schema_path=pattern)


def _unique_items(validator: Any, is_demanded: bool, value: Any, schema: Any) -> Faults:
    """jsonschema compares each pair of objects."""
    if is_demanded and isinstance(value, list) and len(set(map(_identity, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _identity(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset(zip(value, map(_identity, value.values()), strict=True))
    return tuple(map(_identity, value)) if isinstance(value, list) else (isinstance(value, bool), value)
