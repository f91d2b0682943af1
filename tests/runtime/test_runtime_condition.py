"""The Models page's API and `/health` say how things are now, and keep apart what differs."""

import asyncio
import json
import sys
import time

import pytest
from runtime_fakes import gguf

from forge.testing import Failure

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake llama-server is a Unix script")


def shown(api):
    """`/health`, the first endpoint's health, and every error that its card shows."""
    card = api("GET /api/endpoints")["endpoints"][0]
    errors = [card["fault"], *(model["cause"] for model in card["models"])]
    return api("GET /health")["status"], card["health"], [each for each in errors if each]


def test_a_models_failures_end_with_it(console, llama):
    api = console()
    api("POST /api/runtime/swap", model="a.gguf")
    assert api.ask("a") == "a.gguf"
    api("POST /api/runtime/stop")
    for _ in range(2):
        api.ask("a", 502)
    assert shown(api) == ("ok", "stopped", [])
    for name in "ba":
        api("POST /api/runtime/swap", model=f"{name}.gguf")
        api.until(status="ready", last_error=None)
        assert shown(api) == ("ok", "ready", [])
        assert [each["name"] for each in api("GET /api/endpoints")["endpoints"][0]["models"]] == [name]


def test_a_broken_file_is_named_and_no_other_is_blamed(console, llama, write):
    write("models/page.gguf", "<html>")
    write("models/damaged.gguf", gguf())
    api = console()
    api("POST /api/runtime/swap", model="a.gguf")
    assert api.ask("a") == "a.gguf"
    refusal = api("POST /api/runtime/swap", 400, model="page.gguf")["error"]["message"]
    assert refusal.endswith("page.gguf is not a GGUF file")
    assert (api.ask("a"), shown(api)) == ("a.gguf", ("ok", "ready", []))

    api("POST /api/runtime/swap", model="damaged.gguf")
    error = api.until(status="error", name="damaged")["last_error"]
    assert "damaged.gguf: error loading model" in error
    assert shown(api) == ("degraded", "error", [error])
    api("POST /api/runtime/swap", model="a.gguf")
    api.until(status="ready", last_error=None)
    assert shown(api) == ("ok", "ready", [])


def test_an_error_goes_when_the_same_model_starts_or_its_file_is_back(console, llama, tmp_path):
    (llama / "fail").write_text("out of memory")
    api = console()
    api("POST /api/runtime/swap", model="a.gguf")
    assert "out of memory" in api.until(status="error")["last_error"]
    (llama / "fail").unlink()
    api("POST /api/runtime/start")
    api.until(status="ready", last_error=None)

    api.process.kill()
    away = (tmp_path / "models/a.gguf").rename(tmp_path / "a.gguf")
    api = console()
    assert "has no model 'a.gguf'" in api.until(status="error")["last_error"]
    away.rename(tmp_path / "models/a.gguf")
    api.until(status="stopped", name="a", last_error=None)


@pytest.mark.parametrize("failure", [None, Failure(500)], ids=["down", "failing calls"])
def test_a_server_that_recovers_is_well_with_no_call(console, pipeline, fake_server, wait_until, failure):
    server = fake_server("Hello")
    api = console(pipeline("", server, retries=0))
    assert api.ask("fake") == "Hello"
    server.script = failure
    if failure is None:
        server.stop()
    for _ in range(3):
        api.ask("fake", 502)
    status, _, errors = shown(api)
    assert status == "degraded"
    assert errors
    server.script, calls = "Hello", len(server.calls)
    server.start()
    wait_until(lambda: time.sleep(0.2) or shown(api) == ("ok", "up", []))
    assert len(server.calls) == calls


@pytest.mark.parametrize("kind", ["generic", "llama-server", "ollama"])
def test_a_remote_server_that_holds_another_model_is_not_ready(console, hub, fake_server, kind):
    remote, api = fake_server(kind=kind, models=["other"]), console()
    api("PUT /api/runtime/settings", mode="remote", address=remote.url, model="wanted")
    error = api.until(status="error")["last_error"]
    assert error.startswith("the server does not list 'wanted'; it has: other")
    assert shown(api) == ("degraded", "failing", [error])
    api("PUT /api/runtime/settings", model="other")
    api.until(status="ready", last_error=None)


def test_a_remote_server_that_hangs_holds_up_nothing(console, llama, fake_server):
    paths = ("/v1/models", "/models", "/props", "/api/v1/models", "/api/v0/models", "/api/tags")
    remote = fake_server(routes={f"GET {path}": lambda _: asyncio.sleep(100) for path in paths})
    api = console()
    # Its time runs out only after 10 seconds, and then it would be an error.
    assert (
        api("PUT /api/runtime/settings", mode="remote", address=remote.url, model="m")["status"] == "checking"
    )
    assert api("GET /api/endpoints")["endpoints"][0]["health"] == "checking"
    assert api("GET /api/runtime")["status"] == "checking"
    assert api("GET /health")["status"] == "degraded"
    api("POST /api/runtime/swap", model="a.gguf")
    assert api.ask("a") == "a.gguf"


def test_each_mode_keeps_its_own_model(console, llama, fake_server):
    api = console()
    api("PUT /api/runtime/settings", model="a.gguf")
    api("PUT /api/runtime/settings", mode="remote", address=fake_server().url, model="fake")
    api.process.kill()
    api = console()
    assert api("PUT /api/runtime/settings", mode="local")["name"] == "a"
    assert api("POST /api/runtime/swap", model="b.gguf")["models"] == {"local": "b.gguf", "remote": "fake"}
    api("POST /api/runtime/stop")
    assert api("PUT /api/runtime/settings", mode="remote")["name"] == "fake"
    api("POST /api/library/remove", model="b.gguf")
    assert api("PUT /api/runtime/settings", mode="local")["models"] == {"local": None, "remote": "fake"}


def test_a_cancelled_download_is_still_there_after_a_restart(console, hub, wait_until, tmp_path):
    def downloads():
        return [
            (each["model"], each["state"], each["done_bytes"], each["total_bytes"])
            for each in api("GET /api/library")["downloads"]
        ]

    def begin_and_cancel():
        hub.sending.clear()
        api("POST /api/library/pull", model="hf:acme/tiny")
        assert hub.sending.wait(60)
        api("POST /api/library/cancel", model="hf:acme/tiny")

    first, second = "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"
    hub.files = {first: gguf(), second: bytes(100), "mmproj.gguf": bytes(10)}
    folder, have = tmp_path / "models/acme/tiny", len(gguf())
    folder.mkdir(parents=True)
    (folder / first).write_bytes(gguf())
    hub.may_send.clear()
    api = console()
    begin_and_cancel()
    api.process.kill()
    api = console()
    assert downloads() == [("hf:acme/tiny", "cancelled", have, have + 110)]
    assert api("GET /api/library")["models"] == []
    assert api("POST /api/library/discard", model="hf:acme/tiny")["downloads"] == []
    assert not list(folder.glob("[!.]*"))

    begin_and_cancel()
    hub.may_send.set()
    api("POST /api/library/pull", model="hf:acme/tiny")
    wait_until(lambda: downloads()[0][1] == "done")
    assert not [*folder.glob("*.download.json"), *folder.glob("*.incomplete")]
    assert api("POST /api/library/remove", model="hf:acme/tiny")["downloads"] == []


def test_deleting_a_download_spares_what_a_model_needs(console, hub, write, tmp_path):
    folder = "models/acme/tiny"
    receipt = {"revision": "c", "listing": [], "model": "a.gguf", "projector": "mmproj.gguf"}
    write(f"{folder}/default.receipt.json", json.dumps(receipt))
    kept = [write(f"{folder}/a.gguf", gguf()), write(f"{folder}/mmproj.gguf", "p"), write("outside.txt", "x")]
    sizes = {"b.gguf": 9, "mmproj.gguf": 1, "../../../outside.txt": 1}
    write(f"{folder}/b.gguf.download.json", json.dumps({"sizes": sizes}))
    part = write(f"{folder}/b.gguf.0123456789ab.incomplete", "GG")
    api = console()
    api("POST /api/library/discard", 400, model="hf:acme/tiny")
    api("POST /api/library/discard", model="hf:acme/tiny/b.gguf")
    assert [path.exists() for path in (part, *kept)] == [False, True, True, True]


@pytest.mark.parametrize("is_pulled", [True, False], ids=["pulled", "put there"])
def test_a_later_download_renames_no_model(run_forge, console, llama, hub, write, is_pulled):
    hub.files = {"m-Q4_K_M.gguf": gguf(), "m-Q8_0.gguf": gguf()}
    if is_pulled:
        run_forge("models", "pull", "hf:acme/tiny/m-Q4_K_M.gguf")
    else:
        write("models/acme/tiny/m-Q4_K_M.gguf", gguf())
    api = console()
    assert api("POST /api/runtime/swap", model="acme/tiny/m-Q4_K_M.gguf")["name"] == "m-Q4_K_M"
    for reference in ("hf:acme/tiny", "hf:acme/tiny/m-Q8_0.gguf"):
        run_forge("models", "pull", reference)
    assert [each["name"] for each in api("GET /api/library")["models"]] == ["a", "m-Q4_K_M", "m-Q8_0", "b"]
    assert api("PUT /api/runtime/settings", ctx_size=512)["name"] == "m-Q4_K_M"


@pytest.mark.parametrize(("pooling", "kind"), [(1, "embed"), (4, "rerank")])
def test_a_model_that_cannot_chat_is_never_offered_or_asked(console, llama, write, pooling, kind):
    write("models/vectors.gguf", gguf(pooling=pooling))
    api = console()
    assert api("POST /api/runtime/swap", model="vectors.gguf")["kind"] == kind
    assert [each["kind"] for each in api("GET /api/library")["models"]] == ["chat", "chat", kind]
    choices = api("GET /api/choices")
    assert (choices["models"], choices["default_model"]) == ([], None)
    assert f"vectors is a model that {kind}s, so it cannot chat" in api.ask("vectors", 404)
    assert not (llama / "asked").exists()

    both = {name: {"runtime": {"model": f"models/{name}.gguf"}} for name in ("vectors", "a")}
    api = console(write("p.yaml", json.dumps({"endpoints": both})))
    choices = api("GET /api/choices")
    assert (choices["models"], choices["default_model"]) == (["a"], "a")
    chat = api("POST /api/chats", 201)["id"]
    assert "a.gguf" in json.dumps(api(f"POST /api/chats/{chat}/messages", content="Hello"))


def test_a_model_that_ollama_lists_for_embedding_is_not_offered(console, pipeline, fake_server):
    def entry(name, able):
        return {"name": name, "model": name, "capabilities": [able], "details": {"context_length": 512}}

    listing = {"models": [entry("fake", "completion"), entry("nomic", "embedding")]}
    api = console(pipeline("", fake_server(kind="ollama", routes={"GET /api/tags": listing})))
    assert api("GET /api/choices")["models"] == ["fake"]
    assert "nomic" in [each["id"] for each in api("GET /v1/models")["data"]]
