"""A reply's identity is its request, which occurrence of it this is, and who answered."""

import asyncio
import json
import random
import signal
import sqlite3
import sys
from collections import Counter
from contextlib import closing

import pytest

from forge.store import database
from forge.testing import Answer, Failure, ToolCall

ASK = "input: in.jsonl\nsteps: {s: {prompt: '{{ text }}'}}\n"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def counting(call):
    return f"{call.number % 2} answer {call.number} to {call.prompt}"


def texts(count):
    return [{"text": f"t{n}"} for n in range(count)]


class RandomJob:
    """Few distinct values, so that many calls of a run have the same request."""

    SOURCES = ("a", "row.a", "b", "item", "earlier", "style")

    def __init__(self, chance):
        self.chance = chance
        self.rows = [self.row() for _ in range(6)]
        self.steps = {}
        self.styles = ["p"]
        self.names = (f"s{n}" for n in range(1000))
        for _ in range(3):
            self.add_step()

    def row(self):
        items = self.chance.choices("xyz", k=self.chance.randrange(4))
        return {"a": self.chance.choice("xy"), "b": self.chance.choice("xyz"), "list": items, "other": 0}

    def add_step(self):
        pick = self.chance.choice
        source = pick(self.SOURCES)
        plain = [
            name for name, step in self.steps.items() if step["source"] != "item" and step["samples"] == 1
        ]
        self.steps[next(self.names)] = {
            "source": "a" if source == "earlier" and not plain else source,
            "earlier": pick(plain) if source == "earlier" and plain else None,
            "word": pick(["Say", "Tell"]),
            "samples": pick([1, 1, 2]),
            "is_shared": pick([False, False, True]),
            "when": pick([None, None, "x", "y"]),
        }

    def edit(self):
        chance, rows, steps = self.chance, self.rows, self.steps
        name, row = chance.choice(list(steps)), chance.choice(rows)
        is_needed = any(step["earlier"] == name for step in steps.values())
        match chance.randrange(11):
            case 0:
                rows.insert(chance.randrange(len(rows)), self.row())
            case 1 if len(rows) > 2:
                rows.remove(row)
            case 2:
                chance.shuffle(rows)
            case 3:
                column = chance.choice(["a", "b", "list"])
                row[column] = self.row()[column]
            case 4:
                row["other"] += 1
            case 5:
                new = next(self.names)
                self.steps = {new if each == name else each: step for each, step in steps.items()}
                for step in steps.values():
                    step["earlier"] = new if step["earlier"] == name else step["earlier"]
            case 6 if not is_needed:
                steps[name]["samples"] = chance.choice([1, 2, 3])
            case 7:
                steps[name] |= {"word": chance.choice(["Say", "Tell"]), "when": chance.choice([None, "x"])}
            case 8:
                self.styles = chance.sample("pqx", chance.randint(1, 2))
            case 9 if len(steps) > 1 and not is_needed:
                del steps[name]
            case _:
                self.add_step()

    def text(self):
        steps = {}
        for name, step in self.steps.items():
            source = f"{step['earlier']}[0]" if step["earlier"] else step["source"]
            keys = steps[name] = {"prompt": f"{step['word']} {{{{ {source} }}}}"}
            keys |= {"for_each": "list"} if step["source"] == "item" else {}
            keys |= {"samples": step["samples"]} if step["samples"] > 1 else {}
            keys |= {"temperature": 0} if step["is_shared"] else {}
            keys |= {"when": f"b != '{step['when']}'"} if step["when"] else {}
        return f"input: in.jsonl\nmatrix: {json.dumps({'style': self.styles})}\nsteps: {json.dumps(steps)}"

    def answers(self, output):
        """Each answer in the output, with the request that it must be an answer to."""
        for row in output:
            for name, step in self.steps.items():
                if row[name] is None:
                    continue
                cells = row | row["_forge"]["matrix"] | {"row.a": row["a"], "item": None}
                subject = row[step["earlier"]][0] if step["earlier"] else cells[step["source"]]
                pairs = (
                    zip(row["list"], row[name], strict=True) if subject is None else [(subject, row[name])]
                )
                for subject, value in pairs:
                    for answer in value if step["samples"] > 1 else [value]:
                        yield (f"{step['word']} {subject}", step["is_shared"]), answer


@pytest.mark.parametrize("seed", range(12))
def test_after_any_edit_the_calls_are_exactly_the_requests_that_are_new(run, fake_server, write, seed):
    job, bought = RandomJob(random.Random(seed)), Counter()
    server = fake_server(lambda call: Answer(counting(call), delay=call.number * 7 % 5 / 1000))
    for _ in range(10):
        write("in.jsonl", job.rows)
        before, result = len(server.calls), run(job.text(), server, max_concurrent=16)
        assert result.exit_code == 0, result.stderr
        calls = Counter((call.prompt, "temperature" in call.body) for call in server.calls[before:])
        answers = list(job.answers(result.rows))
        assert [answer for (prompt, _), answer in answers if not answer.endswith(f" to {prompt}")] == []
        needed = Counter(request for request, _ in answers)
        needed = Counter({request: 1 if request[1] else count for request, count in needed.items()})
        assert len({answer for _, answer in answers}) == needed.total()
        assert calls == needed - bought
        bought += calls
        assert (run(job.text(), server).stdout, len(server.calls)) == (result.stdout, bought.total())
        job.edit()


def test_items_keep_their_answers_wherever_they_stand(run, fake_server, write):
    server, text = fake_server(counting), "input: in.jsonl\nsteps: {s: {for_each: xs, prompt: '{{ item }}'}}"
    write("in.jsonl", [{"xs": ["a", "b", "c"]}])
    a, b, c = run(text, server).rows[0]["s"]
    write("in.jsonl", [{"xs": ["c", "d", "a", "b"]}])
    assert run(text, server).rows[0]["s"] == [c, "0 answer 4 to d", a, b]


def test_editing_the_last_turn_costs_one_call(run, fake_server, write):
    server, text = fake_server(counting), "input: in.jsonl\nsteps: {s: {turns: said}}"
    for last in ("three", "four"):
        write("in.jsonl", [{"said": ["one", "two", last]}])
        run(text, server)
    assert [call.prompt for call in server.calls] == ["one", "two", "three", "four"]


def test_another_column_or_another_name_moves_no_answer(run, fake_server, write):
    server, text = fake_server(counting), "input: in.jsonl\nsteps: {s: {prompt: '{{ row.t }}'}}"
    write("in.jsonl", [{"t": "same", "n": n} for n in range(12)])
    first = [row["s"] for row in run(text, server, max_concurrent=4).rows]
    write("in.jsonl", [{"t": "same", "n": -1 if n == 5 else n} for n in range(12)])
    assert [row["s"] for row in run(text, server).rows] == first
    assert [row["renamed"] for row in run(text.replace("{s:", "{renamed:"), server).rows] == first
    assert len(server.calls) == 12


@pytest.mark.parametrize("again", [["--fresh"], []])
def test_a_stopped_fresh_run_is_carried_on(run, fake_server, write, again):
    write("in.jsonl", texts(10))
    server = fake_server(lambda call: str(call.number))
    run(ASK, server)
    assert run(ASK + "budget: {calls: 6}", server, "--fresh").exit_code == 4
    result = run(ASK, server, *again)
    assert sorted(int(row["s"]) for row in result.rows) == list(range(11, 21))
    assert (run(ASK, server, "--fresh").exit_code, len(server.calls)) == (0, 30)


def test_a_baseline_run_resumes_only_its_own_kind(run, fake_server, write):
    write("in.jsonl", texts(4))
    server, text = fake_server("good"), ASK + "checks: {c: {that: s == 'good', min_rate: 0}}\n"
    run(text, server, "-o", "old.jsonl")
    write("in.jsonl", texts(5))
    assert run(text + "budget: {calls: 3}", server, "--fresh").exit_code == 4
    server.script = "drifted"
    before = len(server.calls)
    assert run(text + "budget: {calls: 2}", server, "--baseline", "old.jsonl").exit_code == 4
    result = run(text, server, "--baseline", "old.jsonl")
    assert ({row["s"] for row in result.rows}, result.exit_code) == ({"drifted"}, 1)
    assert len(server.calls) - before == 5


def test_two_runs_at_once_buy_each_reply_once(
    pipeline, spawn_forge, fake_server, write, wait_until, tmp_path
):
    write("in.jsonl", texts(80))
    log = tmp_path / "second.log"
    log.touch()

    async def held(call):
        while "waiting for it to end" not in log.read_text():
            await asyncio.sleep(0.02)
        return counting(call)

    server = fake_server(held)
    pipeline(ASK, server)
    first = spawn_forge("run", "pipeline.yaml")
    wait_until(lambda: server.calls)
    with log.open("w") as file:
        second = spawn_forge("run", "pipeline.yaml", stderr=file)
    assert first.communicate(timeout=60)[0] == second.communicate(timeout=60)[0]
    assert (first.returncode, second.returncode, len(server.calls)) == (0, 0, 80)


@posix
def test_a_run_that_waits_for_another_can_be_stopped(pipeline, spawn_forge, fake_server, wait_until):
    server = fake_server(Answer("late", delay=60))
    pipeline("steps: {s: {prompt: Hi}}", server)
    spawn_forge("run", "pipeline.yaml")
    wait_until(lambda: server.calls)
    second = spawn_forge("run", "pipeline.yaml")
    assert "waiting for it to end" in second.stderr.readline()
    second.send_signal(signal.SIGTERM)
    assert (second.wait(30), len(server.calls)) == (143, 1)


@pytest.mark.parametrize(
    ("bad", "fix"), [(Answer("cut", finish_reason="length"), "raise max_tokens"), (Failure(400, "no"), "no")]
)
def test_a_step_whose_first_results_all_fail_is_given_up(run, fake_server, write, bad, fix):
    write("in.jsonl", texts(400))
    server = fake_server(lambda call: bad if call.prompt.startswith("bad") else "fine")
    text = "input: in.jsonl\nmatrix: {m: [bad, good]}\nsteps: {s: {prompt: '{{ m }} {{ text }}'}}\n"
    result = run(text, server, max_concurrent=4)
    statuses = Counter((row["_forge"]["matrix"]["m"], row["_forge"]["status"]) for row in result.rows)
    assert (result.exit_code, statuses["good", "ok"]) == (3, 400)
    assert 50 <= statuses["bad", "failed"] == len(server.calls) - 400 <= 58
    assert "the first 50 results of 's' all failed" in result.stderr
    assert fix in result.stderr.split("Stopped:")[1]
    tolerant = run(text + "max_failed_rows: 100%", server, max_concurrent=4)
    assert Counter(row["_forge"]["status"] for row in tolerant.rows) == {"ok": 400, "failed": 400}


def test_another_server_with_a_model_of_the_same_name_is_asked_again(run, fake_server):
    one, two, text = fake_server("one"), fake_server("two"), "steps: {s: {prompt: Hi}}\n"
    run(text, one)
    moved = run(text, two)
    assert (moved.rows[0]["s"], "revision" in moved.stderr) == ("two", True)
    assert (run(text, one).rows[0]["s"], len(one.calls)) == ("one", 1)
    pinned = text + "models: {fake: {revision: r1}}"
    assert run(pinned, one).rows[0]["s"] == run(pinned, two).rows[0]["s"] == "one"


def test_many_rows_warn_once_of_another_server(run, fake_server, write):
    write("in.jsonl", texts(20))
    run(ASK, fake_server(kind="ollama", weights="one"))
    assert run(ASK, fake_server()).stderr.count("are asked again") == 1


def test_the_same_weights_elsewhere_or_a_spare_endpoint_cost_nothing(run, fake_server):
    one, two = (fake_server(name, kind="ollama", weights="same") for name in ("one", "two"))
    assert [run("steps: {s: {prompt: Hi}}", each).rows[0]["s"] for each in (one, two)] == ["one", "one"]
    main, spare = fake_server("main"), fake_server("spare")
    run("steps: {s: {prompt: Ho}}", main)
    both = {"a": {"url": main.url, "model": "fake"}, "b": {"url": spare.url, "model": "fake", "priority": 1}}
    assert run(f"endpoints: {json.dumps(both)}\nsteps: {{s: {{prompt: Ho}}}}").rows[0]["s"] == "main"
    assert (len(main.calls), len(spare.calls)) == (1, 0)


def test_a_tool_that_raised_is_reported_and_tried_again(run, fake_server, write, tmp_path):
    write(
        "tools.py",
        """
        import pathlib
        import forge

        def price(item: str) -> str:
            if not pathlib.Path("up").exists():
                raise ConnectionError("the shop is down")
            return "12"

        @forge.hookimpl
        def forge_tools():
            return {"price": price}
        """,
    )
    ask = Answer(tool_calls=[ToolCall("price", {"item": "bell"})])
    server = fake_server(
        lambda call: call.body["messages"][-1]["content"] if call.body["messages"][1:] else ask
    )
    text = "plugins: [tools.py]\nsteps: {s: {prompt: Cost, tools: [price]}}"
    result = run(text, server, "--summary", "s.json")
    assert result.rows[0]["_forge"]["steps"]["s"]["tool_errors"] == [
        "price: ConnectionError: the shop is down"
    ]
    assert "Row 1, s: price: ConnectionError: the shop is down" in result.stderr
    assert json.loads((tmp_path / "s.json").read_text())["tool_errors"]["rows"] == 1
    write("up", "")
    (row,) = run(text, server).rows
    assert (row["s"], "tool_errors" in row["_forge"]["steps"]["s"], len(server.calls)) == ("12", False, 3)


@pytest.mark.parametrize("damage", ["x'7b22'", "replace(CAST(reply AS TEXT), 'answer', 'ANSWER')"])
def test_a_damaged_reply_is_asked_again(run, run_forge, fake_server, write, tmp_path, damage):
    write("in.jsonl", texts(3))
    server = fake_server(counting)
    run(ASK, server)
    with closing(sqlite3.connect(tmp_path / ".forge/store.sqlite")) as db, db:
        db.execute(f"UPDATE replies SET reply = {damage} WHERE id = 2")
    assert run_forge("store", "info", "pipeline.yaml").exit_code == 0
    result = run(ASK, server)
    assert (result.exit_code, len(server.calls), "ANSWER" in result.stdout) == (0, 4, False)
    assert (run(ASK, server).stdout, len(server.calls)) == (result.stdout, 4)


def test_a_damaged_database_is_set_aside_and_the_rest_is_kept(run, fake_server, write, tmp_path):
    write("in.jsonl", texts(300))
    server = fake_server(lambda call: f"{call.prompt} {'long ' * 100}".strip())
    first = run(ASK, server, stream=False)
    file = tmp_path / ".forge/store.sqlite"
    data = bytearray(file.read_bytes())
    page = data.index(b"t150 long") // 4096 * 4096
    data[page : page + 4096] = b"\xff" * 4096
    file.write_bytes(data)
    result = run(ASK, server, stream=False)
    assert (result.stdout, "was damaged" in result.stderr) == (first.stdout, True)
    assert 300 < len(server.calls) < 340
    assert len(list(file.parent.glob("store.damaged-*.sqlite"))) == 1


@pytest.mark.parametrize(("kind", "is_wal"), [("nfs4", False), ("lustre", False), ("ext4", True)])
def test_a_store_on_a_network_file_system_has_no_wal(
    run, fake_server, write, tmp_path, monkeypatch, kind, is_wal
):
    mounts = write("mounts", f"/dev/a / ext4 rw 0 0\nhost:/home {tmp_path.resolve()} {kind} rw 0 0\n")
    monkeypatch.setattr(database, "MOUNT_TABLE", mounts)
    server = fake_server(counting)
    assert run("steps: {s: {prompt: Hi}}", server).stdout == run("steps: {s: {prompt: Hi}}", server).stdout
    with closing(sqlite3.connect(tmp_path / ".forge/store.sqlite")) as db:
        assert (db.execute("PRAGMA journal_mode").fetchone() == ("wal",), len(server.calls)) == (is_wal, 1)


def damage_table(file, table):
    with closing(sqlite3.connect(file)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (table,)).fetchone()
    with file.open("r+b") as opened:
        opened.seek((page - 1) * 4096)
        opened.write(b"\xff" * 4096)


def test_a_fresh_run_does_not_take_a_lost_runs_replies_for_its_own(run, fake_server, write, tmp_path):
    write("in.jsonl", texts(2))
    server = fake_server(counting)
    run(ASK, server)
    damage_table(tmp_path / ".forge/store.sqlite", "runs")
    assert ("was damaged" in run(ASK, server, "--fresh").stderr, len(server.calls)) == (True, 4)


@pytest.mark.parametrize("loses_last_id", [False, True])
def test_a_claim_on_a_lost_reply_is_not_given_a_new_one(run, fake_server, write, tmp_path, loses_last_id):
    write("in.jsonl", texts(40))
    server = fake_server(lambda call: f"{call.prompt} {'long ' * 100}".strip())
    run(ASK, server, max_concurrent=1)
    file = tmp_path / ".forge/store.sqlite"
    data = bytearray(file.read_bytes())
    page = data.rindex(b"t39 long") // 4096 * 4096
    data[page : page + 4096] = b"\xff" * 4096
    file.write_bytes(data)
    if loses_last_id:
        damage_table(file, "sqlite_sequence")
    assert "was damaged" in run(ASK, server, "--limit", 39).stderr
    write("in.jsonl", [{"text": f"other{n}"} for n in range(10)])
    run(ASK, server)
    write("in.jsonl", texts(40))
    assert [row["s"].split()[0] for row in run(ASK, server).rows] == [f"t{n}" for n in range(40)]
