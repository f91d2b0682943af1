"""Decodes a chat completion, whole or streamed."""

from typing import Any

from msgspec import Struct, json

from forge import FinishReason, Usage
from forge_plugins.dialects.decoding import Count, FinishReasons, JsonTranslator
from forge_plugins.dialects.failures import error_in_reply
from forge_plugins.dialects.framing import ServerSentEvents, WholeBody
from forge_plugins.dialects.openai.tool_calls import Fragment, ToolCalls

_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "repetition"), "length"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "stop"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation", "sensitive"), "refusal"),
}


class _Part(Struct):
    type: str = "text"
    text: str | None = None
    thinking: str | list[_Part] | None = None
    refusal: str | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[Fragment] | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: Count = None
    cache_write_tokens: Count = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_tokens_details: _PromptDetails | None = None
    prompt_cache_hit_tokens: Count = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    model: str | None = None
    error: Any = None
    object: str | None = None


_decode = json.Decoder(_Chunk, strict=False).decode


class OpenAITranslator(JsonTranslator[_Chunk]):
    def __init__(self, streamed: bool, reasons: FinishReasons) -> None:
        super().__init__(ServerSentEvents() if streamed else WholeBody(), _decode, reasons)
        self._calls: ToolCalls | None = None
        self._reasoning_field: str | None = None
        self._reasoning_details: list[dict[str, Any]] = []
        self._input = self._output = self._total = self._cached = self._written = 0

    def _read(self, chunk: _Chunk, payload: bytes) -> None:
        if chunk.error or chunk.object == "error":
            raise error_in_reply(payload)
        if chunk.usage is not None:
            self._count(chunk.usage)
        for choice in chunk.choices or ():
            if choice.error:
                raise error_in_reply(json.encode({"error": choice.error}))
            if choice.index and self._streamed:
                continue  # Another sample, asked for through `extra_body`.
            self._model = self._model or chunk.model or None
            if delta := (choice.delta if self._streamed else choice.message):
                self._read_delta(delta)
            elif not self._streamed:
                return
            if choice.finish_reason:
                self._note_reason(choice.finish_reason, _REASONS)
                self._complete = True
            if not self._streamed:
                # Some servers never give a reason; Ollama gives none, and counts of 0, when it breaks off.
                self._complete |= chunk.usage is None or self._usage() is not None
                return

    def _read_delta(self, delta: _Delta) -> None:
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._blocks.reasoning(reasoning)
        if content := delta.content:
            if isinstance(content, str):
                self._blocks.text(content)
            else:
                self._read_parts(content)
        if delta.refusal:
            self._refuse(delta.refusal)
        if delta.reasoning_details:
            self._reasoning_details += delta.reasoning_details
        if delta.tool_calls:
            if self._calls is None:
                self._calls = ToolCalls(self._blocks)
            for fragment in delta.tool_calls:
                self._calls.add(fragment, whole=not self._streamed)

    def _read_parts(self, parts: list[_Part]) -> None:
        for part in parts:
            thinking = part.thinking
            if isinstance(thinking, list):
                thinking = "".join(each.text or "" for each in thinking)
            if thinking:
                self._blocks.reasoning(thinking)
            elif part.refusal:
                self._refuse(part.refusal)
            elif part.text:
                (self._blocks.text if part.type.endswith("text") else self._blocks.reasoning)(part.text)

    def _refuse(self, text: str) -> None:
        self._reason = "refusal"
        self._blocks.text(text)

    def _read_marker(self, payload: bytes) -> bool:
        if payload == b"[DONE]":
            self._complete = True
        return payload in (b"", b"[DONE]")

    def _close_blocks(self) -> None:
        self._blocks.close()
        if self._calls:
            if self._reasoning_details:
                self._calls.end({"reasoning_details": _joined(self._reasoning_details)})
            else:
                self._calls.end({"reasoning_field": self._reasoning_field} if self._reasoning_field else {})

    def _count(self, usage: _Usage) -> None:
        self._input = usage.prompt_tokens or self._input
        self._output = usage.completion_tokens or self._output
        self._total = usage.total_tokens or self._total
        self._cached = usage.prompt_cache_hit_tokens or self._cached
        if details := usage.prompt_tokens_details:
            self._cached = details.cached_tokens or self._cached
            self._written = details.cache_write_tokens or self._written

    def _usage(self) -> Usage | None:
        if not (self._input or self._output):
            return None
        # Gemini counts reasoning in the total alone.
        output = max(self._output, self._total - self._input) if self._input else self._output
        return Usage(self._input, output, self._cached, self._written)


def _joined(details: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter streams a signed block of reasoning in pieces, and wants it back whole."""
    blocks: list[dict[str, Any]] = []
    for piece in details:
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(piece.get("type")))
        last = blocks[-1] if blocks else {}
        if key and all(last.get(same) == piece.get(same) for same in ("type", "index")):
            text = f"{last.get(key) or ''}{piece.get(key) or ''}"
            last.update({name: value for name, value in piece.items() if value}, **{key: text})
        else:
            blocks.append(piece)
    return blocks
