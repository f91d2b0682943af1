"""Follows one batch until its results are in the store. Nothing here submits anything."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

from forge.call.http import NETWORK_ERRORS, network_error, read_whole
from forge.call.scope import CallScope
from forge.core import limits
from forge.core.calls import RunStopped
from forge.core.errors import CallError, ErrorCode
from forge.core.servers import HttpResponse, Target
from forge.core.stages import BatchApi, BatchState
from forge.core.text import counted, scrubbed_bytes
from forge.store.batches import Batch, BatchTable

log = logging.getLogger("forge")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 60.0
_CLOCK_SLACK_SECONDS = 86400
_SECONDS_TO_BE_LISTED = 2
_NO_RESULT = HttpResponse(500, {}, b"the batch ended with no result for this request")


class BatchLost(RunStopped):
    """The provider answers, but lacks the batch or gives no results that can be read."""


class BatchCancelled(RunStopped):
    """Its finished replies are in the store, and its other calls are in no batch."""


class QueueFull(Exception):
    """The provider ran none of the batch, since it queues only `limit` tokens."""

    def __init__(self, limit: int, failure: HttpResponse) -> None:
        self.limit = limit
        self.failure = failure


def item_id(name: str, item: bytes) -> str:
    """It holds the batch's name, so that a batch can be recognised by its results."""
    return f"{name}-{item.hex()}"


class BatchPoller:
    def __init__(
        self, batch: Batch, api: BatchApi, target: Target, scope: CallScope, table: BatchTable
    ) -> None:
        self.batch = batch
        self.target = target
        self.done = 0
        self._api = api
        self._scope = scope
        self._table = table

    async def collect(self) -> bool:
        """False if the provider never had the batch. Raises RunStopped if it cannot be asked."""
        name = self.batch.name
        for batch_id in [self.batch.id] if self.batch.id else await self._candidates():
            state, is_ours = await self._ending(batch_id), self.batch.id is not None
            if state.queue_limit and state.failure and is_ours:
                raise QueueFull(state.queue_limit, state.failure)
            for url in state.results:
                is_ours |= await self._with_retries(partial(self._download, url), has_ended=True)
            # One that was cancelled at once has no results to be recognised by.
            if state.is_cancelled and (is_ours or not state.results):
                self._give_up(batch_id)
                return True
            if is_ours:
                self._table.note_missing(name, state.failure or _NO_RESULT)
                return True
        return False

    def _give_up(self, batch_id: str) -> None:
        if left := self._table.drop_unanswered(self.batch.name):
            message = (
                f"batch {batch_id} on {self.target.endpoint.id} was cancelled at the provider, with "
                f"{counted(left, 'call')} unanswered. Run the command again to ask for what is left"
            )
            raise BatchCancelled(ErrorCode.ABORTED, message)

    async def _candidates(self) -> list[str]:
        batch = self.batch
        look = partial(self._api.candidates, batch.name, batch.size, batch.created - _CLOCK_SLACK_SECONDS)
        # The provider may still be taking it in.
        await asyncio.sleep(_SECONDS_TO_BE_LISTED + batch.size / 1000)
        return [each for each in await self._with_retries(look) if not self._table.has_id(each)]

    async def _ending(self, batch_id: str) -> BatchState:
        pause = _FIRST_PAUSE
        while not (state := await self._with_retries(partial(self._api.poll, batch_id))).has_ended:
            self.done = state.done
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return state

    async def _with_retries[T](self, ask: Callable[[], Awaitable[T]], *, has_ended: bool = False) -> T:
        settings, pause, failing_since = self._scope.settings, _FIRST_PAUSE, None
        while True:
            try:
                return await ask()
            except CallError as error:
                failing_since = failing_since or time.monotonic()
                left = failing_since + settings.max_outage - time.monotonic()
                label = f"batch {self.batch.id or self.batch.name} on {self.target.endpoint.id}"
                message = settings.scrub(f"cannot read {label}: {error.message}")
                is_refused = error.unreachable or error.code in (ErrorCode.AUTH, ErrorCode.RATE_LIMIT)
                is_lost = error.status == 404 or (has_ended and not is_refused)
                if is_lost:
                    message += ". If it is gone for good, --fresh asks again"
                if error.code is ErrorCode.AUTH or left <= 0:
                    raise (BatchLost if is_lost else RunStopped)(
                        error.code, message, status=error.status
                    ) from None
                if pause == _FIRST_PAUSE:
                    log.warning("%s; trying again", message)
                await asyncio.sleep(min(max(pause, error.retry_after or 0), left))
                pause = min(pause * 2, _LONGEST_PAUSE)

    async def _download(self, url: str) -> bool:
        """Whether any of the results is this batch's. A bad line among good ones is a missing result."""
        is_ours, fault = False, None
        async for lines in self._lines(url):
            results = []
            for line in lines:
                try:
                    item, result = self._api.result(line)
                except CallError as error:
                    fault = error
                    continue
                name, _, digits = item.partition("-")
                if name == self.batch.name:
                    with suppress(ValueError):
                        results.append((bytes.fromhex(digits), self._scrubbed(result)))
            self._table.note_results(self.batch.name, results)
            is_ours |= bool(results)
        if fault and not is_ours:
            raise fault
        return is_ours

    def _scrubbed(self, result: HttpResponse) -> HttpResponse:
        secrets = (
            self.target.endpoint.keys if result.status == 200 else self._scope.settings.current_secrets()
        )
        return HttpResponse(result.status, {}, scrubbed_bytes(result.body, secrets))

    async def _lines(self, url: str) -> AsyncIterator[list[bytes]]:
        endpoint, scope, rest = self.target.endpoint, self._scope, b""
        try:
            async with asyncio.timeout(endpoint.timeout.first_token):
                response = await scope.service.http.open(endpoint, url, self._api.headers, None)
            async with response:
                if response.status != 200:
                    refusal = await asyncio.wait_for(read_whole(response), endpoint.timeout.idle)
                    raise scope.service.stages.dialect(self.target.api).classify(refusal, self.target)
                while data := await asyncio.wait_for(response.content.readany(), endpoint.timeout.idle):
                    *lines, rest = (rest + data).split(b"\n")
                    if len(rest) > limits.REPLY_BYTES:
                        raise CallError(ErrorCode.SERVER, "a result is larger than a reply may be")
                    yield [line for line in lines if line.strip()]
        except NETWORK_ERRORS as error:
            raise network_error(error) from None
        if rest.strip():
            yield [rest]
