"""What the instant server says, in each dialect: one body when blocking, a list of frames when streamed."""

import base64
import json
import math
import struct
from typing import Any

DIMENSIONS = 384
MODEL = "stub"
INPUT_TOKENS = 40
Reply = tuple[dict[str, Any], list[str]]


def openai(pieces: list[str]) -> Reply:
    head = {"id": "chatcmpl-instant", "created": 0, "model": MODEL}
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": len(pieces),
        "total_tokens": INPUT_TOKENS + len(pieces),
    }
    message = {"role": "assistant", "content": "".join(pieces)}
    whole = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}
    deltas = [{"role": "assistant"}, *({"content": piece} for piece in pieces), {}]
    parts: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}]}
        for delta in deltas
    ]
    parts.append({"choices": [], "usage": usage})
    frames = [f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | part)}\n\n" for part in parts]
    return head | {"object": "chat.completion"} | whole, [*frames, "data: [DONE]\n\n"]


def openai_tool_call(name: str) -> Reply:
    whole, frames = openai([])
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": name, "arguments": "{}"}}
    whole["choices"][0]["message"]["tool_calls"] = [call]
    frames.insert(1, f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'tool_calls': [call]}}]})}\n\n")
    return whole, frames


def responses(pieces: list[str]) -> Reply:
    head = {"id": "resp_instant", "object": "response", "model": MODEL}
    item = {"id": "msg_instant", "type": "message", "role": "assistant", "content": []}
    done = item | {"status": "completed", "content": [{"type": "output_text", "text": "".join(pieces)}]}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": len(pieces)}
    whole = head | {"status": "completed", "output": [done], "usage": usage}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events: list[dict[str, Any]] = [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *({"type": "response.output_text.delta", **place, "delta": piece} for piece in pieces),
        {"type": "response.output_item.done", "output_index": 0, "item": done},
        {"type": "response.completed", "response": whole},
    ]
    return whole, _named_events(events)


def _named_events(events: list[dict[str, Any]]) -> list[str]:
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]


def anthropic(pieces: list[str]) -> Reply:
    head = {"id": "msg_instant", "type": "message", "role": "assistant", "model": MODEL}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": len(pieces)}
    stop = {"stop_reason": "end_turn", "stop_sequence": None}
    events: list[dict[str, Any]] = [
        {"type": "message_start", "message": head | {"content": [], "usage": usage | {"output_tokens": 0}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": piece}}
            for piece in pieces
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]
    whole = head | stop | {"content": [{"type": "text", "text": "".join(pieces)}], "usage": usage}
    return whole, _named_events(events)


def ollama(pieces: list[str]) -> Reply:
    def part(text: str) -> dict[str, Any]:
        return {"model": MODEL, "message": {"role": "assistant", "content": text}, "done": False}

    end = {"done": True, "done_reason": "stop", "prompt_eval_count": INPUT_TOKENS, "eval_count": len(pieces)}
    lines = [*map(part, pieces), part("") | end]
    return part("".join(pieces)) | end, [json.dumps(line) + "\n" for line in lines]


def embeddings(count: int) -> object:
    numbers = [math.sin(place) / 14 for place in range(DIMENSIONS)]
    vector = base64.b64encode(struct.pack(f"<{DIMENSIONS}f", *numbers)).decode()
    data = [{"object": "embedding", "index": index, "embedding": vector} for index in range(count)]
    usage = {"prompt_tokens": 16 * count, "total_tokens": 16 * count}
    return {"object": "list", "model": MODEL, "data": data, "usage": usage}
