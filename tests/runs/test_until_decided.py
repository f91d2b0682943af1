import json
import random
import statistics
from xml.etree import ElementTree

import pytest

import forge
from forge.runs.sequential import ERROR, SumTest, round_ends
from forge.testing import Answer, Failure

PIPELINE = """
input: {path: rows.jsonl, key: id}
output: whole.jsonl
steps:
  answer: {prompt: "{{ id }}"}
"""
ROWS = 600


def gated(*checks):
    return PIPELINE + "checks:\n" + "".join(f"  {check}\n" for check in checks)


def right(min_rate, more=""):
    return f"right: {{that: answer == 'yes', min_rate: {min_rate}{more}}}"


@pytest.fixture
def wrong():
    """Sorted by outcome: the first tenth is wrong."""
    return set(range(ROWS // 10))


@pytest.fixture
def server(fake_server, write, wrong):
    write("rows.jsonl", [{"id": n} for n in range(ROWS)])
    return fake_server(lambda call: "no" if int(call.prompt) in wrong else "yes")


@pytest.fixture
def decide(run, server, tmp_path):
    def decide(text, *args, server=server):
        result = run(text, server, "--until-decided", "--summary", "s.json", "--junit", "j.xml", *args)
        return result, json.loads((tmp_path / "s.json").read_text())

    return decide


@pytest.mark.parametrize(("min_rate", "exit_code"), [(0.7, 0), (0.99, 1), (1, 1)])
def test_it_stops_with_the_whole_verdict_and_a_rerun_buys_nothing(
    decide, run, server, tmp_path, min_rate, exit_code
):
    text = gated(right(min_rate))
    result, summary = decide(text)
    rows = len(result.rows)
    assert (result.exit_code, summary["complete"], summary["stop"]) == (exit_code, True, None)
    assert len(server.calls) == rows == summary["rows"] == summary["selection"]["rows"] < ROWS / 4
    assert (summary["selection"]["stopped_early"], summary["selection"]["of_rows"]) == (True, ROWS)
    for told in (result.stderr, (tmp_path / "j.xml").read_text()):
        assert f"Stopped early after {rows} of 600 input rows" in told
    assert decide(text)[0].rows == result.rows == run(text, server, "--sample", str(rows)).rows
    assert forge.run(tmp_path / "pipeline.yaml", until_decided=True).rows == result.rows
    assert (len(server.calls), (tmp_path / "whole.jsonl").exists()) == (rows, False)


def test_rows_that_finish_first_have_no_more_say(decide, fake_server, wrong):
    slow = fake_server(lambda call: Answer("no", delay=0.1) if int(call.prompt) in wrong else "yes")
    drawn = [
        [row["id"] for row in decide(gated(right(0.7)), **options)[0].rows]
        for options in ({}, {"server": slow})
    ]
    assert drawn[0] == drawn[1]
    assert (len(slow.calls), 1 < slow.peak_in_flight <= 16) == (len(drawn[1]), True)


def test_a_rate_at_the_gate_takes_every_row(decide):
    result, summary = decide(gated(right(0.9)))
    assert (result.exit_code, summary["selection"]["stopped_early"]) == (0, False)
    assert [row["id"] for row in result.rows] == list(range(ROWS))
    assert "The verdict took all 600 input rows" in result.stderr


def test_one_failed_gate_leaves_the_undecided_ones_open(decide, tmp_path):
    result, summary = decide(gated(right(0.9), "never: {that: id < 0, min_rate: 0.5}"), "--report", "r.html")
    checks = summary["combinations"][0]["checks"]
    assert (result.exit_code, checks["right"]["held"], checks["never"]["held"]) == (1, None, False)
    assert "OPEN right" in result.stderr
    assert "FAIL never" in result.stderr
    junit = ElementTree.parse(tmp_path / "j.xml").getroot()
    assert (junit.get("failures"), junit.get("skipped")) == ("1", "1")
    assert ">Open<" in (tmp_path / "r.html").read_text()


def test_combinations_share_the_error_and_see_the_same_rows(decide):
    alone = len(decide(gated(right(0.75)))[0].rows)
    result, summary = decide(gated(right(0.75)) + "matrix: {m: [1, 2, 3, 4, 5, 6]}")
    rows = summary["selection"]["rows"]
    assert (result.exit_code, [each["rows"] for each in summary["combinations"]]) == (0, [rows] * 6)
    assert [row["_forge"]["matrix"]["m"] for row in result.rows] == [1, 2, 3, 4, 5, 6] * rows
    assert alone < rows < ROWS


def test_a_check_that_skips_every_row_never_passes(decide):
    result, _ = decide(gated(right(0, ", when: id < 0")), "--limit", "50")
    assert (result.exit_code, len(result.rows)) == (1, 50)


@pytest.mark.parametrize(("broken", "exit_code"), [(0, 0), (200, 1)])
def test_a_fall_from_the_baseline_is_decided(decide, run, server, wrong, broken, exit_code):
    text = gated(right(0, ", max_drop: 0.1"))
    run(text, server, "-o", "old.jsonl")
    wrong.update(range(ROWS - broken, ROWS))
    result, summary = decide(text, "--baseline", "old.jsonl")
    assert (result.exit_code, len(result.rows) < ROWS / 4) == (exit_code, True)
    assert summary["combinations"][0]["checks"]["right"]["baseline"]["held"] is (exit_code == 0)


ACCURACY = """predicted: answer, expected: "'yes'", """
RIGHT, WRONG = "value: answer == 'yes', ", "value: answer == 'no', "


@pytest.mark.parametrize(
    ("score", "held"),
    [
        (ACCURACY + "min: 0.7", True),
        (ACCURACY + "min: 0.99", False),
        (RIGHT + "min: 0.7, when: id % 2 == 0", True),
        (WRONG + "max: 0.3", True),
        (WRONG + "max: 0.01", False),
        (RIGHT + "min: 0.1, max: 0.7", False),
    ],
)
def test_accuracy_and_means_of_booleans_are_decided(decide, score, held):
    result, summary = decide(PIPELINE + f"scores:\n  s: {{{score}}}")
    assert (result.exit_code, summary["selection"]["stopped_early"]) == (0 if held else 1, True)
    assert summary["combinations"][0]["scores"]["s"]["held"] is held


@pytest.mark.parametrize("score", [ACCURACY + "aggregate: macro_f1, min: 0.1", "value: id / 600, min: 0.1"])
def test_any_other_gate_needs_every_row_unless_another_fails(decide, tmp_path, score):
    scores = f"scores:\n  s: {{{score}}}"
    result, summary = decide(gated(right(0.5)) + scores)
    assert (result.exit_code, len(result.rows), summary["selection"]["need_every_row"]) == (0, ROWS, ["s"])
    assert "needs every row for: s" in result.stderr
    result, summary = decide(gated(right(0.99)) + scores)
    assert (result.exit_code, summary["combinations"][0]["scores"]["s"]["held"]) == (1, None)
    assert "OPEN s" in result.stderr
    assert ElementTree.parse(tmp_path / "j.xml").getroot().get("skipped") == "1"


@pytest.mark.parametrize("score", [ACCURACY + "max_drop: 0.1", WRONG + "max: 1, max_drop: 0.1"])
@pytest.mark.parametrize(("broken", "exit_code"), [(0, 0), (200, 1)])
def test_a_scores_fall_from_the_baseline_is_decided(decide, run, server, wrong, score, broken, exit_code):
    text = PIPELINE + f"scores:\n  s: {{{score}}}"
    run(text, server, "-o", "old.jsonl")
    wrong.update(range(ROWS - broken, ROWS))
    result, _ = decide(text, "--baseline", "old.jsonl")
    assert (result.exit_code, len(result.rows) < ROWS / 4) == (exit_code, True)


def test_a_score_that_was_of_another_kind_in_the_baseline_is_refused(decide, run, server):
    run(gated(right(0)) + "scores: {s: answer == 'yes'}", server, "-o", "old.jsonl")
    text = gated(right(0, ", max_drop: 1")) + f"scores:\n  s: {{{ACCURACY}max_drop: 0.1}}"
    result, _ = decide(text, "--baseline", "old.jsonl")
    assert (result.exit_code, "the score 's'" in result.stderr) == (2, True)


def test_a_gate_on_chance_needs_every_row(decide, run, server):
    text = gated(right(0.1, ", max_drop: chance"))
    run(text, server, "-o", "old.jsonl", "--sample", "80")
    result, summary = decide(text, "--baseline", "old.jsonl", "--sample", "80")
    assert (result.exit_code, len(result.rows)) == (0, 80)
    assert summary["selection"]["need_every_row"] == ["right against the baseline"]


def test_too_many_failed_rows_end_it(decide, fake_server):
    failing = fake_server(lambda call: Failure(400, "no") if int(call.prompt) % 4 == 0 else "yes")
    result, summary = decide(gated(right(0.75)), server=failing)
    assert (result.exit_code, summary["rows"]) == (3, 16)
    assert "too many of them failed" in result.stderr


def test_an_early_failed_row_does_not_fail_a_run_that_allows_it(decide, run, server, fake_server):
    first = run(PIPELINE, server, "--sample", "1").rows[0]["id"]
    failing = fake_server(lambda call: Failure(400, "no") if int(call.prompt) == first else "yes")
    result, summary = decide(gated(right(0.3)) + "max_failed_rows: 1%", server=failing)
    assert (result.exit_code, summary["failed"], summary["rows"]) == (0, 1, 112)


def test_a_spent_budget_is_no_verdict(decide):
    result, summary = decide(gated(right(0.8)) + "budget: {calls: 20}")
    assert (result.exit_code, summary["ok"], summary["selection"]["stopped_early"]) == (4, 20, False)
    assert [row["id"] for row in result.rows] == list(range(ROWS))


def test_it_needs_a_gate(decide, server):
    result, _ = decide(PIPELINE)
    assert (result.exit_code, "needs a gate" in result.stderr, server.calls) == (2, True, [])


def simulated(passing, size, rng):
    """The verdict on a gate at 80%, and how many rows it took."""
    margins = [1 - 0.8] * passing + [-0.8] * (size - passing)
    rng.shuffle(margins)
    test, start = SumTest(size, -0.8, 1 - 0.8, ERROR), 0
    for end in round_ends(size):
        for margin in margins[start:end]:
            test.add(margin)
        if test.holds is not None and end < size:
            return test.holds, end
        start = end
    return passing / size >= 0.8, size


@pytest.mark.parametrize("passing", [160, 159])
def test_it_is_wrong_in_at_most_one_trial_in_100_at_the_gate(passing):
    rng = random.Random(0)
    assert sum(simulated(passing, 200, rng)[0] != (passing == 160) for _ in range(1500)) <= 15


@pytest.mark.parametrize("passing", [2772, 2156])
def test_ten_points_from_the_gate_it_takes_under_a_tenth_of_the_rows(passing):
    rng = random.Random(0)
    assert statistics.median(simulated(passing, 3080, rng)[1] for _ in range(50)) <= 308
