import itertools
import json

import pytest

import forge

PIPELINE = """
input: {path: rows.jsonl, key: id}
output: whole.jsonl
steps:
  answer: {prompt: "{{ q }}"}
checks:
  right: {that: answer != "no"}
"""
UNKEYED = PIPELINE.replace(", key: id", "")


@pytest.fixture
def server(fake_server, write):
    write("rows.jsonl", [{"id": n, "q": f"q{n}"} for n in range(1, 61)])
    count = itertools.count()
    return fake_server(lambda call: f"reply {next(count)}")


def ids(result):
    return [row["id"] for row in result.rows]


def test_a_sample_is_in_input_order_and_leaves_the_whole_output_alone(run, server, tmp_path):
    result = run(PIPELINE, server, "--sample", "8", "--summary", "s.json")
    assert ids(result) == sorted(ids(result)) == [row["_forge"]["row"] for row in result.rows]
    assert (len(server.calls), max(ids(result)) > 30, (tmp_path / "whole.jsonl").exists()) == (8, True, False)
    assert "A sample of 8 of 60 input rows, drawn with seed 0" in result.stderr
    assert json.loads((tmp_path / "s.json").read_text())["selection"]["of_rows"] == 60
    assert ids(run(PIPELINE, server, "--sample", "8", "--seed", "0")) == ids(result)
    assert ids(run(PIPELINE, server, "--sample", "8", "--seed", "1")) != ids(result)


def test_a_sample_goes_by_the_key_alone(run, server, write):
    before = ids(run(PIPELINE, server, "--sample", "8"))
    write("rows.csv", "id,q\n" + "".join(f"{n},edited\n" for n in range(60, 0, -1)))
    assert ids(run(PIPELINE, server, "--sample", "8", "-i", "rows.csv")) == [str(n) for n in before[::-1]]


@pytest.mark.parametrize("text", [PIPELINE, UNKEYED], ids=["equal prompts", "equal rows"])
def test_a_larger_sample_keeps_the_smaller_ones_answers(run, server, write, text):
    write("rows.jsonl", [{"id": n if text is PIPELINE else 0, "q": f"q{n % 2}"} for n in range(60)])
    before = []
    for size in (5, 20, 100):
        rows = run(text, server, "--sample", str(size)).rows
        assert len(rows) == len(server.calls) == len({row["answer"] for row in rows}) == min(size, 60)
        assert all(row in rows for row in before)
        before = rows
    assert (run(text, server, "-o", "-").rows, len(server.calls)) == (before, 60)


def test_shards_of_a_sample_merge_into_it(run, run_forge, server):
    text, drawn = PIPELINE + "matrix: {m: [1, 2]}", ("--sample", "12", "--seed", "3")
    for index in "12":
        assert run(text, server, *drawn, "--shard", f"{index}/2", "-o", f"{index}.jsonl").exit_code == 0
    merge = "merge", "pipeline.yaml", "1.jsonl", "2.jsonl"
    assert run_forge(*merge, *drawn).rows == run(text, server, *drawn).rows
    assert "--sample and --seed" in run_forge(*merge, "--sample", "12").stderr


def test_commands_that_read_a_job_see_the_same_sample(run, run_forge, server):
    drawn = ids(run(PIPELINE, server, "--sample", "3"))
    job = "pipeline.yaml", "--sample", "3"
    assert "3 rows" in run_forge("validate", *job).stdout
    assert f"for row {drawn[0]}\n" in run_forge("plan", *job).stdout
    assert f"q{drawn[0]}" in run_forge("store", "show", *job).stdout
    assert f"q{drawn[2]}" in run_forge("store", "show", *job, "--row", str(drawn[2])).stdout
    other = min(set(range(1, 61)) - set(drawn))
    assert "not in this sample" in run_forge("store", "show", *job, "--row", str(other)).stderr
    assert "takes no --sample" in run_forge("store", "prune", *job, "--unused").stderr


def test_the_python_api_draws_the_same_rows(run, server, tmp_path):
    rows = run(PIPELINE, server, "--sample", "4", "--seed", "7").rows
    assert forge.run(tmp_path / "pipeline.yaml", sample=4, seed=7).rows == rows
    with pytest.raises(forge.UsageError, match="sample must be at least 1"):
        forge.run(tmp_path / "pipeline.yaml", sample=0)


def test_gates_under_a_limit_name_the_sample(run, server):
    assert "only the first 3 rows; --sample" in run(PIPELINE, server, "--limit", "3").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sample 3 --limit 3", "give one of them"),
        ("--seed 1", "--seed goes with"),
        ("--until-decided --batch", "cannot go with --batch"),
        ("--until-decided --shard 1/2", "cannot go with --shard"),
    ],
)
def test_options_that_do_not_go_together(run, server, options, message):
    result = run(PIPELINE, server, *options.split())
    assert (result.exit_code, message in result.stderr, server.calls) == (2, True, [])
