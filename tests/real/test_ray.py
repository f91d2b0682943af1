"""`--ray` on a real cluster: two worker nodes on loopback, which cannot open the driver's files."""

import asyncio
import json
import os
import runpy
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from forge.testing import Answer, Failure, ToolCall

pytestmark = [pytest.mark.real, pytest.mark.ray]

Nodes = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "ray_nodes.py"))["Nodes"]
KEY = "sk-only-the-driver-has-this"
PNG = b"\x89PNG\r\n\x1a\n"
BLINDFOLD = """
import os, sys

def refuse(event, arguments):
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        if os.path.abspath(arguments[0]).startswith({hidden!r}):
            raise PermissionError("this node cannot see the driver's files")

sys.addaudithook(refuse)
"""
HOOKS = """
from pathlib import Path

import forge

def shout(text):
    return text.upper()

def peek(path):
    return Path(path).read_text()

def look(topic: str) -> str:
    "Look a topic up."
    return f"notes on {topic}"

def observer():
    def note(event):
        with open("events.txt", "a") as file:
            print(event.type, event.row, event.step, file=file)
    return note

def node():
    import ray
    return ray.get_runtime_context().get_node_id()

@forge.hookimpl
def forge_tools():
    return {"look": look}

@forge.hookimpl
def forge_observers():
    return {"note": observer}
"""
TWO_STEPS = """
input: rows.jsonl
output: out.jsonl
steps:
  first: {prompt: "first {{ n }}"}
  second: {prompt: "second {{ first }}"}
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    hidden = str(tmp_path_factory.getbasetemp() / "test_")
    (site / "sitecustomize.py").write_text(BLINDFOLD.format(hidden=hidden))
    with Nodes(2, {"PYTHONPATH": str(site)}) as nodes:
        yield nodes


@pytest.fixture
def start(nodes, spawn_forge):
    def start(*args):
        env = os.environ | nodes.env | {"THE_KEY": KEY}
        return spawn_forge("run", "pipeline.yaml", "--ray", nodes.address, *args, env=env)

    return start


def finished(process, exit_code=0):
    stdout, stderr = process.communicate(timeout=180)
    assert process.returncode == exit_code, stderr
    return stdout, stderr


def rows_in(text):
    return [json.loads(line) for line in text.splitlines()]


def numbered(count):
    return [{"n": n} for n in range(count)]


def test_an_app_is_called_by_the_driver_and_its_results_are_stored(start, pipeline, fake_server, monkeypatch):
    server = fake_server(api_key=KEY)
    monkeypatch.setenv("COMMIT", "one")
    pipeline(f"""
        endpoints: {{app: {{url: "{server.url}", api: http, api_key_env: THE_KEY}}}}
        input: {numbered(3)}
        steps:
          a:
            uses: http
            revision: ${{COMMIT}}
            with:
              endpoint: app
              path: /chat/completions
              json: {{model: fake, messages: [{{role: user, content: "say {{{{ n }}}}"}}]}}
    """)
    first, second = finished(start())[0], finished(start())[0]
    assert [row["a"]["model"] for row in rows_in(first)] == ["fake"] * 3
    assert (second, len(server.calls)) == (first, 3)


def test_files_travel_and_the_bytes_events_and_store_are_a_plain_runs(
    nodes, start, pipeline, write, fake_server, run_forge, tmp_path
):
    def script(call):
        if call.body.get("tools") and call.messages[-1]["role"] != "tool":
            return Answer(tool_calls=[ToolCall("look", {"topic": "tides"})])
        return {"topic": call.prompt} if call.prompt.startswith("Sort") else f"said {call.prompt}"

    server = fake_server(script, api_key=KEY)
    write("hooks.py", HOOKS)
    write("labels.json", '["cats", "dogs"]')
    write("sort.json", '{"type": "object", "properties": {"topic": {"type": "string"}}}')
    prompt = write("prompts/sort.md", "Sort {{ text }} into {{ labels }}, {{ tone }}, {{ size }}")
    write("pictures/0.png", PNG + b"zero")
    write("pictures/1.png", PNG + b"one")
    write("rows.jsonl", [{"text": f"é {n % 7}", "picture": f"pictures/{n % 3}.png"} for n in range(12)])
    pipeline(
        f"""
        plugins: [hooks.py]
        input: rows.jsonl
        files: {{labels: labels.json}}
        vars: {{size: 1}}
        matrix: {{tone: [dry, warm]}}
        max_failed_rows: 8
        steps:
          loud: {{uses: python, with: {{function: "hooks.py:shout"}}}}
          sorted: {{prompt_file: "{prompt}", schema: sort.json}}
          seen: {{prompt: "See {{{{ loud }}}}", images: "{{{{ picture }}}}"}}
          found: {{prompt: "Find {{{{ sorted.topic }}}}", tools: [look], samples: 2}}
        checks: {{shouted: loud == text | upper}}
        """,
        server,
        api_key_env="THE_KEY",
        max_concurrent=3,
    )

    def plain():
        return run_forge("run", "pipeline.yaml", "--var", "size=2", env={"THE_KEY": KEY}).stdout

    def events():
        lines = Counter((tmp_path / "events.txt").read_text().splitlines())
        (tmp_path / "events.txt").unlink()
        return lines

    on_ray, _ = finished(start("--var", "size=2", "--summary", "summary.json"))
    calls, events_on_ray = len(server.calls), events()
    attempts = [line for line in events_on_ray if line.startswith("attempt-completed")]
    assert sum(map(events_on_ray.pop, attempts)) == calls
    assert Counter(row["_forge"]["status"] for row in rows_in(on_ray)) == {"ok": 16, "failed": 8}
    assert json.loads((tmp_path / "summary.json").read_text())["models"]["fake"]["calls"] == calls
    assert server.peak_in_flight <= 3
    assert (plain(), len(server.calls), events()) == (on_ray, calls, events_on_ray)

    shutil.rmtree(tmp_path / ".forge")
    assert (plain(), len(server.calls)) == (on_ray, 2 * calls)
    assert (finished(start("--var", "size=2"))[0], len(server.calls)) == (on_ray, 2 * calls)
    rays_files = [each for each in Path(nodes.folder.name).rglob("*") if each.is_file()]
    assert rays_files
    assert not [each for each in rays_files if KEY.encode() in each.read_bytes()]


def test_workers_cannot_see_the_drivers_folder(start, pipeline, write):
    write("hooks.py", HOOKS)
    write("rows.jsonl", [{"path": str(write("private.txt", "here"))}])
    pipeline('{input: rows.jsonl, steps: {seen: {uses: python, with: {function: "hooks.py:peek"}}}}')
    (row,) = rows_in(finished(start(), 3)[0])
    assert "cannot see the driver's files" in row["_forge"]["error"]["message"]


def test_the_driver_reads_the_file_that_a_row_names(start, pipeline, write):
    write("note.txt", "here")
    write("rows.jsonl", [{"file": "note.txt"}, {"file": "../note.txt"}])
    pipeline('{input: rows.jsonl, max_failed_rows: 1, steps: {body: {read: "{{ file }}"}}}')
    inside, outside = rows_in(finished(start())[0])
    assert inside["body"] == "here"
    assert "outside the pipeline's folder" in outside["_forge"]["error"]["message"]


def test_a_killed_node_loses_no_row_and_repeats_only_its_unfinished_block(
    nodes, start, pipeline, write, fake_server, wait_until
):
    killed = threading.Event()

    def asked(word):
        return [call.prompt.split()[1:] for call in server.calls if call.prompt.startswith(word)]

    async def script(call):
        while call.prompt == "work 17" and not killed.is_set():
            await asyncio.sleep(0.01)
        return "done"

    server = fake_server(script)
    write("hooks.py", HOOKS)
    write("rows.jsonl", numbered(40))  # Eight blocks of five.
    pipeline(
        """
        input: rows.jsonl
        budget: {calls: 85}
        steps:
          node: {uses: python, with: {function: "hooks.py:node"}}
          trace: {prompt: "ran {{ n }} {{ node }}"}
          answer: {when: trace == 'done', prompt: "work {{ n }}"}
        """,
        server,
        max_concurrent=2,
    )
    process = start()
    wait_until(lambda: ["17"] in asked("work"))
    victim = dict(asked("ran"))["17"]
    nodes.kill(victim)
    try:
        wait_until(lambda: [n for n, _ in asked("ran")].count("17") == 2)
        killed.set()
        stdout, stderr = finished(process)
    finally:
        nodes.add()
    assert [(row["n"], row["answer"]) for row in rows_in(stdout)] == [(n, "done") for n in range(40)]
    repeated = {int(n) for n, times in Counter(n for n, _ in asked("ran")).items() if times > 1}
    assert 17 in repeated
    assert repeated <= set(range(15, 20))
    assert len(asked("work")) == 40  # Not even the call in flight is paid for twice.
    assert server.peak_in_flight <= 2
    assert "worker was lost" in stderr


def test_the_budget_holds_across_workers(start, pipeline, write, fake_server, tmp_path):
    server = fake_server()
    write("rows.jsonl", numbered(40))
    pipeline(TWO_STEPS + "budget: {calls: 25}", server)
    finished(start(), 4)
    rows = rows_in((tmp_path / "out.partial.jsonl").read_text())
    assert [row["n"] for row in rows] == list(range(40))
    assert len(server.calls) == sum(len(row["_forge"]["steps"]) for row in rows) == 25
    assert {row["_forge"]["error"]["code"] for row in rows if row["second"] is None} == {"BUDGET"}


def test_workers_search_a_corpus_and_reduce_what_they_find(start, pipeline, write, fake_server):
    server = fake_server(lambda call: str(sum(map(int, call.prompt.split()))), kind="llama-server")
    write("corpus.jsonl", [{"n": n, "text": "odd" if n % 2 else "even"} for n in range(10)])
    pipeline(
        """
        input: [{q: odd}, {q: even}]
        steps:
          found: {uses: retrieve, with: {query: "{{ q }}", from: corpus.jsonl}}
          total: {reduce: found | map(attribute='n'), batch_size: 3, prompt: "{{ items | join(' ') }}"}
        """,
        server,
    )
    assert [row["total"] for row in rows_in(finished(start())[0])] == ["25", "20"]


def test_an_outage_leaves_rows_pending(start, pipeline, write, fake_server, tmp_path):
    write("rows.jsonl", numbered(20))
    pipeline(TWO_STEPS + "max_outage: 0", fake_server(Failure(503)), retries=0)
    finished(start(), 3)
    rows = rows_in((tmp_path / "out.partial.jsonl").read_text())
    assert [row["_forge"]["status"] for row in rows] == ["pending"] * 20


def test_ctrl_c_on_a_local_cluster_keeps_finished_steps_and_leaves_no_process(
    spawn_forge, pipeline, write, fake_server, wait_until, nodes, tmp_path
):
    server = fake_server(lambda call: Answer("late", delay=600) if "second" in call.prompt else "soon")
    write("rows.jsonl", numbered(1))
    pipeline(TWO_STEPS, server, api_key_env="THE_KEY")
    env = os.environ | {"RAY_TMPDIR": nodes.folder.name, "THE_KEY": KEY}
    process = spawn_forge("run", "pipeline.yaml", "--ray", "local", env=env, start_new_session=True)
    wait_until(lambda: len(server.calls) == 2 or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
    finished(process, 130)
    (row,) = rows_in((tmp_path / "out.partial.jsonl").read_text())
    assert (row["first"], row["second"], row["_forge"]["status"]) == ("soon", None, "pending")
    assert children
    wait_until(lambda: not any(map(is_alive, children)))
    logs = [each for each in Path(nodes.folder.name).rglob("*") if each.is_file()]
    assert not [each for each in logs if KEY.encode() in each.read_bytes()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_runtime_starts_once_on_each_node_and_is_stopped(
    nodes, start, pipeline, write, gguf, run_forge, wait_until
):
    write("rows.jsonl", numbered(4))
    pipeline(f"""
        endpoints: {{local: {{runtime: {{model: "{gguf}", ctx_size: 256, slots: 1}}}}}}
        input: rows.jsonl
        steps:
          said: {{prompt: "Count from {{{{ n }}}}", max_tokens: 4, allow_truncated: true}}
        """)
    process, servers = start(), set()

    def is_supervisor(each):
        return any(word.endswith("supervisor.py") for word in each.cmdline())

    def has_ended():
        for each in psutil.Process(nodes.pid).children(recursive=True):
            with suppress(psutil.Error):
                # Between fork and exec, a supervisor's child looks like one too.
                if is_supervisor(each) and not is_supervisor(psutil.Process(each.ppid())):
                    servers.add(each)
        time.sleep(0.1)
        return process.poll() is not None

    wait_until(has_ended, 180)
    stdout, _ = finished(process)
    assert all(row["said"] for row in rows_in(stdout))
    assert len(servers) == 2
    assert not any(map(is_alive, servers))
    resumed = run_forge("run", "pipeline.yaml")
    assert resumed.stdout == stdout
    assert "0 calls" in resumed.stderr
