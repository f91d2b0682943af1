import json
import signal
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from forge.testing import Answer

FILES = ("--junit", "j.xml", "--summary", "s.json")
STEPS = "input: [{q: a}, {q: b}]\nsteps: {answer: {prompt: '{{ q }}'}}\n"
AWKWARD = "<b>&]]>\x00\x1b[31m\ufffe `` | [x](y) \\|\n::error::x\n# @someone"


@pytest.fixture
def failures(tmp_path):
    def failures():
        root = ElementTree.parse(tmp_path / "j.xml").getroot()
        names = [case.get("name") for case in root.iter("testcase") if case.find("failure") is not None]
        assert int(root.get("failures")) == len(names)
        return names

    return failures


@pytest.fixture
def summary(tmp_path):
    return lambda: json.loads((tmp_path / "s.json").read_text())


@pytest.mark.parametrize(
    ("more", "exit_code", "failed"),
    [
        ("checks: {c: {that: q == 'a', min_rate: 0.5}}", 0, []),
        ("checks: {c: q == 'a'}", 1, ["c"]),
        ("checks: {c: {that: q == 'a', when: q == 'z'}}", 1, ["c"]),
        ("defaults: {ensure: q == 'a'}", 3, ["max_failed_rows"]),
        ("defaults: {ensure: q == 'a'}\nmax_failed_rows: 1", 0, []),
        ("budget: {calls: 1}", 4, ["the run finished"]),
    ],
)
def test_junit_is_red_exactly_when_the_run_is(run, fake_server, failures, summary, more, exit_code, failed):
    assert run(STEPS + more, fake_server(), *FILES).exit_code == exit_code
    assert (failures(), summary()["exit_code"]) == (failed, exit_code)


def test_an_error_does_not_leave_the_last_success(run, fake_server, failures, summary):
    server = fake_server()
    assert run(STEPS, server, *FILES).exit_code == 0
    assert run(STEPS + "chekcs: {}", server, *FILES).exit_code == 2
    assert (failures(), summary()["complete"]) == (["the run finished"], False)


def test_a_kill_does_not_either(run, pipeline, fake_server, spawn_forge, wait_until, failures):
    assert run(STEPS, fake_server(), *FILES).exit_code == 0
    slow = fake_server(Answer("late", delay=60))
    pipeline(STEPS, slow)
    process = spawn_forge("run", "pipeline.yaml", "--fresh", *FILES)
    wait_until(lambda: slow.calls)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert failures() == ["the run finished"]


@pytest.mark.parametrize("option", ["--junit", "--summary", "--report"])
def test_a_result_may_not_replace_the_pipeline(run, fake_server, tmp_path, option):
    server = fake_server()
    assert (run(STEPS, server, option, "pipeline.yaml").exit_code, len(server.calls)) == (2, 0)
    assert STEPS in (tmp_path / "pipeline.yaml").read_text()


def test_rates_have_intervals_and_the_fallback_share(run, fake_server, summary, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "page.md"))
    chain = "models: {gone: {fallback: [fake]}}\ndefaults: {model: gone}\n"
    result = run(STEPS + chain + "checks: {c: q == 'a'}", fake_server(), *FILES)
    check = summary()["combinations"][0]["checks"]["c"]
    assert (check["rate"], check["fallback_share"]) == (0.5, 1)
    assert check["interval"] == pytest.approx([0.0945, 0.9055], abs=1e-4)
    for text in (result.stderr, (tmp_path / "j.xml").read_text(), (tmp_path / "page.md").read_text()):
        assert "50.0% (1 of 2, 95% interval 9.5% to 90.5%, 100.0% by a fallback)" in text


def test_data_stays_text(run, write, failures, tmp_path, monkeypatch):
    write("rows.jsonl", [{"q": AWKWARD}])
    tones = json.dumps([AWKWARD.replace("\x00", "")])
    text = (
        f"input: rows.jsonl\nmatrix: {{tone: {tones}}}\nsteps: {{v: {{value: '%s'}}}}\nchecks: {{c: v == 1}}"
    )
    assert run(text % "1", None, "-o", "old.jsonl").exit_code == 0
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(write("page.md", "earlier")))
    result = run(text % "q | number", None, "--baseline", "old.jsonl", *FILES)
    assert failures() == ["max_failed_rows", "c", "c against the baseline"]
    assert "\x1b" not in result.stderr
    assert not any(line.lstrip().startswith("::") for line in result.stderr.splitlines())
    page = MarkdownIt().enable("table").render((tmp_path / "page.md").read_text())
    assert page.startswith("<p>earlier</p>\n<h3>")
    assert [page.count(tag) for tag in ("<b>", "<a ", "<h1", "<td>", "<td><code>")] == [0, 0, 0, 12, 8]
    assert "Broke: row 1, q=&lt;b&gt;" in page


def test_results_stay_small_however_many_rows_fail(run, write, tmp_path):
    write("rows.jsonl", [{"q": "x" * 500 + str(number)} for number in range(1000)])
    text = "input: rows.jsonl\noutput: new.jsonl\nsteps: {v: {value: '%s'}}\nchecks: {c: v == 1}"
    run(text % "1", None, "-o", "old.jsonl")
    assert run(text % "q | number", None, "--baseline", "old.jsonl", *FILES).exit_code == 3
    assert (tmp_path / "j.xml").stat().st_size < 10_000
    assert (tmp_path / "s.json").stat().st_size < 40_000


def test_a_job_page_that_cannot_be_written_fails_nothing(run, fake_server, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "none" / "page.md"))
    result = run(STEPS, fake_server())
    assert (result.exit_code, "cannot add to GITHUB_STEP_SUMMARY" in result.stderr) == (0, True)


def test_the_report_is_written(run, fake_server, tmp_path):
    assert run(STEPS + "checks: {my_check: q == 'a'}", fake_server(), "--report", "out/r.html").exit_code == 1
    assert "my_check" in (tmp_path / "out" / "r.html").read_text()
