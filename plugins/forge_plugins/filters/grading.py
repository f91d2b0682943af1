"""Filters that grade an answer, and those that order and split a test set."""

import re
import string
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from math import comb
from typing import Any

from msgspec import DecodeError, json

from forge import is_too_deep, limits, suggest
from forge_plugins.filters.common import as_text, json_key, matches, require, shown, takes_text


def _require_count(value: Any, filter: str) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{filter} needs a whole number from 1, not {shown(value)}")


def fromjson(text: str | None) -> Any:
    if text is None:
        return None
    require(str, text, "fromjson")
    try:
        if not is_too_deep(value := json.decode(text)):
            return value
    except DecodeError as error:
        raise ValueError(f"{shown(text)} is not JSON: {error}") from None
    except RecursionError:
        pass
    raise ValueError(f"the JSON is nested more than {limits.JSON_DEPTH} deep")


# A row's own assertions, with promptfoo's names and meanings.

_ITEM = re.compile(r'[\s,]*+(?:"((?:\\["\\]|""|[^"])*+)"\s*+(?=,|\Z)|([^",][^,]*+)|\Z)')


@takes_text
def satisfies(answer: Any, rules: Any) -> bool:
    """Null is refused, or every `not-` rule would pass on it."""
    if answer is None:
        raise TypeError("satisfies needs an answer, not null")
    if rules == []:
        raise ValueError("the list of rules is empty, so it checks nothing")
    text = as_text(answer)
    # Each is tried even after a miss, so that a bad rule is found whatever the answer.
    held = [_holds(text, rule) for rule in (rules if isinstance(rules, list) else [rules])]
    return all(held)


vars(satisfies)["tries_rows"] = True


def _holds(text: str, rule: Any) -> bool:
    if isinstance(rule, str):
        kind, _, value = (part.strip() for part in rule.partition(":"))
        given: Any = value or None
    elif isinstance(rule, dict) and isinstance(rule.get("type"), str) and rule.keys() <= {"type", "value"}:
        kind, given = rule["type"], rule.get("value")
    else:
        raise TypeError(f'a rule is "TYPE: VALUE" or has just the keys type and value, not {shown(rule)}')
    name = kind.removeprefix("not-")
    if name not in _RULES:
        hint = suggest(name[:60], _RULES, "types")
        raise ValueError(f'the rule {shown(rule)} has no known type, as "contains: Paris" has. {hint}')
    try:
        return _RULES[name](text, given) == (name == kind)
    except ValueError as error:
        raise ValueError(f"the rule {shown(rule)}: {error}") from None


def _wanted(value: Any) -> str:
    """Empty text is in every answer, so it would check nothing."""
    if type(value) not in (str, int, float) or value == "":
        raise ValueError(f"it needs text or a number as its value, not {shown(value)}")
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _items(value: Any) -> list[str]:
    items = _split(value) if isinstance(value, str) else value
    if not isinstance(items, list) or not items:
        raise ValueError("it needs a list of values")
    return [_wanted(each) for each in items]


def _split(text: str) -> list[str]:
    items, place = [], 0
    while place < len(text):
        if not (found := _ITEM.match(text, place)):
            raise ValueError("a quoted item must be closed, and then followed by a comma")
        if found[1] is not None:
            items.append(re.sub(r'\\(["\\])|"(")', r"\1\2", found[1]))
        elif found[2]:
            items.append(found[2].strip())
        place = found.end()
    return items


def _equals(text: str, value: Any) -> bool:
    if isinstance(value, dict | list):
        return _is_json(text) and json_key(fromjson(text)) == json_key(value)
    return text == (as_text(value) if value == "" or isinstance(value, bool) else _wanted(value))


def _is_json(text: str, value: Any = None) -> bool:
    if value is not None:
        raise ValueError("it takes no value; to check the fields, give the step a schema")
    try:
        fromjson(text)
    except ValueError:
        return False
    return True


_RULES: dict[str, Callable[[str, Any], bool]] = {
    "equals": _equals,
    "contains": lambda text, value: _wanted(value) in text,
    "icontains": lambda text, value: _wanted(value).lower() in text.lower(),
    "contains-all": lambda text, value: all(each in text for each in _items(value)),
    "contains-any": lambda text, value: any(each in text for each in _items(value)),
    "starts-with": lambda text, value: text.startswith(_wanted(value)),
    "regex": lambda text, value: matches(text, _wanted(value)),
    "is-json": _is_json,
}

# Figures for one row. A missing answer gets the worst one, so that a failure never improves a score.


def pass_at(passed: list[bool | None] | None, k: int) -> float:
    """The share of the ways to draw k of these tries in which at least one passes."""
    _require_count(k, "pass_at")
    if passed is None:
        return 0.0
    require(list, passed, "pass_at")
    for each in passed:
        if not isinstance(each, bool | None):
            raise TypeError(f"pass_at needs a list of true and false, but it holds {shown(each)}")
    if k > len(passed):
        raise ValueError(f"pass_at({k}) needs at least {k} tries, not {len(passed)}")
    ways = comb(len(passed), k)
    return (ways - comb(len(passed) - passed.count(True), k)) / ways


vars(pass_at)["trial_value"] = None


@takes_text
def token_f1(answer: str | None, reference: str | list[str]) -> float:
    references = reference if isinstance(reference, list) else [reference]
    if not references:
        raise ValueError("token_f1 needs a reference; for a question with no answer, give ''")
    wanted = [_words(each) for each in references]
    if answer is None:
        return 0.0
    said = _words(answer)
    return max(
        2 * (said & words).total() / (said.total() + words.total()) if said or words else 1.0
        for words in wanted
    )


def _words(text: str) -> Counter[str]:
    require(str, text, "token_f1")
    bare = text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
    return Counter(re.sub(r"\b(?:a|an|the)\b", " ", bare).split())


# Changing these hashes would move rows between users' splits, and make them pay for replies again.


def _hash(purpose: str, value: Any) -> int:
    """`purpose` keeps splits, orders and shards independent. A CSV's "7" hashes as a JSON file's 7 does."""
    if value is None:
        raise TypeError("null cannot fix an order or a bucket")
    data = value.encode() if isinstance(value, str) else json.encode(value, order="sorted")
    return int.from_bytes(sha256(purpose.encode() + b":" + data).digest())


def shuffle(items: list[Any], seed: Any) -> list[Any]:
    require(list, items, "shuffle")
    start = _hash("shuffle", seed)
    return [items[place] for place in sorted(range(len(items)), key=lambda place: _hash(str(start), place))]


@takes_text
def bucket(value: Any, n: int) -> int:
    _require_count(n, "bucket")
    return _hash("bucket", value) % n
