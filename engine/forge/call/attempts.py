"""The one attempt loop: discovery, pre-flight, semaphore, autoload, budget, send; on failure, fallback."""

import asyncio
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from forge.call.batching import Batches, BatchGone, BatchSlot
from forge.call.dispatcher import Dispatcher
from forge.call.exchange import Exchange, Listener
from forge.call.journey import Journey, RunStopped
from forge.call.lanes import Itinerary, Lane
from forge.call.transcript import guarded
from forge.core.chat import Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.events import StreamEvent
from forge.core.servers import HttpRequest, Target
from forge.core.stages import Attempt, Decision, Slot

_MOST_ADAPTATIONS = 12


class Policy(Struct):
    """What the caller wants of one call."""

    max_outage: float
    listen: Callable[[Target], Listener | None] | None = None
    """Gives the listener for each attempt's events."""
    is_committed: Callable[[], bool] = bool
    """Whether content has gone out, after which no other attempt may answer."""
    keep: Callable[[Reply, Target], None] | None = None
    """Given the reply before its slot passes on, so that a kill loses only calls in flight."""
    failed_before: Callable[[], bool] = bool
    key: bytes = b""
    """Its key in the store. Only a call that has one can go by batch."""
    row: int | None = None


class Call:
    """One request, sent until it is answered or its journey ends."""

    def __init__(
        self, dispatcher: Dispatcher, request: Request, itinerary: Itinerary, policy: Policy
    ) -> None:
        self._dispatcher = dispatcher
        self._stages = dispatcher.stages
        self._request = request
        self._settings = itinerary.settings
        self._policy = policy
        self.journey = Journey(itinerary, dispatcher.breakers, policy.failed_before, policy.row)
        self._arrival = next(dispatcher.arrivals)
        self._is_probe = False
        self._backoff = 0.0
        self._adaptations = 0
        self._attempt: Attempt | None = None
        self._was_alone = True
        """No other call to that model and endpoint was in flight during the latest send."""
        self._listener_fault: Exception | None = None
        self._batches = dispatcher.batches if policy.key else None

    async def reply(self) -> Reply:
        if self._batches is not None:
            # An earlier run may have left it in a batch further down the chain.
            for lane in self.journey.every_lane():
                is_held = self._batches.holds(self._policy.key, lane.endpoint, lane.model)
                if is_held and (reply := await self._try([lane])) is not None:
                    return reply
        while True:
            lanes = self.journey.choose()
            if not lanes:
                await self.journey.wait(self._policy.max_outage)
                continue
            breaker = lanes[0].breaker
            self._is_probe, breaker.probe_is_due = breaker.probe_is_due, False
            self._backoff = 0
            try:
                if (reply := await self._try(lanes)) is not None:
                    return reply
            finally:
                if self._is_probe:
                    breaker.end_probe()
            if self._backoff:
                await asyncio.sleep(self._backoff)

    async def _try(self, lanes: list[Lane]) -> Reply | None:
        """One attempt on whichever of `lanes` has room first. None if the call is to go on."""
        dispatcher, stages = self._dispatcher, self._stages
        changes = dispatcher.breakers.changes
        admitted: list[Lane] = []
        targets: list[Target] = []
        refusals: list[tuple[Lane, CallError]] = []
        for lane in lanes:
            try:
                targets.append(await self._admit(lane))
                admitted.append(lane)
            except CallError as error:
                refusals.append((lane, error))
        for lane, refusal in refusals:
            # A request that does not suit one member of a pool may suit another.
            if not targets or stages.fallback.decide(refusal) not in (Decision.OVERFLOW, Decision.FAIL):
                self._failed(lane, refusal, sent=False)
        if not targets:
            return None
        if self._batches is not None and (target := self._batches.choose(self._policy.key, targets)):
            lane, self._backoff, self._attempt = admitted[targets.index(target)], 0, None
            if self._is_probe:
                lane.breaker.succeeded()  # It was reached, and the rest cannot wait hours for more proof.
            return await self._use(BatchSlot(target), lane, self._batches)

        stages.metrics.queued(targets[0].model, 1)
        dispatcher.waiting += 1
        try:
            slot = await stages.semaphore.acquire(self._request, targets, self._arrival)
        finally:
            dispatcher.waiting -= 1
            stages.metrics.queued(targets[0].model, -1)
        self._backoff, self._attempt = 0, None
        try:
            has_news = changes != dispatcher.breakers.changes
            if has_news and not self._is_probe and self.journey.choose() != lanes:
                return None  # An endpoint went or came back while this call queued.
            return await self._use(slot, admitted[targets.index(slot.target)])
        finally:
            stages.release(slot, self._attempt)

    async def _admit(self, lane: Lane) -> Target:
        target = lane.target(*await self._dispatcher.servers.reach(lane.endpoint))
        await self._stages.preflight.check(self._request, target)
        if self._batches is not None:
            await self._batches.discover(target)
        return target

    async def _use(self, slot: Slot, lane: Lane, batches: Batches | None = None) -> Reply | None:
        dispatcher, request = self._dispatcher, self._request
        try:
            self._check_not_halted()
            # What was discovered before the wait in the queue may be long out of date.
            target = lane.target(*await dispatcher.servers.reach(lane.endpoint))
            if await self._stages.autoload.ensure_loaded(target):
                dispatcher.servers.forget(lane.endpoint)
                target = await self._admit(lane)
            elif target.info is not slot.target.info and target.info != slot.target.info:
                await self._stages.preflight.check(request, target)
            if target.settings.transcript_guard:
                request = guarded(request)
            if slot.shared_prefix:
                request = replace(request, shared_prefix=slot.shared_prefix)
            sent = self._stages.dialect(target.api).build(request, target)
        except CallError as error:
            self._failed(lane, error, sent=False)
            return None
        reply = await self._send(request, sent, lane, batches.priced(target) if batches else target, batches)
        if isinstance(reply, Reply):
            lane.breaker.succeeded()
            self._keep(reply, lane, target)
        if self._attempt is not None:
            self._stages.metrics.attempted(self._attempt)
        if self._listener_fault is not None:
            raise self._listener_fault
        if isinstance(reply, CallError):
            if self._policy.is_committed():
                if self._stages.fallback.decide(reply) is Decision.RETRY:
                    lane.breaker.failed(reply)
                raise reply
            if not (isinstance(reply, BatchGone) or self._has_adapted(reply, sent, request, target)):
                self._failed(lane, reply, sent=True, batched=batches is not None)
            return None
        return reply

    async def _send(
        self, request: Request, sent: HttpRequest, lane: Lane, target: Target, batches: Batches | None
    ) -> Reply | CallError:
        dispatcher, budget, breaker = self._dispatcher, self._dispatcher.budget, lane.breaker
        reserved = await budget.reserve(request, target) if budget else None
        live = batches is None  # A run that stops does not wait for a batch.
        dispatcher.in_flight += live
        breaker.in_flight += 1
        breaker.sent += 1
        number, began_alone = breaker.sent, breaker.in_flight == 1
        try:
            self._check_not_halted()
            exchange = Exchange(
                self._stages.dialect(target.api),
                sent,
                self.journey.with_timeouts(lane, target),
                self._listener(target),
                breaker.arming,
            )
            error = None
            try:
                reply = await exchange.run(dispatcher.http, self._settings, batches, self._policy.key)
                self._stages.verify(request, target, reply)
            except RunStopped:
                raise
            except CallError as failure:
                error = self._scrubbed(failure)
            self._attempt = exchange.attempt(breaker.arming.loop.time(), error)
            self._was_alone = began_alone and breaker.sent == number
            dispatcher.ledger.add(self._attempt)
            return error or reply
        finally:
            dispatcher.in_flight -= live
            breaker.in_flight -= 1
            if budget and reserved:
                budget.settle(reserved, self._attempt)

    def _listener(self, target: Target) -> Listener | None:
        """If the reply is to be kept, a fault of its listener is held back until it has been."""
        listener = self._policy.listen(target) if self._policy.listen else None
        if listener is None or self._policy.keep is None:
            return listener

        async def listen(events: list[StreamEvent]) -> None:
            try:
                if self._listener_fault is None:
                    await listener(events)
            except Exception as fault:
                self._listener_fault = fault

        return listen

    def _keep(self, reply: Reply, lane: Lane, target: Target) -> None:
        fallback = None
        if passed_over := self.journey.passed_over(lane):
            first, reason = passed_over
            same_model = first.model == reply.model
            source, to = (first.endpoint.id, reply.endpoint) if same_model else (first.model, reply.model)
            reply.fallback_from, fallback = source, (source, to, reason)
        if self._policy.keep is not None:
            self._policy.keep(reply, target)
        if fallback:
            self._stages.metrics.fell_back(*fallback)

    def _has_adapted(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> bool:
        if error.code is not ErrorCode.INVALID_REQUEST or self._adaptations >= _MOST_ADAPTATIONS:
            return False
        self._adaptations += 1
        dialect = self._stages.dialect(target.api)
        dialect.learn(error, sent, request, target)
        return dialect.build(request, target).body != sent.body

    def _failed(self, lane: Lane, error: CallError, *, sent: bool, batched: bool = False) -> None:
        if error.code is ErrorCode.ABORTED:
            raise error
        if not sent and (lane.is_expected or error.code is not ErrorCode.MODEL_NOT_FOUND):
            self._stages.metrics.refused(lane.model, error)
        decision = self._stages.fallback.decide(error)
        backoff = self.journey.failed(
            lane,
            self._scrubbed(error),
            decision,
            probe=self._is_probe,
            sent=sent,
            batched=batched,
            alone=self._was_alone,
        )
        self._backoff = max(self._backoff, backoff)

    def _scrubbed(self, error: CallError) -> CallError:
        error.message = self._settings.scrub(error.message)
        error.args = (error.code, error.message)
        return error

    def _check_not_halted(self) -> None:
        if self._dispatcher.is_halted:
            raise CallError(ErrorCode.ABORTED, "the run stopped first")
