"""What counts as a model's answer: who gave it, whether it is whole, and what is no part of it."""

import asyncio
import json
import random

import pytest
from call_scopes import calls_of

from forge import Message, ReasoningDelta, Request, Route, TextDelta
from forge.testing import Answer, Raw

SAY = "steps: {say: {prompt: hi}}\n"
TWO_ROWS = "input: [{n: 1}, {n: 2}]\nsteps: {say: {prompt: 'hi {{ n }}'}}\n"
JSON = "steps: {say: {prompt: hi, schema: {type: object}}}\n"
KEY = "sk-Live9fQ2:xT7mPw4ZbR8cVn"
STREAMED_OR_NOT = pytest.mark.parametrize("stream", [True, False])


def code_of(row):
    return (row["_forge"].get("error") or {}).get("code")


def sse(*chunks):
    return Raw("".join(f"data: {each}\n\n" for each in [*map(json.dumps, chunks), "[DONE]"]))


def unfinished(text, api="openai", stream=True):
    """A reply that ends in good order, but gives no finish reason."""
    if api == "openai":
        body = {"choices": [{"delta" if stream else "message": {"content": text}}]}
        return sse(body) if stream else Raw(json.dumps(body))
    message = {"type": "message", "content": [{"type": "text", "text": text}]}
    events = {"type": "message_start", "message": message}, {"type": "message_stop"}
    return sse(*events) if stream else Raw(json.dumps(message))


@pytest.mark.parametrize(
    ("asked", "answered", "is_same"),
    [
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-4o-mini", "gpt-4o-2024-08-06", False),
        ("gpt-4", "gpt-4o", False),
        ("openai/gpt-4o:nitro", "GPT-4o-mini", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("claude-sonnet-4", "claude-sonnet-4-5-20250929", False),
        ("mistral-large-2407", "mistral-large-2411", False),
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("gpt-4o-2024-08-06", "gpt-4o", True),
        ("gpt-4o-2024-08-06", "openai/gpt-4o-20240806", True),
        ("qwen/qwen3-8b:free", "Qwen/Qwen3-8B", True),
        ("claude-opus-4-0", "claude-opus-4-20250514", True),
        ("mistral-large-latest", "mistral-large-2411", True),
        ("qwen3-8b", "/models/qwen3-8b.gguf", True),
        ("qwen3-8b", "Qwen3-8B-UD-Q4_K_XL.gguf", True),
        ("qwen3-8b", "Qwen/Qwen3-8B-Base-FP8", False),
        ("claude-sonnet-4", "claude-sonnet-4-20250514-v1:0", True),
        ("gpt-4o-prod", "gpt-4o-2024-08-06", True),
        ("fast", "fastchat-t5", True),
    ],
)
def test_names_tell_another_model_from_an_alias(run, fake_server, asked, answered, is_same):
    row = run(SAY, fake_server(Answer("hi", model=answered)), model=asked).rows[0]
    assert (row["say"], code_of(row)) == (("hi", None) if is_same else (None, "MODEL_NOT_FOUND"))


@pytest.mark.parametrize(
    ("asked", "answered", "is_same"),
    [
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("qwen3:8b", "qwen3:14b", False),
        ("gemini-flash-latest", "gemini-3.5-flash", True),
        ("gemini-flash-latest", "gemini-3.5-flash-lite", False),
        ("openrouter/auto", "openai/gpt-4o", True),
        ("@preset/support", "openai/gpt-4o", True),
    ],
)
def test_a_listed_model_answers_only_for_itself_or_a_router(run, fake_server, asked, answered, is_same):
    server = fake_server(Answer("hi", model=answered), models=[asked, answered])
    assert code_of(run(SAY, server, model=asked).rows[0]) == (None if is_same else "MODEL_NOT_FOUND")


@pytest.mark.parametrize(("root", "code"), [("org/base", None), ("org/adapter", "MODEL_NOT_FOUND")])
def test_vllm_may_answer_with_another_name_of_the_same_weights(run, fake_server, monkeypatch, root, code):
    roots = {"first": "org/base", "second": root}
    monkeypatch.setattr(
        "forge.testing.kinds.engines.VLLM.describe",
        lambda _, name: {"id": name, "object": "model", "owned_by": "vllm", "root": roots[name]},
    )
    server = fake_server(Answer("hi", model="first"), "vllm", models=list(roots))
    assert code_of(run(SAY, server, model="second").rows[0]) == code


@STREAMED_OR_NOT
@pytest.mark.parametrize(("api", "kind"), [("openai", "generic"), ("anthropic", "anthropic")])
def test_a_missing_finish_reason_is_retried(run, fake_server, api, kind, stream):
    server = fake_server(["Rome", unfinished("Par", api, stream), "Paris"], kind)
    result = run(TWO_ROWS, server, api=api, stream=stream, max_concurrent=1)
    assert [row["say"] for row in result.rows] == ["Rome", "Paris"]


@pytest.mark.parametrize("kind", ["generic", "vllm", "llama-server", "lmstudio", "ollama"])
def test_a_server_must_give_a_finish_reason_from_the_first_reply(run, fake_server, kind):
    result = run(SAY, fake_server(unfinished("Par"), kind), api="openai", stream=True, retries=0)
    assert code_of(result.rows[0]) == "STREAM_CLOSED"


def test_a_server_that_never_gives_finish_reasons_still_streams(run, fake_server):
    result = run(TWO_ROWS, fake_server(unfinished("Paris")), stream=True, finish_reasons=False)
    assert [row["say"] for row in result.rows] == ["Paris", "Paris"]


ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
TIDIED = [
    ("Paris\n", "", "Paris"),
    (" \r\n\nParis \t\n", "", "Paris"),
    ("\n    return x\n", "", "    return x"),
    ("<think>Hmm.</think>\n\n    return x\n", "Hmm.", "    return x"),
    ("<think>Hmm.</think> Paris", "Hmm.", "Paris"),
    (f"{ANALYSIS}<|channel|>final<|message|>Paris", "Hmm.", "Paris"),
    (f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>[1]<|return|>", "Hmm.", "[1]"),
    ("<|start|>assistant<|channel|>final<|message|>Paris<|end|>", "", "Paris"),
    ("Paris<|im_end|>", "", "Paris"),
    ("<|im_start|>assistant\n<think>Hmm.</think>Paris\n<|im_end|>\n<|endoftext|>\n", "Hmm.", "Paris"),
    ("Paris<|im_end|>\n<|im_start|>user\nAnd Spain?<|im_end|>", "", "Paris"),
    ("<|start_header_id|>assistant<|end_header_id|>\n\nParis<|eot_id|>", "", "Paris"),
    ("Paris<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nMore", "", "Paris"),
    ("<start_of_turn>model\nParis<end_of_turn>\n<eos>", "", "Paris"),
    ("<|channel>thought\nHmm.<channel|>Paris<turn|>", "Hmm.", "Paris"),
    ("[THINK]Hmm.[/THINK]Paris. </s>", "Hmm.", "Paris."),
    ("<|assistant|>\nParis<|end|>\n<|user|>\nMore", "", "Paris"),
    ("Paris<|user|>", "", "Paris"),
    ("Paris<\uff5cend▁of▁sentence\uff5c>", "", "Paris"),
    ("<|START_THINKING|>Hmm.<|END_THINKING|><|START_RESPONSE|>Paris<|END_RESPONSE|>", "Hmm.", "Paris"),
    ("◁think▷Hmm.◁/think▷Paris", "Hmm.", "Paris"),
    ("<seed:think>Hmm.</seed:think>Paris<seed:eos>", "Hmm.", "Paris"),
    ("Write `<|im_end|>` last.<|im_end|>", "", "Write `<|im_end|>` last."),
]
MENTIONS = [
    "ChatML ends a turn with <|im_end|>",
    "The token is:\n<|eot_id|>",
    "<|im_end|> ends a turn.",
    "<|assistant|> starts a turn.",
    "<|channel|> and <|message|> are markers.",
    "It was <s>ten</s>",
    "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>",
    "Join them so:\n```\ntext<|im_end|>\n<|im_start|>user\n```",
    '{"stop": "<|im_end|>"}',
    "1 <",
]
CASES = [*TIDIED, *((text, "", text) for text in MENTIONS)]


@STREAMED_OR_NOT
def test_a_value_holds_no_padding_and_no_leaked_marker(run, write, fake_server, stream):
    cases = [*CASES, ("analysisHmm.assistantfinalParis", "Hmm.", "Paris")]
    write("rows.jsonl", [{"n": n} for n in range(len(cases))])
    server = fake_server(lambda call: cases[int(call.prompt)][0])
    for _ in "bought", "stored":
        result = run("input: rows.jsonl\nsteps: {say: {prompt: '{{ n }}'}}", server, stream=stream)
        assert [row["say"] for row in result.rows] == [answer for _, _, answer in cases]
    assert len(server.calls) == len(cases)


def test_a_live_listener_hears_the_same_in_any_split(pipeline, fake_server):
    server, chance = fake_server(), random.Random(3)

    async def hear(scope, pieces):
        heard = {ReasoningDelta: "", TextDelta: ""}

        async def listener(events):
            for event in events:
                if type(event) in heard:
                    heard[type(event)] += event.text

        chunks = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
        server.script = sse(*chunks, {"choices": [{"finish_reason": "stop"}]})
        reply = await scope.live(Request((Message("user", "hi"),)), Route(), lambda _: listener)
        assert (heard[ReasoningDelta].strip(), heard[TextDelta]) == (reply.reasoning, reply.text), pieces
        return reply.reasoning, reply.text

    async def main():
        async with calls_of(pipeline(SAY, server)) as scope:
            for text, *parts in CASES:
                assert await hear(scope, text) == tuple(parts)
                for _ in range(5):
                    cuts = sorted(chance.choices(range(len(text)), k=3))
                    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
                    assert await hear(scope, pieces) == tuple(parts)

    asyncio.run(main())


@pytest.mark.parametrize(
    "text", ["<|im_end|>", f"{ANALYSIS}<|channel|>commentary to=functions.f<|message|>{{}}<|call|>"]
)
def test_markers_with_no_answer_are_no_success(run, fake_server, text):
    assert code_of(run(SAY, fake_server(text)).rows[0]) == "EMPTY_RESPONSE"


def test_a_reply_that_ended_its_turn_before_the_limit_is_whole(run, fake_server):
    server = fake_server(Answer("Paris<|im_end|>\n<|im_start|>user\nAnd Sp", finish_reason="length"))
    assert run(SAY, server).rows[0]["say"] == "Paris"
    server.script = Answer("It is \n", finish_reason="length")
    assert code_of(run(SAY, server, "--fresh").rows[0]) == "TRUNCATED"


def test_a_later_turn_is_sent_the_reply_with_its_white_space(run, fake_server):
    server = fake_server(["\nRome\n", "Paris\n"])
    assert run("input: [{t: [Italy, France]}]\nsteps: {say: {turns: t}}", server).rows[0]["say"] == [
        "Rome",
        "Paris",
    ]
    assert server.calls[1].messages[1]["content"] == "\nRome\n"


def test_a_repair_sends_the_reply_back_with_its_white_space(run, fake_server):
    server = fake_server(["\nRome\n", "Paris\n"])
    assert run("steps: {say: {prompt: hi, ensure: say == 'Paris'}}", server).rows[0]["say"] == "Paris"
    assert server.calls[1].messages[1]["content"] == "\nRome\n"


@pytest.mark.parametrize(
    "text",
    [
        '{"ok": false, "ok": true}',
        '{"a": [{"ok": false, "\\u006fk": true}]}',
        '```json\n{"ok": false, "ok": true}\n```',
    ],
)
def test_a_repeated_key_is_sent_back_and_then_fails(run, fake_server, text):
    server = fake_server(text)
    assert (code_of(run(JSON, server).rows[0]), len(server.calls)) == ("INVALID_OUTPUT", 3)
    assert '"ok" more than once' in server.calls[1].prompt


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('```python\nprint({"a": 0})\n```\nSo:\n```json\n{"a": 1}\n```', {"a": 1}),
        ('```json\r\n{"a": 1}\r\n```\r\n```sh\r\nls\r\n```', {"a": 1}),
        ('```\nprint(1)\n```\n```JSON\n{"a": 1}\n```', {"a": 1}),
        ('````md\n```json\n{"a": 0}\n```\n````\n```json\n{"a": 1}\n```', {"a": 1}),
        ('```json\n{"a": 0}\n```\n```json\n{"a": 1}\n```', None),
        ('```json\n{"a": 0}\n```\n```\n{"a": 1}\n```', None),
        ('```python\nx\n```\n{"a": 0}\n```python\ny\n```', None),
    ],
)
def test_the_one_json_block_is_taken_from_among_other_code(run, fake_server, text, value):
    assert run(JSON, fake_server(text)).rows[0]["say"] == value


@STREAMED_OR_NOT
@pytest.mark.parametrize("case", [str, str.lower, str.upper])
@pytest.mark.parametrize("field", ["finish_reason", "text"])
def test_an_echoed_key_is_hidden_in_any_field_and_case(
    run, fake_server, monkeypatch, tmp_path, field, case, stream
):
    monkeypatch.setenv("PLANTED", KEY)
    server = fake_server(Answer(**{"text": "hi", field: case(KEY)}, chunk_size=3))
    result = run(SAY, server, api_key_env="PLANTED", stream=stream, retries=0)
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "***" in result.stdout
    assert b"live9fq2" not in (files + (result.stdout + result.stderr).encode()).lower()
