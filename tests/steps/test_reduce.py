"""`reduce`, through the command."""

import json
import re

import pytest

from forge.testing import Failure

PROMPT = "Add up: {{ items | join(' ') }}"


def reducing(items, top="", **keys):
    step = {"reduce": "xs", "prompt": PROMPT, "temperature": 0, **keys}
    return f"{top}\ninput: {json.dumps([{'xs': items}])}\nsteps: {json.dumps({'total': step})}"


def numbers(call):
    return [int(each) for each in re.findall(r"\d+", call.prompt)]


def add(call):
    return str(sum(numbers(call)))


def error_of(result):
    assert result.exit_code == 3
    error = result.rows[0]["_forge"]["error"]
    return f"{error['code']}: {error['message']}"


def test_a_list_that_fits_is_one_call(run, fake_server):
    server = fake_server(add, kind="llama-server")
    assert run(reducing([1, 2, 3]), server).rows[0]["total"] == "6"
    assert [call.prompt for call in server.calls] == ["Add up: 1 2 3"]


@pytest.mark.parametrize("kind", ["llama-server", "ollama", "vllm"])
@pytest.mark.parametrize("items", [range(10_000, 11_500), [1, 2, 3] * 500], ids=["sparse", "dense"])
def test_every_item_counts_once_and_a_rerun_needs_no_server(run, run_forge, fake_server, kind, items):
    """Dense items are more tokens than they seem, so their parts overflow and are split."""
    server = fake_server(add, kind=kind, window=300)
    text = reducing(list(items), "max_outage: 0", max_tokens=8)
    first = run(text, server)
    assert first.rows[0]["total"] == str(sum(items))
    assert 5 < len(server.calls) < 40
    server.stop()
    assert run_forge("store", "prune", "pipeline.yaml", "--unused").exit_code == 0
    assert run(text, server).rows == first.rows


@pytest.mark.parametrize("temperature", [0, 1])
def test_one_edit_costs_few_calls(run, fake_server, temperature):
    server, items = fake_server(add), list(range(1000, 1600))
    run(reducing(items, batch_size=8, temperature=temperature), server)
    assert 85 < len(server.calls) < 130
    assert max(len(numbers(call)) for call in server.calls) == 8
    for edited in ([7, *items], items[1:], [*items[:300], 7, *items[301:]], [*items, 7]):
        before = len(server.calls)
        [row] = run(reducing(edited, batch_size=8, temperature=temperature), server).rows
        assert row["total"] == str(sum(edited))
        assert len(server.calls) - before <= 12


@pytest.mark.parametrize("count", [1, 2, 3, 5, 17])
def test_the_smallest_parts_still_end(run, fake_server, count):
    assert run(reducing([1] * count, batch_size=2), fake_server(add)).rows[0]["total"] == str(count)


def test_replies_are_reduced_as_data_and_a_plan_counts_them(run, pipeline, run_forge, fake_server):
    server = fake_server(lambda call: {"n": sum(numbers(call)), "why": "So."})
    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "why": {"type": "string"}}}
    prompt = "{% for each in items %}{{ each.n }} {{ each.why | default('') }} {% endfor %}"
    text = reducing([{"n": n} for n in range(40)], prompt=prompt, schema=schema, batch_size=5)
    pipeline(text, server)
    plan = run_forge("plan", "pipeline.yaml")
    assert (plan.exit_code, server.calls) == (0, [])
    assert run(text, server).rows[0]["total"] == {"n": 780, "why": "So."}
    assert re.search(rf"total .*\b{len(server.calls)}\b", plan.stdout), plan.stdout


def test_a_plan_takes_the_window_from_the_server(pipeline, run_forge, fake_server):
    server = fake_server(add, kind="llama-server", window=300)
    pipeline(reducing(list(range(10_000, 10_500)), max_tokens=8), server)
    plan = run_forge("plan", "pipeline.yaml")
    assert run_forge("run", "pipeline.yaml").exit_code == 0
    assert re.search(rf"total .*\b{len(server.calls)}\b", plan.stdout), plan.stdout


def test_each_round_is_a_batch(run, fake_server):
    server = fake_server(add, kind="openai")
    [row] = run(reducing(list(range(30)), batch_size=10), server, "--batch").rows
    assert row["total"] == "435"
    assert None not in (batches := {call.batch for call in server.calls})
    assert len(batches) == 2


def test_it_goes_with_for_each_and_samples(run, fake_server):
    text = reducing([[1, 2, 3], [], [4]], for_each="xs", reduce="item", samples=2, batch_size=2)
    assert run(text, fake_server(add)).rows[0]["total"] == [["6", "6"], None, ["4", "4"]]


def test_an_empty_list_is_skipped(run, fake_server):
    result = run(reducing([]), server := fake_server(add))
    assert (result.exit_code, result.rows[0]["total"], server.calls) == (0, None, [])


@pytest.mark.parametrize(
    ("items", "said"),
    [
        ([1, None, 3], "TEMPLATE: item 2 of 3 is null"),
        ("123", "TEMPLATE: reduce must give a list"),
        ([1, 2], "Give the model a context_window, or the step a batch_size"),
    ],
)
def test_a_list_that_cannot_be_reduced_costs_nothing(run, fake_server, items, said):
    assert said in error_of(run(reducing(items), server := fake_server(add)))
    assert not server.calls


def test_nulls_can_be_left_out_and_a_window_declared(run, fake_server):
    text = reducing([1, None, 3], "models: {fake: {context_window: 500}}", reduce="xs | reject('none')")
    assert run(text, fake_server(add)).rows[0]["total"] == "4"


def test_an_item_too_large_alone_is_named(run, fake_server):
    server = fake_server(add, kind="llama-server", window=300)
    assert "OVERFLOW: item 2 is too large alone" in error_of(run(reducing([1, "2 " * 400, 3]), server))


def test_replies_that_do_not_shrink_end_it(run, fake_server):
    server = fake_server("word " * 160, kind="llama-server", window=300)
    said = error_of(run(reducing(list(range(10_000, 10_300))), server))
    assert re.match(r"OVERFLOW: the replies about items \d+ to \d+ are too long to go in one prompt", said)
    assert len(server.calls) < 8


def test_a_prompt_that_cannot_take_replies_is_told_so(run, fake_server):
    text = reducing([{"n": 1}] * 3, prompt="{{ items | map(attribute='n') | join }}", batch_size=2)
    assert "so it must take replies too" in error_of(run(text, fake_server(add)))


def test_a_failed_part_fails_the_row_and_only_it_is_asked_again(run, fake_server):
    server = fake_server(lambda call: Failure(400) if 1017 in numbers(call) else add(call))
    text = reducing(items := list(range(1001, 1041)), batch_size=10)
    first, last = map(int, re.search(r"items (\d+) to (\d+):", error_of(run(text, server))).groups())
    assert first <= 17 <= last
    server.script, before = add, len(server.calls)
    assert run(text, server).rows[0]["total"] == str(sum(items))
    assert len(server.calls) == before + 2


def test_a_server_that_is_down_leaves_the_row_pending(run, fake_server, timings):
    timings(first_backoff=0.001)
    server = fake_server(add, kind="llama-server")
    server.stop()
    result = run(reducing([1, 2], "max_outage: 0"), server)
    assert "no endpoint answered" in result.stderr
    assert [row["_forge"]["status"] for row in result.rows] == ["pending"]


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ({"reduce": "xs", "prompt": "Add up."}, "the prompt does not use 'items'"),
        ({"reduce": "xs", "turns": "items"}, "it cannot go with 'reduce'"),
        ({"prompt": "{{ xs }}", "batch_size": 3}, "it needs 'reduce'"),
        ({"reduce": "xs", "prompt": PROMPT, "batch_size": 1}, "batch_size"),
        ({"reduce": "xs", "prompt": PROMPT, "when": "items == []"}, "unknown name 'items'"),
        ({"reduce": "xs", "value": "xs"}, "does not take this key"),
    ],
)
def test_a_mistake_is_found_before_any_call(run, fake_server, step, said):
    result = run(f"input: [{{xs: [1]}}]\nsteps: {json.dumps({'total': step})}", fake_server(add))
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr
