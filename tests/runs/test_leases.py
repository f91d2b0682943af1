"""Limits that workers share, on a simulated clock. Messages between worker and driver take 10 ms."""

import asyncio
import random
from bisect import bisect_left
from functools import partial

import pytest
from semaphore_fakes import ask, now, semaphore, simulate, target

from forge import Attempt, Usage
from forge.core.calls import RunStopped
from forge.core.settings import Ceilings, Settings
from forge.runs.ray.leases import BUDGET, Lease, LeasedBudget, LeasedSemaphore, Ledger, limits_of

DELAY = 0.01


class Cluster:
    def __init__(self, to, workers, budget=None):
        self.to = to
        self.limits = limits_of(Settings((to.endpoint,), {to.model: to.settings}), budget)
        self.ledgers = {name: Ledger(limit) for name, limit in self.limits.items()}
        self.workers = [Worker(self, workers) for _ in range(workers)]
        self.sends = []
        self.in_flight = self.peak = 0
        self.sizes = random.Random(0)

    async def run(self, calls):
        return await asyncio.gather(*(each.run(calls) for each in self.workers), return_exceptions=True)

    def busiest_minute(self, weight):
        times = [at for at, _ in self.sends]
        minutes = (self.sends[first : bisect_left(times, at + 60)] for first, at in enumerate(times))
        return max(sum(weight(tokens) for _, tokens in minute) for minute in minutes)


class Worker:
    def __init__(self, cluster, workers):
        self.cluster = cluster
        self.leases = {name: Lease(limit, self.report_soon) for name, limit in cluster.limits.items()}
        self.holders = {name: partial(self.grant, lease) for name, lease in self.leases.items()}
        for lease in self.leases.values():
            lease.share_among(workers)
        self.semaphore = LeasedSemaphore(semaphore(start_at=1000), self.leases)
        self.budget = BUDGET in self.leases and LeasedBudget(self.leases[BUDGET])
        self.is_due = self.is_dead = False
        self.finished_at = []

    def report_soon(self):
        if not self.is_due:
            self.is_due = True
            asyncio.get_running_loop().call_later(DELAY, self.report)

    def report(self):
        self.is_due = False
        for name, lease in self.leases.items():
            if not self.is_dead and (news := lease.news()):
                self.cluster.ledgers[name].update(self.holders[name], news)

    def grant(self, lease, grant):
        asyncio.get_running_loop().call_later(DELAY, lease.granted, grant)

    def die(self):
        self.is_dead = True
        self.calls.cancel()
        for name, holder in self.holders.items():
            self.cluster.ledgers[name].drop(holder)

    async def run(self, calls):
        self.calls = asyncio.gather(*map(self.call, range(calls)), return_exceptions=True)
        return [each for each in await self.calls if each]

    async def call(self, number):
        cluster, attempt = self.cluster, None
        request = ask("x" * cluster.sizes.randint(10, 300), max_tokens=50)
        slot = await self.semaphore.acquire(request, [cluster.to], number)
        try:
            reserved = self.budget and await self.budget.reserve(request, cluster.to)
            usage = Usage(len(request.messages[0].content) // 2, 20)
            cluster.sends.append((now(), usage.input_tokens + 20))
            cluster.in_flight += 1
            cluster.peak = max(cluster.peak, cluster.in_flight)
            try:
                await asyncio.sleep(1)
            finally:
                cluster.in_flight -= 1
            attempt = Attempt(cluster.to, 1, usage=usage)
            self.finished_at.append(now())
            if self.budget:
                self.budget.settle(reserved, attempt)
        finally:
            slot.release(attempt)


def ran(to, workers, calls, budget=None, first_dies_at=None):
    async def main():
        cluster = Cluster(to, workers, budget)
        if first_dies_at:
            asyncio.get_running_loop().call_later(first_dies_at, cluster.workers[0].die)
        cluster.errors = await cluster.run(calls)
        cluster.seconds = now()
        return cluster

    return simulate(main())


@pytest.mark.parametrize(("slots", "workers"), [(1, 3), (5, 8), (10, 3), (32, 4)])
@pytest.mark.parametrize("key", ["max_concurrent", "of_model"])
def test_slots_are_filled_and_never_exceeded(key, slots, workers):
    cluster = ran(target(**{key: slots}), workers, 80)
    assert (len(cluster.sends), cluster.peak) == (80 * workers, slots)
    assert cluster.seconds < 1.1 * 80 * workers / slots + 1
    assert max(each.finished_at[0] for each in cluster.workers) < 2 * workers / slots + 2


def test_a_worker_gets_the_slots_that_others_do_not_need():
    async def main():
        cluster = Cluster(target(max_concurrent=12), 4)
        await cluster.workers[0].run(120)
        return cluster.peak, now()

    assert simulate(main()) == (12, pytest.approx(10, abs=0.5))


@pytest.mark.parametrize("rpm", [0.5, 2, 50])
def test_rpm_holds_in_every_minute_and_is_used(rpm):
    cluster = ran(target(rpm=rpm), 4, 50)
    assert (len(cluster.sends), cluster.busiest_minute(lambda _: 1)) == (200, max(1, rpm))
    assert cluster.seconds < 1.05 * 60 * 200 / rpm


@pytest.mark.parametrize("tpm", [200, 3000])
def test_tpm_holds_in_every_minute_though_a_request_is_larger_than_a_share(tpm):
    cluster = ran(target(tpm=tpm, max_concurrent=6), 4, 40)
    assert len(cluster.sends) == 160
    assert 0.8 * tpm < cluster.busiest_minute(lambda tokens: tokens) <= tpm


def test_a_budget_of_calls_is_spent_to_the_last():
    cluster = ran(target(max_concurrent=7), 5, 40, Ceilings(calls=101))
    errors = [error for each in cluster.errors for error in each]
    assert (len(cluster.sends), len(errors)) == (101, 99)
    assert {type(error) for error in errors} == {RunStopped}
    assert errors[0].message == "budget.calls: 101 of 101 is spent, and the next call could pass it"


def test_a_budget_of_tokens_gets_back_what_calls_did_not_use():
    cluster = ran(target(), 5, 40, Ceilings(tokens=10_000, calls=1000))
    assert 9_500 < sum(tokens for _, tokens in cluster.sends) <= 10_000


def test_a_dead_workers_slots_come_back_at_once():
    cluster = ran(target(max_concurrent=4), 2, 40, first_dies_at=2.5)
    assert (len(cluster.workers[1].finished_at), cluster.peak) == (40, 4)
    assert cluster.seconds < 13


def test_a_dead_workers_rate_comes_back_after_a_minute():
    cluster = ran(target(rpm=20), 2, 60, first_dies_at=0.5)
    assert cluster.busiest_minute(lambda _: 1) == 20
    assert len(cluster.workers[1].finished_at) == 60
    assert cluster.seconds < 3.1 * 60


def test_what_a_dead_worker_may_have_spent_stays_spent():
    cluster = ran(target(max_concurrent=4), 2, 100, Ceilings(calls=60), first_dies_at=2.5)
    assert 54 <= len(cluster.sends) <= 60
