"""`--ray` on a real cluster: two worker nodes on loopback, which cannot open the driver's files."""

import asyncio
import itertools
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

from forge.store.run_files import CALLS, lines_of
from forge.testing import Answer, Failure, ToolCall

pytestmark = [pytest.mark.real, pytest.mark.ray]

Nodes = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "ray_nodes.py"))["Nodes"]
KEY = "sk-only-the-driver-has-this"
NODE_KEY = "sk-0nlyTheN0desHaveThis1234"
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

def pid():
    import os
    return os.getpid()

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
    with Nodes(2, {"PYTHONPATH": str(site), "NODE_KEY": NODE_KEY}) as nodes:
        yield nodes


@pytest.fixture
def start(nodes, spawn_forge):
    def start(*args):
        env = os.environ | nodes.env | {"THE_KEY": KEY, "NODE_KEY": KEY}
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
              path: /v1/chat/completions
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


@pytest.mark.parametrize("flags", [(), ("--worker-calls",)])
def test_the_budget_holds_across_workers(start, pipeline, write, fake_server, tmp_path, flags):
    server = fake_server()
    write("rows.jsonl", numbered(40))
    pipeline(TWO_STEPS + "budget: {calls: 25}", server)
    finished(start(*flags), 4)
    rows = rows_in((tmp_path / "out.partial.jsonl").read_text())
    assert [row["n"] for row in rows] == list(range(40))
    assert len(server.calls) == sum(len(row["_forge"]["steps"]) for row in rows) == 25
    assert {row["_forge"]["error"]["code"] for row in rows if row["second"] is None} == {"BUDGET"}


def test_workers_call_with_their_own_key_and_the_run_is_a_plain_one(
    nodes, start, pipeline, write, fake_server, run_forge, tmp_path
):
    serial = itertools.count()

    def script(call):
        if call.prompt == "own 3":
            return Failure(400, f"no, {NODE_KEY}")
        return Answer(f"{call.prompt} #{next(serial)}", delay=0.02)

    server = fake_server(script, api_key=NODE_KEY)
    write("hooks.py", HOOKS)
    write("rows.jsonl", numbered(40))
    pipeline(
        """
        plugins: [hooks.py]
        input: rows.jsonl
        max_failed_rows: 1
        steps:
          shared: {prompt: "shared {{ n % 4 }}", temperature: 0}
          own: {prompt: "own {{ n }}"}
          drawn: {prompt: drawn}
        """,
        server,
        api_key_env="NODE_KEY",
        max_concurrent=3,
    )

    def plain():
        return run_forge("run", "pipeline.yaml", env={"NODE_KEY": NODE_KEY}).stdout

    on_ray, _ = finished(start("--worker-calls", "--summary", "summary.json", "--metrics-file", "metrics"))
    assert Counter(call.prompt.split()[0] for call in server.calls) == {"shared": 4, "own": 40, "drawn": 40}
    assert server.peak_in_flight <= 3
    assert len({row["drawn"] for row in rows_in(on_ray)}) == 40
    use = json.loads((tmp_path / "summary.json").read_text())["models"]["fake"]
    assert (use["calls"], use["failed_calls"]) == (84, 1)
    assert 'forge_request_seconds_count{model="fake"} 84' in (tmp_path / "metrics").read_text()
    assert 'forge_queue_depth{model="fake"} 0' in (tmp_path / "metrics").read_text()
    assert (tmp_path / "events.txt").read_text().count("attempt-completed") == 84
    (kept,) = tmp_path.glob(f".forge/**/{CALLS}")
    assert len(list(lines_of(kept))) == 120
    assert NODE_KEY not in on_ray + repr(list(lines_of(kept)))
    assert (plain(), len(server.calls)) == (on_ray, 85)  # The failed call is tried again.

    write("rows.jsonl", numbered(42)[::-1])
    later = rows_in(plain())
    write("rows.jsonl", numbered(43)[::-1])
    assert [row["drawn"] for row in rows_in(finished(start("--worker-calls"))[0])[:42]] == [
        row["drawn"] for row in later
    ]
    assert len(server.calls) == 85 + 5 + 3
    rays_files = [each for each in Path(nodes.folder.name).rglob("*") if each.is_file()]
    assert not [each for each in rays_files if KEY.encode() in each.read_bytes()]


def test_workers_embed_and_call_an_app_and_phases_share_the_budget(start, pipeline, fake_server):
    server = fake_server(api_key=NODE_KEY)
    pipeline(f"""
        endpoints:
          main: {{url: "{server.url}", model: fake, api_key_env: NODE_KEY, rpm: 1000}}
          app: {{url: "{server.url}", api: http, api_key_env: NODE_KEY, max_concurrent: 1}}
        budget: {{calls: 4}}
        input: {numbered(4)}
        steps:
          vector: {{embed: the same text, model: fake}}
        then:
          - steps:
              said:
                uses: http
                with:
                  endpoint: app
                  path: /v1/chat/completions
                  json: {{model: fake, messages: [{{role: user, content: "say {{{{ n }}}}"}}]}}
    """)
    rows = rows_in(finished(start("--worker-calls"), 4)[0])
    assert Counter(row["_forge"]["status"] for row in rows) == {"ok": 3, "pending": 1}
    assert (len({str(row["vector"]) for row in rows}), len(server.calls)) == (1, 4)


def test_a_key_that_the_nodes_lack_is_named_before_any_call(start, pipeline, fake_server):
    server = fake_server(api_key=KEY)
    pipeline("steps: {a: {prompt: Hi}}", server, api_key_env="THE_KEY")
    _, stderr = finished(start("--worker-calls"), 2)
    assert "on 2 of 2 nodes" in stderr
    assert "the variable THE_KEY, which holds its key, is not set" in stderr
    assert not server.calls


def test_a_killed_workers_slots_come_back_and_only_its_calls_in_flight_are_lost(
    start, pipeline, write, fake_server, wait_until
):
    killed = threading.Event()

    async def script(call):
        while call.prompt.startswith("ran 17 ") and not killed.is_set():
            await asyncio.sleep(0.01)
        return "done"

    def asked(word):
        return [call.prompt.split()[1:] for call in server.calls if call.prompt.startswith(word)]

    server = fake_server(script)
    write("hooks.py", HOOKS)
    write("rows.jsonl", numbered(40))
    pipeline(
        """
        input: rows.jsonl
        steps:
          answer: {prompt: "work {{ n }}"}
          pid: {when: answer == 'done', uses: python, with: {function: "hooks.py:pid"}}
          trace: {prompt: "ran {{ n }} {{ pid }}"}
        """,
        server,
        max_concurrent=1,
    )
    process = start("--worker-calls")
    wait_until(lambda: "17" in dict(asked("ran")))
    time.sleep(1)  # For its report. It holds the only slot, so no other call is made.
    os.kill(int(dict(asked("ran"))["17"]), signal.SIGKILL)
    killed.set()
    stdout, stderr = finished(process)
    assert [(row["n"], row["trace"]) for row in rows_in(stdout)] == [(n, "done") for n in range(40)]
    assert len(asked("work")) == 40
    assert Counter(Counter(n for n, _ in asked("ran")).values()) == {1: 39, 2: 1}
    assert "worker was lost" in stderr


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
