"""A worker: runs one block of rows, and passes to the driver all that needs a key, the store or a file."""

import asyncio
import pickle
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import ray
from msgspec import Struct
from msgspec.structs import replace

from forge.core.calls import AppRequest, AskOptions, Lineage, Work
from forge.core.chat import Image, Message, Reply, Request
from forge.core.errors import CallError, ForgeError, SetupError
from forge.core.events import RunEvent
from forge.core.formats import Row, RowFile
from forge.core.settings import Endpoint, McpServer, Route, Settings
from forge.core.values import digest
from forge.pipeline.config import Config
from forge.pipeline.document import Document
from forge.pipeline.environment import Environment
from forge.pipeline.load import compile_pipeline
from forge.pipeline.names import Binding
from forge.plugins import Plugins
from forge.runs.job import Job
from forge.runs.ray.channel import DRIVER, Channel
from forge.runs.row import Graph, RowRun, WorkItem, graphs_of
from forge.steps.concurrency import run_all
from forge.steps.context import Session, TextOf
from forge.store.scratch import scratch_folder

_SECONDS_TO_USE_LAST_REPLIES = 0.2
_WORKERS = 1024
_FOR_THE_DRIVER = ("endpoints", "models", "stages", "input", "output", "then", "mcp")


class Item(Struct):
    """A WorkItem, with its graph's index in place of the graph."""

    place: int
    number: int
    row: Row
    variant: int
    marks: dict[str, tuple[bytes, int]]


class WorkerCache:
    """What a worker process keeps between blocks, so that a plugin loads once, and on one event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.Runner()
        self._kept = ExitStack()
        self._graphs: dict[str, list[Graph]] = {}

    def graphs(self, setup: ray.ObjectRef) -> list[Graph]:  # type: ignore[type-arg]
        if (name := setup.hex()) not in self._graphs:
            self._graphs[name] = ray.get(setup).unpack(self._kept.enter_context(scratch_folder()))
        return self._graphs[name]


_worker_cache = cache(WorkerCache)


def run_block(broker: Any, setup: list[Any], block: int, items: list[Item]) -> str | None:
    """`setup` is in a list so that Ray passes the reference. Gives the fault, if the set-up failed."""
    try:
        graphs = _worker_cache().graphs(setup[0])
    except ForgeError as error:
        return str(error)
    tasks = [WorkItem(each.place, each.number, each.row, graphs[each.variant], each.marks) for each in items]
    _worker_cache().loop.run(_BlockRun(Channel(broker, secrets.token_hex(8)), block).run(tasks))
    return None


class _BlockRun:
    def __init__(self, channel: Channel, block: int) -> None:
        self._block = block
        self._channel = channel
        self._driver = RemoteCaller(channel)
        self._session = Session(self._driver, self._driver, {}, _WORKERS)
        self._running: dict[int, RowRun] = {}
        self._halted = asyncio.Event()

    async def run(self, tasks: list[WorkItem]) -> None:
        async with asyncio.TaskGroup() as group:
            post = [group.create_task(self._channel.deliver())]
            post.append(group.create_task(self._channel.receive(self._handle)))
            wanted, is_observed = await self._driver.call("begin", self._block)
            if is_observed:
                self._session.observers["on the driver"] = self._driver.forward
            left = (task for task in tasks if task.place in wanted)
            rows = group.create_task(run_all(left, self._run_row, self._session.limit))
            halted = group.create_task(self._halted.wait())
            await asyncio.wait([rows, halted], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([rows], timeout=_SECONDS_TO_USE_LAST_REPLIES)
            rows.cancel()
            await asyncio.wait([rows])
            for place in list(self._running):
                self._report(place)
            self._session.close()
            await self._driver.call("end")
            for task in (*post, halted):
                task.cancel()

    async def _run_row(self, task: WorkItem) -> None:
        if self._session.stopped_by is None:
            run = self._running[task.place] = RowRun(task, self._session)
            await run.run()
            self._report(task.place)

    def _report(self, place: int) -> None:
        run = self._running.pop(place)
        self._driver.tell("finish", self._block, place, run.output(), run.reused)

    def _handle(self, _: str, number: int | None, *message: Any) -> None:
        if number is not None:
            self._driver.answered(number, *message)
        else:
            self._stop(*message)

    def _stop(self, cause: CallError, is_final: bool) -> None:
        self._session.stopped_by = cause
        if is_final:
            self._halted.set()


class WorkerSetup(Struct, frozen=True):
    data: dict[str, Any]
    settings: Settings
    binding: Binding
    needs: dict[tuple[int, str], frozenset[str]]
    folder: Path
    files: dict[str, tuple[Path, bytes]]
    """By the name that the pipeline gives. Like `folder`, each path starts below the driver's root."""
    revisions: dict[str, str]
    tables: dict[bytes, tuple[bytes, list[str]]]
    """The rows of each, as JSONL, and its columns."""

    @classmethod
    def of(cls, job: Job) -> Self:
        pipeline, config = job.pipeline, job.pipeline.config
        data = {key: value for key, value in config.document.data.items() if key not in _FOR_THE_DRIVER}
        loaded = config.section("files")
        data["vars"] = {name: value for name, value in pipeline.constants.items() if name not in loaded}
        endpoints = tuple(
            Endpoint(each.id, "", model=each.model, models=each.models, priority=each.priority)
            for each in config.settings.endpoints
        )
        mcp = {name: McpServer(name, each.version) for name, each in config.settings.mcp.items()}
        needs = {
            (index, node.name): node.needs for index, graph in enumerate(job.graphs) for node in graph.nodes
        }
        try:
            files = {
                name: (_rootless(path), path.read_bytes()) for name, path in config.plugins.files.items()
            }
        except OSError as error:
            raise SetupError(f"cannot send {error.filename} to the workers: {error.strerror}") from None
        folder = _rootless(config.folder)
        tables = {key: (each.rows.path.read_bytes(), each.columns) for key, each in config.tables.items()}
        return cls(
            data, Settings(endpoints, mcp=mcp), job.binding, needs, folder, files, config.revisions, tables
        )

    def unpack(self, root: Path) -> list[Graph]:
        """The files keep their places relative to each other, below `root`."""
        folder = root / self.folder
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in self.files.values():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
        files = {name: root / path for name, (path, _) in self.files.items()}
        plugins = Plugins(self.data.get("plugins", ()), folder, files)
        document = Document("on a Ray worker", self.data, {})
        config = Config(None, folder, document, Environment(root), plugins, self.settings, None)
        config.is_offline, config.revisions = True, self.revisions
        pipeline = compile_pipeline(config, {})
        for key, table in config.tables.items():
            lines, columns = self.tables[key]
            (copy := root / f"table-{key.hex()}.jsonl").write_bytes(lines)
            table.fill(RowFile(copy), columns)
        document.raise_problems()
        for (index, name), needs in self.needs.items():
            pipeline.variants[index].steps[name].node.needs = needs
        return graphs_of(pipeline, self.binding)


def _rootless(path: Path) -> Path:
    """The last part is kept even if it is a link, as its extension tells the format."""
    whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return whole.relative_to(whole.anchor)


class RemoteCaller:
    """A Caller and a RunControl. `service.DriverService` is the other end."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._working_steps: set[tuple[str, int]] = set()
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()

    def tell(self, method: str, *arguments: Any) -> None:
        self._channel.send(DRIVER, None, method, arguments)

    async def call(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        self._channel.send(DRIVER, number, method, arguments)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._answers[number]

    def answered(self, number: int, outcome: Any) -> None:
        if (answer := self._answers.get(number)) is not None and not answer.done():
            (answer.set_exception if isinstance(outcome, CallError) else answer.set_result)(outcome)

    async def ask(self, request: Request, route: Route, how: AskOptions) -> Reply:
        """The listener hears the reply all at once, as it would a stored one."""
        reply: Reply = await self.call("ask", request, route, replace(how, listener=None))
        return reply

    async def window(self, route: Route, how: AskOptions) -> int | None:
        window: int | None = await self.call("window", route, how)
        return window

    async def stored(self, work: Work, make: Callable[[], Awaitable[Message]], how: AskOptions) -> Message:
        """No lock is held across workers, which may die with it. The first result kept is everyone's."""
        how = replace(how, listener=None)
        async with self._locks.setdefault(digest((work, work.is_shared or how.lineage.path)), asyncio.Lock()):
            result: Message | None = await self.call("stored", work, None, how)
            return result or await self.call("stored", work, await make(), how)

    async def call_app(self, request: AppRequest, lineage: Lineage) -> Any:
        return await self.call("call_app", request, lineage)

    def scrub(self, text: str) -> str:
        return text  # The driver does, as only it knows the keys.

    async def read_image(self, name: object, folder: Path) -> Image:
        image: Image = await self.call("read_image", name)
        return image

    async def read_text(self, name: str, text_of: TextOf) -> str:
        text: str = await self.call("read_text", name)  # The files are on the driver.
        return text

    async def list_tools(self, server: str) -> Message:
        listing: Message = await self.call("list_tools", server)
        return listing

    async def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> Message:
        result: Message = await self.call("call_tool", server, tool, arguments)
        return result

    def halt(self, cause: CallError) -> None:
        self.tell("stop", cause)

    def note_result(self, step: str, combination: int, error: CallError | None) -> None:
        """After a success, the driver needs to know no more."""
        if (step, combination) not in self._working_steps:
            self.tell("result", step, combination, error)
            if error is None:
                self._working_steps.add((step, combination))

    def forward(self, event: RunEvent) -> None:
        self.tell("emit", pickle.dumps(event))
