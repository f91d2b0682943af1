import json
import logging
import signal
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import forge
from forge.testing import Answer, Drop, Failure, Raw, Stall
from forge_plugins.dialects.batches import AnthropicBatches, OpenAIBatches

ONE_STEP = """
input: [{n: 1}, {n: 2}, {n: 3}]
steps:
  first: {prompt: "a {{ n }}", max_tokens: 10}
"""
TWO_STEPS = ONE_STEP + '  second: {prompt: "b {{ first }}", max_tokens: 10}\n'
BATCH = "run", "pipeline.yaml", "--batch"


@pytest.fixture(params=["openai", "anthropic"])
def server(request, fake_server):
    return fake_server(kind=request.param, models=["fake", "other"])


def sizes(server):
    return [len(batch.requests) for batch in server.batches]


def poll_route(server):
    return f"GET /v1/{'messages/' if server.kind == 'anthropic' else ''}batches/batch_1"


def polls(server):
    return sum(" ".join(request) == poll_route(server) for request in server.requests)


def values(result, step="first"):
    assert result.exit_code == 0, result.stderr
    return [row[step] for row in result.rows]


@pytest.fixture
def waiting(server, pipeline, spawn_forge, wait_until):
    """A two-step run that is waiting for its first batch."""
    server.hold_batches = True
    pipeline(TWO_STEPS, server)
    process = spawn_forge(*BATCH)
    wait_until(lambda: polls(server))
    return process


def test_rows_and_store_keys_are_those_of_a_live_run(server, run):
    batched = run(TWO_STEPS, server, "--batch")
    assert values(batched, "second") == ["b a 1", "b a 2", "b a 3"]
    assert run(TWO_STEPS, server).stdout == batched.stdout
    assert (sizes(server), len(server.calls)) == ([3, 3], 6)
    assert run(TWO_STEPS, server, "--fresh").stdout == batched.stdout
    assert [call.batch for call in server.calls[6:]] == [None] * 6


def test_a_killed_run_submits_nothing_twice(server, waiting, run_forge):
    waiting.kill()
    waiting.wait()
    server.hold_batches = False
    result = run_forge(*BATCH)
    assert values(result, "second") == ["b a 1", "b a 2", "b a 3"]
    assert (sizes(server), len(server.calls)) == ([3, 3], 6)
    assert "Attaching to batch batch_1" in result.stderr


def test_an_interrupt_leaves_the_batch_and_a_live_run_collects_it(server, waiting, run_forge):
    waiting.send_signal(signal.SIGINT)
    assert "batch_1 (3 calls) is left running" in waiting.communicate()[1]
    assert waiting.returncode == 130
    server.hold_batches = False
    assert values(run_forge("run", "pipeline.yaml"), "second") == ["b a 1", "b a 2", "b a 3"]
    assert [call.batch for call in server.calls] == ["batch_1"] * 3 + [None] * 3


def test_a_renamed_step_takes_the_calls_that_are_in_a_batch(server, waiting, run_forge, tmp_path):
    waiting.kill()
    server.hold_batches = False
    file = tmp_path / "pipeline.yaml"
    file.write_text(file.read_text().replace("first", "renamed"))
    assert [row["renamed"] for row in run_forge(*BATCH).rows] == ["a 1", "a 2", "a 3"]
    assert [call.prompt for call in server.calls].count("a 1") == 1


def test_two_runs_at_once_pay_once(server, waiting, spawn_forge):
    second = spawn_forge(*BATCH)
    assert "Another run of this pipeline" in second.stderr.readline()
    server.hold_batches = False
    assert waiting.communicate()[0] == second.communicate()[0]
    assert (waiting.returncode, second.returncode, len(server.calls)) == (0, 0, 6)


def test_a_kill_before_the_id_comes_back(server, pipeline, spawn_forge, run_forge):
    pipeline(ONE_STEP, server)
    process = spawn_forge(*BATCH)
    server.on_batch = lambda batch: process.kill() or Drop()
    process.wait()
    assert values(run_forge(*BATCH)) == ["a 1", "a 2", "a 3"]
    assert sizes(server) == [3]


def test_a_lost_answer_is_told_from_a_strangers_batch_of_the_same_size(server, run):
    run(ONE_STEP.replace("a {{", "z {{"), server, "--batch")
    (stranger,) = server.batches
    server.on_batch = lambda batch: server.batches.reverse() or Drop()
    assert values(run(ONE_STEP, server, "--batch")) == ["a 1", "a 2", "a 3"]
    assert (sizes(server), server.batches[-1]) == ([3, 3], stranger)


def test_a_batch_that_never_arrived_is_submitted_again(server, run):
    def lose_the_first(batch):
        server.on_batch = None
        server.batches.clear()
        return Failure(502)

    server.on_batch = lose_the_first
    assert values(run(ONE_STEP, server, "--batch")) == ["a 1", "a 2", "a 3"]
    assert sum(sizes(server)) == 3


def test_failed_expired_and_missing_items_are_retried(server, run):
    faults = {"a 1": Failure(500), "a 2": Stall(), "a 3": Drop()}
    server.script = lambda call: faults.pop(call.prompt, call.prompt)
    assert values(run(ONE_STEP, server, "--batch")) == ["a 1", "a 2", "a 3"]
    assert sum(sizes(server)) == 6


def test_retries_end_and_errors_keep_their_class(server, run):
    faults = {"a 1": Failure(503), "a 2": Failure(400, "no"), "a 3": Answer("cut", finish_reason="length")}
    server.script = lambda call: faults[call.prompt]
    result = run(ONE_STEP, server, "--batch", retries=1)
    codes = [row["_forge"]["error"]["code"] for row in result.rows]
    assert (result.exit_code, codes) == (3, ["SERVER", "INVALID_REQUEST", "TRUNCATED"])
    assert Counter(call.prompt for call in server.calls) == {"a 1": 2, "a 2": 1, "a 3": 1}


def test_repairs_and_fallback_go_by_batch(server, run):
    def script(call):
        return Failure(500) if call.model == "fake" else "good" if len(call.messages) > 1 else "bad"

    server.script = script
    text = "models: {fake: {fallback: [other]}}\nsteps: {first: {prompt: hi, ensure: first == 'good'}}"
    assert values(run(text, server, "--batch", retries=0)) == ["good"]
    assert sizes(server) == [1] * len(server.calls)


def test_a_batch_that_cannot_be_polled_is_not_submitted_again(server, run):
    server.routes = {poll_route(server): Failure(500)}
    result = run(ONE_STEP + "max_outage: 0.2", server, "--batch")
    assert (result.exit_code, {row["_forge"]["status"] for row in result.rows}) == (3, {"pending"})
    assert polls(server) > 1
    server.routes = {}
    assert values(run(ONE_STEP, server, "--batch")) == ["a 1", "a 2", "a 3"]
    assert sizes(server) == [3]


def test_only_fresh_gives_up_on_a_batch_that_is_gone(server, run):
    server.routes = {poll_route(server): Failure(404, "gone")}
    assert "--fresh asks again" in run(ONE_STEP + "max_outage: 0", server, "--batch").stderr
    assert values(run(ONE_STEP + "max_outage: 0", server, "--batch", "--fresh")) == ["a 1", "a 2", "a 3"]
    assert sizes(server) == [3, 3]


@pytest.mark.parametrize(
    ("results", "is_given_up"),
    [(Raw("<html>Sign in</html>"), True), (Failure(410), True), (Failure(401), False), (Failure(429), False)],
)
def test_only_fresh_gives_up_on_results_that_cannot_be_read(fake_server, run, results, is_given_up):
    server, text = fake_server(kind="anthropic"), ONE_STEP + "max_outage: 0"
    server.routes = {f"{poll_route(server)}/results": results}
    for _ in range(2):
        stopped = run(text, server, "--batch")
        assert (stopped.exit_code, "--fresh asks again" in stopped.stderr) == (3, is_given_up)
    again = run(text, server, "--batch", "--fresh")
    assert (again.exit_code, sizes(server)) == ((0, [3, 3]) if is_given_up else (3, [3]))


def test_budget_and_cost_are_at_half_price(server, run, tmp_path):
    text = ONE_STEP + "models: {fake: {price: {input: 0, output: 100000}}}\nbudget: {usd: 0.9}"
    assert run(text, server).exit_code == 4  # A live call could cost $1.
    assert len(values(run(text, server, "--batch", "--summary", "s.json"))) == 3
    assert json.loads((tmp_path / "s.json").read_text())["models"]["fake"]["usd"] == pytest.approx(0.3)


def test_a_wave_is_wider_than_the_live_window(server, run, write):
    write("rows.jsonl", [{"n": n} for n in range(1500)])
    result = run("input: rows.jsonl\nsteps: {first: {prompt: 'a {{ n }}'}}", server, "--batch")
    assert values(result) == [f"a {n}" for n in range(1500)]
    assert sizes(server) == [1500]


@pytest.mark.parametrize(("limit", "value"), [("most_requests", 2), ("most_bytes", 2900)])
def test_waves_are_split_at_the_limits(server, run, monkeypatch, limit, value):
    for api in OpenAIBatches, AnthropicBatches:
        monkeypatch.setattr(api, limit, value)
    assert len(values(run(ONE_STEP.replace("a {{", "a " * 500 + "{{"), server, "--batch"))) == 3
    assert sorted(sizes(server)) == [1, 2]


def test_only_openai_splits_by_model(server, run):
    result = run(ONE_STEP + "  second: {prompt: 'b {{ n }}', model: other}", server, "--batch")
    assert values(result, "second") == ["b 1", "b 2", "b 3"]
    assert sizes(server) == {"openai": [3, 3], "anthropic": [6]}[server.kind]


@pytest.mark.parametrize("kind", ["generic", "ollama", "vllm"])
def test_other_servers_run_live(fake_server, run, kind):
    server = fake_server(kind=kind, routes={"GET /v1/batches": {"data": []}})
    result = run(ONE_STEP, server, "--batch")
    assert values(result) == ["a 1", "a 2", "a 3"]
    assert result.stderr.count("its calls run live") == 1


def test_results_are_never_fetched_from_another_host(fake_server, run):
    other = fake_server()
    ended = {"id": "batch_1", "processing_status": "ended", "created_at": "2025-01-01T00:00:00Z"}
    ended |= {"request_counts": {}, "results_url": other.url}
    server = fake_server(kind="anthropic", routes={"GET /v1/messages/batches/batch_1": ended})
    moved = Failure(307, headers={"Location": other.url})
    server.routes["GET /v1/messages/batches/batch_1/results"] = moved
    result = run(ONE_STEP + "max_outage: 0", server, "--batch")
    assert "forge follows no redirect" in result.stderr
    assert other.requests == []


def test_a_batch_that_fails_whole_gives_its_reason(fake_server, run):
    failed = {"id": "batch_1", "status": "failed", "errors": {"data": [{"message": "line 1 is bad"}]}}
    server = fake_server(kind="openai", routes={"GET /v1/batches/batch_1": failed})
    rows = run(ONE_STEP, server, "--batch").rows
    assert [row["_forge"]["error"]["message"] for row in rows] == ["HTTP 400: line 1 is bad"] * 3


def test_a_killed_run_collects_from_the_fallback_it_had_reached(
    server, pipeline, spawn_forge, run_forge, wait_until
):
    def script(call):
        server.hold_batches = call.model == "other"
        return "spare" if call.model == "other" else Failure(500)

    server.script = script
    pipeline("models: {fake: {fallback: [other]}}\nsteps: {first: {prompt: hi}}", server, retries=0)
    process = spawn_forge(*BATCH)
    wait_until(lambda: any(request.path.endswith("batch_2") for request in server.requests))
    process.kill()
    process.wait()
    server.hold_batches = False
    assert values(run_forge(*BATCH)) == ["spare"]
    assert [call.model for call in server.calls] == ["fake", "other"]


def test_progress_names_what_is_waited_for(server, run, monkeypatch):
    monkeypatch.setattr("forge.core.limits.PROGRESS_LINE_SECONDS", 0)

    def release_once_shown(record):
        server.hold_batches &= "waiting for" not in record.getMessage()
        return True

    monkeypatch.setattr(logging.getLogger("forge"), "filters", [release_once_shown])
    server.hold_batches = True
    assert "waiting for 1 batch on main (0 of 3 calls done)" in run(ONE_STEP, server, "--batch").stderr


def test_a_refused_submission_stops_the_run_and_shows_no_key(fake_server, run, monkeypatch):
    monkeypatch.setenv("KEY", "sk-very-secret")
    server = fake_server(kind="openai", routes={"POST /v1/batches": Failure(401, "bad key sk-very-secret")})
    result = run(ONE_STEP, server, "--batch", api_key_env="KEY")
    assert (result.exit_code, server.calls) == (3, [])
    assert "bad key" in result.stderr
    assert "sk-very-secret" not in result.stderr + result.stdout


def test_the_python_api_batches(server, pipeline):
    forge.run(pipeline(ONE_STEP, server), batch=True)
    assert sizes(server) == [3]


def test_ray_takes_no_part_in_batches(server, waiting, run_forge, monkeypatch):
    assert "cannot go with --ray" in run_forge(*BATCH, "--ray", "local").stderr
    on_ray = nullcontext(SimpleNamespace(waits_for_batches=False))
    monkeypatch.setattr("forge.runs.ray.connection.connected", lambda *_: on_ray)
    result = run_forge("run", "pipeline.yaml", "--ray", "local")
    assert (result.exit_code, len(server.calls)) == (2, 3)
    assert "an earlier run left batches" in result.stderr


def test_a_bad_line_costs_one_result_and_a_bad_file_none(fake_server, run):
    server = fake_server(kind="anthropic")
    route = f"{poll_route(server)}/results"
    server.routes = {route: Raw("<html>Sign in</html>")}
    assert run(ONE_STEP + "max_outage: 0", server, "--batch").exit_code == 3
    good = [
        json.dumps({"custom_id": item, "result": {"type": "succeeded", "message": body}})
        for item, (_, body) in server.batches[0].results.items()
    ]
    server.routes = {route: Raw("\n".join([good[0][:-9], *good[1:]]))}
    assert values(run(ONE_STEP, server, "--batch")) == ["a 1", "a 2", "a 3"]
    assert sizes(server) == [3, 1]


def test_a_live_run_asks_for_a_lost_batch_at_no_cost_in_retries(fake_server, run):
    server, text = fake_server(kind="openai"), ONE_STEP + "max_outage: 0"
    server.routes = {poll_route(server): Failure(404, "gone")}
    assert run(text, server, "--batch").exit_code == 3
    assert values(run(text, server, "--fresh", retries=0)) == ["a 1", "a 2", "a 3"]
    assert [call.batch for call in server.calls[3:]] == [None] * 3


def test_shards_batch_their_own_rows_in_one_store(fake_server, run, run_forge):
    server = fake_server(kind="openai")
    for index in 1, 2:
        assert (
            run(ONE_STEP, server, "--batch", "--shard", f"{index}/2", "-o", f"{index}.jsonl").exit_code == 0
        )
    assert values(run_forge("merge", "pipeline.yaml", "1.jsonl", "2.jsonl")) == ["a 1", "a 2", "a 3"]
    assert sum(sizes(server)) == len(server.calls) == 3
