"""Decodes an Anthropic message, whole or as a stream of events."""

from typing import Any

from msgspec import Struct, json

from forge import CallError, ErrorCode, FinishReason, Target, Translator, Usage
from forge.dialects import (
    JsonTranslator,
    PartialReply,
    ServerSentEvents,
    WholeBody,
    error_in_reply,
)
from forge_plugins.dialects.replay import Position

_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded", "pause_turn"), "length"),
    "refusal": "refusal",
}


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Content(Struct, gc=False):
    """A content block, or a delta to a block or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    """An event of the stream, or a whole message."""

    type: str = ""
    index: int = 0
    delta: _Content | None = None
    content_block: _Content | None = None
    message: _Event | None = None
    content: list[_Content] | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = json.Decoder(_Event).decode


class _OpenBlock(Struct):
    start: _Content
    call: int | None = None
    has_arguments: bool = False
    signature: str = ""


def anthropic_translator(target: Target, streamed: bool) -> Translator:
    reply = PartialReply(needs_reason=target.endpoint.finish_reasons)
    reader = _Reader(reply, streamed)
    framing = ServerSentEvents() if streamed else WholeBody()
    # Gateways add `[DONE]`, but only `message_stop` ends a reply.
    return JsonTranslator(reply, framing, reader.read, decode=_decode, close=reader.close, done="ignored")


class _Reader:
    def __init__(self, reply: PartialReply, streamed: bool) -> None:
        self._reply = reply
        self._blocks = reply.blocks
        self._streamed = streamed
        self._open: dict[int, _OpenBlock] = {}
        self._position = Position()
        self._input = self._output = self._cached = self._written = 0

    def read(self, chunk: _Event, payload: bytes) -> None:
        kind = chunk.type
        if chunk.error or kind == "error":
            raise error_in_reply(payload)
        if not self._streamed:
            if chunk.content is not None:
                self._read_message(chunk)
                # Ollama gives no reason, and counts of 0, when it breaks off.
                self._reply.is_complete = bool(chunk.stop_reason or chunk.usage is None or self._usage())
        elif kind == "content_block_delta" and chunk.delta:
            self._add(chunk.index, chunk.delta)
        elif kind == "content_block_start" and chunk.content_block:
            self._start(chunk.index, chunk.content_block)
        elif kind == "content_block_stop":
            self._stop(chunk.index)
        elif kind == "message_start" and chunk.message:
            if self._open or self._blocks.has_begun:
                raise CallError(ErrorCode.SERVER, "the server began a second reply inside the first")
            self._read_message(chunk.message)
        elif kind == "message_delta":
            self._read_outcome(chunk.delta.stop_reason if chunk.delta else None, chunk.usage)
        elif kind == "message_stop":
            self._reply.is_complete = True

    def _read_message(self, message: _Event) -> None:
        self._reply.model = message.model or None
        for index, block in enumerate(message.content or ()):
            self._start(index, block)
            self._stop(index)
        self._read_outcome(message.stop_reason, message.usage)

    def _read_outcome(self, reason: str | None, usage: _Usage | None) -> None:
        if reason == "schema_enforcement_failed":
            raise CallError(ErrorCode.INVALID_OUTPUT, "the server could not hold the reply to its schema")
        if reason:
            self._reply.note_reason(reason, _REASONS)
        if usage:
            self._input = usage.input_tokens or self._input
            self._output = usage.output_tokens or self._output
            self._cached = usage.cache_read_input_tokens or self._cached
            self._written = usage.cache_creation_input_tokens or self._written

    def _start(self, index: int, content: _Content) -> None:
        self._stop(index)
        block = self._open[index] = _OpenBlock(content)
        if content.type == "tool_use":
            if not content.name:
                raise CallError(ErrorCode.SERVER, "the server sent a tool call with no name")
            self._position.calls += 1
            block.call = self._blocks.start_call(content.id, content.name)
        elif content.type in ("text", "thinking"):
            self._add(index, content)

    def _add(self, index: int, delta: _Content) -> None:
        if delta.text:
            self._position.characters += len(delta.text)
            self._blocks.text(delta.text)
        elif delta.thinking:
            self._blocks.reasoning(delta.thinking)
        if delta.partial_json or delta.signature:
            block = self._open.get(index)
            if block is None:
                raise CallError(ErrorCode.SERVER, "the server added to a block that it had not begun")
            block.signature += delta.signature or ""
            if delta.partial_json and block.call is not None:
                block.has_arguments = True
                self._blocks.arguments(block.call, delta.partial_json)

    def _stop(self, index: int) -> None:
        block = self._open.pop(index, None)
        if block is None:
            return
        if block.call is not None:
            if not block.has_arguments:
                self._blocks.arguments(block.call, json.encode(block.start.input or {}).decode())
            self._blocks.end_call(block.call)
        elif block.start.type == "redacted_thinking":
            self._blocks.sign_reasoning({"anthropic": {"data": block.start.data, **self._position.note()}})
        elif block.signature:
            self._blocks.sign_reasoning(
                {"anthropic": {"signature": block.signature, **self._position.note()}}
            )
        else:
            self._blocks.close()

    def close(self) -> None:
        self._reply.usage = self._usage()
        for index in list(self._open):
            self._stop(index)

    def _usage(self) -> Usage | None:
        prompt = self._input + self._cached + self._written
        return Usage(prompt, self._output, self._cached, self._written) if prompt or self._output else None
