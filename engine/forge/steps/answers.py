"""Reads a reply as JSON and holds it to its schema, in bounded time: this runs on the event loop."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from itertools import islice
from json import JSONDecoder
from time import thread_time
from typing import Any

import attrs
from jsonschema import Draft202012Validator, ValidationError, validators
from msgspec import DecodeError, json
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from forge.core import limits
from forge.core.errors import CallError, ErrorCode, suggest
from forge.core.values import compile_pattern, is_too_deep

_FENCED = re.compile(r"^[ \t]*(`{3,}+)([^`\n]*)\n(.*?)^[ \t]*\1`*[ \t]*\r?$", re.M | re.S)
_WHOLLY_FENCED = re.compile(r"```(?:json)?(.*)```", re.I | re.S)
_NOTES = {"title", "description", "default", "examples", "$schema", "$id", "$defs", "definitions"}
_DEADLINE: ContextVar[float] = ContextVar("deadline")
Faults = Iterator[ValidationError]


class Miss(Exception):
    """A reply is not what the step wants. The message is sent back to the model."""


class AnswerSchema:
    """Raises ValueError if `schema` is not a usable JSON Schema."""

    def __init__(self, schema: Any) -> None:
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
        _check_patterns(list(_subschemas(resource)))
        self.schema = schema
        self._validator = Validator(kind, schema)

    def parse(self, text: str) -> Any:
        value, source = _decode(text.strip())
        if len(text) > 2 * limits.JSON_DEPTH and is_too_deep(value):
            raise Miss(f"The JSON is nested more than {limits.JSON_DEPTH} deep")
        _KEY_CHECKER.decode(source)
        seconds = limits.SCHEMA_SECONDS * max(1, len(text) / limits.SCHEMA_SECONDS_CHARS)
        try:
            errors = self._validator.faults(value, 5, seconds)
        except TimeoutError:
            cause = f"checking the reply against the schema took over {seconds:.0f} s"
            fix = "look for a `pattern` with a repeat inside a repeat"
            raise CallError(ErrorCode.INVALID_OUTPUT, f"{cause}; {fix}") from None
        except RecursionError:
            cause = "the reply is nested too deeply to check, or a $ref in the schema leads back to itself"
            raise CallError(ErrorCode.INVALID_OUTPUT, cause) from None
        if errors:
            faults = "; ".join(f"at {error.json_path}: {_shortened(error.message)}" for error in errors)
            raise Miss(f"The JSON does not fit the schema: {faults}")
        return value

    def unknown_field(self, path: tuple[str, ...]) -> tuple[str, list[str]] | None:
        """The first field in `path` that the schema does not declare, and those that it does."""
        schema: Any = self.schema
        for field in path:
            if not isinstance(schema, dict) or not (fields := schema.get("properties")):
                return None
            if field not in fields:
                is_open = schema.keys() & {"patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if"}
                return None if is_open or schema.get("additionalProperties") else (field, list(fields))
            schema = fields[field]
        return None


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


def _decode(text: str) -> tuple[Any, str]:
    """The value, and the part of the text that holds it."""
    try:
        return json.decode(text), text
    except (DecodeError, RecursionError) as error:
        cause = error
    blocks = _json_blocks(text) if text.count("```") < 100 else []
    if len(blocks) > 1:
        raise Miss("The reply holds several code blocks, not one JSON value")
    if not blocks and (whole := _WHOLLY_FENCED.fullmatch(text)):
        blocks = [whole[1]]
    try:
        return json.decode(blocks[0]), blocks[0]
    except IndexError, DecodeError, RecursionError:
        raise Miss(f"The reply is not JSON ({cause})") from None


def _json_blocks(text: str) -> list[str]:
    """The code blocks that may be the answer. Beside one marked as JSON, an unmarked one must look it."""
    blocks = [(language.strip().lower(), code) for _, language, code in _FENCED.findall(text)]
    marked = [code for language, code in blocks if language.startswith("json")]
    unmarked = [code for language, code in blocks if not language]
    return marked + [code for code in unmarked if not marked or _looks_like_json(code)]


def _looks_like_json(code: str) -> bool:
    return bool(re.match(r'\s*(?:[-\d"{\[]|(?:true|false|null)\s*$)', code))


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise Miss(f"The JSON has the key {json.encode(key[:200]).decode()} more than once in one object")


# msgspec keeps the last of two equal keys and cannot be told to object.
_KEY_CHECKER = JSONDecoder(object_pairs_hook=_refuse_repeats, parse_int=str)


def _shortened(message: str) -> str:
    return message if len(message) <= 2000 else f"{message[:1000]} … {message[-1000:]}"


class Validator:
    def __init__(self, draft: Any, schema: Any) -> None:
        # An empty registry, so that a $ref never makes forge fetch anything.
        self._inner = _timed(draft)(schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER)

    def faults(self, value: Any, most: int, seconds: float) -> list[ValidationError]:
        """Raises TimeoutError after `seconds` of processor time."""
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
