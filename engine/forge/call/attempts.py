"""The attempt loop: discovery, pre-flight, a slot, autoload, budget, send, store; on failure, fallback."""

import asyncio
from typing import TYPE_CHECKING

from msgspec.structs import replace

from forge.call.markers import guarded
from forge.call.reader import ReplyReader
from forge.call.routing import Backend, RetryState
from forge.call.transport import BatchGone, Call, Transport
from forge.core.calls import Lineage, Listener, RunStopped
from forge.core.chat import Reply, Request, Usage
from forge.core.errors import CallError, ErrorCode
from forge.core.events import RunEvent, StreamEvent
from forge.core.servers import HttpRequest, Target
from forge.core.stages import Attempt, Decision, Slot

if TYPE_CHECKING:
    from forge.call.scope import CallScope

_MOST_ADAPTATIONS = 12
_SECONDS_A_LISTING_HOLDS = 1


class AttemptLoop:
    """Sends one request until it is answered, or nobody is left to ask."""

    def __init__(self, scope: CallScope, call: Call) -> None:
        self._scope = scope
        self._service = scope.service
        self._stages = scope.service.stages
        self._call = call
        self._batches = scope.batches if call.miss and call.request.purpose is None else None
        self._lineage = lineage = call.miss.how.lineage if call.miss else None
        row = lineage.row if lineage else None
        self.retries = RetryState(call.route, call.miss.failed_before if call.miss else bool, row)
        self._is_probe = False
        self._clock = asyncio.get_running_loop().time
        self._backoff = self._checked_at = 0.0
        self._adaptations = 0
        self._attempt: Attempt | None = None
        """The latest send, once it has ended."""
        self._was_alone = True
        """No other call to that model and endpoint was in flight during the latest send."""
        self._listener_fault: Exception | None = None

    async def reply(self) -> Reply:
        call = self._call
        try:
            if self._batches is not None:
                # An earlier run may have left it in a batch further down the chain.
                for backend in call.route.every_backend():
                    if (
                        self._batches.holds(call, backend)
                        and (reply := await self._try([backend])) is not None
                    ):
                        return reply
            while True:
                if self._scope.given_up:
                    self._check_still_wanted()
                backends = self.retries.choose()
                if not backends:
                    await self.retries.wait(call.route.settings.max_outage if call.miss else 0)
                    continue
                breaker = backends[0].breaker
                self._is_probe, breaker.probe_is_due = breaker.probe_is_due, False
                self._backoff = 0
                try:
                    if (reply := await self._try(backends)) is not None:
                        return reply
                finally:
                    if self._is_probe:
                        breaker.end_probe()
                if self._backoff:
                    await asyncio.sleep(self._backoff)
        except CallError:
            if call.miss and self.retries.may_be_to_blame:
                call.miss.note_own_fault()
            raise

    async def _try(self, backends: list[Backend]) -> Reply | None:
        """One attempt on whichever of `backends` has room first. None if the call is to go on."""
        changes, self._checked_at = self._service.breakers.changes, self._clock()
        admitted: list[Backend] = []
        targets: list[Target] = []
        refusals: list[tuple[Backend, CallError]] = []
        for backend in backends:
            try:
                targets.append(await self._check(backend))
                admitted.append(backend)
            except CallError as error:
                refusals.append((backend, error))
        for backend, refusal in refusals:
            # A request that does not suit one member of a pool may suit another.
            if not targets or self._stages.fallback.decide(refusal) not in (Decision.OVERFLOW, Decision.FAIL):
                self._failed(backend, refusal, sent=False)
        if not targets:
            return None
        self._backoff, self._attempt = 0, None
        if self._batches is not None and (slot := await self._batches.admit(self._call, targets)):
            backend = admitted[targets.index(slot.target)]
            if self._is_probe:
                backend.breaker.succeeded()  # It was reached, and the rest cannot wait hours for more proof.
            return await self._use(slot, backend, self._batches)
        live = self._service.live_transport
        self._scope.queued += 1
        try:
            slot = await live.admit(self._call, targets)
        finally:
            self._scope.queued -= 1
        self._call.on_first_token = getattr(slot, "first_token", None)
        try:
            has_changed = changes != self._service.breakers.changes
            if has_changed and not self._is_probe and self.retries.choose() != backends:
                return None  # An endpoint went or came back while this call queued.
            return await self._use(slot, admitted[targets.index(slot.target)], live)
        finally:
            self._stages.release(slot, self._attempt)

    async def _check(self, backend: Backend) -> Target:
        """Discovery and pre-flight."""
        if backend.endpoint.runtime is not None and self._call.request.purpose is None:
            self._service.servers.embedded(backend.endpoint.runtime).check_can_chat()
        target = backend.target(*await self._service.servers.reach(backend.endpoint))
        await self._stages.preflight.check(self._call.request, target)
        if self._batches is not None:
            await self._batches.discover(target)
        return target

    async def _use(self, slot: Slot, backend: Backend, transport: Transport) -> Reply | None:
        """Loads the model, sends, stores the reply and only then reports. None if the call is to go on."""
        servers, request = self._service.servers, self._call.request
        self._check_still_wanted()
        target = slot.target
        checked = target.info
        try:
            # During the wait in the queue, models may have been swapped, or an embedded server restarted.
            may_change = target.server.loads_on_demand or target.endpoint.runtime
            if may_change or self._clock() - self._checked_at > _SECONDS_A_LISTING_HOLDS:
                target = backend.target(*await servers.reach(backend.endpoint))
            if await self._stages.autoload.ensure_loaded(target):
                servers.forget(backend.endpoint)
                target = await self._check(backend)
            elif target.info is not checked and target.info != checked:
                await self._stages.preflight.check(request, target)
            if target.settings.transcript_guard and request.purpose is None:
                request = guarded(request)
            if request.purpose == "rerank" and target.endpoint.runtime is not None:
                request = servers.runtime(target.endpoint.runtime).as_its_model_needs(request)
            if slot.shared_prefix:
                request = replace(request, shared_prefix=slot.shared_prefix)
            if self._call.miss is None and len(request.messages) > 2:
                request = replace(request, is_conversation=True)
            sent = self._stages.build(request, target)
        except CallError as error:
            self._failed(backend, error, sent=False)
            return None
        reply = await self._send(request, sent, backend, target, transport)
        if isinstance(reply, CallError) and self._takes_as_answer(reply):
            reply = Reply(
                reply.message, "refusal", Usage(0, 0), model=target.model, endpoint=target.endpoint.id
            )
        if isinstance(reply, Reply):
            backend.breaker.succeeded()
            reply.is_worded = bool(sent.messages) and sent.messages != request.messages
            self._keep(reply, backend, target)
        if self._attempt is not None:
            self._stages.metrics.attempted(self._attempt)
            miss, service = self._call.miss, self._service
            if emit := miss.emit if miss else service.trace if service.tracers else None:
                lineage, answer = self._lineage, reply if isinstance(reply, Reply) else None
                emit(event_of(self._attempt, lineage, request, answer, batched=transport is self._batches))
        if self._listener_fault is not None:
            raise self._listener_fault
        if isinstance(reply, CallError):
            if self._call.is_committed():
                is_servers = reply.code is not ErrorCode.INVALID_OUTPUT
                if is_servers and self._stages.fallback.decide(reply) is Decision.RETRY:
                    backend.breaker.failed(reply)
                raise reply
            if not (isinstance(reply, BatchGone) or self._has_adapted(reply, sent, request, target)):
                self._failed(backend, reply, sent=True, batched=transport is self._batches)
            return None
        return reply

    async def _send(
        self, request: Request, sent: HttpRequest, backend: Backend, target: Target, transport: Transport
    ) -> Reply | CallError:
        scope, budget, breaker = self._scope, self._scope.budget, backend.breaker
        is_live = transport is not self._batches  # A run that stops does not wait for a batch.
        share = 1 if self._batches is None or is_live else self._batches.price_share(target)
        if share != 1 and (usual := target.settings.price):
            target = replace(target, settings=replace(target.settings, price=usual.times(share)))
        reserved = await budget.reserve(request, target) if budget else None
        try:
            self._check_still_wanted()
        except CallError:
            if budget and reserved:
                budget.refund(reserved)
            raise
        scope.in_flight += is_live
        breaker.in_flight += 1
        breaker.sent += 1
        number, began_alone, clock = breaker.sent, breaker.in_flight == 1, self._clock
        try:
            target = self.retries.with_timeouts(backend, target)
            dialect, settings = self._stages.dialect(target.api), self._call.route.settings
            hinted = target if sent.hint is None else replace(target, hint=sent.hint)
            reader = ReplyReader(dialect, hinted, settings, self._listener(target), request)
            started, error = clock(), None
            try:
                await transport.send(self._call, sent, target, backend, reader)
                reply = reader.reply()
                reply.price_share = share
                self._stages.verify(request, target, reply)
            except RunStopped:
                raise
            except CallError as failure:
                error = self._scrubbed(failure)
            usage, price = reader.builder.usage, target.settings.price
            cost = price.of(usage) if price and usage else None
            self._attempt = Attempt(target, clock() - started, reader.first_token, usage, cost, error)
            self._was_alone = began_alone and breaker.sent == number
            scope.usage.add(self._attempt)
            return error or reply
        finally:
            scope.in_flight -= is_live
            breaker.in_flight -= 1
            if budget and reserved:
                budget.settle(reserved, self._attempt)

    def _takes_as_answer(self, error: CallError) -> bool:
        """A provider's filter may refuse a prompt with an error status, before any model sees it."""
        miss = self._call.miss
        return error.code is ErrorCode.REFUSED and miss is not None and miss.how.allow_refusal

    def _listener(self, target: Target) -> Listener | None:
        """If the reply is to be kept, a fault of its listener is held back until it has been."""
        listener = self._call.listen(target) if self._call.listen else None
        if listener is None or self._call.miss is None:
            return listener

        async def listen(events: list[StreamEvent]) -> None:
            try:
                if self._listener_fault is None:
                    await listener(events)
            except Exception as fault:
                self._listener_fault = fault

        return listen

    def _keep(self, reply: Reply, backend: Backend, target: Target) -> None:
        """Before the slot passes on, so that a kill loses only calls in flight."""
        fallback = None
        if passed_over := self.retries.passed_over(backend):
            first, reason = passed_over
            same_model = first.model == reply.model
            source, to = (first.endpoint.id, reply.endpoint) if same_model else (first.model, reply.model)
            reply.fallback_from, fallback = source, (source, to, reason)
        if self._call.miss is not None:
            self._call.miss.keep(reply, target, self._service.servers.weights_of(target))
        if fallback:
            self._stages.metrics.fell_back(*fallback)

    def _has_adapted(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> bool:
        """The dialect has learnt from a refusal, and will now send something else."""
        if error.code is not ErrorCode.INVALID_REQUEST or self._adaptations >= _MOST_ADAPTATIONS:
            return False
        if request.purpose is not None:
            return False
        self._adaptations += 1
        dialect = self._stages.dialect(target.api)
        dialect.learn(error, sent, request, target)
        return dialect.build(request, target).body != sent.body

    def _failed(self, backend: Backend, error: CallError, *, sent: bool, batched: bool = False) -> None:
        if error.code is ErrorCode.ABORTED:
            raise error
        if not sent and (backend.is_expected or error.code is not ErrorCode.MODEL_NOT_FOUND):
            self._stages.metrics.refused(backend.model, error)
        decision = self._stages.fallback.decide(error)
        backoff = self.retries.failed(
            backend,
            self._scrubbed(error),
            decision,
            probe=self._is_probe,
            sent=sent,
            batched=batched,
            alone=self._was_alone,
        )
        self._backoff = max(self._backoff, backoff)

    def _scrubbed(self, error: CallError) -> CallError:
        error.message = self._call.route.settings.scrub(error.message)
        error.args = (error.code, error.message)
        return error

    def _check_still_wanted(self) -> None:
        self._scope.check_still_wanted(self._lineage)


def event_of(
    attempt: Attempt,
    lineage: Lineage | None,
    request: Request | None = None,
    reply: Reply | None = None,
    *,
    batched: bool,
) -> RunEvent:
    """It names the endpoint and leaves out the target, which holds the keys."""
    error = attempt.error
    data = {
        "model": attempt.target.model,
        "endpoint": attempt.target.endpoint.id,
        "combination": lineage and lineage.combination,
        "branch": lineage and lineage.branch,
        "batched": batched,
        "seconds": attempt.seconds,
        "first_token_seconds": attempt.first_token_seconds,
        "usage": attempt.usage,
        "cost": attempt.cost,
        "error": error and {"code": error.code.value, "message": error.message},
        "provider": attempt.target.api
        if attempt.target.server.kind == "generic"
        else attempt.target.server.kind,
        "request": request,
        "reply": reply,
    }
    return RunEvent("attempt-completed", data, *((lineage.row, lineage.step) if lineage else ()))
