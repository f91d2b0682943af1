"""for_each, samples, min_ok, turns, matrix, explode and images."""

import base64
import json

import pytest

from forge.testing import Answer, Failure

PNG = b"\x89PNG\r\n\x1a\n"


def refusing(word):
    return lambda call: Failure(400) if word in call.prompt else call.prompt


def error_of(row):
    return row["_forge"]["error"]["message"]


def test_for_each_keeps_order_and_pays_only_for_new_items(run, fake_server):
    server = fake_server(lambda call: f"{call.prompt}{call.number}")
    text = "vars: {xs: %s}\nsteps: {a: {for_each: xs, prompt: '{{ item }}'}}"
    first = run(text % "[x, y, x]", server).rows[0]["a"]
    assert ([each[0] for each in first], len(set(first))) == (["x", "y", "x"], 3)
    assert run(text % "[z, y, x, x]", server).rows[0]["a"] == ["z4", first[1], first[0], first[2]]


def test_for_each_needs_a_list(run, fake_server):
    server = fake_server()
    rows = run("input: [{x: []}, {x: abc}]\nsteps: {a: {for_each: x, prompt: '{{ item }}'}}", server).rows
    assert (rows[0]["a"], server.calls) == ([], [])
    assert "must give a list" in error_of(rows[1])


def test_no_model_is_asked_about_an_item_that_was_skipped_or_failed(run, fake_server):
    server = fake_server(refusing("bad"))
    result = run(
        """
        vars: {xs: [good, skip, bad]}
        steps:
          a: {for_each: xs, when: item != 'skip', min_ok: 1, prompt: "{{ item }}"}
          b: {for_each: a, samples: 2, prompt: "again {{ item }}"}
          c: {for_each: a, value: item | default('none')}
        """,
        server,
    )
    row = result.rows[0]
    assert (result.exit_code, row["a"], row["c"]) == (0, ["good", None, None], ["good", "none", "none"])
    assert (row["b"], len(server.calls)) == ([["again good"] * 2, None, None], 4)


def test_a_skipped_step_skips_only_the_items_that_need_it(run):
    row = run("""
        steps:
          off: {when: 1 > 2, value: 1}
          some: {for_each: "[1, 2]", value: off if item == 1 else item}
          every: {for_each: "[1, 2]", value: off + item}
    """).rows[0]
    assert (row["some"], row["every"]) == ([None, 2], None)


def test_one_failed_item_fails_the_row_and_only_it_is_asked_again(run, fake_server):
    server = fake_server(refusing("y"))
    text = "vars: {xs: [x, y, z]}\nsteps: {a: {for_each: xs, prompt: '{{ item }}'}}"
    assert "1 of 3 failed; item 2" in error_of(run(text, server).rows[0])
    server.script = lambda call: call.prompt
    assert (run(text, server).rows[0]["a"], len(server.calls)) == (["x", "y", "z"], 4)


def test_ensure_applies_to_each_item(run, fake_server):
    server = fake_server(lambda call: "b" if "Reply again" in call.prompt else "a")
    text = "vars: {xs: [a, b]}\nsteps: {s: {for_each: xs, prompt: 'Say {{ item }}', ensure: s == item}}"
    assert (run(text, server).rows[0]["s"], len(server.calls)) == (["a", "b"], 3)


def test_samples_count_up_the_seed_and_more_of_them_reuse_the_first(run, fake_server):
    server = fake_server(lambda call: str(call.body["seed"]))
    text = "steps: {a: {prompt: Hi, seed: 10, samples: %d}}"
    assert run(text % 2, server).rows[0]["a"] == ["10", "11"]
    assert (run(text % 4, server).rows[0]["a"], len(server.calls)) == (["10", "11", "12", "13"], 4)


@pytest.mark.parametrize(("min_ok", "value"), [(2, ["ok", None, "ok"]), (3, None)])
def test_min_ok_counts_samples(run, fake_server, min_ok, value):
    server = fake_server(lambda call: Failure(400) if call.body["seed"] == 1 else "ok")
    result = run(f"steps: {{a: {{prompt: Hi, seed: 0, samples: 3, min_ok: {min_ok}}}}}", server)
    assert (result.rows[0]["a"], result.exit_code) == (value, 0 if value else 3)


def test_min_ok_holds_for_each_items_samples(run, fake_server):
    text = "vars: {xs: [x, y]}\nsteps: {a: {for_each: xs, samples: 3, min_ok: 2, prompt: '{{ item }}'}}"
    assert "3 of 3 failed; item 2, sample 1" in error_of(run(text, fake_server(refusing("y"))).rows[0])


def test_min_ok_does_not_hide_a_spent_budget(run, fake_server):
    result = run("budget: {calls: 2}\nsteps: {a: {prompt: Hi, samples: 4, min_ok: 1}}", fake_server())
    assert (result.exit_code, result.rows[0]["_forge"]["status"]) == (4, "pending")


@pytest.mark.parametrize("keys", ["min_ok: 1", "samples: 2, min_ok: 3", "samples: 0", "samples: 1000000000"])
def test_impossible_counts_are_refused(run, fake_server, keys):
    server = fake_server()
    assert (run(f"steps: {{a: {{prompt: Hi, {keys}}}}}", server).exit_code, server.calls) == (2, [])


def test_turns_carry_history_and_an_edit_pays_from_that_turn_on(run, fake_server):
    server = fake_server(lambda call: call.prompt.upper())
    text = "vars: {says: %s}\nsteps: {a: {system: Shout, turns: says}}"
    assert run(text % "[a, b, c]", server).rows[0]["a"] == ["A", "B", "C"]
    assert [each["content"] for each in server.calls[2].messages] == ["Shout", "a", "A", "b", "B", "c"]
    assert (run(text % "[a, x, c]", server).rows[0]["a"], len(server.calls)) == (["A", "X", "C"], 5)


def test_a_repair_stays_out_of_the_history(run, fake_server):
    server = fake_server(["bad", "good"])
    run("vars: {says: [a, b]}\nsteps: {s: {turns: says, ensure: s == 'good'}}", server)
    assert [each["content"] for each in server.calls[-1].messages] == ["a", "good", "b"]


def test_turns_that_are_not_texts_cost_nothing(run, fake_server):
    server = fake_server()
    rows = run("input: [{x: abc}, {x: []}, {x: [a, ' ']}]\nsteps: {a: {turns: x}}", server).rows
    assert ([row["_forge"]["error"]["code"] for row in rows], server.calls) == (["TEMPLATE"] * 3, [])


def test_a_matrix_runs_each_combination_and_each_must_pass(run, fake_server):
    result = run(
        """
        matrix: {name: [one, two], tone: [kind, curt]}
        input: [{n: 1}, {n: 2}]
        steps: {a: {model: "{{ name }}", prompt: "{{ n }} {{ tone }}"}}
        checks: {good: {that: "'two curt' not in a", min_rate: 0.5}, some: {that: n == 1, min_rate: 0.5}}
        """,
        fake_server(lambda call: f"{call.model} {call.prompt[2:]}", models=["fake", "one", "two"]),
    )
    assert [row["a"] for row in result.rows] == ["one kind", "one curt", "two kind", "two curt"] * 2
    assert result.rows[5]["_forge"]["matrix"] == {"name": "one", "tone": "curt"}
    assert result.exit_code == 1


def test_a_model_that_the_matrix_chose_never_falls_back(run, fake_server):
    server = fake_server(lambda call: Failure(500) if call.model == "one" else "ok", models=["fake", "one"])
    text = """
        models: {one: {fallback: [fake]}}
        max_outage: 0
        matrix: {name: [one]}
        steps: {a: {model: "{{ name }}", prompt: Hi}}
    """
    assert run(text, server, retries=0).exit_code == 3
    assert {call.model for call in server.calls} == {"one"}


def test_explode_chains_pipelines_and_a_failed_row_stays_failed(run, fake_server):
    server = fake_server(lambda call: Failure(400) if call.prompt == "bad" else {"all": ["p", "q"]})
    first = "input: [{topic: ok}, {topic: bad}]\nsteps: {qs: {prompt: '{{ topic }}', schema: {type: object}}}"
    run(first, server, "-o", "first.jsonl")
    result = run("input: {path: first.jsonl, explode: {q: qs.all}}\nsteps: {a: {value: topic ~ q}}")
    assert [(row["a"], row["_forge"]["status"]) for row in result.rows] == [
        ("okp", "ok"),
        ("okq", "ok"),
        (None, "failed"),
    ]
    assert result.exit_code == 3


@pytest.mark.parametrize("explode", ["{q: text}", "{q: xs, r: 'xs[1:]'}", "{q: typo}"])
def test_explode_refuses_what_is_not_lists_of_one_length(run, write, explode):
    write("rows.jsonl", [{"text": "abc", "xs": [1, 2]}])
    result = run(f"input: {{path: rows.jsonl, explode: {explode}}}\nsteps: {{a: {{value: q}}}}")
    assert (result.exit_code, "explode" in result.stderr) == (2, True)


def test_a_changed_image_is_asked_about_again(run, fake_server, write):
    server = fake_server("seen")
    for content, calls in ((b"one", 1), (b"one", 1), (b"two", 2)):
        write("a.png", PNG + content)
        assert run("steps: {a: {prompt: Look, images: a.png}}", server).exit_code == 0
        assert len(server.calls) == calls
        assert base64.b64encode(PNG + content).decode() in json.dumps(server.calls[-1].body)


def test_only_real_images_are_sent(run, fake_server, write):
    write("notes.png", "private notes")
    server = fake_server()
    rows = "[{x: notes.png}, {x: absent.png}, {x: ''}, {x: null}]"
    result = run(f"input: {rows}\nsteps: {{a: {{prompt: Look, images: '{{{{ x }}}}'}}}}", server)
    assert ([row["_forge"]["status"] for row in result.rows], server.calls) == (["failed"] * 4, [])


def test_images_named_on_the_command_line_are_the_ones_sent(pipeline, run_forge, fake_server, write):
    server = fake_server("seen")
    write("job/p.yaml", pipeline("steps: {a: {images: '{{ path }}'}}", server).read_text())
    write("job/a.png", PNG + b"the sample")
    write("a.png", PNG + b"mine")
    assert run_forge("run", "job/p.yaml", "-i", "*.png").rows[0]["path"] == "../a.png"
    assert base64.b64encode(PNG + b"mine").decode() in json.dumps(server.calls[0].body)


@pytest.mark.parametrize("bad", [Answer("cut", finish_reason="length"), "not JSON"])
def test_a_failure_that_min_ok_covers_is_not_paid_for_again(run, fake_server, bad):
    server = fake_server([bad, "{}"])
    text = "steps: {a: {prompt: Hi, schema: {type: object}, repairs: 0, samples: 3, min_ok: 2}}"
    first = run(text, server, max_concurrent=1)
    assert (first.rows[0]["a"], run(text, server).stdout, len(server.calls)) == (
        [None, {}, {}],
        first.stdout,
        3,
    )
    stricter = text.replace("min_ok: 2", "min_ok: 3")
    second = run(stricter, server)
    assert (second.rows[0]["a"], run(stricter, server).stdout, len(server.calls)) == (
        [{}] * 3,
        second.stdout,
        4,
    )
