"""Decides whether a request fits, by the best count that can be had."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from forge import (
    CallError,
    Dialect,
    Discovery,
    ErrorCode,
    ModelInfo,
    Preflight,
    Reply,
    Request,
    StageContext,
    Target,
)
from forge_plugins.autoload import request_load
from forge_plugins.discovery.asking import Line
from forge_plugins.preflight.content import check_content
from forge_plugins.preflight.cuts import was_cut, was_shifted
from forge_plugins.preflight.estimates import estimate, fewest_input_tokens
from forge_plugins.preflight.exact import ServerCounts
from forge_plugins.preflight.windows import Window, ollama_num_ctx, refuses_reliably, window_of
from forge_plugins.tokenizers import FOR_OTHER_MODELS, Tokenizers, own_encoding

if TYPE_CHECKING:
    from tiktoken import Encoding


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    count_timeout_seconds: Annotated[float, Meta(gt=0)] = 10
    tokenizer_deadline_seconds: Annotated[float, Meta(ge=0)] = 5


class WindowPreflight:
    def __init__(self, context: StageContext[Preflight]) -> None:
        options = context.options_as(Options)
        self._context = context
        self._counts = ServerCounts(context, options.count_timeout_seconds)
        self._tokenizers = Tokenizers(options.tokenizer_deadline_seconds)
        self._ollama_defaults: dict[tuple[str, str], asyncio.Task[int | None]] = {}

    async def check(self, request: Request, target: Target) -> None:
        check_content(request, target)
        window = self._window(request, target)
        if window is None or window.holds(request.most_input_tokens()):
            return
        if target.server.kind == "ollama":
            await self._settle_ollama_window(request, target)
            window = self._window(request, target) or window
        if (exact := await self._counts.count(request, target)) is not None:
            tokens, amount = exact, f"{exact:,}"
        else:
            tokens, amount = await self._count_here(request, target, window)
        if not window.holds(tokens):
            raise window.overflow(target, amount)

    def verify(self, request: Request, target: Target, reply: Reply) -> None:
        usage = reply.usage
        if usage is None or not usage.input_tokens:
            return
        read = usage.input_tokens
        window = self._window(request, target)
        if window is not None and not window.holds(read):
            # Where nothing could count beforehand, the count first shows here.
            raise window.overflow(target, f"{read:,}" if refuses_reliably(target) else f"at least {read:,}")
        # Versions of Ollama from before its `truncate` field cut prompts on every route.
        may_cut = target.api == "ollama" or not refuses_reliably(target)
        if may_cut and was_cut(request, target, usage, window):
            raise CallError(
                ErrorCode.OVERFLOW,
                f"{target.model} on {target.endpoint.id} read only {read:,} tokens of a longer prompt. "
                "Shorten it, load the model with a larger window, or name an on_overflow model.",
            )
        if was_shifted(target, usage, loaded := self._loaded_window(target)):
            raise CallError(
                ErrorCode.OVERFLOW,
                f"the prompt and the reply outgrew the {loaded:,}-token window of {target.model} on "
                f"{target.endpoint.id}, so it dropped part of the prompt as it wrote. "
                "Load the model with a larger window, or name an on_overflow model.",
            )

    async def count(self, request: Request, target: Target) -> int:
        with suppress(CallError):  # The dialect may refuse to build the request.
            if (exact := await self._counts.count(request, target)) is not None:
                return exact
        name, request = None, self._as_sent(request, target)
        with suppress(CallError):  # `check` reports a misspelt tokenizer.
            name = own_encoding(target.model, target.settings.tokenizer)
        return await asyncio.to_thread(estimate, request, target, await self._encoding(name, target))

    async def aclose(self) -> None:
        for task in self._ollama_defaults.values():
            task.cancel()
        await asyncio.gather(*self._ollama_defaults.values(), return_exceptions=True)

    async def _count_here(self, request: Request, target: Target, window: Window) -> tuple[int, str]:
        """A count that is safe to refuse on, and how to say it."""
        name, request = own_encoding(target.model, target.settings.tokenizer), self._as_sent(request, target)
        must_estimate = not refuses_reliably(target) or (name and _only_forge_knows_window(target))
        if must_estimate and (encoding := await self._encoding(name, target)):
            tokens = await asyncio.to_thread(estimate, request, target, encoding)
            return tokens, f"about {tokens:,}"
        tokens = await asyncio.to_thread(fewest_input_tokens, request, window.room)
        return tokens, f"at least {tokens:,}"

    def _as_sent(self, request: Request, target: Target) -> Request:
        """With the words that the dialect adds, such as a schema that the server cannot be given."""
        if target.endpoint.url and (request.schema is not None or request.reasoning_budget is not None):
            dialect: Dialect = self._context.stage(f"translation:{target.api}")
            with suppress(CallError):
                return replace(request, messages=dialect.build(request, target).messages or request.messages)
        return request

    async def _encoding(self, name: str | None, target: Target) -> Encoding | None:
        return await self._tokenizers.get(name or FOR_OTHER_MODELS, download=not target.endpoint.is_local)

    def _window(self, request: Request, target: Target) -> Window | None:
        return window_of(request, target, self._loaded_window(target))

    def _loaded_window(self, target: Target) -> int | None:
        loaded = target.info.window if target.info else None
        if self._ollama_defaults and target.info:
            settled = self._ollama_defaults.get((target.endpoint.root, target.info.id))
            if settled is not None and settled.done():
                loaded = settled.result() or loaded
        return loaded

    async def _settle_ollama_window(self, request: Request, target: Target) -> None:
        """Another client may have loaded the model with a window that our call would not get."""
        model = target.info
        if not (model and model.window) or (target.api == "ollama" and ollama_num_ctx(request, target)):
            return
        key = (target.endpoint.root, model.id)
        if key not in self._ollama_defaults:
            self._ollama_defaults[key] = asyncio.create_task(self._reloaded_window(target, model))
        await asyncio.shield(self._ollama_defaults[key])

    async def _reloaded_window(self, target: Target, model: ModelInfo) -> int | None:
        endpoint = target.endpoint
        await request_load(Line(self._context.http, endpoint, endpoint.timeout.first_token), target, model)
        discovery: Discovery = self._context.stage("discovery")
        discovery.forget(endpoint)
        try:
            now = (await discovery.discover(endpoint)).find(model.id)
        except CallError:
            return None
        return now.window if now else None


def _only_forge_knows_window(target: Target) -> bool:
    """The declared window may be smaller than the one at which the server refuses."""
    declared = target.settings.context_window
    served = target.info.window if target.info else None
    return target.api != "ollama" and declared is not None and (served is None or declared < served)
