"""Turns a reply's JSON payloads into events, and tells a whole reply from a broken one."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, Literal

from msgspec import json

from forge.core.chat import FinishReason, Usage
from forge.core.errors import CallError, ErrorCode, SetupError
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
from forge.dialects.failures import BAD_JSON, excerpt, not_a_reply
from forge.dialects.framing import Framing, WholeBody

_decode_object = json.Decoder(dict[str, Any]).decode
_LEAST_LOGPROB = -9999.0


class PartialReply:
    """What a dialect has read of one reply so far."""

    def __init__(self, *, needs_reason: bool = False) -> None:
        self.blocks = Blocks()
        self.model: str | None = None
        self.usage: Usage | None = None
        self.reason: FinishReason = "stop"
        self.logprob: float | None = None
        self.tokens: list[dict[str, Any]] = []
        self.is_complete = False
        """The server has said that the reply is over. A body that ends before this is an error."""
        self.lacks_reason = needs_reason
        """A proxy may end a stream neatly after the server broke it off. Only the missing reason shows it."""

    def note_logprobs(self, tokens: Any) -> None:
        """`tokens` is a list of objects with a `logprob`. Anything else is ignored."""
        for token in tokens if isinstance(tokens, list) else ():
            self.tokens.append(token)
            value = token.get("logprob") if isinstance(token, dict) else None
            # One token with no figure leaves the whole reply with none.
            self.logprob = (self.logprob or 0) + (value if isinstance(value, int | float) else math.nan)

    def note_reason(self, reason: str, known: Mapping[str, FinishReason]) -> None:
        """`known` maps the end of a tool call to `stop`, as the blocks say whether there was one."""
        meaning = known.get(reason.lower().partition(":")[0])
        if meaning is None:  # Quoted as it came: a key that was changed or cut would escape scrubbing.
            raise CallError(ErrorCode.SERVER, f"the server broke off the reply: '{excerpt(reason)}'")
        self.lacks_reason = False
        if self.reason == "stop":  # A later `stop` does not undo a cut or a refusal.
            self.reason = meaning


class JsonTranslator:
    """A `Translator` that gives each JSON payload of a body to `read`, which fills in `reply`.

    `decode` is a msgspec decoder's method. `close` runs once the whole reply has come. `done` says what
    a `[DONE]` payload does; by default it is an error, like any other payload that is not JSON.
    """

    def __init__(
        self,
        reply: PartialReply,
        framing: Framing,
        read: Callable[[Any, bytes], None],
        *,
        decode: Callable[[bytes], Any] = _decode_object,
        close: Callable[[], None] | None = None,
        done: Literal["completes", "ignored"] | None = None,
    ) -> None:
        self._reply = reply
        self._framing = framing
        self._read = read
        self._decode = decode
        self._close = close
        self._done = done
        self._streamed = not isinstance(framing, WholeBody)

    def feed(self, data: bytes) -> list[StreamEvent]:
        if (payloads := self._framing.feed(data)) is None:
            raise self._gave_no_list("feed")
        for payload in payloads:
            try:
                chunk = self._decode(payload)
            except BAD_JSON:
                if not self._read_marker(payload.strip()):
                    raise not_a_reply(payload) from None
            else:
                self._read(chunk, payload)
        return self._reply.blocks.take()

    def end(self) -> list[StreamEvent]:
        reply = self._reply
        if (payloads := self._framing.end()) is None:
            raise self._gave_no_list("end")
        for payload in payloads:
            self._read_last(payload)
        if not reply.is_complete:
            # Not the connection's fault, so a retry would end alike and the server is not to blame.
            if not self._streamed or reply.blocks.ends_in_loop:
                message = "the server broke off the reply, as Ollama does when a token keeps repeating"
                raise CallError(ErrorCode.TRUNCATED, message)
            raise CallError(ErrorCode.STREAM_CLOSED, "the stream ended before the reply did")
        if reply.lacks_reason:
            raise CallError(
                ErrorCode.STREAM_CLOSED,
                "the reply has no finish reason, so it may be cut. If this server never gives one, "
                "set `finish_reasons: false` on its endpoint.",
            )
        if self._close:
            self._close()
        reply.blocks.close()
        events = reply.blocks.take()
        if reply.usage:
            events.append(UsageReport(reply.usage))
        called = reply.reason == "stop" and reply.blocks.has_calls
        logprob = reply.logprob
        if logprob is not None:
            logprob = None if math.isnan(logprob) else max(logprob, _LEAST_LOGPROB)
        tokens = () if logprob is None else tuple(reply.tokens)
        events.append(Finish("tool_calls" if called else reply.reason, reply.model, logprob, tokens))
        return events

    def _gave_no_list(self, method: str) -> SetupError:
        kind = type(self._framing)
        plugin = kind.__module__.rpartition(".")[2]
        return SetupError(
            f"{method} of the framing {kind.__name__} in {plugin} must give a list of payloads, "
            "and an empty one if there are none"
        )

    def _read_last(self, payload: bytes) -> None:
        try:
            chunk = self._decode(payload)
        except BAD_JSON as error:
            if self._streamed and self._read_marker(payload.strip()):
                return
            was_cut = "truncated" in str(error) or b"[DONE]".startswith(payload.strip())
            if not (self._streamed and was_cut):
                raise not_a_reply(payload) from None
        else:
            self._read(chunk, payload)
            if not (self._reply.is_complete or self._streamed or self._reply.blocks.has_begun):
                raise not_a_reply(payload)

    def _read_marker(self, payload: bytes) -> bool:
        """Whether a payload that is not JSON has a place in the stream."""
        if payload == b"[DONE]" and self._done:
            self._reply.is_complete |= self._done == "completes"
            return True
        return not payload


_LOOP_PIECES = 31
"""Ollama ends a reply, with no error and no finish reason, after this many equal tokens."""


class Blocks:
    """Numbers a reply's blocks, and opens and closes them in order.

    One text or reasoning block is open at a time. Tool calls stay open until they are ended.
    """

    def __init__(self) -> None:
        self.events: list[StreamEvent] = []
        self._opened = 0
        self._text: int | None = None
        self._reasoning: int | None = None
        self._call_ids: set[str] = set()
        self._latest: deque[StreamEvent] = deque(maxlen=2 * _LOOP_PIECES)

    @property
    def has_calls(self) -> bool:
        return bool(self._call_ids)

    @property
    def has_begun(self) -> bool:
        return self._opened > 0

    @property
    def ends_in_loop(self) -> bool:
        """A run of just the length at which Ollama stops. A longer one is not its doing."""
        events = (*self._latest, *self.events)
        pieces = [each.text for each in events if isinstance(each, TextDelta | ReasoningDelta)]
        runs = [len(list(run)) for _, run in groupby(pieces, str.strip)]
        return runs[-1:] == [_LOOP_PIECES]

    def take(self) -> list[StreamEvent]:
        events, self.events = self.events, []
        self._latest += events
        return events

    def text(self, text: str) -> None:
        if self._text is None:
            self._text = self._next_index()
            self.events.append(BlockStart(self._text, "text"))
        self.events.append(TextDelta(self._text, text))

    def reasoning(self, text: str) -> None:
        index = self._open_reasoning()
        self.events.append(ReasoningDelta(index, text))

    def sign_reasoning(self, signature: Any) -> None:
        """End the reasoning block, which need not have had any text."""
        index = self._open_reasoning()
        self.events.append(BlockEnd(index, signature))
        self._reasoning = None

    def close(self) -> None:
        """End the text or reasoning block, if one is open."""
        index = self._reasoning if self._text is None else self._text
        if index is not None:
            self.events.append(BlockEnd(index))
            self._text = self._reasoning = None

    def start_call(self, call_id: str | None, name: str) -> int:
        index = self._next_index()
        number = len(self._call_ids)
        while not call_id or call_id in self._call_ids:
            call_id = f"call{number:05}"  # Nine letters and digits, as Mistral's templates demand.
            number += 1
        self._call_ids.add(call_id)
        self.events.append(BlockStart(index, "tool-call", call_id, name))
        return index

    def arguments(self, index: int, text: str) -> None:
        self.events.append(ToolCallDelta(index, text))

    def end_call(self, index: int, signature: Any = None) -> None:
        self.events.append(BlockEnd(index, signature))

    def _open_reasoning(self) -> int:
        if self._reasoning is None:
            self._reasoning = self._next_index()
            self.events.append(BlockStart(self._reasoning, "reasoning"))
        return self._reasoning

    def _next_index(self) -> int:
        self.close()
        self._opened += 1
        return self._opened - 1
