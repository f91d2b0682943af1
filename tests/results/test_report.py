import re

import pytest
from playwright.sync_api import expect
from viewer_client import words as words_in

from forge.core.figures import CheckResult
from forge.results.report.plots import axis_over, plot
from forge.results.report.wording import check_rate, marked, percent
from forge.testing import Failure, Stall

MARKUP = "</script><script>window.ran = 1</script><img src=x>\"'"
GATED = """
input: rows.jsonl
steps:
  reply: {prompt: "{{ text }}"}
checks:
  polite: {that: "'rude' not in reply", min_rate: 0.9}
"""


def words(path):
    return words_in(path.read_text())


def listed(path, tag):
    """The numbers of the rows with that tag, in the report's lists."""
    lines = re.findall(
        r'class="line row"[^>]*data-tags="([^"]*)"|data-tags="([^"]*flip=[^"]*)"', path.read_text()
    )
    tags = [each[tag.startswith("flip")].replace("&amp;", "&") for each in lines]
    return [int(re.search(r"&row=(\d+)", each)[1]) for each in tags if f"&{tag}" in each]


@pytest.fixture
def report(run, tmp_path):
    def report(text, server, *args):
        run(text, server, "--report", "report.html", *args)
        return tmp_path / "report.html"

    return report


@pytest.fixture
def report_of_rows(write, report):
    def report_of_rows(rows, keys="steps: {reply: {value: \"'last'\"}}", *args):
        write("rows.jsonl", rows)
        return report(f"input: rows.jsonl\nmax_failed_rows: 100%\n{keys}", None, *args)

    return report_of_rows


def test_it_gives_the_verdict_and_each_rate_with_its_interval(report, write, fake_server):
    write("rows.jsonl", [{"text": text} for text in ("a", "b", "c", "rude")])
    text = words(report(GATED, fake_server()))
    assert "Failed 1 of 2 gates fell short: polite" in text
    assert "75% Fail 3 of 4 · 95% interval 30.1% to 95.4%" in text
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
    run(GATED, fake_server(lambda call: call.prompt), "-o", "old.jsonl")
    server = fake_server(lambda call: "rude" if call.prompt == "b" else "fine")
    text = words(report(GATED, server, "--baseline", "old.jsonl", "--fresh"))
    assert "100% → 50% Fail 1 row broke" in text
    assert "#2 b Broke Old b New rude polite" in text


def test_a_common_failure_does_not_crowd_out_rare_ones_and_inputs_stay_whole(report_of_rows):
    rows = [{"a": int(n <= 100), "b": int(n != 7), "c": n != 9} for n in range(1, 801)]
    keys = (
        "matrix: {side: [x, y]}\nsteps: {first: {value: 1 / a}, second: {value: 1 / b}}\nchecks: {right: c}"
    )
    path = report_of_rows(rows, keys)
    text = words(path)
    assert "holds 1,000 of the run's 1,600 rows. To see them all, use forge view" in text
    assert "TEMPLATE in first: 946 of 1,400" in text
    assert (listed(path, "cause=TEMPLATE%20in%20second"), listed(path, "check=right")) == ([7, 7], [9, 9])
    assert len(listed(path, "outcome=ok")) == 50
    assert listed(path, "combination=A") == listed(path, "combination=B")


def test_both_kinds_of_flip_are_held(report_of_rows):
    keys = "steps: {reply: {value: n % 3 == REST}}\nchecks: {right: reply}"
    rows = [{"n": n} for n in range(2100)]
    report_of_rows(rows, keys.replace("REST", "0"), "-o", "old.jsonl")
    path = report_of_rows(rows, keys.replace("REST", "1"), "--baseline", "old.jsonl")
    assert "700 rows broke 700 rows fixed" in words(path)
    assert min(len(listed(path, "flip=broke")), len(listed(path, "flip=fixed"))) > 300


def test_huge_and_wide_rows_are_cut_and_say_so(report_of_rows):
    wide = {f"column{number}": number for number in range(5000)}
    path = report_of_rows([{"text": "x" * 2_000_000, "short": "whole"}, wide])
    assert path.stat().st_size < 200_000
    assert "1,940,009 more characters short whole" in words(path)
    assert "4,700 more columns reply Value last" in words(path)


def test_long_cells_share_one_allowance(report_of_rows):
    path = report_of_rows([{"a": "x" * 20_000, "b": "y" * 20_000}] * 500)
    assert path.stat().st_size < 7_000_000


def test_direction_marks_stay_and_control_characters_show(report_of_rows):
    text = words(report_of_rows([{"text": "שלום \u2068forge\u2069 \x1b"}]))
    assert "שלום \u2068forge\u2069 \\x1b" in text
    assert "\\u2068" not in text


def test_a_priced_model_whose_calls_all_fail_cost_nothing(report, write, fake_server):
    write("rows.jsonl", [{"text": "a"}])
    text = words(report(GATED + "models: {fake: {price: {input: 1, output: 2}}}", fake_server(Failure(400))))
    assert "Cost $0.00 Time" in text


def test_a_first_run_that_is_killed_leaves_a_page(
    pipeline, spawn_forge, write, fake_server, wait_until, tmp_path
):
    write("rows.jsonl", [{"text": "a"}])
    pipeline(GATED, server := fake_server(Stall("")))
    process = spawn_forge("run", "pipeline.yaml", "--report", "report.html")
    wait_until(lambda: server.calls)
    process.kill()
    assert "ended without results" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "gone", "added"),
    [
        ("a slow red fox", "a quick brown fox", ["slow red"], ["quick brown"]),
        ("same", "same", [], []),
        ("", "new", [], ["new"]),
        ("a a", "a a a", [], [" a"]),
        ("今天很冷", "今天很热", ["冷"], ["热"]),
    ],
)
def test_changed_words_are_marked_and_no_text_is_lost(old, new, gone, added):
    for pieces, whole, changed in zip(marked(old, new), (old, new), (gone, added), strict=True):
        assert "".join(text for text, _ in pieces) == whole
        assert [text for text, is_changed in pieces if is_changed] == changed


@pytest.mark.parametrize("values", [[0], [1], [-3], [0.5, 0.5], [-1e100, 1e100], [1e-9, 2e-9], [0.81, 0.999]])
def test_an_axis_spans_its_values(values):
    for is_share in (False, True)[: 1 + all(0 <= value <= 1 for value in values)]:
        axis = axis_over(values, is_share=is_share)
        assert all(0 <= axis.place(value) <= 1 for value in values)
        assert len(axis.ticks) <= 7
        assert not is_share or 0 <= axis.ticks[0] < axis.ticks[-1] <= 1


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
    texts = [f"fine {number}" for number in range(25)] + ["rude", "refuse", MARKUP]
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
    shown, count = page.locator(".line:visible"), page.get_by_role("status")
    page.keyboard.press("/")
    expect(shown).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(shown).to_have_count(6)
    page.get_by_role("link", name="Overview").click()
    page.locator("#measures a").first.click()
    expect(shown.locator(".number")).to_have_text(["#27 A", "#26 A"])
    page.go_back()
    page.locator("#failures a").click()
    expect(shown.locator(".number")).to_have_text(["#27 A", "#27 B"])

    page.get_by_role("link", name="Side by side").click()
    expect(count).to_have_text("28 inputs")
    page.keyboard.press("/")
    page.keyboard.type("<img src")
    expect(count).to_have_text("2 inputs")
    shown.last.locator("summary").press("Enter")
    expect(shown.last.locator(".is-reply .value")).to_have_text([MARKUP, MARKUP])
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.get_by_role("searchbox").fill("absent")
    expect(count).to_have_text("No input matches.")

    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 0]
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert fetched == [path.as_uri()]
