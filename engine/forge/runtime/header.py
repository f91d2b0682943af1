"""Reads figures from a GGUF's header. A local file must work without the `gguf` library."""

import os
import struct
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Literal

from forge.core.chat import Purpose
from forge.core.errors import CallError
from forge.runtime.faults import unusable
from forge.runtime.segments import HEADER_KEY

Kind = Literal["chat", "embed", "rerank"]
_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LONGEST_KEY = 65535
_PURPOSE_OF_POOLING: dict[int, Purpose] = {1: "embed", 2: "embed", 3: "embed", 4: "rerank"}


def trained_window(path: Path) -> int | None:
    return _model_number(path, b"context_length")


def layer_count(path: Path) -> int | None:
    return _model_number(path, b"block_count")


def purpose_of(path: Path) -> Purpose | None:
    """None for a model that writes. One that embeds or reranks says how it pools its tokens."""
    return _PURPOSE_OF_POOLING.get(_model_number(path, b"pooling_type") or 0)


def kind_of(path: Path) -> Kind | None:
    """None for a file that is missing, or is no sound GGUF."""
    try:
        status = path.stat()
        return _kind_of(path, status.st_size, status.st_mtime_ns)
    except OSError:
        return None


@lru_cache(maxsize=1024)
def _kind_of(path: Path, *_version: int) -> Kind | None:
    """Kept, since finding no pooling means reading past the whole vocabulary."""
    try:
        return purpose_of(path) or "chat"
    except CallError:
        return None


def has_document_tokens(path: Path) -> bool:
    return bool(_model_number(path, HEADER_KEY.partition(".")[2].encode()))


def _model_number(path: Path, name: bytes) -> int | None:
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise unusable(f"{path} is not a GGUF file")
        try:
            return _find_number(stream, name)
        except struct.error, KeyError, ValueError, OverflowError, RecursionError, OSError:
            raise unusable(f"{path} is a damaged or incomplete GGUF file") from None


def _find_number(stream: BinaryIO, name: bytes) -> int | None:
    _version, _tensors, entries = struct.unpack("<IQQ", stream.read(20))
    for _ in range(entries):
        key = stream.read(min(_number(stream, "Q"), _LONGEST_KEY))
        kind = _number(stream, "I")
        if key.partition(b".")[2] == name:
            return _number(stream, _NUMBER_FORMATS[kind])
        _skip(stream, kind, 1)
    return None


def _skip(stream: BinaryIO, kind: int, count: int) -> None:
    if kind == _STRING:
        for _ in range(count):
            stream.seek(_number(stream, "Q"), os.SEEK_CUR)
    elif kind == _ARRAY:
        for _ in range(count):
            _skip(stream, _number(stream, "I"), _number(stream, "Q"))
    else:
        stream.seek(count * struct.calcsize(_NUMBER_FORMATS[kind]), os.SEEK_CUR)


def _number(stream: BinaryIO, code: str) -> int:
    return int(struct.unpack(f"<{code}", stream.read(struct.calcsize(code)))[0])
