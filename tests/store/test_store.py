"""Nothing is paid for twice, and nothing stale is passed off as an answer."""

import json
import signal
import sqlite3
import sys

import pytest

from forge.testing import Answer, Failure

TWO_STEPS = """
input: in.jsonl
steps:
  first: {prompt_file: first.md, max_tokens: 50}
  second: {prompt: "Then {{ first }}"}
  apart: {prompt: "Apart {{ text }}"}
"""
ASK = "input: in.jsonl\nsteps: {s: {prompt: '{{ text }}'}}\n"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def counting(call):
    return f"answer {call.number}"


@pytest.fixture
def rerun(run, fake_server, write):
    """Runs TWO_STEPS, then gives a function that runs an edit of it and says which prompts were sent."""
    server = fake_server(counting)
    write("in.jsonl", [{"text": "a", "note": 1}, {"text": "b", "note": 2}])
    write("first.md", "First {{ text }}")
    first = run(TWO_STEPS, server)

    def rerun(text=TWO_STEPS, *args, **endpoint):
        before = len(server.calls)
        rerun.result = run(text, server, *args, **endpoint)
        assert rerun.result.exit_code == 0
        return sorted(call.prompt.split()[0] for call in server.calls[before:])

    rerun.first, rerun.server = first, server
    return rerun


def test_a_second_run_is_free_offline_and_gives_the_same_bytes(rerun):
    rerun.server.stop()
    assert rerun() == []
    assert rerun.result.stdout == rerun.first.stdout
    assert "0 calls, 6 replies reused" in rerun.result.stderr


@pytest.mark.parametrize("edit", ["max_tokens: 60", "max_tokens: 50, temperature: 0.5"])
def test_a_changed_step_costs_only_itself_and_its_followers(rerun, edit):
    assert rerun(TWO_STEPS.replace("max_tokens: 50", edit)) == ["First", "First", "Then", "Then"]


def test_a_changed_prompt_file_or_schema_costs_new_calls(rerun, write):
    write("first.md", "Changed {{ text }}")
    assert rerun() == ["Changed", "Changed", "Then", "Then"]
    rerun.server.script = "1"
    assert (
        rerun(TWO_STEPS.replace('Apart {{ text }}"', 'Apart {{ text }}", schema: {type: integer}'))
        == ["Apart"] * 2
    )


def test_what_is_not_sent_costs_nothing(rerun, write, monkeypatch):
    monkeypatch.setenv("NEW_KEY", "key-5678")
    write("in.jsonl", [{"text": "b", "note": 9, "more": 0}, {"text": "a", "note": 8}])
    edited = TWO_STEPS.replace("max_tokens: 50", "max_tokens: 50, ensure: note > 0") + "checks: {c: note > 0}"
    assert rerun(edited, timeout=9, api_key_env="NEW_KEY", stream=False) == []
    assert [row["second"] for row in rerun.result.rows] == [row["second"] for row in rerun.first.rows][::-1]


def test_an_added_row_costs_only_itself(rerun, write):
    write("in.jsonl", [{"text": "new"}, {"text": "a"}, {"text": "b"}])
    assert rerun() == ["Apart", "First", "Then"]


def test_fresh_and_a_new_revision_ask_again(rerun):
    assert len(rerun(TWO_STEPS, "--fresh")) == 6
    fresh = rerun.result.stdout
    assert (rerun(), rerun.result.stdout) == ([], fresh)
    assert len(rerun(TWO_STEPS + "models: {fake: {revision: two}}")) == 6


def test_equal_rows_get_their_own_answers_unless_the_temperature_is_0(run, fake_server, write):
    write("in.jsonl", [{"text": "same"}] * 5)
    server = fake_server(counting)
    first = run(ASK, server, max_concurrent=5)
    assert len({row["s"] for row in first.rows}) == 5
    assert (run(ASK, server).stdout, len(server.calls)) == (first.stdout, 5)
    shared = run(ASK + "defaults: {temperature: 0}", server, max_concurrent=5)
    assert ({row["s"] for row in shared.rows}, len(server.calls)) == ({"answer 6"}, 6)


def test_five_samples_are_five_answers_bought_once(run, fake_server):
    server, text = fake_server(counting), "steps: {s: {prompt: Hi, samples: 5}}"
    first = run(text, server, max_concurrent=5)
    assert len(set(first.rows[0]["s"])) == 5
    assert (run(text, server).stdout, len(server.calls)) == (first.stdout, 5)


@pytest.mark.parametrize(
    ("bad", "calls"), [(Failure(400, "no"), 1), (Answer("cut", finish_reason="length"), 1), ("not JSON", 3)]
)
def test_only_what_failed_is_asked_again(run, fake_server, write, bad, calls):
    write("in.jsonl", [{"text": n} for n in range(5)])
    text = ASK + "defaults: {schema: {type: integer}}"
    server = fake_server(lambda call: bad if call.prompt not in list("0134") else call.prompt)
    assert (run(text, server).exit_code, len(server.calls)) == (3, 4 + calls)
    server.script = lambda call: call.prompt
    result = run(text, server)
    assert ([row["s"] for row in result.rows], len(server.calls)) == ([0, 1, 2, 3, 4], 5 + calls)
    assert (run(text, server).stdout, len(server.calls)) == (result.stdout, 5 + calls)


def test_repair_turns_are_replayed(run, fake_server):
    server, text = fake_server(["no", "7"]), "steps: {s: {prompt: Hi, schema: {type: integer}}}"
    first, second = run(text, server), run(text, server)
    assert (first.exit_code, second.exit_code, first.rows[0]["s"]) == (0, 0, 7)
    assert first.stdout == second.stdout
    assert len(server.calls) == 2


def test_other_weights_retire_a_reply(run, fake_server):
    server, text = fake_server(counting, kind="ollama", weights="one"), "steps: {s: {prompt: Hi}}"
    assert run(text, server).rows[0]["s"] == run(text, server).rows[0]["s"] == "answer 1"
    server.weights = "two"
    assert run(text, server).rows[0]["s"] == "answer 2"


def test_a_new_first_choice_is_asked_though_its_fallback_has_answered_before(run, fake_server):
    server = fake_server(lambda call: call.model, models=["fake", "big"])
    run("steps: {s: {prompt: Hi}}", server)
    assert (
        run("models: {big: {fallback: [fake]}}\nsteps: {s: {prompt: Hi, model: big}}", server).rows[0]["s"]
        == "big"
    )


@posix
def test_the_store_is_private_ignored_and_movable(pipeline, run_forge, fake_server, tmp_path):
    pipeline("steps: {s: {prompt: Hi}}", fake_server())
    run_forge("run", "pipeline.yaml", env={"FORGE_STORE": "elsewhere"})
    folder = tmp_path / "elsewhere"
    assert (folder / ".gitignore").read_text() == "*\n"
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / "store.sqlite")] == [0, 0]
    assert not (tmp_path / ".forge").exists()


def test_a_store_that_cannot_be_used_is_never_written_over(run, fake_server, write, tmp_path):
    server, text = fake_server(), "steps: {s: {prompt: Hi}}"
    run(text, server)
    db = sqlite3.connect(tmp_path / ".forge/store.sqlite")
    db.execute("PRAGMA user_version = 999")
    db.close()
    assert "newer forge" in run(text, server).stderr
    write(".forge/store.sqlite", "not a database" * 100)
    assert run(text, server).exit_code == 0
    (aside,) = tmp_path.glob(".forge/store.damaged-*.sqlite")
    assert aside.read_text() == "not a database" * 100


def slowly(call):
    return Answer(call.prompt.upper(), delay=0.01)


@posix
@pytest.mark.parametrize(
    ("signals", "code", "most_wasted"),
    [(["SIGINT"], 130, 0), (["SIGTERM"], 143, 0), (["SIGINT", "SIGTERM"], 130, 4), (["SIGKILL"], -9, 4)],
)
def test_a_killed_run_loses_only_calls_in_flight(
    pipeline, fake_server, write, spawn_forge, run_forge, wait_until, tmp_path, signals, code, most_wasted
):
    server = fake_server(slowly)
    write("in.jsonl", [{"text": f"row {n}"} for n in range(200)])
    pipeline(ASK + "output: out.jsonl", server, max_concurrent=4)
    process = spawn_forge("run", "pipeline.yaml")
    wait_until(lambda: len(server.calls) > 50)
    for name in signals:
        process.send_signal(getattr(signal, name))
    assert process.wait(60) in (code, 143 if len(signals) > 1 else code)
    assert not (tmp_path / "out.jsonl").exists()
    assert run_forge("run", "pipeline.yaml").exit_code == 0
    assert len(server.calls) <= 200 + most_wasted
    server.script = lambda call: call.prompt.upper()
    clean = run_forge("run", "pipeline.yaml", "--fresh", "-o", "-")
    assert (tmp_path / "out.jsonl").read_text() == clean.stdout


def test_two_runs_share_a_store(pipeline, fake_server, write, spawn_forge, run_forge):
    server = fake_server(slowly)
    pipeline(ASK, server, max_concurrent=8)
    for name in "ab":
        write(f"{name}.jsonl", [{"text": f"{name} {n}"} for n in range(150)])
    processes = [
        spawn_forge("run", "pipeline.yaml", "-i", f"{name}.jsonl", "-o", f"{name}.csv") for name in "ab"
    ]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert [run_forge("run", "pipeline.yaml", "-i", f"{name}.jsonl").exit_code for name in "ab"] == [0, 0]
    assert len(server.calls) == 300


@posix
def test_a_full_disk_stops_the_run_and_harms_nothing(pipeline, fake_server, write, spawn_forge, run_forge):
    import resource

    server = fake_server(lambda call: Answer("x" * 5000, chunk_size=5000))
    write("in.jsonl", [{"text": n} for n in range(200)])
    old = write("out.jsonl", "old\n")
    pipeline(ASK + "output: out.jsonl", server, max_concurrent=2, stream=False)
    process = spawn_forge(
        "run",
        "pipeline.yaml",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000)),
    )
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, old.read_text()) == (70, "old\n")
    assert "cannot write" in errors
    assert "Traceback" not in errors
    assert run_forge("run", "pipeline.yaml").exit_code == 0
    assert len([json.loads(line) for line in old.read_text().splitlines()]) == 200
    assert len(server.calls) <= 204
