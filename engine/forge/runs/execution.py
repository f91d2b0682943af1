"""One run from start to finish."""

__lazy_modules__ = ["forge.runs.early_stop"]

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing

from forge.call.cache import ReplyCache
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.core import limits
from forge.core.errors import CallError, ErrorCode, SetupError, UsageError
from forge.core.events import RunEvent
from forge.core.formats import RowFile
from forge.core.summary import NO_INPUT, PhaseResult, Stop, Summary
from forge.results.tally import Tally
from forge.runs.early_stop import EarlyStop
from forge.runs.inputs import input_files
from forge.runs.job import Job
from forge.runs.metrics_export import exposed
from forge.runs.outputs import Destinations, Publisher
from forge.runs.phases import Handover, Interrupted, PhaseOwners, flow_of
from forge.runs.scheduler import LocalScheduler, OrderedLines, RowQueue, Scheduler
from forge.runs.sessions import LocalControl, calls_for, stored_session
from forge.steps.concurrency import RowLimit, RowWindow
from forge.steps.context import Session
from forge.store.batches import BatchTable
from forge.store.history import Counts, Recorder
from forge.store.locks import run_lock
from forge.store.replies import RunKind, Store

log = logging.getLogger("forge")

_GRACE_SECONDS = 3
_SPOOL_BUFFER = 256 * 1024


class Execution:
    def __init__(
        self,
        job: Job,
        to: Destinations,
        *,
        fresh: bool = False,
        batch: bool = False,
        metrics_port: int | None = None,
        echo: Callable[[bytes], object] | None = None,
        host: ModelService | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        """`echo` is given each output line as soon as it is due."""
        if batch and job.options.until_decided:
            raise UsageError("--until-decided cannot go with --batch: each round could take a day")
        self.job = job
        self.phase = job
        """The one that is running, or that ran last."""
        self._to = to
        self._fresh = fresh
        self._batch = batch
        self._metrics_port = metrics_port
        self._echo = echo
        self._host = host
        self._scheduler = scheduler or LocalScheduler()
        self._publisher = Publisher(job, to, input_files(job.input))
        self._started = 0.0
        self._signal: int | None = None
        self._give_up = asyncio.Event()
        self.rows = RowFile(job.scratch / "output.jsonl")
        """That phase's. Once the run has ended, they are without what is hidden."""
        self.tally = Tally(job.pipeline)
        self.scope: CallScope | None = None
        self._early_stop: EarlyStop | None = None
        self._session: Session | None = None
        self._stopping = asyncio.Event()

    async def run(self) -> Summary:
        with Recorder(self._counts, self.job.pipeline.config.settings.scrub) as recorder:
            summary = await self._run(recorder)
            self._publisher.record(recorder, summary)
        return summary

    async def _run(self, recorder: Recorder) -> Summary:
        self._started, job, config = time.monotonic(), self.job, self.job.pipeline.config
        if config.endpoints_from and self._host is None:
            log.info("Using the endpoints of %s", config.endpoints_from)
        async with AsyncExitStack() as stack:
            stack.callback(self._publisher.close)
            if job.options.until_decided:
                self._early_stop = stack.enter_context(closing(EarlyStop(job, self._publisher.baseline)))
            scope = self.scope = calls_for(job.pipeline, self._host)
            service = await stack.enter_async_context(scope.service)
            store = stack.enter_context(closing(Store(config.store_folder, config.path)))
            if not self._scheduler.waits_for_batches and BatchTable(store).has_unfinished_batches():
                raise UsageError("an earlier run left batches, which only a run without --ray can collect")
            holder = "Another run of this pipeline is under way"
            await stack.enter_async_context(
                run_lock(store.file, (store.pipeline, job.lock_key()), holder, self._stopping)
            )
            await stack.enter_async_context(
                exposed(service.stages.metrics, self._metrics_port, self._to.metrics_file)
            )
            owners = stack.enter_context(closing(PhaseOwners(job)))
            replies = self._begin(store, scope, owners)
            if self._host is None:  # A task is no run to look back on.
                recorder.begin(
                    config.store_folder, config.path, job.size, job.marks + ["--fresh"] * self._fresh
                )
            session = self._session = stack.enter_context(
                stored_session(scope, replies, config.plugins, job.may_fail, self._publisher.kept.add_call)
            )
            if self._signal is not None:
                self._stop(session)
            if self._batch or BatchTable(store).has_batches():
                await stack.enter_async_context(self._batches(scope, store, session))
            session.emit(
                RunEvent("run-started", {"rows": job.size, "name": config.path.stem if config.path else ""})
            )
            summary = await self._run_phases(store, scope, session, owners, recorder)
            return self._end(store, session, summary)

    async def _run_phases(
        self, store: Store, scope: CallScope, session: Session, owners: PhaseOwners, recorder: Recorder
    ) -> Summary:
        """Gives the summary of the last that ran. A phase starts only if the one before passed."""
        phases = self.job.phases
        results = [PhaseResult(flow_of(self.job)), *(PhaseResult() for _ in self.job.later)]
        while True:
            await self._run_rows(scope, session)
            if store.failure is not None:
                raise store.failure
            store.flush()
            summary, rows, index = self._summary(scope, session), self.rows, self.phase.binding.phase
            self.rows = self._publisher.end_phase(self.phase, rows, summary)
            if summary.exit_code or self.phase is phases[-1]:
                break
            following = phases[index + 1]
            summary.stop = await self._hand_over(rows, following, session)
            results[index + 1].flow = flow_of(following)
            if summary.stop:
                break
            summary.models = {}  # Spending is the whole run's, and is told once.
            results[index].summary, owners.phase = summary, index + 1
            self.phase, self.tally = following, Tally(following.pipeline)
            self.rows = RowFile(following.scratch / "output.jsonl")
            session.control = LocalControl(scope, following.may_fail)
            recorder.expect(following.size)
        summary.phases = results if self.job.later or self.job.input.reshaping.keys else []
        return summary

    async def _hand_over(self, rows: RowFile, following: Job, session: Session) -> Stop | None:
        is_left = threading.Event()  # The thread outlives a run that is cancelled.
        handover = Handover(self.phase, rows, following, lambda: is_left.is_set() or bool(session.stopped_by))
        try:
            await asyncio.to_thread(handover.run)
        except UsageError as error:
            return Stop(NO_INPUT, f"phase {following.binding.phase + 1}: {error}", 3)
        except Interrupted:
            pass
        finally:
            is_left.set()
        return self._stop_for(session.stopped_by)

    def _begin(self, store: Store, scope: CallScope, owners: PhaseOwners) -> ReplyCache:
        kind = RunKind(self.job.name(), self._fresh, self._to.baseline is not None)
        store.begin_run(kind)
        return ReplyCache(store, kind, scope.service.servers.weights, owners)

    def _batches(self, scope: CallScope, store: Store, session: Session) -> AbstractAsyncContextManager[None]:
        from forge.call.batches import BatchTransport

        if self._batch:
            steps = (each for phase in self.job.pipeline.phases for each in phase.variants[0].steps.items())
            for name, step in steps:
                if any(asker.request.purpose for asker, _ in step.askers):
                    log.info(
                        "%s: embedding and reranking go live, at the full price, even with --batch.", name
                    )
            rows, room = limits.BATCH_WINDOW_ROWS, limits.BATCH_WINDOW_BYTES
            session.limit = RowLimit(rows - 1, room, call_bytes=limits.BATCH_CALL_BYTES)
            session.window = RowWindow(room, first=rows)
        return BatchTransport(scope, store, submits=self._batch, fresh=self._fresh).open(session.stopping)

    async def _run_rows(self, scope: CallScope, session: Session) -> None:
        echo = self._echo if self.phase is self.job.phases[-1] else None
        try:
            with self.rows.path.open("wb", buffering=_SPOOL_BUFFER) as spool:

                def write(line: bytes) -> None:
                    spool.write(line)
                    if echo is not None:
                        echo(line)

                with closing(OrderedLines(write)) as lines:
                    await self._feed(lines, scope, session)
        except OSError as error:
            raise SetupError(f"cannot write the rows: {error.strerror or error}") from None

    async def _feed(self, lines: OrderedLines, scope: CallScope, session: Session) -> None:
        early = self._early_stop
        rounds = early.rounds() if early else None
        queue = RowQueue(
            self.phase, scope, session, [self.tally, early or lines], rounds, self._publisher.kept
        )
        await queue.run(self._scheduler, self._give_up)
        if early:
            # Only now is it known which rows come out, and so what their places are.
            tally = Tally(self.job.pipeline)
            for place, row in enumerate(early.rows()):
                tally.add(place, row)
                lines.add(place, row)
            self.tally = tally

    def _end(self, store: Store, session: Session, summary: Summary) -> Summary:
        early = self._early_stop
        self._publisher.publish(self.rows, summary, early.amend if early else None)
        if self._echo and self._publisher.shard_writer:
            self._echo(self._publisher.shard_writer.line)
        if not summary.can_carry_on:
            is_part = self.job.share is not None or (early is not None and early.has_stopped)
            store.finish_run(whole_input=self.job.checked_input.is_whole and not is_part)
        session.emit(RunEvent("run-completed", {"summary": summary}))
        return summary

    def interrupt(self, signal: int) -> None:
        """The first signal gives calls in flight a moment to finish; the second does not."""
        if self._signal is not None:
            self._give_up.set()
        self._signal = self._signal or signal
        self._stopping.set()
        if self._session is not None:
            self._stop(self._session)

    def _stop(self, session: Session) -> None:
        session.stop(CallError(ErrorCode.ABORTED, "interrupted"))
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._give_up.set)
        if self.scope and (in_flight := self.scope.in_flight) and not self._give_up.is_set():
            log.info("Stopping. %d calls in flight have %d s to finish.", in_flight, _GRACE_SECONDS)

    def _counts(self) -> Counts:
        """Called from the recorder's thread."""
        counts = Counts(self.tally.done, self.tally.failed)
        if self.scope is not None:
            counts.add_spending(self.scope.usage.models, self.scope.usage.reused)
        return counts

    def _summary(self, scope: CallScope, session: Session) -> Summary:
        summary = self.tally.summary()
        summary.models = dict(sorted(scope.usage.models.items()))
        summary.reused, summary.seconds = scope.usage.reused, time.monotonic() - self._started
        given_up = next(iter(scope.given_up.values()), None) if summary.pending else None
        summary.stop = self._stop_for(session.stopped_by or given_up)
        return summary

    def _stop_for(self, cause: CallError | None) -> Stop | None:
        if cause is None:
            return None
        exit_code = 128 + self._signal if self._signal else 4 if cause.code is ErrorCode.BUDGET else 3
        return Stop(cause.code.value, cause.message, exit_code)
