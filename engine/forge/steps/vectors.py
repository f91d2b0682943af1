"""Embedding and reranking for steps: the `embed` step, and what a step kind is given."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.core import limits
from forge.core.calls import AskOptions, leaves_pending
from forge.core.chat import Request
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Route
from forge.core.steps import StepContext
from forge.core.vectors import embed_request, rerank_request, unpacked
from forge.steps.concurrency import RowLimit, run_all
from forge.steps.context import Context
from forge.templating.compiler import Template

_TEXTS_AT_ONCE = 8 * limits.PACK_TEXTS
_QUOTED_CHARS = 60


class ModelEmbedder(Struct, frozen=True):
    route: Route
    dimensions: int | None

    @property
    def request(self) -> Request:
        return embed_request((), self.dimensions)

    async def __call__(self, context: StepContext, texts: Sequence[str]) -> list[list[float]]:
        return await _ask_each(
            context, self.route, [embed_request((text,), self.dimensions) for text in texts]
        )


class ModelReranker(Struct, frozen=True):
    route: Route

    @property
    def request(self) -> Request:
        return rerank_request("", ())

    async def __call__(self, context: StepContext, query: str, documents: Sequence[str]) -> list[float]:
        requests = [rerank_request(query, (document,)) for document in documents]
        return [score for (score,) in await _ask_each(context, self.route, requests)]


class EmbedStep(Struct):
    text: Template
    embedder: ModelEmbedder

    async def __call__(self, context: Context) -> Any:
        request = embed_request((self.text(context.names),), self.embedder.dimensions)
        return await _ask(context, self.embedder.route, request)


async def _ask(context: Context, route: Route, request: Request) -> list[float]:
    if not request.messages[-1].content.strip():
        raise CallError(ErrorCode.TEMPLATE, f"the text to {request.purpose} is empty")
    reply = await context.session.caller.ask(request, route, AskOptions(context.lineage))
    context.record.replies.append(replace(reply, vectors=()))
    return unpacked(reply.vectors[0])


async def _ask_each(context: StepContext, route: Route, requests: list[Request]) -> list[list[float]]:
    """Texts that are under way when one fails are seen through, since they are being paid for."""
    assert isinstance(context, Context)
    results: list[list[float]] = [[]] * len(requests)
    errors: dict[int, CallError] = {}

    async def ask(place: int) -> None:
        try:
            if not errors:
                results[place] = await _ask(context, route, requests[place])
        except CallError as error:
            errors[place] = error

    await run_all(iter(range(len(requests))), ask, RowLimit(min(len(requests), _TEXTS_AT_ONCE) - 1))
    if not errors:
        return results
    for error in errors.values():
        if leaves_pending(error):
            raise error
    place = min(errors)
    if len(requests) > 1:
        start = requests[place].messages[-1].content[:_QUOTED_CHARS]
        raise CallError(errors[place].code, f"the text that starts {start!r}: {errors[place].message}")
    raise errors[place]
