"""What real servers do without saying so, and what forge makes of it."""

import json

import pytest

from forge.testing import Answer, Cut, Failure, Loop, Raw, Usage

ROWS = """
    input: [{text: odd}, {text: plain}]
    steps: {a: {prompt: "{{ text }}"}}
"""
ONE = "steps: {a: {prompt: Hi}}"


def codes(result):
    return [(row["_forge"].get("error") or {}).get("code", "ok") for row in result.rows]


def odd_row_gets(answer):
    return lambda call: answer if call.prompt == "odd" else "Yes"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["ollama", "openai", "anthropic"])
def test_a_loop_that_ollama_breaks_off_fails_its_row_at_once(run, fake_server, api, stream):
    server = fake_server(odd_row_gets(Loop()), "ollama")
    result = run(ROWS, server, api=api, stream=stream)
    assert (codes(result), len(server.calls)) == (["TRUNCATED", "ok"], 2)


def test_a_connection_that_drops_in_a_long_repetition_is_retried(run, fake_server):
    server = fake_server([Cut("la " * 50), "Yes"], "ollama")
    assert run(ONE, server, stream=True).rows[0]["a"] == "Yes"


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 1, "completion_tokens": 1}])
def test_a_server_that_never_gives_a_finish_reason_still_answers(run, fake_server, usage):
    server = fake_server(Raw(json.dumps({"choices": [{"message": {"content": "Yes"}}], "usage": usage})))
    [row] = run(ONE, server, stream=False, retries=0).rows
    assert "finish_reasons: false" in row["_forge"]["error"]["message"]
    assert run(ONE, server, stream=False, finish_reasons=False).rows[0]["a"] == "Yes"


@pytest.mark.parametrize("kind", ["ollama", "lmstudio", "llama-server"])
def test_a_reply_that_pushed_the_prompt_out_of_the_window_is_overflow(run, fake_server, kind):
    def script(call):
        return Answer("Yes", usage=Usage(70, 490 if call.prompt == "odd" else 443))

    assert codes(run(ROWS, fake_server(script, kind, window=512), api="openai")) == ["OVERFLOW", "ok"]


@pytest.mark.parametrize("kind", ["llama-server", "llama-router"])
def test_tools_that_the_chat_template_would_drop_are_refused(run, write, fake_server, kind):
    write(
        "tools.py",
        '''
        import forge

        def now() -> str:
            """The time."""
            return "noon"

        @forge.hookimpl
        def forge_tools():
            return {"now": now}
        ''',
    )
    text = "plugins: [tools.py]\nsteps: {a: {prompt: Hi, tools: [now]}}"
    unable = fake_server("Yes", kind, tools=False)
    assert (codes(run(text, unable)), unable.calls) == (["UNSUPPORTED_CONTENT"], [])
    assert codes(run(ONE, unable)) == ["ok"]
    assert codes(run(text, fake_server("Yes", kind))) == ["ok"]


def test_lm_studio_is_not_asked_for_a_variant_that_another_would_answer(run, fake_server):
    entry = {
        "key": "fake",
        "loaded_instances": [{"id": "fake"}],
        "variants": ["fake@q4_k_m", "fake@q8_0"],
        "selected_variant": "fake@q4_k_m",
    }
    server = fake_server("Yes", "lmstudio", routes={"GET /api/v1/models": {"models": [entry]}})
    assert "does not list 'fake@q8_0'" in run(ONE, server, model="fake@q8_0").stderr
    assert not server.calls
    assert codes(run(ONE, server, model="fake@q4_k_m")) == ["ok"]


@pytest.mark.parametrize("status", [429, 413])
def test_a_request_above_the_accounts_tokens_a_minute_is_not_retried(run, fake_server, status):
    said = "Request too large for fake in organization o on tokens per min (TPM): Limit 300, Requested 342."
    server = fake_server(odd_row_gets(Failure(status, said, code="rate_limit_exceeded")))
    assert (codes(run(ROWS, server)), len(server.calls)) == (["OVERFLOW", "ok"], 2)


def test_openrouter_may_neither_shorten_a_prompt_nor_ignore_a_setting(run, fake_server, monkeypatch):
    monkeypatch.setattr("forge_plugins.discovery.listings.hosted_kind", lambda _: "openrouter")
    listing = {"data": [{"id": "fake", "supported_parameters": ["temperature"]}]}
    server = fake_server("Yes", routes={"GET /v1/models": listing})
    assert codes(run("steps: {a: {prompt: Hi, seed: 1}}", server)) == ["INVALID_REQUEST"]
    assert codes(run("steps: {a: {prompt: Hi, temperature: 0, max_tokens: 9}}", server)) == ["ok"]
    (call,) = server.calls
    assert (call.body["temperature"], call.body["max_tokens"]) == (0, 9)
    assert call.body["plugins"] == [{"id": "context-compression", "enabled": False}]
