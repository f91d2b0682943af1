"""Translators: every reply is fed whole, byte by byte and in random pieces."""

import json
import random
from types import SimpleNamespace

import pytest

import forge
from forge import BlockEnd, BlockStart, CallError, Finish, ServerInfo, TextDelta, Usage, UsageReport
from forge_plugins.dialects.anthropic import AnthropicDialect
from forge_plugins.dialects.ollama import OllamaDialect
from forge_plugins.dialects.openai import OpenAIDialect

DIALECTS = {"openai": OpenAIDialect, "anthropic": AnthropicDialect, "ollama": OllamaDialect}
CONTEXT = SimpleNamespace(http=None)
# These streams leave out all that a test is not about, the finish reason too.
ENDPOINT = forge.Endpoint("e", "http://host", finish_reasons=False)
TARGET = forge.Target(ENDPOINT, "m", forge.ModelSettings(), ServerInfo(), None)
DONE = b"data: [DONE]\n\n"


def encode(value):
    return json.dumps(value, ensure_ascii=False).encode()


def sse(*chunks):
    return b"".join(b"data: " + encode(each) + b"\n\n" for each in chunks)


def lines(*chunks):
    return b"".join(encode(each) + b"\n" for each in chunks)


def delta(finish=None, **fields):
    return {"model": "m", "choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def outcome(api, pieces, streamed=True):
    translator = DIALECTS[api](CONTEXT).translator(TARGET, streamed)
    try:
        return [event for piece in pieces for event in translator.feed(piece)] + translator.end()
    except CallError as error:
        return error.code


def translate(api, data, streamed=True):
    """The events or the error code, which must be the same for every split."""
    whole = outcome(api, [data], streamed)
    assert outcome(api, [bytes([byte]) for byte in data], streamed) == whole
    for seed in range(10):
        cuts = sorted(random.Random(seed).choices(range(len(data) + 1), k=8))
        assert (
            outcome(api, [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], streamed)
            == whole
        )
    return whole


def blocks(events):
    """Each block as [kind or tool name, id, text, signature]. Checks that blocks open and close in turn."""
    found, still_open = [], set()
    for event in events:
        if isinstance(event, BlockStart):
            assert event.index == len(found)
            found.append([event.name or event.kind, event.id, "", None])
            still_open.add(event.index)
        elif isinstance(event, BlockEnd):
            found[event.index][3] = event.signature
            still_open.remove(event.index)
        elif event.type.endswith("-delta"):
            assert event.index in still_open
            found[event.index][2] += event.text
    assert not still_open
    return found


def block(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": each} for each in deltas),
        {"type": "content_block_stop", "index": index},
    ]


CALL = {"id": "c1", "function": {"name": "add", "arguments": '{"n":1}'}}
OPENAI_USAGE = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 5}}
CLAUDE_USAGE = {
    "input_tokens": 2,
    "cache_read_input_tokens": 5,
    "cache_creation_input_tokens": 2,
    "output_tokens": 1,
}
OLLAMA_CALL = {"id": "c1", "function": {"name": "add", "arguments": {"n": 1}}}
OLLAMA_END = {"model": "m", "done": True, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 4}
STREAMS = {
    "openai": [
        {"choices": [], "model": ""},
        delta(role="assistant", content=""),
        {**delta(reasoning="hm"), "usage": OPENAI_USAGE},
        delta(content="你好"),
        delta(content=" 🙂\u2028"),
        delta(tool_calls=[CALL]),
        delta("stop"),
    ],
    "anthropic": [
        {"type": "message_start", "message": {"model": "m", "content": [], "usage": CLAUDE_USAGE}},
        {"type": "ping"},
        *block(0, {"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "hm"}),
        *block(1, {"type": "text", "text": ""}, {"text": "你好"}, {"text": " 🙂\u2028"}),
        *block(
            2,
            {"type": "tool_use", "id": "c1", "name": "add", "input": {}},
            {"partial_json": '{"n"'},
            {"partial_json": ":1}"},
        ),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 4}},
        {"type": "message_stop"},
    ],
    "ollama": [
        {"message": {"thinking": "hm", "content": ""}},
        {"message": {"content": "你好"}},
        {"message": {"content": " 🙂\u2028", "tool_calls": [OLLAMA_CALL]}},
        OLLAMA_END,
    ],
}
TEXT = "你好 🙂\u2028"
BODIES = {
    "openai": {
        "model": "m",
        "choices": [{"message": {"reasoning": "hm", "content": TEXT, "tool_calls": [CALL]}}],
        "usage": OPENAI_USAGE,
    },
    "anthropic": {
        "model": "m",
        "content": [
            {"type": "thinking", "thinking": "hm"},
            {"type": "text", "text": TEXT},
            {"type": "tool_use", "id": "c1", "name": "add", "input": {"n": 1}},
        ],
        "stop_reason": "tool_use",
        "usage": {**CLAUDE_USAGE, "output_tokens": 4},
    },
    "ollama": {"message": {"thinking": "hm", "content": TEXT, "tool_calls": [OLLAMA_CALL]}, **OLLAMA_END},
}
USAGES = {"openai": Usage(9, 4, 5), "anthropic": Usage(9, 4, 5, 2), "ollama": Usage(9, 4)}


def framed(api, *chunks):
    return (lines if api == "ollama" else sse)(*chunks)


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_streamed_and_blocking_replies_agree(api, ending):
    streamed = translate(api, b"\xef\xbb\xbf" + framed(api, *STREAMS[api]).replace(b"\n", ending))
    whole = translate(api, b"\xef\xbb\xbf" + encode(BODIES[api]), streamed=False)
    assert blocks(streamed) == blocks(whole)
    assert [each[:3] for each in blocks(whole)] == [
        ["reasoning", "", "hm"],
        ["text", "", TEXT],
        ["add", "c1", '{"n":1}'],
    ]
    assert streamed[-2:] == whole[-2:] == [UsageReport(USAGES[api]), Finish("tool_calls", "m")]


@pytest.mark.parametrize("api", DIALECTS)
def test_a_stream_cut_at_any_byte_is_closed(api):
    data = framed(api, *STREAMS[api]).rstrip()
    assert {outcome(api, [data[:length]]) for length in range(len(data))} == {"STREAM_CLOSED"}
    assert outcome(api, [data])[-1] == Finish("tool_calls", "m")


def test_keep_alives_give_no_events():
    translator = OpenAIDialect(CONTEXT).translator(TARGET, True)
    assert (
        translator.feed(b": ping\n\ndata:\n\ndata: \n\n" + sse({"choices": []}, delta(role="assistant")))
        == []
    )


def test_data_lines_join_and_done_alone_ends_a_reply():
    events = translate("openai", b'id: 1\ndata:{"choices":\ndata: [{"delta":{"content":"a"}}]}\n\n' + DONE)
    assert events == [BlockStart(0, "text"), TextDelta(0, "a"), BlockEnd(0), Finish("stop")]


def test_a_two_megabyte_line_in_small_pieces():
    data = sse(delta("stop", content="é" * 1_000_000))
    assert (
        blocks(outcome("openai", [data[at : at + 7] for at in range(0, len(data), 7)]))[0][2]
        == "é" * 1_000_000
    )


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([delta("length", content="a"), delta("stop")], "length"),
        ([delta("length", tool_calls=[CALL])], "length"),
        ([delta("content_filter")], "refusal"),
        ([delta(refusal="No."), delta("stop")], "refusal"),
        ([delta("", content="a"), delta("tool_calls")], "stop"),
    ],
)
def test_finish_reasons(chunks, reason):
    assert translate("openai", sse(*chunks))[-1].reason == reason


@pytest.mark.parametrize(
    ("api", "data", "code"),
    [
        ("openai", sse(delta(role="assistant"), {"error": {"message": "boom"}}) + DONE, "SERVER"),
        ("openai", sse({"error": {"message": "slow down", "code": 429}}), "RATE_LIMIT"),
        (
            "openai",
            sse({"object": "error", "message": "maximum context length is 9", "code": 400}),
            "OVERFLOW",
        ),
        ("openai", sse({"choices": [{"error": {"message": "no", "code": 402}}]}), "QUOTA"),
        ("openai", sse(delta("stop", content="a"), {"error": "boom"}), "SERVER"),
        ("openai", sse(delta(content="a")) + b'event: error\ndata: {"message": "boom"}\n\n' + DONE, "SERVER"),
        (
            "openai",
            b'error: {"code":400,"message":"exceeds the available context size"}\n\n' + DONE,
            "OVERFLOW",
        ),
        ("openai", b'{\n "error": {"code": "insufficient_quota"}\n}', "QUOTA"),
        ("openai", sse(delta("abort", content="a")) + DONE, "SERVER"),
        ("openai", sse(delta("error", content="a")) + DONE, "SERVER"),
        ("openai", sse(delta(content="a")) + b'data: {"choi\n\n' + sse(delta("stop")), "SERVER"),
        ("openai", sse(delta("stop", tool_calls=[{"function": {"arguments": "{}"}}])), "SERVER"),
        (
            "anthropic",
            sse(STREAMS["anthropic"][0], {"type": "error", "error": {"type": "overloaded_error"}}),
            "SERVER",
        ),
        ("anthropic", sse(*STREAMS["anthropic"][:-1]) + DONE, "STREAM_CLOSED"),
        ("anthropic", sse(*STREAMS["anthropic"][:5], *STREAMS["anthropic"]), "SERVER"),
        (
            "anthropic",
            sse({"type": "message_delta", "delta": {"stop_reason": "schema_enforcement_failed"}}),
            "INVALID_OUTPUT",
        ),
        ("ollama", lines({"message": {"content": "a"}}, {"error": "runner crashed"}), "SERVER"),
        ("ollama", lines({"done": True, "done_reason": "load"}), "SERVER"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_failure_under_200_is_never_a_success(api, data, code):
    assert translate(api, data) == code


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    "data", [b"<html>\n<title>Sign in</title>\n</html>\n", b"\xff\xfe\n", b"[1]\n", b'{"error": "x"}']
)
def test_junk_is_a_server_error(api, streamed, data):
    assert translate(api, data, streamed) == "SERVER"


def fragment(name=None, arguments=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


A, B = '{"a":{}}', '{"b":2}'
SHAPES = {
    "by index": [
        fragment("f", "", index=0, id="x"),
        fragment(None, A, index=0),
        fragment("g", B, index=1, id="y"),
    ],
    "interleaved": [
        fragment("f", A[:3], index=0),
        fragment("g", B[:3], index=1),
        fragment(None, A[3:], index=0),
        fragment(None, B[3:], index=1),
    ],
    "no index": [fragment("f", A[:3], id="x"), fragment(None, A[3:]), fragment("g", B, id="y")],
    "one index for all": [fragment("f", A, index=0, id="x"), fragment("g", B, index=0, id="y")],
    "one id for all": [fragment("f", A, index=0, id="x"), fragment("g", B, index=1, id="x")],
    "neither": [fragment("f", A), fragment("g", B)],
    "name repeated": [
        fragment("f", A[:5], index=0),
        fragment("f", A[5:], index=0),
        fragment("g", B, index=1),
    ],
    "name last": [fragment(None, A, index=0), fragment("g", B, index=1), fragment("f", index=0)],
    "a new id each time": [
        fragment("f", A[:3], index=0, id="x"),
        fragment("", A[3:], index=0, id="z"),
        fragment("g", B, index=1),
    ],
    "objects": [fragment("f", {"a": {}}, index=0), fragment("g", {"b": 2}, index=1)],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_tool_calls_come_whole_and_apart(shape):
    first, second = blocks(
        translate("openai", sse(*(delta(tool_calls=[each]) for each in SHAPES[shape])) + DONE)
    )
    assert [first[0], first[2], second[0], second[2]] == ["f", A, "g", B]
    assert first[1] and second[1] and first[1] != second[1]


def test_repeated_and_argumentless_calls_stay_apart():
    calls = [fragment("now", ""), fragment("f", A), fragment("f", A)]
    found = blocks(translate("openai", sse(*(delta(tool_calls=[each]) for each in calls)) + DONE))
    assert [(each[0], each[2]) for each in found] == [("now", "{}"), ("f", A), ("f", A)]


def test_signatures_are_kept_with_their_blocks():
    signed = block(0, {"type": "thinking"}, {"signature": "s"}, {"signature": "t"})
    redacted = block(1, {"type": "redacted_thinking", "data": "d"})
    assert blocks(translate("anthropic", sse(*signed, *redacted, {"type": "message_stop"}))) == [
        ["reasoning", "", "", {"anthropic": {"signature": "st"}}],
        ["reasoning", "", "", {"anthropic": {"data": "d"}}],
    ]
    pieces = [{"type": "reasoning.text", **part} for part in ({"text": "a"}, {"text": "b", "signature": "s"})]
    chunks = [*(delta(reasoning_details=[each]) for each in pieces), delta("stop", tool_calls=[CALL])]
    assert blocks(translate("openai", sse(*chunks)))[0][3] == {
        "openai": {"reasoning_details": [{"type": "reasoning.text", "text": "ab", "signature": "s"}]}
    }


def mutations(value):
    """`value` with each part in turn replaced by values of every other type."""
    yield from (None, True, -1, 1e400, 10**30, "x", [], [None], {}, {"error": [{}]})
    if isinstance(value, dict):
        yield from ({**value, key: new} for key in value for new in mutations(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], new, *value[at + 1 :]] for new in mutations(item))


@pytest.mark.parametrize("api", DIALECTS)
def test_wrongly_typed_json_gives_a_reply_or_a_call_error(api):
    results = [outcome(api, [encode(each)], streamed=False) for each in mutations(BODIES[api])]
    results += [
        outcome(api, [framed(api, *each)]) for each in mutations(STREAMS[api]) if isinstance(each, list)
    ]
    results.append(outcome(api, [b'{"error":' + b"[" * 100_000], streamed=False))
    assert "SERVER" in results
    assert all(isinstance(result, str) or isinstance(result[-1], Finish) for result in results)
