import re
import sqlite3
from contextlib import closing

import pytest

from forge.testing import Answer, Stall, ToolCall

TWO = "input: [{t: a}, {t: b}]\nsteps: {s: {prompt: '{{ t }}'}}"
ONE = "input: [{t: a}]\nsteps: {s: {prompt: '{{ t }}'}}"
CODE = """
    from forge import hookimpl

    def add(a: int, b: int) -> int:
        "Add."
        return a + b

    @hookimpl
    def forge_tools():
        return {"add": add}

    @hookimpl
    def forge_steps():
        async def step(context):
            return "computed"

        return {"computing": lambda setup: step}
"""


@pytest.fixture
def store(run_forge):
    def store(command, *args, exit_code=0, of="pipeline.yaml"):
        result = run_forge("store", command, of, *args)
        assert result.exit_code == exit_code, result.stderr
        return result.stderr if exit_code else result.stdout

    return store


def test_info_counts_by_model_and_pipeline(fake_server, pipeline, run, store, tmp_path):
    server = fake_server("one two three")
    pipeline(TWO, server)
    assert "Nothing is stored" in store("info")
    assert "Dropped 0 of 0" in store("prune", "--unused")
    assert not (tmp_path / ".forge").exists()
    run(TWO, server)
    text = store("info")
    assert re.search(r"^fake +2 +\S+ kB +\d+ +6 ", text, re.M)
    assert re.search(r"^pipeline.yaml +2 ", text, re.M)


def test_show_gives_reasoning_tool_results_and_repairs(fake_server, write, run, store):
    write("code.py", CODE)
    asks = Answer(reasoning="I should add", tool_calls=[ToolCall("add", {"a": 20, "b": 22})])
    server = fake_server([asks, "prose", {"n": 42}])
    run("plugins: [code.py]\nsteps: {s: {prompt: Sum, tools: [add], schema: {type: object}}}", server)
    before = len(server.requests)
    text = store("show")
    parts = ["| Sum", "| I should add", "tool call:\n  | add {", "tool result:\n  | 42", "| prose"]
    parts += ["request 3, which continues 2", "| The reply is not JSON", 's: value\n| {"n":42}']
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert len(server.requests) == before


def test_show_picks_the_row_among_equal_ones(fake_server, run, store):
    server = fake_server(lambda call: f"answer {call.number}.")
    rows = run("input: [{t: a}, {t: a}]\nsteps: {s: {prompt: '{{ t }}'}}", server).rows
    text = store("show", "--row", 2)
    assert rows[1]["s"] in text
    assert rows[0]["s"] not in text
    assert "there is no row 3" in store("show", "--row", 3, exit_code=2)


@pytest.mark.parametrize("answer", [Answer("half a rep", finish_reason="length"), "half a rep"])
def test_show_gives_the_replies_of_a_failed_row(fake_server, run, store, answer):
    run("steps: {s: {prompt: go, ensure: s == 'x'}, u: {prompt: '{{ s }}'}}", fake_server(answer))
    text = store("show")
    assert "| half a rep" in text
    assert "would ask again" in text
    assert "u: not reached" in text


def test_show_prints_no_key_or_control(fake_server, run, store, monkeypatch):
    monkeypatch.setenv("KEY", "sk-very-secret")
    run(ONE, fake_server("x\x1b]0;t\x07 sk-very-secret\r\n::error::y"), api_key_env="KEY")
    text = store("show")
    assert not re.search(r"[\x1b\x07\r]|sk-very|^\s*::", text, re.M)
    assert "| ::error::y" in text


def test_prune_drops_only_the_unused_and_gives_the_space_back(fake_server, run, store, tmp_path):
    server = fake_server(
        lambda call: "long " * 40_000 if call.prompt == "b" else "short", models=["fake", "old"]
    )
    run(TWO, server)
    run(ONE, server, model="old")
    run(ONE, server)
    assert "Would drop 2 of 3" in store("prune", "--unused", "--dry-run")
    assert "Dropped 2 of 3" in store("prune", "--unused")
    assert sum(file.stat().st_size for file in (tmp_path / ".forge").iterdir()) < 100_000
    run(ONE, server)
    assert len(server.calls) == 3


def test_prune_keeps_tool_results_and_repair_turns(fake_server, write, run, store):
    write("code.py", CODE)
    server = fake_server([Answer(tool_calls=[ToolCall("add", {"a": 1, "b": 2})]), "prose", {"n": 3}])
    run("plugins: [code.py]\nsteps: {s: {prompt: Sum, tools: [add], schema: {type: object}}}", server)
    assert "Dropped 0 of 4" in store("prune", "--unused")


def test_prune_by_age(fake_server, run, store, tmp_path):
    server = fake_server()
    run(ONE, server)
    with closing(sqlite3.connect(tmp_path / ".forge/store.sqlite")) as db, db:
        db.execute("UPDATE runs SET started = started - 10 * 86400")
    run(TWO, server)
    assert "Dropped 0 of 2" in store("prune", "--older-than", 11)
    assert "Dropped 0 of 2" in store("prune", "--older-than", 9, "--unused")
    assert "Dropped 1 of 2" in store("prune", "--older-than", 9)
    run(TWO, server)
    assert [call.prompt for call in server.calls] == ["a", "b", "a"]


@pytest.mark.parametrize("other", ["other.yaml", "elsewhere/pipeline.yaml"])
@pytest.mark.parametrize("flags", [(), ("--fresh",)])
def test_prune_leaves_what_another_pipeline_bought_or_used(
    fake_server, pipeline, write, run_forge, store, monkeypatch, tmp_path, other, flags
):
    monkeypatch.setenv("FORGE_STORE", str(tmp_path / "common"))
    server = fake_server()
    write(other, pipeline(TWO.replace("t: a", "t: c"), server).read_text())
    pipeline(TWO, server)
    run_forge("run", "pipeline.yaml")
    run_forge("run", other, *flags)
    pipeline(ONE, server)
    assert "Dropped 0 of 3" in store("prune", "--unused")
    assert "Dropped 1 of 3" in store("prune", "--older-than", 0, of=other)
    assert "Dropped 1 of 2" in store("prune", "--unused", "--all-pipelines")


def test_prune_refuses_while_a_run_is_live(fake_server, pipeline, spawn_forge, wait_until, store):
    server = fake_server(Stall("wait"))
    pipeline(ONE, server)
    spawn_forge("run", "pipeline.yaml")
    wait_until(lambda: server.calls)
    assert "no run is using it" in store("prune", "--older-than", 0, exit_code=2)
    assert "no reply is stored" in store("show")


def test_prune_refuses_to_guess(fake_server, write, run, store):
    write("code.py", CODE)
    run(
        "plugins: [code.py]\nsteps: {c: {uses: computing}, v: {value: c}, s: {prompt: '{{ v }}'}}",
        fake_server(),
    )
    assert "say what to drop" in store("prune", exit_code=2)
    assert "no --limit" in store("prune", "--unused", "--limit", 1, exit_code=2)
    assert "--run-code" in store("prune", "--unused", exit_code=2)
    assert "Dropped 0 of 1" in store("prune", "--unused", "--run-code")
