"""The driver: hands blocks of rows to Ray, and answers its workers' calls."""

import asyncio
import logging
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from msgspec import json
from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError

from forge.core import limits
from forge.core.calls import AppRequest, AskOptions, Lineage, Work
from forge.core.chat import Image, Message, Reply, Request
from forge.core.errors import CallError, ErrorCode, SetupError
from forge.core.formats import Row
from forge.core.settings import Route
from forge.pipeline.config import Config
from forge.pipeline.texts import FolderTexts
from forge.runs.ray.channel import DRIVER, Broker, Channel, actor_on
from forge.runs.ray.node_servers import NodeServers
from forge.runs.ray.worker import Item, WorkerSetup, run_block
from forge.runs.scheduler import RowQueue
from forge.steps.concurrency import RowLimit, run_all
from forge.steps.context import Session
from forge.steps.prompt import PromptStep
from forge.steps.read import ReadStep

log = logging.getLogger("forge")

_MOST_ROWS, _MOST_ROWS_WITH_FILES, _MOST_BYTES = 256, 16, 2 * limits.MB
_BLOCKS_PER_CPU = 4
"""A small job is cut this finely, so that no worker is left alone with a long last block."""
_RETRIES = 5
_SECONDS_FOR_LAST_ROWS = 5


class RayScheduler:
    waits_for_batches = False

    async def run(self, queue: RowQueue) -> None:
        await _Driver(queue).run()


class _Driver:
    def __init__(self, queue: RowQueue) -> None:
        self._queue = queue
        self._job = queue.job
        self._session = queue.session
        resources: Any = ray.cluster_resources
        self._cpus = max(1, int(resources().get("CPU", 0)))
        self._setup = ray.put(WorkerSetup.of(queue.job))
        self._broker = actor_on(ray.get_runtime_context().get_node_id(), Broker)
        self._task: Any = ray.remote(num_cpus=1, max_retries=_RETRIES)(run_block)
        for spec in filter(None, (each.runtime for each in queue.scope.settings.endpoints)):
            queue.scope.service.servers.on_cluster.setdefault(spec, NodeServers(spec))
        if "CPU" not in resources():
            log.warning("The Ray cluster has no CPUs yet; waiting for a worker")

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                config = self._job.pipeline.config
                service = DriverService(self._broker, self._session, config, group, self._queue.finish)
                blocks = group.create_task(self._run_rounds(service))
                try:
                    await asyncio.wait([blocks])
                except asyncio.CancelledError:
                    if self._session.stopped_by is None:
                        raise
                    await self._collect_last_rows(service)
                blocks.cancel()
                service.close()
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            if isinstance(first, RayError):
                raise SetupError(f"Ray failed: {first}") from None
            raise first from None

    async def _run_rounds(self, service: DriverService) -> None:
        # Twice as many blocks as run, so that a worker never waits for its next.
        limit = RowLimit(2 * self._cpus - 1)
        while self._session.stopped_by is None and self._queue.next_round():
            await run_all(self._blocks(), partial(self._run_block, service), limit)

    async def _collect_last_rows(self, service: DriverService) -> None:
        """Rows that were under way are pending, but keep the steps that they finished."""
        service.tell_to_stop(is_final=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_LAST_ROWS):
                while service.has_running_blocks:
                    await asyncio.sleep(0.01)

    def _blocks(self) -> Iterator[list[Item]]:
        variants = {graph: index for index, graph in enumerate(self._job.graphs)}
        actions = [node.action for node in self._job.graphs[0].nodes]
        has_files = any(
            isinstance(each, ReadStep) or (isinstance(each, PromptStep) and each.images) for each in actions
        )
        most = min(
            _MOST_ROWS_WITH_FILES if has_files else _MOST_ROWS,
            math.ceil(self._queue.round_size / (_BLOCKS_PER_CPU * self._cpus)),
        )
        while self._session.stopped_by is None:
            block, size = [], 0
            for task in self._queue.items:
                self._queue.start(task)  # Pending, unless it comes back.
                block.append(Item(task.place, task.number, task.row, variants[task.graph], task.marks))
                size += len(json.encode(task.row))
                if len(block) >= most or size >= _MOST_BYTES:
                    break
            if not block:
                return
            yield block

    async def _run_block(self, service: DriverService, items: list[Item]) -> None:
        block = items[0].place
        service.unfinished[block] = {item.place for item in items}
        try:
            if fault := await self._task.remote(self._broker, [self._setup], block, items):
                raise SetupError(f"a Ray worker cannot set the pipeline up: {fault}")
        except RayTaskError:
            raise
        except RayError as error:
            rows = f"rows {items[0].number} to {items[-1].number}"
            self._session.stop(CallError(ErrorCode.ABORTED, f"Ray gave up on {rows}: {error}"))
        finally:
            service.forget(block)
            del service.unfinished[block]


class _NotStored(Exception):
    pass


class DriverService:
    """Workers name its `on_` methods. Those that they wait for are async."""

    def __init__(
        self,
        broker: Any,
        session: Session,
        config: Config,
        group: asyncio.TaskGroup,
        finish: Callable[[int, Row, int], None],
    ) -> None:
        self._broker = broker
        self._session = session
        self._folder = config.folder
        self._text_of = FolderTexts(config)
        self._group = group
        self._finish = finish
        self._channel = Channel(broker, DRIVER)
        self._tasks: set[asyncio.Task[None]] = set()
        self._attempts: dict[int, str] = {}
        """The channel of each running block."""
        self._has_lost_event = False
        self.unfinished: dict[int, set[int]] = {}
        """The places of each block's rows that have not come back."""
        for work in (self._channel.deliver(), self._channel.receive(self._handle), self._pass_on_stop()):
            self._start(work)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def forget(self, block: int) -> None:
        if sender := self._attempts.pop(block, None):
            self._broker.close.remote(sender)

    def tell_to_stop(self, *, is_final: bool) -> None:
        for sender in self._attempts.values():
            self._channel.send(sender, None, self._session.stopped_by, is_final)

    @property
    def has_running_blocks(self) -> bool:
        return bool(self._attempts)

    def _start(self, work: Any) -> None:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _pass_on_stop(self) -> None:
        await self._session.stopping.wait()
        self.tell_to_stop(is_final=False)

    def _handle(self, sender: str, number: int | None, name: str, arguments: tuple[Any, ...]) -> None:
        method = getattr(self, f"on_{name}")
        if number is None:
            method(sender, *arguments)
        else:
            self._start(self._answer(sender, number, method, arguments))

    async def _answer(self, sender: str, number: int, method: Any, arguments: tuple[Any, ...]) -> None:
        try:
            self._channel.send(sender, number, await method(sender, *arguments))
        except CallError as error:
            self._channel.send(sender, number, error)

    async def on_begin(self, sender: str, block: int) -> tuple[set[int], bool]:
        """The rows that are still wanted, and whether events are."""
        if block in self._attempts:
            log.warning("A Ray worker was lost; another takes its %d rows", len(self.unfinished[block]))
            self.forget(block)
        if self._session.stopped_by is not None or block not in self.unfinished:
            return set(), False
        self._attempts[block] = sender
        return self.unfinished[block], bool(self._session.observers)

    async def on_end(self, sender: str) -> None:
        """Its answer tells the worker that all its rows have arrived."""

    def on_finish(self, sender: str, block: int, place: int, row: Row, reused: int) -> None:
        if place in self.unfinished.get(block, ()):
            self.unfinished[block].remove(place)
            if error := row["_forge"]["error"]:
                error["message"] = self._session.control.scrub(error["message"])
            self._finish(place, row, reused)

    def on_stop(self, sender: str, cause: CallError) -> None:
        self._session.stop(cause)

    def on_emit(self, sender: str, event: bytes) -> None:
        try:
            heard = pickle.loads(event)
            if heard.type == "value-failed":  # Only the driver knows the keys.
                heard.data["error"]["message"] = self._session.control.scrub(heard.data["error"]["message"])
            self._session.emit(heard)
        except (ImportError, AttributeError) as error:
            if not self._has_lost_event:
                log.warning("an event from a Ray worker holds a class that only the worker has: %s", error)
            self._has_lost_event = True

    def on_result(self, sender: str, step: str, combination: int, error: CallError | None) -> None:
        self._session.control.note_result(step, combination, error)

    async def on_ask(self, sender: str, request: Request, route: Route, how: AskOptions) -> Reply:
        return await self._session.caller.ask(request, route, how)

    async def on_call_app(self, sender: str, request: AppRequest, lineage: Lineage) -> Any:
        return await self._session.caller.call_app(request, lineage)

    async def on_window(self, sender: str, route: Route, how: AskOptions) -> int | None:
        return await self._session.caller.window(route, how)

    async def on_read_image(self, sender: str, name: object) -> Image:
        return await self._session.control.read_image(name, self._folder)

    async def on_read_text(self, sender: str, name: str) -> str:
        return await self._text_of(name)

    async def on_list_tools(self, sender: str, server: str) -> Message:
        return await self._session.control.list_tools(server)

    async def on_call_tool(self, sender: str, server: str, tool: str, arguments: dict[str, Any]) -> Message:
        return await self._session.control.call_tool(server, tool, arguments)

    async def on_stored(
        self, sender: str, work: Work, result: Message | None, how: AskOptions
    ) -> Message | None:
        """The stored result. If there is none, `result` becomes it."""

        async def offered() -> Message:
            if result is None:
                raise _NotStored
            if work.is_step_result:
                return result  # It is the step's value, which no model is told of here.
            return replace(result, content=self._session.control.scrub(result.content))

        with suppress(_NotStored):
            return await self._session.caller.stored(work, offered, how)
        return None
