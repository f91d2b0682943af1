"""Hands blocks of rows to Ray, which places them and runs again those whose worker died."""

import asyncio
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from msgspec import json
from ray.exceptions import RayError, RayTaskError

from forge.cluster.parcel import Parcel
from forge.cluster.post import PostOffice, actor_on
from forge.cluster.runtimes import NodeServers
from forge.cluster.service import DriverService
from forge.cluster.worker import Item, run_block
from forge.core import limits
from forge.core.errors import CallError, ErrorCode, SetupError
from forge.runs.scheduler import RowQueue
from forge.steps.crew import Window, share
from forge.steps.prompt import PromptStep

log = logging.getLogger("forge")

_MOST_ROWS, _MOST_ROWS_WITH_IMAGES, _MOST_BYTES = 256, 16, 2 * limits.MB
_BLOCKS_PER_CPU = 4
"""A small job is cut this finely, so that no worker is left alone with a long last block."""
_RETRIES = 5
_SECONDS_FOR_LAST_ROWS = 5


class RayScheduler:
    waits_for_batches = False

    async def run(self, queue: RowQueue) -> None:
        await _RayRun(queue).run()


class _RayRun:
    def __init__(self, queue: RowQueue) -> None:
        self._queue = queue
        self._job = queue.job
        self._session = queue.session
        resources: Any = ray.cluster_resources
        self._cpus = max(1, int(resources().get("CPU", 0)))
        self._parcel = ray.put(Parcel.of(queue.job))
        self._office = actor_on(ray.get_runtime_context().get_node_id(), PostOffice)
        self._task: Any = ray.remote(num_cpus=1, max_retries=_RETRIES)(run_block)
        queue.scope.service.servers.make_embedded = NodeServers
        if "CPU" not in resources():
            log.warning("The Ray cluster has no CPUs yet; waiting for a worker")

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                folder = self._job.pipeline.config.folder
                service = DriverService(self._office, self._session, folder, group, self._queue.finish)
                # Twice as many blocks as run, so that a worker never waits for its next.
                window = Window(2 * self._cpus - 1)
                blocks = group.create_task(share(self._blocks(), partial(self._run_block, service), window))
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
        has_images = any(isinstance(each, PromptStep) and each.images for each in actions)
        most = min(
            _MOST_ROWS_WITH_IMAGES if has_images else _MOST_ROWS,
            math.ceil(self._job.size / (_BLOCKS_PER_CPU * self._cpus)),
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
            if fault := await self._task.remote(self._office, [self._parcel], block, items):
                raise SetupError(f"a Ray worker cannot set the pipeline up: {fault}")
        except RayTaskError:
            raise
        except RayError as error:
            rows = f"rows {items[0].number} to {items[-1].number}"
            self._session.stop(CallError(ErrorCode.ABORTED, f"Ray gave up on {rows}: {error}"))
        finally:
            service.forget(block)
            del service.unfinished[block]
