import json

STEPS = """
input: [{q: a, n: "1"}, {q: b, n: "2"}, {q: c, n: "3"}]
steps:
  twice: {value: q ~ q}
  extra: {when: q != 'b', value: "{'size': n | int}"}
"""


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_exports_choose_and_shape_rows(run, tmp_path):
    exports = """exports:
      out/train.jsonl: {where: extra.size > 1, columns: {pair: "[row, twice]"}}
      sizes.csv: {columns: {q: q, size: extra.size}}
      all.jsonl: {}
    """
    result = run(STEPS + exports)
    assert (result.exit_code, "Exported 1 row to out/train.jsonl" in result.stderr) == (0, True)
    assert lines(tmp_path / "out/train.jsonl") == [{"pair": [{"q": "c", "n": "3"}, "cc"]}]
    assert (tmp_path / "sizes.csv").read_text("utf-8-sig").split() == ["q,size", "a,1", "b,", "c,3"]
    assert lines(tmp_path / "all.jsonl")[1] == {"q": "b", "n": "2", "twice": "bb", "extra": None}


def test_exports_see_each_combination(run, tmp_path):
    run(STEPS + "matrix: {m: [x, y]}\nexports: {e.jsonl: {where: q == 'a', columns: {m: m}}}")
    assert lines(tmp_path / "e.jsonl") == [{"m": "x"}, {"m": "y"}]


def test_a_row_that_an_export_cannot_shape_fails(run, tmp_path):
    result = run(STEPS + "exports: {e.jsonl: {columns: {x: 1 / (n | int - 2)}}}")
    assert (result.exit_code, result.rows[1]["_forge"]["error"]["step"]) == (3, "exports.e.jsonl")
    assert lines(tmp_path / "e.partial.jsonl") == [{"x": -1}, {"x": 1}]


def test_a_sample_or_a_stopped_run_leaves_an_export_alone(run, write, fake_server):
    old, server = write("e.jsonl", "old"), fake_server()
    text = STEPS + '  ask: {prompt: "{{ q }}"}\nexports: {e.jsonl: {}}\n'
    assert run(text, server, "--limit", "1").exit_code == 0
    assert run(text + "budget: {calls: 1}", server).exit_code == 4
    assert old.read_text() == "old"


def test_an_export_may_not_replace_another_file_of_the_run(run):
    result = run(STEPS + "output: e.jsonl\nexports: {e.jsonl: {}}")
    assert (result.exit_code, "already a file of this run" in result.stderr) == (2, True)
