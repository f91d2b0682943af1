"""Prompt and value steps: what is sent, what is accepted, and how steps depend on each other."""

import asyncio

import jsonschema
import pytest

import forge_schemas
from forge.testing import Answer, Failure

LABEL = "{type: object, properties: {label: {enum: [a, b]}}, required: [label]}"


def said(call):
    return [(message["role"], message["content"]) for message in call.body["messages"]]


def test_a_row_is_its_columns_its_steps_and_how_it_fared(run, fake_server):
    result = run("input: [{id: '007', text: Hi}]\nsteps: {echo: {prompt: 'Say {{ text }}'}}", fake_server())
    (row,) = result.rows
    jsonschema.validate(row, forge_schemas.load("row"))
    assert list(row) == ["id", "text", "echo", "_forge"]
    assert (row["id"], row["echo"], row["_forge"]["status"]) == ("007", "Say Hi", "ok")
    assert row["_forge"]["steps"]["echo"]["endpoint"] == "main"
    assert result.exit_code == 0


def test_messages_go_between_system_and_prompt(run, fake_server, write):
    server = fake_server()
    write("system.md", "You work for {{ firm }}.\n")
    write(
        "shots.json", '[{"role": "user", "content": "{{ 1 }}"}, {"role": "assistant", "content": {"n": 1}}]'
    )
    run(
        """
        vars: {firm: Acme}
        files: {shots: shots.json}
        defaults: {system_file: system.md}
        steps:
          listed:
            messages: [{role: user, content: "{{ firm }}?"}, {role: assistant, content: Yes}]
            prompt: A
          given: {system: Brief., messages: shots, prompt: "B {{ listed }}"}
        """,
        server,
    )
    assert [said(call) for call in server.calls] == [
        [("system", "You work for Acme."), ("user", "Acme?"), ("assistant", "Yes"), ("user", "A")],
        [("system", "Brief."), ("user", "{{ 1 }}"), ("assistant", '{"n": 1}'), ("user", "B A")],
    ]


def test_the_step_beats_its_preset_which_beats_the_defaults(run, fake_server):
    server = fake_server()
    run(
        """
        presets: {terse: {temperature: 0.1, max_tokens: 20}}
        defaults: {preset: creative, temperature: 0.5, seed: 3, max_tokens: 99}
        steps:
          plain: {prompt: plain}
          own: {prompt: own, preset: terse, max_tokens: 7, stop: END, extra_body: {user: me}}
        """,
        server,
    )
    plain, own = (
        next(call.body for call in server.calls if call.prompt == name) for name in ("plain", "own")
    )
    assert (plain["temperature"], plain["top_k"], plain["max_tokens"]) == (0.5, 80, 99)
    assert (own["temperature"], own["max_tokens"], own["seed"], own["stop"]) == (0.1, 7, 3, ["END"])
    assert own["user"] == "me"
    assert "top_k" not in own


@pytest.mark.parametrize(
    "reply",
    [
        '{"label": "a"}',
        '```json\n{"label": "a"}\n```',
        'Here it is:\n```\n{"label": "a"}\n```\nDone.',
        '<think>{"label": "b"}</think>\n{"label": "a"}',
        Answer('{"label": "a"}', reasoning='{"label": "b"}'),
    ],
)
def test_a_schema_gives_parsed_json(run, fake_server, reply):
    server = fake_server(reply)
    assert run(f"steps: {{s: {{prompt: Hi, schema: {LABEL}}}}}", server).rows[0]["s"] == {"label": "a"}
    assert len(server.calls) == 1


def test_a_miss_is_sent_back_with_its_cause(run, fake_server):
    server = fake_server(["Sure!", {"label": "c"}, {"label": "b"}])
    (row,) = run(f"steps: {{s: {{prompt: Hi, schema: {LABEL}}}}}", server).rows
    assert (row["s"], row["_forge"]["steps"]["s"]["repairs"]) == ({"label": "b"}, 2)
    assert "not JSON" in server.calls[1].prompt
    assert "$.label: 'c' is not one of" in server.calls[2].prompt


def test_when_repairs_run_out_the_row_fails(run, fake_server):
    server = fake_server({"label": "c"})
    result = run(f"steps: {{s: {{prompt: Hi, schema: {LABEL}, repairs: 1}}}}", server)
    assert (result.exit_code, len(server.calls), result.rows[0]["s"]) == (3, 2, None)
    assert result.rows[0]["_forge"]["error"]["code"] == "INVALID_OUTPUT"


def test_ensure_sees_the_steps_own_value(run, fake_server):
    server = fake_server(["far too long", "short"])
    result = run("input: [{most: 6}]\nsteps: {s: {prompt: Hi, ensure: s | length < most}}", server)
    assert result.rows[0]["s"] == "short"


def test_a_schema_takes_lists_from_files_and_from_the_row(run, fake_server, write):
    write("labels.txt", "a\nb\n")
    server = fake_server('"b"')
    result = run(
        """
        files: {labels: labels.txt}
        input: [{choices: [b, c]}, {choices: [d]}]
        steps:
          fixed: {prompt: Hi, schema: {enum: "{{ labels }}"}}
          varied: {prompt: Hi, schema: {enum: "{{ choices }}"}, repairs: 0}
        """,
        server,
    )
    assert [(row["fixed"], row["varied"]) for row in result.rows] == [("b", "b"), ("b", None)]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (Answer("Half a", finish_reason="length"), "TRUNCATED"),
        (Answer(""), "EMPTY_RESPONSE"),
        (Answer("<think>Only this</think>"), "EMPTY_RESPONSE"),
        (Failure(400, "no"), "INVALID_REQUEST"),
    ],
)
def test_what_is_not_a_whole_answer_fails_the_row(run, fake_server, answer, code):
    server = fake_server(answer)
    result = run("steps: {s: {prompt: Hi}}", server)
    assert (result.exit_code, len(server.calls), result.rows[0]["s"]) == (3, 1, None)
    assert result.rows[0]["_forge"]["error"]["code"] == code


def test_allow_truncated_takes_the_stored_cut_reply(run, fake_server):
    server = fake_server(Answer("Half a", finish_reason="length"))
    run("steps: {s: {prompt: Hi}}", server)
    assert run("steps: {s: {prompt: Hi, allow_truncated: true}}", server).rows[0]["s"] == "Half a"
    assert len(server.calls) == 1


def test_a_skipped_step_skips_only_what_needs_it(run, fake_server):
    result = run(
        """
        input: [{go: false}]
        steps:
          first: {prompt: Hi, when: go}
          needs: {prompt: "{{ first }}"}
          in_turn: {value: needs | length}
          guarded: {prompt: "{{ first | default('nothing') }}{% if first %}!{% endif %}"}
          merged: {value: "[first, first or guarded, first is none]"}
        """,
        fake_server(),
    )
    row = result.rows[0]
    assert [row[name] for name in ("first", "needs", "in_turn", "guarded")] == [None, None, None, "nothing"]
    assert (row["merged"], result.exit_code) == ([None, "nothing", True], 0)


def test_a_failed_step_stops_its_followers_but_not_the_others(run, fake_server):
    server = fake_server(lambda call: Failure(400, "no") if call.prompt == "bad" else call.prompt)
    (row,) = run(
        """
        steps:
          bad: {prompt: bad}
          after: {prompt: "{{ bad | default('x') }}"}
          apart: {prompt: fine}
        """,
        server,
    ).rows
    assert (row["after"], row["apart"], row["_forge"]["error"]["step"]) == (None, "fine", "bad")
    assert len(server.calls) == 2


def test_independent_steps_and_rows_run_side_by_side(run, fake_server):
    all_in = asyncio.Barrier(6)

    async def answer(call):
        if "+" not in call.prompt:
            await asyncio.wait_for(all_in.wait(), 20)
        return call.prompt

    result = run(
        """
        input: [{n: 1}, {n: 2}, {n: 3}]
        steps:
          a: {prompt: "a{{ n }}"}
          b: {prompt: "b{{ n }}"}
          both: {prompt: "{{ a }}+{{ b }}"}
        """,
        fake_server(answer),
        max_concurrent=6,
    )
    assert [row["both"] for row in result.rows] == ["a1+b1", "a2+b2", "a3+b3"]


def test_max_failed_rows_sets_only_the_exit_code(run, fake_server):
    server = fake_server(lambda call: Failure(400, "no") if call.prompt == "1" else "ok")
    text = "input: [{n: 1}, {n: 2}, {n: 3}, {n: 4}]\nsteps: {s: {prompt: '{{ n }}'}}\nmax_failed_rows: "
    results = [run(text + allowed, server) for allowed in ("0", "1", "24%", "25%")]
    assert [result.exit_code for result in results] == [3, 0, 3, 0]
    assert [row["s"] for row in results[0].rows] == [None, "ok", "ok", "ok"]
