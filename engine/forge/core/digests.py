"""Short names for values. Stored keys are made with this, so it must never change."""

from hashlib import sha256
from typing import Any

from msgspec import json

_encode = json.Encoder().encode


def digest(value: Any) -> bytes:
    return sha256(_encode(value)).digest()[:16]
