"""`_forge.steps.NAME` in expressions, and `usd` in a step's entry."""

import json

import pytest

from forge.testing import Answer, ToolCall, Usage

PRICED = "models: {fake: {price: {input: 1000, output: 2000}}}\ninput: [{n: 1}]\n"
TOOLS = '''
import forge

def double(n: int) -> int:
    """Twice a number."""
    return 2 * n

@forge.hookimpl
def forge_tools():
    return {"double": double}
'''


def test_later_steps_checks_and_exports_see_it(run, fake_server, tmp_path):
    server = fake_server(Answer("x", usage=Usage(10, 5), delay=0.05))
    result = run(
        PRICED
        + """
steps:
  a: {prompt: Hi, samples: 2}
  never: {prompt: Ho, when: n == 2}
  seen: {value: _forge.steps.a}
  after: {value: _forge.steps.never.model}
checks:
  cheap: _forge.steps.a.usd < 0.01
  left_out: _forge.steps.never.repairs == 0
exports:
  cost.jsonl:
    columns: {usd: _forge.steps.a.usd, who: _forge.steps.a.model.upper(), none: _forge.steps.never.usd}
""",
        server,
    )
    [row] = result.rows
    assert row["seen"] == {
        "model": "fake",
        "endpoint": "main",
        "input_tokens": 20,
        "output_tokens": 10,
        "usd": 0.04,
        "fallback_from": None,
        "repairs": 0,
        "refused": False,
        "confidence": None,
        "tool_calls": [],
        "tool_errors": [],
    }
    assert (row["after"], row["_forge"]["checks"]) == (None, {"cheap": False, "left_out": None})
    assert json.loads((tmp_path / "cost.jsonl").read_text()) == {"usd": 0.04, "who": "FAKE", "none": None}


@pytest.mark.parametrize(("args", "usd"), [((), 0.02), (("--batch",), 0.01)])
def test_a_reused_reply_costs_what_it_was_bought_at(run, fake_server, args, usd):
    server, text = fake_server(Answer("x", usage=Usage(10, 5)), kind="openai"), "steps: {a: {prompt: Hi}}"
    first = run(PRICED + text, server, *args)
    assert first.rows[0]["_forge"]["steps"]["a"]["usd"] == usd
    assert (run(PRICED + text, server).stdout, len(server.calls)) == (first.stdout, 1)
    assert "usd" not in run("input: [{n: 1}]\n" + text, server).stdout


def test_tool_calls_are_in_the_row_only_if_an_expression_reads_them(run, fake_server, write):
    write("tools.py", TOOLS)
    calls = [ToolCall("double", {"n": 4}), ToolCall("double", "{oops")]
    server = fake_server(lambda call: "8" if len(call.messages) > 1 else Answer(tool_calls=calls))
    text = "plugins: [tools.py]\nsteps:\n  a: {prompt: Hi, tools: [double]}\n"
    assert "tool_calls" not in run(text, server).stdout
    [row] = run(text + "  b: {value: _forge.steps.a.tool_calls}", server).rows
    assert row["b"] == row["_forge"]["steps"]["a"]["tool_calls"]
    assert row["b"][0] == {"name": "double", "arguments": {"n": 4}, "result": "8"}
    assert row["b"][1]["arguments"] == "{oops"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("_forge.steps.replay.model", "Did you mean 'reply'"),
        ("_forge.steps.n.model", "there is no step 'n'"),
        ("_forge.steps.reply.output_token", "Did you mean 'output_tokens'"),
        ("_forge.steps.reply.tool_calls.name", "has no field 'name'"),
        ("_forge.steps.last.model", "does not come before"),
        ("_forge.steps.plain.model", "asks no model"),
        ("_forge.steps[n].model", "names no step"),
        ("_forge.step.reply", "names no step"),
        ("_forge.steps.reply.confidence", "logprobs: true"),
        ("_forge.steps.reply.refused", "allow_refusal: true"),
        ("_forge.steps.reply.usd", "'fake' has no price"),
    ],
)
def test_a_mistake_is_refused_before_any_call(run, fake_server, expression, message):
    server = fake_server()
    steps = {"reply": {"prompt": "Hi"}, "plain": {"value": "n"}, "b": {"value": expression}}
    result = run(f"input: [{{n: 1}}]\nsteps: {json.dumps(steps | {'last': {'prompt': 'Ho'}})}", server)
    assert (result.exit_code, server.calls, message in result.stderr) == (2, [], True), result.stderr
