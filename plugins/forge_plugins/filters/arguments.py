"""Checks of what a filter is given."""

from collections.abc import Callable
from typing import Any

from msgspec import json


def shown(value: Any) -> str:
    text = json.encode(value).decode()
    return text if len(text) <= 60 else f"{text[:60]}…"


def require(kind: type[str] | type[list[Any]], value: Any, filter: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{filter} needs {'text' if kind is str else 'a list'}, not {shown(value)}")


def takes_text[T: Callable[..., Any]](filter: T) -> T:
    """Lets forge try the filter's literal arguments, on empty text, before any call."""
    vars(filter)["trial_value"] = ""
    return filter
