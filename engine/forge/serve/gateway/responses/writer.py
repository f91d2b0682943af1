"""Writes a reply as a response of OpenAI's Responses protocol, whole or in events."""

import time
from typing import Any

from msgspec import Struct, json

from forge.core.chat import Reply, Thought, ToolCall, Usage
from forge.core.events import BlockEnd, BlockStart, ReasoningDelta, StreamEvent, TextDelta
from forge.serve.gateway.protocol import listed_tokens, new_id, packed, signed_id

_Json = dict[str, Any]
_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}


class _Kind(Struct, frozen=True):
    """An item that holds one part of text, and the names of its events."""

    part: str
    part_events: str
    text_events: str
    holder: str = "content"


_MESSAGE = _Kind("output_text", "content_part", "output_text")
_REASONING = _Kind("reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _Kind("summary_text", "reasoning_summary_part", "reasoning_summary_text", "summary")


class _TextItem:
    """A message, or one block of reasoning."""

    def __init__(self, kind: _Kind, text: str = "", signature: Any = None) -> None:
        self.kind = kind
        self.id = f"{'msg' if kind is _MESSAGE else 'rs'}_{new_id()}"
        self.pieces = [text]
        self.signature = signature
        self.logprobs: list[_Json] = []
        self.has_ended = False
        self.is_commentary = False
        """It goes with tool calls, so clients must not parse it as the answer."""

    def part(self) -> _Json:
        part = {"type": self.kind.part, "text": "".join(self.pieces)}
        return part | {"annotations": [], "logprobs": self.logprobs} if self.kind is _MESSAGE else part

    def item(self, status: str) -> _Json:
        part = self.part()
        item = {"id": self.id, self.kind.holder: [] if status == "in_progress" else [part]}
        if self.kind is _MESSAGE:
            phase = {"phase": "commentary"} if self.is_commentary else {}
            return item | {"type": "message", "role": "assistant", "status": status, **phase}
        if self.signature is not None:  # It holds for the block's exact text, so that travels with it.
            item["encrypted_content"] = packed(Thought(part["text"], self.signature))
        return {"type": "reasoning", "summary": [], **item}


class ResponseWriter:
    """A call's id holds its signature, which comes last, so tool calls go out last, whole."""

    def __init__(self, settings: _Json, top_logprobs: int | None, reasoning_as_summary: bool) -> None:
        """`settings` are the request's own, which a response repeats."""
        self._head = {"id": f"resp_{new_id()}", "object": "response", "created_at": int(time.time())}
        self._head |= settings | {"store": False, "truncation": "disabled"}
        self._top_logprobs = top_logprobs
        self._reasoning = _SUMMARY if reasoning_as_summary else _REASONING
        self._output: list[_Json] = []
        self._open: _TextItem | None = None
        self._calls: set[int] = set()
        self._sequence = -1

    def whole(self, reply: Reply, speed: float) -> _Json:
        self._head["model"] = reply.model
        for thought in reply.thoughts:
            self._output.append(_TextItem(self._reasoning, thought.text, thought.signature).item("completed"))
        if reply.text:
            self._open = _TextItem(_MESSAGE, reply.text)
        self._finish_items(reply)
        return self._finished(reply, speed)

    def start(self, model: str) -> bytes:
        self._head["model"] = model
        begun = self._response("in_progress")
        return self._event("created", response=begun) + self._event("in_progress", response=begun)

    def events(self, events: list[StreamEvent]) -> bytes:
        return b"".join(map(self._take, events)) or b": keep-alive\n\n"

    def end(self, reply: Reply, speed: float) -> bytes:
        frames = self._finish_items(reply)
        response = self._finished(reply, speed)
        return frames + self._event(response["status"], response=response)

    def failure(self, body: _Json) -> bytes:
        """The protocol's `error` event is flat, but the official client raises only for an `error` key."""
        error = body["error"]
        flat = {"code": error.get("code"), "message": error["message"], "param": error.get("param")}
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error["message"]}}
        return self._frame("error", flat | {"error": error}) + self._event("failed", response=failed)

    def _take(self, event: StreamEvent) -> bytes:
        match event:
            case TextDelta():
                return self._add(_MESSAGE, event.text)
            case ReasoningDelta():
                return self._add(self._reasoning, event.text)
            case BlockStart(kind="tool-call"):
                self._calls.add(event.index)
            case BlockEnd() if event.index not in self._calls:
                begun = b"" if event.signature is None else self._begin(self._reasoning)
                if (item := self._open) and item.kind is not _MESSAGE and not item.has_ended:
                    item.signature, item.has_ended = event.signature, True
                return begun
        return b""

    def _add(self, kind: _Kind, text: str) -> bytes:
        begun = self._begin(kind)
        item = self._open
        assert item is not None
        item.pieces.append(text)
        logprobs: _Json = {"logprobs": []} if kind is _MESSAGE else {}
        return begun + self._of_part(item, f"{kind.text_events}.delta", delta=text, **logprobs)

    def _begin(self, kind: _Kind) -> bytes:
        """An item stays open until the next begins, since only the reply's end shows if it was cut."""
        if self._open and self._open.kind is kind and not self._open.has_ended:
            return b""
        frames = self._close("completed")
        item = self._open = _TextItem(kind)
        item.is_commentary = bool(self._calls)
        frames += self._of_item("output_item.added", item=item.item("in_progress"))
        return frames + self._of_part(item, f"{kind.part_events}.added", part=item.part())

    def _close(self, status: str) -> bytes:
        item, self._open = self._open, None
        if item is None:
            return b""
        part, kind = item.part(), item.kind
        text = {name: part[name] for name in ("text", "logprobs") if name in part}
        frames = self._of_part(item, f"{kind.text_events}.done", **text)
        frames += self._of_part(item, f"{kind.part_events}.done", part=part)
        return frames + self._done(item.item(status))

    def _finish_items(self, reply: Reply) -> bytes:
        """Ends the open item and adds the calls. In a reply that was cut, the last of them is incomplete."""
        last = "incomplete" if reply.finish_reason in _INCOMPLETE else "completed"
        if self._open and self._open.kind is _MESSAGE:
            if self._top_logprobs is not None:
                self._open.logprobs = listed_tokens(reply, self._top_logprobs)
            self._open.is_commentary = bool(reply.tool_calls)
        frames = self._close("completed" if reply.tool_calls else last)
        for call in reply.tool_calls:
            frames += self._call(call, last if call is reply.tool_calls[-1] else "completed")
        return frames

    def _call(self, call: ToolCall, status: str) -> bytes:
        id = f"fc_{new_id()}"
        item = {"type": "function_call", "id": id, "call_id": signed_id(call), "name": call.name}
        return (
            self._of_item("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
            + self._of_item("function_call_arguments.delta", item_id=id, delta=call.arguments)
            + self._of_item(
                "function_call_arguments.done", item_id=id, name=call.name, arguments=call.arguments
            )
            + self._done(item | {"arguments": call.arguments, "status": status})
        )

    def _done(self, item: _Json) -> bytes:
        frame = self._of_item("output_item.done", item=item)
        self._output.append(item)
        return frame

    def _finished(self, reply: Reply, speed: float) -> _Json:
        reason = _INCOMPLETE.get(reply.finish_reason)
        return self._response("incomplete" if reason else "completed") | {
            "incomplete_details": reason and {"reason": reason},
            "usage": _usage(reply.usage, speed),
        }

    def _response(self, status: str) -> _Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | unset | {"status": status, "output": self._output}

    def _of_part(self, item: _TextItem, name: str, **fields: Any) -> bytes:
        return self._of_item(name, item_id=item.id, **{f"{item.kind.holder}_index": 0}, **fields)

    def _of_item(self, event: str, /, **fields: Any) -> bytes:
        return self._event(event, output_index=len(self._output), **fields)

    def _event(self, event: str, /, **fields: Any) -> bytes:
        return self._frame(f"response.{event}", fields)

    def _frame(self, type: str, fields: _Json) -> bytes:
        self._sequence += 1
        data = json.encode({"type": type, "sequence_number": self._sequence, **fields})
        return b"event: %b\ndata: %b\n\n" % (type.encode(), data)


def _usage(usage: Usage | None, speed: float) -> _Json | None:
    if usage is None:
        return None
    cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": cache,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {
            "reasoning_tokens": 0
        },  # Clients need it, and forge does not count it apart.
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "tokens_per_second": speed,
    }
