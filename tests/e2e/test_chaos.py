"""Two servers misbehave while forge is killed, or its disk fills, at random moments of three phases.

Nothing is lost or bought twice.
CHAOS_ROWS, CHAOS_KILLS and CHAOS_SEED set another size; `pytest -s` prints the figures.
"""

import itertools
import json
import os
import random
import signal
import sqlite3
import sys
import time
import zlib
from collections import Counter
from contextlib import closing

import pytest

from forge.testing import Cut, Drop, Failure, KeepAlive, Raw, Silence, Stall, StreamError

ROWS = int(os.environ.get("CHAOS_ROWS", 200))
KILLS = int(os.environ.get("CHAOS_KILLS", 6))
SEED = int(os.environ.get("CHAOS_SEED", 1))
FAULT_RATE = 0.06
PATIENCE = 120 + ROWS / 20

STEPS = """
input: rows.jsonl
steps:
  sort:
    prompt: "sort {{ text }}"
    schema: {type: object, properties: {urgent: {type: boolean}, about: {type: string}}, required: [urgent]}
  reply: {when: sort.urgent, prompt: "reply to {{ sort.about }}"}
  check: {prompt: "check {{ reply }}"}
checks:
  echoed: sort.about.endswith(text)
then:
  - input: {where: sort.urgent, explode: {side: "['left', 'right']"}, sort: side}
    steps:
      note: {prompt: "note {{ side }} {{ check }}"}
      vector: {embed: "{{ side }} {{ text }}", model: embedder}
    output: notes.jsonl
  - input: {group_by: [team]}
    steps:
      digest:
        reduce: rows | map(attribute='note') | list
        batch_size: 4
        prompt: "digest {{ team }} {{ items | bucket(1000000007) }}"
"""
FAULTS = [
    Drop(),
    Stall("half a"),
    Silence(),
    KeepAlive(),
    Cut("half a"),
    Cut("half a", clean=True),
    StreamError("overloaded", text="half a"),
    Failure(429, retry_after=0),
    Failure(500),
    Failure(503),
    Raw([b"data: {\xff\x00 nonsense\n\n"], content_type="text/event-stream"),
    Raw([b"<html>Sign in</html>"], content_type="text/html"),
    Raw([b'{"error": {"message": "it broke"}}'], content_type="application/json"),
]


def answer_to(call):
    """Every reply names its prompt, so a swapped or spliced one shows."""
    return {"urgent": zlib.crc32(call.prompt.encode()) % 3 == 0, "about": call.prompt}


class Weather:
    def __init__(self, chance):
        self._chance = chance
        self.is_calm = True
        self.calls = self.faults = 0
        self.stored_before = {}
        """For each stored reply's prompt, the first life that had it."""
        self.bought_again = []
        self._last_id = 0

    def __call__(self, call):
        if self.is_calm:
            return answer_to(call)
        self.calls += 1
        if int(call.headers["x-life"]) >= self.stored_before.get(call.prompt, float("inf")):
            self.bought_again.append(call.prompt)
        if self._chance.random() >= FAULT_RATE:
            return answer_to(call)
        self.faults += 1
        return self._chance.choice(FAULTS)

    def vectors(self, call):
        is_fault = not self.is_calm and self._chance.random() < FAULT_RATE
        return self._chance.choice([Failure(429, retry_after=0), Failure(503)]) if is_fault else None

    def note_stored(self, folder, life):
        query = "SELECT id, CAST(reply AS TEXT) FROM replies WHERE model = 'fake' AND id > ? ORDER BY id"
        for self._last_id, text in read_store(folder, query, self._last_id):  # noqa: B020
            self.stored_before.setdefault(json.loads(json.loads(text)["text"])["about"], life)


def read_store(folder, query, *values):
    with closing(sqlite3.connect(f"{(folder / 'store.sqlite').as_uri()}?mode=ro", uri=True)) as db:
        return db.execute(query, values).fetchall()


def fill_the_disk(process):
    """From now on, each of its writes to a file fails."""
    import resource

    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))


def without_endpoints(path):
    """Which of the two servers answered is the one thing that may differ."""
    for row in map(json.loads, path.read_text().splitlines()):
        for entry in row["_forge"]["steps"].values():
            del entry["endpoint"]
        yield row


def assert_same_rows(*paths):
    for row, expected in zip(*map(without_endpoints, paths), strict=True):
        assert row == expected


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
def test_the_output_equals_a_clean_runs(fake_server, write, spawn_forge, wait_until, tmp_path):
    chance = random.Random(SEED)
    weather = Weather(random.Random(SEED))
    servers = [
        fake_server(weather, models=["fake", "embedder"], vectors=weather.vectors, dimensions=4),
        fake_server(weather, kind="llama-server", slots=16),
    ]
    keys = {"model": "fake", "max_concurrent": 16, "headers": {"x-life": "${LIFE}"}}
    keys["timeout"] = {"first_token": 1, "idle": 1}
    endpoints = {
        f"s{n}": keys | {"url": server.url, "models": list(server.models)} for n, server in enumerate(servers)
    }
    write("pipeline.yaml", f"endpoints: {json.dumps(endpoints)}{STEPS}")
    write("rows.jsonl", [{"text": f"ticket {n} é中", "team": n // 50} for n in range(ROWS)])

    def start(name, life):
        for server in servers:
            server.calls.clear()
            server.requests.clear()
        env = os.environ | {"FORGE_STORE": name, "LIFE": str(life)}
        return spawn_forge("run", "pipeline.yaml", "-o", f"{name}.jsonl", env=env)

    def end(process):
        log = process.communicate(timeout=PATIENCE)[1]
        assert "Traceback" not in log, log
        return process.returncode, log[-2000:]

    code, log = end(start("clean", 0))
    assert code == 0, log
    (tmp_path / "notes.jsonl").rename(tmp_path / "clean-notes.jsonl")
    [(needed,)] = read_store(tmp_path / "clean", "SELECT count(*) FROM replies WHERE model = 'fake'")
    weather.is_calm = False

    exits, seconds = Counter(), 0
    disk = [None] * (sys.platform == "linux")
    endings = itertools.cycle([signal.SIGKILL, *disk, signal.SIGKILL, signal.SIGTERM, "early", signal.SIGINT])
    for life, ending in zip(range(KILLS), endings, strict=False):
        # By the replies stored, so that the moments reach every phase however many calls are lost.
        goal = (life + chance.random()) / KILLS * (needed - 60) - len(weather.stored_before)
        moment, began = weather.calls + max(1, goal), time.monotonic()
        process = start("chaos", life)
        if ending == "early":  # While it goes through stored rows, or reshapes them.
            time.sleep(seconds * chance.uniform(0.3, 0.8))
        else:
            wait_until(lambda: weather.calls >= moment or process.poll() is not None, PATIENCE)  # noqa: B023
            seconds = time.monotonic() - began
        if ending is not None:
            process.send_signal(signal.SIGKILL if ending == "early" else ending)
        elif process.poll() is None:
            fill_the_disk(process)
        code, log = end(process)
        exits[code] += 1
        # A row can meet a fault on every try. It fails, and the next run asks again.
        assert code in ((3, 70) if ending is None else (0, 3, -signal.SIGKILL, 130, 143)), log
        weather.note_stored(tmp_path / "chaos", life + 1)
    if (tmp_path / "chaos.jsonl").exists():  # A run got to its end before its signal.
        assert_same_rows(tmp_path / "chaos.jsonl", tmp_path / "clean.jsonl")
    for life in range(KILLS, KILLS + 5):
        code, log = end(start("chaos", life))
        if code == 0:
            break
        assert code == 3, log
        weather.note_stored(tmp_path / "chaos", life + 1)

    lost = weather.calls - weather.faults - needed
    print(f"{needed} replies needed; {weather.faults} faults; {lost} lost in flight; exits {dict(exits)}")
    assert (code, weather.bought_again) == (0, [])
    assert weather.faults and weather.stored_before
    ever_stored = "SELECT count(*), max(id) FROM replies"  # Vectors too.
    assert read_store(tmp_path / "chaos", ever_stored) == read_store(tmp_path / "clean", ever_stored)
    assert_same_rows(tmp_path / "chaos.jsonl", tmp_path / "clean.jsonl")
    assert_same_rows(tmp_path / "notes.jsonl", tmp_path / "clean-notes.jsonl")
