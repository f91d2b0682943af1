"""A dialect's reply, streamed and whole.

Only CallError may escape. Any split gives the same events or the same error code. Blocks open and close
in turn, the reply can be stored, and a live listener hears the text that the reply holds.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import atheris
import msgspec
import pytest  # noqa: F401  Imported here so that it is not instrumented.
from harness import any_split, fuzz, graft, places

sys.path += [str(Path(__file__).parents[1] / each) for each in ("plugins", "support")]
with atheris.instrument_imports(include=["forge", "forge_plugins"]):
    import test_dialect_replies as known

    from forge import CallError, Finish, Reply, TextDelta
    from forge.call.answers import LiveEvents
    from forge.call.markers import split_reasoning
    from forge.call.reader import ReplyBuilder

API = sys.argv.pop(1)
TARGET = SimpleNamespace(settings=SimpleNamespace(transcript_guard=False))
MORE = {
    "openai": [
        *([known.delta(tool_calls=[each]) for each in shape] for shape in known.SHAPES.values()),
        [known.delta(content="<think>a"), known.delta("length", content="</think> b", refusal="No")],
        [known.delta(content=[{"type": "thinking", "thinking": [{"text": "a"}]}, {"text": "b"}])],
        [known.delta(reasoning_details=[{"type": "reasoning.text", "text": "a"}], tool_calls=[known.CALL])],
    ],
    "anthropic": [
        known.block(0, {"type": "thinking"}, {"thinking": "a", "signature": "s"}),
        known.block(0, {"type": "redacted_thinking", "data": "d"}),
    ],
    "ollama": [[{"message": {"content": "<think>a</think>b"}}]],
}
ERROR = {"error": {"message": "no", "code": 429, "param": ["a"], "metadata": {"raw": "{}"}, "details": {}}}
REPLIES = [known.STREAMS[API], [ERROR], *([*each, known.STREAMS[API][-1]] for each in MORE[API])]
DONORS = list(places([*REPLIES, known.BODIES[API]]))


def heard_live(events):
    heard = []

    async def listener(events):
        heard.extend(events)

    with suppress(StopIteration):
        LiveEvents(TARGET, listener)(events).send(None)
    return heard


def check(data):
    for streamed in (True, False):
        events = known.outcome(API, [data], streamed)
        assert known.outcome(API, any_split(data), streamed) == events
        if isinstance(events, str):
            continue
        known.blocks(events)
        assert [each for each in events if isinstance(each, Finish)] == events[-1:]
        assembly = ReplyBuilder()
        assembly.add(events)
        with suppress(CallError):
            reply = assembly.reply()
            assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
            assert len({call.id for call in reply.tool_calls}) == len(reply.tool_calls)
            heard = heard_live(events)
            known.blocks(heard)
            said = "".join(each.text for each in heard if isinstance(each, TextDelta))
            assert said == split_reasoning(reply.text, opener_may_be_missing=False)[1]


def mutate(data, chance):
    with suppress(ValueError, IndexError, RecursionError):
        chunks = [json.loads(line.removeprefix(b"data:")) for line in data.splitlines() if line]
        graft(chunks, DONORS, chance)
        return known.framed(API, *chunks) if data.startswith(b"data:") else known.lines(*chunks)
    return None


FRAMES = b'\xef\xbb\xbf: ping\r\n\r\nid: 1\rdata: [DONE]\n\nevent: error\ndata: {"a":\ndata: 1}\n\nerror: x\n'
fuzz(
    check, [*(known.framed(API, *each) for each in REPLIES), known.encode(known.BODIES[API]), FRAMES], mutate
)
