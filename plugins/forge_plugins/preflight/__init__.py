"""The pre-flight stage: refuses a request that the model cannot take whole."""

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
    Usage,
)
from forge_plugins.autoload import request_load
from forge_plugins.dialects.prompting import may_call_tools
from forge_plugins.discovery.probes import ProbeClient, size
from forge_plugins.preflight.counts import (
    ServerCounts,
    count_pieces,
    estimate,
    fewest_input_tokens,
    fewest_tokens,
)
from forge_plugins.preflight.texts import check_without_window, verify_texts
from forge_plugins.tokenizers import FOR_OTHER_MODELS, Tokenizers, own_encoding

if TYPE_CHECKING:
    from tiktoken import Encoding


class _Options(Struct, frozen=True, forbid_unknown_fields=True):
    count_timeout_seconds: Annotated[float, Meta(gt=0)] = 10
    tokenizer_deadline_seconds: Annotated[float, Meta(ge=0)] = 5


class WindowPreflight:
    """Decides whether a request fits, by the best count that can be had."""

    def __init__(self, context: StageContext[Preflight]) -> None:
        options = context.options_as(_Options)
        self._context = context
        self._counts = ServerCounts(context, options.count_timeout_seconds)
        self._tokenizers = Tokenizers(options.tokenizer_deadline_seconds)
        self._latest: tuple[object, Window | None] = (), None
        self._ollama_defaults: dict[tuple[str, str], asyncio.Task[int | None]] = {}

    async def check(self, request: Request, target: Target) -> None:
        if request.purpose is not None:
            await self._check_texts(request, target)
            return
        _check_content(request, target)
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
        read = usage.input_tokens if usage else 0
        if request.purpose is not None:
            if not _refuses_long_texts(target) and (window := self._window(request, target)):
                verify_texts(request, target, window.tokens, read)
            return
        if usage is None or not read:
            return
        window = self._window(request, target)
        if window is None and read < _SMALLEST_CUT:
            return  # Nothing could show a cut.
        if window is not None and not window.holds(read):
            # Where nothing could count beforehand, the count first shows here.
            raise window.overflow(target, f"{read:,}" if _refuses_reliably(target) else f"at least {read:,}")
        # Versions of Ollama from before its `truncate` field cut prompts on every route.
        may_cut = target.api == "ollama" or not _refuses_reliably(target)
        if may_cut and _was_cut(request, target, usage, window):
            raise CallError(
                ErrorCode.OVERFLOW,
                f"{target.model} on {target.endpoint.id} read only {read:,} tokens of a longer prompt. "
                "Shorten it, load the model with a larger window, or name an on_overflow model.",
            )
        if _was_shifted(target, usage, loaded := self._loaded_window(target)):
            raise CallError(
                ErrorCode.OVERFLOW,
                f"the prompt and the reply outgrew the {loaded:,}-token window of {target.model} on "
                f"{target.endpoint.id}, so it dropped part of the prompt as it wrote. "
                "Load the model with a larger window, or name an on_overflow model.",
            )

    async def count(self, request: Request, target: Target) -> int:
        with suppress(CallError):  # The dialect may refuse to build the request.
            if not request.purpose and (exact := await self._counts.count(request, target)) is not None:
                return exact
        name, request = None, self._as_sent(request, target)
        with suppress(CallError):  # `check` reports a misspelt tokenizer.
            name = own_encoding(target.model, target.settings.tokenizer)
        return await asyncio.to_thread(estimate, request, target, await self._encoding(name, target))

    async def aclose(self) -> None:
        for task in self._ollama_defaults.values():
            task.cancel()
        await asyncio.gather(*self._ollama_defaults.values(), return_exceptions=True)

    async def _check_texts(self, request: Request, target: Target) -> None:
        """Each text has the window to itself. A server that is sure to refuse one counts it better."""
        if (whole := self._window(request, target)) is None:
            if not _refuses_long_texts(target):
                check_without_window(request, target)
            return
        if _refuses_long_texts(target) and not _only_forge_knows_window(target):
            return
        window, query = (
            Window(whole.tokens, 0, is_for_input=True),
            request.messages[: request.purpose == "rerank"],
        )
        for message in request.messages[len(query) :]:
            alone = replace(request, messages=(*query, message))
            if not window.holds(alone.most_input_tokens()):
                tokens, amount = await self._count_here(alone, target, window)
                if not window.holds(tokens):
                    raise CallError(
                        ErrorCode.OVERFLOW,
                        f"the text ({amount} tokens) does not fit the {window.tokens:,}-token window of "
                        f"{target.model} on {target.endpoint.id}. Split it with the chunks filter.",
                    )

    async def _count_here(self, request: Request, target: Target, window: Window) -> tuple[int, str]:
        """A count that is safe to refuse on, and how to say it."""
        name, request = own_encoding(target.model, target.settings.tokenizer), self._as_sent(request, target)
        must_estimate = not _refuses_reliably(target) or (name and _only_forge_knows_window(target))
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
        """Most calls in a row have the same, so the latest is kept."""
        causes = target, self._loaded_window(target), request.max_tokens, request.extra_body
        if causes != self._latest[0]:
            self._latest = causes, _window_of(request, target, causes[1])
        return self._latest[1]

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
        if not (model and model.window) or (target.api == "ollama" and _ollama_num_ctx(request, target)):
            return
        key = (target.endpoint.root, model.id)
        if key not in self._ollama_defaults:
            self._ollama_defaults[key] = asyncio.create_task(self._reloaded_window(target, model))
        await asyncio.shield(self._ollama_defaults[key])

    async def _reloaded_window(self, target: Target, model: ModelInfo) -> int | None:
        endpoint = target.endpoint
        await request_load(
            ProbeClient(self._context.http, endpoint, endpoint.timeout.first_token), target, model
        )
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


def _check_content(request: Request, target: Target) -> None:
    """Refuses content that a server would drop without a word."""

    info = target.info
    if info is None:
        return
    if info.vision is False and any(each.images for each in request.messages):
        lack = "takes text only, and the request has an image"
    elif may_call_tools(request) and _drops_tools(target.server.kind, info.capabilities):
        lack = "has a chat template with no place for tools, and the request has some"
    else:
        return
    raise CallError(ErrorCode.UNSUPPORTED_CONTENT, f"{target.model} on {target.endpoint.id} {lack}")


def _drops_tools(kind: str, capabilities: frozenset[str] | None) -> bool:
    """Ollama refuses them itself, and LM Studio describes them to any model."""
    is_llama = kind in ("llama-server", "llama-router")
    return is_llama and capabilities is not None and "tools" not in capabilities


_REFUSE_RELIABLY = frozenset(
    {"llama-server", "llama-router", "vllm", "openai", "azure", "anthropic", "gemini"}
)


class Window(Struct, frozen=True):
    tokens: int
    reserved: int
    """The part that is kept for the reply."""
    is_for_input: bool = False

    @property
    def room(self) -> int:
        return self.tokens - (0 if self.is_for_input else self.reserved or 1)

    def holds(self, input_tokens: int) -> bool:
        return input_tokens <= self.room

    def overflow(self, target: Target, amount: str) -> CallError:
        reply = f" plus max_tokens {self.reserved:,}" if self.reserved else ""
        hint = "Shorten it, or name an on_overflow model."
        most = target.info.max_window if target.info else None
        if target.api == "ollama" and most and most > self.tokens:
            hint = f"The model's context_window can be raised to {most:,}."
        return CallError(
            ErrorCode.OVERFLOW,
            f"the prompt ({amount} tokens){reply} does not fit the {self.tokens:,}-token window of "
            f"{target.model} on {target.endpoint.id}. {hint}",
        )


def _window_of(request: Request, target: Target, loaded: int | None) -> Window | None:
    declared = target.settings.context_window
    most = target.info.max_window if target.info else None
    if target.api == "ollama" and (asked := _ollama_num_ctx(request, target)):
        declared, loaded = asked, None  # The call itself loads the model with this window.
    reserved = request.max_tokens or 0
    served = loaded or most
    if served and target.server.kind == "anthropic" and (not declared or served + reserved <= declared):
        return Window(served, 0, is_for_input=True)  # Anthropic lists what the input alone may take.
    tokens = min(declared, served) if declared and served else declared or served
    return Window(tokens, reserved) if tokens else None


def _ollama_num_ctx(request: Request, target: Target) -> int | None:
    return size(request.extra_body, "options", "num_ctx") or target.settings.context_window


def _refuses_reliably(target: Target) -> bool:
    """The server answers a prompt that is too long with an error, never by cutting it."""
    return target.api == "ollama" or target.server.kind in _REFUSE_RELIABLY


def _refuses_long_texts(target: Target) -> bool:
    """Ollama is always asked for vectors on its own route."""
    return _refuses_reliably(target) or target.server.kind == "ollama"


_SMALLEST_CUT = 250
"""Half of the smallest window in use."""
_SLACK = 6
_USUAL_MOST_BYTES_PER_TOKEN = 5


def _was_cut(request: Request, target: Target, usage: Usage, window: Window | None) -> bool:
    """Tells from a reply's token counts that the server read only part of the prompt.

    A low count alone proves nothing: some servers leave out what they had cached.
    """

    read = usage.input_tokens
    if window is not None and request.most_input_tokens() > window.tokens:
        if estimate(request, target, None) > window.tokens and read < fewest_input_tokens(request, read):
            return True
        # Ollama's compatible routes keep the whole window or half of it.
        at_edge = _is_near(read, window.tokens) or _is_near(read, window.tokens // 2)
        if at_edge and not _refuses_reliably(target) and target.server.kind == "ollama":
            pieces = sum(count_pieces(message.content) for message in request.messages)
            return pieces > max(window.tokens, read * 5 // 4) or read < fewest_input_tokens(request, read)
    if read < _SMALLEST_CUT:
        return False
    # The server's real window may be unknown, or smaller than the declared one.
    if _is_near(read, 1 << (read + _SLACK).bit_length() - 1):
        return read < fewest_input_tokens(request, read)
    is_disclosed = target.info is not None and target.info.window is not None
    if (
        is_disclosed
        or usage.cached_tokens
        or request.most_input_tokens() < read * _USUAL_MOST_BYTES_PER_TOKEN
    ):
        return False
    return read < fewest_tokens(_never_cached(request), read)


def _was_shifted(target: Target, usage: Usage, loaded: int | None) -> bool:
    """A local server may write on past a full window, by forgetting the start of the conversation."""
    if not (loaded and target.info and target.info.loaded) or target.api == "ollama":
        return False  # The native route is told not to.
    return usage.input_tokens + usage.output_tokens > loaded + _SLACK


def _is_near(count: int, edge: int) -> bool:
    return abs(count - edge) <= _SLACK


def _never_cached(request: Request) -> str:
    """The part of the last message that no other request shares."""
    *earlier, last = request.messages
    return last.content[max(0, request.shared_prefix - sum(len(each.content) for each in earlier)) :]
