"""The records that runs leave, as `forge serve` shows them."""

import json
import shutil
import urllib.error
import urllib.request

import pytest

import forge
from forge.core import limits
from forge.store.history import records_in
from forge.testing import Failure, Stall

ASK = "input: rows.jsonl\nsteps: {reply: {prompt: '{{ text }}'}}\n"


def get(gateway, path):
    with urllib.request.urlopen(gateway.url + path) as response:
        return response.read().decode()


def runs(gateway):
    return json.loads(get(gateway, "/api/runs"))["runs"]


def report(gateway, run):
    return get(gateway, f"/api/runs/{run['id']}/report")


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
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        report(gateway, {"id": "..%2Fruns%2F" + first["id"]})
    refusal.value.close()


def test_large_rows_are_read_from_the_output_only_while_it_is_that_runs(
    fake_server, write, run, serve, tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "RECORDED_ROWS_BYTES", 10)
    server = fake_server()
    for text, output in (("row-aaa", "out.csv"), ("row-bbb", "out.jsonl"), ("row-ccc", "out.jsonl")):
        write("rows.jsonl", [{"text": text}])
        run(ASK, server, "-o", output)
    assert not list(tmp_path.glob(".forge/runs/*/rows.jsonl"))
    gateway = serve("pipeline.yaml")

    latest, replaced, as_csv = runs(gateway)
    assert "row-ccc" in report(gateway, latest)
    (tmp_path / "out.csv").unlink()
    pages = {"has changed since this run": report(gateway, replaced), "too large": report(gateway, as_csv)}
    (tmp_path / "out.jsonl").unlink()
    for reason, page in (pages | {"is gone": report(gateway, latest)}).items():
        assert reason in page
        assert "Every gate held" in page
        assert "row-ccc" not in page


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
    edit(newer, version=2)
    (damaged / "record.json").write_bytes(b'{"pipeline": "\xff')
    assert [folder for folder, _ in records_in(tmp_path / ".forge")] == [sound]


def test_no_record_holds_a_key(fake_server, write, run, tmp_path):
    write(".env", "MY_KEY=sk-wrong-0123456789")
    write("rows.jsonl", [{"text": "a"}])
    assert run(ASK, fake_server(api_key="right", listing=False), api_key_env="MY_KEY").exit_code == 3
    kept = "".join(path.read_text() for path in tmp_path.glob(".forge/runs/*/*"))
    assert "AUTH" in kept
    assert "sk-wrong" not in kept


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
