"""A reader that stops reading holds up neither the calls nor a signal."""

import json
import signal
import subprocess

import pytest

ROWS = 60
ASK = """
input: rows.jsonl
steps:
  answer: {prompt: "{{ n }}"}
"""


@pytest.fixture
def server(fake_server, write):
    write("rows.jsonl", [{"n": n} for n in range(ROWS)])
    return fake_server(lambda call: f"{call.prompt} " + "x" * 30_000)


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT])
def test_unread_rows_stop_neither_calls_nor_sigterm(
    pipeline, server, spawn_forge, run_forge, wait_until, stderr
):
    process = spawn_forge("run", pipeline(ASK, server, max_concurrent=2), stderr=stderr)
    wait_until(lambda: len(server.calls) == ROWS, 20)
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 143
    assert (run_forge("run", "pipeline.yaml").exit_code, len(server.calls)) == (0, ROWS)


def test_an_unread_log_stops_neither_calls_nor_sigterm(pipeline, server, write, spawn_forge, wait_until):
    write("noisy.py", "import logging\ndef f(answer): print(answer); logging.warning(answer)")
    text = ASK + '  noise: {uses: python, with: {function: "noisy.py:f"}}\noutput: out.jsonl'
    path = pipeline(text, server, max_concurrent=2)
    process = spawn_forge("run", path)
    wait_until(path.with_name("out.jsonl").exists, 20)
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) in (143, -signal.SIGTERM)  # A shell reports both as 143.


def test_a_late_reader_gets_every_row_and_then_the_summary(pipeline, server, spawn_forge, wait_until):
    process = spawn_forge("run", pipeline(ASK, server, max_concurrent=2), stderr=subprocess.STDOUT)
    wait_until(lambda: len(server.calls) == ROWS, 20)
    printed = process.stdout.read().splitlines()
    assert [json.loads(line)["n"] for line in printed if line.startswith("{")] == list(range(ROWS))
    assert (process.wait(20), f"{ROWS} ok" in printed[-2]) == (0, True)


def test_a_reader_that_leaves_fails_the_run_and_its_verdict(pipeline, server, spawn_forge, wait_until):
    path = pipeline(ASK, server, max_concurrent=2)
    process = spawn_forge("run", path, "--summary", "s.json")
    wait_until(lambda: len(server.calls) == ROWS, 20)
    process.stdout.close()
    assert (process.wait(20), "cannot write the rows" in process.stderr.read()) == (70, True)
    assert json.loads(path.with_name("s.json").read_text())["exit_code"] is None


def test_sigterm_ends_a_merge_that_nobody_reads(run, server, spawn_forge):
    assert run(ASK, server, "--shard", "1/1", "-o", "1.jsonl").exit_code == 0
    process = spawn_forge("merge", "pipeline.yaml", "1.jsonl", stderr=subprocess.STDOUT)
    process.stdout.read(1)
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 143


def test_what_a_library_writes_as_the_process_exits_is_not_lost(pipeline, write, spawn_forge):
    write("late.py", "import atexit, sys\natexit.register(sys.stderr.write, 'goodbye\\n' * 300_000)")
    process = spawn_forge("run", pipeline("plugins: [late.py]\nsteps: {one: {value: '1'}}"))
    assert process.communicate(timeout=20)[1].count("goodbye") == 300_000
