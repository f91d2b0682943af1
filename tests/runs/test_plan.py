import json
import re

import pytest

from forge.testing import Answer, Failure, ToolCall

ROWS = "input: [{t: a}, {t: b}, {t: a}]\n"
CODE = """
    from pathlib import Path
    from forge import hookimpl

    def note(text: str) -> str:
        "Take a note."
        with Path("notes").open("a") as notes:
            notes.write(text)
        return "noted"

    @hookimpl
    def forge_tools():
        return {"note": note}

    @hookimpl
    def forge_steps():
        async def step(context):
            return note("x")

        return {"noting": lambda setup: step}
"""


@pytest.fixture(autouse=True)
def _no_tokenizer(monkeypatch, tmp_path):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "tables"))


@pytest.fixture
def plan(run_forge):
    def plan(*args):
        result = run_forge("plan", "pipeline.yaml", *args)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return plan


def figures(text, step="total"):
    """Calls needed, stored, tokens in, tokens out and cost."""
    return re.split(r"\s{2,}", re.search(rf"^{step}\s{{2,}}(.*)", text, re.M)[1])


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("steps: {s: {prompt: '{{ t }}'}}", 3),
        ("steps: {s: {prompt: '{{ t }}', temperature: 0}}", 2),
        ("defaults: {temperature: 0}\nsteps: {s: {prompt: '{{ t }}'}, u: {prompt: '{{ t }}'}}", 2),
        ("steps: {s: {prompt: '{{ t }}', samples: 4}}", 12),
        ("steps: {s: {prompt: '{{ t }}', samples: 4, temperature: 0, seed: 1}}", 8),
        ("steps: {s: {prompt: '{{ item }}', for_each: '[t, 1, 1]', temperature: 0, min_ok: 1}}", 3),
        ("steps: {s: {prompt: '{{ t }}', when: t == 'a'}}", 2),
        ("matrix: {m: [fake, other]}\nsteps: {s: {prompt: '{{ t }}', model: '{{ m }}', temperature: 0}}", 4),
        ("matrix: {m: [1, 2]}\nsteps: {s: {prompt: '{{ t }}'}}", 6),
        ("matrix: {m: [1, 2]}\nsteps: {s: {prompt: '{{ t }}', temperature: 0}}", 2),
    ],
)
def test_the_counts_are_what_the_run_then_does(fake_server, pipeline, plan, run_forge, text, calls):
    server = fake_server(models=["fake", "other"])
    pipeline(ROWS + text, server)
    assert figures(plan())[:2] == [str(calls), "0"]
    assert not server.calls

    run_forge("run", "pipeline.yaml", "--limit", 1)
    first = len(server.calls)
    needed, stored = figures(plan())[:2]
    rest = run_forge("run", "pipeline.yaml")
    assert len(server.calls) == calls == first + int(needed)
    assert re.search(rf"\b{stored} repl(y|ies) reused", rest.stderr)
    assert figures(plan())[0] == "0"


def test_it_shows_the_graph_routes_and_request_with_the_server_down(fake_server, pipeline, plan, tmp_path):
    server = fake_server()
    pipeline(
        ROWS + "models: {fake: {fallback: [spare]}}\n"
        "steps: {s: {system: Be brief, prompt: 'Say {{ t }}', seed: 7}, u: {prompt: 'Then {{ s }}'}}",
        server,
    )
    server.stop()
    text = plan()
    assert "u (prompt) <- s\n  route: fake on main, then spare on main" in text
    assert "  seed: 7\n  system:\n  | Be brief\n  user:\n  | Say a\n" in text
    assert "main gave no listing" in text
    assert "Overflow was not checked for fake" in text
    assert "Then" not in text
    assert not (tmp_path / ".forge").exists()


def test_later_steps_are_estimates_until_their_answers_are_stored(fake_server, pipeline, plan, run_forge):
    first = """
        steps:
          s:
            prompt: '{{ t }}'
            schema: {type: object, properties: {n: {type: integer}, xs: {type: array}, id: {pattern: '^z$'}}}
            ensure: s.n > 50
    """
    later = "      u: {when: s.n > 70, for_each: s.xs, prompt: '{{ item }}'}\n        input: [{t: a}, {t: b}]"
    server = fake_server(lambda call: {"n": 99 if call.prompt == "a" else 60, "xs": [1, 2]})
    pipeline(first + later, server)
    text = plan()
    assert [figures(text, step)[0] for step in ("s", "u", "total")] == ["2", "about 6", "about 8"]
    assert "u: an estimate" in text

    pipeline(first + "    input: [{t: a}, {t: b}]", server)
    run_forge("run", "pipeline.yaml")
    pipeline(first + later, server)
    assert figures(plan())[:2] == ["2", "2"]
    run_forge("run", "pipeline.yaml")
    assert len(server.calls) == 4


def test_later_turns_are_estimates(fake_server, pipeline, plan):
    pipeline(ROWS + "steps: {s: {turns: '[t, t]'}}", fake_server())
    assert "3 of its calls follow answers not yet stored" in plan()


def test_a_stored_reply_that_failed_or_has_other_weights_is_needed_again(fake_server, run, plan):
    server = fake_server(
        lambda call: Answer("cut", finish_reason="length") if call.prompt == "b" else "ok", kind="ollama"
    )
    run(ROWS + "steps: {s: {prompt: '{{ t }}'}}", server)
    assert figures(plan())[:2] == ["1", "2"]
    server.weights = "new"
    assert figures(plan())[:2] == ["3", "0"]


def test_cost_follows_price_and_max_tokens(fake_server, pipeline, plan):
    pipeline(
        f"input: [{{t: {'word' * 1000}}}]\nmodels: {{fake: {{price: {{input: 1000, output: 2000}}}}}}\n"
        "budget: {usd: 1}\nsteps: {s: {prompt: '{{ t }}', max_tokens: 50, samples: 300}}",
        fake_server(),
    )
    text = plan()
    assert figures(text)[2:] == ["302,100", "15,000", "$332.1000"]
    assert "more than budget.usd" in text


@pytest.mark.parametrize("kind", ["llama-server", "ollama", "vllm"])
def test_overflows_are_found_from_the_listing_alone(fake_server, pipeline, write, plan, run_forge, kind):
    server = fake_server(kind=kind, window=100)
    write("in.jsonl", [{"t": "short"}, {"t": "word " * 500}, {"other": 1}])
    pipeline("input: in.jsonl\nsteps: {s: {prompt: '{{ t }}'}}", server)
    text = plan()
    assert "s: 1 row would overflow: 2\n" in text
    assert "s: 1 row would fail with TEMPLATE: 3\n" in text
    assert figures(text)[0] == "1"
    assert not server.loads
    assert {path for method, path in server.requests if method == "POST"} <= {"/api/show"}
    codes = [(row["_forge"]["error"] or {}).get("code") for row in run_forge("run", "pipeline.yaml").rows]
    assert codes == [None, "OVERFLOW", "TEMPLATE"]


def test_a_long_request_is_priced_on_its_overflow_model(fake_server, pipeline, plan):
    pipeline(
        "models: {fake: {context_window: 50, on_overflow: [big], price: 0}, big: {}}\n"
        f"steps: {{s: {{prompt: {'word ' * 500}}}}}",
        fake_server(models=["fake", "big"]),
    )
    text = plan()
    assert "would overflow" not in text
    assert "The cost leaves out big" in text


def test_no_embedded_server_is_started(pipeline, write, plan):
    write("m.gguf", b"not a model")
    endpoints = "endpoints: {e: {runtime: {model: m.gguf, ctx_size: 256}}}"
    pipeline(f"{endpoints}\nsteps: {{s: {{prompt: {'a ' * 900}}}}}")
    assert "s: 1 row would overflow" in plan()


@pytest.mark.parametrize("step", ["uses: noting", "uses: python, with: {function: 'code.py:note'}"])
def test_code_runs_only_when_asked(fake_server, pipeline, write, plan, tmp_path, step):
    write("code.py", CODE)
    pipeline(
        f"plugins: [code.py]\nsteps: {{c: {{{step}}}, s: {{prompt: '{{{{ c }}}}'}}}}\ninput: [{{text: x}}]",
        fake_server(),
    )
    text = plan()
    assert figures(text)[0] == "0+"
    assert "s: a lower bound" in text
    assert not (tmp_path / "notes").exists()
    assert figures(plan("--run-code"))[0] == "1"


def test_an_agent_is_followed_to_its_answer(fake_server, pipeline, plan, run_forge):
    agent = "{goal: '{{ t }}', max_steps: 2, specialists: {writer: {system: Write}}}"
    pipeline(ROWS + f"steps: {{s: {{uses: agent, with: {agent}}}}}", fake_server())
    assert figures(plan())[0] == "about 18"  # A plan, two steps with a review each, and an answer.
    assert "| the plan: no usable reply is stored" in run_forge("store", "show", "pipeline.yaml").stdout


def test_stored_tool_results_are_followed_and_no_tool_runs(fake_server, run, write, plan, tmp_path):
    write("code.py", CODE)
    server = fake_server([Answer(tool_calls=[ToolCall("note", {"text": "x"})]), Failure(400)])
    run("plugins: [code.py]\nsteps: {s: {prompt: go, tools: [note]}}", server)
    assert figures(plan())[:2] == ["1", "1"]
    assert (tmp_path / "notes").read_text() == "x"


def test_keys_and_controls_are_not_printed(fake_server, pipeline, write, plan, monkeypatch):
    monkeypatch.setenv("KEY", "sk-very-secret")
    write("in.jsonl", [{"t": "\x1b[2J sk-very-secret\n::error::x"}])
    pipeline("input: in.jsonl\nsteps: {s: {prompt: '{{ t }}'}}", fake_server(), api_key_env="KEY")
    assert "  | \\x1b[2J ***\n  | ::error::x\n" in plan()


def test_plan_and_run_take_the_same_model_for_a_long_prompt(pipeline, run_forge, fake_server):
    server = fake_server(lambda call: call.model, models=["fake", "b", "c"])
    models = {
        "fake": {"context_window": 100, "on_overflow": ["b", "c"], "price": 0},
        "b": {"context_window": 200, "price": 0},
        "c": {"context_window": 100_000},
    }
    words = " ".join(f"word{n}" for n in range(900))
    pipeline(f"models: {json.dumps(models)}\nsteps: {{s: {{prompt: {words}}}}}", server)
    planned = run_forge("plan", "pipeline.yaml").stdout
    assert ("overflow" in planned, "The cost leaves out c:" in planned) == (False, True)
    assert run_forge("run", "pipeline.yaml").rows[0]["s"] == "c"


def test_a_schema_that_is_asked_for_in_words_is_counted_and_shown(pipeline, run_forge, fake_server):
    schema = {"enum": [f"label number {n}" for n in range(60)]}
    server = fake_server('"label number 1"')
    pipeline(f"steps: {{s: {{prompt: Hi, schema: {json.dumps(schema)}}}}}", server, json_mode="none")
    planned = int(figures(run_forge("plan", "pipeline.yaml").stdout)[2])
    run_forge("run", "pipeline.yaml")
    system = server.calls[0].body["messages"][0]["content"]
    assert len(system) / 5 < planned < len(system) / 2
    assert system.splitlines()[0] in run_forge("store", "show", "pipeline.yaml").stdout


def test_each_call_is_priced_at_its_own_tier_and_by_batch(pipeline, run_forge, fake_server, write):
    write("in.jsonl", [{"n": n} for n in range(100)])
    price = {"input": 0, "output": 1000, "tiers": [{"above": 200, "input": 0, "output": 9000}]}
    text = "input: in.jsonl\nsteps: {s: {prompt: 'Hi {{ n }}', max_tokens: 10}}"
    pipeline(f"models: {json.dumps({'fake': {'price': price}})}\n{text}", fake_server(kind="openai"))
    assert figures(run_forge("plan", "pipeline.yaml").stdout)[-1] == "$1.0000"
    assert figures(run_forge("plan", "pipeline.yaml", "--batch").stdout)[-1] == "$0.5000"
