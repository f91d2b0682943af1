"""One governed chat call, from plain Python values."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from msgspec import ValidationError, convert

from forge.call.scope import CallScope
from forge.core.chat import Effort, Message, Reply, Request, ToolSpec
from forge.core.errors import Problem, UsageError, suggest
from forge.core.events import Finish, StreamEvent, UsageReport
from forge.core.settings import Route
from forge.pipeline.asking import check_one_reply, optional_fields
from forge.pipeline.config import Config

Messages = str | Sequence[Message | Mapping[str, Any]]

_MOST_UNREAD_BATCHES = 64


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


async def events_of(scope: CallScope, request: Request, route: Route) -> AsyncGenerator[StreamEvent]:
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
