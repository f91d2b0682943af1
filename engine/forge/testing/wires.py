"""Renders an answer as the bytes of each dialect."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

from forge.testing.script import Answer, Call, Failure, Json, Usage, to_json


class Wire(ABC):
    """Renders one answer to one call."""

    api: str
    stream_type = "text/event-stream"
    streams_by_default = False
    keep_alive = ": keep-alive\n\n"

    def __init__(self, call: Call, answer: Answer) -> None:
        self.call = call
        self.answer = answer
        self.model = answer.model or call.model
        self.usage = answer.usage or Usage()
        self.finish_reason = answer.finish_reason or ("tool_calls" if answer.tool_calls else "stop")

    @abstractmethod
    def whole(self) -> Json:
        """The body of a blocking reply."""

    @abstractmethod
    def unfinished(self) -> Json:
        """The body of a blocking reply that the server broke off."""

    @abstractmethod
    def content(self) -> Iterator[str]:
        """The frames of a stream, up to its last piece of content."""

    @abstractmethod
    def ending(self) -> Iterator[str]:
        """The frames that complete a stream."""

    @staticmethod
    @abstractmethod
    def error(failure: Failure) -> Json:
        """The body of an error."""

    @abstractmethod
    def error_frame(self, error: Json) -> str:
        """An error body as a frame of a stream."""

    def pieces(self, text: str, size: int | None = None) -> list[str]:
        size = self.answer.chunk_size or size
        return re.findall(f"(?s).{{1,{size}}}" if size else r"\s*\S+|\s+", text)


# OpenAI chat completions.

OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAIWire(Wire):
    api = "openai"
    reasoning_key = "reasoning_content"

    def whole(self) -> Json:
        calls = self.tool_calls()
        message: Json = {"role": "assistant", "content": self.answer.text or (None if calls else "")}
        if self.answer.reasoning:
            message[self.reasoning_key] = self.answer.reasoning
        if calls:
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        return self._envelope("chat.completion", choices=[choice], usage=self._usage())

    def unfinished(self) -> Json:
        body = self.whole()
        body["choices"][0]["finish_reason"] = None
        return body

    def content(self) -> Iterator[str]:
        yield self.delta({"role": "assistant", "content": ""})
        for key, text in (self.reasoning_key, self.answer.reasoning), ("content", self.answer.text):
            yield from (self.delta({key: piece}) for piece in self.pieces(text))
        for index, call in enumerate(self.tool_calls()):
            for fragment in self.fragments(call):
                yield self.delta({"tool_calls": [{"index": index, **fragment}]})

    def ending(self) -> Iterator[str]:
        yield self.delta({}, self.finish_reason)
        if (self.call.body.get("stream_options") or {}).get("include_usage"):
            yield self.chunk(choices=[], usage=self._usage())
        yield "data: [DONE]\n\n"

    @staticmethod
    def error(failure: Failure) -> Json:
        usual = "server_error" if failure.status >= 500 else "invalid_request_error"
        kind = failure.type or OPENAI_ERROR_TYPES.get(failure.status, usual)
        error = {"message": failure.message, "type": kind, "param": None, "code": failure.code}
        return {"error": error | failure.extra}

    def error_frame(self, error: Json) -> str:
        return f"data: {to_json(error)}\n\n"

    def tool_calls(self) -> list[Json]:
        return [
            {
                "id": call.id or f"call_{self.call.number}_{index}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments_text},
            }
            for index, call in enumerate(self.answer.tool_calls)
        ]

    def fragments(self, call: Json) -> Iterator[Json]:
        yield call | {"function": call["function"] | {"arguments": ""}}
        for piece in self.pieces(call["function"]["arguments"], size=5):
            yield {"function": {"arguments": piece}}

    def delta(self, delta: Json, finish_reason: str | None = None) -> str:
        return self.chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def chunk(self, **fields: object) -> str:
        return f"data: {to_json(self._envelope('chat.completion.chunk', **fields))}\n\n"

    def _envelope(self, kind: str, /, **fields: object) -> Json:
        identity = {"id": f"chatcmpl-{self.call.number}", "object": kind, "created": 1_700_000_000}
        return {**identity, "model": self.model, **fields}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.usage.input_tokens,
            "completion_tokens": self.usage.output_tokens,
            "total_tokens": self.usage.input_tokens + self.usage.output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": self.usage.cached_tokens,
                "cache_write_tokens": self.usage.cache_write_tokens,
            },
        }


# Anthropic messages.

STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


class AnthropicWire(Wire):
    api = "anthropic"
    keep_alive = event("ping")

    def whole(self) -> Json:
        blocks = [opened | filled for opened, filled, _ in self._blocks()]
        return self._message(content=blocks, usage=self._usage(self.usage.output_tokens), **self._stop())

    def unfinished(self) -> Json:
        return {key: value for key, value in self.whole().items() if key not in self._stop()}

    def content(self) -> Iterator[str]:
        opened = self._message(content=[], usage=self._usage(1), stop_reason=None, stop_sequence=None)
        yield event("message_start", message=opened)
        yield self.keep_alive
        for index, (block, _, deltas) in enumerate(self._blocks()):
            if index:
                yield event("content_block_stop", index=index - 1)
            yield event("content_block_start", index=index, content_block=block)
            yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)

    def ending(self) -> Iterator[str]:
        if blocks := list(self._blocks()):
            yield event("content_block_stop", index=len(blocks) - 1)
        yield event("message_delta", delta=self._stop(), usage={"output_tokens": self.usage.output_tokens})
        yield event("message_stop")

    @staticmethod
    def error(failure: Failure) -> Json:
        usual = "api_error" if failure.status >= 500 else "invalid_request_error"
        kind = failure.type or ANTHROPIC_ERROR_TYPES.get(failure.status, usual)
        return {"type": "error", "error": {"type": kind, "message": failure.message} | failure.extra}

    def error_frame(self, error: Json) -> str:
        return event("error", **error)

    def _blocks(self) -> Iterator[tuple[Json, Json, list[Json]]]:
        """Each block as a stream opens it, the fields that complete it, and the deltas that carry them."""
        answer = self.answer
        if answer.reasoning:
            deltas = self._deltas("thinking_delta", "thinking", answer.reasoning)
            yield (
                {"type": "thinking", "thinking": "", "signature": ""},
                {"thinking": answer.reasoning, "signature": answer.signature},
                [*deltas, {"type": "signature_delta", "signature": answer.signature}],
            )
        if answer.redacted_reasoning:
            yield {"type": "redacted_thinking", "data": answer.redacted_reasoning}, {}, []
        if answer.text:
            deltas = self._deltas("text_delta", "text", answer.text)
            yield {"type": "text", "text": ""}, {"text": answer.text}, deltas
        for index, tool in enumerate(answer.tool_calls):
            identifier = tool.id or f"toolu_{self.call.number}_{index}"
            pieces = self.pieces(tool.arguments_text, size=5) if tool.arguments else []
            yield (
                {"type": "tool_use", "id": identifier, "name": tool.name, "input": {}},
                {"input": tool.arguments_value},
                [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *pieces]],
            )

    def _deltas(self, kind: str, key: str, text: str) -> list[Json]:
        return [{"type": kind, key: piece} for piece in self.pieces(text)]

    def _message(self, **fields: object) -> Json:
        identity = {"id": f"msg_{self.call.number}", "type": "message", "role": "assistant"}
        return {**identity, "model": self.model, **fields}

    def _stop(self) -> Json:
        return {
            "stop_reason": STOP_REASONS.get(self.finish_reason, self.finish_reason),
            "stop_sequence": None,
        }

    def _usage(self, output_tokens: int) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": output_tokens,
        }


# Ollama's native chat.

TIMESTAMP = "2025-01-01T00:00:00Z"


class OllamaWire(Wire):
    api = "ollama"
    stream_type = "application/x-ndjson"
    streams_by_default = True
    keep_alive = "\n"

    def whole(self) -> Json:
        answer = self.answer
        return self._last(content=answer.text, thinking=answer.reasoning, tool_calls=self._tool_calls())

    def unfinished(self) -> Json:
        return self._part(content=self.answer.text)

    def content(self) -> Iterator[str]:
        for key, text in ("thinking", self.answer.reasoning), ("content", self.answer.text):
            yield from (_line(self._part(**{key: piece})) for piece in self.pieces(text))
        yield from (_line(self._part(tool_calls=[call])) for call in self._tool_calls())

    def ending(self) -> Iterator[str]:
        yield _line(self._last())

    @staticmethod
    def error(failure: Failure) -> Json:
        return {"error": failure.message}

    def error_frame(self, error: Json) -> str:
        return _line(error)

    def _tool_calls(self) -> list[Json]:
        return [
            {
                "id": call.id or f"call_{self.call.number}_{index}",
                "function": {"index": index, "name": call.name, "arguments": call.arguments_value},
            }
            for index, call in enumerate(self.answer.tool_calls)
        ]

    def _part(self, **fields: object) -> Json:
        message = {"role": "assistant", "content": ""} | {
            key: value for key, value in fields.items() if value
        }
        return {"model": self.model, "created_at": TIMESTAMP, "message": message, "done": False}

    def _last(self, **fields: object) -> Json:
        return self._part(**fields) | {
            "done": True,
            "done_reason": "stop" if self.finish_reason == "tool_calls" else self.finish_reason,
            "prompt_eval_count": self.usage.input_tokens,
            "eval_count": self.usage.output_tokens,
        }


def _line(value: Json) -> str:
    return f"{to_json(value)}\n"
