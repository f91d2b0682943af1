"""Searches Hugging Face and downloads from it, through child processes, at once or in the background."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from forge.core import limits
from forge.core.errors import CallError, Problem, UsageError, missing_extra
from forge.runtime.child import Child, python_command
from forge.runtime.faults import unavailable, unusable
from forge.runtime.header import Kind
from forge.runtime.library import LocalModel, ModelFolder, find_model
from forge.runtime.reference import REFERENCE_HINT, hub_reference

log = logging.getLogger("forge")
_SEARCH_SECONDS = 30
_DOWNLOAD_LIBRARIES = ("huggingface_hub", "filelock", "gguf", "safetensors", "ml_dtypes", "numpy")
_MOST_REMEMBERED = 50


class HubModel(Struct, frozen=True):
    reference: str
    """`hf:owner/repo`. Pull it as it is, or with `/` and one of `files` added."""
    downloads: int
    likes: int
    gated: bool
    files: list[str]
    default_file: str | None
    """The one that `reference` alone stands for."""
    sizes: dict[str, int]
    """The bytes that each of `files` takes to download, with its parts and projector, if that is known."""
    kind: Kind | None
    """By the repository's own tag."""


class Report(Struct, frozen=True):
    """One line of JSON from the process that talks to Hugging Face."""

    kind: Literal["progress", "bytes", "found", "unusable", "unavailable"]
    text: str = ""
    """For `bytes`, the file that is arriving. The counts are of the whole download."""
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


def check_download(model: str) -> None:
    if hub_reference(model) is None:
        hint = f"{REFERENCE_HINT} 'forge models search' finds them."
        raise UsageError(Problem(f"{model[:200]!r} is not a Hugging Face reference", hint=hint))
    if find_model(model) is None and not all(map(find_spec, _DOWNLOAD_LIBRARIES)):
        raise missing_extra("local", f"Downloading {model}")


class Download(Struct):
    model: str
    state: Literal["running", "done", "cancelled", "error"] = "running"
    file: str | None = None
    done_bytes: int = 0
    total_bytes: int | None = None
    """Both counts are of all its files."""
    message: str = ""
    """What it is doing, or why it failed."""
    model_id: str | None = None
    """Its `id` in the library, once it is done."""


class Downloads:
    def __init__(self) -> None:
        self.shown: dict[str, Download] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def begin(self, model: str) -> None:
        check_download(model)
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}
        if model in self._tasks:
            return
        if len(self._tasks) >= limits.DOWNLOADS:
            hint = "Wait for one, or cancel it."
            raise UsageError(Problem(f"{limits.DOWNLOADS} downloads are under way", hint=hint))
        for name in [name for name in self.shown if name not in self._tasks][:-_MOST_REMEMBERED]:
            del self.shown[name]
        before = self.shown.get(model) or Download(model)
        self.shown[model] = Download(model, done_bytes=before.done_bytes, total_bytes=before.total_bytes)
        self._tasks[model] = asyncio.create_task(_run(self.shown[model]))

    async def cancel(self, model: str) -> None:
        """What has arrived is kept, for `begin` to resume."""
        if model not in self.shown:
            raise UsageError(f"{model[:200]!r} is not being downloaded")
        download, task = self.shown[model], self._tasks.get(model)
        if task and download.state == "running":
            download.state = "cancelled"
            task.cancel()
            await asyncio.wait([task])

    async def listing(self) -> tuple[ModelFolder, list[Download]]:
        """The folder, and these downloads as it bears them out, with those that another process left."""
        # Copied first, so that a download shown as done is always among the models.
        ours = {name: replace(each) for name, each in self.shown.items()}
        library = await asyncio.to_thread(ModelFolder)
        listed = []
        for name in dict.fromkeys([*ours, *library.unfinished]):
            download = ours.get(name) or Download(name, "cancelled")
            if download.state == "running":
                pass
            elif library.has(name):
                download = Download(name, "done", model_id=library.find(name).id)
            elif left := library.unfinished.get(name):
                download.done_bytes, download.total_bytes = left.done_bytes, left.total_bytes
                download.state = "error" if download.state == "error" else "cancelled"
            elif download.state == "done":
                continue  # Its model was removed.
            listed.append(download)
        return library, listed

    async def discard(self, model: str) -> None:
        """Ends it, deletes what has arrived, and forgets it. A finished model stays."""
        if model in self.shown:
            await self.cancel(model)
        library = await asyncio.to_thread(ModelFolder)
        if left := library.unfinished.get(model):
            await asyncio.to_thread(library.discard, left)
        elif model not in self.shown:
            raise UsageError(f"there is no download of {model[:200]!r}")
        self.shown.pop(model, None)

    async def aclose(self) -> None:
        await asyncio.gather(*map(self.cancel, list(self.shown)))


async def _run(download: Download) -> None:
    def note(report: Report) -> None:
        if report.kind == "bytes":
            download.file, download.done_bytes, download.total_bytes = report.text, report.done, report.total
        else:
            download.message = report.text

    try:
        await ensure_model(download.model, note)
    except (CallError, UsageError, OSError) as error:
        download.state, download.message = "error", getattr(error, "message", str(error))
    else:
        download.state, download.message = "done", ""
