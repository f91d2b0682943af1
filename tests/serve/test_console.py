"""The console's shell and its Chat page, in Chromium."""

import asyncio
import json
import re
import threading
from urllib.parse import urlsplit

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


def test_failures_are_named_and_go_with_their_fault(console, fake_server, serve):
    page = console(fake_server([Failure(400, "no such knob"), Stall("Half")]))
    expect(say(page, "One").get_by_role("alert")).to_contain_text("no such knob")
    reply = say(page, "Two")
    expect(reply).to_contain_text("Half")
    page.server.kill()
    expect(reply.get_by_role("alert")).to_contain_text("No connection")
    say(page, "Three")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Three")
    expect(page.get_by_role("article", name="You")).to_have_text(["One", "Two"])
    serve("pipeline.yaml", "--port", urlsplit(page.url).port)
    expect(reply).to_contain_text("Interrupted")
    expect(page.get_by_text("No connection")).to_have_count(0)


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
    page.set_viewport_size({"width": 340, "height": 640})
    button(page, "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("This server needs a key. Choose")
    expect(button(page, "Enter key")).to_be_in_viewport(ratio=1)
    button(page, "Enter key").click()
    button(page, "Unlock").click()
    expect(page.get_by_role("alert")).to_have_text("The key cannot be blank.")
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
    for key, value in [("job", "smith"), ("city", "Rome")]:
        page.get_by_label("Key").last.fill(key)
        page.get_by_label("Value").last.fill(value)
        button(page, "Add").dblclick(delay=80)
        expect(button(page, "Forget")).to_have_count(2)
    expect(page.get_by_role("dialog", name="Replace this memory?")).to_contain_text("already holds 'Bergen'")
    button(page, "Cancel").click()
    page.get_by_label("Key").last.fill("trip")
    page.get_by_label("Value").nth(1).fill("baker")
    page.set_viewport_size({"width": 340, "height": 640})
    expect(page.get_by_text("Key", exact=True).last).to_have_css("opacity", "1")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(say(page, "Hi")).to_contain_text("Noted")
    assert re.findall(r"- (\w+: \w+)", server.calls[0].system) == ["city: Bergen", "job: baker", "trip: Rome"]


def test_an_agents_plan_is_shown_while_it_runs(console, fake_server):
    seen = threading.Event()
    passed = {"verdict": "completed"}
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


def box(page):
    return page.get_by_label("Message", exact=True)


def test_picks_and_drafts_belong_to_their_chat(console, fake_server):
    server = fake_server("ok", models=["fake", "large"])
    page = console(server)
    box(page).fill("First")
    button(page, "Send").dblclick()
    expect(page.get_by_role("article", name="Reply")).to_contain_text("tokens out")
    page.get_by_label("Model").select_option("large")
    page.get_by_label("Preset").select_option("precise")
    box(page).fill("A draft")
    button(page, "New chat").click()
    expect(box(page)).to_have_value("")
    expect(page.get_by_label("Model")).to_have_value("")
    page.get_by_role("link", name="First").click()
    for name in ("Models", "Chat"):
        page.get_by_role("link", name=name, exact=True).click()
        expect(page).to_have_title(f"{name} · forge")
    expect(box(page)).to_have_value("A draft")
    page.reload()
    button(page, "Send").click()
    expect(page.get_by_text("tokens out")).to_have_count(2)
    assert [(call.model, call.body.get("temperature")) for call in server.calls] == [
        ("fake", None),
        ("large", 0.1),
    ]
    page.get_by_label("Agent").check()
    page.evaluate("sessionStorage.clear()")
    page.wait_for_function("async () => (await (await fetch('/api/chats')).json())[0].agent")
    page.reload()
    expect(page.get_by_label("Agent")).to_be_checked()


def test_a_message_is_retried_edited_and_removed(console, fake_server):
    page = console(fake_server([Failure(400, "no"), "A", "B", "C", "D"]))
    turns = page.locator(".user > p, .prose")
    expect(say(page, "One")).to_contain_text("Left out of what the model sees")
    button(page, "Retry").click()
    expect(turns).to_have_text(["One", "A"])
    say(page, "Two")
    expect(turns).to_have_text(["One", "A", "Two", "B"])
    button(page, "Edit message").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("your later message and its reply removed")
    page.get_by_label("Your message").fill("Uno")
    button(page, "Send again").click()
    expect(turns).to_have_text(["Uno", "C"])
    say(page, "Dos")
    button(page, "Remove message").first.click()
    button(page, "Remove").click()
    expect(turns).to_have_text(["Dos", "D"])

    button(page, "Rename Dos").click()
    page.keyboard.type(" \n")
    expect(page.get_by_role("alert")).to_have_text("A title cannot be blank")
    page.keyboard.type("x")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_second_tab_follows_a_reply_and_may_delete_its_chat(console, fake_server):
    page = console(fake_server([Stall("Once"), Stall("Twice"), "Anew"]))
    expect(say(page, "A story")).to_contain_text("Once")
    other = page.context.browser.new_page()
    other.goto(page.url)
    expect(other.get_by_role("article").last).to_contain_text(
        re.compile(r"Once\s*Being written in another window")
    )
    button(page, "Stop").click()
    expect(other.get_by_role("article").last).to_contain_text("Stopped")

    expect(say(page, "More")).to_contain_text("Twice")
    box(page).fill("My draft")
    button(other, "Delete A story").click()
    button(other, "Delete").click()
    expect(page.get_by_role("alert")).to_contain_text("This chat has been deleted")
    button(page, "Stop").click()
    expect(page.locator(".prose")).to_have_text(["Once", "Twice"])
    button(page, "Send").click()
    expect(page.locator(".user > p, .prose")).to_have_text(["My draft", "Anew"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_text_runs_in_its_own_direction(console, fake_server):
    hebrew = "Python היא שפת תכנות טובה"
    page = console(
        fake_server(f"{hebrew}\n\n- أنا أحب Python كثيرا\n\nThe word שלום is `a(b)`\n\n```\nשם = 1\n```")
    )
    box(page).fill(hebrew)
    expect(box(page)).to_have_css("direction", "rtl")
    expect(say(page, hebrew)).to_contain_text("tokens out")
    directions = "all => all.map(each => getComputedStyle(each).direction)"
    assert page.locator(".turn :is(p, li, pre):visible").evaluate_all(directions) == ["rtl"] * 3 + ["ltr"] * 2


def test_code_is_copied_mid_reply_and_with_no_clipboard_api(console, fake_server):
    page = console(fake_server(Answer("```\nx = 1\n```\n\n" + "word " * 2000, token_delay=0.03)))
    page.evaluate("delete Navigator.prototype.clipboard")  # As over plain HTTP.
    expect(say(page, "Code")).to_contain_text("word")
    button(page, "Copy code").click(delay=400)
    expect(page.get_by_role("status")).to_have_text("Copied")
    box(page).press("ControlOrMeta+v")
    expect(box(page)).to_have_value("x = 1\n")
    expect(button(page, "Stop")).to_be_visible()


def test_only_the_consoles_own_files_are_served(console, fake_server):
    page = console(fake_server())
    assert "default-src 'self'" in page.request.get(page.url).headers["content-security-policy"]
    for name in ("__init__.py", "..%2F__init__.py", "report.css"):
        assert page.request.get(f"{page.server.url}/static/{name}").status == 404
