"""Retries, the breaker and outages in a run. Waits are scaled down about fifty times."""

import asyncio
import json
import time
from collections import Counter

import pytest
from failover_fakes import (
    SHORT_WAITS,
    chain,
    down_for,
    endpoints_of,
    error_of,
    fails_on,
    statuses,
)

from forge.testing import Answer, Cut, Failure, KeepAlive, Silence, Stall, StreamError


@pytest.fixture(autouse=True)
def short_waits(timings):
    timings(**SHORT_WAITS)


def test_a_lasting_429_costs_each_endpoint_its_retries_and_no_more(run, fake_server):
    times = []

    def limited(call):
        times.append(time.monotonic())
        return Failure(429, retry_after=0.1)

    servers = fake_server(limited), fake_server(limited)
    result = run(chain(*servers, retries=1))
    assert [len(server.calls) for server in servers] == [2, 2]
    assert min(times[1] - times[0], times[3] - times[2]) > 0.09
    assert (result.exit_code, error_of(result)["code"]) == (3, "RATE_LIMIT")


def test_a_long_retry_after_is_honoured_by_every_row(run, fake_server):
    server = fake_server(Failure(429, retry_after=3600))
    result = run(chain(server, rows=20, max_outage=0.2, max_concurrent=1))
    assert (len(server.calls), statuses(result)) == (1, {"pending": 20})


def test_429_above_eight_in_flight_fails_no_row(run, fake_server):
    busy = []

    async def script(call):
        if len(busy) >= 8:
            return Failure(429, retry_after=0.02)
        busy.append(call)
        await asyncio.sleep(0.03)
        busy.remove(call)
        return "ok"

    server = fake_server(script)
    result = run(chain(server, rows=200, max_concurrent=32, retries=0))
    assert statuses(result) == {"ok": 200}
    assert 200 < len(server.calls) < 280
    assert "primary is busy (429); waiting 0.02 s" in result.stderr


def test_work_leaves_a_stopped_primary_and_returns(spawn_forge, pipeline, fake_server, wait_until):
    primary, backup = (fake_server(Answer("ok", delay=0.01)) for _ in range(2))

    async def slow_until_primary_is_back(call):
        await asyncio.sleep(0.1 if call.number > 20 else 0)
        return "ok"

    backup.script = slow_until_primary_is_back
    process = spawn_forge(
        "run", pipeline(chain(primary, backup, rows=500, max_concurrent=4)), "-o", "o.jsonl"
    )
    wait_until(lambda: len(primary.calls) >= 40)
    primary.stop()
    before = len(primary.calls)
    wait_until(lambda: len(backup.calls) >= 20)
    primary.start()
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    assert len(primary.calls) > before + 100
    assert len(primary.calls) + len(backup.calls) <= 504
    assert "is serving again" in stderr


def test_few_calls_are_wasted_on_a_failing_primary(run, fake_server, timings):
    timings(first_rest=60)
    primary = fake_server(lambda call: "ok" if call.number <= 40 else Failure(502))
    result = run(chain(primary, fake_server(), rows=200, max_concurrent=4))
    assert Counter(endpoints_of(result)) == {"primary": 40, "backup": 160}
    assert len(primary.calls) <= 40 + 12


def test_an_open_breaker_lets_one_probe_through_at_a_time(run, fake_server):
    probing, crowds = [], []

    async def script(call):
        if call.number > 12:
            return "ok"
        if call.number > 6:  # Past the four first sent, and the two that took their slots.
            probing.append(call)
            await asyncio.sleep(0.02)
            crowds.append(len(probing))
            probing.remove(call)
        return Failure(502)

    result = run(chain(fake_server(script), rows=30, max_concurrent=4))
    assert statuses(result) == {"ok": 30}
    assert crowds == [1] * 6


@pytest.mark.parametrize(
    ("status", "rows", "after"), [(503, 1, 0), (503, 60, 0), (503, 60, 20), (500, 60, 20), (429, 60, 20)]
)
def test_the_run_waits_out_an_outage_of_its_only_endpoint(run, fake_server, status, rows, after):
    server = fake_server(down_for(0.3, Failure(status), after))
    result = run(chain(server, rows=rows, max_concurrent=4))
    assert (result.exit_code, statuses(result)) == (0, {"ok": rows})
    assert len(server.calls) < rows + 30


def test_replies_that_were_under_way_do_not_hide_an_outage(run, fake_server):
    server = fake_server(down_for(0.5, Failure(503), after=5, delay=0.015))
    assert statuses(run(chain(server, rows=7, max_concurrent=8, retries=3))) == {"ok": 7}


def test_after_max_outage_rows_stay_pending_and_a_rerun_finishes_them(run, fake_server):
    server = fake_server(down_for(60, Failure(503), after=5))
    text = chain(server, rows=30, max_outage=0.2, max_concurrent=1)
    result = run(text)
    assert (result.exit_code, statuses(result)) == (3, {"ok": 5, "pending": 25})
    assert "max_outage" in result.stderr
    server.script, server.calls[:] = "ok", []
    assert (run(text).exit_code, len(server.calls)) == (0, 25)


def test_a_server_that_comes_back_without_the_model_stops_the_run(run, fake_server, timings):
    timings(between_health_probes=0.05)

    def script(call):
        server.routes = {"GET /v1/models": {"data": [{"id": "other", "owned_by": "vllm"}]}}
        return Failure(503)

    server = fake_server(script, "vllm")
    result = run(chain(server, rows=5))
    assert statuses(result) == {"pending": 5}
    assert "does not list 'fake'" in result.stderr
    assert "max_outage" not in result.stderr


@pytest.mark.parametrize("poisoned", [0, 10, 19])
def test_one_row_that_always_gets_a_500_just_fails(run, fake_server, poisoned):
    server = fake_server(fails_on({poisoned}))
    result = run(chain(server, rows=20))
    assert statuses(result) == {"ok": 19, "failed": 1}
    assert result.rows[poisoned]["_forge"]["error"]["code"] == "SERVER"
    assert len(server.calls) == 22


@pytest.mark.parametrize("in_flight", [1, 16])
@pytest.mark.parametrize("poisoned", [range(0, 90, 3), range(20, 35)], ids=["spread", "together"])
def test_many_such_rows_fail_in_the_first_run_and_in_the_rerun(run, fake_server, poisoned, in_flight):
    server = fake_server(fails_on(poisoned))
    text = chain(server, rows=120, max_concurrent=in_flight)
    expected = {"ok": 120 - len(poisoned), "failed": len(poisoned)}
    assert statuses(run(text)) == expected
    server.calls.clear()
    assert statuses(run(text)) == expected
    assert len(server.calls) == 3 * len(poisoned)


@pytest.mark.parametrize(
    "steps",
    [
        {"say": {"prompt": "{{ n }}"}},
        {"say": {"prompt": "{{ n }}", "samples": 5}},
        {name: {"prompt": "{{ n }}"} for name in "abcd"},
    ],
    ids=["one call", "samples", "steps"],
)
def test_a_last_row_that_always_gets_a_500_is_no_outage(run, fake_server, steps):
    async def script(call):
        return await asyncio.sleep(0.1, Failure(500)) if call.prompt == "5" else "ok"

    text = json.loads(chain(fake_server(script), rows=6, max_outage=1, max_concurrent=32))
    assert statuses(run(json.dumps(text | {"steps": steps}))) == {"ok": 5, "failed": 1}


def test_such_rows_at_the_very_end_pass_for_an_outage_only_once(run, fake_server):
    server = fake_server(fails_on(range(5, 17)))
    text = chain(server, rows=17, max_outage=1, max_concurrent=1)
    assert statuses(run(text))["pending"] >= 10  # Two may spend their retries before a third is asked.
    assert statuses(run(text)) == {"ok": 5, "failed": 12}


def test_a_row_that_fails_on_the_backup_does_not_wait_for_the_primary(run, fake_server):
    primary, backup = fake_server(Failure(503)), fake_server(fails_on({10}))
    result = run(chain(primary, backup, rows=30, max_outage=1, max_concurrent=2))
    assert statuses(result) == {"ok": 29, "failed": 1}


def test_a_chain_that_was_never_reachable_stops_the_run_and_names_each_cause(run, fake_server):
    servers = fake_server(), fake_server()
    for server in servers:
        server.stop()
    result = run(chain(*servers, rows=50))
    assert (result.exit_code, statuses(result)) == (3, {"pending": 50})
    assert "max_outage" not in result.stderr
    for id, server in zip(("primary", "backup"), servers, strict=True):
        assert f"{id} (127.0.0.1:{server.port}): TRANSPORT: cannot connect" in result.stderr


def test_an_exhausted_chain_fails_the_row_with_each_cause(run, fake_server):
    primary, backup = fake_server(Failure(500, "it broke")), fake_server(Cut("He"))
    message = error_of(run(chain(primary, backup)))["message"]
    assert f"primary (127.0.0.1:{primary.port}): SERVER: HTTP 500: it broke" in message
    assert f"backup (127.0.0.1:{backup.port}): STREAM_CLOSED" in message


def test_a_chain_with_only_permanent_faults_stops_the_run(run, fake_server):
    servers = fake_server(Failure(402, "No credit")), fake_server(Failure(404, code="model_not_found"))
    result = run(chain(*servers, rows=50))
    assert (result.exit_code, statuses(result)) == (3, {"pending": 50})
    assert [len(server.calls) for server in servers] == [1, 1]


@pytest.mark.parametrize(
    "failure", [Failure(400, "Your credit balance is too low"), Failure(429, code="insufficient_quota")]
)
def test_no_credit_takes_the_endpoint_out(run, fake_server, failure):
    primary = fake_server(failure)
    result = run(chain(primary, fake_server(), rows=20))
    assert (len(primary.calls), endpoints_of(result)) == (1, ["backup"] * 20)


def test_a_400_about_a_prompt_fails_that_row_alone(run, fake_server):
    primary, backup = fake_server(fails_on(range(5), 400)), fake_server()
    assert statuses(run(chain(primary, backup, rows=10))) == {"failed": 5, "ok": 5}
    assert (len(primary.calls), len(backup.calls)) == (10, 0)


def test_a_refused_key_stops_the_run_and_aborts_the_waiters(run, fake_server):
    primary, backup = fake_server(Failure(401, "Bad key")), fake_server()
    result = run(chain(primary, backup, rows=50))
    assert (result.exit_code, len(primary.calls), len(backup.calls)) == (3, 1, 0)
    assert statuses(result) == {"pending": 50}
    assert Counter(row["_forge"]["error"]["code"] for row in result.rows) == {"AUTH": 1, "ABORTED": 49}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("fault", [StreamError(), Cut("Hello wo"), Cut("Hello wo", clean=True)], ids=repr)
def test_a_broken_reply_fails_over_and_is_never_spliced(run, fake_server, fault, stream):
    result = run(chain(fake_server(fault), fake_server("Hello world"), stream=stream))
    assert (result.rows[0]["say"], endpoints_of(result)) == ("Hello world", ["backup"])


@pytest.mark.parametrize(
    ("fault", "limit", "cause"),
    [
        (Silence(), "first_token", "no first token"),
        (KeepAlive(), "first_token", "no first token"),
        (Stall(), "idle", "no further token"),
    ],
)
def test_silence_times_out(run, fake_server, fault, limit, cause):
    error = error_of(run(chain(fake_server(fault), retries=0, timeout={limit: 0.3, "total": 20})))
    assert (error["code"], cause in error["message"]) == ("TIMEOUT", True)


@pytest.mark.parametrize("kind", ["generic", "llama-server"])
def test_time_in_the_queue_is_no_timeout(run, fake_server, kind):
    server = fake_server(Answer("ok", delay=0.015), kind, slots=1)
    result = run(chain(server, rows=100, timeout=1, retries=0))
    assert (statuses(result), len(server.calls)) == ({"ok": 100}, 100)
