"""A signal ends a command cleanly, whenever it comes."""

import asyncio
import signal
import sys
from itertools import count

import pytest

from forge.core.loop import on_signals, run_loop


def interrupt(number):
    raise KeyboardInterrupt


def run_with_a_signal_at(moment):
    """Moments are the Python calls from making the loop to closing it, while it is not running."""
    moments, sent, loops = count(), [], []

    def profile(frame, event, _):
        if event != "call":
            return
        if not loops and isinstance(loop := frame.f_locals.get("loop"), asyncio.AbstractEventLoop):
            loops.append(loop)
        if not loops or loops[0].is_closed():
            return
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            if next(moments) == moment:
                sent.append(True)
                signal.raise_signal(signal.SIGTERM)

    was_interrupted = False
    with on_signals(interrupt):
        sys.setprofile(profile)
        try:
            run_loop(asyncio.sleep(0))
        except KeyboardInterrupt:
            was_interrupted = True
        finally:
            sys.setprofile(None)
    assert (was_interrupted, loops[0].is_closed()) == (bool(sent), True)
    return was_interrupted


@pytest.mark.skipif(sys.platform == "win32", reason="its loop is not uvloop")
def test_a_signal_while_the_loop_starts_or_stops_is_neither_lost_nor_a_crash():
    run_loop(asyncio.sleep(0))
    assert next(moment for moment in count() if not run_with_a_signal_at(moment)) > 10
