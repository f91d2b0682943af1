"""Users' values: their digests, and the checks on their depth, options and regular expressions."""

import re
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any

from msgspec import ValidationError, convert, json

from forge.core import limits
from forge.core.errors import Problem, UsageError, suggest

_encode = json.Encoder().encode
canonical_json = json.Encoder(order="sorted").encode
"""Equal for equal values, whatever the order of their keys."""


def digest(value: Any) -> bytes:
    """Stored keys are made with this, so it must never change."""
    return sha256(_encode(value)).digest()[:16]


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        if not (level := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
    return True


def checked_options[T](options: Mapping[str, Any], kind: type[T]) -> T:
    """An unknown key is refused whatever `kind` says: a typo must not quietly leave a default."""
    if options:
        from msgspec.inspect import type_info

        if (fields := getattr(type_info(kind), "fields", None)) is not None:
            known = [field.encode_name for field in fields]
            if unknown := [key for key in options if key not in known]:
                raise UsageError(
                    *(
                        Problem(f"unknown option '{key}'", hint=suggest(key, known, "options"))
                        for key in unknown
                    )
                )
    try:
        return convert(options, kind)
    except ValidationError as error:
        raise UsageError(str(error)) from None


@lru_cache(256)
def compile_pattern(source: str) -> Any:
    """Python's syntax, as a `regex.Pattern`. Raises ValueError for one that is bad or too large."""
    import regex

    try:
        if _unrolled_size(re._parser.parse(source)) > limits.PATTERN_PARTS:  # type: ignore[attr-defined]
            raise ValueError(f"with its repeats written out, it has over {limits.PATTERN_PARTS:,} parts")
        return regex.compile(source, cache_pattern=False)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _unrolled_size(node: Any) -> int:
    """`regex` compiles `x{n}` as n copies of x, so a few nested counts would fill the memory."""
    match getattr(node, "data", node):
        case (kind, (int(least), _, body)) if str(kind).endswith("_REPEAT"):
            return (least + 1) * _unrolled_size(body)
        case (kind, _) if str(kind) in ("LITERAL", "IN"):
            return 1
        case [*parts]:
            return max(1, sum(map(_unrolled_size, parts)))
    return 0
