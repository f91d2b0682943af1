"""`forge models`, against a fake Hugging Face."""

import os
import random
import signal

import pytest
from filelock import FileLock
from runtime_fakes import gguf

CHUNK = 10 * 2**20
"""huggingface_hub writes this much at a time."""


@pytest.fixture
def models(run_forge, hub):
    return lambda *args: run_forge("models", *args)


def test_list_shows_each_whole_model_once(models, write):
    assert "There are no models" in models("list").stdout
    for name in ("a.gguf", "d/b-00001-of-00002.gguf", "d/b-00002-of-00002.gguf", "mmproj.gguf", "c.txt"):
        write(f"models/{name}", bytes(10**6))
    rows = [line.split() for line in models("list").stdout.splitlines()[2:]]
    assert [row[2:] for row in rows] == [["1", "MB", "a.gguf"], ["2", "MB", "d/b-00001-of-00002.gguf"]]


def test_list_says_what_kind_each_model_is(models, write):
    for name, content in {"a": gguf(), "b": gguf(pooling=1), "c": gguf(pooling=4), "d": gguf()[:30]}.items():
        write(f"models/{name}.gguf", content)
    rows = [line.split()[:2] for line in models("list").stdout.splitlines()[2:]]
    assert rows == [["a", "chat"], ["b", "embed"], ["c", "rerank"], ["d", "broken"]]


@pytest.mark.parametrize(
    ("part", "reference"),
    [("q/m.gguf", "hf:acme/tiny/q/m.gguf"), ("source/c/model.safetensors", "hf:acme/tiny")],
)
def test_a_part_with_no_plan_is_listed_and_can_be_deleted(models, write, part, reference):
    path = write(f"models/acme/tiny/{part}.0123456789ab.incomplete", bytes(2 * 10**6))
    assert models("list").stdout.splitlines()[-1].split() == [reference, "2", "MB"]
    with FileLock(write("models/acme/tiny/.lock", "")):
        assert "is being downloaded" in models("rm", reference).stderr
    assert models("rm", reference).exit_code == 0
    assert not path.exists()


def test_a_hub_that_cannot_be_reached_is_said_so_plainly(models, fake_server, monkeypatch):
    gone = fake_server()
    gone.stop()
    monkeypatch.setenv("HF_ENDPOINT", gone.url)
    assert "there is no connection to Hugging Face" in models("pull", "acme/tiny").stderr


@pytest.mark.parametrize(("memory", "layers"), [(24576, "32"), (1084, "16"), (512, "0")])
def test_list_suggests_layers_for_the_gpu(models, write, program, memory, layers):
    program("nvidia-smi", f"#!/bin/sh\necho 'Acme GPU, {memory}, 100'; echo 'Shared, [N/A], [N/A]'")
    os.truncate(write("models/a.gguf", gguf(31)), 100 * 2**20)
    *_, row, gpu = models("list").stdout.splitlines()
    assert row.split()[-1] == layers
    assert gpu.startswith("GPU: Acme GPU, ")


def test_search_asks_for_gguf_repositories(models, hub):
    hub.files = dict.fromkeys(["m-Q8_0.gguf", "README.md", "mmproj.gguf"], bytes(10**6))
    rows = [line.split() for line in models("search", "tiny", "--files").stdout.splitlines()[1:]]
    assert rows == [
        ["hf:acme/tiny", "chat", "2", "MB", "1,234", "gated"],
        ["hf:acme/tiny/m-Q8_0.gguf", "2", "MB"],
    ]
    assert (hub.query["filter"], hub.query["sort"]) == (["gguf"], ["downloads"])
    hub.status = 403
    assert "search results: Hugging Face refused the request (HTTP 403)" in models("search", "tiny").stderr


def test_rm_takes_a_download_with_its_projector_once_nothing_else_uses_it(models, hub, tmp_path):
    hub.files = {"m-Q4_0.gguf": b"4", "m-Q8_0.gguf": b"8", "mmproj-F16.gguf": b"p"}
    models("pull", "acme/tiny")
    models("pull", "hf:acme/tiny/m-Q8_0.gguf")
    folder = tmp_path / "models/acme/tiny"
    models("rm", "hf:acme/tiny")
    assert sorted(path.name for path in folder.glob("*.gguf")) == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    models("rm", "m-Q8_0")
    assert not list(folder.glob("[!.]*"))


def test_rm_deletes_only_gguf_files_inside_the_folder(models, write, tmp_path):
    outside, notes = write("outside/x.gguf", gguf()), write("models/notes.txt", "mine")
    (tmp_path / "models/link.gguf").symlink_to(outside)
    (tmp_path / "models/linked").symlink_to(outside.parent)
    twins = [write(f"models/{folder}/twin.gguf", gguf()) for folder in "ab"]
    for name in ("../outside/x.gguf", str(outside), "link.gguf", "linked/x.gguf", "notes.txt", "a", "twin"):
        assert models("rm", name).exit_code == 2
    assert all(path.exists() for path in (outside, notes, *twins))


@pytest.mark.parametrize("trouble", [None, "no ranges", "damage"])
def test_a_cancelled_pull_resumes_and_is_verified(models, hub, spawn_forge, wait_until, tmp_path, trouble):
    content = random.Random(0).randbytes(CHUNK + 5000)
    hub.files, hub.stall_at, hub.takes_ranges = {"m.gguf": content}, CHUNK + 10, trouble != "no ranges"
    hub.may_send.clear()
    pulling = spawn_forge("models", "pull", "hf:acme/tiny")
    wait_until(lambda: [path for path in tmp_path.rglob("*.incomplete") if path.stat().st_size == CHUNK])
    pulling.send_signal(signal.SIGINT)
    assert pulling.wait(60) == 130
    hub.may_send.set()
    target = tmp_path / "models/acme/tiny/m.gguf"
    if trouble == "damage":
        next(tmp_path.rglob("*.incomplete")).write_bytes(bytes(CHUNK))
        assert "did not match" in models("pull", "hf:acme/tiny").stderr
        assert not target.exists()
    assert models("pull", "hf:acme/tiny").exit_code == 0
    assert hub.starts[:2] == [0, CHUNK]
    assert target.read_bytes() == content


def test_a_repository_cannot_write_outside_its_folder(models, hub, tmp_path):
    hub.files = {"../../../m.gguf": b"x"}
    assert "outside itself" in models("pull", "hf:acme/tiny").stderr
    assert not list(tmp_path.rglob("m.gguf*"))


def test_a_huge_timeout_does_not_stop_a_download(models, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(10**9))
    hub.files = {"m.gguf": gguf()}
    assert models("pull", "acme/tiny").exit_code == 0


def test_the_folder_is_saved(models, write, tmp_path, monkeypatch):
    monkeypatch.delenv("FORGE_MODELS")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    write("mine/kept.gguf", gguf())
    models("folder", "mine")
    assert "kept.gguf" in models("list").stdout
    write("config/forge/models.json", '{"version": 2}')
    assert "reads version 1" in models("list").stderr
