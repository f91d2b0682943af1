"""Chats through the console's routes and through `forge chat`."""

import http.client
import json
import os
import signal
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pytest

from forge.store.chats import ChatStore
from forge.testing import Answer, Cut, Failure, Stall

PLAN = {
    "title": "Tides",
    "overview": "One step.",
    "steps": [{"title": "Write", "specialist": "writer", "sub_steps": ["Draft"]}],
}


def team(write="A **draft**"):
    def script(call):
        parts = {
            "Write a plan": PLAN,
            "Review this": {"verdict": "completed"},
            "the final reply": "The moon",
        }
        return next((answer for mark, answer in parts.items() if mark in call.prompt), write)

    return script


class Console:
    def __init__(self, process):
        self.process = process

    def open(self, method, path, body=None):
        connection = http.client.HTTPConnection(urlsplit(self.process.url).netloc, timeout=60)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request(method, f"/api/{path}", None if body is None else json.dumps(body), headers)
        return connection.getresponse()

    def __call__(self, method, path, body=None, status=200):
        with self.open(method, path, body) as response:
            data = response.read()
        assert response.status == status, data
        return json.loads(data) if data else None

    def begin(self):
        return f"chats/{self('POST', 'chats', {}, 201)['id']}"

    def send(self, chat, content, **picks):
        with self.open("POST", f"{chat}/messages", {"content": content, **picks}) as response:
            assert response.status == 200
            return [json.loads(line) for line in response]


@pytest.fixture
def console(pipeline, serve):
    def console(server, text="", **endpoint):
        pipeline(text, server, **endpoint)
        return Console(serve("pipeline.yaml"))

    return console


@pytest.fixture
def chat(pipeline, run_forge):
    def chat(server, *lines, text="", **endpoint):
        pipeline(text, server, **endpoint)
        return run_forge("chat", "pipeline.yaml", input="\n".join(lines))

    return chat


@pytest.fixture
def store(tmp_path):
    return ChatStore(tmp_path / ".forge")


def said(call):
    return [each["content"] for each in call.messages]


def of_type(events, type):
    return [event for event in events if event["type"] == type]


def test_a_reply_streams_and_is_kept_privately(console, fake_server, tmp_path):
    server = fake_server(Answer("It is **Paris**.", reasoning="Easy"), models=("fake", "other"))
    api = console(server)
    assert api("GET", "choices")["models"] == ["fake", "other"]
    chat = api.begin()
    events = api.send(chat, "Capital?", model="other", preset="precise")
    types = [each["type"] for each in events if each["type"] != "html"]
    assert [types[0], *types[-2:]] == ["start", "usage", "done"]
    assert "".join(each["text"] for each in of_type(events, "text")) == "It is **Paris**."
    reply = events[-1]["message"]
    assert (reply["status"], reply["reasoning"], reply["model"]) == ("complete", "Easy", "other")
    assert reply["html"] == "<p>It is <strong>Paris</strong>.</p>\n"
    assert reply["usage"]["tokens_per_second"] > 0
    assert server.calls[0].body["temperature"] == 0.1
    assert api("GET", chat) == {"chat": events[0]["chat"], "messages": [events[0]["question"], reply]}
    assert stat.S_IMODE((tmp_path / ".forge/chats.sqlite").stat().st_mode) == 0o600
    assert not (tmp_path / ".forge/store.sqlite").exists()

    api("PATCH", chat, {"title": "France"})
    assert [each["title"] for each in api("GET", "chats")] == ["France"]
    api("DELETE", chat, status=204)
    assert b"Paris" not in (tmp_path / ".forge/chats.sqlite").read_bytes()
    assert api.begin() != chat
    api("GET", chat, status=404)


def test_closing_the_request_keeps_the_text_and_frees_the_slot(console, fake_server, wait_until):
    server = fake_server([Stall("Once *upon*"), "The end"])
    api = console(server, max_concurrent=1)
    chat = api.begin()
    with api.open("POST", f"{chat}/messages", {"content": "A story"}) as response:
        assert any("<em>upon</em>" in json.loads(line).get("html", "") for line in response)
    wait_until(lambda: api("GET", chat)["messages"][1]["status"] == "stopped")
    assert api.send(chat, "Go on")[-1]["message"]["content"] == "The end"
    assert said(server.calls[1]) == ["A story", "Once *upon*", "Go on"]


def test_failed_and_cut_replies_are_marked_and_errors_stay_out_of_history(console, fake_server):
    server = fake_server([Cut("Half of"), Answer("Long", finish_reason="length"), "Fine"])
    api = console(server)
    chat = api.begin()
    assert of_type(api.send(chat, "One"), "error")
    api.send(chat, "Two")
    api.send(chat, "Three")
    replies = [(each["status"], each["content"]) for each in api("GET", chat)["messages"][1::2]]
    assert replies == [("failed", "Half of"), ("cut", "Long"), ("complete", "Fine")]
    assert said(server.calls[2]) == ["Two", "Long", "Three"]


def test_memories_reach_the_system_prompt_and_bad_input_is_refused(console, fake_server):
    server = fake_server("Hi")
    api = console(server)
    chat = api.begin()
    city = api("POST", "memories", {"key": "city", "value": "Oslo"}, 201)["id"]
    pet = api("POST", "memories", {"key": "pet", "value": "a cat"}, 201)["id"]
    api("PUT", f"memories/{pet}", {"key": "city", "value": "x"}, 400)
    api("PUT", f"memories/{city}", {"key": "city", "value": "Bergen", "confidence": 0.5})
    api("DELETE", f"memories/{pet}", status=204)
    api("DELETE", f"memories/{pet}", status=404)
    api("POST", "memories", {"key": "a", "value": "b", "confidence": 2}, 400)
    for body in ({"content": " "}, {"content": "\ud800"}, {"content": "a", "preset": "no"}, {"text": "a"}):
        api("POST", f"{chat}/messages", body, 400)
    api("POST", "chats/99/messages", {"content": "a"}, 404)
    assert api("GET", chat)["messages"] == []
    api.send(chat, "Hello")
    assert server.calls[0].system.splitlines()[1:] == ["- city: Bergen (confidence 0.5)"]


def test_agent_mode_streams_its_work_and_can_be_stopped(console, fake_server, wait_until, tmp_path):
    server = fake_server(team())
    api = console(server)
    chat = api.begin()
    events = api.send(chat, "Tides, {{ 7 * 7 }}", agent=True)
    assert "Tides, {{ 7 * 7 }}" in server.calls[0].prompt
    plans = [each["plan"]["steps"][0]["status"] for each in of_type(events, "plan")]
    assert plans == ["running", "completed", "completed"]
    works = [each["work"] for each in of_type(events, "specialist")]
    assert [each["status"] for each in works] == ["thinking", "reviewing", "completed"]
    assert "".join(each["text"] for each in of_type(events, "thinking")) == "A **draft**"
    reply = api("GET", chat)["messages"][1]
    assert (reply["content"], reply["work"], reply["status"]) == ("The moon", works[-1:], "complete")
    assert "<strong>draft" in works[-1]["html"]
    assert not (tmp_path / ".forge/store.sqlite").exists()

    server.script = team(Stall("Slowly"))
    with api.open("POST", f"{chat}/messages", {"content": "More", "agent": True}) as response:
        assert any(json.loads(line)["type"] == "thinking" for line in response)
    wait_until(lambda: server.in_flight == 0 and api("GET", chat)["messages"][3]["status"] != "replying")
    assert "assistant: The moon" in server.calls[-1].prompt
    reply = api("GET", chat)["messages"][3]
    assert (reply["status"], reply["work"][0]["status"]) == ("stopped", "stopped")
    assert reply["plan"]["steps"][0]["status"] == "stopped"


OWN_AGENT = """
input: rows.csv
vars: {tone: dry}
steps:
  job:
    uses: agent
    for_each: topics
    with: {goal: "{{ item }}", specialists: {writer: {system: "Be {{ %s }}.", model: large}}}
"""


def test_the_files_own_agent_step_supplies_the_specialists(chat, fake_server):
    server = fake_server(team(), models=("fake", "large"))
    result = chat(server, "/remember city = Oslo", "/agent on", "Tides", text=OWN_AGENT % "tone")
    assert result.stdout == "The moon\n"
    assert "1. Write (writer)" in result.stderr
    assert [call.model for call in server.calls] == ["fake", "large", "fake", "fake"]
    assert server.calls[1].system.startswith("Be dry.")
    assert all("city: Oslo" in call.system for call in server.calls)


def test_an_agent_step_that_needs_a_row_is_refused(chat, fake_server, store):
    result = chat(fake_server(), "/agent on", "Tides", text=OWN_AGENT % "column")
    assert result.exit_code == 2
    assert "uses 'column'" in result.stderr
    assert store.chats() == []


@pytest.mark.parametrize("mode", ["off", "on"])
def test_the_budget_and_the_default_max_tokens_hold(chat, fake_server, mode):
    server = fake_server(team())
    text = "budget: {calls: 2}\ndefaults: {max_tokens: 70}"
    result = chat(server, f"/agent {mode}", "a", "b", "c", text=text)
    assert (result.exit_code, [call.body["max_tokens"] for call in server.calls]) == (1, [70, 70])
    assert "BUDGET" in result.stderr


def test_history_is_the_last_twenty_messages(chat, fake_server):
    server = fake_server("ok")
    assert chat(server, *(f"q{number}" for number in range(13))).stdout == "ok\n" * 13
    assert said(server.calls[-1]) == [*(text for n in range(2, 12) for text in (f"q{n}", "ok")), "q12"]


def test_history_leaves_room_for_the_reply(chat, fake_server):
    server = fake_server("ok", kind="llama-server", window=400)
    assert chat(server, *(f"{word} " * 120 for word in ("a", "b", "c"))).exit_code == 0
    assert [text[0] for text in said(server.calls[-1])] == ["b", "o", "c"]
    assert len(server.calls) == 3


def test_history_shrinks_when_only_a_refusal_tells_the_window(chat, fake_server):
    too_long = Failure(400, "This model's maximum context length is 9 tokens", code="context_length_exceeded")
    server = fake_server(lambda call: too_long if len(call.messages) > 3 else "ok")
    assert chat(server, "a", "b", "c").exit_code == 0
    assert said(server.calls[-1]) == ["b", "ok", "c"]


def test_slash_commands(chat, fake_server):
    server = fake_server("ok", models=("fake", "other"))
    chat(server, "/model other", "/preset code", "one\\", "two", "/rename Pair", "/new", "//x", "/quit", "no")
    assert [said(call) for call in server.calls] == [["one\ntwo"], ["/x"]]
    memories = "/remember a = b=c @0.5", "/remember d = e", "/forget d", "/memories"
    result = chat(server, "/delete 2", "/open 1", "/chats", "/model", *memories, "three")
    assert result.stdout == "> one\ntwo\nok\n* 1  Pair\n  fake\n* other\na = b=c @0.5\nok\n"
    assert (server.calls[-1].model, server.calls[-1].body["temperature"]) == ("other", 0.2)
    assert "Did you mean 'model'" in chat(server, "/modle").stderr


def test_a_models_text_cannot_drive_the_terminal(chat, fake_server):
    text = "a\x1b]0;title\x07\x9b2J\rb"
    result = chat(fake_server(Answer(text, reasoning=text)), "hi", "/open 1")
    assert result.stdout.count("a\\x1b]0;title\\x07\\x9b2Jb") == 2
    assert not set("\x1b\x07\x9b\r") & set(result.stdout + result.stderr)


def test_a_failed_reply_ends_piped_input(chat, fake_server):
    server = fake_server(Failure(400, "no good"))
    result = chat(server, "one", "two")
    assert (result.exit_code, result.stdout, len(server.calls)) == (1, "", 1)
    assert "no good" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_ctrl_c_stops_the_reply_and_not_the_chat(pipeline, fake_server, spawn_forge, store):
    pipeline("", fake_server([Stall("Once"), "Next"]), max_concurrent=1)
    keyboard, terminal = os.openpty()
    process = spawn_forge("chat", "pipeline.yaml", stdin=terminal)
    os.write(keyboard, b"A story\n")
    assert process.stdout.read(4) == "Once"
    process.send_signal(signal.SIGINT)
    os.write(keyboard, b"Another\n/quit\n")
    assert process.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)
    replies = [(each.status, each.content) for each in store.messages(1)[1::2]]
    assert replies == [("stopped", "Once"), ("complete", "Next")]


def test_processes_share_the_file(pipeline, fake_server, spawn_forge, store):
    pipeline("", fake_server())
    processes = [spawn_forge("chat", "pipeline.yaml", stdin=subprocess.PIPE) for _ in range(2)]
    for name, process in zip("ab", processes, strict=True):
        process.stdin.write(f"{name}\n" * 10)
        process.stdin.close()
    assert [process.wait(60) for process in processes] == [0, 0]
    chats = ["".join(each.content for each in store.messages(chat.id)) for chat in store.chats()]
    assert sorted(chats) == ["a" * 20, "b" * 20]


def test_a_damaged_file_is_set_aside(chat, fake_server, store, write, tmp_path):
    write(".forge/chats.sqlite", "not a database " * 100)
    result = chat(fake_server("Hello"), "hi")
    assert (result.exit_code, "was damaged" in result.stderr) == (0, True)
    assert [each.content for each in store.messages(1)] == ["hi", "Hello"]
    assert len(list(tmp_path.glob(".forge/chats.damaged-*.sqlite"))) == 1


@pytest.mark.parametrize("lost", [1, 2])
def test_a_chat_that_lost_half_an_exchange_carries_on(chat, fake_server, tmp_path, lost):
    server = fake_server("Hello")
    chat(server, "one", "two")
    with closing(sqlite3.connect(tmp_path / ".forge/chats.sqlite")) as db, db:
        db.execute("DELETE FROM messages WHERE id = ?", (lost,))
    assert chat(server, "/open 1", "three").exit_code == 0
    assert [each["content"] for each in server.calls[-1].body["messages"]] == ["two", "Hello", "three"]


def test_a_newer_file_is_refused(chat, fake_server, store, tmp_path):
    store.begin()
    with closing(sqlite3.connect(tmp_path / ".forge/chats.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    result = chat(fake_server(), "hi")
    assert result.exit_code == 70
    assert "newer forge" in result.stderr


def contents(api, chat):
    return [each["content"] for each in api("GET", chat)["messages"]]


def test_a_refused_message_spoils_no_other_and_can_be_edited_or_removed(console, fake_server, tmp_path):
    server = fake_server(lambda call: Failure(400, "no") if "poison" in str(call.messages) else "ok")
    api = console(server)
    start, *_ = api.send("chats/new", "poison")
    chat, first = f"chats/{start['chat']['id']}", start["question"]["id"]
    second = api.send(chat, "two")[0]["question"]["id"]
    api.send(chat, "three")
    assert contents(api, chat) == ["poison", "", "two", "ok", "three", "ok"]

    api("DELETE", f"{chat}/messages/{first}", status=204)
    assert (api("GET", chat)["chat"]["title"], contents(api, chat)) == ("two", ["two", "ok", "three", "ok"])
    assert b"poison" not in (tmp_path / ".forge/chats.sqlite").read_bytes()
    api("DELETE", f"{chat}/messages/{second + 1}", status=409)
    api("POST", f"{chat}/messages", {"content": "a", "replaces": first}, 409)
    api("POST", f"{api.begin()}/messages", {"content": "a", "replaces": second}, 409)
    api.send(chat, "better", replaces=second)
    assert (said(server.calls[-1]), contents(api, chat)) == (["better"], ["better", "ok"])


def test_the_terminal_retries_edits_and_removes_and_keeps_its_picks(chat, fake_server, store):
    server = fake_server(["1", "2", "3", "4", Failure(400, "no")], models=("fake", "other"))
    assert chat(server, "a", "b", "/retry", "/edit c", "/model other").stdout == "1\n2\n3\n4\n"
    assert [each.content for each in store.messages(1)] == ["a", "1", "c", "4"]
    assert chat(server, "/open 1", "/remove", "/retry").exit_code == 1
    assert (server.calls[-1].model, said(server.calls[-1])) == ("other", ["a"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_the_terminal_asks_before_replacing_and_outlives_its_chat(
    pipeline, fake_server, spawn_forge, store, wait_until
):
    keyboard, terminal = os.openpty()
    process = spawn_forge("chat", pipeline("", fake_server()), stdin=terminal)
    os.write(keyboard, b"/remember a = 1\n/remember a = 2\nn\nfirst\n")
    wait_until(lambda: store.chats() and [each.status for each in store.messages(1)] == ["complete"] * 2)
    store.delete(1)
    os.write(keyboard, b"second\n/retry\n/quit\n")
    assert "deleted in another window" in process.communicate(timeout=60)[1]
    os.close(keyboard)
    os.close(terminal)
    assert ([each.title for each in store.chats()], store.memories()[0].value) == (["second"], "1")


def test_another_window_sees_what_became_of_a_reply(console, fake_server, wait_until):
    server = fake_server(team(Stall("Slowly")))
    api, other = console(server), console(server)
    chat = api.begin()
    with api.open("POST", f"{chat}/messages", {"content": "Tides", "agent": True}):
        wait_until(lambda: "Slowly" in str(other("GET", chat)))
        assert [each("GET", chat)["messages"][1]["status"] for each in (api, other)] == ["replying"] * 2
        assert (
            "still being written"
            in other("POST", f"{chat}/messages", {"content": "a"}, 409)["error"]["message"]
        )
        api.process.kill()
        api.process.wait()
    reply = other("GET", chat)["messages"][1]
    assert (reply["status"], reply["plan"]["steps"][0]["status"]) == ("interrupted", "stopped")


def test_a_reply_that_fails_before_any_call_is_kept_as_failed(console, fake_server):
    api = console(fake_server(), models=["fake"])
    reply = api.send("chats/new", "Hi", model="absent")[-1]["message"]
    assert (reply["status"], api("GET", "chats/1")["messages"][1]) == ("failed", reply)


def test_a_reply_to_a_deleted_chat_says_that_it_is_not_saved(console, fake_server, store):
    api = console(fake_server(lambda call: store.delete(1) or "Too late"))
    reply = api.send("chats/new", "Hi")[-1]["message"]
    assert (reply["content"], reply["error"]["code"]) == ("Too late", "NOT_SAVED")


@pytest.mark.parametrize(
    ("answer", "status", "text"),
    [
        (Answer("The moon pulls", finish_reason="length"), "cut", "The moon pulls"),
        ([Cut("The sun"), "The moon"], "complete", "The moon"),
        ([Cut("The sun"), Failure(400, "no")], "failed", "The sun"),
        (Stall("The moon"), "stopped", "The moon"),
    ],
)
def test_an_agents_answer_streams_and_is_kept(console, fake_server, wait_until, answer, status, text):
    answers = iter(answer if isinstance(answer, list) else [answer])
    server = fake_server(lambda call: next(answers) if "the final reply" in call.prompt else team()(call))
    api, streamed = console(server), ""
    with api.open("POST", "chats/new/messages", {"content": "Tides", "agent": True}) as response:
        for event in map(json.loads, response):
            if event["type"] in ("text", "restart"):
                streamed = streamed + event["text"] if "text" in event else ""
            if status == "stopped" and streamed == text:
                break
    wait_until(lambda: api("GET", "chats/1")["messages"][1]["status"] == status)
    assert streamed == contents(api, "chats/1")[1] == text


@pytest.mark.parametrize("agent", [False, True])
@pytest.mark.parametrize("fault", [None, Failure(404, "no such model", code="model_not_found")])
def test_a_server_that_is_back_answers_the_next_message(console, fake_server, fault, agent):
    server = fake_server("Hello")
    api = console(server, retries=0)
    api.send("chats/new", "Hi")
    server.script = fault or server.stop()
    for _ in range(4):
        assert of_type(api.send("chats/1", "Anyone?"), "error")
    server.script = team()
    server.start()
    assert api.send("chats/1", "Now?", agent=agent)[-1]["message"]["status"] == "complete"


@pytest.mark.parametrize("mode", ["off", "on"])
def test_the_default_preset_means_the_same_by_name(chat, fake_server, mode):
    server = fake_server(team())
    text = "presets: {long: {max_tokens: 900}}\ndefaults: {preset: long, max_tokens: 100}"
    assert chat(server, f"/agent {mode}", "a", "/preset long", "b", text=text).exit_code == 0
    assert {call.body["max_tokens"] for call in server.calls} == {100}


def test_refusals_are_in_plain_words_and_leave_no_chat(console, fake_server):
    api = console(fake_server())
    chat = api.begin()
    api("POST", "memories", {"key": "a", "value": "b"}, 201)
    for *request, words in [
        ("PATCH", chat, {"title": " "}, 400, "a title cannot be blank"),
        (
            "PATCH",
            chat,
            {"title": "x" * 201},
            400,
            "a title can have at most 200 characters, and this has 201",
        ),
        ("POST", "memories", {"key": " ", "value": "b"}, 400, "a memory's key cannot be blank"),
        ("POST", "memories?replace=false", {"key": "a ", "value": "c"}, 409, "the key 'a' already holds 'b'"),
        ("POST", "chats/new/messages", {"content": ""}, 400, "a message cannot be blank"),
        (
            "POST",
            "chats/new/messages",
            {"content": "a", "replaces": 1},
            400,
            "a new chat has no message to replace",
        ),
    ]:
        assert api(*request)["error"]["message"] == words
    assert len(api("GET", "chats")) == 1


def test_a_locked_file_holds_up_nothing_else(console, fake_server, tmp_path):
    api = console(fake_server("Hello"))
    chat = api.begin()
    with ThreadPoolExecutor(40) as pool, closing(sqlite3.connect(tmp_path / ".forge/chats.sqlite")) as db:
        db.execute("BEGIN IMMEDIATE")
        waiting = [pool.submit(api.send, chat, "Hi"), *(pool.submit(api, "GET", "chats") for _ in range(39))]
        assert not wait(waiting, timeout=0.5).done
        body = {"model": "fake", "messages": [{"role": "user", "content": "Hi"}]}
        url, headers = f"{api.process.url}/v1/chat/completions", {"Content-Type": "application/json"}
        with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=5) as response:
            assert b"Hello" in response.read()
        db.rollback()
    assert waiting[0].result()[-1]["message"]["status"] == "complete"


def test_version_1_steps_that_were_stopped_are_marked(store, tmp_path):
    step = {"number": 1, "status": "pending", "sub_steps": []}
    plan = {"status": "pending", "steps": [step, step | {"number": 2}]}
    work = [{"number": 1, "specialist": "writer", "status": "stopped"}]
    reply = {"id": 1, "role": "assistant", "status": "stopped", "plan": plan, "work": work}
    store.begin()
    with closing(sqlite3.connect(tmp_path / ".forge/chats.sqlite")) as db, db:
        db.execute("INSERT INTO messages VALUES (1, 1, ?)", [json.dumps(reply)])
        db.execute("PRAGMA user_version = 1")
    assert [each["status"] for each in store.messages(1)[0].plan["steps"]] == ["stopped", "pending"]
