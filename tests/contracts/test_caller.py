"""What a step may expect of any Caller."""

import asyncio
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from forge import Message, Request
from forge.call.cache import ReplyCache
from forge.core.calls import AskOptions, FailedEarlier, Lineage, Work
from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Route
from forge.runs.job import JobOptions, open_job
from forge.runs.plan.planner import Planner
from forge.runs.plan.replay import Replay
from forge.runs.ray.access import KeylessSettings
from forge.runs.ray.calls import CallService, CallSetup, SharedCalls, WorkerCalls
from forge.runs.ray.reports import Inbox, Outbox, Remote
from forge.runs.ray.services import DriverService, RemoteCaller
from forge.runs.sessions import calls_for, stored_session
from forge.store.replies import RunKind, Store
from forge.testing import Answer, Failure


@asynccontextmanager
async def session_of(job, store):
    scope = calls_for(job.pipeline)
    store.begin_run(RunKind())
    async with scope.service:
        with stored_session(scope, ReplyCache(store, RunKind()), job.pipeline.config.plugins, 0) as session:
            yield scope, session


@asynccontextmanager
async def stored(job, store):
    async with session_of(job, store) as (_, session):
        yield session.caller


@asynccontextmanager
async def replay(job, store):
    caller = Replay(job, store, runs_code=False)
    async with caller.scope.service:
        yield caller


@asynccontextmanager
async def plan(job, store):
    planner = Planner(job, store, runs_code=False, batch=False)
    async with planner.replay.scope.service:
        yield SimpleNamespace(ask=planner.ask, stored=planner.replay.stored)


@asynccontextmanager
async def linked(outbox, *receivers):
    """What Ray does between a worker and the driver."""

    async def carry_reports():
        while True:
            outbox.answered(inbox.take(await outbox.report()))

    async with asyncio.TaskGroup() as group:
        inbox = Inbox(receivers, outbox.answered, group.create_task)
        carrying = group.create_task(carry_reports())
        yield
        carrying.cancel()


@asynccontextmanager
async def remote(job, store):
    outbox = Outbox()
    async with (
        session_of(job, store) as (_, session),
        linked(outbox, DriverService(session, job.pipeline.config, print)),
    ):
        yield RemoteCaller(Remote(outbox, 0))


@asynccontextmanager
async def on_worker(job, store):
    config, outbox = job.pipeline.config, Outbox()
    async with session_of(job, store) as (scope, session):
        setup = CallSetup(KeylessSettings.of(config), {}, {}, store.run, set(), False)
        settings, others = setup.settings.with_keys(config.folder), RemoteCaller(Remote(outbox, 0))
        caller = WorkerCalls(setup, settings, config.plugins, 1, outbox, Remote(outbox, 1), others)
        calls = CallService(SharedCalls(scope, session.caller.cache, {}, None), print)
        async with caller.scope.service, linked(outbox, DriverService(session, config, print), calls):
            yield caller
            await caller.window(Route(), AskOptions(Lineage("s")))  # Its last replies go with this.


BUYING = [stored, remote, on_worker]
every_caller = pytest.mark.parametrize("kind", [*BUYING, replay, plan])
buying_callers = pytest.mark.parametrize("kind", BUYING)


@pytest.fixture
def using(pipeline, tmp_path):
    """Give what `work(caller)` returns, or its CallError. Each use is a new run on the same store."""

    def using(kind, server, work):
        path = pipeline("steps: {s: {prompt: Hi}}", server)

        async def main():
            with open_job(JobOptions(path)) as job, closing(Store(tmp_path / ".forge", path)) as store:
                async with asyncio.timeout(30), kind(job, store) as caller:
                    try:
                        return await work(caller)
                    except CallError as error:
                        return error

        return asyncio.run(main())

    return using


def ask(caller, row=1, temperature=None, **how):
    request = Request((Message("user", "Hi"),), temperature=temperature)
    return caller.ask(request, Route(), AskOptions(Lineage("s", row, owner=("s", row)), **how))


def tool(caller, made):
    async def make():
        made.append(f"result {len(made) + 1}")
        return Message("tool", made[-1])

    return caller.stored(Work(("look",), 1, True), make, AskOptions(Lineage("s", 1)))


@every_caller
def test_a_stored_reply_is_given_as_its_answer_and_costs_nothing(using, fake_server, kind):
    server = fake_server("<think>Hm</think> Hello<|im_end|>")
    using(stored, server, ask)
    reply = using(kind, server, ask)
    assert (reply.text, reply.thoughts[0].text, reply.reused, len(server.calls)) == ("Hello", "Hm", True, 1)


@every_caller
def test_a_stored_reply_that_was_cut_is_no_answer_unless_allowed(using, fake_server, kind):
    server = fake_server(Answer("Hel", finish_reason="length"))
    using(stored, server, ask)
    error = using(kind, server, lambda caller: ask(caller, may_fail=True))
    assert (type(error), error.code) == (FailedEarlier, ErrorCode.TRUNCATED)
    assert using(kind, server, lambda caller: ask(caller, allow_truncated=True)).text == "Hel"
    assert len(server.calls) == 1


@every_caller
def test_a_stored_result_is_not_made_again(using, fake_server, kind):
    server, made = fake_server(), []
    using(stored, server, lambda caller: tool(caller, made))
    assert (using(kind, server, lambda caller: tool(caller, made)).content, made) == (
        "result 1",
        ["result 1"],
    )


@buying_callers
@pytest.mark.parametrize(("temperature", "calls"), [(0, 1), (1, 3)])
def test_rows_share_a_reply_only_at_temperature_0(using, fake_server, kind, temperature, calls):
    server = fake_server(lambda call: f"answer {call.number}")
    replies = using(
        kind, server, lambda caller: asyncio.gather(*(ask(caller, n, temperature) for n in (1, 2, 3)))
    )
    assert (len({reply.text for reply in replies}), len(server.calls)) == (calls, calls)


@buying_callers
def test_equal_work_at_once_is_done_once(using, fake_server, kind):
    made = []
    results = using(
        kind, fake_server(), lambda caller: asyncio.gather(tool(caller, made), tool(caller, made))
    )
    assert ([each.content for each in results], made) == (["result 1"] * 2, ["result 1"])


@buying_callers
def test_a_refused_request_raises_and_is_asked_by_the_next_run(using, fake_server, kind):
    server = fake_server([Failure(400, "not today"), "Hello"])
    error = using(kind, server, ask)
    assert (error.code, "not today" in error.message) == (ErrorCode.INVALID_REQUEST, True)
    assert using(kind, server, ask).text == "Hello"


@pytest.mark.parametrize("kind", [replay, plan])
def test_the_others_buy_nothing_run_nothing_and_keep_nothing(using, fake_server, kind):
    server, made = fake_server("Hello"), []
    using(kind, server, ask)
    assert isinstance(using(kind, server, lambda caller: tool(caller, made)), CallError)
    assert (server.calls, made) == ([], [])
    assert not using(stored, server, ask).reused
