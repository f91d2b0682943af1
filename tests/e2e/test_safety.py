"""Keys stay secret, data stays text, and nothing that is stale or impossible is believed."""

import json
import os
import pty
import urllib.error
import urllib.request
from compression import zstd
from urllib.parse import quote

import pytest

from forge.call.reader import StreamScrubber
from forge.core.events import BlockEnd, TextDelta
from forge.testing import Answer, Failure, Raw, StreamError, ToolCall, Usage

MARK = "Zq7Lm2Xv9Tb4"
KEY = f"sk-{MARK}/Rw+8=="
ECHO = f"you sent {KEY} as ?key={quote(KEY, safe='')}"
ANSWERS = {
    "refused": Failure(400, ECHO),
    "broken": StreamError(ECHO, status=400),
    "page": Raw(f"<html>{ECHO}</html>", 400, "text/html"),
    "text": Answer(ECHO, reasoning=ECHO, chunk_size=3, model=KEY),
    "filtered": Answer(ECHO, finish_reason="content_filter"),
    "tool": Answer(tool_calls=[ToolCall("echo", {"key": KEY})], chunk_size=3),
}
STEPS = f"""
input: {json.dumps([{"q": name} for name in ANSWERS])}
steps: {{a: {{prompt: "{{{{ q }}}}"}}}}
checks: {{c: a == q}}
exports: {{export.csv: {{columns: {{answer: a}}}}}}
"""
RESULTS = ("--junit", "j.xml", "--summary", "s.json", "--report", "r.html")
HOSTILE = "a\x1b[2J\x9b2J\u202e ##[error]b ##vso[task.complete]c\n::error::d"


@pytest.fixture
def plant(fake_server, pipeline, write, monkeypatch):
    """Give a server the key by way of `place`. It repeats the key wherever it can."""

    def plant(place, kind="generic"):
        server = fake_server(
            lambda call: ANSWERS[call.prompt.split()[-1]], kind=kind, models=("fake", f"for-{KEY}")
        )
        if place == ".env":
            write(".env", f"PLANTED={KEY}")
        elif place == "registry":
            entry = {"id": "main", "base_url": server.url, "model": "fake", "api_key": KEY, "priority": 1}
            monkeypatch.setenv(
                "FORGE_LCDL_LLM_PRIORITY_FILE", str(write("registry.json", json.dumps({"profiles": [entry]})))
            )
            pipeline(STEPS)
            return server
        else:
            monkeypatch.setenv("PLANTED", quote(KEY, safe="") if place in ("query", "password") else KEY)
        keys = {
            "header": {"headers": {"X-Auth": "Token ${PLANTED}"}},
            "query": {"url": server.url + "?key=${PLANTED}"},
            "password": {"url": server.url.replace("//", "//me:${PLANTED}@")},
        }
        pipeline(STEPS, server, **keys.get(place, {"api_key_env": "PLANTED"}))
        return server

    return plant


def content_of(path):
    return zstd.decompress(path.read_bytes()) if path.suffix == ".zst" else path.read_bytes()


def files_with(mark, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.name for path in files if mark.encode() in content_of(path)} - {".env", "registry.json"}


@pytest.mark.parametrize(
    ("place", "kind", "options"),
    [
        ("variable", "anthropic", ["--batch"]),
        ("variable", "ollama", ["--shard", "1/1"]),
        ("header", "vllm", ["--log-format", "json"]),
        ("query", "generic", []),
        ("password", "generic", []),
        ("registry", "generic", []),
        (".env", "anthropic", []),
    ],
)
def test_a_key_is_in_nothing_that_is_written(plant, run_forge, tmp_path, place, kind, options):
    plant(place, kind)
    files = ("-o", "out.jsonl", "--metrics-file", "metrics.txt", *RESULTS)
    commands = [("run", *files, *options), ("plan",), ("doctor",), ("store info",)]
    commands += [("store show", "--row", row) for row in (4, 5, 6)]
    for name, *args in commands:
        result = run_forge(*name.split(), "pipeline.yaml", *args, env={"GITHUB_STEP_SUMMARY": "page.md"})
        assert result.exit_code in (0, 3), result.stderr
        assert MARK not in result.stdout + result.stderr
    assert files_with("you sent *** as ?key=***", tmp_path) >= {
        "out.jsonl",
        "j.xml",
        "page.md",
        "rows-1.jsonl.zst",
        "calls.jsonl.zst",
    }
    assert "--shard" in options or "export.partial.csv" in files_with("***", tmp_path)
    assert not files_with(MARK, tmp_path)


def send(gateway, path, body=None, key="old"):
    request = urllib.request.Request(
        gateway.url + path, body and json.dumps(body).encode(), {"x-api-key": key}
    )
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, str(response.headers), response.read().decode()


def test_a_key_is_in_nothing_that_is_served(plant, serve, write, tmp_path, wait_until):
    plant("variable")
    write(".env", "FORGE_API_KEY=old")
    write("tasks/ask.yaml", "steps: {a: {prompt: '{{ q }}'}}")
    gateway = serve("pipeline.yaml")
    chat = json.loads(send(gateway, "/api/chats", {"title": "t"})[2])["id"]
    for name in ANSWERS:
        asked = {"model": "fake", "max_tokens": 99, "messages": [{"role": "user", "content": name}]}
        for path, body in (
            *(("/v1/chat/completions", asked | {"stream": stream}) for stream in (False, True)),
            *(("/v1/messages", asked | {"stream": stream}) for stream in (False, True)),
            ("/v1/tasks/ask", {"q": name}),
            (f"/api/chats/{chat}/messages", {"content": name}),
        ):
            _, headers, text = send(gateway, path, body)
            assert MARK not in headers + text
            assert "***" in text or name in ("page", "tool"), (name, path, text)
    for path in ("/v1/models", "/health", "/metrics", "/api/endpoints", "/api/choices", f"/api/chats/{chat}"):
        status, _, text = send(gateway, path)
        assert (status, MARK in text) == (200, False)
    assert not files_with(MARK, tmp_path)

    write(".env", "FORGE_API_KEY=rotated")
    wait_until(lambda: send(gateway, "/health")[0] == 401)
    assert send(gateway, "/health", key="rotated")[0] == 200


def test_a_caller_cannot_have_a_local_file_read(plant, serve, write):
    server, private = plant("variable"), write("private.json", json.dumps({"const": MARK}))
    gateway = serve("pipeline.yaml")
    for keyword in ("$ref", "$dynamicRef"):
        shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": {keyword: private.as_uri()}}}
        body = {"messages": [{"role": "user", "content": "text"}], "response_format": shape}
        assert send(gateway, "/v1/chat/completions", body)[0] == 400
    assert send(gateway, "/api/runtime/swap", {"model": str(private)})[0] == 400
    assert send(gateway, f"/static/{quote(str(private), safe='')}")[0] == 404
    assert not server.calls


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_a_stream_loses_the_key_and_nothing_else(size):
    text = f"ask sk-{KEY}{KEY} {KEY[:-1]}"
    pieces = [TextDelta(0, text[at : at + size]) for at in range(0, len(text), size)]
    *deltas, _ = StreamScrubber([KEY]).feed([*pieces, BlockEnd(0)])
    assert "".join(delta.text for delta in deltas) == text.replace(KEY, "***")


@pytest.mark.parametrize(
    ("name", "value"),
    [("X-Key", "password"), ("X-Key", "sk-no-key-required"), ("X-Model", "claude-sonnet-4-20250514")],
)
def test_a_value_that_a_model_could_write_by_chance_changes_no_answer(run, fake_server, name, value):
    result = run("steps: {a: {prompt: Hi}}", fake_server(value), headers={name: value})
    assert result.rows[0]["a"] == value


def assert_inert(text):
    assert not [each for each in ("\x1b", "\x9b", "\u202e", "##[", "##vso[", "\n::") if each in text]


def test_data_gives_no_command_to_a_ci_runner(pipeline, run_forge, fake_server, write):
    write(
        "code.py", "def fail(text):\n    import logging\n    logging.error(text)\n    raise ValueError(text)"
    )
    steps = (
        "steps: {a: {prompt: Hi}, b: {uses: python, with: {function: 'code.py:fail', arguments: {text: a}}}}"
    )
    pipeline(steps, fake_server(HOSTILE, models=("fake", HOSTILE)))
    for options in ((), ("--log-format", "json")):
        result = run_forge("run", "pipeline.yaml", *options, env={"CI": "true"})
        assert (result.rows[0]["a"], "task.complete" in result.stderr) == (HOSTILE, True)
        assert_inert(result.stdout + result.stderr)
    for command in (("doctor",), ("store", "show")):
        result = run_forge(*command, "pipeline.yaml")
        assert "task.complete" in result.stdout
        assert_inert(result.stdout)


def test_rows_cannot_drive_a_terminal(pipeline, write, spawn_forge, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    write("rows.jsonl", [{"q": HOSTILE}])
    screen, terminal = pty.openpty()
    with open(screen, "rb") as shown:
        process = spawn_forge("run", pipeline("input: rows.jsonl\nsteps: {v: {value: q}}"), stdout=terminal)
        assert process.wait() == 0
        line = shown.readline().decode()
        os.close(terminal)
    assert json.loads(line)["v"] == HOSTILE
    assert_inert(line)


@pytest.mark.parametrize(
    "mistake", [("--limit", "0"), ("--frehs",), ("--batch", "--ray", "local"), ("-i", "gone")]
)
def test_a_bad_command_line_leaves_no_earlier_success(run, run_forge, tmp_path, mistake):
    assert run("steps: {v: {value: '1'}}", None, *RESULTS).exit_code == 0
    assert run_forge("run", "pipeline.yaml", *mistake, "--junit=j.xml", *RESULTS[2:]).exit_code == 2
    assert files_with("without results", tmp_path) == {"j.xml", "s.json", "r.html"}


def test_a_pruned_reply_is_nowhere_in_the_store_folder(run, run_forge, fake_server, tmp_path):
    run("steps: {a: {prompt: Hi}}", fake_server(MARK))
    run_forge("store", "prune", "pipeline.yaml", "--older-than", 0, "--dry-run")
    assert files_with(MARK, tmp_path) >= {"rows-1.jsonl.zst", "calls.jsonl.zst"}
    run_forge("store", "prune", "pipeline.yaml", "--older-than", 0)
    assert not files_with(MARK, tmp_path)


@pytest.mark.parametrize("usage", [Usage(2**50, 1), Usage(1, 2**60), Usage(1, 1, 2**50), Usage(-1, -1)])
def test_an_impossible_usage_spends_no_budget_and_holds_up_no_row(run, fake_server, usage):
    text = "input: [{n: 1}, {n: 2}]\nsteps: {a: {prompt: Hi, max_tokens: 9}}\n"
    text += "budget: {usd: 1}\nmodels: {fake: {price: 1}}"
    result = run(text, fake_server(Answer("Hello", usage=usage)), max_concurrent=1, tpm=10_000)
    assert (result.exit_code, [row["a"] for row in result.rows]) == (0, ["Hello"] * 2)
