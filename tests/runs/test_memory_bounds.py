"""How much work is under way at once when rows, replies or images are large."""

import json

import pytest

from forge import limits
from forge.steps.concurrency import RowWindow
from forge.testing import Answer

MB = limits.MB
EAGER = "stages: {semaphore: {uses: default, with: {start_at: 1000}}}\n"


def rows(count, **columns):
    return "".join(json.dumps({"n": n, **columns}) + "\n" for n in range(count))


def test_the_window_follows_the_size_of_recent_rows():
    window = RowWindow()
    window.begin(100)
    assert window.rows == 128
    window.first_reply(MB - 100)
    assert window.rows == 32
    for _ in range(400):
        window.ended(1000)
    assert window.rows > 1024
    for _ in range(100):
        window.ended(MB)
    assert window.rows < 36


@pytest.mark.parametrize(("stated", "least", "most"), [({}, 2, 11), ({"max_concurrent": 14}, 14, 14)])
def test_large_rows_go_few_at_a_time_unless_slots_are_stated(run, write, fake_server, stated, least, most):
    server = fake_server(Answer("ok", delay=1))
    write("rows.jsonl", rows(14, text="x" * 4 * MB))
    steps = "input: rows.jsonl\noutput: out.jsonl\nsteps: {answer: {prompt: '{{ n }}'}}"
    result = run(EAGER + steps, server, **stated)
    assert result.exit_code == 0, result.stderr
    assert least <= server.peak_in_flight <= most


def test_large_images_fill_the_servers_slots(run, write, fake_server, tmp_path):
    server = fake_server(Answer("ok", delay=2))
    (tmp_path / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(4 * MB))
    write("rows.jsonl", rows(24))
    result = run(
        "input: rows.jsonl\nsteps: {answer: {prompt: '{{ n }}', images: [image.png]}}",
        server,
        max_concurrent=16,
    )
    assert result.exit_code == 0, result.stderr
    assert server.peak_in_flight > 10


def test_a_killed_run_that_is_larger_than_its_window_submits_nothing_twice(
    pipeline, write, fake_server, spawn_forge, run_forge, wait_until, monkeypatch
):
    server = fake_server(kind="openai", hold_batches=True)
    write("rows.jsonl", rows(200))
    pipeline("input: rows.jsonl\nsteps: {answer: {prompt: '{{ n }}'}}", server)
    process = spawn_forge("run", "pipeline.yaml", "--batch", "--limit", 150)
    wait_until(lambda: ("GET", "/v1/batches/batch_1") in map(tuple, server.requests))
    process.kill()
    process.wait()
    server.hold_batches = False
    monkeypatch.setattr(limits, "BATCH_WINDOW_BYTES", 70 * limits.BATCH_CALL_BYTES)
    monkeypatch.setattr(limits, "BATCH_BYTES", 4000)
    result = run_forge("run", "pipeline.yaml", "--batch")
    assert [row["answer"] for row in result.rows] == [str(n) for n in range(200)]
    assert len(server.calls) == 200
    assert len(server.batches) > 2
