"""Runs a coroutine on the quickest event loop that the platform has."""

import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

_ENOUGH_OPEN_FILES = 16_384


def run_loop[T](main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        import asyncio

        return asyncio.run(main)
    import resource

    import uvloop

    # Each call in flight is an open file, and the usual allowance is as low as 256.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _ENOUGH_OPEN_FILES:
        with suppress(ValueError, OSError):
            most = _ENOUGH_OPEN_FILES if hard < 0 else min(hard, _ENOUGH_OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return uvloop.run(main)
