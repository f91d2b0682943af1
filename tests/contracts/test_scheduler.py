"""What a run may expect of any Scheduler: each row once and in order, however it ends."""

import json

import pytest

from forge.testing import Answer, Failure

STEPS = "input: in.jsonl\nsteps: {a: {prompt: '{{ n }}'}, b: {prompt: 'after {{ a }}'}}\n"


@pytest.fixture(params=["local", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.real])])
def schedule(request, pipeline, write, spawn_forge):
    """Run 30 rows in a process of their own. Give the exit code and the rows."""
    write("in.jsonl", [{"n": n} for n in range(30)])
    flags = ("--ray", "local") if request.param == "ray" else ()

    def schedule(text, server, *options):
        process = spawn_forge("run", pipeline(text, server), *flags, *options)
        output, _ = process.communicate(timeout=180)
        return process.returncode, [json.loads(line) for line in output.splitlines()]

    return schedule


def test_each_row_comes_once_and_in_order_though_one_is_slow_and_one_fails(schedule, fake_server):
    odd = {"0": Answer("0", delay=0.3), "5": Failure(400)}
    server = fake_server(lambda call: odd.get(call.prompt, call.prompt))
    code, rows = schedule(STEPS + "max_failed_rows: 1", server)
    assert [row.get("b") for row in rows] == [None if n == 5 else f"after {n}" for n in range(30)]
    assert (code, rows[5]["_forge"]["error"]["step"], len(server.calls)) == (0, "a", 59)


def test_a_stop_leaves_the_rest_pending_and_the_next_run_buys_only_that(schedule, fake_server):
    server = fake_server()
    code, rows = schedule(STEPS + "budget: {calls: 40}", server)
    assert (code, [row["n"] for row in rows]) == (4, list(range(30)))
    assert {row["_forge"]["status"] for row in rows} - {"ok"} == {"pending"}
    code, rows = schedule(STEPS, server)
    assert (code, [row["b"] for row in rows]) == (0, [f"after {n}" for n in range(30)])
    assert len(server.calls) == 60


def test_no_round_is_begun_once_the_verdict_is_known(schedule, fake_server, write):
    write("in.jsonl", [{"n": n} for n in range(300)])
    server = fake_server()
    code, rows = schedule(STEPS + "checks: {c: {that: b != a, min_rate: 0.85}}", server, "--until-decided")
    assert (code, len(rows), len(server.calls)) == (0, 48, 96)
