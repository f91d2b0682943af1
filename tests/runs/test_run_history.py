"""The records that runs leave, as `forge serve` shows them."""

import json
import shutil
import urllib.request
from compression import zstd

import pytest
from viewer_client import Viewer

import forge
from forge.core import limits
from forge.store.history import VERSION, records_in
from forge.testing import Failure, Stall

ASK = "input: rows.jsonl\nsteps: {reply: {prompt: '{{ text }}'}}\n"


def runs(gateway):
    return Viewer(gateway).runs()


def report(gateway, run):
    return Viewer(gateway).report(run["id"])


def edit(folder, **fields):
    path = folder / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_each_run_keeps_its_own_outcome_and_rows(fake_server, write, run, serve, tmp_path):
    server = fake_server(lambda call: Failure(400) if call.prompt == "bad-two" else "fine")
    write("rows.jsonl", [{"text": "first-one"}])
    run(ASK + "output: out.csv", server)
    forge.run(tmp_path / "pipeline.yaml", [{"text": "second-one"}, {"text": "bad-two"}])
    moved = (tmp_path / ".forge").rename(tmp_path / "moved")
    gateway = serve("pipeline.yaml", env={"FORGE_STORE": str(moved)})

    second, first = runs(gateway)
    assert (first["title"], first["exit_code"], first["rows"]) == ("Passed", 0, 1)
    assert (second["title"], second["exit_code"], second["live"]) == ("Failed", 3, False)
    assert second["counts"].items() >= {"done": 2, "failed": 1, "calls": 2}.items()
    assert [text in report(gateway, first) for text in ("first-one", "second-one")] == [True, False]
    assert [text in report(gateway, second) for text in ("first-one", "second-one")] == [False, True]
    with pytest.raises(LookupError, match="404"):
        report(gateway, {"id": "..%2Fruns%2F" + first["id"]})


def test_large_rows_outlast_their_output_whatever_its_format(fake_server, write, run, view, tmp_path):
    server = fake_server()
    for text, output in (("aaa", "out.csv"), ("bbb", "out.jsonl"), ("ccc", "out.jsonl")):
        write("rows.jsonl", [{"text": f"{text}-{n}", "more": "x" * 20_000} for n in range(60)])
        run(ASK, server, "-o", output)
    for output in tmp_path.glob("out.*"):
        output.unlink()
    viewer = Viewer(view())
    for id, text in zip(viewer.ids(), ("ccc", "bbb", "aaa"), strict=True):
        assert viewer.find(id, search=f"{text}-59")["ids"] == [60]
        assert f"User {text}-59" in viewer.story(id, 60)


def test_version_1_reads_large_rows_from_the_output_only_while_it_is_that_runs(
    fake_server, write, run, view, tmp_path
):
    write("rows.jsonl", [{"text": "row-aaa"}])
    run(ASK, fake_server(), "-o", "out.jsonl")
    ((folder, _),) = records_in(tmp_path / ".forge")
    for file in (*folder.glob("*.zst"), folder / "layout.json"):
        file.unlink()
    edit(folder, version=1)
    viewer = Viewer(view())
    assert "row-aaa" in viewer.story(folder.name, 1)
    assert "did not keep what was sent" in viewer.story(folder.name, 1)
    write("out.jsonl", "other")
    assert "has changed since this run" in viewer.report(folder.name)
    (tmp_path / "out.jsonl").unlink()
    assert "is gone" in viewer.report(folder.name)


def test_disk_is_bounded_and_what_is_gone_is_said(fake_server, write, run, view, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORDED_BYTES", 1)
    monkeypatch.setattr(limits, "RECORDED_CALLS_BYTES", 1)
    server = fake_server("ok")
    for letter in "ab":
        write("rows.jsonl", [{"text": f"{n} {letter * 150_000}"} for n in range(8)])
        run(ASK, server, max_concurrent=1)
    viewer = Viewer(view())
    new, old = viewer.ids()
    assert not list((tmp_path / ".forge/runs" / old).glob("*.zst"))
    assert "The rows are no longer kept" in viewer.overview(old)
    assert "Every gate held" in viewer.overview(old)
    stories = [viewer.story(new, row) for row in range(1, 9)]
    assert {("Reply ok" in each, "later ones were not kept" in each) for each in stories} == {
        (True, False),
        (False, True),
    }


def test_pruning_takes_rows_and_calls_from_an_open_run_too(
    fake_server, write, run, run_forge, view, tmp_path
):
    write("rows.jsonl", [{"text": "private"}])
    run(ASK, fake_server())
    viewer = Viewer(view())
    [id] = viewer.ids()
    assert "private" in viewer.story(id, 1)
    assert run_forge("store", "prune", "pipeline.yaml", "--older-than", "0").exit_code == 0
    assert not list(tmp_path.glob(".forge/runs/*/*.zst"))
    with pytest.raises(LookupError, match=r"410 .* pruned"):
        viewer.story(id, 1)


def test_damaged_files_are_named_as_such(fake_server, write, run, view, tmp_path):
    write("rows.jsonl", [{"text": "a"}])
    server = fake_server()
    for name in ("calls.jsonl.zst", "rows-1.jsonl.zst"):
        run(ASK, server)
        file = next(records_in(tmp_path / ".forge"))[0] / name
        file.write_bytes(file.read_bytes()[:-9])
    viewer = Viewer(view())
    without_rows, without_calls = viewer.ids()
    assert "they cannot be read" in viewer.overview(without_rows)
    assert "calls cannot be read" in viewer.story(without_calls, 1)


def test_runs_are_told_apart_and_marked_and_a_merge_is_listed(write, run_forge, view, tmp_path, monkeypatch):
    monkeypatch.setenv("FORGE_STORE", str(tmp_path / "store"))
    for job in "ab":
        write(f"{job}/pipeline.yaml", "input: [{n: 1}, {n: 2}]\nsteps: {twice: {value: n * 2}}")
    run_forge("run", "b/pipeline.yaml", "--shard", "1/1", "-o", "shard.jsonl")
    run_forge("run", "a/pipeline.yaml", "--limit", "1")
    run_forge("merge", "b/pipeline.yaml", "shard.jsonl")
    viewer = Viewer(view())
    assert [(each["name"], each["marks"], each["counts"]["done"]) for each in viewer.runs()] == [
        ("b/pipeline.yaml", ["merge"], 2),
        ("a/pipeline.yaml", ["--limit 1"], 1),
        ("b/pipeline.yaml", ["--shard 1/1"], 2),
    ]
    assert "twice Value 4" in viewer.story(viewer.ids()[0], 2)


def test_a_live_run_shows_progress_and_a_killed_one_is_lost(
    fake_server, write, pipeline, spawn_forge, serve, wait_until, tmp_path
):
    write("rows.jsonl", [{"text": "quick"}, {"text": "slow"}])
    pipeline(ASK, fake_server(lambda call: Stall("") if call.prompt == "slow" else "ok"), max_concurrent=2)
    process = spawn_forge("run", "pipeline.yaml")
    gateway = serve("pipeline.yaml")
    wait_until(lambda: [(each["live"], each["counts"]["done"]) for each in runs(gateway)] == [(True, 1)])

    process.kill()
    process.wait()
    ((folder, record),) = records_in(tmp_path / ".forge")
    edit(folder, updated=record.updated - 21)
    (lost,) = runs(gateway)
    assert (lost["title"], lost["tone"], lost["live"], lost["has_report"]) == ("Lost", "bad", False, False)


def test_a_run_that_cannot_write_its_output_is_recorded_as_crashed(fake_server, write, run, tmp_path):
    write("rows.jsonl", [{"text": "a"}])
    server = fake_server(lambda call: shutil.rmtree(tmp_path / "out") or "ok")
    assert run(ASK, server, "-o", "out/rows.jsonl").exit_code == 70
    ((_, record),) = records_in(tmp_path / ".forge")
    assert record.exit_code is None
    assert "cannot write" in record.error


def test_a_record_that_cannot_be_kept_does_not_fail_the_run(fake_server, write, run, tmp_path):
    write("rows.jsonl", [{"text": "a"}])
    server = fake_server(lambda call: shutil.rmtree(tmp_path / ".forge/runs") or "ok")
    assert run(ASK, server).exit_code == 0
    write(".forge/runs", "in the way")
    result = run(ASK, server)
    assert (result.exit_code, result.rows[0]["reply"]) == (0, "ok")


def test_old_records_go_but_a_live_one_stays(fake_server, write, run, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORDED_RUNS", 2)
    write("rows.jsonl", [{"text": "a"}])
    server = fake_server()
    run(ASK, server)
    ((live, _),) = records_in(tmp_path / ".forge")
    edit(live, exit_code=None)
    monkeypatch.setattr("forge.store.history.LOST_AFTER_SECONDS", 3600)
    for _ in range(4):
        run(ASK, server)
    kept = [folder for folder, _ in records_in(tmp_path / ".forge")]
    assert (len(kept), kept[-1]) == (3, live)


def test_damaged_and_newer_records_are_passed_over(fake_server, write, run, tmp_path):
    write("rows.jsonl", [{"text": "a"}])
    server = fake_server()
    for _ in range(3):
        run(ASK, server)
    newer, damaged, sound = (folder for folder, _ in records_in(tmp_path / ".forge"))
    edit(newer, version=VERSION + 1)
    (damaged / "record.json").write_bytes(b'{"pipeline": "\xff')
    assert [folder for folder, _ in records_in(tmp_path / ".forge")] == [sound]


@pytest.mark.parametrize("key", ["sk-wrong-0123456789", "12345678901234"])
def test_no_record_or_report_holds_a_key(fake_server, write, run, tmp_path, key):
    write(".env", f"MY_KEY={key}")
    write("rows.jsonl", [{"text": f"Is {key.upper()} a key?"}, {"text": "refuse"}])
    server = fake_server(lambda call: Failure(400, f"not {key}") if call.prompt == "refuse" else key)
    run(ASK + f"matrix: {{hint: [a, 'b {key}']}}", server, "--report", "r.html", api_key_env="MY_KEY")
    files = [*tmp_path.glob(".forge/runs/*/*"), tmp_path / "r.html"]
    kept = [
        zstd.decompress(each.read_bytes()) if each.suffix == ".zst" else each.read_bytes() for each in files
    ]
    assert sum(b"Is *** a key?" in each for each in kept) == 3
    assert not any(key.encode() in each.lower() for each in kept)


def test_a_task_leaves_no_record(fake_server, write, pipeline, serve):
    pipeline("", fake_server())
    write("tasks/echo.yaml", "steps: {reply: {prompt: '{{ text }}'}}")
    gateway = serve("pipeline.yaml")
    post = urllib.request.Request(
        f"{gateway.url}/v1/tasks/echo", b'{"text": "hi"}', {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(post) as response:
        assert json.load(response)["reply"] == "hi"
    assert not list(gateway.log.parent.rglob("record.json"))
