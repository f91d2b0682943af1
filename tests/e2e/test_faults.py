"""Faults of the machine that a run is on: signals, read-only folders, little memory, no network."""

import errno
import json
import os
import random
import signal
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from forge.store import scratch
from forge.testing import Answer

JOB = "input: in.jsonl\noutput: out/rows.jsonl\nsteps: {say: {prompt: '{{ n }}'}}\n"
ROWS = 60


@pytest.fixture(autouse=True)
def _rows(write):
    write("in.jsonl", [{"n": n} for n in range(ROWS)])


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize("seed", range(int(os.environ.get("SIGNAL_SEEDS", 1))))
def test_after_signals_at_random_moments_the_same_command_gives_a_clean_runs_file(
    pipeline, fake_server, spawn_forge, run_forge, wait_until, tmp_path, seed
):
    chance = random.Random(seed)
    server = fake_server(lambda call: Answer(f"to {call.prompt}", delay=0.01))
    pipeline(JOB, server, max_concurrent=4)
    output = tmp_path / "out/rows.jsonl"
    clean = run_forge("run", "pipeline.yaml", "-o", "-", env={"FORGE_STORE": "clean"}).stdout
    server.calls.clear()
    lives = [[signal.SIGINT], [signal.SIGTERM], [signal.SIGINT] * 2, [signal.SIGKILL]]
    chance.shuffle(lives)
    for signals in lives:
        process, moment = spawn_forge("run", "pipeline.yaml"), len(server.calls) + chance.randrange(20)
        wait_until(lambda: len(server.calls) >= moment or process.poll() is not None)  # noqa: B023
        for number in signals:
            time.sleep(chance.random() * 0.02)
            process.send_signal(number)
        assert "crashed" not in process.communicate(timeout=60)[1]
        assert not output.exists() or output.read_text() == clean
    assert run_forge("run", "pipeline.yaml").exit_code == 0
    assert (output.read_text(), os.listdir(output.parent)) == (clean, ["rows.jsonl"])
    assert len(server.calls) <= ROWS + 4 * len(lives)


@pytest.fixture
def read_only(monkeypatch):
    """Folders in this list take no new file or name. A folder's mode would not stop root, or Windows."""
    folders = []

    def refusing(method):
        def refuse(path, *args, **options):
            if path.resolve().parent in folders:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return method(path, *args, **options)

        return refuse

    for name in ("touch", "replace"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    return folders


def test_a_read_only_output_folder_is_refused_before_any_call(run, fake_server, write, read_only):
    old, server = write("out/rows.jsonl", "old\n"), fake_server()
    read_only.append(old.resolve().parent)
    result = run(JOB, server)
    assert (result.exit_code, server.calls, old.read_text()) == (2, [], "old\n")
    assert "rows.jsonl: Read-only file system" in result.stderr


def test_a_folder_that_turns_read_only_costs_no_reply(run, fake_server, write, read_only):
    old = write("out/rows.jsonl", "old\n")
    server = fake_server(lambda call: read_only.append(old.resolve().parent) or "ok")
    result = run(JOB, server)
    assert (result.exit_code, old.read_text()) == (70, "old\n")
    assert "rows.jsonl: Read-only file system" in result.stderr
    read_only.clear()
    assert (run(JOB, server).exit_code, len(server.calls)) == (0, ROWS)
    assert len(old.read_text().splitlines()) == ROWS


def test_100_000_rows_behind_a_slow_first_one_come_in_order_in_flat_memory(monkeypatch):
    monkeypatch.setattr(scratch, "MOST_WAITING_IN_MEMORY", 100_000)
    written = []
    with closing(scratch.InOrder(lambda line: written.append(int(line)))) as in_order:
        tracemalloc.start()
        for place in range(1, 100_000):
            in_order.add(place, b"%100d" % place)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        in_order.add(0, b"0")
    assert written == list(range(100_000))
    assert peak < 2_000_000  # The lines hold 10 MB.


ONLY_LOOPBACK = """
import sys

def note(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", "::1", "localhost"):
            print("LEFT THE MACHINE", host, file=sys.stderr)
            raise OSError("no network")

print("no network", file=sys.stderr)
sys.addaudithook(note)
"""


def test_a_local_run_needs_no_network_and_nothing_in_the_home_folder(
    pipeline, fake_server, write, spawn_forge, tmp_path
):
    write("site/sitecustomize.py", ONLY_LOOPBACK)
    write("in.jsonl", [{"n": "word " * 700}])  # Near the window, so that its tokens must be counted.
    pipeline(JOB + "models: {fake: {context_window: 1000}}", fake_server("ok"))
    (home := tmp_path / "home").mkdir()
    env = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    env |= dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR"), str(home)) | {"PYTHONPATH": "site"}
    process = spawn_forge("run", "pipeline.yaml", env=env)
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "no network" in errors, "LEFT" in errors) == (0, True, False), errors
    assert json.loads((tmp_path / "out/rows.jsonl").read_text())["say"] == "ok"
