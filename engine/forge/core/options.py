"""Checks a stage's or a step's `with`."""

from collections.abc import Mapping
from typing import Any

from msgspec import ValidationError, convert

from forge.core.errors import Problem, UsageError, suggest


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
