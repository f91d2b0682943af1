"""The semaphore and the metrics as a run uses them, over HTTP."""

import asyncio
import json
from itertools import groupby

import pytest

from forge.testing import Answer


@pytest.fixture
def run(run_forge, tmp_path):
    def run(server, steps, rows, *args, model="fake", more=None, **endpoint):
        pipeline = {
            "endpoints": {"test": {"url": server.url, "model": model, **endpoint}},
            "input": [{"n": n} for n in range(rows)],
            "steps": steps,
            **(more or {}),
        }
        (tmp_path / "pipeline.yaml").write_text(json.dumps(pipeline))
        result = run_forge("run", "pipeline.yaml", *args)
        assert result.exit_code == 0, result.stderr
        assert [row["n"] for row in result.rows] == list(range(rows))
        return result

    return run


ECHO = {"echo": {"prompt": "row {{ n }}"}}


def test_max_concurrent_is_reached_and_not_passed(run, fake_server):
    server = fake_server(Answer("ok", delay=0.1))
    run(server, ECHO, 18, max_concurrent=6)
    assert server.peak_in_flight == 6


def test_no_row_fails_on_a_server_that_refuses_above_eight(run, fake_server):
    server = fake_server(Answer("ok", delay=0.03), rate_limit=8)
    result = run(server, ECHO, 200, max_concurrent=16)
    assert 200 < len(server.calls) < 250
    assert "test is busy (429)" in result.stderr


def test_two_models_are_each_loaded_once(run, fake_server):
    server = fake_server(kind="ollama", models=("a", "b"), loaded=(), max_loaded=1)
    steps = {"one": {"model": "a", "prompt": "row {{ n }}"}, "two": {"model": "b", "prompt": "{{ one }}"}}
    run(server, steps, 500, model="a", max_concurrent=4)
    assert len(server.calls) == 1000
    assert len(server.loads) <= 3


def test_interleaved_prefixes_are_grouped_and_marked_for_caching(run, fake_server):
    server = fake_server("ok", kind="anthropic", models=("claude-haiku-4-5",))
    steps = {"one": {"system": "{{ ('Rule ' ~ n % 3 ~ '. ') * 2500 }}", "prompt": "row {{ n }}"}}
    run(server, steps, 30, model="claude-haiku-4-5", max_concurrent=1)
    assert len(list(groupby(call.system for call in server.calls))) == 3
    assert all("cache_control" in call.body["system"][-1] for call in server.calls)


def test_metrics_file_counts_the_run(run, fake_server, tmp_path):
    run(fake_server(), ECHO, 5, "--metrics-file", "run.prom", more={"metrics": {"prefix": "acme"}})
    lines = (tmp_path / "run.prom").read_text().splitlines()
    assert 'acme_request_seconds_count{model="fake"} 5.0' in lines
    assert 'acme_queue_depth{model="fake"} 0.0' in lines


def test_a_thousand_calls_are_held_in_flight_when_asked_for(run, fake_server):
    all_in = asyncio.Event()

    async def answer_together(call):
        if server.in_flight == 1000:
            all_in.set()
        await all_in.wait()
        return "ok"

    server = fake_server(answer_together)
    run(server, ECHO, 1100, max_concurrent=1000, timeout={"connect": 60, "total": 60}, retries=0)
    assert (server.peak_in_flight, len(server.calls)) == (1000, 1100)


def test_a_second_call_goes_once_the_first_begins_to_stream(run, fake_server):
    server = fake_server(Answer("one two three four five six", token_delay=0.3))
    run(server, ECHO, 2)
    assert server.peak_in_flight == 2
