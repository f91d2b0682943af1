"""Prompts are cached where that pays, and billed as the provider bills them."""

import json

import pytest
from hosted_fakes import known_as

import forge

RULES = "Obey each rule.\n" * 500
MANUALS = {name: f"Read manual {name}.\n" * 500 for name in "ab"}
PRICE = "{input: 1, output: 0, cached_input: 0.1}"


def job(model, rows):
    return (
        f"models: {{{model}: {{price: {PRICE}}}}}\ninput: {json.dumps(rows)}\n"
        "steps: {a: {system: '{{ rules }}', prompt: '{{ n }}', max_tokens: 20}}\n"
    )


def rows(count, rules=RULES):
    return [{"rules": rules, "n": f"{n} {hash((n, rules))}"} for n in range(count)]


def costs(result):
    """In millionths of a dollar."""
    assert result.exit_code == 0, result.stderr
    return sorted(round(row["_forge"]["steps"]["a"]["usd"] * 1e6) for row in result.rows)


def marked(call):
    holders = [{"content": call.body.get("system")}, *call.body.get("messages", call.body.get("input"))]
    parts = [part for each in holders if isinstance(each["content"], list) for part in each["content"]]
    return [part["text"] for part in parts if part.keys() & {"cache_control", "prompt_cache_breakpoint"}]


@pytest.mark.parametrize("batch", [(), ("--batch",)])
@pytest.mark.parametrize(
    ("kind", "model", "api"),
    [
        ("anthropic", "claude-haiku-5-5", "anthropic"),
        ("openai", "gpt-6-luna", "openai"),
        ("openai", "gpt-6-luna", "responses"),
    ],
)
def test_a_shared_prefix_is_written_once_and_then_read(run, write, fake_server, kind, model, api, batch):
    server = fake_server("Yes", kind, models=[model])
    result = run(known_as(kind, write) + job(model, rows(6)), server, *batch, model=model, api=api)
    share = 0.5 if batch else 1
    assert costs(result) == pytest.approx([154 * share] * 5 + [1879 * share], abs=2)
    assert [marked(call) for call in server.calls] == [[RULES]] * 6
    assert {call.system for call in server.calls} == {RULES}
    assert len({call.body.get("prompt_cache_key") for call in server.calls}) == 1


def test_openai_is_not_paid_to_cache_what_nothing_shares(run, write, fake_server):
    server = fake_server("Yes", "openai", models=["gpt-6-luna"])
    unique = [row for text in MANUALS.values() for row in rows(1, text)]
    result = run(known_as("openai", write) + job("gpt-6-luna", unique), server, model="gpt-6-luna")
    assert costs(result) == pytest.approx([1504] * 2, abs=1)


def test_a_conversation_keeps_openais_own_caching(pipeline, write, fake_server):
    server = fake_server("Yes", "openai", models=["gpt-6-luna"])
    turns = [forge.Message("user", RULES), forge.Message("assistant", "Yes"), forge.Message("user", "More")]
    with forge.Client(pipeline(known_as("openai", write), server, model="gpt-6-luna")) as client:
        assert client.chat(turns).usage.cache_write_tokens > 1500


@pytest.mark.parametrize(
    ("kind", "model", "is_marked"),
    [
        ("openrouter", "anthropic/claude-haiku-5.5", True),
        ("openrouter", "openai/gpt-6-luna", True),
        ("openrouter", "qwen/qwen3-8b", False),
        ("openai", "gpt-5.4", False),
        ("generic", "gpt-6-luna", False),
    ],
)
def test_who_gets_a_mark(run, write, fake_server, kind, model, is_marked):
    server = fake_server("Yes", models=[model])
    assert run(known_as(kind, write) + job(model, rows(3)), server, model=model).exit_code == 0
    assert [marked(call) for call in server.calls] == [[RULES] * is_marked] * 3


def test_a_batch_marks_what_enough_of_its_prompts_share(run, fake_server):
    server = fake_server("Yes", "anthropic", models=["claude"])
    given = [*rows(8, RULES + MANUALS["a"]), *rows(8, RULES + MANUALS["b"]), *rows(2, MANUALS["a"])]
    assert run(job("claude", given), server, "--batch", model="claude").exit_code == 0
    for call in server.calls:
        assert marked(call) == ([call.system] if call.system.startswith(RULES) else [])


def test_a_budget_covers_the_write(run, fake_server):
    server = fake_server("Yes", "anthropic", models=["claude"])
    result = run(job("claude", rows(6)) + "budget: {usd: 0.009}", server, model="claude")
    assert (result.exit_code, server.calls) == (4, [])  # It would hold the prompt's bytes at the plain price.


def offering(names):
    given = [{"n": n, "offer": [{"name": name, "parameters": {}}]} for n, name in enumerate(names)]
    step = {"system": RULES, "prompt": "{{ n }}", "tools": "{{ offer }}", "run_tools": False}
    return f"input: {json.dumps(given)}\nsteps: {json.dumps({'a': step})}"


@pytest.mark.parametrize("batch", [(), ("--batch",)])
@pytest.mark.parametrize(("kind", "model"), [("openai", "gpt-6-luna"), ("anthropic", "claude-haiku-5-5")])
@pytest.mark.parametrize(("names", "is_shared"), [("aaaaa", True), ("abcde", False)])
def test_offered_tools_pay_only_for_a_write_that_is_read(
    run, write, fake_server, kind, model, batch, names, is_shared
):
    """Tools come first in a provider's cache, so rows whose tools differ share nothing."""
    server = fake_server("Yes", kind, models=[model])
    assert run(known_as(kind, write) + offering(names), server, *batch, model=model).exit_code == 0
    assert [marked(call) for call in server.calls] == [[RULES.strip()] * is_shared] * 5
    if kind == "openai":
        assert all(call.body["prompt_cache_options"] == {"mode": "explicit"} for call in server.calls)
