"""Decodes a chat completion, whole or streamed."""

from contextlib import suppress
from typing import Any

from msgspec import Struct, json

from forge import CallError, ErrorCode, FinishReason, Target, Translator, Usage
from forge.dialects import (
    BAD_JSON,
    Blocks,
    JsonTranslator,
    PartialReply,
    ServerSentEvents,
    WholeBody,
    error_in_reply,
)
from forge_plugins.dialects.openai.responses_reply import read_whole_response

JSON_MAY_BE_REASONING = "json may be reasoning"
"""A hint. LM Studio holds a model to a schema from its first token, which it may take for reasoning."""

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


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_Fragment] | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    error: Any = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None


class _Groq(Struct, gc=False):
    error: str | None = None
    """Why it stopped a stream early."""


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    model: str | None = None
    error: Any = None
    object: str | None = None
    x_groq: _Groq | None = None


_decode = json.Decoder(_Chunk, strict=False).decode


def openai_translator(target: Target, streamed: bool) -> Translator:
    reply = PartialReply(needs_reason=target.endpoint.finish_reasons)
    reader = _Reader(reply, target, streamed)
    framing, read = (ServerSentEvents(), reader.read_chunk) if streamed else (WholeBody(), reader.read_whole)
    return JsonTranslator(reply, framing, read, decode=_decode, close=reader.close, done="completes")


class _Reader:
    def __init__(self, reply: PartialReply, target: Target, streamed: bool) -> None:
        self._target = target
        self._thought: list[str] | None = [] if target.hint == JSON_MAY_BE_REASONING else None
        """The reasoning, for as long as it may turn out to be the answer."""
        self._reply = reply
        self._blocks = reply.blocks
        self._streamed = streamed
        self._calls: _ToolCalls | None = None
        self._reasoning_field: str | None = None
        self._reasoning_details: list[dict[str, Any]] = []
        self._input = self._output = self._total = self._cached = self._written = 0

    def read_chunk(self, chunk: _Chunk, payload: bytes) -> None:
        if chunk.error or chunk.usage or chunk.x_groq or chunk.object != "chat.completion.chunk":
            self._read_envelope(chunk, payload)
        for choice in chunk.choices or ():
            if choice.error:
                raise error_in_reply(json.encode({"error": choice.error}))
            if choice.index:
                continue  # Another sample, asked for through `extra_body`.
            if self._reply.model is None:
                self._reply.model = chunk.model or None
            if delta := choice.delta:
                self._read_delta(delta)
            if choice.finish_reason or choice.logprobs:
                self._read_details(choice)

    def read_whole(self, whole: _Chunk, payload: bytes) -> None:
        self._read_envelope(whole, payload)
        if not whole.choices:
            return
        choice = whole.choices[0]
        if choice.error:
            raise error_in_reply(json.encode({"error": choice.error}))
        if choice.message:
            self._reply.model = whole.model or None
            self._read_delta(choice.message)
            self._read_details(choice)
            # Some servers never give a reason; Ollama gives none, and counts of 0, when it breaks off.
            self._reply.is_complete |= whole.usage is None or bool(self._input or self._output)

    def _read_envelope(self, chunk: _Chunk, payload: bytes) -> None:
        if chunk.error or chunk.object == "error":
            raise error_in_reply(payload)
        if chunk.x_groq and chunk.x_groq.error:
            raise error_in_reply(json.encode({"error": chunk.x_groq.error}))
        if chunk.object == "response":  # From the batch of an earlier run, which had learnt to use that API.
            read_whole_response(self._reply, self._target, payload)
        elif chunk.usage is not None:
            self._count(chunk.usage)

    def _read_details(self, choice: _Choice) -> None:
        if choice.logprobs and isinstance(choice.logprobs, dict):
            self._reply.note_logprobs(choice.logprobs.get("content") or choice.logprobs.get("refusal"))
        if choice.finish_reason:
            self._reply.note_reason(choice.finish_reason, _REASONS)
            self._reply.is_complete = True

    def _read_delta(self, delta: _Delta) -> None:
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._blocks.reasoning(reasoning)
            if self._thought is not None:
                self._thought.append(reasoning)
        if content := delta.content:
            if self._thought is not None and str(content).strip():
                self._thought = None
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
                self._calls = _ToolCalls(self._blocks)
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
        self._reply.reason = "refusal"
        self._blocks.text(text)

    def close(self) -> None:
        self._reply.usage = self._reply.usage or self._usage()
        if self._thought and self._reply.reason == "stop" and not self._calls:
            with suppress(*BAD_JSON):
                json.decode(answer := "".join(self._thought))
                self._blocks.text(answer)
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


# Puts tool calls together from the fragments that servers send.


class _Call(Struct):
    id: str | None = None
    name: str = ""
    pieces: list[str] = []
    signature: dict[str, Any] = {}
    block: int | None = None

    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            json.decode("".join(self.pieces))
        except BAD_JSON:
            return False
        return True


class _ToolCalls:
    """A call's block opens with its first arguments, since its name and id may come in pieces until then."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._calls: list[_Call] = []
        self._opened = 0
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[tuple[int | None, str | None], _Call] = {}

    def add(self, fragment: _Fragment, whole: bool) -> None:
        function = fragment.function or _Function()
        name, arguments = function.name or "", function.arguments
        text = json.encode(arguments).decode() if isinstance(arguments, dict) else arguments or ""
        if not (name or text or fragment.id or fragment.extra_content):
            return
        call = None if whole else self._continued(fragment, name, text)
        if call is None:
            call = _Call()
            self._calls.append(call)
        self._by_index[fragment.index] = self._by_index[None] = call
        if fragment.id:
            call.id = call.id or fragment.id
            self._by_id[fragment.index, fragment.id] = call
        if call.block is None:
            call.name = name if name.startswith(call.name) else call.name + name
        if fragment.extra_content:
            call.signature["extra_content"] = fragment.extra_content
        if text:
            call.pieces.append(text)
            if call.block is not None:
                self._blocks.arguments(call.block, text)
        if call.block is None and call.pieces and call.name:
            self._open_through(call)

    def end(self, reasoning: dict[str, Any]) -> None:
        """`reasoning` is what the server wants back with the turn; the first call carries it."""
        self._calls[0].signature.update(reasoning)
        self._open_through(self._calls[-1])
        for call in self._calls:
            if call.block is None:
                raise CallError(ErrorCode.SERVER, "the server sent a tool call with no name")
            if not call.pieces:
                self._blocks.arguments(call.block, "{}")
            self._blocks.end_call(call.block, {"openai": call.signature} if call.signature else None)

    def __bool__(self) -> bool:
        return bool(self._calls)

    def _continued(self, fragment: _Fragment, name: str, text: str) -> _Call | None:
        """The call that a fragment adds to. Some servers give no index, or the same one to every call."""
        call = self._by_id.get((fragment.index, fragment.id)) or self._by_index.get(fragment.index)
        if call is None or not name or not call.name:
            return call
        if fragment.id and call.id and fragment.id != call.id:
            return None
        if name != call.name and (call.pieces or fragment.index is None):
            return None
        begins_again = text.lstrip().startswith("{") and call.is_whole()
        return None if begins_again else call

    def _open_through(self, last: _Call) -> None:
        """Blocks open in the order in which the calls began."""
        while last.block is None and (call := self._calls[self._opened]).name:
            call.block = self._blocks.start_call(call.id, call.name)
            self._opened += 1
            for piece in call.pieces:
                self._blocks.arguments(call.block, piece)
