"""Renders an answer as the Responses API does, and as the servers that imitate it do."""

from collections.abc import Iterator
from itertools import count

from forge.testing.script import Answer, Call, Failure, Json
from forge.testing.wires import OpenAIWire, Wire, event

_CUTS = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesWire(Wire):
    api = "responses"

    def __init__(self, call: Call, answer: Answer) -> None:
        super().__init__(call, answer)
        self._sequence = count()

    def whole(self) -> Json:
        cut, usage = self.cut(), self.usage
        return self._response(
            status="incomplete" if cut else "completed",
            incomplete_details={"reason": cut} if cut else None,
            output=self._items(),
            usage={
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        )

    def unfinished(self) -> Json:
        return self.whole()

    def content(self) -> Iterator[str]:
        yield self._event("created", response=self._response(status="in_progress", output=[]))
        for index, item in enumerate(self._items()):
            yield from self._item_events(item, {"output_index": index})

    def ending(self) -> Iterator[str]:
        response = self.whole()
        yield self._event(self.last_event(response["status"]), response=response)

    def cut(self) -> str | None:
        return _CUTS.get(self.finish_reason)

    def last_event(self, status: str) -> str:
        return status

    @staticmethod
    def error(failure: Failure) -> Json:
        return OpenAIWire.error(failure)

    def error_frame(self, error: Json) -> str:
        return event("error", code=error["error"]["code"], message=error["error"]["message"])

    def _items(self) -> list[Json]:
        answer, number = self.answer, self.call.number
        items: list[Json] = []
        if answer.reasoning:
            summary = [{"type": "summary_text", "text": answer.reasoning}]
            items.append(
                {
                    "type": "reasoning",
                    "id": f"rs_{number}",
                    "summary": summary,
                    "encrypted_content": answer.signature,
                }
            )
        if answer.text:
            content = [{"type": "output_text", "text": answer.text, "annotations": []}]
            items.append(
                {
                    "type": "message",
                    "id": f"msg_{number}",
                    "role": "assistant",
                    "status": "completed",
                    "content": content,
                }
            )
        for index, tool in enumerate(answer.tool_calls):
            ids = {"id": f"fc_{number}_{index}", "call_id": tool.id or f"call_{number}_{index}"}
            items.append(
                {"type": "function_call", **ids, "name": tool.name, "arguments": tool.arguments_text}
            )
        return items

    def _item_events(self, item: Json, place: Json) -> Iterator[str]:
        within = {**place, "item_id": item["id"]}
        if item["type"] == "function_call":
            yield self._event("output_item.added", **place, item=item | {"arguments": ""})
            for piece in self.pieces(item["arguments"], size=5):
                yield self._event("function_call_arguments.delta", **within, delta=piece)
        elif item["type"] == "reasoning":
            yield self._event(
                "output_item.added", **place, item=item | {"summary": [], "encrypted_content": None}
            )
            for piece in self.pieces(self.answer.reasoning):
                yield self._event("reasoning_summary_text.delta", **within, summary_index=0, delta=piece)
        else:
            yield self._event(
                "output_item.added", **place, item=item | {"content": [], "status": "in_progress"}
            )
            yield self._event(
                "content_part.added", **within, content_index=0, part=item["content"][0] | {"text": ""}
            )
            for piece in self.pieces(self.answer.text):
                yield self._event("output_text.delta", **within, content_index=0, delta=piece, logprobs=[])
        yield self._event("output_item.done", **place, item=item)

    def _event(self, name: str, **fields: object) -> str:
        return event(f"response.{name}", sequence_number=next(self._sequence), **fields)

    def _response(self, **fields: object) -> Json:
        identity = {"id": f"resp_{self.call.number}", "object": "response", "created_at": 1_700_000_000}
        return {**identity, "model": self.model, "error": None, **fields}


class AlwaysCompletedWire(ResponsesWire):
    """llama-server and Ollama call a reply `completed` even if they cut it."""

    def cut(self) -> str | None:
        return None


class VLLMResponsesWire(ResponsesWire):
    def last_event(self, status: str) -> str:
        return "completed"
