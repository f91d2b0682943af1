"""From what a server sends to what a row holds."""

import asyncio
import json
import random

import pytest
from call_scopes import calls_of

from forge import Message, Request, Route, TextDelta
from forge.call.markers import LeakCutter, ReasoningSplitter, without_leak
from forge.testing import Answer, Failure, Raw, Usage

SAY = "steps: {say: {prompt: hi}}\n"
JSON = "steps: {say: {prompt: hi, schema: {type: object, properties: {a: {type: string}}, required: [a]}}}\n"
GUARD = "models: {fake: {transcript_guard: true}}\n"
STREAMED_OR_NOT = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(autouse=True)
def short_waits(timings):
    timings(first_backoff=0.01)


@pytest.fixture
def relay(pipeline):
    """The reply, and the text that a live listener heard."""

    async def relay(path):
        heard = []

        async def listener(events):
            heard.extend(event.text for event in events if isinstance(event, TextDelta))

        async with calls_of(path) as scope:
            reply = await scope.live(Request((Message("user", "hi"),)), Route(), lambda _: listener)
        return reply, "".join(heard)

    return lambda text, server: asyncio.run(relay(pipeline(text, server)))


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def sse(*chunks, newline="\n"):
    lines = [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
    return "".join(f"data: {line}{newline * 2}" for line in lines).encode()


def code_of(result):
    return result.rows[0]["_forge"]["error"]["code"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "size"), [("你好 🙂\u2028é", 1), ("字x" * 500_000, 65_521)], ids=["by the byte", "2 MB"]
)
def test_any_split_gives_the_same_text(run, fake_server, text, size, newline):
    body = sse(delta(content=text), delta("stop"), newline=newline)
    server = fake_server(Raw([body[at : at + size] for at in range(0, len(body), size)], chunk_delay=0.0005))
    assert run(SAY, server).rows[0]["say"] == text


@pytest.mark.parametrize(
    "fragments",
    [
        [(0, "x", "f", '{"a"'), (1, "y", "g", '{"b"'), (0, None, None, ":1}"), (1, None, None, ":2}")],
        [(None, "x", "f", '{"a"'), (None, None, None, ":1}"), (None, "y", "g", '{"b":2}')],
        [(0, "x", "f", '{"a":1}'), (0, "y", "g", '{"b":2}')],
        [(None, None, "f", {"a": 1}), (None, None, "g", {"b": 2})],
    ],
    ids=["interleaved", "no index", "one index", "objects"],
)
def test_tool_calls_arrive_whole_and_apart(relay, fake_server, fragments):
    chunks = [
        delta(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])
        for index, id, name, arguments in fragments
    ]
    reply, _ = relay(SAY, fake_server(Raw(sse(*chunks, delta("tool_calls")))))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", '{"a":1}'), ("g", '{"b":2}')]


@STREAMED_OR_NOT
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('<think>{"a": "draft"}</think>\n{"a": "final"}', "final"),
        ('{"a": "draft"}\n</think>\n\n{"a": "final"}', "final"),
        ('{"a": "<think>kept</think>"}', "<think>kept</think>"),
        ('<think>hm</think>{"a": "x</think>y"}', "x</think>y"),
        ('<think>```json\n{"a": "draft"}\n```</think>```json\n{"a": "final"}\n```', "final"),
    ],
)
def test_the_final_json_comes_unaltered(run, fake_server, text, value, stream):
    server = fake_server(Answer(text, chunk_size=3))
    assert (run(JSON, server, stream=stream).rows[0]["say"], len(server.calls)) == ({"a": value}, 1)


def test_a_live_listener_hears_no_reasoning_as_text(relay, fake_server):
    reply, heard = relay(SAY, fake_server(Answer("<think>hm</think>\n\nParis", chunk_size=2)))
    assert (reply.reasoning, reply.text, heard) == ("hm", "Paris", "Paris")


def any_split(text, chance):
    cuts = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def test_reasoning_is_parted_alike_for_any_split():
    chance = random.Random(1)
    for _ in range(3000):
        opener, closer = chance.choice([("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("", "")])
        thought = "".join(chance.choices(["a", " ", "\n", "<", "</thin", opener], k=5)) if opener else ""
        answer = chance.choice(["x", "<b", "[1", "<thinx"])
        answer += "".join(chance.choices(["b", "\n", "<think>", "</think>"], k=3))
        text = f"\n{opener}{thought}{closer} \n{answer}" if opener else answer
        splitter = ReasoningSplitter()
        parts = [*map(splitter.feed, any_split(text, chance)), splitter.end()]
        assert tuple(map("".join, zip(*parts, strict=True))) == (thought, answer)


def test_a_leak_is_cut_alike_for_any_split():
    chance = random.Random(2)
    for _ in range(3000):
        kept = "".join(chance.choices(["a", "\n", "\nUse", "x User:", "\nHuman "], k=5))
        text = kept + chance.choice(["", "\nUser: more\nSystem: x", "\nAssistant:"])
        cutter = LeakCutter()
        assert "".join(map(cutter.feed, any_split(text, chance))) + cutter.end() == without_leak(text) == kept


@STREAMED_OR_NOT
def test_transcript_guard_cuts_the_reply_and_the_history(run, fake_server, stream):
    server = fake_server(Answer("Paris\nUser: and Spain?", chunk_size=2, finish_reason="length"))
    steps = 'steps: {say: {prompt: hi, messages: [{role: assistant, content: "Yes\\nHuman: no"}]}}'
    assert run(GUARD + steps, server, stream=stream).rows[0]["say"] == "Paris"
    assert server.calls[0].messages[0]["content"] == "Yes"
    assert "\nUser:" in server.calls[0].body["stop"]
    server.script = "Paris\nUser: and Spain?"
    assert run(steps, server, stream=stream).rows[0]["say"] == server.script


@pytest.mark.parametrize(("text", "kept"), [("Paris\nUser: more", "Paris"), ("Paris\nUse", "Paris\nUse")])
def test_transcript_guard_holds_for_a_live_listener(relay, fake_server, text, kept):
    reply, heard = relay(GUARD + SAY, fake_server(Answer(text, chunk_size=1)))
    assert reply.text == heard == kept


def test_prose_in_place_of_json_is_sent_back_and_then_fails(run, fake_server):
    server = fake_server("Sure, here you are.")
    assert (code_of(run(JSON, server)), len(server.calls)) == ("INVALID_OUTPUT", 3)


def test_refused_json_modes_are_remembered_and_replies_still_validated(run, fake_server):
    def script(call):
        if mode := call.body.get("response_format"):
            return Failure(400, f"response_format {mode['type']} is not supported")
        return {"a": 1} if call.number == 3 else {"a": "ok"}

    server = fake_server(script)
    result = run(JSON + "input: [{n: 1}, {n: 2}]", server, retries=0, max_concurrent=1)
    assert [row["say"] for row in result.rows] == [{"a": "ok"}] * 2
    modes = [call.body.get("response_format", {}).get("type") for call in server.calls]
    assert modes == ["json_schema", "json_object", None, None, None]


@STREAMED_OR_NOT
@pytest.mark.parametrize(
    "answer",
    [
        Raw('{"error": {"message": "upstream broke"}}', content_type="application/json"),
        Raw("<html>Sign in</html>", content_type="text/html"),
        Raw("{}", content_type="application/json"),
        Raw(""),
        Answer(" \n"),
        Answer("<think>only this</think>"),
    ],
    ids=["error", "html", "no choices", "no body", "blank", "only reasoning"],
)
def test_a_200_without_an_answer_is_no_success(run, fake_server, answer, stream):
    server = fake_server(answer)
    result = run(SAY, server, stream=stream)
    assert (result.exit_code, result.rows[0]["say"]) == (3, None)
    server.script = "mended"
    assert run(SAY, server, stream=stream).rows[0]["say"] == "mended"


@STREAMED_OR_NOT
@pytest.mark.parametrize("asked", ["absent", "alpha"])
def test_another_models_reply_is_refused(run, fake_server, asked, stream):
    server = fake_server(Answer("hi", model="beta"), "lmstudio", models=["alpha", "beta"])
    result = run(SAY, server, model=asked, stream=stream)
    assert (code_of(result), result.rows[0]["say"]) == ("MODEL_NOT_FOUND", None)
    assert "alpha, beta" in result.stderr


def test_streamed_and_blocking_calls_cost_the_same(run, fake_server, tmp_path):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 600}}
    whole = Answer("ok", usage=Usage(1000, 100, 600))
    early = Raw(sse(delta(content="ok") | {"usage": usage}, delta("stop") | {"usage": None}))
    priced = SAY + "models: {fake: {price: {input: 10, output: 50, cached_input: 1}}}"
    for answer, stream in (whole, False), (whole, True), (early, True):
        run(priced, fake_server(answer), "--fresh", "--metrics-file", "metrics.txt", stream=stream)
        lines = (tmp_path / "metrics.txt").read_text().splitlines()
        costs = [float(line.split()[-1]) for line in lines if line.startswith("forge_cost")]
        assert costs == [pytest.approx((400 * 10 + 600 * 1 + 100 * 50) / 1e6)]


def test_a_refused_field_is_left_out_only_if_a_preset_set_it(run, fake_server):
    refusal = Failure(400, "Unrecognized request argument supplied: top_k")
    server = fake_server(lambda call: refusal if "top_k" in call.body else "ok")
    assert run("steps: {say: {prompt: hi, preset: code}}", server, retries=0).rows[0]["say"] == "ok"
    assert server.calls[-1].body["temperature"] == 0.2
    result = run("steps: {say: {prompt: hi, preset: code, top_k: 7}}", server)
    assert (code_of(result), server.calls[-1].body["top_k"]) == ("INVALID_REQUEST", 7)


def test_connections_to_llama_cpp_are_not_reused(run, fake_server):
    server = fake_server(Raw([sse(delta("stop", content="ok"))], headers={"Server": "llama.cpp"}))
    result = run(SAY + "input: [{n: 1}, {n: 2}, {n: 3}]", server, retries=0, max_concurrent=1)
    assert result.exit_code == 0
    assert [call.headers.get("Connection") for call in server.calls[1:]] == ["close"] * 2
