"""Chats on the embedded model, in Chromium and in a terminal."""

import json
import subprocess
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from forge.store.chats import ChatStore

pytestmark = pytest.mark.real

PATIENCE = 300_000


def say(page, text):
    page.get_by_role("button", name="Send").wait_for()
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_role("button", name="Send").click()


def test_a_chat_with_a_stopped_reply_outlives_the_server(gguf, browser_page, serve, pipeline):
    page = browser_page
    page.set_default_timeout(PATIENCE)
    endpoints = {"local": {"runtime": {"model": str(gguf), "slots": 1}}}
    file = pipeline(f"endpoints: {json.dumps(endpoints)}\npresets: {{greedy: {{temperature: 0}}}}")
    replies = page.get_by_role("article", name="Reply")

    server = serve(file)
    page.goto(server.url)
    page.get_by_label("Preset").select_option("greedy")
    say(page, "What is the capital of France?")
    replies.first.get_by_text("tokens/s").wait_for()
    expect(replies.first).to_contain_text("Paris")

    say(page, "Write a very long story about a dragon, in twenty chapters.")
    replies.nth(1).locator(".prose p").first.wait_for()
    page.get_by_role("button", name="Stop").click()
    replies.nth(1).get_by_text("Stopped", exact=True).wait_for()
    first_word = replies.nth(1).locator(".prose").inner_text().split()[0].strip("*#")

    server.terminate()
    server.wait(60)
    server = serve(file)
    page.goto(server.url)
    page.get_by_role("link", name="What is the capital of France?").click()
    replies.nth(1).get_by_text("Stopped", exact=True).wait_for()
    expect(replies.first).to_contain_text("Paris")
    expect(replies.nth(1).locator(".prose")).to_contain_text(first_word)


def test_a_chat_switches_model_and_outlives_a_crash_mid_reply(gguf, granite, browser_page, serve, pipeline):
    page = browser_page
    page.set_default_timeout(PATIENCE)
    endpoints = {
        name: {"runtime": {"model": str(file), "slots": 1, "ctx_size": 1024}, "priority": priority}
        for priority, (name, file) in enumerate({"small": gguf, "large": granite}.items(), 1)
    }
    presets = {"brief": {"temperature": 0, "max_tokens": 12}, "long": {"temperature": 0, "max_tokens": 600}}
    server = serve(pipeline(f"endpoints: {json.dumps(endpoints)}\npresets: {json.dumps(presets)}"))
    replies = page.get_by_role("article", name="Reply")
    page.goto(server.url)
    page.get_by_label("Preset").select_option("brief")
    say(page, "Say hello.")
    replies.first.get_by_text(gguf.stem, exact=True).wait_for()

    page.get_by_label("Model").select_option(granite.stem)
    page.reload()
    say(page, "What is the capital of France?")
    replies.nth(1).get_by_text(granite.stem, exact=True).wait_for()
    expect(replies.nth(1)).to_contain_text("Paris")

    page.get_by_label("Preset").select_option("long")
    say(page, "Write a very long story about a dragon, in twenty chapters.")
    replies.nth(2).locator(".prose > *").first.wait_for()
    for child in psutil.Process(server.pid).children(recursive=True):
        child.kill()
    replies.nth(2).get_by_role("alert").wait_for()
    assert replies.nth(2).locator(".prose").inner_text().strip()

    page.get_by_label("Preset").select_option("brief")
    replies.nth(2).get_by_role("button", name="Retry").click()
    replies.nth(2).get_by_text("12 tokens out").wait_for()
    expect(replies).to_have_count(3)
    expect(page.get_by_role("alert")).to_have_count(0)


SHOP = """
plugins: [%s]
endpoints: {local: {runtime: {model: %s, slots: 1}}}
defaults: {temperature: 0, max_tokens: 400}
steps:
  quote:
    uses: agent
    with:
      goal: unused
      max_steps: 1
      review: false
      specialists: {pricer: {system: Take every price from the tool., tools: [price]}}
"""


def test_agent_mode_answers_with_a_tools_result(granite, pipeline, spawn_forge, tmp_path):
    tools = Path(__file__).parents[2] / "pipelines/agent_tools.py"
    file = pipeline(SHOP % (json.dumps(str(tools)), json.dumps(str(granite))))
    process = spawn_forge("chat", file, "--agent", stdin=subprocess.PIPE)
    answer, progress = process.communicate("What is the price of one chain?\n", PATIENCE / 1000)
    assert (process.returncode, "19.5" in answer) == (0, True), progress + answer
    reply = ChatStore(tmp_path / ".forge").messages(1)[1]
    assert (reply.content, reply.work[0].thinking.split()[0]) == (answer.strip(), "price")
