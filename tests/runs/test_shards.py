import json
import shutil
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest

from forge.testing import Failure

ROWS = [{"id": f"k{n}", "text": f"é {n % 7}"} for n in range(30)]
PLAIN = """
input: {path: rows.jsonl, key: id}
output: out/all.jsonl
vars: {tone: dry}
steps:
  answer: {prompt: "{{ tone }} {{ text }}"}
"""
FILES = [f"out/all.shard-{index}-of-3.jsonl" for index in (1, 2, 3)]


@pytest.fixture(autouse=True)
def _rows(write):
    write("rows.jsonl", ROWS)


@pytest.fixture
def shard(run_forge):
    return lambda which, *args, **options: run_forge(
        "run", "pipeline.yaml", "--shard", which, *args, **options
    )


@pytest.fixture
def shards(shard):
    def shards(*args, count=3):
        results = [shard(f"{index}/{count}", *args) for index in range(1, count + 1)]
        assert [each.exit_code for each in results] == [0] * count, [each.stderr for each in results]
        return results

    return shards


@pytest.fixture
def merge(run_forge):
    return lambda *args, **options: run_forge("merge", "pipeline.yaml", *args, **options)


@pytest.fixture
def server(fake_server, pipeline):
    server = fake_server()
    pipeline(PLAIN, server)
    return server


def ids(result):
    return {row["id"] for row in result.rows[:-1]}


@pytest.mark.parametrize("name", ["all.jsonl", "all.csv"])
def test_merged_shards_equal_the_single_run(name, fake_server, run, write, shards, merge, tmp_path):
    server = fake_server(lambda call: Failure(400) if "é 3" in call.prompt else call.prompt)
    write("rows.jsonl", [{"text": row["text"], "parts": ["a", "b"][: n % 3]} for n, row in enumerate(ROWS)])
    text = f"""
    input: {{path: rows.jsonl, explode: {{part: parts}}}}
    output: out/{name}
    matrix: {{tone: [dry, warm]}}
    max_failed_rows: 50%
    steps:
      answer: {{prompt: "{{{{ tone }}}} {{{{ text }}}} {{{{ part }}}}"}}
    checks:
      echoed: {{that: part in answer, min_rate: 0.5}}
    exports:
      train.jsonl: {{columns: {{said: answer}}}}
    """
    assert run(text, server, "--summary", "single.json").exit_code == 0
    expected = {path: path.read_bytes() for path in (tmp_path / "out" / name, tmp_path / "train.jsonl")}
    for path in expected:
        path.unlink()
    shutil.rmtree(tmp_path / ".forge")
    shards()
    assert not any(path.exists() for path in expected)
    assert merge(*reversed(FILES), "--summary", "merged.json", "--report", "r.html").exit_code == 0
    assert {path: path.read_bytes() for path in expected} == expected
    single, merged = (json.loads((tmp_path / f"{each}.json").read_text()) for each in ("single", "merged"))
    assert single["failed"]
    for key in ("rows", "combinations", "causes", "calls"):
        assert merged[key] == single[key]


@pytest.mark.parametrize("shards_first", [True, False])
def test_shards_and_a_single_run_reuse_each_others_replies(shards_first, server, run_forge, shards, merge):
    server.script = lambda call: f"reply {call.number}"
    if shards_first:
        shards()
    single = run_forge("run", "pipeline.yaml", "-o", "-")
    shards()
    assert len(server.calls) == len({row["answer"] for row in single.rows}) == 30
    assert merge(*FILES, "-o", "-").stdout == single.stdout


@pytest.mark.parametrize("key", [", key: id", ""])
def test_rows_keep_their_shard(key, server, pipeline, write, shards):
    pipeline(PLAIN.replace(", key: id", key), server)
    before = list(map(ids, shards("-o", "-")))
    moved = [{"text": "edited" if key else row["text"], "id": row["id"]} for row in reversed(ROWS)]
    write("rows.jsonl", [{"id": "new", "text": "x"}, *moved])
    assert all(before)
    assert [ids(each) - {"new"} for each in shards("-o", "-")] == before


def test_an_empty_share_is_a_shard(server, write, shards, merge, tmp_path):
    write("rows.jsonl", ROWS[:1])
    results = shards("--report", "r.html")
    assert sum("has 0 of 1 input row" in each.stderr for each in results) == 2
    assert [row["id"] for row in merge(*FILES, "-o", "-").rows] == ["k0"]
    for name, result in zip(FILES, results, strict=True):
        if "has 0 of" in result.stderr:
            (tmp_path / name).write_bytes(b"")
    assert merge(*FILES).exit_code == 2


@pytest.fixture
def refused(merge, tmp_path):
    def refused(words, *args):
        result = merge(*args, "--junit", "junit.xml")
        assert (result.exit_code, result.stdout) == (2, "")
        assert words in result.stderr
        assert not (tmp_path / "out/all.jsonl").exists()
        assert "<failure" in (tmp_path / "junit.xml").read_text()

    return refused


def test_a_wrong_set_of_files_is_refused(server, shard, shards, refused):
    shards()
    shard("2/2")
    refused("missing: shard 2/3", FILES[0], FILES[2])
    refused("1/3 is given twice", *FILES, FILES[0])
    refused("is one of 2", *FILES, "out/all.shard-2-of-2.jsonl")
    refused("cannot read it", *FILES, "absent.jsonl")
    refused("not the output of", *FILES, "rows.jsonl")
    refused("already a file of this run", *FILES, "-o", FILES[0])


def test_a_damaged_shard_is_refused(server, shards, refused, write, tmp_path):
    shards()
    whole = (tmp_path / FILES[0]).read_bytes()
    lines = whole.splitlines(keepends=True)
    for words, content in [
        ("cut short", b"".join(lines[:-1])),
        ("cut short", whole[:-9]),
        ("were changed", b"".join(lines[1:])),
        ("were changed", whole.replace(b"dry", b"wet", 1)),
        ("were changed", whole + whole),
    ]:
        write(FILES[0], content)
        refused(words, *FILES)


def test_a_shard_of_another_job_is_refused(server, pipeline, write, shard, shards, refused):
    shards()
    refused("other vars", *FILES, "--var", "tone=warm")
    refused("another input", *FILES, "--limit", "5")
    write("other.jsonl", ROWS[::-1])
    refused("another input", *FILES, "-i", "other.jsonl")
    pipeline(PLAIN, server, model="other")
    server.models = ("fake", "other")
    shard("2/3")
    refused("the model was 'fake'", *FILES)
    pipeline(PLAIN + "defaults: {temperature: 1}", server)
    refused("another pipeline", *FILES)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("ask.md", "{{ text }}", "{{ text }}?"),
        ("shape.json", '{"type": "object"}', '{"type": "object", "required": []}'),
        ("code.py", "def one():\n    return 1\n", "def one():\n    return 2\n"),
    ],
)
def test_the_files_of_a_pipeline_are_part_of_it(
    name, before, after, server, pipeline, write, shards, refused
):
    server.script = "{}"
    step = {
        "ask.md": "{prompt_file: ask.md}",
        "shape.json": "{prompt: hi, schema: shape.json}",
        "code.py": "{uses: python, with: {function: 'code.py:one'}}",
    }[name]
    pipeline(f"{PLAIN}  more: {step}", server)
    write(name, before)
    shards()
    write(name, after)
    refused("another pipeline", *FILES)


def test_shards_from_other_machines_merge_without_a_key(fake_server, write, run_forge, merge):
    head = 'endpoints: {main: {url: "${URL}", model: fake, api_key_env: SHARD_KEY}}'
    files = []
    for index in (1, 2):
        server = fake_server(api_key=f"secret-{index}")
        write(f"machine{index}/data.jsonl", ROWS)
        path = write(f"machine{index}/job.yaml", head + PLAIN.replace("rows.jsonl", "data.jsonl"))
        env = {"URL": server.url, "SHARD_KEY": f"secret-{index}"}
        files.append(
            write(
                f"{index}.jsonl", run_forge("run", path, "--shard", f"{index}/2", "-o", "-", env=env).stdout
            )
        )
        server.stop()
    write("pipeline.yaml", head + PLAIN)
    result = merge(*files, "-o", "-")
    assert (result.exit_code, [row["id"] for row in result.rows]) == (0, [row["id"] for row in ROWS])


def test_a_shard_leaves_the_gates_to_merge(server, pipeline, shards, merge, shard, tmp_path):
    pipeline(PLAIN + "matrix: {m: [1, 2]}\nchecks: {never: answer == 'no'}", server)
    shards()
    files = ("--junit", "j.xml", "--summary", "s.json", "--report", "r.html")
    result = shard("1/3", *files, env={"GITHUB_STEP_SUMMARY": str(tmp_path / "page.md")})
    assert "OPEN never" in result.stderr
    junit = ElementTree.parse(tmp_path / "j.xml")
    assert (len(junit.findall(".//skipped")), junit.findall(".//failure")) == (4, [])
    assert json.loads((tmp_path / "s.json").read_text())["combinations"][0]["checks"]["never"]["held"] is None
    page, html = ((tmp_path / name).read_text() for name in ("page.md", "r.html"))
    assert "finished a shard" in page
    assert "FAIL" not in page + result.stderr
    assert "<h1>Shard finished</h1>" in html
    assert not any(word in html for word in (">Fail<", ">Pass<"))
    assert merge(*FILES, *files).exit_code == 1
    assert "<h1>Failed</h1>" in (tmp_path / "r.html").read_text()


def test_failed_rows_count_over_the_whole_job(server, pipeline, shard, merge):
    server.script = Failure(400)
    pipeline(PLAIN + "max_failed_rows: 20", server)
    assert [shard(f"{index}/3").exit_code for index in (1, 2, 3)] == [0, 0, 0]
    assert merge(*FILES).exit_code == 3
    pipeline(PLAIN, server)
    assert shard("1/3").exit_code == 3


def test_merge_compares_with_the_baseline(server, pipeline, run_forge, shards, merge):
    pipeline(PLAIN + "checks: {echoed: {that: text in answer, min_rate: 0}}", server)
    run_forge("run", "pipeline.yaml", "-o", "old.jsonl")
    server.script = "drifted"
    shards()
    result = merge(*FILES, "--baseline", "old.jsonl")
    assert (result.exit_code, "hide drift" in result.stderr) == (2, True)
    shards("--baseline", "old.jsonl")
    result = merge(*FILES, "--baseline", "old.jsonl")
    assert (result.exit_code, "30 broke" in result.stderr, "hide drift" in result.stderr) == (1, True, False)


def test_the_budget_holds_over_all_shards(server, pipeline, shard, shards, refused):
    pipeline(PLAIN + "budget: {calls: 10}", server)
    assert [shard(f"{index}/3").exit_code for index in (1, 2, 3)] == [4, 4, 4]
    assert len(server.calls) == 10
    refused("is incomplete", *(name.replace(".jsonl", ".partial.jsonl") for name in FILES))
    pipeline(PLAIN + "budget: {calls: 30}", server)
    assert "budget.calls" in shards("--fresh")[0].stderr


def test_limits_are_divided(fake_server, pipeline, shard, shards):
    server = fake_server()
    pipeline(PLAIN + "models: {fake: {max_concurrent: 2}}", server, max_concurrent=4, rpm=600, tpm=900_000)
    said = [each.stderr for each in shards()]
    assert server.peak_in_flight == 1
    for text, slots in zip(said, (1, 1, 2), strict=True):
        assert f"main.max_concurrent {slots} of 4; endpoints.main.rpm 200 of 600" in text
        assert "tpm 300,000 of 900,000; models.fake.max_concurrent 1 of 2 (too few to divide" in text
    assert "rpm 600 of 600" in shard("1/3", "--own-limits").stderr


def test_a_shard_finishes_only_its_own_attempts(server, pipeline, run_forge, shard, tmp_path):
    pipeline(PLAIN + "budget: {calls: 3}", server)
    run_forge("run", "pipeline.yaml")
    shard("1/3")
    shard("2/3")
    pipeline(PLAIN, server)
    shard("2/3")
    with closing(sqlite3.connect(tmp_path / ".forge/store.sqlite")) as db:
        assert [done for (done,) in db.execute("SELECT finished FROM runs ORDER BY id")] == [0, 0, 1, 1]


def test_shards_at_once_keep_out_of_each_others_files(server, spawn_forge, write, merge):
    whole = write("out/all.jsonl", "the whole job")
    running = [spawn_forge("run", "pipeline.yaml", "--shard", f"{n}/3", "-o", whole) for n in (1, 2, 3)]
    said = [each.communicate()[1] for each in running]
    assert [each.returncode for each in running] == [0, 0, 0], "".join(said)
    assert whole.read_text() == "the whole job"
    assert len(merge(*FILES, "-o", "-").rows) == 30


def test_mistakes_with_shards_are_refused(server, shard, run_forge):
    assert shard("1/3", "-o", "one.jsonl").exit_code == 0
    calls = len(server.calls)
    for words, result in [
        ("holds shard 1/3", shard("2/3", "-o", "one.jsonl")),
        ("written as JSONL", shard("2/3", "-o", "two.csv")),
        ("forge merge", run_forge("run", "pipeline.yaml", "-i", "one.jsonl")),
        ("goes with --shard", run_forge("run", "pipeline.yaml", "--own-limits")),
        *(("from 1 to N", shard(bad)) for bad in ("0/3", "4/3", "1/0", "2", "a/b")),
    ]:
        assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
    assert len(server.calls) == calls
