"""Files as people save them give the clean file's result, or a message before any call."""

import os

import pytest

STEPS = "steps: {s: {prompt: '{{ row }}'}}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Support tickets\nquestion\nWhere is it\nWho is it\n", "in.csv:1: either this line or line 2"),
        ("id,text,n\n1,a,2\n2,b,3\nTotal,,5\n", "in.csv:4: this row looks like a total"),
    ],
)
def test_titles_and_totals_are_not_sent_as_rows(run, write, fake_server, content, cause):
    write("in.csv", content)
    result = run(f"input: in.csv\n{STEPS}", server := fake_server())
    assert (result.exit_code, cause in result.stderr, server.calls) == (2, True, [])


@pytest.mark.parametrize("content", ["Given name\nAda\nMary Ann\nBo\n", "word,n\nPart,1\nTotal,2\nSum,3\n"])
def test_data_that_resembles_them_is_kept(run, write, fake_server, content):
    write("in.csv", content)
    assert len(run(f"input: in.csv\n{STEPS}", fake_server()).rows) == 3


def test_an_empty_yaml_file_is_not_sent_as_null(run, write, fake_server):
    write("rules.yaml", "")
    result = run("files: {rules: rules.yaml}\nsteps: {s: {prompt: 'Use {{ rules }}'}}", fake_server())
    assert (result.exit_code, "the file is empty" in result.stderr) == (2, True)


def test_an_input_cell_too_long_for_xlsx_is_found_before_any_call(run, write, fake_server):
    write("in.jsonl", [{"text": "x" * 40_000}])
    result = run(f"input: in.jsonl\n{STEPS}", server := fake_server(), "-o", "out.xlsx")
    assert ("'text' in row 1 has 40,000" in result.stderr, server.calls) == (True, [])


def test_a_proxy_in_dotenv_is_used_and_then_forgotten(run, write, fake_server, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    write(".env", f"\ufeffHTTP_PROXY = http://127.0.0.1:{fake_server('by proxy').port}\r\n")
    endpoints = "endpoints: {far: {url: 'http://models.invalid/v1', model: fake, retries: 0}}"
    assert run(f"{endpoints}\nsteps: {{s: {{prompt: hi}}}}").rows[0]["s"] == "by proxy"
    assert "HTTP_PROXY" not in os.environ


def test_the_real_environment_wins_inside_dotenv_too(run, write, fake_server, monkeypatch):
    monkeypatch.setenv("TEAM", "real")
    write(".env", "TEAM=file\nLABEL=${TEAM}-1\n")
    run("steps: {s: {prompt: hi}}", server := fake_server(), headers={"X-Label": "${LABEL}"})
    assert server.calls[0].headers["X-Label"] == "real-1"
