"""Passes events to those who listen, whose faults never reach the run."""

import asyncio
import logging
from copy import deepcopy

from forge.core.events import RunEvent
from forge.core.hookspecs import Observer

log = logging.getLogger("forge")


def notify(observers: dict[str, Observer], event: RunEvent, failed: set[str]) -> None:
    """`failed` gathers the names of those that have raised, so that each is reported once."""
    for name, observer in observers.items():
        try:
            observer(deepcopy(event))  # The data is the live results, which it must not change.
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if name not in failed:
                failed.add(name)
                log.warning("the observer %s failed on %s: %r; the run goes on", name, event.type, error)
