"""`similarity`: the cosine of two vectors."""

from math import hypot, isfinite, sumprod
from typing import Any

from forge_plugins.filters.common import shown


def similarity(vector: Any, other: Any) -> float:
    one, two = _of_unit_length(vector), _of_unit_length(other)
    if len(one) != len(two):
        raise ValueError(f"vectors of {len(one):,} and {len(two):,} numbers are not from one model")
    return round(sumprod(one, two), 12)  # So that a vector's cosine with itself is 1.


def _of_unit_length(value: Any) -> list[float]:
    if not (isinstance(value, list) and value and set(map(type, value)) <= {int, float}):
        raise TypeError(f"similarity needs two vectors, as an embed step gives, not {shown(value)}")
    if not (length := hypot(*value)) or not isfinite(length):
        raise ValueError(f"the vector {shown(value)} has no direction")
    return [number / length for number in value]
