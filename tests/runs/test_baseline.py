import json
import re

import pytest

PIPELINE = """
input: {path: rows.jsonl%s}
output: new.jsonl
steps:
  answer: {prompt: "{{ q }}"}
checks:
  right: {that: answer == "yes", min_rate: 0%s}
"""
KEYED, UNKEYED = PIPELINE % (", key: id", ""), PIPELINE % ("", "")


def numbered(*numbers):
    return [{"id": number, "q": f"q{number}"} for number in numbers]


@pytest.fixture
def wrong():
    """The questions that the server gets wrong."""
    return set()


@pytest.fixture
def server(fake_server, wrong):
    return fake_server(lambda call: "no" if call.prompt in wrong else "yes")


@pytest.fixture
def record(run, server, write):
    def record(text=KEYED, rows=None):
        write("rows.jsonl", rows or numbered(*range(1, 11)))
        assert run(text, server, "-o", "old.jsonl").exit_code == 0

    return record


@pytest.fixture
def compare(run, server):
    return lambda text=KEYED, *args: run(
        text, server, "--baseline", "old.jsonl", "--summary", "s.json", *args
    )


@pytest.fixture
def refused(compare, server):
    def refused(text=KEYED, *args):
        calls = len(server.calls)
        result = compare(text, *args)
        assert (result.exit_code, len(server.calls)) == (2, calls)
        return result.stderr

    return refused


@pytest.fixture
def summary(tmp_path):
    return lambda: json.loads((tmp_path / "s.json").read_text())


def test_drift_is_found_though_replies_are_stored_and_rows_are_reordered(
    record, compare, wrong, write, summary
):
    wrong.add("q1")
    record()
    wrong.symmetric_difference_update({"q1", "q2", "q3"})
    write("rows.jsonl", numbered(*range(11, 0, -1)))
    result = compare()
    assert result.exit_code == 1
    assert "FAIL right against the baseline: fell 10 points" in result.stderr
    assert "Broke: row 9 (was row 3), id=3" in result.stderr
    found = summary()["combinations"][0]["checks"]["right"]["baseline"]
    assert (found["old"]["rate"], found["new"]["rate"], found["broke"], found["fixed"]) == (0.9, 0.8, 2, 1)
    assert [flip["label"] for flip in found["flips"]] == ["id=3", "id=2", "id=1"]
    assert summary()["baseline"] == {
        "path": "old.jsonl",
        "matched": 10,
        "only_old": 0,
        "only_new": 1,
        "unanswered": 0,
    }
    assert compare().exit_code == 1


@pytest.mark.parametrize(("max_drop", "exit_code"), [(0.3, 0), (0.29, 1)])
def test_a_fall_of_exactly_max_drop_holds(record, compare, wrong, max_drop, exit_code):
    record()
    wrong.update({"q1", "q2", "q3"})
    assert compare(PIPELINE % ("", f", max_drop: {max_drop}")).exit_code == exit_code


def test_a_known_revision_reuses_replies(record, compare, summary):
    text = KEYED + "models: {fake: {revision: one}}"
    record(text)
    assert compare(text).exit_code == 0
    assert (summary()["calls"], summary()["reused"]) == (0, 10)


def test_equal_rows_pair_off_and_column_order_is_no_matter(record, compare, write, summary):
    record(UNKEYED, [{"q": "a", "m": {"x": 1, "y": 2}}] * 3)
    write("rows.jsonl", [{"m": {"y": 2, "x": 1}, "q": "a"}] * 2)
    assert compare(UNKEYED).exit_code == 0
    assert (summary()["baseline"]["matched"], summary()["baseline"]["only_old"]) == (2, 1)


def test_new_rows_cannot_make_up_for_a_fall(record, compare, wrong, write):
    wrong.add("q1")
    record(rows=numbered(1, 2))
    wrong.add("q2")
    write("rows.jsonl", numbered(1, 2, 3, 4))
    assert compare().exit_code == 1


def test_a_baseline_that_lacks_most_rows_is_refused(record, refused, run, run_forge, server, write):
    record(rows=numbered(1, 2))
    write("rows.jsonl", numbered(1, 2, 3, 4, 5))
    assert "only 2 of 5 rows" in refused()
    assert run(KEYED, server).exit_code == 0
    assert run_forge("diff", "old.jsonl", "new.jsonl").exit_code == 2


def test_each_combination_is_gated(record, compare, refused, wrong, summary):
    text = KEYED.replace("{{ q }}", "{{ tone }}{{ q }}") + "matrix: {tone: [%s]}"
    wrong.add("aq1")
    record(text % "a, b")
    wrong.symmetric_difference_update({"aq1", "bq1"})
    assert compare(text % "b, a").exit_code == 1
    assert [each["checks"]["right"]["baseline"]["held"] for each in summary()["combinations"]] == [
        False,
        True,
    ]
    assert "'right' (tone=c)" in refused(text % "a, c")


def test_no_overlap_is_refused(record, refused, write):
    record()
    write("rows.jsonl", numbered(50))
    assert "no row matches" in refused()


def test_a_check_that_the_baseline_lacks_is_refused_unless_it_may_fall_freely(record, compare, refused):
    record()
    assert "the check 'added'" in refused(KEYED + "  added: answer != ''")
    assert compare(KEYED + "  added: {that: answer != '', max_drop: 1}").exit_code == 0
    assert "has none" in refused(KEYED.partition("checks:")[0])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: "", "no rows"),
        (lambda text: text[:-30], "not JSON"),
        (lambda text: '{"id": 1}\n', "no sound `_forge`"),
        (lambda text: text.replace("true", '"false"'), "no sound `_forge`"),
        (lambda text: text.replace('"ok"', '"pending"', 1), "stopped early"),
    ],
)
def test_a_bad_baseline_is_refused(record, refused, tmp_path, spoil, cause):
    record()
    old = tmp_path / "old.jsonl"
    old.write_text(spoil(old.read_text()))
    assert cause in refused()
    old.unlink()
    assert "there is no file" in refused()


@pytest.mark.parametrize("option", ["-o", "--junit", "--summary", "--report"])
def test_the_baseline_is_never_overwritten(record, refused, tmp_path, option):
    record()
    before = (tmp_path / "old.jsonl").read_bytes()
    assert "overwrite its baseline" in refused(KEYED, option, "./old.jsonl")
    assert (tmp_path / "old.jsonl").read_bytes() == before


def test_rows_that_a_server_failed_do_not_lower_the_standard(
    record, compare, wrong, tmp_path, write, summary
):
    record()
    rows = [json.loads(line) for line in (tmp_path / "old.jsonl").read_text().splitlines()]
    for row in rows[:5]:
        error = {"step": "answer", "code": "TIMEOUT", "message": ""}
        row["_forge"] |= {"status": "failed", "error": error, "checks": {"right": False}}
    write("old.jsonl", rows)
    wrong.add("q10")
    assert compare().exit_code == 1
    assert summary()["baseline"]["unanswered"] == 5


def test_a_stopped_run_is_not_green(record, compare, summary):
    record()
    assert compare(KEYED + "budget: {calls: 3}").exit_code == 4
    assert (summary()["baseline"]["matched"], summary()["baseline"]["unanswered"]) == (3, 7)


def test_diff_lists_every_flip_and_the_summary_only_some(record, compare, wrong, run_forge, summary):
    record(rows=numbered(*range(150)))
    wrong.update(f"q{number}" for number in range(120))
    assert "115 more rows flipped" in compare().stderr
    assert len(summary()["combinations"][0]["checks"]["right"]["baseline"]["flips"]) == 100
    result = run_forge("diff", "old.jsonl", "new.jsonl")
    assert result.exit_code == 1
    assert len(re.findall("^Broke right: row", result.stdout, re.MULTILINE)) == 120
    assert "fell 80 points" in result.stdout
    assert run_forge("diff", "old.jsonl", "new.jsonl", "--max-drop", 0.8).exit_code == 0
    assert run_forge("diff", "new.jsonl", "old.jsonl").exit_code == 0


def test_diff_does_not_take_a_changed_step_for_another_row(run, run_forge):
    text = "input: [{id: 1}, {id: 2}]\nsteps: {big: {value: id > %d}}\nchecks: {is_big: big}"
    run(text % 0, None, "-o", "old.jsonl")
    run(text % 1, None, "-o", "new.jsonl")
    result = run_forge("diff", "old.jsonl", "new.jsonl")
    assert (result.exit_code, "--key" in result.stderr) == (2, True)
    assert run_forge("diff", "old.jsonl", "new.jsonl", "--key", "id").exit_code == 1
    assert "Did you mean 'id'" in run_forge("diff", "old.jsonl", "new.jsonl", "--key", "ID").stderr


@pytest.mark.parametrize(("when", "broke"), [("id == 10", 6), ("id > 4", 1)])
def test_a_row_that_is_no_longer_checked_is_a_miss(record, compare, wrong, summary, run_forge, when, broke):
    wrong.update({"q1", "q2", "q3"})
    record()
    result = compare(PIPELINE % (", key: id", f", when: {when}"))
    assert (result.exit_code, "no longer checked" in result.stderr) == (1, True)
    found = summary()["combinations"][0]["checks"]["right"]["baseline"]
    assert (found["broke"], found["unchecked"], found["new"]["checked"]) == (broke, broke + 3, 10)
    assert run_forge("diff", "old.jsonl", "new.jsonl").exit_code == 1
