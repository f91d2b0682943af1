"""Filters over text, lists and vectors, and the checks on what any filter is given."""

import math
import re
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Hashable
from itertools import islice
from math import hypot, isfinite, sumprod
from typing import Any

from msgspec import json

from forge import compile_pattern, limits


def shown(value: Any) -> str:
    text = json.encode(value).decode()
    return text if len(text) <= 60 else f"{text[:60]}…"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.encode(value).decode()


def require(kind: type[str] | type[list[Any]], value: Any, filter: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{filter} needs {'text' if kind is str else 'a list'}, not {shown(value)}")


def takes_text[T: Callable[..., Any]](filter: T) -> T:
    """Lets forge try the filter's literal arguments, on empty text, before any call."""
    vars(filter)["trial_value"] = ""
    return filter


# Reading values out of text.

_NUMBER = r"""(?x)
    (?: (?P<sign>[-+])?[$€£¥₹]?[ ]? | [$€£¥₹](?P<late_sign>[-+]) )
    (?P<digits> (?: (?: [1-9]\d{0,2}(?:,\d{3})+ | \d+ ) (?:\.\d+)? | \.\d+ ) (?:[eE][-+]?\d{1,3})? )
    [ ]?[$€£¥₹]?
"""
_LONGEST_NUMBER = 400
# Jinja reads '\b' in a string as a backspace, and '\1' as a control character, before we see the regex.
_EATEN_ESCAPES = {8: r"\b", **{group: f"\\{group}" for group in range(1, 7)}}


def number(value: Any, default: Any = ...) -> Any:
    """The number that the whole of `value` spells. Words around it could change it, as in "2 million"."""
    if value is None or type(value) in (int, float):
        return value
    if isinstance(value, str) and (found := _spelt(value)) is not None:
        return found
    if default is ...:
        raise ValueError(
            f"{shown(value)} is not a number; pick one out with extract, or write number(default=none)"
        )
    return default


def _spelt(text: str) -> int | float | None:
    from decimal import Decimal

    text = text.strip().replace("\N{MINUS SIGN}", "-")
    bold = re.fullmatch(r"\*\*(.+)\*\*\.?", text)
    text = (bold[1] if bold else text).removesuffix(".")
    if len(text) > _LONGEST_NUMBER or not (parts := re.fullmatch(_NUMBER, text)):
        return None
    if text.startswith(("- ", "+ ")):  # A bullet or a sign.
        return None
    exact = Decimal((parts["sign"] or parts["late_sign"] or "") + parts["digits"].replace(",", ""))
    near = float(exact)
    if not math.isfinite(near) or (exact and not near):
        return None
    return int(exact) if exact == int(exact) else near


@takes_text
def extract(text: str | None, regex: str, last: bool = False) -> Any:
    """The first match, or its group, or the list of its groups. Null if nothing matches."""
    if text is None:
        return None
    require(str, text, "extract")
    if (found := _search(regex, text, last)) is None:
        return None
    return found[found.re.groups] if found.re.groups < 2 else list(found.groups())


@takes_text
def matches(text: str, regex: str) -> bool:
    """Whether `regex` is found anywhere. Null is refused, or `not (x | matches(...))` would pass on it."""
    require(str, text, "matches")
    return _search(regex, text) is not None


def _search(regex: str, text: str, last: bool = False) -> Any:
    require(str, regex, "a regex")
    try:
        pattern = compile_pattern(regex.translate(_EATEN_ESCAPES))
    except ValueError as error:
        raise ValueError(f"bad regex {shown(regex)}: {error}") from None
    try:
        found = pattern.finditer(text, timeout=limits.PATTERN_SECONDS)
        return next(iter(deque(found, 1) if last else found), None)
    except TimeoutError:
        cause = f"the regex {shown(regex)} took over {limits.PATTERN_SECONDS} s"
        raise ValueError(f"{cause}; look for a repeat inside a repeat") from None


# Filters over lists.


def majority(values: list[Any]) -> Any:
    """The commonest value that is not null. A tie goes to the one that came first."""
    require(list, values, "majority")
    votes = [(json_key(value), value) for value in values if value is not None]
    counts = Counter(key for key, _ in votes)
    return max(votes, key=lambda vote: counts[vote[0]])[1] if votes else None


def json_key(value: Any) -> Hashable:
    """Equal for equal JSON: 1 and 1.0 are equal, 1 and true are not, and key order does not count."""
    if isinstance(value, dict):
        return frozenset((key, json_key(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(json_key, value))
    return isinstance(value, bool), value


def zipped(first: list[Any], second: list[Any], *more: list[Any]) -> list[list[Any]]:
    lists = (first, second, *more)
    for each in lists:
        require(list, each, "zip")
    if any(len(each) != len(first) for each in lists):
        raise ValueError(f"zip needs lists of one length, not {' and '.join(str(len(x)) for x in lists)}")
    return [list(items) for items in zip(*lists, strict=True)]


# Cuts text into pieces that fit a window.
#
# Tokens are counted by a fixed rule and not by a tokenizer, so the pieces, and with them the stored replies,
# are the same on every machine and for every model. Changing the rule makes users pay for them again.

_TOKEN = rb"(?s) ?[A-Z]?[a-z]{1,4}| ?[A-Z]{1,2}| ?[\x80-\xff]{1,2}| {1,4}|."
"""Over UTF-8: a few letters, two bytes of another script, an indent, or one digit or mark."""
_BREAKS = (r"\n[ \t\r]*\n", r"[.!?][\"')]?\s|。|\uff01|\uff1f", r"\n", r"\s")
"""Best first."""
_FEWEST_TOKENS = 10


@takes_text
def chunks(text: str, tokens: int, overlap: int = 0) -> list[str]:
    """Without overlap, the pieces joined are exactly `text`."""
    require(str, text, "chunks")
    if type(tokens) is not int or tokens < _FEWEST_TOKENS:
        raise ValueError(f"chunks needs a whole number of tokens from {_FEWEST_TOKENS}, not {shown(tokens)}")
    if type(overlap) is not int or not 0 <= overlap <= tokens // 2:
        raise ValueError(f"the overlap is a whole number from 0 to half of tokens, not {shown(overlap)}")
    data, token = text.encode(), re.compile(_TOKEN)
    pieces, start = [], 0
    while start < len(data):
        ends = [found.end() for found in islice(token.finditer(data, start), tokens)]
        if ends[-1] == len(data):
            pieces.append(data[start:].decode())
            break
        end = _best_break(data, ends[(tokens + overlap) // 2], ends[-1])
        pieces.append(data[start:end].decode())
        start = _word_start(data, ends[bisect_right(ends, end) - overlap - 1], end) if overlap else end
    return pieces


def _best_break(data: bytes, earliest: int, latest: int) -> int:
    earliest, latest = _character_start(data, earliest), _character_start(data, latest)
    stretch = data[earliest:latest].decode()
    for pattern in _BREAKS:
        if found := list(re.finditer(pattern, stretch)):
            return earliest + len(stretch[: found[-1].end()].encode())
    return latest


def _word_start(data: bytes, earliest: int, latest: int) -> int:
    space = re.compile(rb"\s(?=\S)").search(data, earliest - 1, latest)
    return space.end() if space else min(_character_start(data, earliest), latest)


def _character_start(data: bytes, place: int) -> int:
    while place < len(data) and data[place] & 0xC0 == 0x80:
        place -= 1
    return place


def similarity(vector: Any, other: Any) -> float:
    """The cosine of two vectors."""
    one, two = _unit_vector(vector), _unit_vector(other)
    if len(one) != len(two):
        raise ValueError(f"vectors of {len(one):,} and {len(two):,} numbers are not from one model")
    return round(sumprod(one, two), 12)  # So that a vector's cosine with itself is 1.


def _unit_vector(value: Any) -> list[float]:
    if not (isinstance(value, list) and value and set(map(type, value)) <= {int, float}):
        raise TypeError(f"similarity needs two vectors, as an embed step gives, not {shown(value)}")
    if not (length := hypot(*value)) or not isfinite(length):
        raise ValueError(f"the vector {shown(value)} has no direction")
    return [number / length for number in value]
