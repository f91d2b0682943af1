import re

import pytest

from forge.core.formats import RowFile
from forge.core.summary import CheckResult, Combination, Summary
from forge.results.report import check_rate, percent, plot, write_report
from forge.testing import Failure

MARKUP = "</script><script>window.ran = 1</script><img src=x>\"'"
GATED = """
input: rows.jsonl
steps:
  reply: {prompt: "{{ text }}"}
checks:
  polite: {that: "'rude' not in reply", min_rate: 0.9}
"""


def words(path):
    body = path.read_text().partition("<body>")[2].partition("<script>")[0]
    return " ".join(re.sub(r"<[^>]*>", " ", body).split())


def row(number, code=None, passed=True, **cells):
    facts = {
        "row": number,
        "status": "failed" if code else "ok",
        "error": code and {"step": "reply", "code": code, "message": "no"},
        "checks": {"right": passed},
        "matrix": {},
        "steps": {},
    }
    return {**cells, "_forge": facts}


@pytest.fixture
def report(run, tmp_path):
    def report(text, server, *args):
        run(text, server, "--report", "report.html", *args)
        return tmp_path / "report.html"

    return report


@pytest.fixture
def report_of_rows(write, tmp_path):
    def report_of_rows(rows):
        summary = Summary("pipeline.yaml", [Combination({}, [], ok=len(rows))], [])
        write_report(summary, RowFile(write("out.jsonl", rows)), tmp_path / "report.html")
        return tmp_path / "report.html"

    return report_of_rows


def test_it_gives_the_verdict_and_each_rate_with_its_interval(report, write, fake_server):
    write("rows.jsonl", [{"text": text} for text in ("a", "b", "c", "rude")])
    text = words(report(GATED, fake_server()))
    assert "Failed 1 of 2 gates fell short: polite" in text
    assert "75% 3 of 4 · 95% interval 30.1% to 95.4%" in text
    assert "4 timed replies" in text


def test_reused_replies_have_tokens_and_no_latency(report, write, fake_server):
    write("rows.jsonl", [{"text": "a"}, {"text": "b"}])
    server = fake_server()
    report(GATED, server)
    text = words(report(GATED, server))
    assert "Every gate held" in text
    assert "2 reused replies have no latency" in text
    assert "No latency to show" in text
    assert "reply · fake 2 rows" in text


def test_it_shows_the_share_that_a_fallback_answered(report, write, fake_server):
    write("rows.jsonl", [{"text": "a"}])
    server = fake_server(lambda call: Failure(404, "model not found") if call.model == "fake" else "fine")
    endpoints = (
        f"endpoints: {{main: {{url: '{server.url}', model: fake, models: [fake, spare], retries: 0}}}}"
    )
    text = words(report(f"{endpoints}\nmodels: {{fake: {{fallback: [spare]}}}}{GATED}", None))
    assert "100% by a fallback" in text
    assert "fallback from fake" in text


def test_a_stopped_run_is_not_shown_as_passed(report, write, fake_server):
    write("rows.jsonl", [{"text": text} for text in "abc"])
    text = words(report(GATED + "budget: {calls: 1}", fake_server()))
    assert "Stopped early 2 rows pending. BUDGET" in text
    assert "Exit code 4" in text


def test_it_shows_what_flipped_since_the_baseline(run, report, write, fake_server):
    write("rows.jsonl", [{"text": "a"}, {"text": "b"}])
    run(GATED, fake_server(), "-o", "old.jsonl")
    server = fake_server(lambda call: "rude" if call.prompt == "b" else "fine")
    text = words(report(GATED, server, "--baseline", "old.jsonl", "--fresh"))
    assert "100% → 50% · 1 broke, 0 fixed -50 pt" in text
    assert "Broke #2" in text


def test_a_common_failure_does_not_crowd_out_rare_ones(report_of_rows):
    rows = [row(number, "TIMEOUT" if number > 500 else None) for number in range(1, 2001)]
    text = words(report_of_rows([*rows, row(2001, passed=False), row(2002, "REFUSED")]))
    assert "lists 1,000 of 2,002 rows" in text
    assert [int(number) for number in re.findall(r"#(\d+)", text)] == [*range(501, 1499), 2002, 2001]


def test_huge_and_wide_rows_are_cut_and_say_so(report_of_rows):
    wide = {f"column{number}": number for number in range(5000)}
    path = report_of_rows([row(1, text="x" * 2_000_000, short="whole"), row(2, **wide, reply="last")])
    assert path.stat().st_size < 100_000
    assert "1,980,000 more characters short whole" in words(path)
    assert "reply last … 4,901 more columns" in words(path)


def test_long_cells_share_one_allowance(report_of_rows):
    path = report_of_rows([row(number, a="x" * 10_000, b="y" * 10_000) for number in range(1, 501)])
    assert path.stat().st_size < 4_000_000


@pytest.mark.parametrize("values", [[0], [7], [0, 0, 10**6], [1, 2, 3, 50], [0.0004, 0.002, 900]])
def test_every_value_falls_inside_its_plot(values):
    drawn = plot({"name": dict.fromkeys(values, 1)}, 0.001)
    [series] = drawn.series
    assert series.most == max(values) <= drawn.ticks[-1]
    assert 0 <= series.median_place <= 1
    assert set(series.heights) <= set(range(drawn.bins))


def test_rounding_never_claims_all_or_none():
    assert [percent(share) for share in (0, 1e-5, 0.5, 0.99999, 1)] == [
        "0%",
        "<0.1%",
        "50%",
        ">99.9%",
        "100%",
    ]


def test_a_rate_just_short_is_not_rounded_up_to_its_gate():
    assert check_rate(CheckResult("right", 0.9, passed=8999, checked=10_000)) == "<90%"
    assert check_rate(CheckResult("right", 0.9, passed=9000, checked=10_000)) == "90%"


def test_in_a_browser_rows_filter_and_open_and_markup_stays_text(
    browser_page, pipeline, spawn_forge, write, fake_server, tmp_path
):
    texts = [f"fine {number}" for number in range(20)] + ["rude", "refuse", MARKUP]
    write("rows.jsonl", [{"text": text, MARKUP: 1} for text in texts])
    server = fake_server(
        lambda call: Failure(400, f"bad {MARKUP}") if call.prompt == "refuse" else call.prompt
    )
    pipeline(GATED + "matrix: {tone: [plain, '<script>window.ran = 1</script>']}", server)
    path = tmp_path / "report.html"
    spawn_forge("run", "pipeline.yaml", "--report", path).communicate()
    page, fetched = browser_page, []
    page.on("request", lambda request: fetched.append(request.url))
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(path.as_uri())
    shown = page.locator(".row:visible")
    assert shown.count() == 25
    page.get_by_role("button", name="Show more").click()
    assert shown.count() == 46
    page.locator("#gates a").first.click()
    assert shown.locator("summary > :first-child").all_inner_texts() == ["#22", "#21"]
    page.locator("#failures a").click()
    assert shown.locator("summary > :first-child").all_inner_texts() == ["#22", "#22"]

    page.keyboard.press("/")
    page.keyboard.type("<img src")
    assert shown.count() == 2
    shown.first.locator("summary").press("Enter")
    assert MARKUP in shown.first.locator(".value").first.inner_text()
    page.get_by_role("searchbox").fill("absent")
    assert page.get_by_role("status").inner_text() == "No listed row matches."

    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 0]
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert fetched == [path.as_uri()]
