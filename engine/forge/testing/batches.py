"""The batch routes of OpenAI and Anthropic."""

import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email import message_from_bytes
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web

from forge.testing.kinds.generic import Refusal
from forge.testing.script import Json, Raw, count_input, to_json

if TYPE_CHECKING:
    from forge.testing.server import FakeServer


@dataclass
class Batch:
    id: str
    requests: dict[str, Json]  # each body, by custom_id
    order: Json = field(default_factory=dict)  # OpenAI's parameters
    results: dict[str, tuple[int, Json] | None] = field(default_factory=dict)  # None if it expired
    created: float = field(default_factory=time.time)
    error: Json | None = None  # why OpenAI ran none of it
    cancelled_after: int | None = None  # how many requests were finished when its owner cancelled it

    @property
    def finished(self) -> dict[str, tuple[int, Json] | None]:
        return dict(list(self.results.items())[: self.cancelled_after])


class _Routes:
    def __init__(self, server: FakeServer) -> None:
        self._server = server
        self._files: dict[str, bytes] = {}
        self._ended: set[str] = set()

    def _new(self, entries: list[Json], body: str) -> Batch:
        requests = {entry["custom_id"]: entry[body] for entry in entries}
        if not requests or len(requests) < len(entries):
            raise Refusal(400, "A batch needs requests, each with its own custom_id.")
        if not all(re.fullmatch(r"[\w-]{1,64}", item, re.ASCII) for item in requests):
            raise Refusal(400, "A custom_id is 1 to 64 letters, digits, underscores or dashes.")
        if any(each.get("stream") for each in requests.values()):
            raise Refusal(400, "A batched request cannot be streamed.")
        return Batch(f"batch_{len(self._server.batches) + 1}", requests)

    def _find(self, name: str) -> Batch:
        for batch in self._server.batches:
            if batch.id == name:
                return batch
        raise Refusal(404, f"No batch found with id '{name}'.")

    def _page(self, limit: str, after: str | None) -> Json:
        batches = self._server.batches[::-1]
        batches = batches[batches.index(self._find(after)) + 1 :] if after else batches
        page = [self._describe(batch) for batch in batches[: int(limit)]]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return {"object": "list", "data": page, "has_more": len(page) < len(batches), **ends}

    def _describe(self, batch: Batch) -> Json:
        raise NotImplementedError


def _jsonl(lines: list[Json]) -> Raw:
    """Backwards, since no provider promises an order."""
    return Raw("".join(f"{to_json(line)}\n" for line in reversed(lines)), content_type="application/binary")


class OpenAIRoutes(_Routes):
    async def answer(self, request: web.BaseRequest) -> object:
        match request.method, *request.path.split("/")[1:]:
            case "POST", "v1", "files":
                return self._upload(request.headers["Content-Type"], await request.content.read())
            case "POST", "v1", "batches":
                order = await request.json()
                entries = msgspec.json.Decoder().decode_lines(self._files[order["input_file_id"]])
                if len({(each["method"], each["url"], each["body"]["model"]) for each in entries}) > 1:
                    raise Refusal(400, "A batch must be for one model.", code="mismatched_model")
                if entries and entries[0]["url"] != order["endpoint"]:
                    raise Refusal(400, "A request's url must be the batch's endpoint.", code="invalid_url")
                batch = self._new(entries, "body")
                batch.order = order
                if error := self._queue_error(batch):
                    batch.error = error
                    self._server.batches.append(batch)
                    return self._describe(batch)
                answer = await self._server.accept_batch(batch, request, order["endpoint"])
                return answer or self._describe(batch)
            case "GET", "v1", "batches":
                page = self._page(request.query.get("limit", "20"), request.query.get("after"))
                return Raw(to_json(page), headers={"openai-version": "2020-10-01"})
            case "GET", "v1", "batches", name:
                if not self._server.hold_batches:
                    self._ended.add(name)
                return self._describe(self._find(name))
            case "GET", "v1", "files", name, "content":
                kind, _, name = name.partition("-")
                return _jsonl(self._lines(self._find(name))[kind])
        return None

    def _queue_error(self, batch: Batch) -> Json | None:
        limit = self._server.batch_queue
        queued = [each for each in self._server.batches if not (each.error or each.id in self._ended)]
        if (
            limit is None
            or sum(count_input(body) for each in (*queued, batch) for body in each.requests.values()) <= limit
        ):
            return None
        message = f"Enqueued token limit reached for this model. Limit: {limit:,} enqueued tokens."
        return {"code": "token_limit_exceeded", "message": message, "line": None, "param": None}

    def _upload(self, content_type: str, body: bytes) -> Json:
        form = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
        parts = {part.get_param("name", header="Content-Disposition"): part for part in form.walk()}
        content, filename = parts["file"].get_payload(decode=True), parts["file"].get_filename("")
        if parts["purpose"].get_payload() != "batch" or not filename.endswith(".jsonl"):
            raise Refusal(400, "A batch needs a .jsonl file with the purpose 'batch'.")
        assert isinstance(content, bytes)
        self._files[name := f"file-{len(self._files) + 1}"] = content
        facts = {"bytes": len(content), "created_at": int(time.time()), "filename": filename}
        return {"id": name, "object": "file", "purpose": "batch", "status": "processed", **facts}

    def _lines(self, batch: Batch) -> dict[str, list[Json]]:
        files: dict[str, list[Json]] = {"output": [], "error": []}
        for item, result in batch.finished.items():
            response = result and {"status_code": result[0], "request_id": "req", "body": result[1]}
            error = None if result else {"code": "batch_expired", "message": "The request expired."}
            line = {"id": f"batch_req_{item}", "custom_id": item, "response": response, "error": error}
            files["output" if result and result[0] == 200 else "error"].append(line)
        return files

    def _describe(self, batch: Batch) -> Json:
        described = {**batch.order, "id": batch.id, "object": "batch", "created_at": int(batch.created)}
        counts = {"total": len(batch.requests), "completed": 0, "failed": 0}
        if batch.error:
            return {**described, "status": "failed", "errors": {"data": [batch.error]}}
        if self._server.hold_batches:
            return {**described, "status": "in_progress", "request_counts": counts}
        files = self._lines(batch)
        status = "expired" if None in batch.results.values() else "completed"
        return {
            **described,
            **{f"{kind}_file_id": f"{kind}-{batch.id}" if lines else None for kind, lines in files.items()},
            "status": status if batch.cancelled_after is None else "cancelled",
            "request_counts": {**counts, "completed": len(files["output"]), "failed": len(files["error"])},
        }


class AnthropicRoutes(_Routes):
    async def answer(self, request: web.BaseRequest) -> object:
        match request.method, *request.path.split("/")[1:]:
            case "POST", "v1", "messages", "batches":
                batch = self._new(msgspec.json.decode(await request.content.read())["requests"], "params")
                return await self._server.accept_batch(batch, request, "/v1/messages") or self._describe(
                    batch
                )
            case "GET", "v1", "messages", "batches":
                return self._page(request.query.get("limit", "20"), request.query.get("after_id"))
            case "GET", "v1", "messages", "batches", name:
                return self._describe(self._find(name))
            case "GET", "v1", "messages", "batches", name, "results":
                outcomes = _outcomes(self._find(name)).items()
                return _jsonl([{"custom_id": item, "result": outcome} for item, outcome in outcomes])
        return None

    def _describe(self, batch: Batch) -> Json:
        is_held = self._server.hold_batches
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        outcomes = _outcomes(batch)
        for item in batch.requests:
            counts["processing" if is_held else outcomes.get(item, _outcome(None))["type"]] += 1
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "in_progress" if is_held else "ended",
            "request_counts": counts,
            "created_at": datetime.fromtimestamp(batch.created, UTC),
            "expires_at": datetime.fromtimestamp(batch.created + 86400, UTC),
            "cancel_initiated_at": None if batch.cancelled_after is None else datetime.now(UTC),
            "results_url": None if is_held else f"{self._server.url}/v1/messages/batches/{batch.id}/results",
        }


def _outcomes(batch: Batch) -> dict[str, Json]:
    cancelled: dict[str, Json] = {item: {"type": "canceled"} for item in batch.results}
    return cancelled | {item: _outcome(result) for item, result in batch.finished.items()}


def _outcome(result: tuple[int, Json] | None) -> Json:
    if result is None:
        return {"type": "expired"}
    status, body = result
    return {"type": "succeeded", "message": body} if status == 200 else {"type": "errored", "error": body}


BATCH_ROUTES: dict[str, type[OpenAIRoutes | AnthropicRoutes]] = {
    "openai": OpenAIRoutes,
    "anthropic": AnthropicRoutes,
}
