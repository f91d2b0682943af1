"""Runs in a child process: parses each document that it is sent, under limits on time and memory."""

import faulthandler
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from msgspec import json

from forge import limits
from forge_plugins.formats.documents.messages import Order, Reading, Unreadable


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(resource.RLIMIT_AS, (size, size))


def _read(order: Order) -> Reading:
    path = Path(os.fsdecode(order.path))
    parser = import_module(f"forge_plugins.formats.documents.{order.kind}")
    try:
        with path.open("rb") as file:
            if not file.read(1):
                return Reading(fault="the file is empty")
    except OSError as error:
        return Reading(fault=f"cannot be read: {error.strerror}")
    try:
        reading: Reading = parser.read(path)
        # The margin is for the row's other columns.
        if len(json.encode(reading.text)) > limits.ROW_BYTES - 8192:
            return Reading(fault=f"its text is larger than the limit of {limits.ROW_BYTES // limits.MB} MB")
    except Unreadable as error:
        return Reading(fault=str(error))
    except MemoryError:
        return Reading(fault=f"reading it needs more than {order.memory // limits.MB:,} MB of memory")
    except Exception as error:
        return Reading(fault=f"it is damaged: {str(error)[:200] or type(error).__name__}")
    return reading


def _serve() -> None:
    # Whatever a library prints must not get among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for line in sys.stdin.buffer:
        order = json.decode(line, type=Order)
        _limit_memory(order.memory)
        # This timer ends the process even inside C code, and even if forge has been killed.
        faulthandler.dump_traceback_later(order.seconds, exit=True)
        reading = _read(order)
        faulthandler.cancel_dump_traceback_later()
        replies.write(json.encode(reading) + b"\n")
        replies.flush()


if __name__ == "__main__":
    _serve()
