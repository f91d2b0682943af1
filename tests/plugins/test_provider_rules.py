"""What hosted services and LM Studio do apart from the protocol that they share."""

import json

import anthropic
import pytest
from gateways import running_gateway
from hosted_fakes import known_as

import forge
from forge.dialects import api_url
from forge.testing import Answer, Failure, Raw

ONE = "steps: {a: {prompt: Hi}}"
SHAPED = "steps: {a: {prompt: Hi, repairs: 0, schema: {type: object, required: [n]}}}"
NO_REASONING = "steps: {a: {prompt: Hi, reasoning_budget: none}}"
ROWS = f"input: {json.dumps([{'n': n} for n in range(30)])}\nsteps: {{a: {{prompt: '{{{{ n }}}}%s'}}}}"


@pytest.fixture(autouse=True)
def _no_waiting(timings):
    timings(first_backoff=0.001)


def codes(result):
    return [(row["_forge"].get("error") or {}).get("code", "ok") for row in result.rows]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("text", "answer", "code"),
    [
        (SHAPED, Answer(reasoning='{"n": 1}'), "ok"),
        (SHAPED, Answer(reasoning='{"m": 1}'), "INVALID_OUTPUT"),
        (SHAPED, Answer(reasoning='Perhaps {"n": 1}'), "EMPTY_RESPONSE"),
        (SHAPED, Answer(reasoning='{"n": 1}', finish_reason="length"), "TRUNCATED"),
        (SHAPED, Answer('{"n": 1}', reasoning='{"n": 2}'), "ok"),
        (ONE, Answer(reasoning='{"n": 1}'), "EMPTY_RESPONSE"),
    ],
)
def test_lm_studio_gives_json_as_reasoning(run, fake_server, text, answer, code, stream):
    result = run(text, fake_server(answer, "lmstudio"), stream=stream)
    assert (codes(result), result.rows[0]["a"]) == ([code], {"n": 1} if code == "ok" else None)


def test_lm_studio_is_left_with_what_it_had_loaded(run, fake_server):
    server = fake_server(kind="lmstudio", models=["fake", "other"], loaded=["other"])
    assert run(ONE, server).exit_code == 0
    assert (server.loads, server.in_memory()) == (["fake"], ["other"])


def test_forges_own_model_makes_way_in_a_full_lm_studio(run, fake_server):
    async def load(params):
        if server.in_memory():
            return Failure(500, "Model loading was stopped due to insufficient system resources.")
        await server.load(params["model"])
        return {"instance_id": params["model"], "status": "loaded"}

    routes = {"POST /api/v1/models/load": load}
    server = fake_server(kind="lmstudio", models=["fake", "other"], loaded=[], routes=routes)
    result = run("steps: {a: {prompt: Hi}, b: {prompt: '{{ a }}', model: other}}", server)
    assert (result.exit_code, server.in_memory(), "Could not load" in result.stderr) == (0, [], False)


def thinking(signature):
    return {"type": "thinking", "thinking": "Hm", "signature": signature}


@pytest.fixture
def interleaved(fake_server):
    """A Claude whose first reply thinks between its calls, and the blocks of that reply."""
    call = {"type": "tool_use", "name": "now", "input": {}}
    blocks = [thinking("1"), {"type": "text", "text": "One."}, call | {"id": "a"}]
    blocks += [thinking("2"), {"type": "text", "text": "Two."}, call | {"id": "b"}]
    first = Raw(json.dumps({"content": blocks, "stop_reason": "tool_use"}), content_type="application/json")
    return fake_server([first, "Done"], "anthropic"), blocks


def test_claudes_blocks_keep_their_order_through_the_gateway(interleaved, tmp_path):
    (server, blocks), turns = interleaved, [{"role": "user", "content": "Hi"}]
    with (
        running_gateway(tmp_path, {"endpoints": {"e": {"url": server.url, "model": "fake"}}}) as url,
        anthropic.Anthropic(base_url=url, api_key="none") as client,
    ):
        reply = client.messages.create(model="fake", max_tokens=99, messages=turns)
        results = [{"type": "tool_result", "tool_use_id": each, "content": "noon"} for each in "ab"]
        turns += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        client.messages.create(model="fake", max_tokens=99, messages=turns)
    assert server.calls[1].body["messages"][1]["content"] == blocks


def test_claudes_blocks_go_back_in_their_order(pipeline, interleaved):
    server, blocks = interleaved
    with forge.Client(pipeline("", server)) as client:
        turns = [forge.Message("user", "Hi"), client.chat("Hi").as_message()]
        client.chat([*turns, *(forge.Message("tool", "noon", tool_call_id=each) for each in "ab")])
    assert server.calls[1].body["messages"][1]["content"] == blocks


def test_thinking_from_before_an_edit_is_left_out_and_later_thinking_is_kept(pipeline, fake_server):
    def script(call):
        if '"stale"' in json.dumps(call.body):
            cause = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
            return Failure(400, f"messages.1.content.0: {cause}")
        return Answer("Yes", reasoning="Hm", signature="fresh")

    server = fake_server(script, "anthropic")
    stale = forge.Thought("Hm", {"anthropic": {"signature": "stale"}})
    question = forge.Message("user", "Hi")
    turns = [question, forge.Message("assistant", "No", thoughts=(stale,)), question]
    with forge.Client(pipeline("", server, retries=0)) as client:
        client.chat([*turns, client.chat(turns).as_message(), question])
    assert len(server.calls) == 3
    assert server.calls[2].body["messages"][3]["content"][0] == thinking("fresh")


@pytest.mark.parametrize("api", ["openai", "responses"])
def test_an_openai_model_that_must_reason_gets_low(run, fake_server, api):
    server = fake_server("Yes", "openai", models=["gpt-6-astra"])
    assert run(NO_REASONING, server, model="gpt-6-astra", api=api).exit_code == 0
    efforts = [call.body.get("reasoning_effort") or call.body["reasoning"]["effort"] for call in server.calls]
    assert efforts == ["none", "low"]


@pytest.mark.parametrize("listing", [True, False])
def test_a_claude_that_must_think_gets_low(run, fake_server, listing):
    server = fake_server("Yes", "anthropic", models=["claude-fable-5"], listing=listing)
    assert run(NO_REASONING, server, model="claude-fable-5", api="anthropic").exit_code == 0
    assert (server.calls[-1].body["output_config"], len(server.calls)) == ({"effort": "low"}, 2 - listing)


@pytest.mark.parametrize("word", [" abc", " a"])
def test_a_batch_past_the_queue_limit_goes_in_parts(run, fake_server, word):
    server = fake_server("Yes", "openai", batch_queue=4000)
    result = run(ROWS % (word * 400), server, "--batch", retries=0)
    assert (codes(result), len(server.calls)) == (["ok"] * 30, 30)
    assert sum(bool(batch.error) for batch in server.batches) <= 2


def test_a_call_that_no_queue_holds_fails_with_the_reason(run, fake_server):
    result = run(
        f"steps: {{a: {{prompt: {'a ' * 50}}}}}",
        fake_server(kind="openai", batch_queue=10),
        "--batch",
        retries=0,
    )
    assert "Limit: 10 enqueued tokens" in result.stdout + result.stderr


@pytest.mark.parametrize(("period", "code", "wait"), [("Minute", "RATE_LIMIT", 30), ("Day", "QUOTA", None)])
def test_geminis_limits(period, code, wait):
    violations = [{"quotaId": "InputTokensPerMinute"}, {"quotaId": f"GenerateRequestsPer{period}PerProject"}]
    details = [{"violations": violations}, {"retryDelay": "30s"}]
    error = {"message": "You exceeded your current quota", "status": "RESOURCE_EXHAUSTED", "details": details}
    found = forge.dialects.classify(
        forge.HttpResponse(429, {}, json.dumps([{"error": error}]).encode()), None
    )
    assert (found.code, found.retry_after) == (code, wait)


@pytest.mark.parametrize("code", ["json_validate_failed", "tool_use_failed"])
def test_groqs_bad_generation_is_asked_again_unchanged(run, fake_server, code):
    failure = Failure(
        400, "Failed to validate JSON against the schema.", code=code, extra={"failed_generation": "{"}
    )
    server = fake_server([failure, {"n": 1}])
    assert codes(run(SHAPED, server)) == ["ok"]
    assert server.calls[0].body == server.calls[1].body
    server = fake_server(lambda call: "Yes" if call.prompt == "29" else failure)
    assert codes(run(ROWS % "", server, retries=1)) == ["INVALID_OUTPUT"] * 29 + ["ok"]


@pytest.mark.parametrize(
    ("status", "advice", "code", "calls"), [(400, "true", "ok", 2), (500, "false", "SERVER", 1)]
)
def test_x_should_retry_overrides_the_status(run, fake_server, status, advice, code, calls):
    server = fake_server([Failure(status, headers={"x-should-retry": advice}), "Yes"])
    assert (codes(run(ONE, server)), len(server.calls)) == ([code], calls)


@pytest.mark.parametrize(
    ("url", "added"),
    [
        ("https://api.groq.com", "/openai/v1"),
        ("https://api.fireworks.ai", "/inference/v1"),
        ("https://r.services.ai.azure.com/models", ""),
        ("https://phi.eastus2.models.ai.azure.com", "/v1"),
    ],
)
def test_a_services_base_is_completed(url, added):
    assert api_url(forge.Endpoint("e", url), "chat/completions") == f"{url}{added}/chat/completions"


def test_groqs_stream_that_was_stopped_early_is_no_answer(run, fake_server):
    chunks = [
        {"choices": [{"delta": {"content": "Half of"}}], "x_groq": {"id": "r"}},
        {"choices": [{"delta": {}, "finish_reason": "stop"}], "x_groq": {"error": "over_capacity"}},
    ]
    chunks = [each | {"object": "chat.completion.chunk"} for each in chunks]
    server = fake_server(Raw([f"data: {json.dumps(each)}\n\n" for each in chunks]))
    (row,) = run(ONE, server, stream=True, retries=0).rows
    assert (row["a"], "over_capacity" in row["_forge"]["error"]["message"]) == (None, True)


def test_mistrals_names_for_its_settings(run, write, fake_server):
    server = fake_server()
    steps = "steps: {a: {prompt: Hi, seed: 7, top_k: 5, repeat_penalty: 1.1}}"
    run(known_as("mistral", write) + steps, server)
    sent = server.calls[0].body
    assert (sent["random_seed"], sent["top_k"], sent["repetition_penalty"]) == (7, 5, 1.1)
    assert not sent.keys() & {"seed", "repeat_penalty"}


def test_a_field_that_mistral_forbids_is_left_out(run, write, fake_server):
    detail = {"type": "extra_forbidden", "loc": ["body", "stream_options", "include_usage"]}
    said = {"object": "error", "message": {"detail": [detail | {"msg": "Extra inputs are not permitted"}]}}
    refusal = Raw(json.dumps(said), 422, "application/json")
    server = fake_server(lambda call: refusal if "stream_options" in call.body else "Yes")
    assert codes(run(known_as("mistral", write) + ONE, server, stream=True)) == ["ok"]


def test_deepseeks_thinking_is_turned_off(run, write, fake_server):
    server = fake_server()
    run(known_as("deepseek", write) + NO_REASONING, server)
    sent = server.calls[0].body
    assert (sent["thinking"], "reasoning_effort" in sent) == ({"type": "disabled"}, False)


def test_ollamas_cloud_models_need_no_listing(run, fake_server):
    reply = {"model": "big:120b", "message": {"content": "Yes"}, "done": True}
    server = fake_server(kind="ollama", models=["big:120b"], routes={"POST /api/chat": reply})
    assert run(ONE, server, model="big:120b-cloud").rows[0]["a"] == "Yes"
    assert "does not list" in run(ONE, server, model="big:20b").stderr
