"""The pipelines that a new user runs first, on the model that forge starts by itself."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("granite")]

PIPELINES = Path(__file__).parents[2] / "pipelines"
RUN_SECONDS = 600


@pytest.fixture
def forge_with(spawn_forge, tmp_path):
    """Start forge with a PATH that holds the given llama-server, or nothing."""

    def start(program, *args):
        path = Path(program).parent if program else tmp_path / "nothing"
        return spawn_forge(
            *args, env=os.environ | {"PATH": str(path), "FORGE_STORE": str(tmp_path / "store")}
        )

    return start


@pytest.fixture
def quickstart(tmp_path):
    for file in PIPELINES.glob("quickstart.*"):
        shutil.copy(file, tmp_path)
    return "quickstart.yaml"


@pytest.fixture
def starter(spawn_forge):
    unset = {name: value for name, value in os.environ.items() if not name.startswith("LLM_")}
    finish(spawn_forge("init", "starter", env=unset))
    return "starter/pipeline.yaml"


@pytest.fixture(params=["quickstart", "starter"])
def first_pipeline(request):
    return request.getfixturevalue(request.param)


def finish(process):
    stdout, stderr = process.communicate(timeout=RUN_SECONDS)
    assert process.returncode == 0, stderr
    return stdout


def spy_on(program, write):
    """A llama-server that leaves a file named `started` beside itself, then becomes `program`."""
    spy = write("spy/llama-server", f'#!/bin/sh\necho >> "${{0%/*}}/started"\nexec "{program}" "$@"\n')
    spy.chmod(0o755)
    return spy, spy.with_name("started")


def assert_answered_rightly(output):
    rows = [json.loads(line) for line in output.splitlines()]
    assert [(row["id"], row["_forge"]["status"]) for row in rows] == [("1", "ok"), ("2", "ok"), ("3", "ok")]
    assert [row["mood"]["label"] for row in rows] == ["positive", "negative", "positive"]
    for row, wanted in zip(rows, ["thank.*kettle", "(sorry|apolog).*refund", "thank.*battery"], strict=True):
        assert re.search(wanted, row["reply"], re.I | re.S)
        assert row["_forge"]["steps"]["reply"]["output_tokens"] > 0


def test_xllamacpp_answers_and_a_rerun_starts_no_server(first_pipeline, forge_with, write):
    first = finish(forge_with(None, "run", first_pipeline, "-o", "-"))
    assert_answered_rightly(first)

    spy, started = spy_on("false", write)
    assert finish(forge_with(spy, "run", first_pipeline, "-o", "-")) == first
    assert not started.exists()


def test_the_agent_example_passes_its_check(forge_with):
    rows = map(json.loads, finish(forge_with(None, "run", PIPELINES / "agent.yaml")).splitlines())
    assert [row["_forge"]["checks"] for row in rows] == [{"right_total": True}] * 2


def test_llama_server_on_path_is_started_once_for_two_runs(first_pipeline, llama_program, forge_with, write):
    spy, started = spy_on(llama_program, write)
    first = finish(forge_with(spy, "run", first_pipeline, "-o", "-"))
    assert_answered_rightly(first)
    assert started.read_text() == "\n"

    assert finish(forge_with(spy, "run", first_pipeline, "-o", "-")) == first
    assert started.read_text() == "\n"


@pytest.fixture
def kill_mid_run(forge_with, quickstart, write, wait_until):
    """SIGKILL forge once its server listens, see every child end, and give the server's command."""

    def kill(program):
        write("quickstart.csv", "id,text\n" + "".join(f"{n},Kettle {n} is great.\n" for n in range(500)))
        process = forge_with(program, "run", quickstart)
        parent = psutil.Process(process.pid)

        def listeners():
            assert process.poll() is None, process.stderr.read()
            return list(filter(is_listening, parent.children(recursive=True)))

        wait_until(listeners, RUN_SECONDS)
        command = listeners()[0].cmdline()
        children = parent.children(recursive=True)
        process.kill()
        try:
            wait_until(lambda: not any(map(is_alive, children)))
        finally:
            for child in filter(is_alive, children):
                child.kill()
        return command

    return kill


def is_listening(process):
    with contextlib.suppress(psutil.Error):
        return any(each.status == psutil.CONN_LISTEN for each in process.net_connections("tcp"))
    return False


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_sigkill_leaves_no_xllamacpp(kill_mid_run):
    assert "forge.runtime.xllama" in kill_mid_run(None)


def test_sigkill_leaves_no_llama_server(kill_mid_run, llama_program):
    assert Path(kill_mid_run(llama_program)[0]).name == "llama-server"
