"""Runs a coroutine on the quickest event loop that the platform has, and handles signals around it."""

import gc
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_ENOUGH_OPEN_FILES = 16_384
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_loop[T](main: Coroutine[Any, Any, T]) -> T:
    """A signal that comes while the loop starts or stops is handled once it has done so.

    A handler that raised just then would leave the loop marked as running, and it could not be closed.
    """
    import asyncio

    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    if not all(callable(each) and each is not signal.default_int_handler for each in handlers.values()):
        return _run(main)  # asyncio looks after Python's own handler.
    held: list[int] = []

    def handle(number: int) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            held.append(number)
        else:
            handlers[number](number, None)

    def handle_held() -> None:
        while held:
            number = held.pop(0)
            handlers[number](number, None)

    async def started() -> T:
        try:
            handle_held()
        except BaseException:
            main.close()
            raise
        return await main

    try:
        with on_signals(handle):
            return _run(started())
    finally:
        handle_held()


def _run[T](main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        import asyncio

        return asyncio.run(main)
    import uvloop

    allow_many_files()
    return uvloop.run(main)


def allow_many_files() -> None:
    """Each call in flight is an open file, and the usual allowance is as low as 256."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _ENOUGH_OPEN_FILES:
        with suppress(ValueError, OSError):
            most = _ENOUGH_OPEN_FILES if hard < 0 else min(hard, _ENOUGH_OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


@contextmanager
def rare_collections() -> Iterator[None]:
    """Thousands of waiting rows make each garbage collection slow, and a run makes few cycles."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, 10, 10)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def on_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM, on every platform."""
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
