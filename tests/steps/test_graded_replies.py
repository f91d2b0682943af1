"""`run_tools: false`, `allow_refusal` and `logprobs`."""

import json
import math

import pytest

from forge.testing import Answer, Failure, Raw, ToolCall

WEATHER = {"name": "weather", "description": "The forecast.", "parameters": {"type": "object"}}
OFFERED = (
    'input: rows.jsonl\nsteps:\n  a:\n    prompt: Hi\n    tools: "{{ offered }}"\n    run_tools: false\n'
)
APIS = ["openai", "anthropic", "ollama"]


@pytest.mark.parametrize("api", APIS)
def test_each_row_offers_its_own_tools_and_the_calls_are_the_value(run, fake_server, write, api):
    forms = [[{"type": "function", "function": WEATHER}], json.dumps([WEATHER]), [{"name": "clock"}], []]
    write("rows.jsonl", [{"offered": each} for each in forms])
    call = Answer("Looking.", tool_calls=[ToolCall("weather", {"city": "Oslo"})])
    server = fake_server(lambda asked: call if "The forecast." in json.dumps(asked.body) else "No.", kind=api)
    result = run(OFFERED + "  b: {value: _forge.steps.a.tool_calls}", server, api=api)
    made = {"name": "weather", "arguments": {"city": "Oslo"}}
    called, plain = {"text": "Looking.", "calls": [made]}, {"text": "No.", "calls": []}
    assert [row["a"] for row in result.rows] == [called, called, plain, plain], result.stderr
    assert result.rows[0]["b"] == [made | {"result": None}]
    again = run(OFFERED + "  b: {value: _forge.steps.a.tool_calls}", server, api=api)
    assert (again.stdout, len(server.calls)) == (result.stdout, 4)


def test_arguments_that_are_not_json_stay_text_and_ensure_can_ask_again(run, fake_server, write):
    write("rows.jsonl", [{"offered": [WEATHER]}])
    server = fake_server(
        lambda call: Answer(tool_calls=[ToolCall("weather", "{}" if len(call.messages) > 1 else "{city")])
    )
    assert run(OFFERED, server).rows[0]["a"]["calls"] == [{"name": "weather", "arguments": "{city"}]
    [row] = run(OFFERED + "    ensure: a.calls[0].arguments is mapping", server).rows
    assert (row["a"]["calls"][0]["arguments"], server.calls[-1].messages[-1]["role"]) == ({}, "tool")


@pytest.mark.parametrize("offered", [None, "weather", [{"nmae": "x"}], [WEATHER, WEATHER], [{"function": 1}]])
def test_bad_definitions_fail_their_row_unasked(run, fake_server, write, offered):
    write("rows.jsonl", [{"offered": offered}])
    server = fake_server()
    assert (run(OFFERED, server).rows[0]["_forge"]["error"]["code"], server.calls) == ("TEMPLATE", [])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("run_tools: false", "it needs 'tools'"),
        ("tools: '{{ good }}'", "cannot be run"),
        ("tools: '{{ bad }}', run_tools: false", "unknown field `input_schema`"),
        ("tools: '{{ good }}', run_tools: false, schema: {type: object}", "cannot have 'schema'"),
        ("tools: '{{ good }}', run_tools: false}, b: {value: a.call", "Did you mean 'calls'"),
    ],
)
def test_a_mistake_with_offered_tools_is_refused_before_any_call(run, fake_server, keys, message):
    server, variables = fake_server(), "vars: {good: [{name: x}], bad: [{name: x, input_schema: {}}]}"
    result = run(f"{variables}\nsteps: {{a: {{prompt: Hi, {keys}}}}}", server)
    assert (result.exit_code, server.calls, message in result.stderr) == (2, [], True), result.stderr


@pytest.mark.parametrize(
    "refusal",
    [
        Answer("I will not.", finish_reason="content_filter"),
        Failure(400, "I will not.", code="content_filter"),
    ],
)
def test_an_allowed_refusal_is_a_stored_answer_that_is_never_repaired(run, fake_server, refusal):
    server = fake_server(lambda call: refusal if call.prompt == "bad" else {})
    text = "input: [{q: bad}, {q: good}]\nsteps:\n  a:\n    prompt: '{{ q }}'\n    schema: {type: object}\n"
    allowed = text + "    allow_refusal: true\n  b: {value: _forge.steps.a.refused}"
    result = run(allowed, server)
    assert (result.exit_code, [row["b"] for row in result.rows]) == (0, [True, False]), result.stderr
    assert "I will not." in result.rows[0]["a"]
    assert (run(allowed, server).stdout, len(server.calls)) == (result.stdout, 2)
    assert run(text, server).rows[0]["_forge"]["error"]["code"] == "REFUSED"


def with_logprobs(api, *values):
    tokens, message = [{"token": "x", "logprob": each} for each in values], {"content": "Yes"}
    body = {"choices": [{"message": message, "finish_reason": "stop", "logprobs": {"content": tokens}}]}
    return Raw(
        json.dumps({"message": message, "done": True, "logprobs": tokens} if api == "ollama" else body)
    )


SURE = "steps:\n  a: {prompt: Hi, logprobs: true}\n  b: {value: _forge.steps.a.confidence}"


@pytest.mark.parametrize("api", ["openai", "ollama"])
@pytest.mark.parametrize(("values", "confidence"), [((-0.5, -0.25), math.exp(-0.75)), ((0,), 1)])
def test_confidence_is_the_product_over_the_tokens(run, fake_server, api, values, confidence):
    server = fake_server(with_logprobs(api, *values), kind=api)
    result = run(SURE, server, api=api)
    assert (result.rows[0]["b"], server.calls[0].body["logprobs"]) == (confidence, True)
    assert (run(SURE, server, api=api).stdout, len(server.calls)) == (result.stdout, 1)


def test_the_confidence_of_several_replies_is_the_lowest(run, fake_server):
    server = fake_server(lambda call: with_logprobs("openai", -call.number))
    assert run(SURE.replace("Hi,", "Hi, samples: 3,"), server).rows[0]["b"] == math.exp(-3)


@pytest.mark.parametrize(
    ("api", "script"), [*((api, "Yes") for api in APIS), ("openai", with_logprobs("openai", -1, None))]
)
def test_a_server_that_gives_no_logprobs_fails_the_step(run, run_forge, fake_server, api, script):
    result = run(SURE, fake_server(script, kind=api), api=api)
    assert (result.exit_code, "no log probabilities" in result.rows[0]["_forge"]["error"]["message"]) == (
        3,
        True,
    )
    assert "would fail" not in run_forge("plan", "pipeline.yaml").stdout
