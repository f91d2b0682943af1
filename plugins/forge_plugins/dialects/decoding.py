"""What every translator does, whatever the shape of its JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from msgspec import Struct

from forge import CallError, ErrorCode, Finish, FinishReason, StreamEvent, Usage, UsageReport
from forge_plugins.dialects.blocks import Blocks
from forge_plugins.dialects.failures import BAD_JSON, excerpt, not_a_reply
from forge_plugins.dialects.framing import Framing, WholeBody

Count = int | None


class FinishReasons(Struct):
    """Some servers never say why a reply ended. Where one does, a reply without a reason was broken off."""

    are_given: bool = False


class JsonTranslator[T](ABC):
    def __init__(self, framing: Framing, decode: Callable[[bytes], T], reasons: FinishReasons) -> None:
        self._reasons = reasons
        self._has_reason = False
        self._framing = framing
        self._decode = decode
        self._streamed = not isinstance(framing, WholeBody)
        self._complete = False
        self._blocks = Blocks()
        self._reason: FinishReason = "stop"
        self._model: str | None = None

    def feed(self, data: bytes) -> list[StreamEvent]:
        for payload in self._framing.feed(data):
            try:
                chunk = self._decode(payload)
            except BAD_JSON:
                if not self._read_marker(payload.strip()):
                    raise not_a_reply(payload) from None
            else:
                self._read(chunk, payload)
        return self._blocks.take()

    def end(self) -> list[StreamEvent]:
        for payload in self._framing.end():
            self._read_last(payload)
        if not self._complete:
            # Not the connection's fault, so a retry would end alike and the server is not to blame.
            if not self._streamed or self._blocks.ends_in_loop:
                message = "the server broke off the reply, as Ollama does when a token keeps repeating"
                raise CallError(ErrorCode.TRUNCATED, message)
            raise CallError(ErrorCode.STREAM_CLOSED, "the stream ended before the reply did")
        if self._reasons.are_given and not self._has_reason:
            raise CallError(
                ErrorCode.STREAM_CLOSED, "the reply ended without the server's usual finish reason"
            )
        self._close_blocks()
        events = self._blocks.take()
        if usage := self._usage():
            events.append(UsageReport(usage))
        called = self._reason == "stop" and self._blocks.has_calls
        events.append(Finish("tool_calls" if called else self._reason, self._model))
        return events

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
            if not (self._complete or self._streamed or self._blocks.has_begun):
                raise not_a_reply(payload)

    def _note_reason(self, reason: str, known: Mapping[str, FinishReason]) -> None:
        """`known` maps the end of a tool call to `stop`, as the blocks say whether there was one."""
        meaning = known.get(reason.lower().partition(":")[0])
        if meaning is None:  # Quoted as it came: a key that was changed or cut would escape scrubbing.
            raise CallError(ErrorCode.SERVER, f"the server broke off the reply: '{excerpt(reason)}'")
        self._has_reason = self._reasons.are_given = True
        if self._reason == "stop":  # A later `stop` does not undo a cut or a refusal.
            self._reason = meaning

    def _read_marker(self, payload: bytes) -> bool:
        """Whether a payload that is not JSON has a place in the stream."""
        return not payload

    def _close_blocks(self) -> None:
        self._blocks.close()

    @abstractmethod
    def _read(self, chunk: T, payload: bytes) -> None: ...

    @abstractmethod
    def _usage(self) -> Usage | None: ...
