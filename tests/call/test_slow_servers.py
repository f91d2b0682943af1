"""Servers that think for long, queue in silence, or share one window among their slots."""

import asyncio
import json

import pytest
from failover_fakes import chain, endpoints_of, error_of, statuses
from semaphore_fakes import simulate

from forge import CallError, Timeouts
from forge.call.transport import Timers, Watchdog
from forge.testing import Answer, Failure, KeepAlive, Silence, StreamError

FULL = "Context size has been exceeded."


@pytest.mark.parametrize("pauses", [[330], [1, 330]], ids=["before its first token", "after it"])
def test_default_timeouts_let_a_model_think_for_minutes(pauses):
    async def send(pauses):
        watchdog = Watchdog(Timeouts(), True, Timers())
        with watchdog:
            for pause in pauses:
                await asyncio.sleep(pause)
                watchdog.progress()

    simulate(send(pauses))
    with pytest.raises(CallError, match="TIMEOUT"):
        simulate(send([10 * pause for pause in pauses]))


def test_a_retry_after_a_timeout_waits_longer_up_to_four_times(run, fake_server):
    server = fake_server(KeepAlive())
    error = error_of(run(chain(server, retries=3, timeout={"first_token": 0.05})))
    assert ("no first token in 0.2 s" in error["message"], len(server.calls)) == (True, 4)


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_that_outlasts_the_timeout_comes_on_a_retry(run, fake_server, stream):
    server = fake_server(Answer("ok", delay=0.4))
    assert statuses(run(chain(server, timeout=0.3, stream=stream))) == {"ok": 1}


@pytest.mark.parametrize("stream", [True, False])
def test_a_silent_queue_fails_no_row_and_lowers_the_limit(run, fake_server, stream):
    in_flight = []

    def answer(call):
        in_flight.append(server.in_flight)
        return Answer("ok", delay=0.03)

    server, spare = fake_server(answer, slots=1), fake_server()
    result = run(chain(server, spare, rows=90, max_concurrent=40, timeout=0.5, stream=stream))
    assert (endpoints_of(result), len(server.calls)) == (["primary"] * 90, 90)
    assert min(in_flight[30:70]) < 16


def test_a_call_that_hangs_among_answered_ones_still_times_out(run, fake_server):
    server = fake_server(lambda call: Silence() if call.prompt == "3" else Answer("ok", delay=0.02))
    result = run(chain(server, rows=20, max_concurrent=4, retries=0, timeout=0.5))
    assert statuses(result) == {"ok": 19, "failed": 1}
    assert result.rows[3]["_forge"]["error"]["code"] == "TIMEOUT"


@pytest.mark.parametrize("fault", [Failure(500, FULL), StreamError(FULL, text="half a")])
def test_calls_that_fill_a_shared_window_together_are_sent_again_with_fewer(run, fake_server, fault):
    active = {}

    async def answer(call):
        active[call.number] = False
        if len(active) > 1:
            active.update(dict.fromkeys(active, True))
        await asyncio.sleep(0.1)
        return fault if active.pop(call.number) else "ok"

    server = fake_server(answer, "llama-server", slots=4)
    result = run(chain(server, rows=6, retries=0))
    assert statuses(result) == {"ok": 6}
    assert len(server.calls) <= 6 + 4 + 2


@pytest.mark.parametrize(("faults", "model"), [(1, "fake"), (2, "large")])
def test_a_lone_call_that_finds_the_window_full_overflows_after_its_retries(run, fake_server, faults, model):
    server = fake_server([Failure(500, FULL)] * faults + ["ok"], models=("fake", "large"))
    text = json.loads(chain(server, retries=1)) | {"models": {"fake": {"on_overflow": ["large"]}}}
    assert statuses(run(json.dumps(text))) == {"ok": 1}
    assert [call.body["model"] for call in server.calls] == ["fake"] * faults + [model]
