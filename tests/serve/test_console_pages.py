"""The console's Runs and Models pages, in Chromium."""

import json
import re
import socket
import sys
import urllib.request
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from runtime_fakes import gguf

from forge.testing import Failure, Stall

expect.set_options(timeout=30_000)

MARKUP = "<img src=x id=planted>"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("FORGE_MODELS", str(tmp_path / "models"))
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


def endpoints(gateway):
    with urllib.request.urlopen(f"{gateway.url}/api/endpoints") as response:
        return {each["id"]: each for each in json.load(response)["endpoints"]}


def begin_chat(gateway, model):
    address, body = urlsplit(gateway.url), {"model": model, "messages": [{"role": "user", "content": "hi"}]}
    connection, text = socket.create_connection((address.hostname, address.port)), json.dumps(body)
    head = f"Host: {address.netloc}\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
    connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())
    return connection


def test_a_run_opens_behind_a_key(fake_server, pipeline, spawn_forge, serve, browser_page):
    server = fake_server(lambda call: Failure(400, MARKUP) if call.prompt == "bad" else MARKUP)
    file = pipeline("input: [{t: good}, {t: bad}]\nsteps: {reply: {prompt: '{{ t }}'}}", server)
    name = file.rename(file.with_name("run.yaml" if sys.platform == "win32" else f"{MARKUP}.yaml")).name
    page, gateway = browser_page, serve(name, env={"FORGE_API_KEY": "the-gateway-key"})
    page.goto(f"{gateway.url}/#/runs")
    page.get_by_label("Key", exact=True).fill("the-gateway-key")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No runs yet")).to_be_visible()

    search = page.get_by_label("Filter runs")
    search.fill("failed")
    assert spawn_forge("run", name).wait() == 3
    link = page.get_by_role("link", name=name)
    expect(link).to_be_visible()
    expect(search).to_be_focused()
    assert page.locator("#planted").count() == 0
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")

    expect(page.get_by_role("heading", level=1)).to_have_text("Failed")
    expect(page.locator("#failures")).to_contain_text(MARKUP)
    page.locator("#failures a").click()
    expect(page.locator("#count")).to_have_text("1 row")
    assert page.locator("#planted").count() == 0
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert "Failures by cause" in download.value.path().read_text()
    assert re.search(r"(planted.|run)-\d{4}-\d\d-\d\d-\d{4}\.html$", download.value.suggested_filename)
    page.get_by_role("link", name="All runs").click()
    expect(link).to_be_focused()
    expect(search).to_have_value("failed")


def test_endpoints_show_queue_breaker_and_faults_but_no_key(fake_server, pipeline, serve, browser_page):
    busy, broken = fake_server(Stall("")), fake_server(Failure(402, MARKUP), models=["other"])
    locked = fake_server(api_key="right")
    declared = {
        "busy": {"url": busy.url, "models": ["fake"], "max_concurrent": 1},
        MARKUP: {"url": broken.url, "models": ["other"]},
        "locked": {"url": f"{locked.url}?token=hidden-query", "models": ["m"], "api_key_env": "MY_KEY"},
    }
    pipeline(f"endpoints: {json.dumps(declared)}")
    page, gateway = browser_page, serve("pipeline.yaml", env={"MY_KEY": "hidden-key-0123"})
    with begin_chat(gateway, "fake"), begin_chat(gateway, "fake"), begin_chat(gateway, "other"):
        page.goto(f"{gateway.url}/#/models")
        first, second, third = (page.locator(".endpoint").nth(place) for place in range(3))
        expect(first.locator("dd")).to_have_text(["1 of 1", "1", "0"])
        expect(second.locator("header .badge")).to_have_text("failing")
        expect(second.locator(".breakers")).to_contain_text(MARKUP)
        expect(third.locator("header .badge")).to_have_text("key refused")
    expect(first.locator("dd")).to_have_text(["0 of 1", "0", "0"])
    assert page.locator("#planted").count() == 0
    assert "hidden-" not in json.dumps(endpoints(gateway))


def test_a_server_that_dies_unused_stops_showing_as_up(fake_server, pipeline, serve, wait_until):
    server = fake_server()
    pipeline("", server)
    gateway = serve("pipeline.yaml")
    wait_until(lambda: endpoints(gateway)["main"]["health"] == "up")
    server.stop()
    wait_until(lambda: endpoints(gateway)["main"]["health"] == "down")


def test_polling_leaves_typing_alone_and_settings_are_saved(fake_server, pipeline, serve, browser_page):
    remote = fake_server(models=["far"])
    pipeline("", fake_server())
    page = browser_page
    page.goto(f"{serve('pipeline.yaml').url}/#/models")
    page.get_by_label("Runs on").select_option("remote")
    page.get_by_label("Model on that server").fill("far")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("needs an address")

    address = page.get_by_label("Address")
    address.fill(remote.url)
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith("/api/runtime"))
    expect(address).to_be_focused()
    expect(address).to_have_value(remote.url)
    page.keyboard.press("Enter")
    expect(page.locator(".runtime .badge")).to_have_text("ready")
    page.reload()
    expect(address).to_have_value(remote.url)
    page.get_by_label("Runs on").select_option("local")
    expect(page.get_by_label("Model", exact=True)).to_have_value("")
    page.get_by_role("button", name="Save settings").click()
    expect(page.get_by_text("No model chosen")).to_be_visible()
    page.get_by_label("Runs on").select_option("remote")
    expect(page.get_by_label("Model on that server")).to_have_value("far")

    pipeline(f"{json.dumps(MARKUP)}: 1", remote)
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile(f"last good settings still serve.*{MARKUP}", re.S)
    )
    assert page.locator("#planted").count() == 0
    pipeline("", remote)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")


@pytest.mark.skipif(sys.platform == "win32", reason="its file names cannot hold markup")
def test_a_model_is_removed_only_once_that_is_confirmed(fake_server, pipeline, serve, browser_page, models):
    file = models / f"{MARKUP}.gguf"
    file.write_bytes(b"GGUF")
    pipeline("", fake_server())
    page = browser_page
    page.goto(f"{serve('pipeline.yaml').url}/#/models")
    remove, dialog = page.get_by_role("button", name=f"Remove {MARKUP}"), page.get_by_role("dialog")
    remove.click()
    expect(dialog).to_contain_text(file.name)
    assert page.locator("#planted").count() == 0
    page.keyboard.press("Escape")
    expect(remove).to_be_focused()
    assert file.exists()
    remove.click()
    dialog.get_by_role("button", name="Remove").click()
    expect(page.get_by_text("No local models")).to_be_visible()
    assert not file.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="the fake llama-server is a Unix script")
def test_a_download_leads_from_search_to_a_first_chat_by_keyboard(hub, llama, write, serve, browser_page):
    write("models/vectors.gguf", gguf(pooling=1))
    hub.files = {"m.gguf": gguf()}
    hub.may_send.clear()
    page = browser_page
    page.goto(f"{serve().url}/#/models")
    page.get_by_label("Search Hugging Face").fill("tiny")
    page.keyboard.press("Enter")
    expect(page.get_by_label("File of acme/tiny")).to_contain_text("kB · m.gguf")
    page.get_by_role("button", name="Download acme/tiny").press("Enter")
    expect(page.get_by_role("progressbar")).to_have_attribute("max", str(len(gguf())))
    page.get_by_role("button", name="Cancel hf:acme/tiny").press("Enter")
    expect(page.get_by_role("button", name="Resume hf:acme/tiny")).to_be_focused()
    hub.may_send.set()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Use tiny")).to_be_visible()

    chat = page.get_by_role("link", name="Chat with it")
    page.get_by_role("button", name="Use vectors").press("Enter")
    expect(page.locator(".runtime")).to_contain_text(re.compile("Embedding.*It cannot chat"))
    expect(chat).to_have_count(0)
    page.get_by_role("button", name="Remove vectors").press("Enter")
    page.get_by_role("dialog").get_by_role("button", name="Remove").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("vectors is in use")
    page.get_by_role("button", name="Start hf:acme/tiny").press("Enter")
    expect(chat).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    chat.press("Enter")
    expect(page.get_by_label("Model", exact=True)).to_have_value("tiny")
    page.get_by_label("Message", exact=True).fill("Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="Transcript")).to_contain_text("m.gguf")


@pytest.mark.skipif(sys.platform == "win32", reason="the fake programs are Unix scripts")
def test_looking_starts_no_embedded_server_but_start_does(program, write, pipeline, serve, browser_page):
    program("nvidia-smi", "#!/bin/sh\necho 'Big GPU, 24000, 20000'")
    llama = program("llama-server", f'#!/bin/sh\ntouch "$0.ran"\necho "{MARKUP}" >&2\nexit 1')
    write("models/a.gguf", gguf(layers=31))
    pipeline("endpoints: {mine: {runtime: {model: models/a.gguf}}}")
    page = browser_page
    page.goto(f"{serve('pipeline.yaml').url}/#/models")
    expect(page.locator(".endpoint header .badge")).to_have_text("stopped")
    page.get_by_role("button", name="Use 32 layers").click()
    expect(page.get_by_label("GPU layers")).to_have_value("32")
    assert not llama.with_suffix(".ran").exists()

    page.get_by_role("button", name="Start").click()
    expect(page.locator(".runtime .log")).to_contain_text(MARKUP)
    assert llama.with_suffix(".ran").exists()
    assert page.locator("#planted").count() == 0
