"""A batch that its owner cancels at the provider."""

import pytest

JOB = 'input: [{n: 1}, {n: 2}, {n: 3}]\nsteps: {a: {prompt: "a {{ n }}", max_tokens: 10}}'


@pytest.fixture(params=["openai", "anthropic"])
def server(request, fake_server):
    return fake_server(kind=request.param)


def cancel_the_first(server, after):
    server.on_batch = lambda batch: setattr(
        batch, "cancelled_after", after if batch.id == "batch_1" else None
    )


@pytest.mark.parametrize("finished", [0, 1])
def test_the_run_stops_and_the_next_submits_only_what_is_left(server, run, finished):
    cancel_the_first(server, finished)
    stopped = run(JOB, server, "--batch")
    assert (stopped.exit_code, len(server.batches)) == (3, 1)
    assert "batch_1 on main was cancelled" in stopped.stderr
    assert [row["_forge"]["status"] for row in stopped.rows] == ["ok"] * finished + ["pending"] * (
        3 - finished
    )
    assert [row["a"] for row in run(JOB, server, "--batch").rows] == ["a 1", "a 2", "a 3"]
    assert [len(batch.requests) for batch in server.batches] == [3, 3 - finished]


def test_a_cancellation_that_came_too_late_changes_nothing(server, run):
    cancel_the_first(server, 3)
    assert (run(JOB, server, "--batch").exit_code, len(server.batches)) == (0, 1)
