"""The Responses API: what is sent, what is read, and when forge chooses it."""

import json

import pytest
from hosted_fakes import known_as

import forge
from forge.testing import Answer, Cut, Failure, Raw, StreamError, ToolCall, Usage

ONE = "steps: {a: {prompt: Hi, max_tokens: 20}}"
OFFERED = 'steps: {a: {prompt: Hi, run_tools: false, tools: \'{{ [{"name": "now"}] }}\', %s}}'
NOW = '''
    import forge

    def now(zone: str = "UTC") -> str:
        """The time."""
        return "noon"

    @forge.hookimpl
    def forge_tools():
        return {"now": now}
'''
TOOL_LOOP = "plugins: [now.py]\nsteps: {a: {prompt: Hi, tools: [now]}}"
COUNTS = {"input_tokens": 5, "output_tokens": 2}
both_ways = pytest.mark.parametrize("stream", [True, False])


def error_of(result):
    return result.rows[0]["_forge"]["error"]


def message(text, **fields):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
        **fields,
    }


def whole(*output, **fields):
    body = {"object": "response", "status": "completed", "output": output, "usage": COUNTS, **fields}
    return Raw(json.dumps(body), content_type="application/json")


def events(*named):
    return Raw([f"data: {json.dumps({'type': f'response.{name}', **fields})}\n\n" for name, fields in named])


def calls_then_answers(call):
    has_result = call.messages[-1]["role"] == "tool"
    return "It is noon." if has_result else Answer(reasoning="Ask.", tool_calls=[ToolCall("now")])


@both_ways
@pytest.mark.parametrize("kind", ["generic", "openai", "llama-server", "ollama", "vllm", "lmstudio"])
def test_a_tool_loop_replays_reasoning_and_stores_nothing(run, write, fake_server, kind, stream):
    write("now.py", NOW)
    server = fake_server(calls_then_answers, kind)
    assert run(TOOL_LOOP, server, api="responses", stream=stream).rows[0]["a"] == "It is noon."
    first, second = (call.body for call in server.calls)
    assert (first["store"], first["stream"], first["tools"][0]["strict"]) == (False, stream, False)
    summary = [{"type": "summary_text", "text": "Ask."}]
    assert second["input"][1:] == [
        {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "fake-signature"},
        {"type": "function_call", "call_id": "call_1_0", "name": "now", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1_0", "output": "noon"},
    ]


@both_ways
@pytest.mark.parametrize("kind", ["openai", "llama-server", "ollama", "vllm"])
def test_a_cut_reply_is_never_a_success(run, fake_server, kind, stream):
    server = fake_server(Answer("One two", finish_reason="length"), kind)
    assert error_of(run(ONE, server, api="responses", stream=stream))["code"] == "TRUNCATED"


def test_a_reply_that_fills_the_window_is_cut(run, fake_server):
    server = fake_server(Answer("One two", usage=Usage(12, 500)), "llama-server", window=512)
    assert error_of(run("steps: {a: {prompt: Hi}}", server, api="responses"))["code"] == "TRUNCATED"


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (Cut("One", clean=True), "STREAM_CLOSED"),
        (StreamError(text="One"), "SERVER"),
        (Answer("No", finish_reason="content_filter"), "REFUSED"),
        (whole({"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}), "REFUSED"),
        (whole(message("One"), status="cancelled"), "SERVER"),
        (whole(message("One"), usage=None), "TRUNCATED"),
        (whole(message("Let me see.", phase="commentary")), "EMPTY_RESPONSE"),
        (events(("failed", {"response": {"error": {"code": "rate_limit_exceeded"}}})), "RATE_LIMIT"),
    ],
)
def test_what_is_no_answer(pipeline, fake_server, answer, code):
    path = pipeline("", fake_server(answer), api="responses", stream=True, retries=0)
    with forge.Client(path) as client, pytest.raises(forge.CallError) as caught:
        client.chat("Hi")
    assert caught.value.code == code


def test_commentary_is_no_answer_and_goes_back_in_its_place(run, write, fake_server):
    write("now.py", NOW)
    call = {"type": "function_call", "name": "now", "arguments": "{}"}
    thought = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "e"}
    turn = [
        message("Looking.", phase="commentary"),
        call | {"call_id": "a"},
        thought,
        call | {"call_id": "b"},
    ]
    last = whole(message("Nearly.", phase="commentary"), message("Noon.", phase="final_answer"))
    server = fake_server([whole(*turn), last])
    assert run(TOOL_LOOP, server, api="responses").rows[0]["a"] == "Noon."
    assert server.calls[1].body["input"][1:5] == turn


def test_llama_servers_late_and_unindexed_items(run, write, fake_server):
    write("now.py", NOW)
    thought = {
        "type": "reasoning",
        "id": "rs",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm"}],
    }
    items = [thought, message("Wait.", id="m"), {"type": "function_call", "call_id": "c", "name": "now"}]
    first = events(
        ("output_item.added", {"item": {"type": "reasoning", "id": "rs"}}),
        ("reasoning_text.delta", {"delta": "Hm"}),
        ("output_item.added", {"item": {"type": "message", "id": "m"}}),
        ("output_text.delta", {"delta": "Wait."}),
        *(("output_item.done", {"item": item}) for item in items),
        ("completed", {"response": {"status": "completed", "output": items, "usage": COUNTS}}),
    )
    server = fake_server([first, "Noon."], "llama-server")
    assert run(TOOL_LOOP, server, api="responses", stream=True).rows[0]["a"] == "Noon."
    replayed = server.calls[1].body["input"][1:]
    assert (replayed[:2], len(replayed)) == ([thought, message("Wait.")], 4)


def test_schemas_images_and_log_probabilities(pipeline, run, write, fake_server):
    answer = message('{"n": 1}')
    answer["content"][0]["logprobs"] = [{"logprob": -0.25}, {"logprob": -0.5}]
    server = fake_server(whole(answer), "openai")
    write("a.png", b"\x89PNG\r\n\x1a\n")
    schema = "{type: object, properties: {n: {type: integer}}, required: [n]}"
    step = f"steps: {{a: {{prompt: Hi, images: [a.png], logprobs: true, schema: {schema}}}}}"
    result = run(known_as("openai", write) + step, server, api="responses")
    assert result.rows[0]["a"] == {"n": 1}, result.stderr
    assert result.rows[0]["_forge"]["steps"]["a"]["confidence"] == pytest.approx(0.472, abs=0.001)
    body = server.calls[0].body
    assert (body["text"]["format"]["strict"], body["include"]) == (True, ["message.output_text.logprobs"])
    assert body["input"][0]["content"][1]["image_url"].startswith("data:image/png;base64,")


@pytest.mark.parametrize("setting", ["seed: 1", "stop: [x]", "extra_body: {store: true}"])
def test_a_setting_that_it_lacks_is_refused_before_any_call(run, fake_server, setting):
    server = fake_server()
    result = run(f"steps: {{a: {{prompt: Hi, {setting}}}}}", server, api="responses")
    assert (error_of(result)["code"], server.calls) == ("INVALID_REQUEST", [])


@pytest.mark.parametrize(
    ("model", "setting", "apis"),
    [
        ("gpt-6-luna", "", ["responses"]),
        ("gpt-6-luna", "reasoning_budget: none", ["openai"]),
        ("gpt-6-astra", "reasoning_budget: none", ["openai", "responses"]),
        ("gpt-5.4", "", ["openai"]),
        ("gpt-5.4", "reasoning_budget: high", ["responses"]),
        ("gpt-5.4", "reasoning_budget: high, seed: 1", ["openai", "openai"]),
        ("gpt-4.1", "", ["openai"]),
    ],
)
def test_openai_gets_responses_only_where_chat_cannot_do(run, write, fake_server, model, setting, apis):
    server = fake_server("Yes", "openai", models=[model])
    result = run(known_as("openai", write) + OFFERED % setting, server, model=model)
    assert (result.exit_code, [call.api for call in server.calls]) == (0, apis), result.stderr


def test_a_proxy_is_moved_by_its_refusal_unless_the_api_is_named(run, fake_server):
    server = fake_server("Yes", "openai", models=["gpt-6-luna"])
    assert (
        "Use /v1/responses"
        in error_of(run(OFFERED % "", server, model="gpt-6-luna", api="openai"))["message"]
    )
    assert run(OFFERED % "", server, model="gpt-6-luna").exit_code == 0
    assert [call.api for call in server.calls] == ["openai", "openai", "responses"]


def test_a_model_with_no_chat_route_is_moved_too(run, fake_server):
    refusal = Failure(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    server = fake_server(lambda call: refusal if call.api == "openai" else "Yes")
    assert run(ONE, server).rows[0]["a"] == "Yes"


def test_each_route_has_its_own_batch_and_the_stored_replies_serve_both(run, write, fake_server):
    server = fake_server("Yes", "openai", models=["gpt-6-luna"])
    text = known_as("openai", write) + (OFFERED % "")[:-1] + ", b: {prompt: Ho}}"
    batched = run(text, server, "--batch", model="gpt-6-luna")
    assert {batch.order["endpoint"] for batch in server.batches} == {"/v1/responses", "/v1/chat/completions"}
    assert run(text, server, model="gpt-6-luna", api="responses").stdout == batched.stdout
    assert (batched.exit_code, len(server.calls)) == (0, 2)


def test_a_killed_run_reads_the_batch_that_it_had_moved(
    pipeline, fake_server, spawn_forge, run_forge, wait_until
):
    server = fake_server("Yes", "openai", models=["gpt-6-luna"])
    server.on_batch = lambda _: setattr(server, "hold_batches", len(server.batches) == 2)
    pipeline(OFFERED % "", server, model="gpt-6-luna")
    process = spawn_forge("run", "pipeline.yaml", "--batch")
    wait_until(lambda: ("GET", "/v1/batches/batch_2") in server.requests)
    process.kill()
    process.wait()
    server.hold_batches = False
    assert (run_forge("run", "pipeline.yaml", "--batch").rows[0]["a"]["text"], len(server.batches)) == (
        "Yes",
        2,
    )
