"""From a response's bytes to a raw reply, with no key in it and from the model that was asked."""

import re
from collections.abc import Sequence
from io import StringIO
from typing import Any

from msgspec import convert, json, to_builtins
from msgspec.structs import astuple, replace

from forge.core import limits
from forge.core.calls import Listener
from forge.core.chat import Reply, Request, Thought, ToolCall, Usage
from forge.core.errors import CallError, ErrorCode
from forge.core.events import (
    BlockEnd,
    BlockStart,
    Finish,
    ReasoningDelta,
    StreamEvent,
    TextDelta,
    ToolCallDelta,
    UsageReport,
)
from forge.core.servers import HttpResponse, Target
from forge.core.settings import Settings
from forge.core.stages import Dialect, Translator, VectorDialect
from forge.core.text import scrubbed
from forge.core.vectors import is_whole

_Delta = TextDelta | ReasoningDelta | ToolCallDelta

_ROUTER = re.compile(r"auto$|^openrouter/|@preset/")
_DECORATION = re.compile(
    r"([-@]latest|-0|-v\d:\d|\.gguf|:(latest|free|nitro|floor|online|exacto|extended|\d+))+$"
)
_DATE = re.compile(r"[-@](\d{3,}[-\d]*|\d\d-\d\d(?:\d\d)?)$")
_VERSION = re.compile(r"-[\d.]+(?=-|$)")
_QUANTISATION = re.compile(r"([-.:@](ud|i?q\d\w*|(b?f|fp|mxfp|int)\d+|\dbit|awq|gptq|gguf|mlx))+")
_SIZES = ("-mini", "-nano", "-lite")
_NAME_CHARS = 256


class ReplyReader:
    __slots__ = (
        "_body",
        "_dialect",
        "_listener",
        "_lists_tokens",
        "_scrubber",
        "_settings",
        "_target",
        "builder",
        "first_token",
        "is_with_listener",
    )

    def __init__(
        self,
        dialect: Dialect,
        target: Target,
        settings: Settings,
        listener: Listener | None,
        request: Request,
    ) -> None:
        self._body = _VectorBody(request) if request.purpose else None
        self._lists_tokens = request.top_logprobs is not None
        self._dialect = dialect
        self._target = target
        self._settings = settings
        self._listener = listener
        self._scrubber: StreamScrubber | None = None
        self.builder = ReplyBuilder()
        self.is_with_listener = False
        self.first_token: float | None = None
        """Seconds from the send, if the transport measures it."""

    def translator(self, *, streamed: bool) -> Translator:
        # Only now, since a program may have given the key during the send.
        if self._listener is not None and (keys := self._target.endpoint.keys):
            self._scrubber = StreamScrubber(keys)
        return self._body or self._dialect.translator(self._target, streamed)

    async def read(self, whole: HttpResponse) -> None:
        if whole.status != 200:
            raise self.refusal(whole)
        translator = self.translator(streamed=False)
        await self.take(translator.feed(whole.body) + translator.end())

    async def take(self, events: list[StreamEvent]) -> None:
        self.builder.add(events)
        if self._listener is not None:
            self.is_with_listener = True
            await self._listener(self._scrubber.feed(events) if self._scrubber else events)
            self.is_with_listener = False

    def refusal(self, whole: HttpResponse) -> CallError:
        # Scrubbed before the dialect shortens it, which could leave half a key.
        body = self._settings.scrub(whole.body.decode(errors="replace")).encode()
        error = self._dialect.classify(replace(whole, body=body), self._target)
        error.status = error.status or whole.status
        return error

    def reply(self) -> Reply:
        if self._body is not None:
            return self._vectors(self._body)
        reply, finish, target = self.builder.reply(), self.builder.finish, self._target
        if finish and finish.model and finish.model != target.model:
            _check_model(finish.model, target)
        reply.model, reply.endpoint = target.model, target.endpoint.id
        if finish and self._lists_tokens:
            reply.tokens = finish.tokens
        return _without_keys(reply, target.endpoint.keys) if target.endpoint.keys else reply

    def _vectors(self, body: _VectorBody) -> Reply:
        assert isinstance(self._dialect, VectorDialect)
        reply, target = self._dialect.read_vectors(b"".join(body.pieces)), self._target
        if reply.usage:
            self.builder.add([UsageReport(reply.usage)])
        if reply.model and reply.model != target.model:
            _check_model(reply.model, target)
        if (count := sum(map(is_whole, reply.vectors))) != body.texts or count != len(reply.vectors):
            message = f"the server gave {count:,} usable results for {body.texts:,} texts"
            raise CallError(ErrorCode.INVALID_OUTPUT, message)
        return replace(reply, usage=self.builder.usage, model=target.model, endpoint=target.endpoint.id)


class _VectorBody:
    """The Translator for vectors, which are read only once all have come."""

    def __init__(self, request: Request) -> None:
        self.texts = len(request.texts)
        self.pieces: list[bytes] = []

    def feed(self, data: bytes) -> list[StreamEvent]:
        self.pieces.append(data)
        return []

    def end(self) -> list[StreamEvent]:
        return []


class ReplyBuilder:
    __slots__ = ("_blocks", "_pieces", "_signatures", "finish", "usage")

    def __init__(self) -> None:
        self._blocks: list[BlockStart] = []
        self._pieces: dict[int, StringIO] = {}
        self._signatures: dict[int, Any] = {}
        self.usage: Usage | None = None
        self.finish: Finish | None = None

    def add(self, events: list[StreamEvent]) -> None:
        pieces = self._pieces
        for event in events:
            if type(event) is TextDelta:  # The commonest by far.
                pieces[event.index].write(event.text)
            elif type(event) is BlockStart:
                self._blocks.append(event)
                pieces[event.index] = StringIO()  # A list of tokens takes ten times their text.
            elif type(event) is BlockEnd:
                self._signatures[event.index] = event.signature
            elif type(event) is UsageReport:
                counts = astuple(event.usage)
                is_possible = min(counts) >= 0 and max(counts) <= limits.REPORTED_TOKENS
                self.usage = event.usage if is_possible else None
            elif type(event) is Finish:
                self.finish = event
            else:
                pieces[event.index].write(event.text)  # type: ignore[union-attr]

    def reply(self) -> Reply:
        if self.finish is None:
            raise CallError(ErrorCode.STREAM_CLOSED, "the reply ended before it was finished")
        reply = Reply("", self.finish.reason, self.usage, logprob=self.finish.logprob)
        for block in self._blocks:
            text, signature = self._pieces[block.index].getvalue(), self._signatures.get(block.index)
            if block.kind == "text":
                reply.text += text
            elif block.kind == "reasoning":
                reply.thoughts += (Thought(text, signature),)
            else:
                reply.tool_calls += (ToolCall(block.id, block.name, text or "{}", signature),)
        if reply.finish_reason in ("stop", "tool_calls") and not (reply.text.strip() or reply.tool_calls):
            only = " but reasoning" if reply.thoughts else ""
            raise CallError(ErrorCode.EMPTY_RESPONSE, f"the model finished with no content{only}")
        return reply


def _without_keys(reply: Reply, keys: Sequence[str]) -> Reply:
    """A reply may repeat the endpoint's keys, as when a proxy reports an error as the model's text."""
    encoded = json.encode(reply).lower()
    if not any(key.encode().lower() in encoded for key in keys):
        return reply
    # Its tokens would spell the key in pieces.
    return convert(_scrubbed_data(to_builtins(replace(reply, tokens=())), keys), Reply)


def _scrubbed_data(value: Any, keys: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {scrubbed(name, keys): _scrubbed_data(each, keys) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed_data(each, keys) for each in value]
    return scrubbed(value, keys) if isinstance(value, str) else value


class StreamScrubber:
    """A key comes in pieces, so text that could be the start of one waits for what follows it."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [key.lower() for key in keys]
        self._initials = re.compile("|".join(re.escape(key[0]) for key in keys), re.I)
        self._longest = max(map(len, keys))
        self._held: dict[int, _Delta] = {}

    def feed(self, events: list[StreamEvent]) -> list[StreamEvent]:
        out: list[StreamEvent] = []
        for event in events:
            if isinstance(event, _Delta):
                out += self._due(event)
            elif isinstance(event, BlockStart):
                names = scrubbed(event.id, self._keys), scrubbed(event.name, self._keys)
                out.append(BlockStart(event.index, event.kind, *names))
            elif isinstance(event, BlockEnd):
                signature = _scrubbed_data(event.signature, self._keys)
                out += [*self._released([event.index]), BlockEnd(event.index, signature)]
            else:
                out += [*self._released(list(self._held)), event]
        return out

    def _due(self, delta: _Delta) -> list[_Delta]:
        held = self._held.pop(delta.index, None)
        text = scrubbed((held.text if held else "") + delta.text, self._keys)
        for initial in self._initials.finditer(text, max(0, len(text) - self._longest)):
            rest = text[initial.start() :]
            if any(key.startswith(rest.lower()) for key in self._keys):
                text, self._held[delta.index] = text[: initial.start()], type(delta)(delta.index, rest)
                break
        return [type(delta)(delta.index, text)] if text else []

    def _released(self, indexes: list[int]) -> list[_Delta]:
        return [self._held.pop(index) for index in indexes if index in self._held]


def _check_model(answered: str, target: Target) -> None:
    """Raises if the name in a reply shows that another model answered. Gateways rename models freely."""
    if _is_another(answered, target):
        message = f"asked for '{target.model}', but '{answered}' answered"
        if listed := target.server.models:
            message += f"; the server has: {', '.join(model.id for model in listed[:10])}"
        raise CallError(ErrorCode.MODEL_NOT_FOUND, message)


def _is_another(answered: str, target: Target) -> bool:
    # Azure is asked for a deployment, and DeepSeek points its old names at new models.
    if target.server.kind == "azure" or target.endpoint.host == "api.deepseek.com":
        return False
    if target.server.unlisted and re.sub(target.server.unlisted, "", target.model) == answered:
        return False  # The other server's name for it, which a model here may have too.
    listed, info = target.server.find(answered), target.info
    if _ROUTER.search(target.model) or (listed and listed == info):
        return False
    if listed and info and listed.weights and info.weights:
        # vLLM answers with the first of the names that it serves one model under.
        return listed.weights != info.weights or target.server.kind != "vllm"
    (wanted, wanted_date), (got, got_date) = _stem_and_date(target.model), _stem_and_date(answered)
    if wanted == got:
        return wanted_date not in got_date and got_date not in wanted_date
    if target.model.endswith("-latest") and _VERSION.sub("", got) == wanted:
        return False
    return listed is not None or _extends(got, wanted) or wanted in (got + size for size in _SIZES)


def _stem_and_date(name: str) -> tuple[str, str]:
    name = _DECORATION.sub("", name[-_NAME_CHARS:].casefold().rpartition("/")[2])
    date = _DATE.search(name)
    return (name[: date.start()], date[1].replace("-", "")) if date else (name, "")


def _extends(name: str, stem: str) -> bool:
    """As `gpt-4o` and `gpt-4-turbo` extend `gpt-4`. A longer word, `fastchat` for `fast`, does not."""
    if _QUANTISATION.fullmatch(name, len(stem)):
        return False
    return name.startswith(stem) and not name[len(stem) - 1 : len(stem) + 1].isalpha()
