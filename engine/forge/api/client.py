"""`Client` and `AsyncClient`: chat calls and tasks that share one set of endpoints, limits and breakers."""

import atexit
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any, Self, Unpack

from forge.api.chatting import ChatOptions, Messages, chat_request, events_of
from forge.api.portal import Portal
from forge.api.running import AnyPath
from forge.call.scope import CallScope
from forge.call.service import ModelService
from forge.call.verify import fault_in
from forge.core.chat import Reply
from forge.core.events import StreamEvent
from forge.pipeline.config import read_config
from forge.runs.tasks import Tasks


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
        async with aclosing(events_of(await self._open(), *call)) as events:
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
        self._portal: Portal | None = Portal()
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
            if self._portal is not None:
                self._portal.wait(events.aclose())
            raise

    def execute(self, task_id: str, inputs: Mapping[str, Any], *, fresh: bool = False) -> dict[str, Any]:
        return self._open().wait(self._client.execute(task_id, inputs, fresh=fresh))

    def _open(self) -> Portal:
        if self._portal is None:
            raise RuntimeError("the client is closed")
        return self._portal

    def close(self) -> None:
        atexit.unregister(self.close)
        if portal := self._portal:
            self._portal = None
            portal.wait(self._client.aclose())
            portal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
