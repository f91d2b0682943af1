"""The order in which the semaphore lets calls go, and what a cancelled call leaves behind."""

import asyncio
import random
from collections import Counter
from itertools import groupby

import pytest
from semaphore_fakes import ask, calls, now, room, semaphore, simulate, target

from forge import (
    Attempt,
    CallError,
    ErrorCode,
    ModelInfo,
    ServerInfo,
)

# Order


def test_calls_go_by_arrival_across_an_endpoints_models():
    async def main():
        gate, order = semaphore(), []

        async def call(arrival):
            slot = await gate.acquire(ask(), [target(model="xy"[arrival % 2], max_concurrent=1)], arrival)
            order.append(arrival)
            await asyncio.sleep(1)
            slot.release(None)

        await asyncio.gather(*map(call, [9, 4, 7, 2, 1, 6]))
        return order

    assert simulate(main()) == [9, 1, 2, 4, 6, 7]


async def through_models(chains, loaded=(), **options):
    """Each chain is a row's models in turn. Gives (model, calls in flight, seconds waited) for each call."""
    listing = tuple(ModelInfo(name, loaded=name in loaded) for name in "AB")
    server = ServerInfo("ollama", models=listing, loads_on_demand=True)
    gate, sent, busy = semaphore(**options), [], Counter()

    async def row(number, chain):
        for model in chain:
            start = now()
            slot = await gate.acquire(ask(), [target(model=model, of_model=4, server=server)], number)
            busy[model] += 1
            assert len(+busy) == 1 or len(loaded) == 2
            sent.append((model, busy.total(), now() - start))
            await asyncio.sleep(1)
            busy[model] -= 1
            slot.release(Attempt(slot.target, 1))
            await asyncio.sleep(0.005)

    await asyncio.gather(*(row(*each) for each in enumerate(chains)))
    return sent


def runs(items):
    return [key for key, _ in groupby(items)]


@pytest.mark.parametrize(
    ("chains", "loaded", "expected"),
    [
        (["AB"] * 500, "", "AB"),
        (["AB"] * 500, "B", "AB"),
        (["A", "B"] * 50, "B", "BA"),
        (["AAA"] * 4 + ["B"], "", "AB"),
    ],
)
def test_one_model_is_drained_before_the_next_is_loaded(chains, loaded, expected):
    sent = simulate(through_models(chains, loaded))
    assert runs(model for model, _, _ in sent) == list(expected)
    assert max(in_flight for _, in_flight, _ in sent) == 4


def test_models_that_are_loaded_together_run_together():
    assert max(in_flight for _, in_flight, _ in simulate(through_models(["A", "B"] * 20, "AB"))) == 8


@pytest.mark.parametrize(("max_wait", "wait"), [(None, 100), (5, 5)])
def test_max_wait_bounds_the_wait_for_another_model(max_wait, wait):
    sent = simulate(through_models(["A" * 100] * 4 + ["B"], max_wait=max_wait))
    assert [waited for model, _, waited in sent if model == "B"] == [pytest.approx(wait, abs=1.1)]


def document(number, length=3000):
    return (f"Document {number}. " * length)[:length]


@pytest.mark.parametrize("length", [600, 1020, 1024, 3000])
def test_interleaved_system_prompts_are_grouped_with_one_mark_each(length):
    requests = [ask(document(n % 3, length), f"How do I do {n}? " * 9) for n in range(30)]
    granted = simulate(calls(semaphore(), requests, [target(max_concurrent=2)]))
    assert runs(arrival % 3 for arrival, *_ in granted) == [0, 1, 2]
    assert {shared for *_, shared in granted} == {length}


def test_documents_under_one_system_prompt_each_stay_on_one_member():
    system = document("system")
    requests = [ask(system, f"{document(n % 8)}\nQuestion {n}") for n in range(80)]
    pool = [target(name, max_concurrent=2) for name in "ab"]
    granted = simulate(calls(semaphore(), requests, pool))
    for member in "ab":
        assert len(runs(arrival % 8 for arrival, _, endpoint, _ in granted if endpoint == member)) == 4
    assert {shared for *_, shared in granted} == {6001}
    assert granted[-1][1] == 19


def test_each_disclosed_slot_follows_its_own_document():
    server = ServerInfo("llama-server", models=(ModelInfo("m", slots=4),))
    requests = [ask(document(n // 5), str(n)) for n in range(40)]
    granted = simulate(calls(semaphore(), requests, [target(server=server)]))
    rounds = [{arrival // 5 for arrival, at, _, _ in granted if at == second} for second in range(10)]
    assert rounds == [{0, 1, 2, 3}] * 5 + [{4, 5, 6, 7}] * 5


def test_one_prefix_still_fills_the_whole_pool():
    requests = [ask(document(0), str(n)) for n in range(100)]
    granted = simulate(calls(semaphore(), requests, [target(name, max_concurrent=80) for name in "ab"]))
    assert Counter((at, endpoint) for _, at, endpoint, _ in granted) == {(0, "a"): 50, (0, "b"): 50}


def test_prompts_that_share_little_keep_their_order():
    requests = [ask("Be brief. " * (n % 2), document(n) if n % 3 else "hi") for n in range(30)]
    granted = simulate(calls(semaphore(), requests, [target(max_concurrent=1)]))
    assert [(arrival, shared) for arrival, _, _, shared in granted] == [(n, 0) for n in range(30)]


def test_a_prefix_is_noticed_among_calls_that_never_queue():
    async def main():
        gate = semaphore()
        return [(await calls(gate, [ask(document(n % 2), str(n))], [target()]))[0][3] for n in range(4)]

    assert simulate(main()) == [0, 0, 3000, 3000]


@pytest.mark.parametrize(("max_wait", "place"), [(None, 49), (5, 5), (0, 1)])
def test_max_wait_bounds_the_wait_behind_a_prefix(max_wait, place):
    requests = [ask(document(n == 1), str(n)) for n in range(50)]
    granted = simulate(calls(semaphore(max_wait=max_wait), requests, [target(max_concurrent=1)]))
    assert granted[place][0] == 1


# Cancellation


def test_a_waiter_cancelled_around_its_grant_gives_the_slot_back():
    async def main():
        gate, pool = semaphore(), [target(max_concurrent=1)]
        held = await gate.acquire(ask(), pool, 0)
        waits = [asyncio.create_task(gate.acquire(ask(), pool, n)) for n in range(5000)]
        await asyncio.sleep(1)
        for wait in waits[:2500]:
            wait.cancel()
        held.release(None)
        for wait in waits[2500:]:
            wait.cancel()
        await asyncio.wait(waits)
        assert all(wait.cancelled() for wait in waits)
        return await room(gate, pool)

    assert simulate(main()) == 1


@pytest.mark.parametrize("seed", range(25))
def test_no_slot_leaks_and_no_ceiling_breaks_whatever_happens(seed):
    rng = random.Random(seed)
    servers = {"a": ServerInfo(loads_on_demand=True), "b": ServerInfo(models=(ModelInfo("x", slots=3),))}
    gate, busy = semaphore(max_wait=rng.choice([None, 0, 2])), Counter()
    blocks = [document(n, rng.randrange(1, 900)) for n in range(3)]
    errors = [
        None,
        None,
        CallError(ErrorCode.TIMEOUT, ""),
        CallError(ErrorCode.RATE_LIMIT, "", retry_after=1),
    ]

    def pool(names, model):
        return [target(n, model, of_model=4, max_concurrent=3, rpm=60, server=servers[n]) for n in names]

    async def call():
        await asyncio.sleep(rng.randrange(20))
        request = ask(*rng.choices(blocks, k=rng.randrange(1, 6)))
        slot = await gate.acquire(
            request, pool(rng.choice(["a", "b", "ab"]), rng.choice("xy")), rng.randrange(99)
        )
        holds, attempt = [slot.target.endpoint.id, slot.target.model], None
        busy.update(holds)
        try:
            assert busy[holds[0]] <= 3
            assert busy[holds[1]] <= 4
            assert slot.shared_prefix <= sum(len(message.content) for message in request.messages)
            await asyncio.sleep(rng.randrange(3))
            attempt = Attempt(slot.target, 1, error=rng.choice(errors))
        finally:
            busy.subtract(holds)
            slot.release(attempt)

    async def main():
        tasks = [asyncio.create_task(call()) for _ in range(200)]
        for task in rng.sample(tasks, 100):
            asyncio.get_running_loop().call_at(rng.randrange(40), task.cancel)
        await asyncio.wait(tasks)
        assert not any(task.exception() for task in tasks if not task.cancelled())
        for name, model in ["ax", "ay", "bx", "by"]:
            await asyncio.sleep(400)
            await calls(gate, [ask()] * 20, pool(name, model))  # Successes lift what refusals took.
            assert await room(gate, pool(name, model), 10) == 3

    simulate(main())
