"""The driver: keeps a worker on each of the cluster's CPUs, and hands them blocks of rows."""

import asyncio
import logging
import math
import pickle
from collections import Counter, deque
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from typing import Any

import ray
from msgspec import Struct, json
from ray.exceptions import RayError, RayTaskError

from forge.call.cache import ReplyCache
from forge.call.caller import StoredCaller
from forge.core import limits
from forge.core.errors import CallError, ErrorCode, Problem, SetupError, UsageError
from forge.core.formats import Row
from forge.runs.ray.access import KeylessSettings
from forge.runs.ray.calls import CallService, CallSetup, SharedCalls
from forge.runs.ray.leases import Ledger, Limit, Name, limits_of
from forge.runs.ray.node_servers import NodeServers
from forge.runs.ray.nodes import actor_class, cluster_cpus, nodes_with_cpus, on_node
from forge.runs.ray.reports import Inbox
from forge.runs.ray.services import DriverService
from forge.runs.ray.setup import WorkerSetup
from forge.runs.ray.worker import Item, Worker, fault_of_node
from forge.runs.scheduler import RowQueue
from forge.runs.sessions import rows_under_way
from forge.steps.prompt import PromptStep, ReadStep

log = logging.getLogger("forge")

_MOST_ROWS, _MOST_ROWS_WITH_FILES, _MOST_BYTES = 256, 16, 2 * limits.MB
_BLOCKS_PER_CPU = 4
"""A small job is cut this finely, so that no worker is left alone with a long last block."""
_BLOCKS_AHEAD = 3
"""How much a worker that makes its own calls may have left when it gets more, so that it never runs dry."""
_RETRIES = 5
_SECONDS_FOR_LAST_ROWS = 5
_SECONDS_BETWEEN_COUNTS = 5


class RayScheduler:
    waits_for_batches = False

    def __init__(self, keyless: KeylessSettings | None) -> None:
        """With `keyless`, workers make the calls. Raises UsageError if a node lacks what that needs."""
        self._keyless = keyless
        self._limits: dict[Name, Limit] | None = None
        self._ledgers: dict[Name, Ledger] = {}
        """They last through all the phases."""
        if keyless is not None:
            _check_nodes(keyless)

    async def run(self, queue: RowQueue) -> None:
        await _Driver(queue, self._calling(queue, self._keyless) if self._keyless else None).run()

    def _calling(self, queue: RowQueue, keyless: KeylessSettings) -> _Calling:
        pipeline, caller = queue.job.pipeline, queue.session.caller
        assert isinstance(caller, StoredCaller) and isinstance(caller.cache, ReplyCache)
        cache = caller.cache
        if self._limits is None:
            self._limits = limits_of(queue.scope.settings, pipeline.ceilings)
            self._ledgers = {name: Ledger(limit) for name, limit in self._limits.items()}
        store, stages = cache.store, pipeline.config.stages
        del stages["metrics"]
        setup = CallSetup(
            keyless, stages, self._limits, store.run, store.own_faults(), store.has_version_1_replies()
        )
        return _Calling(ray.put(setup), SharedCalls(queue.scope, cache, self._ledgers, queue.kept))


def _check_nodes(keyless: KeylessSettings) -> None:
    check: Any = ray.remote(num_cpus=0)(fault_of_node)
    nodes = nodes_with_cpus()
    answers = [check.options(scheduling_strategy=on_node(node)).remote(keyless) for node in nodes]
    faults: dict[str, list[str]] = {}
    for address, answer in zip(nodes.values(), answers, strict=True):
        with suppress(RayError):  # A worker checks again when it starts.
            if fault := ray.get(answer):
                faults.setdefault(fault, []).append(address)
    hint = "Workers read keys from the environment in which `ray start` ran. The .env is not sent."
    if faults:
        raise UsageError(
            *(
                Problem(
                    f"--worker-calls: on {len(at)} of {len(nodes)} nodes, such as {at[0]}: {fault}", hint=hint
                )
                for fault, at in faults.items()
            )
        )


class _Calling(Struct):
    setup: Any
    """A CallSetup in the object store."""
    shared: SharedCalls


class _WorkerState(Struct, eq=False):
    """A worker that has started."""

    actor: Any
    rows: dict[int, Item] = {}
    """Those that it was given and that have not come back, by place."""
    low_mark: int = 0
    """With no more rows than this, it gets another block."""
    steps_given_up: int = 0


class _Driver:
    def __init__(self, queue: RowQueue, calling: _Calling | None) -> None:
        self._queue = queue
        self._job = queue.job
        self._session = queue.session
        self._calling = calling
        self._cpus = 1
        self._setup = ray.put(WorkerSetup.of(queue.job))
        self._actor = actor_class(Worker, cpus=1)
        self._service = DriverService(queue.session, queue.job.pipeline.config, self._finish)
        self._actors: set[Any] = set()
        """With those that still wait for a CPU."""
        self._workers: list[_WorkerState] = []
        self._worker_of: dict[int, _WorkerState] = {}
        self._next_blocks: deque[list[Item]] = deque()
        self._losses = Counter[int]()
        """How often each row's worker was lost."""
        self._failed_starts = 0
        self._is_ending = False
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        for spec in filter(None, (each.runtime for each in queue.scope.settings.endpoints)):
            queue.scope.service.servers.on_cluster.setdefault(spec, NodeServers(spec))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                work = self._start(self._work())
                try:
                    await asyncio.wait([work])
                except asyncio.CancelledError:
                    if self._session.stopped_by is None:
                        raise
                    await asyncio.wait([work])  # The workers have rows and replies to hand in.
                for task in self._tasks:
                    task.cancel()
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            if isinstance(first, RayError):
                raise SetupError(f"Ray failed: {first}") from None
            raise first from None
        finally:
            for actor in self._actors:
                ray.kill(actor)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _work(self) -> None:
        if not cluster_cpus():
            log.warning("The Ray cluster has no CPUs yet; waiting for a worker")
        self._add_workers()
        watching = self._start(self._watch_cluster())
        stopping = self._start(self._pass_on_stop())
        await self._run_rounds()
        watching.cancel()
        self._is_ending = True
        if self._session.stopped_by is not None:
            give_up = self._start(self._queue.give_up.wait())
            await asyncio.wait([stopping, give_up], return_when=asyncio.FIRST_COMPLETED)
        await self._end_workers()

    async def _watch_cluster(self) -> None:
        """Nodes may join at any time."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_COUNTS)
            self._add_workers()

    def _add_workers(self) -> None:
        self._cpus = max(1, min(cluster_cpus(), self._job.size))
        for _ in range(self._cpus - len(self._actors)):
            self._actors.add(actor := self._actor.remote())
            self._start(self._work_with(actor))

    async def _work_with(self, actor: Any) -> None:
        worker, calling, is_observed = _WorkerState(actor), self._calling, bool(self._session.observers)
        try:
            fault = await actor.start.remote(self._setup, calling and calling.setup, self._cpus, is_observed)
            if isinstance(fault, CallError):
                self._session.stop(fault)
            elif fault is not None:
                raise fault
            elif self._session.stopped_by is None and not self._is_ending:
                await self._take_reports(worker)
        except RayTaskError:
            raise
        except RayError as error:
            self._actors.remove(actor)
            self._note_loss(worker, error)
            if self._session.stopped_by is None and not self._is_ending:
                self._add_workers()

    async def _take_reports(self, worker: _WorkerState) -> None:
        actor, given_up, is_last = worker.actor, self._queue.scope.given_up, False
        calls = self._calling and CallService(self._calling.shared, actor.grant.remote)
        inbox = Inbox([self._service, calls], actor.answer.remote, self._start)
        answers: bytes | None = None
        self._workers.append(worker)
        self._failed_starts = 0
        try:
            while not is_last:
                self._changed.set()
                report, is_last = await actor.report.remote(answers)
                answers = inbox.take(report)
                if calls and len(given_up) > worker.steps_given_up:
                    worker.steps_given_up = len(given_up)
                    actor.give_up.remote(given_up)
        finally:
            self._workers.remove(worker)
            self._changed.set()
            if calls:
                calls.close()

    def _finish(self, place: int, row: Row, reused: int) -> None:
        del self._worker_of.pop(place).rows[place]
        self._queue.finish(place, row, reused)

    def _note_loss(self, worker: _WorkerState, error: RayError) -> None:
        if not (rows := list(worker.rows.values())):
            self._failed_starts += not self._workers
            if self._failed_starts > _RETRIES:
                self._session.stop(CallError(ErrorCode.ABORTED, f"Ray cannot start a worker: {error}"))
            return
        self._losses.update(worker.rows.keys())
        if max(self._losses[place] for place in worker.rows) > _RETRIES:
            numbers = f"rows {rows[0][1]} to {rows[-1][1]}"
            self._session.stop(CallError(ErrorCode.ABORTED, f"Ray gave up on {numbers}: {error}"))
        elif self._session.stopped_by is None:
            log.warning("A Ray worker was lost; another takes its %d rows", len(rows))
            self._next_blocks.appendleft(rows)
            self._changed.set()

    async def _run_rounds(self) -> None:
        while self._session.stopped_by is None and self._queue.next_round():
            blocks = self._blocks()
            while self._session.stopped_by is None and (self._has_block(blocks) or self._worker_of):
                worker = min(self._workers, key=lambda each: len(each.rows) - each.low_mark, default=None)
                if worker and len(worker.rows) <= worker.low_mark and self._next_blocks:
                    self._give(worker, self._next_blocks.popleft())
                else:
                    self._changed.clear()
                    await self._changed.wait()

    def _has_block(self, blocks: Iterator[list[Item]]) -> bool:
        if not self._next_blocks and (block := next(blocks, None)):
            self._next_blocks.append(block)
        return bool(self._next_blocks)

    def _give(self, worker: _WorkerState, block: list[Item]) -> None:
        for item in block:
            worker.rows[item[0]] = item
            self._worker_of[item[0]] = worker
        if self._calling is not None:
            to_fill_slots = rows_under_way(self._queue.scope) // (self._cpus * _MOST_ROWS) - 1
            worker.low_mark = len(block) * max(_BLOCKS_AHEAD, to_fill_slots)
        worker.actor.run.remote(pickle.dumps(block), self._cpus)

    def _blocks(self) -> Iterator[list[Item]]:
        actions = [node.action for node in self._job.graphs[0].nodes]
        has_files = any(
            isinstance(each, ReadStep) or (isinstance(each, PromptStep) and each.images) for each in actions
        )
        most = min(
            _MOST_ROWS_WITH_FILES if has_files else _MOST_ROWS,
            math.ceil(self._queue.round_size / (_BLOCKS_PER_CPU * self._cpus)),
        )
        while True:
            block: list[Item] = []
            size = 0
            for item in self._queue.items:
                self._queue.start(item)  # Pending, unless it comes back.
                block.append((item.place, item.number, item.row, item.graph.index, item.marks))
                size += len(json.encode(item.row))
                if len(block) >= most or size >= _MOST_BYTES:
                    break
            if not block:
                return
            yield block

    async def _pass_on_stop(self) -> None:
        """Ends when no worker has a call in flight."""
        await self._session.stopping.wait()
        stops = [worker.actor.stop.remote(self._session.stopped_by) for worker in self._workers]
        self._changed.set()
        await asyncio.gather(*stops, return_exceptions=True)
        await self._queue.scope.drain()

    async def _end_workers(self) -> None:
        for worker in self._workers:
            worker.actor.end.remote()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_LAST_ROWS):
                while self._workers:
                    self._changed.clear()
                    await self._changed.wait()
