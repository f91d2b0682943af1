"""A call costs what its tier says, and buys one reply."""

import pytest

import forge
from forge.testing import Answer, Usage

TIERED = """
models:
  fake:
    price:
      input: 1000
      output: 2000
      tiers: [{above: 2000, input: 9000, output: 9000}, {above: 1000, input: 2000, output: 3000}]
steps: {a: {prompt: "{{ text }}", max_tokens: 100}}
"""


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(("tokens", "usd"), [(1000, 1.2), (1001, 2.302), (3000, 27.9)])
def test_the_whole_call_is_priced_at_its_tier(pipeline, fake_server, tokens, usd, batch):
    path = pipeline(TIERED, fake_server(Answer("x", usage=Usage(tokens, 100)), kind="openai"))
    result = forge.run(path, [{"text": "a"}, {"text": "b"}], batch=batch)
    assert result.summary.models["fake"].usd == pytest.approx(usd if batch else 2 * usd)


@pytest.mark.parametrize(("args", "usd"), [((), 100), (("--batch",), 50)])
def test_the_ceiling_holds_for_long_prompts(run, fake_server, write, args, usd):
    write("rows.jsonl", [{"text": f"{n} " * 1500} for n in range(10)])
    server = fake_server(Answer("x", usage=Usage(3000, 100), delay=0.01), kind="openai")
    result = run(f"{TIERED}input: rows.jsonl\nbudget: {{usd: {usd}}}", server, *args, max_concurrent=10)
    assert (result.exit_code, len(server.calls)) == (4, 3)


def test_two_tiers_cannot_start_at_one_length(run, fake_server):
    result = run(TIERED.replace("above: 2000", "above: 1000") + "input: [{text: a}]", fake_server())
    assert (result.exit_code, "two tiers" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "steps: {a: {prompt: Hi, extra_body: {n: 3}}}",
        "steps: {a: {prompt: Hi, extra_body: {n_cmpl: '3'}}}",
        "defaults: {extra_body: {best_of: 3}}\nsteps: {a: {prompt: Hi}}",
        "steps: {a: {uses: agent, with: {goal: Hi, specialists: {s: {system: x, extra_body: {n: 3}}}}}}",
    ],
)
def test_several_replies_to_one_request_are_refused(run, fake_server, text):
    server = fake_server()
    result = run(text, server)
    assert (result.exit_code, server.calls, "'samples'" in result.stderr) == (2, [], True)


def test_the_python_api_refuses_them_too(pipeline, fake_server):
    server = fake_server()
    with forge.Client(pipeline("", server)) as client:
        with pytest.raises(forge.UsageError, match="'n' pays for"):
            client.chat("Hi", extra_body={"n": 3})
        assert client.chat("Hi", extra_body={"n": 1}).text == "Hi"
    assert len(server.calls) == 1
