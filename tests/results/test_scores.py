"""Scores through the command and the Python API. Figures are held to scikit-learn, NumPy and SciPy."""

import json
import random
from xml.etree import ElementTree

import msgspec
import pytest
from pytest import approx

import forge
from forge.testing import Failure

np = pytest.importorskip("numpy")
stats = pytest.importorskip("scipy.stats")
metrics = pytest.importorskip("sklearn.metrics")


@pytest.fixture
def score(pipeline, tmp_path):
    """Runs rows through the step `got`, which is the column `a`, or each of `columns` in a matrix."""

    def score(rows, scores, columns=None, options=None, **keys):
        keys |= {"matrix": {"side": columns}} if columns else {}
        steps = {"got": {"value": "row[side]" if columns else "a"}}
        path = pipeline(json.dumps({"steps": steps, "scores": scores, **keys}))
        result = forge.run(path, rows, summary=tmp_path / "s.json", **(options or {}))
        summary = json.loads((tmp_path / "s.json").read_text())
        assert summary["exit_code"] == result.exit_code
        return summary | {"scores": summary["combinations"][0]["scores"], "rows": result.rows}

    return score


@pytest.mark.parametrize("count", [1, 2, 37, 1500])
def test_values_agree_with_numpy(score, count):
    rng = random.Random(count)
    rows = [{"a": rng.lognormvariate(0, 1), "group": rng.choice("xy")} for _ in range(count)]
    oracles = {"mean": np.mean, "median": np.median, "sum": np.sum, "p95": lambda x: np.quantile(x, 0.95)}
    found = score(rows, {name: {"value": "got", "aggregate": name, "by": "group"} for name in oracles})
    for name, oracle in oracles.items():
        result, values = found["scores"][name], [row["a"] for row in rows]
        assert (result["value"], result["n"], result["missing"]) == (approx(oracle(values)), count, 0)
        for group, part in result["by"]["group"].items():
            assert part["value"] == approx(oracle([row["a"] for row in rows if row["group"] == group]))
        if count > 1000:
            low, high = stats.bootstrap(
                (values,), oracle, n_resamples=500, method="percentile", vectorized=False, rng=1
            ).confidence_interval
            assert result["interval"] == approx([low, high], abs=(high - low) * 0.25)


def test_labels_agree_with_scikit_learn(score):
    rng = random.Random(1)
    expected = rng.choices("abcde", [9, 5, 3, 2, 1], k=700)
    given = [each if rng.random() < 0.6 else rng.choice([*"abcdz", None]) for each in expected]
    rows = [{"a": a, "want": want} for a, want in zip(given, expected, strict=True)]
    found = score(rows, {"s": {"predicted": "got", "expected": "want", "aggregate": "macro_f1"}})
    result, labels, given = found["scores"]["s"], list("abcde"), [each or "failed" for each in given]
    assert found["rows"][0]["_forge"]["scores"] == {"s": {"predicted": rows[0]["a"], "expected": expected[0]}}
    assert result["value"] == approx(metrics.f1_score(expected, given, labels=labels, average="macro"))
    assert result["macro_f1"] == approx(result["value"])
    assert result["accuracy"] == approx(metrics.accuracy_score(expected, given))
    assert result["kappa"] == approx(metrics.cohen_kappa_score(expected, given))
    table = metrics.precision_recall_fscore_support(expected, given, labels=labels, average=None)
    for key, column in zip(("precision", "recall", "f1", "n"), table, strict=True):
        assert [result["labels"][label][key] for label in labels] == approx(list(column))
    confusion = [[result["confusion"][want].get(got, 0) for got in labels] for want in labels]
    assert confusion == metrics.confusion_matrix(expected, given, labels=labels).tolist()
    assert sum(each["failed"] for each in result["labels"].values()) == given.count("failed")


def test_lists_agree_with_scikit_learn(score):
    rng = random.Random(2)
    rows = [{key: rng.sample("abcd", rng.randint(1, 4)) for key in ("a", "want")} for _ in range(300)]
    result = score(rows, {"s": {"predicted": "got", "expected": "want", "aggregate": "f1"}})["scores"]["s"]
    given, expected = ([[each in row[key] for each in "abcd"] for row in rows] for key in ("a", "want"))
    wanted = metrics.precision_recall_fscore_support(expected, given, average="samples")[:3]
    assert [result["precision"], result["recall"], result["value"]] == approx(list(wanted))
    assert result["accuracy"] == approx(metrics.accuracy_score(expected, given))


@pytest.mark.parametrize(
    ("given", "expected", "accuracy", "f1"),
    [
        (["x", "x"], ["x"], 0, 2 / 3),
        ([{"a": 1, "b": [2]}, 3], [3.0, {"b": [2], "a": 1}], 1, 1),
        ([True, 2], [1, 2], 0, 0.5),
        ([], [], 1, 1),
        (None, [], 0, 0),
    ],
)
def test_lists_are_multisets_of_json_values(score, given, expected, accuracy, f1):
    found = score([{"a": given, "want": expected}], {"s": {"predicted": "got", "expected": "want"}})
    assert (found["scores"]["s"]["value"], found["scores"]["s"]["f1"]) == approx((accuracy, f1))


def test_no_failure_improves_a_score(run, fake_server, tmp_path):
    server = fake_server(lambda call: Failure(400) if call.prompt == "bad" else "yes")
    text = """
    input: [{q: ok}, {q: ok}, {q: ok}, {q: bad}]
    max_failed_rows: 1
    steps: {answer: {prompt: "{{ q }}"}}
    scores:
      good: answer == 'yes'
      harm: {value: answer == 'no', max: 0.25}
      band: {value: answer == 'yes', min: 0.5, max: 0.8}
      label: {predicted: answer, expected: "'yes'"}
      guarded: {value: q != '', when: answer == 'yes'}
      size: {value: _forge.steps.answer.output_tokens, max: 99}
      some: {value: q == 'ok', when: q == 'ok'}
    """
    assert run(text, server, "--summary", "s.json").exit_code == 1
    scores = json.loads((tmp_path / "s.json").read_text())["combinations"][0]["scores"]
    assert [scores[name]["value"] for name in ("good", "harm", "label", "guarded")] == [
        0.75,
        0.25,
        0.75,
        0.75,
    ]
    assert [name for name, each in scores.items() if not each["held"]] == ["band"]
    assert [(scores[name]["n"], scores[name]["missing"]) for name in ("size", "some")] == [(3, 1), (3, 0)]


@pytest.mark.parametrize(
    ("values", "keys", "exit_code"),
    [
        ([0.1, 0.2, 0.3], {"min": 0.2, "max": 0.2}, 0),
        ([1, 2], {"min": 1.6}, 1),
        ([1, 2], {"max": 1.4}, 1),
        ([5, None], {"min": 1}, 1),
        ([5, None], {}, 0),
        ([5], {"min": 1, "when": "got < 0"}, 1),
    ],
)
def test_gates(score, values, keys, exit_code):
    assert score([{"a": each} for each in values], {"s": {"value": "got", **keys}})["exit_code"] == exit_code


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"value": "gto"}, "unknown name 'gto'"),
        ({"value": "1"}, "measures nothing"),
        ({"predicted": "got"}, "both 'predicted' and 'expected'"),
        ({"value": "got", "aggregate": "meen"}, "mean"),
        ({"value": "got", "aggregate": "kappa"}, "needs 'predicted'"),
        ({"value": "got", "by": ["nowhere"]}, "unknown name 'nowhere'"),
        ({"value": "got", "min": 2, "max": 1}, "more than max"),
        ({"value": "got", "max_drop": "chance"}, "needs min or max"),
        ({"value": "got", "max_drop": "luck"}, "not allowed"),
        ({"value": "a ~ ''"}, "row 1: .* number"),
        ({"predicted": "got", "expected": "a", "aggregate": "f1"}, "row 1: .* takes lists"),
    ],
)
def test_a_bad_score_is_refused_before_the_run(score, keys, words):
    with pytest.raises(forge.UsageError, match=words):
        score([{"a": 1}], {"s": keys})


def test_labels_of_different_types_are_an_error(score, run, fake_server):
    found = score([{"a": 3, "want": "3"}], {"s": {"predicted": "got", "expected": "want"}})
    assert found["exit_code"] == 3
    assert "| number" in found["causes"][0]["message"]
    server = fake_server(lambda call: {"stars": 3})
    text = """
    input: [{want: "3"}]
    steps: {rated: {prompt: Rate, schema: {type: object, properties: {stars: {type: integer}}}}}
    scores: {s: {predicted: rated.stars, expected: want}}
    """
    result = run(text, server)
    assert (result.exit_code, server.calls) == (2, [])
    assert "| number" in result.stderr


def test_a_plugin_adds_aggregates_and_a_broken_one_fails_the_run(score, write):
    plugin = """
    import forge

    @forge.hookimpl
    def forge_aggregates():
        return {"worst": lambda: forge.Aggregate(min), "broken": lambda: forge.Aggregate(lambda _: 1 / 0)}
    """
    write("mine.py", plugin)
    scores = {name: {"value": "got", "aggregate": name} for name in ("worst", "broken")}
    found = score([{"a": 4, "b": 1}, {"a": 2, "b": 1}], scores, ["a", "b"], plugins=["mine.py"])
    assert (found["scores"]["worst"]["value"], found["exit_code"]) == (2, 1)
    assert "ZeroDivisionError" in found["scores"]["broken"]["error"]


def flags(*counts):
    """So many rows that both pass, that only a passes, that only b does, and that neither does."""
    kinds = [(True, True), (True, False), (False, True), (False, False)]
    return [{"a": a, "b": b} for (a, b), count in zip(kinds, counts, strict=True) for _ in range(count)]


def test_pass_or_fail_takes_mcnemar_and_every_pair_counts(score):
    rows = [row | {"c": False} for row in flags(700, 25, 8, 267)]
    found = score(rows, {"s": "got"}, ["b", "a", "c"], checks={"ok": {"that": "got", "min_rate": 0}})
    for name in ("s", "ok"):
        near, far = [each for each in found["comparisons"] if each["name"] == name]
        assert (near["a"], near["b"], far["b"]) == ({"side": "a"}, {"side": "b"}, {"side": "c"})
        assert (near["difference"], near["p"]) == approx((0.017, 2 * stats.binomtest(25, 33).pvalue))
        assert far["p"] == approx(3 * stats.binomtest(725, 725).pvalue, rel=1e-6, abs=0)
        assert 0 < near["interval"][0] < 0.017 < near["interval"][1]
        assert near["verdict"] == "better"


@pytest.mark.parametrize("count", [9, 80, 2000])
def test_numbers_agree_with_a_permutation_test(score, count):
    rng = np.random.default_rng(count)
    a, noise = rng.normal(5, 2, count), rng.normal(0, 1, count)
    b = a - (noise - noise.mean()) - 1.7 / count**0.5
    rows = [{"a": float(x), "b": float(y)} for x, y in zip(a, b, strict=True)]
    [found] = score(rows, {"s": "got"}, ["a", "b"])["comparisons"]
    test = stats.permutation_test((a - b,), np.mean, permutation_type="samples", n_resamples=3000, rng=0)
    assert found["p"] == approx(test.pvalue, rel=1e-9 if count < 10 else 0.4)
    low, high = stats.ttest_rel(a, b).confidence_interval()
    assert found["interval"] == approx([low, high], abs=(high - low) * 0.15)


def test_rows_exploded_from_one_row_count_as_one(score):
    rows = [row | {"parts": list(range(30))} for row in flags(5, 4, 1, 0)]
    found = score(rows, {"s": "got"}, ["a", "b"], input={"path": "none.jsonl", "explode": {"part": "parts"}})
    assert found["comparisons"][0]["p"] == approx(stats.binomtest(4, 5).pvalue)
    assert found["rows"][-1]["_forge"]["exploded_from"] == 10


def test_a_combination_does_not_win_by_lacking_its_hard_rows(score):
    rows = [{"a": 5, "b": 5}] * 5 + [{"a": None, "b": 1}]
    assert score(rows, {"s": "got"}, ["a", "b"])["comparisons"][0]["a"] == {"side": "b"}


@pytest.fixture
def against(score, tmp_path):
    """Runs the column b as the baseline, and then a."""

    def against(rows, scores, **keys):
        rows = [row | {"id": number} for number, row in enumerate(rows)]
        keys["input"] = {"path": "none.jsonl", "key": "id"}
        old = tmp_path / "old.jsonl"
        score([row | {"a": row["b"]} for row in rows], scores, options={"output": old}, **keys)
        return score(rows, scores, options={"baseline": old, "output": tmp_path / "new.jsonl"}, **keys)

    return against


@pytest.mark.parametrize(("broke", "exit_code"), [(12, 0), (14, 0), (16, 1)])
def test_chance_fails_only_a_real_fall(against, broke, exit_code):
    gate = {"max_drop": "chance"}
    checks = {"ok": {"that": "got", "min_rate": 0.1, **gate}}
    found = against(flags(100, 5, broke, 20), {"s": {"value": "got", "min": 0.1, **gate}}, checks=checks)
    assert found["exit_code"] == exit_code
    for change in (found["scores"]["s"]["baseline"], found["combinations"][0]["checks"]["ok"]["baseline"]):
        assert change["p"] == approx(stats.binomtest(broke, broke + 5).pvalue)
        assert change["p_worse"] == approx(
            2 * stats.binomtest(broke, broke + 5, alternative="greater").pvalue
        )
        assert (change["broke"], change["detectable"]) == (broke, approx((15 - 5) / (125 + broke)))


@pytest.mark.parametrize(
    ("pairs", "keys", "exit_code"),
    [
        ([(4, 5)] * 9, {}, 0),
        ([(4, 5)] * 9, {"max_drop": 0.5}, 1),
        ([(0.7, 0.8)] * 9, {"max_drop": 0.1}, 0),
        ([(4, 5)] * 9, {"max_drop": 0.5, "max": 9}, 0),
        ([(6, 5)] * 9, {"max_drop": "chance", "max": 9}, 1),
        ([(6, 5)] * 9, {"max_drop": "chance", "min": 0}, 0),
        ([(5, 5)] * 9 + [(None, 5)], {"max_drop": 1}, 1),
        ([(True, True), (False, True)], {"max_drop": 0.1, "when": "got"}, 1),
    ],
)
def test_a_score_against_the_baseline(against, pairs, keys, exit_code):
    assert (
        against([{"a": a, "b": b} for a, b in pairs], {"s": {"value": "got", **keys}})["exit_code"]
        == exit_code
    )


def test_a_gated_score_that_the_baseline_lacks_is_refused(score, tmp_path):
    old, rows = tmp_path / "old.jsonl", [{"a": 1}]
    score(rows, {"s": {"predicted": "got", "expected": "a"}}, options={"output": old})
    assert score(rows, {"s": "got"}, options={"baseline": old})["exit_code"] == 0
    with pytest.raises(forge.UsageError, match="no matching row has a result for the score 's'"):
        score(rows, {"s": {"value": "got", "max_drop": 0}}, options={"baseline": old})


def test_diff_compares_scores_from_rows_alone(against, run_forge):
    rows = [{"a": "x", "b": "y", "want": "y"}] * 3 + [{"a": "y", "b": "y", "want": "y"}] * 7
    checks = {"ok": {"that": "got == want", "min_rate": 0}}
    against(rows, {"s": {"predicted": "got", "expected": "want"}, "size": "got | length"}, checks=checks)
    result = run_forge("diff", "old.jsonl", "new.jsonl", "--key", "id")
    assert result.exit_code == 1
    assert "p = 0.25; may fall 0 points; `max_drop: chance` would allow it" in result.stdout
    assert "FAIL s (accuracy) against the baseline: fell 30 points, from 100.0% to 70.0%" in result.stdout
    assert "INFO size (mean) against the baseline: level" in result.stdout
    assert run_forge("diff", "old.jsonl", "new.jsonl", "--key", "id", "--max-drop", "chance").exit_code == 0
    assert run_forge("diff", "old.jsonl", "new.jsonl", "--max-drop", "nan").exit_code == 2


@pytest.mark.parametrize(
    ("measure", "options", "code"),
    [
        ({"predicted": "got", "expected": "want"}, "", 1),
        ({"predicted": "got", "expected": "want"}, "--max-drop 0.5", 0),
        ({"predicted": "got", "expected": "want"}, "--score s=ignore", 0),
        ("got == want", "", 2),
        ("got == want", "--score s=higher", 1),
        ("got == want", "--score s=lower", 0),
        ("got != want", "--score s=lower", 1),
        ("got == want", "--max-drop chance", 0),
        ("got == want", "--score typo=ignore", 2),
    ],
)
def test_diff_is_never_green_over_a_score_that_got_worse(against, run_forge, measure, options, code):
    rows = [{"a": "x", "b": "y", "want": "y"}] * 3 + [{"a": "y", "b": "y", "want": "y"}] * 7
    against(rows, {"s": measure})
    assert run_forge("diff", "old.jsonl", "new.jsonl", "--key", "id", *options.split()).exit_code == code


MATRIX = """
input: {path: rows.jsonl, key: id}
models: {fake: {price: {input: 1000, output: 2000}}}
matrix: {style: [good, poor]}
steps: {answer: {prompt: "{{ style }} {{ id }}"}}
scores:
  "<b>intent|": {predicted: answer, expected: want, aggregate: macro_f1, min: 0.9, by: [want], max_drop: 0}
  size: {value: _forge.steps.answer.output_tokens, aggregate: p95}
"""


@pytest.fixture
def labeller(fake_server, write):
    write("rows.jsonl", [{"id": number, "want": f"<i>{number % 3}"} for number in range(30)])

    def label(call):
        style, number = call.prompt.split()
        return "<i>0" if style == "poor" or server.is_worse else f"<i>{int(number) % 3}"

    server = fake_server(label)
    server.is_worse = False
    return server


def test_every_summary_shows_the_winner_and_its_cost(run, labeller, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "github.md"))
    files = ("--summary", "s.json", "--junit", "j.xml", "--report", "r.html")
    first = run(MATRIX, labeller, "-o", "old.jsonl", *files)
    assert first.exit_code == 1
    assert "max_drop is not checked without --baseline" in first.stderr
    read = {name: (tmp_path / name).read_text() for name in ("github.md", "j.xml", "r.html")}
    summary = json.loads((tmp_path / "s.json").read_text())
    cost = summary["combinations"][0]["usd"]
    assert sum(each["usd"] for each in summary["combinations"]) == approx(summary["models"]["fake"]["usd"])
    for text in (first.stderr, *read.values()):
        assert "style=good is better than style=poor, by 0.833" in text
        assert "style=good and style=poor cannot be told apart" in text
        assert f"${cost:.4f}" in text
    assert "predicted <code>&lt;i&gt;0</code>, expected <code>&lt;i&gt;1</code>" in read["r.html"]
    assert "<i>" not in read["r.html"]
    assert "<b>intent" not in read["r.html"]
    assert len(ElementTree.fromstring(read["j.xml"]).findall(".//failure")) == 1

    assert run(MATRIX, labeller, *files).exit_code == 1
    assert json.loads((tmp_path / "s.json").read_text())["combinations"] == summary["combinations"]

    labeller.is_worse = True
    run(MATRIX, labeller, "--baseline", "old.jsonl", *files)
    assert "answer was: <i>1\n        answer now: <i>0" in (tmp_path / "github.md").read_text()
    assert "20 broke, 0 fixed" in (tmp_path / "r.html").read_text()


def test_a_lead_that_chance_explains_is_given_with_its_size(run, write):
    write("rows.jsonl", flags(5, 3, 1, 1))
    text = """
    input: rows.jsonl
    matrix: {side: [b, a]}
    steps: {got: {value: "row[side]"}}
    scores: {s: got}
    """
    stderr = run(text).stderr
    assert "s: side=a leads by 20 points, but cannot be told apart from side=b" in stderr
    assert "side=a       80.0%" in stderr


def test_a_kept_summary_has_the_scores_and_comparisons(run, labeller, tmp_path):
    run(MATRIX, labeller)
    [kept] = tmp_path.rglob("runs/*/summary.json")
    summary = msgspec.json.decode(kept.read_bytes(), type=forge.Summary)
    assert [each.scores[0].value for each in summary.combinations] == approx([1, 1 / 6])
    assert (summary.comparisons[0].verdict, summary.exit_code) == ("better", 1)


def test_merged_shards_give_the_figures_of_one_run(run, run_forge, labeller, tmp_path):
    run(MATRIX, labeller, "--summary", "whole.json")
    for shard in (1, 2):
        result = run(MATRIX, labeller, "--shard", f"{shard}/2", "-o", f"{shard}.jsonl")
        assert (result.exit_code, "is better" in result.stderr) == (0, False)
    merge = ("merge", "pipeline.yaml", "1.jsonl", "2.jsonl", "-o", "all.jsonl", "--summary", "merged.json")
    assert run_forge(*merge).exit_code == 1
    whole, merged = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("whole", "merged"))
    assert (merged["combinations"], merged["comparisons"]) == (whole["combinations"], whole["comparisons"])


def test_rows_with_no_spread_claim_no_certainty(score):
    rows = [{"a": label, "b": label} for label in "xxxyyyy"]
    found = score(rows, {"s": {"predicted": "got", "expected": "b", "aggregate": "macro_f1"}})["scores"]["s"]
    assert (found["value"], found["interval"]) == (1, None)
