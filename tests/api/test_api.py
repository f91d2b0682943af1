"""Running pipelines, chat calls and tasks from Python."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import forge
from forge.testing import Answer, Failure, Stall

ECHO = """
input: [{text: own}]
output: out.jsonl
vars: {lead: ""}
steps:
  answer: {prompt: "{{ lead }}{{ text }}"}
checks:
  short: answer | length < 9
"""


@pytest.fixture
def registry(tmp_path, monkeypatch, write):
    """Point the priority registry at servers, and put the task `greet` in the tasks folder."""

    def registry(*servers):
        profiles = [
            {"id": f"s{n}", "priority": n, "base_url": server.url, "model": "fake"}
            for n, server in enumerate(servers)
        ]
        write("config/llm-priority.json", json.dumps({"profiles": profiles}))
        write("tasks/greet.yaml", 'steps: {greeting: {prompt: "Hello {{ name }}"}}')
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("FORGE_LCDL_LLM_PRIORITY_FILE", raising=False)

    return registry


def test_given_rows_come_back_in_order_and_leave_the_output_alone(pipeline, fake_server, tmp_path):
    rows = ({"text": text} for text in ("a", "far too long"))
    result = forge.run(pipeline(ECHO, fake_server()), rows, vars={"lead": "> "})
    assert [row["answer"] for row in result] == ["> a", "> far too long"]
    assert (result.exit_code, result.summary.calls, len(result.rows)) == (1, 2, 2)
    assert not (tmp_path / "out.jsonl").exists()


def test_it_shares_output_and_store_with_the_command(pipeline, fake_server, run_forge, tmp_path):
    server = fake_server()
    forge.run(pipeline(ECHO, server))
    written = (tmp_path / "out.jsonl").read_text()
    assert run_forge("run", "pipeline.yaml", "-o", "-").stdout == written
    assert len(server.calls) == 1


def test_both_forms_work_inside_a_running_loop(pipeline, fake_server, write):
    path = pipeline(ECHO, fake_server())

    async def notebook_cell():
        return forge.run(path, [{"text": "a"}]), await forge.arun(path, write("rows.csv", "text\nb\n"))

    assert [result.rows[0]["answer"] for result in asyncio.run(notebook_cell())] == ["a", "b"]


def test_mistakes_are_raised_before_any_call(pipeline, fake_server):
    server = fake_server()
    path = pipeline(ECHO, server)
    with pytest.raises(forge.UsageError, match="Did you mean 'txet'"):
        forge.run(path, [{"txet": "a"}])
    with pytest.raises(forge.UsageError, match="no rows"):
        forge.run(path, [])
    with pytest.raises(TypeError, match="Did you mean 'limit'"):
        forge.run(path, limt=1)
    with pytest.raises(forge.UsageError, match="limit must be at least 1"):
        forge.run(path, limit=-1)
    assert server.calls == []


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
def test_ctrl_c_stops_a_run_and_keeps_its_replies(pipeline, fake_server, wait_until):
    server = fake_server(["one", Stall("tw")])
    path = pipeline(ECHO, server, max_concurrent=1)
    rows = [{"text": "a"}, {"text": "b"}]
    program = f"import forge; forge.run({str(path)!r}, {rows})"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(server.calls) == 2)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    server.script = "two"
    assert [row["answer"] for row in forge.run(path, rows)] == ["one", "two"]


def test_a_stream_keeps_reasoning_apart_and_ends_with_the_finish(registry, fake_server):
    server = fake_server(Answer("<think>hm</think>Hello there", finish_reason="length"))
    registry(fake_server(Failure(404)), server)
    with forge.Client.from_env() as client:
        events = list(client.stream("Hi", system="Be brief.", preset="precise", temperature=0))
    assert "".join(event.text for event in events if event.type == "text-delta") == "Hello there"
    assert "".join(event.text for event in events if event.type == "reasoning-delta") == "hm"
    assert (events[-2].type, events[-1]) == ("usage", forge.Finish("length", "fake"))
    call = server.calls[0]
    assert (call.system, call.body["temperature"], call.body["top_p"]) == ("Be brief.", 0, 0.8)


def test_leaving_a_stream_frees_its_slot(pipeline, fake_server, wait_until):
    server = fake_server([Stall("Hello"), "next"])
    with forge.Client(pipeline("", server, max_concurrent=1)) as client:
        for _ in client.stream("Hi"):
            break
        assert client.chat([{"role": "user", "content": "Hi"}]).text == "next"
    wait_until(lambda: server.calls[0].disconnected)


def test_chat_never_gives_a_cut_reply(pipeline, fake_server):
    async def chat():
        async with forge.AsyncClient(
            pipeline("", fake_server(Answer("Hel", finish_reason="length")))
        ) as client:
            await client.chat([forge.Message("user", "Hi")])

    with pytest.raises(forge.CallError, match="TRUNCATED"):
        asyncio.run(chat())


def test_a_task_runs_on_the_registry_and_is_paid_for_once(registry, fake_server):
    server = fake_server()
    registry(fake_server(Failure(404)), server)
    with forge.Client.from_env() as client:
        first, second = (client.execute("greet", {"name": "{{ 7*7 }}"}) for _ in range(2))
        assert (first["greeting"], first, len(server.calls)) == ("Hello {{ 7*7 }}", second, 1)
        client.execute("greet", {"name": "{{ 7*7 }}"}, fresh=True)
    assert len(server.calls) == 2


def test_a_failed_or_unknown_task_raises_and_the_client_goes_on(registry, fake_server, write):
    registry(fake_server([Failure(401), Answer("cut", finish_reason="length"), "fine"]))
    write("outside.yaml", "steps: {a: {value: 1}}")
    with forge.Client.from_env() as client:
        for name in ("gret", "../outside"):
            with pytest.raises(forge.UsageError, match="there is no task"):
                client.execute(name, {})
        for code in ("AUTH", "TRUNCATED"):
            with pytest.raises(forge.CallError, match=code):
                client.execute("greet", {"name": "a"})
        assert client.execute("greet", {"name": "a"})["greeting"] == "fine"


def test_a_task_whose_check_fails_says_so(registry, fake_server, write):
    registry(fake_server())
    write("tasks/short.yaml", 'steps: {a: {prompt: "{{ text }}"}}\nchecks: {brief: a | length < 3}')
    with forge.Client.from_env() as client:
        assert client.execute("short", {"text": "long"})["_forge"]["checks"] == {"brief": False}


def test_tasks_from_many_threads_share_one_limit(pipeline, registry, fake_server):
    server = fake_server(lambda call: Answer(call.prompt, delay=0.05))
    registry()
    with forge.Client(pipeline("", server, max_concurrent=1)) as client, ThreadPoolExecutor(6) as threads:
        rows = list(threads.map(lambda n: client.execute("greet", {"name": n}), range(6)))
    assert [row["greeting"] for row in rows] == [f"Hello {n}" for n in range(6)]
    assert server.peak_in_flight == 1
