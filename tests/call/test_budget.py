"""The budget is a ceiling at any concurrency, and costs count cached tokens rightly."""

import asyncio
import random
from collections import Counter
from fractions import Fraction

import pytest
from call_scopes import calls_of
from failover_fakes import until

import forge
from forge import CallError, Message, Request
from forge.call.budget import Budget
from forge.call.scope import CallScope
from forge.core.settings import Ceilings, Route
from forge.testing import Answer, Cut, Failure, Usage

JOB = """
input: rows.jsonl
models: {fake: {price: {input: 1000, output: 2000}}}
steps:
  answer: {prompt: "{{ n }}", max_tokens: 100}
"""
DEAR = Answer("x", usage=Usage(50, 100), delay=0.01)  # $0.25 and 150 tokens


@pytest.fixture(autouse=True)
def _rows(write):
    write("rows.jsonl", [{"n": n} for n in range(200)])


@pytest.mark.parametrize("budget", ["calls: 20", "tokens: 3000", "usd: 5"])
def test_the_ceiling_holds_with_64_in_flight_and_a_larger_budget_resumes(run, fake_server, budget):
    server = fake_server(DEAR)
    stopped = run(JOB + f"budget: {{{budget}}}", server, max_concurrent=64)
    assert (stopped.exit_code, len(server.calls) in (19, 20)) == (4, True)
    statuses = [row["_forge"]["status"] for row in stopped.rows]
    assert (statuses.count("ok"), statuses.count("pending")) == (len(server.calls), 200 - len(server.calls))
    assert run(JOB + f"budget: {{{budget}0}}", server, max_concurrent=64).exit_code == 0
    assert len(server.calls) == 200


def test_retries_and_repairs_count(run, fake_server):
    server = fake_server([Failure(500, retry_after=0), "not JSON"])
    text = "steps: {a: {prompt: Hi, schema: {type: object}, repairs: 9}}\nbudget: {calls: 3}"
    assert (run(text, server).exit_code, len(server.calls)) == (4, 3)


def test_a_reply_that_was_cut_off_is_taken_to_cost_the_most_that_it_could(run, fake_server):
    server = fake_server(Cut("half"))
    text = "steps: {a: {prompt: Hi, max_tokens: 1000}}\nbudget: {tokens: 2000}"
    assert (run(text, server).exit_code, len(server.calls)) == (4, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps: {a: {prompt: Hi}}\nbudget: {tokens: 9}", "needs its max_tokens"),
        ("steps: {a: {prompt: Hi, max_tokens: 5}}\nbudget: {usd: 1}", "'fake' has no price"),
        (
            "models: {fake: {price: 0, fallback: [dear]}}\n"
            "steps: {a: {prompt: Hi, max_tokens: 5}}\nbudget: {usd: 1}",
            "'dear' has no price",
        ),
        (
            "steps: {a: {prompt: Hi, max_tokens: 5, extra_body: {n_predict: 8}}}\nbudget: {tokens: 900}",
            "extra_body sets 'n_predict'",
        ),
    ],
)
def test_a_budget_that_could_not_be_kept_is_refused(run, fake_server, text, cause):
    server = fake_server()
    result = run(text, server)
    assert (result.exit_code, cause in result.stderr, server.calls) == (2, True, [])


@pytest.mark.parametrize(("kind", "usd"), [("openai", 0.51), ("anthropic", 0.535)])
def test_cached_tokens_cost_their_own_price(pipeline, fake_server, kind, usd):
    written = 100 if kind == "anthropic" else 0
    server = fake_server(Answer("x", usage=Usage(1000, 20, 600, written)), kind=kind)
    text = """
    models: {fake: {price: {input: 1000, output: 2500, cached_input: 100}}}
    steps: {a: {prompt: Hi}}
    """
    assert forge.run(pipeline(text, server)).summary.models["fake"].usd == pytest.approx(usd)


@pytest.mark.parametrize("seed", range(12))
def test_the_budget_is_never_passed_whatever_the_server_does(run, fake_server, timings, seed):
    timings(first_backoff=0.001, first_rest=0.001)
    chance, billed = random.Random(seed), Counter()
    name, top = [("calls", 40), ("tokens", 2500), ("usd", 4)][seed % 3]
    top = chance.randint(top // 4, top)

    def script(call):
        billed["calls"] += 1
        if chance.random() < 0.1:
            return Failure(chance.choice([429, 500]), retry_after=0)
        read, written = chance.randint(1, 12), chance.choice([100, 100, chance.randint(1, 100)])
        billed.update(tokens=read + written, usd=Fraction(read + 2 * written, 1000))
        text = chance.choice(["1", "1", "1", "needs repair", None])
        usage = Usage(read, written)
        return Answer(text, usage=usage, delay=chance.random() / 200) if text else Cut("half")

    text = JOB.replace("100}", "100, samples: 2, schema: {type: integer}}") + f"budget: {{{name}: {top}}}"
    result = run(text, fake_server(script), max_concurrent=chance.choice([1, 7, 64]))
    assert f"BUDGET: budget.{name}" in result.stderr
    assert 0 < billed[name] <= top


def test_a_call_that_is_called_off_while_it_waits_for_budget_costs_nothing(pipeline, fake_server):
    server = fake_server(Answer("ok", usage=Usage(1, 1), delay=0.2))
    request = Request((Message("user", "hi"),), max_tokens=600)

    async def main():
        async with calls_of(pipeline("steps: {s: {prompt: Hi}}", server, max_concurrent=4)) as scope:
            scope.budget = Budget(Ceilings(tokens=1000))
            task = CallScope(scope.service, budget=scope.budget)
            first = asyncio.create_task(scope.live(request, Route()))
            await until(lambda: server.calls)
            waiting = asyncio.create_task(task.live(request, Route()))
            await asyncio.sleep(0.05)
            task.halt()
            await first
            with pytest.raises(CallError, match="ABORTED"):
                await waiting
            return await scope.live(request, Route())

    assert (asyncio.run(main()).text, len(server.calls)) == ("ok", 2)
