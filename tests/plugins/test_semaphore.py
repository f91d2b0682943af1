"""The semaphore's limits and rates, against simulated servers."""

import asyncio
import logging
from collections import Counter
from statistics import mean, median

import pytest
from semaphore_fakes import (
    QuietServer,
    Server,
    ask,
    calls,
    job,
    now,
    room,
    semaphore,
    simulate,
    sizes,
    target,
)

from forge import (
    Attempt,
    CallError,
    ErrorCode,
    ModelInfo,
    ServerInfo,
    Timeouts,
    Usage,
    UsageError,
)

# Stated limits


@pytest.mark.parametrize(
    ("given", "limit"),
    [
        ({"max_concurrent": 1000}, 1000),
        ({"of_model": 3, "max_concurrent": 5}, 3),
        ({"of_model": 7, "max_concurrent": 5}, 5),
        ({"server": ServerInfo("llama-server", models=(ModelInfo("m", slots=4),))}, 4),
        ({"of_model": 6, "server": ServerInfo("llama-server", models=(ModelInfo("m", slots=4),))}, 6),
        ({"of_model": 6, "server": ServerInfo("ollama")}, 6),
        ({}, 1),
    ],
)
def test_the_limit_at_the_first_call(given, limit):
    assert simulate(room(semaphore(), [target(**given)])) == limit


@pytest.mark.parametrize("kind", ["ollama", "lmstudio"])
def test_desktop_servers_stay_at_one(kind):
    server = Server()
    simulate(job(sizes(100), (target(server=ServerInfo(kind)), server)))
    assert server.peak == 1


def test_an_endpoints_ceiling_spans_its_models_and_a_models_its_endpoints():
    async def main():
        gate = semaphore()
        await gate.acquire(ask(), [target("a", "x", max_concurrent=3)], 0)
        await gate.acquire(ask(), [target("b", "z", of_model=5)], 0)
        other_model = await room(gate, [target("a", "y", max_concurrent=3)])
        return other_model, await room(gate, [target(name, "z", of_model=5) for name in "cd"])

    assert simulate(main()) == (2, 4)


def test_new_settings_count_the_calls_already_in_flight():
    async def main():
        gate = semaphore()
        for _ in range(2):
            await gate.acquire(ask(), [target(max_concurrent=2)], 0)
        return [await room(gate, [target(max_concurrent=limit)]) for limit in (5, 1)]

    assert simulate(main()) == [3, 0]


@pytest.mark.parametrize("options", [{"max_wiat": 1}, {"max_wait": -1}])
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        semaphore(**options)


# Finding the limit


@pytest.mark.parametrize("spread", [0, 0.8])
@pytest.mark.parametrize(
    ("server", "best", "rows"),
    [({"slots": 4}, 4, 600), ({"slots": 256}, 256, 12_000), ({"refuse_above": 8}, 8, 600)],
)
def test_the_found_limit_is_nearly_as_good_as_the_best(server, best, rows, spread):
    work = sizes(rows, spread=spread)
    fixed = simulate(job(work, (target(max_concurrent=best), Server(**server))))
    assert fixed / simulate(job(work, (target(), Server(**server)))) > 0.9


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("seconds", [80, 170, 230])
def test_the_limit_is_found_when_a_reply_takes_much_of_its_timeout(seconds, stream):
    server, timeout = QuietServer(64, slowness=seconds), Timeouts(first_token=300, total=300)
    simulate(job(sizes(300, spread=0), (target(timeout=timeout, stream=stream), server)))
    assert min(at for at, in_flight in server.sends if in_flight >= 64) < 12 * seconds


@pytest.mark.parametrize(("unreachable", "limit"), [(False, 8), (True, 16)])
def test_timeouts_lower_a_stated_limit_for_a_while(unreachable, limit):
    async def main():
        gate, pool = semaphore(), [target(max_concurrent=16)]
        error = CallError(ErrorCode.TIMEOUT, "", unreachable=unreachable)
        for slot in [await gate.acquire(ask(), pool, 0) for _ in range(16)]:
            slot.release(Attempt(slot.target, 900, error=error))
        lowered = await room(gate, pool)
        await calls(gate, [ask()] * 100, pool)
        return lowered, await room(gate, pool)

    assert simulate(main()) == (limit, 16)


def test_the_limit_comes_back_down_to_a_small_server():
    servers = [Server(4) for _ in range(5)]  # By chance, a trial of twice as many sometimes seems to help.
    for seed, server in enumerate(servers):
        simulate(job(sizes(2000, seed), (target(), server), window=64))
    assert median(server.peak for server in servers) <= 32
    assert median(mean(in_flight for _, in_flight in each.sends[1000:]) for each in servers) < 12


def test_first_tokens_show_a_large_servers_room_before_its_replies_do():
    work = sizes(20_000, spread=0)
    assert sum(work) * 2 / 1000 / simulate(job(work, (target(), Server(1000, slowness=2)))) > 0.9


@pytest.mark.parametrize("slots", [1, 4, 12, 32])
def test_first_tokens_send_a_small_server_no_more_than_replies_would(slots):
    streaming, quiet = Server(slots, slowness=2), QuietServer(slots, slowness=2)
    for server in (streaming, quiet):
        simulate(job(sizes(400, spread=0), (target(), server), window=300))
    assert streaming.peak <= quiet.peak


@pytest.mark.parametrize(
    ("seconds", "limit"), [(lambda open_calls: 0.5, 64), (lambda open_calls: open_calls / 2, 4)]
)
def test_how_far_first_tokens_alone_raise_the_limit(seconds, limit):
    async def main():
        gate, pool, slots = semaphore(), [target()], []
        while await room(gate, pool, most=1):
            slots.append(await gate.acquire(ask(), pool, 0))
            slots[-1].first_token(seconds(len(slots)))
        return len(slots)

    assert simulate(main()) == limit


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("slots", "timeout"), [(1, 5), (4, 10)])
def test_a_queue_at_the_server_stays_within_the_first_token_timeout(slots, timeout, seed):
    server = Server(slots)
    simulate(job(sizes(500, seed, 0.5), (target(timeout=Timeouts(first_token=timeout)), server)))
    assert server.timeouts == 0
    assert server.peak >= slots


def test_a_client_bound_job_keeps_enough_in_flight():
    class Instant(Server):
        async def serve(self, size, begin):
            await asyncio.sleep(0.002)
            asyncio.get_running_loop().clock.now += 0.0002  # The client's own work blocks the loop.
            return now()

    work = sizes(5000)
    best = min(simulate(job(work, (target(max_concurrent=n), Instant()))) for n in (16, 64, 256))
    assert best / simulate(job(work, (target(), Instant()))) > 0.9


def test_longer_replies_are_not_taken_for_a_queue():
    work = sizes(1500) + [10 * size for size in sizes(1500)]
    fixed = simulate(job(work, (target(max_concurrent=32), Server(32))))
    assert fixed / simulate(job(work, (target(), Server(32)))) > 0.9


def test_timeouts_lower_the_found_limit():
    async def main():
        gate, pool = semaphore(), [target()]
        await calls(gate, [ask()] * 30, pool)
        before = await room(gate, pool)
        slot = await gate.acquire(ask(), pool, 0)
        slot.release(Attempt(slot.target, 300, error=CallError(ErrorCode.TIMEOUT, "")))
        return before, await room(gate, pool)

    before, after = simulate(main())
    assert 1 < after == before // 2


@pytest.mark.parametrize("stated", [4, None])
def test_a_pool_gives_its_summed_rates(stated):
    fast = target("fast", max_concurrent=stated), Server(4)
    slow = target("slow", max_concurrent=stated), Server(4, slowness=5)
    assert 2000 / simulate(job(sizes(2000), fast, slow)) > 0.9 * (4 + 4 / 5)


def test_an_idle_pool_shares_calls_that_come_one_by_one():
    async def main():
        gate, pool = semaphore(), [target("a"), target("b")]
        return Counter([(await calls(gate, [ask()], pool))[0][2] for _ in range(10)])

    assert simulate(main()) == {"a": 5, "b": 5}


# Refusals and rates


@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize("stated", [None, 64])
def test_the_limit_settles_where_refusals_begin(stated, retry_after):
    server = Server(refuse_above=8, retry_after=retry_after)
    assert simulate(job(sizes(2000), (target(max_concurrent=stated), server))) < 2000 / 8 / 0.9
    assert server.refusals < (stated or 16) - 8 + 20


@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize("stated", [None, 64])
def test_work_is_back_to_full_soon_after_an_outage(stated, retry_after):
    server = Server(64, outage=(15, 25), retry_after=retry_after)
    simulate(job(sizes(2500), (target(max_concurrent=stated), server)))
    assert min(at for at, in_flight in server.sends if at > 25 and in_flight >= 64) < 32


def test_the_limit_rises_when_refusals_stop():
    async def main():
        server = Server(refuse_above=8)
        asyncio.get_running_loop().call_at(100, setattr, server, "refuse_above", 1000)
        await job(sizes(3000), (target(max_concurrent=64), server))
        return min(at for at, in_flight in server.sends if in_flight == 64)

    assert simulate(main()) < 150


def test_a_server_that_refuses_even_one_call_is_not_hammered():
    async def main():
        server = Server(refuse_above=0)
        asyncio.get_running_loop().call_at(30, setattr, server, "refuse_above", 1000)
        await job(sizes(200), (target(), server))
        return server

    server = simulate(main())
    assert server.refusals < 40
    assert server.sends[0][0] < 31.1


@pytest.mark.parametrize(("retry_after", "wait"), [(7, 7), (60, 60), (3600, 0)])
def test_retry_after_pauses_that_endpoint_alone(retry_after, wait, caplog):
    async def main():
        gate = semaphore()
        error = CallError(ErrorCode.RATE_LIMIT, "", status=429, retry_after=retry_after)
        for slot in [await gate.acquire(ask(), [target("a", max_concurrent=9)], 0) for _ in range(5)]:
            slot.release(Attempt(slot.target, 0, error=error))
        await gate.acquire(ask(), [target("b")], 0)
        elsewhere = now()
        await gate.acquire(ask(), [target("a", "another")], 0)
        return elsewhere, now()

    with caplog.at_level(logging.INFO, "forge"):
        assert simulate(main()) == (0, wait)
    (line,) = caplog.messages
    assert line.startswith("a is busy (429)")
    assert (f"waiting {retry_after} s" in line) == bool(wait)


def busiest_minute(granted):
    times = [at for _, at, _, _ in granted]
    return max(sum(start <= at <= start + 60 for at in times) for start in times)


def test_rpm_holds_over_any_minute():
    granted = simulate(calls(semaphore(), [ask()] * 100, [target(max_concurrent=3, rpm=20)]))
    assert busiest_minute(granted) == 20
    assert granted[-1][1] < 5 * 60


def test_rpm_below_one():
    granted = simulate(calls(semaphore(), [ask()] * 3, [target(rpm=0.5)]))
    assert [at for _, at, _, _ in granted] == pytest.approx([0, 120, 240], abs=3)


@pytest.mark.parametrize("max_tokens", [None, 150])
def test_tpm_holds_and_is_settled_on_usage(max_tokens):
    requests = [ask("word " * 80, max_tokens=max_tokens)] * 200
    pool = [target(max_concurrent=50, tpm=10_000)]
    assert 48 <= busiest_minute(simulate(calls(semaphore(), requests, pool, usage=Usage(100, 100)))) <= 50


def test_a_request_larger_than_tpm_goes_alone():
    requests = [ask(max_tokens=10), ask(max_tokens=5000), ask(max_tokens=10)]
    granted = simulate(calls(semaphore(), requests, [target(max_concurrent=9, tpm=1000)]))
    assert [at for _, at, _, _ in granted] == pytest.approx([0, 60, 120], abs=2)


def test_unused_slots_cascade_at_no_cost_in_rates():
    async def main():
        gate, pool = semaphore(), [target(max_concurrent=1, rpm=2, tpm=2000)]

        async def call(arrival):
            slot = await gate.acquire(ask(), pool, arrival)
            await asyncio.sleep(0)
            slot.release(None)

        await asyncio.gather(*map(call, range(5000)))
        return now()

    assert simulate(main()) == 0
