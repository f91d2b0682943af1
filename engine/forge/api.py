"""Running pipelines and asking models from Python. The async forms do the work; the sync ones wait."""

import asyncio
import atexit
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, closing
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from msgspec import ValidationError, convert

from forge.call.answers import fault_in
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core.chat import Effort, Message, Reply, Request, ToolSpec
from forge.core.errors import Problem, UsageError, suggest
from forge.core.events import Finish, StreamEvent, UsageReport
from forge.core.formats import Row, RowFile
from forge.core.loop import run_loop
from forge.core.settings import Route
from forge.core.summary import Summary
from forge.pipeline.asking import check_one_reply, optional_fields
from forge.pipeline.config import Config, read_config
from forge.runs.execution import Execution
from forge.runs.job import JobOptions, opened_in_thread
from forge.runs.outputs import Destinations, open_job_for
from forge.runs.tasks import Tasks

AnyPath = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]] | AnyPath
_FILE_OPTIONS = ("output", "junit", "summary", "report", "baseline")
Messages = str | Sequence[Message | Mapping[str, Any]]
_MOST_UNREAD_BATCHES = 64


class RunOptions(TypedDict, total=False):
    """As the options of `forge run`."""

    vars: Mapping[str, Any]
    limit: int
    sample: int
    seed: int
    until_decided: bool
    fresh: bool
    batch: bool
    registry: AnyPath
    output: AnyPath
    junit: AnyPath
    summary: AnyPath
    report: AnyPath
    baseline: AnyPath


class Result:
    """A run's rows and figures. Iterating over it reads the rows from disk one at a time."""

    def __init__(self, summary: Summary, rows: RowFile) -> None:
        self.summary = summary
        folder = tempfile.mkdtemp(prefix="forge-result-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._file = RowFile(rows.path.rename(Path(folder, rows.path.name)))
        if not summary.has_last_phase:
            self._file.path.write_bytes(b"")  # An earlier phase's rows must not pass for the output.

    def __iter__(self) -> Iterator[Row]:
        yield from self._file

    @cached_property
    def rows(self) -> list[Row]:
        return list(self)

    @property
    def exit_code(self) -> int:
        """What `forge run` would exit with: 0 if every gate held."""
        return self.summary.exit_code

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={getattr(self.summary, name)}" for name in ("ok", "failed", "pending"))
        return f"Result({counts}, exit_code={self.exit_code})"


async def arun(pipeline: AnyPath, rows: Rows | None = None, **options: Unpack[RunOptions]) -> Result:
    """Run a pipeline over `rows` (dicts, or a file), or else over its own input.

    Raises UsageError before any call if either is bad. Failed rows and gates are in the result.
    """
    for name in options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unknown option '{name}'. {suggest(name, RunOptions.__annotations__, 'options')}")
    given: Mapping[str, Any] = options
    paths = {name: Path(given[name]) for name in (*_FILE_OPTIONS, "registry") if given.get(name) is not None}
    source = os.fspath(rows) if isinstance(rows, os.PathLike) else rows
    choice = {name: given[name] for name in ("limit", "sample", "seed", "until_decided") if name in given}
    wanted = JobOptions(
        Path(pipeline), source, options.get("vars", {}), paths.pop("registry", None), **choice
    )
    # Other rows must not replace the files that the pipeline's own input made.
    files = Destinations(own_files=rows is None, **paths)
    async with opened_in_thread(open_job_for(files, wanted)) as (job, to):
        fresh, batch = options.get("fresh", False), options.get("batch", False)
        execution = await asyncio.to_thread(Execution, job, to, fresh=fresh, batch=batch)
        return Result(await execution.run(), execution.rows)


def run(pipeline: AnyPath, rows: Rows | None = None, **options: Unpack[RunOptions]) -> Result:
    """As `arun`, but waits. It may be called while an event loop runs, as in a notebook."""
    with closing(LoopThread()) as thread:
        return thread.wait(arun(pipeline, rows, **options))


class ChatOptions(TypedDict, total=False):
    """As a prompt step's keys."""

    model: str
    system: str
    preset: str
    temperature: float
    top_p: float
    top_k: int
    frequency_penalty: float
    presence_penalty: float
    repeat_penalty: float
    max_tokens: int
    stop: Sequence[str]
    seed: int
    reasoning_budget: int | Effort
    tools: Sequence[ToolSpec]
    tool_choice: str
    extra_body: dict[str, Any]


def chat_request(config: Config, messages: Messages, **options: Unpack[ChatOptions]) -> tuple[Request, Route]:
    for name in options.keys() - ChatOptions.__annotations__.keys():
        raise TypeError(f"unknown option '{name}'. {suggest(name, ChatOptions.__annotations__, 'options')}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    route = Route(fields.pop("model", config.section("defaults").get("model")))
    system = [Message("system", fields.pop("system"))] if "system" in fields else []
    said = [Message("user", messages)] if isinstance(messages, str) else messages
    if (name := fields.pop("preset", "")) and name not in config.presets:
        raise UsageError(Problem(f"unknown preset '{name}'", hint=suggest(name, config.presets, "presets")))
    preset = config.presets.get(name, {})
    optional = optional_fields(key for key in preset if key not in fields)
    fields = preset | fields | {"messages": [*system, *said], "optional": optional}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        request = convert(fields, Request)
    except ValidationError as error:
        raise UsageError(f"bad chat request: {error}") from None
    check_one_reply(request.extra_body)
    return request, route


async def _events_of(scope: CallScope, request: Request, route: Route) -> AsyncGenerator[StreamEvent]:
    """Closing the generator ends the call and frees its slot."""
    batches: asyncio.Queue[list[StreamEvent] | Reply | Exception] = asyncio.Queue(_MOST_UNREAD_BATCHES)

    async def ask() -> None:
        try:
            await batches.put(await scope.live(request, route, lambda target: batches.put))
        except Exception as error:
            await batches.put(error)

    call = asyncio.create_task(ask())
    try:
        while isinstance(batch := await batches.get(), list):
            for event in batch:
                yield event
        if isinstance(batch, Exception):
            raise batch
        if batch.usage is not None:
            yield UsageReport(batch.usage)
        yield Finish(batch.finish_reason, batch.model)
    finally:
        call.cancel()
        await asyncio.wait([call])


class AsyncClient:
    """Endpoints come from `pipeline`, which needs no steps, or else from the priority registry."""

    def __init__(
        self,
        pipeline: AnyPath | None = None,
        *,
        tasks: AnyPath | None = None,
        registry: AnyPath | None = None,
    ) -> None:
        self._config = read_config(Path(pipeline) if pipeline else None, Path(registry) if registry else None)
        self._config.document.raise_problems()
        self._tasks = Tasks(self._config, Path(tasks) if tasks else None)
        self._scope: CallScope | None = None
        self._opened = AsyncExitStack()

    @classmethod
    def from_env(cls, *, tasks: AnyPath | None = None) -> Self:
        return cls(tasks=tasks)

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """A whole reply. Raises CallError, as for one that was cut short or refused."""
        reply = await (await self._open()).live(*chat_request(self._config, messages, **options))
        if fault := fault_in(reply, allow_truncated=False):
            raise fault
        return reply

    async def stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncGenerator[StreamEvent]:
        """A reply's events as they come. The last is Finish, whose `reason` says whether it is whole."""
        call = chat_request(self._config, messages, **options)
        async with aclosing(_events_of(await self._open(), *call)) as events:
            async for event in events:
                yield event

    async def execute(
        self, task_id: str, inputs: Mapping[str, Any], *, fresh: bool = False
    ) -> dict[str, Any]:
        """Run the task's pipeline on one row, and give the output row. Raises CallError unless it is ok."""
        return await self._tasks.execute(task_id, inputs, await self._open(), fresh=fresh)

    async def _open(self) -> CallScope:
        if self._scope is None:
            service = ModelService(self._config.settings, self._config.stages, self._config.plugins)
            self._scope = CallScope(await self._opened.enter_async_context(service))
        return self._scope

    async def aclose(self) -> None:
        self._scope = None
        await self._opened.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Client:
    """AsyncClient's methods, for code that waits. Threads may share one."""

    def __init__(
        self,
        pipeline: AnyPath | None = None,
        *,
        tasks: AnyPath | None = None,
        registry: AnyPath | None = None,
    ) -> None:
        self._client = AsyncClient(pipeline, tasks=tasks, registry=registry)
        self._thread: LoopThread | None = LoopThread()
        atexit.register(self.close)

    @classmethod
    def from_env(cls, *, tasks: AnyPath | None = None) -> Self:
        return cls(tasks=tasks)

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        return self._open().wait(self._client.chat(messages, **options))

    def stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> Generator[StreamEvent]:
        events = self._client.stream(messages, **options)
        try:
            while (event := self._open().wait(anext(events, None))) is not None:
                yield event
        except GeneratorExit:
            if self._thread is not None:
                self._thread.wait(events.aclose())
            raise

    def execute(self, task_id: str, inputs: Mapping[str, Any], *, fresh: bool = False) -> dict[str, Any]:
        return self._open().wait(self._client.execute(task_id, inputs, fresh=fresh))

    def _open(self) -> LoopThread:
        if self._thread is None:
            raise RuntimeError("the client is closed")
        return self._thread

    def close(self) -> None:
        atexit.unregister(self.close)
        if thread := self._thread:
            self._thread = None
            thread.wait(self._client.aclose())
            thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LoopThread:
    """An event loop on a thread of its own, so that sync calls work even inside a notebook's running loop."""

    def __init__(self) -> None:
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._closing = asyncio.Event()

        async def stay_open() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._closing.wait()

        self._thread = threading.Thread(target=lambda: run_loop(stay_open()), name="forge", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def wait[T](self, work: Awaitable[T]) -> T:
        """Ctrl-C cancels the work."""

        async def awaited() -> T:
            return await work

        future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Returns once cancelled work has cleaned up."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
