"""The console's shell and its Chat page, in Chromium."""

import asyncio
import json
import re
import threading

import pytest
from playwright.sync_api import expect

from forge.testing import Answer, Failure, Stall, Usage

expect.set_options(timeout=30_000)

PLAN = {
    "title": "Tides",
    "overview": "Find, then write.",
    "steps": [
        {"title": "Find", "specialist": "analyst", "sub_steps": ["Look"]},
        {"title": "Write", "specialist": "writer", "sub_steps": ["Draft"]},
    ],
}


@pytest.fixture
def console(browser_page, serve, pipeline):
    def console(server, env=None):
        browser_page.server = serve(pipeline("", server), env=env)
        browser_page.goto(browser_page.server.url)
        if not env:
            expect(browser_page.get_by_label("Model")).to_contain_text("Default: fake")
        return browser_page

    return console


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    expect(button(page, "Send")).to_be_visible()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.get_by_role("article", name="Reply").last


def test_a_reply_is_shown_and_kept_until_its_chat_is_deleted(console, fake_server):
    answer = Answer("It is **Paris**.", reasoning="France has one capital", usage=Usage(12, 7))
    server = fake_server(answer, models=["fake", "large"])
    page = console(server)
    page.get_by_label("Model").select_option("large")
    page.get_by_label("Preset").select_option("precise")
    reply = say(page, "Capital of France?")
    expect(reply.locator("footer")).to_contain_text(re.compile(r"large12 tokens in7 tokens out.* tokens/s"))
    expect(reply.locator("strong")).to_have_text("Paris")
    assert (server.calls[0].model, server.calls[0].body["temperature"]) == ("large", 0.1)
    expect(reply.get_by_text("France has one capital")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("France has one capital")).to_be_visible()

    button(page, "Rename Capital of France?").click()
    page.keyboard.type("Geography\n")
    expect(page.get_by_role("link", name="Geography")).to_be_focused()
    page.reload()
    expect(page.locator("h1")).to_have_text("Geography")
    expect(reply.locator("strong")).to_have_text("Paris")
    expect(page.get_by_label("Model")).to_have_value("large")

    button(page, "Delete Geography").click()
    button(page, "Delete").click()
    expect(page.get_by_text("Your chats will be kept here")).to_be_visible()
    expect(page.get_by_role("article")).to_have_count(0)


def test_a_reply_goes_on_behind_other_pages_until_it_is_stopped(console, fake_server, wait_until):
    server = fake_server(Stall("Once upon"))
    page = console(server)
    reply = say(page, "A story")
    expect(reply).to_contain_text("Once upon")
    page.get_by_role("link", name="Runs").click()
    expect(page).to_have_title("Runs · forge")
    page.go_back()
    expect(button(page, "Stop")).to_be_visible()
    assert server.in_flight == 1
    page.keyboard.press("Escape")
    expect(reply).to_contain_text(re.compile(r"Once upon\s*Stopped"))
    wait_until(lambda: server.calls[0].disconnected)


def test_failures_are_named_and_an_unsent_message_is_given_back(console, fake_server):
    page = console(fake_server([Failure(400, "no such knob"), Stall("Half")]))
    expect(say(page, "One").get_by_role("alert")).to_contain_text("no such knob")
    reply = say(page, "Two")
    expect(reply).to_contain_text("Half")
    page.server.kill()
    expect(reply.get_by_role("alert")).to_contain_text("No connection")
    say(page, "Three")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Three")
    expect(page.get_by_role("article", name="You")).to_have_text(["One", "Two"])


def test_the_default_model_fails_over_as_the_file_says(browser_page, serve, pipeline, fake_server):
    first, second = fake_server(Failure(500)), fake_server("From the spare", models=["spare"])
    endpoints = {
        "first": {"url": first.url, "model": "fake", "priority": 1, "retries": 0},
        "second": {"url": second.url, "model": "spare", "priority": 2},
    }
    browser_page.goto(serve(pipeline(f"endpoints: {json.dumps(endpoints)}")).url)
    expect(browser_page.get_by_label("Model")).to_contain_text("Default: fake")
    expect(say(browser_page, "Hi").locator("footer")).to_contain_text("spare")
    assert first.calls


def test_a_models_text_is_never_script_or_a_request(console, fake_server):
    other = fake_server()
    markup = (
        f'<script>window.ran = 1</script><img src="{other.url}/a" onerror="window.ran = 1">'
        f'<iframe src="{other.url}/b"></iframe><link rel="stylesheet" href="{other.url}/c">'
        '<a href="javascript:window.ran = 1" onclick="window.ran = 1">x</a>'
    )
    text = f"{markup}\n\n![picture]({other.url}/d) [link](javascript:window.ran=1)"
    page = console(fake_server([Answer(text, reasoning=markup), Failure(400, markup)]))
    expect(say(page, markup).locator("footer")).to_contain_text("tokens out")
    expect(say(page, "Again").get_by_role("alert")).to_contain_text("<script>")
    active = page.locator(
        "main :is(script, img, iframe, link, [onclick], [href^=javascript]):not(.welcome *)"
    )
    expect(active).to_have_count(0)
    page.reload()
    expect(page.locator(".prose").first).to_contain_text("<script>window.ran = 1</script>")
    expect(active).to_have_count(0)

    # The page holds even if the server's HTML does not.
    def spoil(route):
        kept = route.fetch().json()
        kept["messages"][1]["html"] = f"<p>spoilt</p>{markup}"
        route.fulfill(json=kept)

    assert not page.errors
    page.route("**/api/chats/*", spoil)
    page.reload()
    expect(page.get_by_text("spoilt")).to_be_visible()
    expect(active).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert not other.requests
    # Chromium reports a handler when it parses one, even in a template, where none can run.
    page.errors[:] = [each for each in page.errors if "inline event handler" not in str(each)]


def test_the_key_is_asked_for_until_it_is_right(console, fake_server):
    page = console(fake_server("Hello"), env={"FORGE_API_KEY": "open-sesame-0123456789"})
    page.get_by_label("Key", exact=True).fill("wrong")
    button(page, "Unlock").click()
    expect(page.get_by_text("The server refused that key")).to_be_visible()
    page.get_by_label("Key", exact=True).fill("open-sesame-0123456789")
    button(page, "Unlock").click()
    expect(page.get_by_label("Model")).to_contain_text("Default: fake")
    expect(say(page, "Hi")).to_contain_text("Hello")
    page.reload()
    expect(page.get_by_role("article", name="Reply")).to_contain_text("Hello")


def test_memories_are_added_edited_and_forgotten(console, fake_server):
    server = fake_server("Noted")
    page = console(server)
    button(page, "Memories").click()
    for count, (key, value) in enumerate([("city", "Oslo"), ("pet", "a newt")], 1):
        page.get_by_label("Key").last.fill(key)
        page.keyboard.press("Tab")
        page.keyboard.type(f"{value}\n")
        expect(button(page, "Forget")).to_have_count(count)
    page.get_by_label("Value").first.fill("Bergen")
    button(page, "Save").first.click()
    expect(button(page, "Save").first).to_be_disabled()
    button(page, "Forget").last.click()
    expect(button(page, "Forget")).to_have_count(1)
    button(page, "Close").click()
    expect(say(page, "Hi")).to_contain_text("Noted")
    assert re.findall("Oslo|Bergen|newt", server.calls[0].system) == ["Bergen"]


def test_an_agents_plan_is_shown_while_it_runs(console, fake_server):
    seen = threading.Event()
    passed = {"reason": "Done.", "verdict": "completed"}
    answers = [json.dumps(each) for each in (PLAN, "Facts", passed, "A draft", passed, "The moon")]

    async def script(call):
        if call.number == 4:
            await asyncio.to_thread(seen.wait, 60)
        return answers[call.number - 1]

    page = console(fake_server(script))
    page.get_by_label("Agent").check()
    reply = say(page, "Explain tides")
    first, second = (reply.get_by_role("listitem").nth(index) for index in (0, 1))
    expect(second.get_by_role("img", name="running")).to_be_visible()
    expect(second).to_contain_text("writer")
    expect(first.get_by_role("img", name="completed")).to_be_visible()
    expect(first).to_contain_text("Facts")
    seen.set()
    expect(reply).to_contain_text("The moon")
    page.reload()
    expect(reply).to_contain_text(re.compile("2 of 2 done.*Facts.*A draft.*The moon", re.DOTALL))


def test_a_narrow_screen_holds_wide_text_and_reaches_the_list(console, fake_server):
    wide = "w" * 300
    page = console(fake_server(f"{wide}\n\n```\n{wide}\n```\n\n| {wide} |\n|---|\n| 1 |"))
    page.set_viewport_size({"width": 340, "height": 640})
    expect(say(page, wide).locator("table")).to_be_visible()
    for pane in ("html", "main", ".transcript"):
        assert page.locator(pane).evaluate("pane => pane.scrollWidth <= pane.clientWidth"), pane
    expect(button(page, "New chat")).to_be_hidden()
    button(page, "Chats").click()
    button(page, "New chat").click()
    expect(page.get_by_role("article")).to_have_count(0)
    expect(button(page, "New chat")).to_be_hidden()


def test_only_the_consoles_own_files_are_served(console, fake_server):
    page = console(fake_server())
    assert "default-src 'self'" in page.request.get(page.url).headers["content-security-policy"]
    for name in ("__init__.py", "..%2F__init__.py", "report.css"):
        assert page.request.get(f"{page.server.url}/static/{name}").status == 404
