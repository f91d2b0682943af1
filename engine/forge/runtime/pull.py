"""Finds and gets models on Hugging Face. A child process does the work, so it can be stopped at once."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Literal

import msgspec
from msgspec import Struct

from forge.core import limits
from forge.core.errors import UsageError, missing_extra
from forge.runtime.child import Child, python_command
from forge.runtime.faults import unavailable, unusable
from forge.runtime.library import LocalModel, find_model
from forge.runtime.reference import hub_reference
from forge.runtime.views import HubModel

log = logging.getLogger("forge")

_SEARCH_SECONDS = 30


class Report(Struct, frozen=True):
    """One line of JSON from the process that talks to Hugging Face."""

    kind: Literal["progress", "bytes", "found", "unusable", "unavailable"]
    text: str = ""
    """For `bytes`, the file."""
    done: int = 0
    total: int | None = None
    found: list[HubModel] = []


OnReport = Callable[[Report], None]


async def ensure_model(model: str, on_report: OnReport | None = None) -> LocalModel:
    """Progress goes to `on_report`, from another thread, or else to the log."""
    found = find_model(model)
    if found is None and hub_reference(model):
        await _ask_hub("forge.runtime.download", model, on_report or _progress_log())
        found = find_model(model)
    if found is None:
        raise unusable(f"the model {model} is missing, or a part of it is")
    return found


async def search_hub(query: str) -> list[HubModel]:
    """The most downloaded GGUF repositories whose names match."""
    if not 0 < len(query.strip()) <= limits.SEARCH_CHARS or not query.isprintable():
        raise UsageError(f"a search is 1 to {limits.SEARCH_CHARS} characters of text")
    if not find_spec("huggingface_hub"):
        raise missing_extra("local", "Searching Hugging Face")
    found: list[HubModel] = []
    try:
        async with asyncio.timeout(_SEARCH_SECONDS):
            await _ask_hub("forge.runtime.hub", query.strip(), lambda report: found.extend(report.found))
    except TimeoutError:
        raise unavailable(f"Hugging Face did not answer in {_SEARCH_SECONDS} s") from None
    return found


def _progress_log() -> OnReport:
    """Whole lines, which can share a terminal with a run's own bar."""
    seconds_between = 2 if sys.stderr.isatty() else 30
    due = time.monotonic() + seconds_between

    def show(report: Report) -> None:
        nonlocal due
        if report.kind == "progress":
            log.info("%s", report.text)
        elif report.total and time.monotonic() >= due:
            due = time.monotonic() + seconds_between
            log.info("  %s: %d%% of %s", report.text, 100 * report.done // report.total, size(report.total))

    return show


def size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


async def _ask_hub(module: str, subject: str, on_report: OnReport) -> None:
    failures: list[Report] = []

    def read_report(line: str) -> None:
        try:
            report = msgspec.json.decode(line, type=Report)
        except msgspec.DecodeError:
            return  # A library's warning. It stays in the child's log.
        if report.kind in ("unusable", "unavailable"):
            failures.append(report)
        else:
            on_report(report)

    child = Child(python_command(module, subject), on_line=read_report)
    try:
        await child.wait()
    finally:
        await child.stop()
    if failures:
        raise (unusable if failures[0].kind == "unusable" else unavailable)(failures[0].text)
    if child.status:
        raise unavailable(f"getting {subject} ended with status {child.status}:\n{child.log_tail}")
