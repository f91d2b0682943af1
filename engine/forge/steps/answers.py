"""Reads a reply as JSON and holds it to its schema."""

import re
from collections import Counter
from json import JSONDecoder
from typing import Any

from msgspec import DecodeError, json

from forge.core import limits
from forge.core.errors import CallError, ErrorCode
from forge.core.values import is_too_deep

_FENCED = re.compile(r"^[ \t]*(`{3,}+)([^`\n]*)\n(.*?)^[ \t]*\1`*[ \t]*\r?$", re.M | re.S)
_WHOLLY_FENCED = re.compile(r"```(?:json)?(.*)```", re.I | re.S)


class Miss(Exception):
    """A reply is not what the step wants. The message is sent back to the model."""


class AnswerSchema:
    """Raises ValueError if `schema` is not a usable JSON Schema."""

    def __init__(self, schema: Any) -> None:
        from forge.steps.validation import validator_for  # jsonschema is slow to import.

        self._validator = validator_for(schema)
        self.schema: dict[str, Any] = schema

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
