"""Two servers misbehave at random while forge is killed at random. Nothing is lost or bought twice.

CHAOS_ROWS, CHAOS_KILLS and CHAOS_SEED set another size; `pytest -s` prints the figures.
"""

import json
import os
import random
import signal
import sqlite3
import zlib
from collections import Counter
from contextlib import closing

import pytest

from forge.testing import Cut, Drop, Failure, KeepAlive, Raw, Silence, Stall, StreamError

ROWS = int(os.environ.get("CHAOS_ROWS", 250))
KILLS = int(os.environ.get("CHAOS_KILLS", 4))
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

    def note_stored(self, store, life):
        with closing(sqlite3.connect(f"{store.as_uri()}?mode=ro", uri=True)) as db:
            for (text,) in db.execute("SELECT CAST(reply AS TEXT) FROM replies"):
                self.stored_before.setdefault(json.loads(json.loads(text)["text"])["about"], life)


def without_endpoints(path):
    """Which of the two servers answered is the one thing that may differ."""
    for row in map(json.loads, path.read_text().splitlines()):
        for entry in row["_forge"]["steps"].values():
            del entry["endpoint"]
        yield row


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
def test_the_output_equals_a_clean_runs(fake_server, write, spawn_forge, wait_until, tmp_path):
    chance = random.Random(SEED)
    weather = Weather(random.Random(SEED))
    servers = [fake_server(weather), fake_server(weather, kind="llama-server", slots=16)]
    keys = {"model": "fake", "max_concurrent": 16, "headers": {"x-life": "${LIFE}"}}
    keys["timeout"] = {"first_token": 1, "idle": 1}
    endpoints = {f"s{n}": keys | {"url": server.url} for n, server in enumerate(servers)}
    write("pipeline.yaml", f"endpoints: {json.dumps(endpoints)}{STEPS}")
    write("rows.jsonl", [{"text": f"ticket {n} é中"} for n in range(ROWS)])
    log = (tmp_path / "log").open("w")

    def start(name, life):
        for server in servers:
            server.calls.clear()
        env = os.environ | {"FORGE_STORE": name, "LIFE": str(life)}
        return spawn_forge("run", "pipeline.yaml", "-o", f"{name}.jsonl", env=env, stderr=log)

    assert start("clean", 0).wait(PATIENCE) == 0
    expected = list(without_endpoints(tmp_path / "clean.jsonl"))
    needed = sum(len(row["_forge"]["steps"]) for row in expected)
    weather.is_calm = False

    exits = Counter()
    for life, moment in enumerate(sorted(chance.sample(range(1, needed * 3 // 4), KILLS))):
        process, moment = start("chaos", life), max(moment, weather.calls + 1)
        wait_until(lambda: weather.calls >= moment or process.poll() is not None, PATIENCE)  # noqa: B023
        process.send_signal(chance.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT]))
        exits[process.wait(PATIENCE)] += 1
        weather.note_stored(tmp_path / "chaos/store.sqlite", life + 1)
    assert exits.keys() <= {-signal.SIGKILL, 130, 143}
    assert not (tmp_path / "chaos.jsonl").exists()
    # A row can meet a fault on every try. It fails, and the next run asks again.
    for life in range(KILLS, KILLS + 5):
        if (code := start("chaos", life).wait(PATIENCE)) == 0:
            break
        assert code == 3
        weather.note_stored(tmp_path / "chaos/store.sqlite", life + 1)
    log.close()

    lost = weather.calls - weather.faults - needed
    print(f"{needed} replies needed; {weather.faults} faults; {lost} lost in flight; exits {dict(exits)}")
    assert (code, weather.bought_again) == (0, [])
    assert weather.faults and weather.stored_before
    assert list(without_endpoints(tmp_path / "chaos.jsonl")) == expected
