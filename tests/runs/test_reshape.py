"""The keys that reshape an input, through the command."""

import json

import numpy as np
import pytest

from forge.runs import near_duplicates

ROWS = [
    {"id": 1, "team": "b", "n": 2, "tags": ["x", "y"]},
    {"id": 2, "team": None, "n": 10, "tags": []},
    {"id": 3, "team": "b", "n": 2.0, "tags": ["y"]},
    {"id": 4, "team": "a", "n": None, "tags": ["z"]},
]


@pytest.fixture(params=["first", "later"])
def reshape(request, run, write):
    """Each key does the same on the first input and on a later one."""

    def reshape(keys, rows=ROWS, steps="{}"):
        write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        if request.param == "first":
            return run(f"input: {{path: rows.jsonl, {keys}}}\nsteps: {steps}")
        return run(f"input: rows.jsonl\nthen: [{{input: {{{keys}}}, steps: {steps}}}]")

    return reshape


def cells(result):
    assert result.exit_code == 0, result.stderr
    return [{key: value for key, value in row.items() if key != "_forge"} for row in result.rows]


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ("explode: {tag: tags}", [1, 1, 3, 4]),
        ("where: team == 'b'", [1, 3]),
        ("unique: n", [1, 2, 4]),
        ("unique: {by: '[team, tags]'}", [1, 2, 3, 4]),
        ("sort: n", [1, 3, 2, 4]),
        ("sort: {by: n, descending: true}", [2, 1, 3, 4]),
        ("sort: '[team, -id]'", [4, 3, 1, 2]),
        ("top: 1, sort: -id, unique: tag, where: id < 4, explode: {tag: tags}", [1]),
    ],
)
def test_keys_choose_and_order_rows(reshape, keys, ids):
    assert [row["id"] for row in cells(reshape(keys))] == ids


def test_groups_come_in_order_of_first_sight_and_hide_their_rows(reshape):
    result = reshape("group_by: team", steps="{ids: {value: \"rows | map(attribute='id') | list\"}}")
    assert cells(result) == [
        {"team": "b", "count": 2, "ids": [1, 3]},
        {"team": None, "count": 1, "ids": [2]},
        {"team": "a", "count": 1, "ids": [4]},
    ]


def test_other_forms_of_group_by_and_keep(reshape):
    assert cells(reshape("group_by: []")) == [{"count": 4}]
    assert cells(reshape("group_by: {low: id < 4}, sort: count, keep: [low]")) == [
        {"low": False},
        {"low": True},
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("where: typo > 1", "typo"),
        ("group_by: taem", "'taem' is not a column"),
        ("keep: [taem]", "'taem' is not a column"),
        ("group_by: {count: n}", "a group has its own 'count'"),
        ("sort: \"'n'\"", "names no column"),
    ],
)
def test_a_wrong_name_is_refused(reshape, keys, words):
    result = reshape(keys)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("keys", "values", "words"),
    [
        ("sort: v", [1, "a"], "cannot be sorted among numbers"),
        ("unique: {by: v, similar: 0.9}", ["text"], "needs a vector"),
        ("unique: {by: v, similar: 0.9}", [[1, 0], [1, 0, 0]], "row 2: this vector has 3 numbers"),
        ("unique: {by: v, similar: 0.9}", [[0, 0]], "all zeros"),
    ],
)
def test_a_value_that_a_key_cannot_take_is_named(reshape, keys, values, words):
    result = reshape(keys, [{"v": value} for value in values])
    assert (result.exit_code in (2, 3), words in result.stderr, result.rows) == (True, True, [])


def test_no_rows_left_is_exit_3(reshape):
    result = reshape("where: id > 9")
    assert (result.exit_code, "no row is left: where dropped 4" in result.stderr) == (3, True)
    assert "carries on" not in result.stderr


def test_a_row_is_compared_only_with_those_that_were_kept(reshape):
    rows = [
        {"id": degrees, "v": [np.cos(angle := np.radians(degrees)), np.sin(angle)]} for degrees in (0, 20, 40)
    ]
    assert [row["id"] for row in cells(reshape("unique: {by: v, similar: 0.9}", rows))] == [0, 40]


@pytest.mark.parametrize(("exactly", "count"), [(50, 800), (253, 800), (50, 513)])
def test_the_index_finds_what_an_exact_search_does(reshape, monkeypatch, exactly, count):
    """Also when it holds only three vectors, and when it is asked about only one."""
    monkeypatch.setattr(near_duplicates, "COMPARED_EXACTLY", exactly)
    random = np.random.default_rng(0)
    originals = random.normal(size=(400, 64))
    vectors = np.vstack([originals, originals + random.normal(scale=0.2, size=originals.shape)])
    rows = [{"id": place, "v": vector} for place, vector in enumerate(vectors[:count].tolist())]
    kept = cells(reshape("unique: {by: v, similar: 0.9}, keep: [id]", rows))
    assert [row["id"] for row in kept] == list(range(400))


def test_a_var_is_not_taken_for_a_column_with_a_like_name(run, write):
    write("rows.jsonl", [{"Language": "en", "Row": 1}, {"Language": "fr", "Row": 2}])
    keys = "where: Language == language and row.Row > 0"
    for text in (f"input: {{path: rows.jsonl, {keys}}}", f"input: rows.jsonl\nthen: [{{input: {{{keys}}}}}]"):
        assert cells(run(f"vars: {{language: fr}}\n{text}")) == [{"Language": "fr", "Row": 2}]


def test_a_name_that_is_both_a_var_and_a_column_is_refused(run, write):
    write("rows.jsonl", ROWS)
    result = run("vars: {id: 3}\ninput: {path: rows.jsonl, where: row.id == id}")
    assert result.exit_code == 2
    assert "'id' is both a column and in vars, files or matrix" in result.stderr
