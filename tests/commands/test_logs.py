"""What a run shows of itself: logs, progress and metrics."""

import asyncio
import json
import os
import signal
import socket
import sys
import threading
import urllib.request

import pytest

from forge.testing import Failure

KEY = 'sk-logs-0123"456789abcdef'
ASK = "input: [{text: a}, {text: b}]\nsteps: {said: {prompt: '{{ text }}'}}\n"
JSON = ("--log-format", "json")
LEAKY = """
    import logging, os, warnings

    key = os.environ["THE_KEY"]
    log = logging.getLogger("leaky")
    log.warning("argument %s", key, extra={"data": {"nested": [{key: key}]}})
    log.warning("mismatch %d", key)
    warnings.warn(f"warned {key}")
    try:
        raise ValueError(key)
    except ValueError:
        log.exception("traceback")
"""
needs_pty = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")


def records(stderr, event=None):
    lines = [json.loads(line) for line in stderr.splitlines()]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines)
    return [line for line in lines if event in (None, line.get("event"))]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_the_summary_is_one_record_with_its_figures(run, fake_server):
    server = fake_server(lambda call: Failure(400, "no") if call.prompt == "b" else "ok")
    result = run(ASK + "checks: {fine: said == 'ok'}", server, *JSON)
    [summary] = records(result.stderr, "summary")
    assert [summary[key] for key in ("exit_code", "rows", "ok", "failed", "calls")] == [3, 2, 1, 1, 2]
    assert summary["causes"][0]["code"] == "INVALID_REQUEST"
    assert summary["combinations"][0]["checks"][0]["passed"] == 1
    assert summary["models"]["fake"]["failed_calls"] == 1
    assert (result.exit_code, len(result.rows)) == (3, 2)


def test_a_problem_in_the_file_has_its_line(run, fake_server):
    [error] = records(run("steps: {a: {promt: hi, prompt: hi}}", fake_server(), "--log-format=json").stderr)
    assert (error["level"], error["exit_code"], error["line"]) == ("error", 2, 2)
    assert error["file"] == "pipeline.yaml"


@pytest.mark.parametrize("command", ["run", "validate", "doctor"])
@pytest.mark.parametrize("args", [["absent.yaml"], ["--no-such-option"]])
def test_usage_errors_are_json(run_forge, command, args):
    result = run_forge(command, *args, *JSON)
    assert [error["exit_code"] for error in records(result.stderr)] == [result.exit_code] == [2]


@pytest.mark.parametrize("format", ["text", "json"])
@pytest.mark.parametrize(("ending", "exit_code"), [("", 3), ("    raise RuntimeError(key)", 70)])
def test_a_key_is_scrubbed_whoever_logs_it(
    pipeline, write, fake_server, spawn_forge, format, ending, exit_code
):
    write("leaky.py", LEAKY + ending)
    pipeline("plugins: [leaky.py]\n" + ASK, fake_server(api_key="another-key"), api_key_env="THE_KEY")
    process = spawn_forge("run", "pipeline.yaml", "--log-format", format, env=os.environ | {"THE_KEY": KEY})
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == exit_code
    assert "456789abcdef" not in stdout + stderr
    for text in ("argument ***", "mismatch", "warned ***", "ValueError: ***"):
        assert text in stderr
    if format == "json":
        assert records(stderr)[0]["nested"] == [{"***": "***"}]
        assert records(stderr)[-1]["exit_code"] == exit_code


def test_a_download_reports_as_json(run, monkeypatch):
    report = json.dumps({"kind": "progress", "text": "Downloading tiny"})
    monkeypatch.setattr(
        "forge.runtime.pull.python_command", lambda *_: [sys.executable, "-c", f"print({report!r})"]
    )
    result = run("endpoints: {local: {runtime: {model: 'hf:acme/tiny'}, retries: 0}}\n" + ASK, None, *JSON)
    assert "Downloading tiny" in [line["message"] for line in records(result.stderr)]


@pytest.fixture
def frequent_lines(monkeypatch):
    monkeypatch.setattr("forge.core.limits.PROGRESS_LINE_SECONDS", 0)
    monkeypatch.setattr("forge.core.limits.PROGRESS_TICK_SECONDS", 0.01)


@pytest.fixture
def logged(caplog):
    return lambda text: any(text in record.getMessage() for record in list(caplog.records))


def test_without_a_terminal_progress_is_plain_lines(run, fake_server, frequent_lines, logged):
    async def answer(call):
        while call.number > 1 and not logged("left, 0 failed, 1 in flight"):
            await asyncio.sleep(0.01)
        return "ok"

    result = run(ASK, fake_server(answer), max_concurrent=1, timeout=30, retries=0)
    assert result.exit_code == 0
    assert "1/2 rows, " in result.stderr
    assert not {"\x1b", "\r"} & set(result.stderr)


def test_an_outage_is_shown_for_as_long_as_it_lasts(run, fake_server, frequent_lines, logged):
    server = fake_server(lambda call: "ok" if logged("waiting for main to recover") else Failure(503))
    result = run(ASK + "max_outage: 30", server, *JSON, retries=0)
    assert result.exit_code == 0
    assert "main to recover" in [line["waiting"] for line in records(result.stderr, "progress")]
    assert "is serving again" in result.stderr


def test_retry_after_is_shown(run, fake_server):
    result = run(ASK, fake_server([Failure(429, retry_after=1), "ok"]))
    assert result.exit_code == 0
    assert "main is busy (429); waiting 1 s" in result.stderr


@needs_pty
@pytest.mark.parametrize("format", ["text", "json"])
def test_a_terminal_shows_the_wait_for_rpm(pipeline, fake_server, spawn_forge, format):
    import pty

    pipeline(ASK, fake_server(), rpm=1)
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    process = spawn_forge("run", "pipeline.yaml", "--log-format", format, stderr=terminal, env=env)
    os.close(terminal)
    seen = b""

    def read_until(text):
        nonlocal seen
        while text not in seen:
            seen += os.read(screen, 4096)

    read_until(b"main is at its rpm or tpm; waiting")
    if format == "text":
        read_until(b"1/2 rows, 0 failed, waiting for a rate limit")
    process.send_signal(signal.SIGINT)
    read_until(b"carries on from here")
    assert process.wait(60) == 130
    os.close(screen)
    if format == "json":
        assert b"\r" not in seen.replace(b"\r\n", b"")
    else:
        assert b"1/2 rows," not in seen[seen.rindex(b"     \r") :], "the bar is erased"


def test_the_metrics_port_serves_a_run_under_way(pipeline, fake_server, spawn_forge, wait_until):
    scraped = threading.Event()

    async def answer(call):
        while call.number > 1 and not scraped.is_set():
            await asyncio.sleep(0.01)
        return "ok"

    server, port = fake_server(answer), free_port()
    pipeline(ASK, server, max_concurrent=1)
    process = spawn_forge("run", "pipeline.yaml", "--metrics-port", port)
    wait_until(lambda: len(server.calls) == 2)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
        text = response.read().decode()
    scraped.set()
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert 'forge_request_seconds_count{model="fake"} 1.0' in text
    assert process.wait(60) == 0


def test_a_metrics_port_in_use_is_refused_before_any_call(run, fake_server):
    server = fake_server()
    result = run(ASK, server, "--metrics-port", server.url.split(":")[2].split("/")[0])
    assert (result.exit_code, server.calls) == (2, [])
    assert "--metrics-port" in result.stderr


def test_a_metrics_file_that_cannot_be_written_is_refused_before_any_call(run, fake_server, write):
    server = fake_server()
    write("a-file", "")
    result = run(ASK, server, "--metrics-file", "a-file/run.prom")
    assert (result.exit_code, server.calls) == (2, [])


def test_a_stopped_run_still_writes_its_metrics(run, fake_server, tmp_path):
    assert run(ASK, fake_server(Failure(401)), "--metrics-file", "run.prom").exit_code == 3
    assert 'forge_errors_total{code="AUTH",model="fake"}' in (tmp_path / "run.prom").read_text()
