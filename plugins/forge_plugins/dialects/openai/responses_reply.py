"""Decodes a response of the Responses API, whole or as a stream of events."""

from collections import Counter
from typing import Any

from msgspec import Struct, json

from forge import CallError, ErrorCode, FinishReason, Target, Translator, Usage
from forge.dialects import (
    BAD_JSON,
    JsonTranslator,
    PartialReply,
    ServerSentEvents,
    WholeBody,
    error_in_reply,
    not_a_reply,
)
from forge_plugins.dialects.replay import Position

_STATUSES: dict[str, FinishReason] = {"completed": "stop", "incomplete": "length"}


class ResponseLimits(Struct, frozen=True):
    """The hint of a request to the Responses API."""

    max_tokens: int | None = None


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None
    logprobs: Any = None


class _Item(Struct):
    type: str = ""
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _InputDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _InputDetails | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Event(Struct, gc=False):
    """An event of the stream, or a whole response."""

    type: str = ""
    delta: Any = None
    summary_index: int | None = None
    item: _Item | None = None
    response: _Event | None = None
    model: str | None = None
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


_decode = json.Decoder(_Event).decode


def responses_translator(target: Target, streamed: bool, limits: ResponseLimits) -> Translator:
    reply = PartialReply()
    framing = ServerSentEvents() if streamed else WholeBody()
    return JsonTranslator(reply, framing, _Reader(reply, target, limits).read, decode=_decode, done="ignored")


def read_whole_response(reply: PartialReply, target: Target, payload: bytes) -> None:
    try:
        response = _decode(payload)
    except BAD_JSON:
        raise not_a_reply(payload) from None
    _Reader(reply, target, ResponseLimits()).read(response, payload)


class _Reader:
    """Text is passed on as it comes. A call is taken whole, since servers index its pieces badly."""

    def __init__(self, reply: PartialReply, target: Target, limits: ResponseLimits) -> None:
        self._reply = reply
        self._blocks = reply.blocks
        self._target = target
        self._limits = limits
        self._position = Position()
        self._began_at: dict[str | None, dict[str, Any]] = {}
        self._is_commentary = False
        self._streamed: set[str] = set()
        """The types of the open items whose text has come in pieces."""
        self._done = Counter[str]()

    def read(self, event: _Event, payload: bytes) -> None:
        kind = event.type.removeprefix("response.")
        if event.error or kind == "error":
            raise error_in_reply(payload)
        if kind.endswith(".delta"):
            if isinstance(event.delta, str) and event.delta:
                self._add(kind, event.delta)
        elif kind == "reasoning_summary_part.added" and event.summary_index:
            self._blocks.reasoning("\n\n")
        elif kind == "output_item.added" and event.item:
            self._is_commentary = event.item.phase == "commentary"
            self._began_at[event.item.id] = self._position.note()
        elif kind == "output_item.done" and event.item:
            self._done[event.item.type] += 1
            self._end_item(event.item)
        elif kind in ("completed", "incomplete", "failed") and event.response:
            self._end(event.response, event.response.status or kind)
        elif not kind and event.output is not None:
            self._end(event, event.status or "completed")

    def _add(self, kind: str, text: str) -> None:
        if kind in ("output_text.delta", "refusal.delta"):
            self._streamed.add("message")
            self._write(text, is_refusal=kind == "refusal.delta")
        elif kind.startswith("reasoning"):
            self._streamed.add("reasoning")
            self._blocks.reasoning(text)

    def _write(self, text: str, *, is_refusal: bool) -> None:
        if is_refusal:
            self._reply.reason = "refusal"
        if self._is_commentary and not is_refusal:  # Remarks along the way are no part of the answer.
            self._blocks.reasoning(text)
        else:
            self._position.characters += len(text)
            self._blocks.text(text)

    def _end_item(self, item: _Item) -> None:
        was_streamed = item.type in self._streamed
        self._streamed.discard(item.type)
        if item.status == "incomplete":
            self._reply.note_reason(item.status, _STATUSES)
        if item.type == "message":
            self._end_message(item, was_streamed=was_streamed)
        elif item.type == "reasoning":
            self._end_reasoning(item, was_streamed=was_streamed)
        elif item.type == "function_call":
            if not item.name:
                raise CallError(ErrorCode.SERVER, "the server sent a tool call with no name")
            self._position.calls += 1
            index = self._blocks.start_call(item.call_id, item.name)
            self._blocks.arguments(index, item.arguments or "{}")
            self._blocks.end_call(index)

    def _end_message(self, item: _Item, *, was_streamed: bool) -> None:
        if not was_streamed:
            self._is_commentary = item.phase == "commentary"
        for part in item.content or ():
            if not was_streamed and (text := part.refusal or part.text):
                self._write(text, is_refusal=bool(part.refusal))
            if not self._is_commentary:
                self._reply.note_logprobs(part.logprobs)
        if self._is_commentary:
            content = _parts("output_text", item.content)
            self._sign(
                item, {"type": "message", "role": "assistant", "phase": "commentary", "content": content}
            )
        self._is_commentary = False

    def _end_reasoning(self, item: _Item, *, was_streamed: bool) -> None:
        summary, content = _parts("summary_text", item.summary), _parts("reasoning_text", item.content)
        if not was_streamed and (content or summary):
            self._blocks.reasoning("\n\n".join(part["text"] for part in content or summary))
        kept = {"id": item.id, "content": content, "encrypted_content": item.encrypted_content}
        if content or item.encrypted_content:  # An id alone would name something that was never stored.
            self._sign(
                item, {"type": "reasoning", "summary": summary, **{k: v for k, v in kept.items() if v}}
            )
        else:
            self._blocks.close()

    def _sign(self, item: _Item, to_replay: dict[str, Any]) -> None:
        # llama-server ends its items only after the last has been written.
        position = self._began_at.pop(item.id, self._position.note())
        self._blocks.sign_reasoning({"responses": {"item": to_replay, **position}})

    def _end(self, response: _Event, status: str) -> None:
        reply = self._reply
        if response.error:
            raise error_in_reply(json.encode({"error": response.error}))
        for item in response.output or ():
            if self._done[item.type]:
                self._done[item.type] -= 1
            else:
                self._end_item(item)
        if response.incomplete_details and response.incomplete_details.reason == "content_filter":
            reply.reason = "refusal"
        reply.note_reason(status, _STATUSES)
        reply.model, reply.usage = response.model or None, _usage_of(response.usage)
        reports_cuts = self._target.server.kind in ("openai", "azure")
        if not reports_cuts and reply.usage and self._reached_a_limit(reply.usage):
            reply.note_reason("incomplete", _STATUSES)
        # With no counts, nothing shows that it is whole. Ollama gives counts of 0 when it breaks off.
        reply.is_complete = reports_cuts or reply.usage is not None or reply.reason != "stop"

    def _reached_a_limit(self, usage: Usage) -> bool:
        """llama-server and Ollama call a reply `completed` even if they cut it."""
        cap, window = self._limits.max_tokens, self._target.info and self._target.info.window
        is_full = bool(window and usage.input_tokens + usage.output_tokens >= window - 1)
        return is_full or bool(cap and usage.output_tokens >= cap)


def _parts(kind: str, parts: list[_Part] | None) -> list[dict[str, str]]:
    return [{"type": kind, "text": part.text} for part in parts or () if part.text]


def _usage_of(usage: _Usage | None) -> Usage | None:
    if usage is None or not (usage.input_tokens or usage.output_tokens):
        return None
    details = usage.input_tokens_details or _InputDetails()
    cached, written = details.cached_tokens or 0, details.cache_write_tokens or 0
    return Usage(usage.input_tokens or 0, usage.output_tokens or 0, cached, written)
