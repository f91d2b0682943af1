"""NVIDIA GPUs, and how many of a model's layers would fit on them."""

import subprocess

from forge.core.errors import CallError
from forge.runtime.header import layer_count
from forge.runtime.library import LocalModel
from forge.runtime.views import Gpu

_QUERY = ("nvidia-smi", "--query-gpu=name,memory.total,memory.free", "--format=csv,noheader,nounits")
_MIB = 2**20
_RESERVE = 1024 * _MIB
"""For the driver and compute buffers, on each GPU."""
_CONTEXT_SHARE = 0.2
"""A rough allowance for a layer's share of the context, against its weights."""


def find_gpus() -> list[Gpu]:
    try:
        shown = subprocess.run(_QUERY, capture_output=True, encoding="utf-8", timeout=10, check=True).stdout
    except OSError, subprocess.SubprocessError:
        return []
    rows = ([cell.strip() for cell in line.rsplit(",", 2)] for line in shown.splitlines())
    return [
        Gpu(row[0], int(row[1]) * _MIB, int(row[2]) * _MIB)
        for row in rows
        if len(row) == 3 and row[1].isdecimal() and row[2].isdecimal()
    ]


def suggest_layers(gpus: list[Gpu], model: LocalModel | None) -> int | None:
    """From total memory, not free: the model that this one would replace may be holding some."""
    try:
        blocks = layer_count(model.path) if gpus and model else None
    except CallError, OSError:
        return None  # Starting it will say what is wrong with the file.
    if not model or not blocks:
        return None
    layers = blocks + 1  # llama.cpp counts the output layer too.
    needed = sum(file.stat().st_size for file in model.files) * (1 + _CONTEXT_SHARE)
    room = sum(max(0, gpu.total_bytes - _RESERVE) for gpu in gpus)
    return min(layers, int(layers * room / needed))
