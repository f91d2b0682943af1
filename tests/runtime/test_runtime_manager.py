"""The managed model, through `forge serve` and a fake `llama-server` that answers with its file's name."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from runtime_fakes import gguf

from forge.runtime.manager import rest_before_restart

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake llama-server is a Unix script")


def starts(llama):
    return [json.loads(line) for line in (llama / "starts").read_text().splitlines()]


def is_alive(start):
    try:
        os.kill(start["pid"], 0)
    except ProcessLookupError:
        return False
    return True


def test_a_new_user_pulls_a_model_and_chats_and_the_choice_is_saved(console, llama, hub, wait_until):
    hub.files = {"m.gguf": gguf()}
    api = console()
    assert "no model is chosen" in api("POST /api/runtime/start", 400)["error"]["message"]
    api.ask("tiny", 404)
    [found] = api("GET /api/library/search?q=tiny")["results"]
    hub.may_send.clear()
    api("POST /api/library/pull", model=found["reference"])
    wait_until(lambda: api("GET /api/library")["downloads"][0]["total_bytes"] == len(gguf()))
    assert api("POST /api/library/cancel", model="hf:acme/tiny")["downloads"][0]["state"] == "cancelled"
    hub.may_send.set()
    api("POST /api/library/pull", model="hf:acme/tiny")
    wait_until(lambda: api("GET /api/library")["downloads"][0]["state"] == "done")
    assert api("POST /api/runtime/swap", model="acme/tiny/m.gguf")["name"] == "tiny"
    assert api.ask("tiny") == "m.gguf"
    chat = api("POST /api/chats", 201)["id"]
    api(f"POST /api/chats/{chat}/messages", content="Hello")
    assert "m.gguf" in json.dumps(api(f"GET /api/chats/{chat}")["messages"][-1])
    api("PUT /api/runtime/settings", ctx_size=512, gpu_layers=0)
    api.process.kill()
    assert console().ask("tiny") == "m.gguf"
    assert (starts(llama)[-1]["--ctx-size"], starts(llama)[-1]["--gpu-layers"]) == ("2048", "0")


def test_a_swap_lets_calls_finish_and_no_model_answers_for_another(console, llama, write, wait_until):
    api = console(write("p.yaml", "endpoints: {mine: {runtime: {model: models/a.gguf}}}"))
    api.until(status="stopped", name="a", endpoint="mine")
    (llama / "thinking").touch()
    with ThreadPoolExecutor() as pool:
        early = pool.submit(api.ask, "a")
        wait_until((llama / "asked").exists)
        assert api("POST /api/runtime/swap", model="b.gguf")["status"] == "stopping"
        late = pool.submit(api.ask, "b")
        api.ask("a", 404)
        assert len(starts(llama)) == 1
        (llama / "thinking").unlink()
        assert (early.result(), late.result()) == ("a.gguf", "b.gguf")
    assert list(map(is_alive, starts(llama))) == [False, True]
    api("POST /api/runtime/swap", model="a.gguf")
    assert api.ask("a") == "a.gguf"


def test_an_edit_of_the_files_runtime_beats_saved_settings_and_other_edits_do_not(
    console, llama, write, wait_until
):
    api = console(write("p.yaml", "endpoints: {mine: {runtime: {model: models/a.gguf}}}"))
    api("POST /api/runtime/swap", model="b.gguf")
    write("p.yaml", "endpoints: {renamed: {runtime: {model: models/a.gguf}}}")
    api.until(endpoint="renamed", name="b", status="ready")
    write("p.yaml", "endpoints: {renamed: {runtime: {model: models/a.gguf, slots: 1}}}")
    api.until(name="a", status="ready")
    assert list(map(is_alive, starts(llama))) == [False, True]


def test_a_stopped_model_stays_so_and_only_then_can_be_removed(console, llama):
    api = console()
    (llama / "loading").touch()
    assert api("POST /api/runtime/swap", model="a.gguf")["status"] == "starting"
    api.until(status="loading")
    (llama / "loading").unlink()
    api.until(status="ready")
    api("POST /api/library/remove", 400, model="a.gguf")
    assert api("POST /api/runtime/stop")["status"] == "stopped"
    api("PUT /api/runtime/settings", ctx_size=512)
    assert "was stopped" in api.ask("a", 502)
    assert list(map(is_alive, starts(llama))) == [False]
    api("POST /api/runtime/start")
    assert api.ask("a") == "a.gguf"
    api("POST /api/runtime/stop")
    assert [each["id"] for each in api("POST /api/library/remove", model="a.gguf")["models"]] == ["b.gguf"]
    api.until(name=None, status="stopped")


def test_a_crash_is_noticed_and_restarted_with_no_call(console, llama, wait_until):
    api = console()
    api("POST /api/runtime/swap", model="a.gguf")
    api.until(status="ready")
    os.kill(starts(llama)[0]["pid"], signal.SIGKILL)
    assert "status 137" in api.until(status="ready", restarts=1, last_error=None)["last_crash"]
    (llama / "fail").write_text("out of memory")
    os.kill(starts(llama)[1]["pid"], signal.SIGKILL)
    wait_until(lambda: "out of memory" in str(api("GET /api/runtime")["last_error"]))
    api.until(status="degraded")
    (llama / "fail").unlink()
    api.until(status="ready")
    assert api.ask("a") == "a.gguf"
    assert list(map(rest_before_restart, (0, 1, 2, 3, 5000))) == [0, 1, 2, 4, 30]


def test_a_failed_start_shows_its_cause(console, llama, write, program):
    program("nvidia-smi", "#!/bin/sh\necho 'Acme GPU, 8192, 4096'")
    write("models/bad.gguf", "<html>")
    api = console(write("p.yaml", "endpoints: {mine: {runtime: {model: models/bad.gguf}}}"))
    api("POST /api/runtime/start")
    assert "not a GGUF" in api.until(status="error")["last_error"]
    gpu = {"name": "Acme GPU", "total_bytes": 2**33, "free_bytes": 2**32}
    assert api("GET /api/runtime/gpu?model=a.gguf") == {"gpus": [gpu], "suggested_layers": 32}
    assert api("GET /api/runtime/gpu") == {"gpus": [gpu], "suggested_layers": None}


def test_settings_reach_no_file_outside_the_folder(console, llama, write, tmp_path):
    outside = write("outside/x.gguf", gguf())
    (tmp_path / "models/link.gguf").symlink_to(outside)
    api = console()
    for model in (str(outside), "../outside/x.gguf", "link.gguf", "hf:a/b/../../../outside/x.gguf", "\0", ""):
        for line in ("POST /api/runtime/swap", "PUT /api/runtime/settings", "POST /api/library/remove"):
            api(line, 400, model=model)
        api("POST /api/library/pull", 400, model=model)
    for keys in ({"models_folder": str(outside.parent)}, {"ctx_size": -1}, {"api_key_env": "HOME"}):
        api("PUT /api/runtime/settings", 400, **keys)
    assert outside.exists()
    assert not (tmp_path / ".forge/runtime.json").exists()


def test_a_remote_server_gets_no_key_and_no_other_endpoints_name(console, llama, write, fake_server):
    keyed, remote = fake_server(), fake_server()
    endpoints = {
        "paid": {"url": keyed.url, "models": ["big"], "api_key_env": "KEY"},
        "mine": {"runtime": {"model": "models/a.gguf"}, "api_key_env": "KEY", "headers": {"X-Key": "${KEY}"}},
    }
    api = console(write("p.yaml", json.dumps({"endpoints": endpoints})), env={"KEY": "secret-value"})
    assert api.ask("a") == "a.gguf"
    api("PUT /api/runtime/settings", 400, mode="remote", address=remote.url, model="big")
    api("PUT /api/runtime/settings", 400, mode="remote", address="file:///x", model="fake")
    api("PUT /api/runtime/settings", mode="remote", address=remote.url, model="fake")
    api.until(status="ready")
    assert api.ask("fake")
    [call] = remote.calls
    assert not {"authorization", "x-key", "x-api-key"} & {name.lower() for name in call.headers}
    api.wait_until(lambda: not is_alive(starts(llama)[0]))


@pytest.mark.real
@pytest.mark.skipif(sys.platform != "linux", reason="it finds llama.cpp's process in /proc")
def test_the_real_model_is_started_swapped_and_restarted(console, run_forge, tmp_path):
    def descendant(pid):
        children = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return descendant(children.split()[0]) if children else int(pid)

    model = run_forge("models", "pull", "hf:HuggingFaceTB/SmolLM2-135M-Instruct").stdout.strip()
    (tmp_path / "models").mkdir()
    for name in ("first", "second"):
        shutil.copy(model, tmp_path / f"models/{name}.gguf")
    api = console(env={"FORGE_MODELS": str(tmp_path / "models")})
    for name in ("first", "second"):
        api("POST /api/runtime/swap", model=f"{name}.gguf")
        assert "Paris" in api.ask(name)
    api.ask("first", 404)
    os.kill(descendant(api.process.pid), signal.SIGKILL)
    api.until(status="ready", restarts=1)
    assert "Paris" in api.ask("second")
    api("POST /api/runtime/stop")
    assert descendant(api.process.pid) == api.process.pid
