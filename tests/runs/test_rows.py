"""Every input row comes out once, in order, and a file is replaced only by a complete one."""

import asyncio
import json
import os
import sys

import pytest

from forge.store import scratch
from forge.testing import Failure

COPY = "steps: {copy: {value: text}}\n"
ASK = "steps: {copy: {prompt: '{{ text }}'}}\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "text\none\ntwo\n"),
        ("in.CSV", "\ufeffid;Text\r\n1;one\r\n\r\n2;two\r\n"),
        ("in.tsv", "id\ttext\n1\tone\n2\ttwo\n"),
        ("in.jsonl", '{"text": "one"}\n{"text": "two"}\n'),
        ("in.json", '[{"text": "one"}, {"text": "two"}]'),
        ("in.yaml", "- text: one\n- text: two\n"),
        ("in.txt", "one\ntwo\n"),
    ],
)
def test_each_format_gives_the_same_rows(run, write, name, content):
    write(name, content.encode())
    assert [row["copy"] for row in run(f"input: {name}\n{COPY}").rows] == ["one", "two"]


def test_standard_input_is_read_as_the_pipelines_own_input_is(pipeline, run_forge):
    pipeline(COPY)
    assert run_forge("run", "pipeline.yaml", "-i", "-", input='{"text": "x"}\n').rows[0]["copy"] == "x"
    pipeline(f"input: usual.csv\n{COPY}")
    assert run_forge("run", "pipeline.yaml", "-i", "-", input="text\n007\n").rows[0]["copy"] == "007"


def test_a_glob_reads_text_only_if_it_is_used(run, write):
    write("docs/b.md", "Second")
    write("docs/deep/a.md", "Third")
    write("docs/a.md", "First")
    rows = run(f"input: docs/**/*.md\n{COPY}").rows
    assert [(row["path"], row["copy"]) for row in rows] == [
        ("docs/a.md", "First"),
        ("docs/b.md", "Second"),
        ("docs/deep/a.md", "Third"),
    ]
    write("docs/c.md", b"\xff\xfe")
    assert list(run("input: docs/*.md\nsteps: {name: {value: path}}").rows[2]) == ["path", "name", "_forge"]


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("gone.csv", "there is no file"),
        ("header.csv", "has no rows"),
        ("'none/*.txt'", "no file matches"),
        ("[]", "has no rows"),
        ("late.jsonl", "late.jsonl:3"),
        ("latin.csv", "encoding"),
        ("{path: twice.csv, key: id}", "row 2 repeats the key"),
        ("{path: twice.csv, key: text, explode: {n: '[1, 2]'}}", "after explode, row 2 repeats the key"),
        ("{path: twice.csv, key: idd}", "Did you mean 'id'?"),
        ("header.doc", "no plugin offers the input format 'doc'"),
    ],
)
def test_bad_input_is_refused_before_any_call(run, fake_server, write, given, says):
    write("header.csv", "id,text\n")
    write("header.doc", "text")
    write("late.jsonl", '{"text": "a"}\n{"text": "b"}\n{"text": \n')
    write("latin.csv", b"text\ncaf\xe9\n")
    write("twice.csv", "id,text\n1,a\n1,b\n")
    server = fake_server()
    result = run(f"input: {given}\n{ASK}", server)
    assert (result.exit_code, server.calls) == (2, [])
    assert says in result.stderr


def test_rows_wait_on_disk_for_a_slow_first_row(run, fake_server, write, monkeypatch):
    monkeypatch.setattr(scratch, "MOST_WAITING_IN_MEMORY", 2000)
    rest_are_in = asyncio.Event()

    async def answer(call):
        if call.number == 1500:
            rest_are_in.set()
        if call.prompt == "0":
            await asyncio.wait_for(rest_are_in.wait(), 60)
        return call.prompt

    write("in.jsonl", [{"text": n} for n in range(1500)])
    result = run(f"input: in.jsonl\n{ASK}", fake_server(answer), max_concurrent=8, stream=False)
    assert [row["copy"] for row in result.rows] == [str(n) for n in range(1500)]


def test_csv_output_is_flat(run, tmp_path):
    assert (
        run("input: [{id: '007'}]\nsteps: {s: {value: \"{'topic': '=1+1'}\"}}", None, "-o", "out.csv").stdout
        == ""
    )
    header, row = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    assert header.startswith("id,s.topic,_forge.status")
    assert row.startswith("007,'=1+1,ok")


def test_limit_leaves_the_output_file_alone(run, tmp_path):
    text = f"input: [{{text: a}}, {{text: b}}]\noutput: out.jsonl\n{COPY}"
    assert len(run(text, None, "--limit", "1").rows) == 1
    assert not (tmp_path / "out.jsonl").exists()
    run(text, None, "--limit", "1", "-o", "one.jsonl")
    assert (tmp_path / "one.jsonl").read_text().count("\n") == 1


@pytest.mark.parametrize(
    "output", ["in.jsonl", "./sub/../in.jsonl", "link.jsonl", "out.doc", "in.jsonl/x.jsonl"]
)
def test_an_output_that_would_lose_data_or_cannot_be_written_is_refused(run, fake_server, write, output):
    source = write("in.jsonl", [{"text": "a"}])
    os.link(source, source.with_name("link.jsonl"))
    server = fake_server()
    assert run(f"input: in.jsonl\n{ASK}", server, "-o", output).exit_code == 2
    assert (server.calls, source.read_text()) == ([], '{"text": "a"}\n')


def test_a_stopped_run_writes_a_partial_file_and_keeps_the_old_one(run, fake_server, write, tmp_path):
    old = write("out.jsonl", "old\n")
    server = fake_server(["A", Failure(401, "bad key")])
    text = f"input: [{{text: a}}, {{text: b}}, {{text: c}}]\noutput: out.jsonl\n{ASK}"
    assert run(text, server, max_concurrent=1).exit_code == 3
    partial = tmp_path / "out.partial.jsonl"
    statuses = [json.loads(line)["_forge"]["status"] for line in partial.read_text().splitlines()]
    assert (statuses, old.read_text(), len(server.calls)) == (["ok", "pending", "pending"], "old\n", 2)
    server.script = "B"
    assert run(text, server).exit_code == 0
    assert [json.loads(line)["copy"] for line in old.read_text().splitlines()] == ["A", "B", "B"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".forge", "out.jsonl", "pipeline.yaml"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(pipeline, fake_server, spawn_forge):
    import pty

    shown = asyncio.Event()

    async def answer(call):
        while call.number > 1 and not shown.is_set():
            await asyncio.sleep(0.01)
        return "ok"

    pipeline(f"input: [{{text: a}}, {{text: b}}]\n{ASK}", fake_server(answer), max_concurrent=1)
    screen, terminal = pty.openpty()
    process = spawn_forge("run", "pipeline.yaml", stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    seen = b""
    while b"left, 0 failed" not in seen:
        seen += os.read(screen, 4096)
    shown.set()
    assert b"1/2 rows" in seen
    assert process.wait(60) == 0
    os.close(screen)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_the_bar_leaves_no_trace_among_what_a_step_prints(write, spawn_forge, tmp_path):
    import pty

    write(
        "talk.py",
        "import os, time\n"
        "def talk():\n"
        "    while not os.path.exists('drawn'):\n"
        "        time.sleep(0.01)\n"
        "    print('Hi')\n",
    )
    write("pipeline.yaml", "steps: {said: {uses: python, with: {function: 'talk.py:talk'}}}")
    screen, terminal = pty.openpty()
    process = spawn_forge("run", "pipeline.yaml", "-o", "rows.jsonl", stderr=terminal)
    os.close(terminal)
    seen = b""
    while b"Wrote" not in seen:
        seen += os.read(screen, 4096)
        if b"0/1 rows" in seen:
            (tmp_path / "drawn").touch()
    assert process.wait(60) == 0
    os.close(screen)
    lines = []
    for written in seen.decode().split("\r\n"):
        line = ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    assert lines[0] == "Hi"
    assert "0/1 rows" not in "".join(lines)
