"""Has forge write a sample of each stored format, from `job`: pytest tests/stored/make.py

A released sample is never made again. Each later folder holds only the formats that changed.
"""

import json
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
from runtime_fakes import gguf

from forge.store.chats import ChatStore
from forge.testing import Answer, Stall, ToolCall

SAMPLES = Path(__file__).with_name("v1")


def answer(call):
    if "Be brief." in (call.system or ""):
        return {"urgent": True} if len(call.messages) > 2 else "Not JSON, so it needs a repair."
    if call.prompt.startswith("Price") and len(call.messages) == 1:
        return Answer(tool_calls=[ToolCall("price", {"part": "bell"})])
    return Answer(f"Réponse {call.number}", reasoning="A thought.")


@pytest.mark.skipif(SAMPLES.with_name("v2").exists(), reason="it is made")
def test_make_v2(run_forge, fake_server, tmp_path, monkeypatch):
    """A run of the job moves every reply to its version 2 key, and leaves the output as it was."""
    for folder in ("job", "v1"):
        shutil.copytree(SAMPLES.with_name(folder), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("FORGE_STORE", "store")
    monkeypatch.setenv("URL", fake_server().url)
    assert "0 calls" in run_forge("run", "pipeline.yaml").stderr
    sample = SAMPLES.with_name("v2") / "store"
    sample.mkdir(parents=True)
    shutil.copy(tmp_path / "store/store.sqlite", sample)


@pytest.mark.skipif((SAMPLES.with_name("v2") / "store/chats.sqlite").exists(), reason="it is made")
def test_make_v2_chats(pipeline, fake_server, spawn_forge, wait_until, tmp_path):
    """The version 1 sample, and a second chat whose reply was under way when forge was killed."""
    shutil.copytree(SAMPLES / "store", tmp_path / ".forge")
    process = spawn_forge("chat", pipeline("", fake_server(Stall("Once"))), stdin=subprocess.PIPE)
    process.stdin.write("A story\n")
    process.stdin.flush()
    store = ChatStore(tmp_path / ".forge")
    wait_until(lambda: len(store.chats()) == 2 and "Once" in [each.content for each in store.messages(2)])
    process.kill()
    process.wait()
    store.chats()  # It empties the write-ahead log.
    shutil.copy(tmp_path / ".forge/chats.sqlite", SAMPLES.with_name("v2") / "store")


@pytest.mark.skipif(SAMPLES.with_name("v2").joinpath("store/runs").exists(), reason="it is made")
def test_make_v2_run_record(run_forge, fake_server, tmp_path, monkeypatch):
    for folder in ("job", "v1", "v2"):
        shutil.copytree(SAMPLES.with_name(folder), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("FORGE_STORE", "store")
    monkeypatch.setenv("URL", fake_server().url)
    run_forge("run", "pipeline.yaml", "--baseline", "output.jsonl")
    record = max((tmp_path / "store/runs").iterdir())
    sample = Path(shutil.copytree(record, SAMPLES.with_name("v2") / "store/runs" / record.name))
    for file in sample.glob("*.json"):
        file.write_bytes(file.read_bytes().replace(bytes(tmp_path), b"/job"))


@pytest.mark.skipif(SAMPLES.with_name("v2").joinpath("unfinished").exists(), reason="it is made")
def test_make_an_unfinished_download(hub, spawn_forge, wait_until, tmp_path):
    hub.files, hub.stall_at = {"tiny-Q4_K_M.gguf": gguf()}, 20
    hub.may_send.clear()
    process = spawn_forge("models", "pull", "hf:acme/tiny")
    wait_until(lambda: hub.sending.is_set() and list(tmp_path.glob("models/acme/tiny/*.incomplete")))
    process.send_signal(signal.SIGINT)
    process.wait()
    sample = SAMPLES.with_name("v2") / "unfinished"
    shutil.copytree(tmp_path / "models", sample, ignore=shutil.ignore_patterns(".*"))


@pytest.mark.skipif(SAMPLES.exists(), reason="it is made")
def test_make(fake_server, run_forge, spawn_forge, serve, hub, wait_until, tmp_path, monkeypatch):
    def forge(*args, **options):
        result = run_forge(*args, **options)
        assert result.exit_code == 0, result.stderr

    shutil.copytree(SAMPLES.with_name("job"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("URL", fake_server(answer).url)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    forge("run", "pipeline.yaml", "-o", "output.jsonl")
    (record,) = (tmp_path / ".forge/runs").iterdir()
    for shard in (1, 2):
        forge("run", "pipeline.yaml", "--shard", f"{shard}/2", "-o", f"shard-{shard}.jsonl")
    forge("chat", "pipeline.yaml", input="/remember units = metric @0.8\nHow high?\n")

    hub.files = {"tiny-Q4_K_M.gguf": gguf(), "mmproj-f16.gguf": gguf()}
    (tmp_path / "models").mkdir()
    forge("models", "folder", tmp_path / "models")
    forge("models", "pull", "hf:acme/tiny")
    settings = json.dumps({"ctx_size": 512, "gpu_layers": 3}).encode()
    url, headers = f"{serve('pipeline.yaml').url}/api/runtime/settings", {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, settings, headers, method="PUT")).close()

    provider = fake_server(kind="openai")
    provider.hold_batches = True
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, provider.url)
    waiting = spawn_forge("run", "batch.yaml", "--batch")
    wait_until(lambda: ("GET", "/v1/batches/batch_1") in provider.requests)
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait() == 130
    (tmp_path / "provider.json").write_text(json.dumps(vars(provider.batches[0])), "utf-8")

    kept = [
        "output.jsonl",
        "shard-*",
        "provider.json",
        ".forge/*.sqlite",
        ".forge/*.json",
        f".forge/runs/{record.name}/*",
    ]
    for pattern in (*kept, "config/forge/*.json", "models/acme/tiny/*.json", "models/acme/tiny/*.gguf"):
        for file in tmp_path.glob(pattern):
            # git ignores .forge, and this machine's paths have no place in the repository.
            sample = SAMPLES / file.relative_to(tmp_path).as_posix().replace(".forge", "store")
            sample.parent.mkdir(parents=True, exist_ok=True)
            content = file.read_bytes()
            sample.write_bytes(
                content.replace(bytes(tmp_path), b"/job") if file.suffix == ".json" else content
            )
