"""Runs in a child process: parses each document that it is sent, under limits on time and memory."""

import faulthandler
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from msgspec import json

from forge import limits
from forge_plugins.formats.documents.messages import ParseRequest, ParseResult, Unreadable


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(resource.RLIMIT_AS, (size, size))


def _read(request: ParseRequest) -> ParseResult:
    path = Path(os.fsdecode(request.path))
    parser = import_module(f"forge_plugins.formats.documents.{request.kind}")
    try:
        with path.open("rb") as file:
            if not file.read(1):
                return ParseResult(fault="the file is empty")
    except OSError as error:
        return ParseResult(fault=f"cannot be read: {error.strerror}")
    try:
        result: ParseResult = parser.read(path)
        # The margin is for the row's other columns.
        if len(json.encode(result.text)) > limits.ROW_BYTES - 8192:
            return ParseResult(
                fault=f"its text is larger than the limit of {limits.ROW_BYTES // limits.MB} MB"
            )
    except Unreadable as error:
        return ParseResult(fault=str(error))
    except MemoryError:
        return ParseResult(fault=f"reading it needs more than {request.memory // limits.MB:,} MB of memory")
    except Exception as error:
        return ParseResult(fault=f"it is damaged: {str(error)[:200] or type(error).__name__}")
    return result


def _serve() -> None:
    # Whatever a library prints must not get among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for line in sys.stdin.buffer:
        request = json.decode(line, type=ParseRequest)
        _limit_memory(request.memory)
        # This timer ends the process even inside C code, and even if forge has been killed.
        faulthandler.dump_traceback_later(request.seconds, exit=True)
        result = _read(request)
        faulthandler.cancel_dump_traceback_later()
        replies.write(json.encode(result) + b"\n")
        replies.flush()


if __name__ == "__main__":
    _serve()
