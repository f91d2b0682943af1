"""What a run reads and writes: nothing good is replaced, and nothing is misread."""

import gzip
import json
import random

import openpyxl
import pytest

import forge
from forge.testing import Failure

ASK = 'steps: {answer: {prompt: "{{ text }}"}}\n'
THREE = "input: [{text: a}, {text: b}, {text: c}]\n" + ASK
PDF = b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sheet(path):
    header, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("keys", "first", "second"),
    [
        ("format: jsonl", '"a"\n"b"\n', '"c"\n'),
        ("format: csv, delimiter: ';'", "text;n\na;1\nb;2\n", "n;text\n3;c\n"),
    ],
)
def test_a_glob_with_a_format_gives_the_rows_of_each_file(run, write, keys, first, second):
    write("d/2.part", second), write("d/1.part", first), write("d/0.part", "")
    result = run(f"input: {{path: 'd/*', {keys}}}\nsteps: {{v: {{value: text}}}}")
    assert [row["v"] for row in result.rows] == ["a", "b", "c"]


def test_a_glob_names_the_file_at_fault_and_ignores_no_key(run, write):
    write("d/1.jsonl", '"a"\n'), write("d/2.jsonl", '"b"\n{\n')
    steps = "\nsteps: {v: {value: text}}"
    assert "2.jsonl:2" in run("input: {path: 'd/*', format: jsonl}" + steps).stderr
    result = run("input: {path: 'd/*', delimiter: ';'}" + steps)
    assert (result.exit_code, "format" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (PDF, "a PDF"),
        (PDF + b"\xe2\xe3\xcf\xd3", "a PDF"),
        (PNG, "a PNG image"),
        (gzip.compress(b"hello"), "a gzip file"),
        (random.Random(1).randbytes(3000), "binary"),
    ],
    ids=["ascii-pdf", "pdf", "png", "gzip", "unknown"],
)
@pytest.mark.parametrize(
    "reader",
    [
        "input: 'd/*'\n" + ASK,
        "input: {path: 'd/*', encoding: latin-1}\n" + ASK,
        "input: {path: d/doc.txt, encoding: latin-1}\n" + ASK,
        "files: {text: d/doc.txt}\n" + ASK,
        "steps: {answer: {prompt_file: d/doc.txt}}",
    ],
    ids=["glob", "glob-encoding", "file", "files", "prompt_file"],
)
def test_a_binary_file_is_named_and_never_sent(run, write, fake_server, reader, content, kind):
    write("d/doc.txt", content)
    result = run(reader, server := fake_server())
    assert (result.exit_code, len(server.calls)) == (2, 0)
    assert kind in result.stderr


def test_utf_16_and_a_stray_control_character_are_text(run, write):
    write("d/a.txt", "one\0two \x1b[1mthree, four".encode("utf-16"))
    text = "input: {path: 'd/*'%s}\nsteps: {v: {value: text}}"
    assert "encoding" in run(text % "").stderr
    assert run(text % ", encoding: utf-16").rows[0]["v"] == "one\0two \x1b[1mthree, four"


@pytest.mark.parametrize("allowance", ["", "max_failed_rows: 100%"])
def test_a_run_with_no_ok_row_replaces_nothing(run, fake_server, tmp_path, allowance):
    text = THREE + "output: out.jsonl\nexports: {e.csv: {}}\n" + allowance
    assert run(text, good := fake_server()).exit_code == 0
    before = {name: (tmp_path / name).read_bytes() for name in ("out.jsonl", "e.csv")}
    result = run(text, fake_server(lambda call: Failure(400)), "--fresh")
    assert result.exit_code == (0 if allowance else 3)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before
    assert [row["_forge"]["status"] for row in lines(tmp_path / "out.partial.jsonl")] == ["failed"] * 3
    assert run(text, good).exit_code == 0
    assert not list(tmp_path.glob("*.partial.*"))


def test_too_many_failed_rows_replace_no_export_in_a_run_or_a_merge(run, run_forge, write, tmp_path):
    old = write("e.jsonl", "old")
    text = "input: [{n: 0}, {n: 1}]\nsteps: {v: {value: 1 / n}}\nexports: {e.jsonl: {columns: {v: v}}}\n"
    assert run(text).exit_code == 3
    assert (old.read_text(), lines(tmp_path / "e.partial.jsonl")) == ("old", [{"v": 1}])
    for index in (1, 2):
        run(text, None, "--shard", f"{index}/2", "-o", f"{index}.jsonl")
    assert run_forge("merge", "pipeline.yaml", "1.jsonl", "2.jsonl").exit_code == 3
    assert old.read_text() == "old"
    assert run(text + "max_failed_rows: 1").exit_code == 0
    assert (lines(old), (tmp_path / "e.partial.jsonl").exists()) == ([{"v": 1}], False)


READS_MUCH = """
input: [{picture: dot.png}]
steps:
  answer: {prompt_file: ask.md, schema: shape.json, images: ["{{ picture }}"]}
  code: {uses: python, with: {function: "code.py:f"}}
"""


@pytest.fixture
def reads_much(pipeline, write, fake_server):
    server = fake_server(lambda call: "{}")
    write("registry.json", json.dumps({"profiles": [{"id": "a", "base_url": server.url, "model": "fake"}]}))
    write("ask.md", "Hello"), write("shape.json", '{"type": "object"}'), write(".env", "A=1\n")
    write("code.py", "def f(): return 1"), write("helper.py", "X = 1"), write("dot.png", PNG)
    return pipeline(READS_MUCH)


def test_no_result_replaces_a_file_that_the_run_reads(reads_much, run_forge, tmp_path):
    command = "run", "pipeline.yaml", "--registry", "registry.json"
    result = run_forge(*command)
    assert result.exit_code == 0, result.stderr
    (tmp_path / "link.html").symlink_to("ask.md")
    names = "ask.md link.html shape.json .env registry.json code.py helper.py dot.png .forge/store.sqlite"
    for name in names.split():
        before = (tmp_path / name).read_bytes()
        for option in ("--report", "--junit", "--summary", "--metrics-file"):
            result = run_forge(*command, option, name)
            assert (result.exit_code, "overwrite" in result.stderr) == (2, True), (option, name)
            assert (tmp_path / name).read_bytes() == before
    with pytest.raises(forge.UsageError, match="overwrite"):
        forge.run(reads_much, registry="registry.json", report="registry.json")


def test_an_export_or_its_partial_file_may_not_be_the_input(run, write):
    write("e.partial.jsonl", [{"n": 1}])
    assert run("input: e.partial.jsonl\nsteps: {v: {value: n}}\nexports: {e.jsonl: {}}").exit_code == 2


def test_the_file_behind_standard_input_is_not_replaced(pipeline, write, spawn_forge):
    with write("rows.jsonl", [{"n": 1}]).open() as rows:
        process = spawn_forge(
            "run", pipeline("steps: {v: {value: n}}"), "-i", "-", "-o", rows.name, stdin=rows
        )
    assert process.wait(60) == 2


@pytest.fixture
def wordy(fake_server):
    return fake_server(lambda call: "word " * 8000 + "end" if call.prompt == "b" else "short")


@pytest.mark.parametrize(("allowance", "exit_code"), [(0, 3), (1, 0)])
def test_a_reply_too_long_for_xlsx_fails_its_row_alone(run, wordy, tmp_path, allowance, exit_code):
    text = THREE + f"max_failed_rows: {allowance}"
    result = run(text, wordy, "-o", "out.xlsx", "--summary", "s.json")
    summary, rows = json.loads((tmp_path / "s.json").read_text()), sheet(tmp_path / "out.xlsx")
    assert (result.exit_code, summary["exit_code"]) == (exit_code, exit_code)
    assert (summary["ok"], summary["failed"], "2 ok, 1 failed" in result.stderr) == (2, 1, True)
    assert [row["answer"] for row in rows] == ["short", None, "short"]
    assert (rows[1]["_forge.status"], "32,767" in rows[1]["_forge.error"]) == ("failed", True)
    assert (len(run(text, wordy).rows[1]["answer"]), len(wordy.calls)) == (40_003, 3)


def test_a_reply_too_long_for_an_export_fails_its_row_everywhere(run, run_forge, wordy, tmp_path):
    text = THREE + "max_failed_rows: 1\nexports: {e.xlsx: {columns: {said: answer}}, all.jsonl: {}}"
    printed = run(text, wordy)
    assert (printed.exit_code, "2 ok, 1 failed" in printed.stderr) == (0, True)
    assert printed.rows[1]["_forge"]["error"]["step"] == "exports.e.xlsx"
    assert (sheet(tmp_path / "e.xlsx"), len(lines(tmp_path / "all.jsonl"))) == ([{"said": "short"}] * 2, 2)
    assert run(text, wordy, "--shard", "1/1", "-o", "1.jsonl").exit_code == 0
    assert run_forge("merge", "pipeline.yaml", "1.jsonl").rows == printed.rows
    result = forge.run(tmp_path / "pipeline.yaml")
    assert (result.rows, result.summary.failed) == (printed.rows, 1)


def test_a_row_that_failed_keeps_its_cause_in_xlsx(run, tmp_path):
    steps = "steps: {long: {value: \"'x' * n\"}, v: {value: 1 / (n - 40000)}}"
    assert run("input: [{n: 1}, {n: 40000}]\n" + steps, None, "-o", "out.xlsx").exit_code == 3
    assert sheet(tmp_path / "out.xlsx")[1]["_forge.error"].startswith("v: ")


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_no_result_replaces_a_bundle_of_certificates(run, write, tmp_path, monkeypatch, variable):
    write("company.pem", "certificates")
    monkeypatch.setenv(variable, "company.pem")
    result = run("steps: {a: {value: '1'}}", None, "--summary", "company.pem")
    assert result.exit_code == 2
    assert (tmp_path / "company.pem").read_text() == "certificates"
