"""One pipeline on real Ollama and real llama-server. Calls are counted from the servers' own logs."""

import json

import pytest

pytestmark = pytest.mark.real

RUN_SECONDS = 600
PIPELINE = """
    input: [{country: France}, {country: Italy}]
    defaults: {temperature: 0, max_tokens: 30, stop: ["."]}
    steps:
      capital: {system: You answer briefly., prompt: "What is the capital of {{ country }}?"}
      remark: {prompt: "{{ capital }}. Say one word about it.", max_tokens: 4, allow_truncated: true}
"""
SHAPED = """
    steps:
      mood:
        prompt: Is this review positive or negative? It broke at once.
        temperature: 0
        max_tokens: 30
        repairs: 0
        schema:
          type: object
          properties: {label: {enum: [positive, negative]}}
          required: [label]
          additionalProperties: false
"""
ECHO = """
    input: rows.jsonl
    steps:
      answer: {prompt: "{{ text }}", temperature: 0, max_tokens: 8, allow_truncated: true}
"""
streamed_and_blocking = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "blocking"])


@pytest.fixture
def assert_chats(wait_until):
    def assert_chats(server, expected):
        # A server logs a request after it has replied.
        wait_until(lambda: len(server.chats()) >= len(expected))
        assert server.chats() == expected

    return assert_chats


@pytest.fixture
def answers_by(run, assert_chats):
    """Check that the pipeline costs one call a step on `route`, and that a rerun costs none."""

    def check(server, route, **endpoint):
        first = run(PIPELINE, server, model=server.model, **endpoint)
        assert first.exit_code == 0, first.stderr
        for row, city in zip(first.rows, ["Paris", "Rome"], strict=True):
            assert city in row["capital"]
            assert row["remark"]
            for step in row["_forge"]["steps"].values():
                assert step["input_tokens"] > 15
                assert step["output_tokens"] > 0
        assert run(PIPELINE, server, model=server.model, **endpoint).stdout == first.stdout
        assert_chats(server, [route] * 4)

    return check


@streamed_and_blocking
def test_openai_dialect_on_llama_server(llama_server, answers_by, stream):
    answers_by(llama_server, "/v1/chat/completions", stream=stream)


@streamed_and_blocking
def test_anthropic_dialect_on_llama_server(llama_server, answers_by, stream):
    answers_by(llama_server, "/v1/messages", stream=stream, api="anthropic")


@streamed_and_blocking
def test_ollama_is_asked_natively_despite_v1_in_the_url(ollama, answers_by, stream):
    answers_by(ollama, "/api/chat", stream=stream, url=f"{ollama.url}/v1")


def test_native_routes_hold_a_weak_model_to_a_schema(llama_server, ollama, run):
    for server in (llama_server, ollama):
        result = run(SHAPED, server, "--fresh", model=server.model)
        assert result.exit_code == 0, result.stderr
        assert result.rows[0]["mood"] in ({"label": "positive"}, {"label": "negative"})


def test_a_schema_that_the_anthropic_route_ignores_fails_the_row(llama_server, run):
    (row,) = run(SHAPED, llama_server, model=llama_server.model, api="anthropic").rows
    assert row["mood"] is None
    assert row["_forge"]["error"]["code"] in ("INVALID_OUTPUT", "TRUNCATED")


@pytest.mark.parametrize("primary", ["ollama", "llama"])
def test_killing_the_primary_loses_no_row(
    primary, ollama, llama_server, write, pipeline, spawn_forge, wait_until
):
    servers = {"ollama": ollama, "llama": llama_server}
    endpoints = {
        name: {"url": server.url, "model": server.model, "priority": int(name != primary)}
        for name, server in servers.items()
    }
    texts = [f"Count up from {number}." for number in range(16)]
    write("rows.jsonl", [{"text": text} for text in texts])
    process = spawn_forge("run", pipeline(f"    endpoints: {json.dumps(endpoints)}{ECHO}"))
    wait_until(lambda: len(servers[primary].chats()) >= 4 or process.poll() is not None, RUN_SECONDS)
    servers[primary].kill()

    stdout, stderr = process.communicate(timeout=RUN_SECONDS)
    assert process.returncode == 0, stderr
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert [row["text"] for row in rows] == texts
    assert all(row["answer"] for row in rows)
    assert {row["_forge"]["steps"]["answer"]["endpoint"] for row in rows} == set(servers)


@pytest.fixture
def overflows_on(run, write):
    """Check that about 9,646 tokens in a window of 4,096 fail their own row and no other."""

    def check(server, **endpoint):
        too_long = "The quick brown fox jumps over the lazy dog. " * 961 + "Which animal jumps?"
        write("rows.jsonl", [{"text": too_long}, {"text": "Say hello."}])
        result = run(ECHO, server, "--fresh", model=server.model, **endpoint)
        assert result.exit_code == 3, result.stderr
        long, short = result.rows
        assert (long["answer"], long["_forge"]["error"]["code"]) == (None, "OVERFLOW")
        assert short["_forge"]["status"] == "ok"

    return check


def test_overflow_on_llama_server_is_found_before_the_call(llama_server, overflows_on, assert_chats):
    overflows_on(llama_server)
    overflows_on(llama_server, api="anthropic")
    assert_chats(llama_server, ["/v1/chat/completions", "/v1/messages"])


def test_overflow_on_ollama_which_would_cut_the_prompt(ollama, overflows_on):
    overflows_on(ollama, url=f"{ollama.url}/v1")
    overflows_on(ollama, stream=False)


@pytest.mark.parametrize(
    ("fixture", "api"), [("ollama", "ollama"), ("ollama", "openai"), ("llama_server", "openai")]
)
def test_a_known_fact_has_more_confidence_than_a_guess(run, request, fixture, api):
    text = """
        input: [{q: What is the capital of France?}, {q: Invent a name for a purple dragon.}]
        steps:
          a: {prompt: "{{ q }}", temperature: 0, max_tokens: 7, allow_truncated: true, logprobs: true}
    """
    server = request.getfixturevalue(fixture)
    result = run(text, server, model=server.model, api=api)
    assert result.exit_code == 0, result.stderr
    fact, guess = (row["_forge"]["steps"]["a"]["confidence"] for row in result.rows)
    print(result.stdout)
    assert 0 < guess < fact < 1
