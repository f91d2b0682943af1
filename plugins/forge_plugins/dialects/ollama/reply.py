"""Decodes Ollama's reply: one JSON object, or one on each line."""

from typing import Any

from msgspec import Struct, json

from forge import FinishReason, Usage
from forge_plugins.dialects.decoding import Count, FinishReasons, JsonTranslator
from forge_plugins.dialects.failures import error_in_reply
from forge_plugins.dialects.framing import Lines, WholeBody

_REASONS: dict[str, FinishReason] = {"stop": "stop", "tool_calls": "stop", "length": "length"}


class _Function(Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Chunk(Struct, gc=False):
    model: str | None = None
    message: _Message | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: Count = None
    eval_count: Count = None
    error: Any = None


_decode = json.Decoder(_Chunk).decode


class OllamaTranslator(JsonTranslator[_Chunk]):
    def __init__(self, streamed: bool) -> None:
        super().__init__(Lines() if streamed else WholeBody(), _decode, FinishReasons())
        self._counted: Usage | None = None

    def _read(self, chunk: _Chunk, payload: bytes) -> None:
        if chunk.error:
            raise error_in_reply(payload)
        if message := chunk.message:
            if message.thinking:
                self._blocks.reasoning(message.thinking)
            if message.content:
                self._blocks.text(message.content)
            for call in message.tool_calls or ():
                index = self._blocks.start_call(call.id, call.function.name)
                self._blocks.arguments(index, json.encode(call.function.arguments or {}).decode())
                self._blocks.end_call(index)
        if chunk.prompt_eval_count or chunk.eval_count:
            self._counted = Usage(chunk.prompt_eval_count or 0, chunk.eval_count or 0)
        if chunk.done:
            self._model = chunk.model or None
            self._note_reason(chunk.done_reason or "stop", _REASONS)
            self._complete = True

    def _usage(self) -> Usage | None:
        return self._counted
