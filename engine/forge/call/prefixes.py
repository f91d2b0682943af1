"""Which part of each prompt in a batch is worth a place in the provider's prompt cache."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec import json

from forge.core.chat import Request
from forge.core.text import common_length

LEAST_SHARED = 2000
"""Characters. No provider caches less."""
_LEAST_STEP = 512
_DEEPEST = 8
_WRITE_PRICE, _READ_PRICE = 1.25, 0.1
_HIT_RATE = 0.3
"""A batch's requests run side by side, so many of them miss. This is the low end of Anthropic's range."""

_Texts = tuple[str, ...]


def shared_prefixes(calls: Sequence[tuple[str, Request]]) -> list[int]:
    """For each model and request: how many leading characters to cache, or 0 where that would not pay."""
    groups = defaultdict[bytes, list[tuple[_Texts, int]]](list)
    for index, (model, request) in enumerate(calls):
        # These come before the messages in what the provider caches.
        start = json.encode((model, request.tools, request.schema, request.reasoning_budget))
        groups[start].append((tuple(message.content for message in request.messages), index))
    lengths = [0] * len(calls)
    for group in groups.values():
        group.sort()
        common = [_common_length(one, other) for (one, _), (other, _) in pairwise(group)]
        for (_, index), length in zip(group, _best(common, _DEEPEST)[1], strict=True):
            lengths[index] = length
    return lengths


def _best(common: list[int], depth: int) -> tuple[float, list[int]]:
    """The saving and the lengths for sorted prompts, given what each shares with the next.

    Either all are cached as far as all agree, or they are split into runs that agree for longer.
    """
    count, length = len(common) + 1, min(common, default=0)
    hits = _HIT_RATE * (count - 1)
    together = length * (hits * (1 - _READ_PRICE) - (count - hits) * (_WRITE_PRICE - 1))
    apart, lengths = 0.0, list[int]()
    if common and depth:
        further = max(length + _LEAST_STEP, LEAST_SHARED)
        breaks = [-1, *(at for at, each in enumerate(common) if each < further), len(common)]
        for before, after in pairwise(breaks):
            saving, part = _best(common[before + 1 : after], depth - 1)
            apart += saving
            lengths += part
    if length >= LEAST_SHARED and together > apart:
        return together, [length] * count
    return apart, lengths or [0] * count


def _common_length(one: _Texts, other: _Texts) -> int:
    total = 0
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            return total + common_length(mine, theirs)
        total += len(mine)
    return total
