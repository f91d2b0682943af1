"""`then` and `hide`, through the command and the Python API."""

import json
import re
from itertools import count
from xml.etree import ElementTree

import pytest

import forge
from forge.testing import Failure

JOB = """
input: [{team: a, text: one two}, {team: b, text: bad two}, {team: a, text: three}]
max_failed_rows: 1
steps:
  words: {value: text.split(), hide: true}
then:
  - input: {explode: {word: words}, unique: word}
    steps:
      loud: {prompt: "{{ word }}"}
    checks: {upper: {that: loud == word | upper, min_rate: 0.5}}
    output: words.jsonl
  - input: {group_by: team}
    steps:
      digest: {prompt: "{{ rows | map(attribute='loud') | join('+') }}"}
"""


def shout(call):
    return Failure(400) if call.prompt == "bad" else call.prompt.upper()


def counting():
    numbers = count(1)
    return lambda call: f"reply {next(numbers)}"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_row_is_accounted_for_in_each_summary(run, fake_server, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step.md"))
    files = [f"--{name}={tmp_path / name}" for name in ("summary", "junit", "report")]
    result = run(JOB, fake_server(shout), *files)
    assert result.exit_code == 0, result.stderr
    assert [list(row.values())[:-1] for row in result.rows] == [["a", 3, "ONE+TWO+THREE"]]
    assert list(lines(tmp_path / "words.jsonl")[0]) == ["team", "text", "word", "loud", "_forge"]
    phases = json.loads((tmp_path / "summary").read_text())["phases"]
    names = ("rows_in", "added", "dropped", "merged", "failed", "rows_out")
    assert [[phase[name] for name in names] for phase in phases] == [
        [3, 0, {}, 0, 0, 3],
        [3, 2, {"unique": 1}, 0, 1, 3],
        [3, 0, {}, 2, 0, 1],
    ]
    for text in (result.stderr, *((tmp_path / name).read_text() for name in ("step.md", "junit", "report"))):
        assert "3 rows in, explode added 2, unique dropped 1; 3 ok, 1 failed" in text
        assert "upper" in text
    cases = ElementTree.parse(tmp_path / "junit").iter("testcase")
    assert [case.get("classname")[-10:] for case in cases if case.get("name") == "upper"] == ["in phase 2"]


@pytest.mark.parametrize(("old", "new", "code"), [("rows: 1", "rows: 0", 3), ("rate: 0.5", "rate: 1", 1)])
def test_a_phase_that_does_not_pass_is_the_last(pipeline, fake_server, old, new, code):
    server = fake_server(shout)
    result = forge.run(pipeline(JOB.replace(old, new), server))
    assert (result.exit_code, result.rows, len(server.calls)) == (code, [], 4)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{{ word }}", "{{ wrod }}", "then[0].steps.loud.prompt: unknown name 'wrod'"),
        ("unique: word", "unique: loud", "before its phase's steps run"),
        ("{{ rows |", "{{ text |", "unknown name 'text'"),
        ("loud: {", "text: {", "'text' is a column"),
        ("{group_by: team}", "{path: rows.csv}", "then[1].input.path: unknown key"),
        ("max_failed_rows: 1", "output: words.jsonl", "already a file of this run"),
        (
            "max_failed_rows: 1",
            "budget: {tokens: 99}",
            "then[1].steps.digest: the budget needs its max_tokens",
        ),
    ],
)
def test_later_phases_are_checked_before_any_call(run, fake_server, old, new, words):
    server = fake_server(shout)
    result = run(JOB.replace(old, new), server)
    assert (result.exit_code, words in result.stderr, server.calls) == (2, True, []), result.stderr


@pytest.mark.parametrize("option", ["--shard=1/2", "--baseline=old.jsonl", "--until-decided"])
def test_options_that_need_one_phase_are_refused(run, fake_server, option):
    result = run(JOB, server := fake_server(shout), option)
    assert (result.exit_code, "then" in result.stderr, server.calls) == (2, True, [])


@pytest.mark.parametrize("option", ["--limit=1", "--sample=1"])
def test_a_part_of_the_input_writes_no_files(run, fake_server, tmp_path, option):
    assert len(run(JOB, fake_server(shout), option).rows) == 1
    assert not (tmp_path / "words.jsonl").exists()


def test_combinations_are_reshaped_apart(run, tmp_path):
    text = """
    input: [{n: 1}, {n: 2}, {n: 3}]
    matrix: {least: [3, 1]}
    then:
      - input: {where: n >= least}
        checks: {odd: {that: n is odd, min_rate: 0}}
        exports: {kept.jsonl: {}}
      - input: {group_by: []}
    """
    result = run(text, None, f"--report={tmp_path / 'report.html'}")
    assert [(row["_forge"]["matrix"]["least"], row["count"]) for row in result.rows] == [(3, 1), (1, 3)]
    assert [(row["least"], row["n"]) for row in lines(tmp_path / "kept.jsonl")] == [
        (3, 3),
        (1, 1),
        (1, 2),
        (1, 3),
    ]
    assert "1 of 1" in result.stderr
    assert "2 of 3" in result.stderr


def test_rows_from_one_source_stay_linked_in_later_phases(run):
    text = """
    input: [{xs: [1, 2]}, {xs: [3]}]
    then: [{input: {explode: {x: xs}}}, {input: {sort: -x}, checks: {some: x > 0}}]
    """
    assert [row["_forge"]["exploded_from"] for row in run(text).rows] == [2, 1, 1]


def test_one_budget_covers_all_phases_and_the_run_resumes(run, fake_server):
    server = fake_server(lambda call: call.prompt.upper())
    assert run(JOB + "budget: {calls: 5}", server).exit_code == 4
    assert [row["digest"] for row in run(JOB, server).rows] == ["ONE+TWO+THREE", "BAD"]
    assert len(server.calls) == 6


def test_two_phases_that_ask_the_same_keep_their_own_answers(run, fake_server):
    def job(ids):
        return f"""
        input: {json.dumps([{"id": each} for each in ids])}
        steps: {{a: {{prompt: Say, temperature: 1}}}}
        then:
          - steps: {{first: {{value: a}}}}
          - input: {{keep: [first]}}
            steps: {{a: {{prompt: Say, temperature: 1}}}}
        """

    server = fake_server(counting())
    before = [(row["first"], row["a"]) for row in run(job([1, 2]), server).rows]
    after = [(row["first"], row["a"]) for row in run(job([1, 2, 3]), server).rows]
    assert after[:2] == before
    assert len({answer for pair in after for answer in pair}) == len(server.calls) == 6


def test_moving_a_step_to_another_phase_costs_nothing(run, fake_server):
    head, a = "input: [{x: 1}, {x: 1}, {x: 2}]\n", "a: {prompt: '{{ x }}', temperature: 1}"
    b = "b: {prompt: 'On {{ a | length }}', temperature: 1}"
    together, apart = f"steps: {{{a}, {b}}}", f"steps: {{{a}}}\nthen: [{{steps: {{{b}}}}}]"
    server = fake_server(counting())
    layouts = (apart, together, f"then: [{{steps: {{{a}}}}}, {{steps: {{{b}}}}}]", apart)
    answers = [[(row["a"], row["b"]) for row in run(head + each, server).rows] for each in layouts]
    assert (answers, len(server.calls)) == ([answers[0]] * 4, 6)


def test_a_kill_in_a_later_phase_resumes_with_the_same_rows(pipeline, fake_server, spawn_forge, run_forge):
    def answer(call):
        if call.prompt == "BAD" and process.poll() is None:
            process.kill()
            process.wait()
        return call.prompt.upper()

    server = fake_server(answer)
    process = spawn_forge("run", path := pipeline(JOB, server, max_concurrent=1))
    process.wait(60)
    assert [row["digest"] for row in run_forge("run", path).rows] == ["ONE+TWO+THREE", "BAD"]
    assert len(server.calls) <= 8


def test_plan_show_and_prune_follow_every_phase(pipeline, fake_server, run_forge):
    server = fake_server(lambda call: call.prompt.upper())
    path = pipeline(JOB, server)

    def total():
        plan = run_forge("plan", path).stdout.splitlines()
        return next(line for line in plan if line.startswith("all phases")).split()[2:4]

    assert "3 steps in 3 phases" in run_forge("validate", path).stdout
    assert total() == ["about", "6"]
    run_forge("run", path)
    assert total() == ["0", "6"]
    assert "ONE+TWO+THREE" in run_forge("store", "show", path, "--phase=3").stdout
    assert run_forge("store", "show", path, "--phase=3", "--row=3").exit_code == 2
    assert "Dropped 0 of 6" in run_forge("store", "prune", path, "--unused").stdout


def test_a_plan_does_not_drop_rows_for_answers_that_it_made_up(pipeline, fake_server, run_forge):
    text = """
    input: [{x: 1}, {x: 2}]
    steps: {a: {prompt: '{{ x }}'}}
    then: [{input: {where: a == 'yes'}, steps: {b: {prompt: 'On {{ x }}'}}}]
    """
    plan = run_forge("plan", pipeline(text, fake_server(shout))).stdout
    assert "taken to drop no row" in plan
    assert "about 4" in plan


def test_batches_go_phase_by_phase(run, fake_server):
    server = fake_server(lambda call: call.prompt.upper(), kind="openai")
    assert [row["digest"] for row in run(JOB, server, "--batch").rows] == ["ONE+TWO+THREE", "BAD"]
    assert [len(batch.requests) for batch in server.batches] == [4, 2]


@pytest.mark.ray
def test_ray_runs_every_phase(pipeline, fake_server, spawn_forge, tmp_path):
    path = pipeline(JOB + "output: out.jsonl", fake_server(shout))
    assert spawn_forge("run", path, "--ray=local").wait(120) == 0
    assert [row["digest"] for row in lines(tmp_path / "out.jsonl")] == ["ONE+TWO+THREE"]


def test_a_task_gives_the_one_row_of_its_last_phase(pipeline, fake_server, write, tmp_path):
    write(
        "tasks/shout.yaml",
        """
        then:
          - {input: {explode: {word: text.split()}}, steps: {loud: {prompt: "{{ word }}"}}}
          - {input: {group_by: {size: word | length}}, steps: {all: {value: "rows | join(attribute='loud')"}}}
        """,
    )
    with forge.Client(pipeline("vars: {}", fake_server(shout)), tasks=tmp_path / "tasks") as client:
        assert client.execute("shout", {"text": "one two"})["all"] == "ONETWO"
        for text, words in (("one three", "several rows"), ("one bad", "loud: "), ("", "no row is left")):
            with pytest.raises(forge.CallError, match=words):
                client.execute("shout", {"text": text})


@pytest.mark.parametrize(
    "phase",
    [
        "{input: {unique: {by: a if x > 1 else b, similar: 0.9}}}",
        "{input: {explode: {c: '[b]'}}, steps: {close: {value: a | similarity(c)}}}",
    ],
)
def test_a_later_phase_never_compares_vectors_of_two_models(run, fake_server, phase):
    steps = "{a: {embed: '{{ x }}', model: one}, b: {embed: '{{ x }}', model: two}}"
    server = fake_server(models=["one", "two"])
    result = run(f"input: [{{x: 1}}]\nsteps: {steps}\nthen: [{phase}]", server)
    assert (result.exit_code, "vectors of two models: one and two" in result.stderr) == (2, True)


def test_a_field_that_an_earlier_schema_lacks_is_refused(run, fake_server):
    text = """
    steps: {qa: {prompt: Ask, schema: {type: object, properties: {question: {type: string}}}}}
    then: [{input: {unique: qa.qestion}}]
    """
    result = run(text, fake_server())
    assert (result.exit_code, "has no field 'qestion'" in result.stderr) == (2, True)


def test_a_hidden_step_reaches_exports_through_shards(pipeline, run_forge, tmp_path):
    path = pipeline("""
    input: [{x: 1}, {x: 2}]
    steps: {twice: {value: x * 2, hide: true}}
    exports: {named.jsonl: {columns: {y: twice}}, all.jsonl: {}}
    """)
    shards = [tmp_path / f"shard{index}.jsonl" for index in (1, 2)]
    for index, shard in enumerate(shards, 1):
        run_forge("run", path, f"--shard={index}/2", "-o", shard)
    assert [list(row) for row in run_forge("merge", path, *shards).rows] == [["x", "_forge"]] * 2
    assert lines(tmp_path / "named.jsonl") == [{"y": 2}, {"y": 4}]
    assert lines(tmp_path / "all.jsonl") == [{"x": 1}, {"x": 2}]


SKIPPING = """
input: [{n: 1}, {n: 2}, {n: 3}]
steps:
  found: {when: n == 2, value: "{'parts': ['a', none]}"}
  nothing: {value: none}
then:
"""


def test_a_skipped_step_stays_skipped_in_later_phases(run, fake_server):
    server = fake_server()
    later = """
  - input: {keep: [n, found, nothing], unique: found}
  - steps:
      said: {prompt: "say {{ found }}"}
      each: {for_each: found.parts, prompt: "each {{ item }}"}
      whole: {value: row | list}
    checks: {two: found.parts | length == 2}
    scores: {missed: {predicted: nothing, expected: n}}
    exports: {parts.jsonl: {columns: {parts: found.parts}}}
"""
    result = run(SKIPPING + later, server)
    assert result.exit_code == 0, result.stderr
    assert sorted(call.prompt for call in server.calls) == ["each a", 'say {"parts": ["a", null]}']
    assert [row["_forge"]["checks"]["two"] for row in result.rows] == [None, True, None]
    assert [list(row)[:3] == row["whole"] and len(row) for row in result.rows] == [7] * 3
    assert "accuracy 0.0% (3 rows" in result.stderr  # A null that a step gave is still a miss.


@pytest.mark.parametrize(
    ("reshaping", "said"),
    [
        ("explode: {part: found.parts}", ["a", None]),
        ("where: found.parts | length > 1, explode: {part: '[n]'}", ["2"]),
        ("group_by: {part: found.parts | length}", ["null", "2"]),
        ("sort: found.parts | length, explode: {part: '[n]'}", ["2", "1", "3"]),
    ],
)
def test_a_skipped_step_does_not_stop_reshaping(run, fake_server, reshaping, said):
    result = run(
        SKIPPING + f"  - {{input: {{{reshaping}}}, steps: {{said: {{prompt: '{{{{ part }}}}'}}}}}}",
        fake_server(),
    )
    assert (result.exit_code, [row["said"] for row in result.rows]) == (0, said), result.stderr


def test_exploded_rows_that_all_pass_give_no_certainty(run):
    result = run("input: [{n: 1}, {n: 2}]\nthen: [{input: {explode: {m: '[n, n]'}}, scores: {same: m == n}}]")
    assert "100.0% (4 rows, 95% interval 34.2% to 100.0%)" in result.stderr


def test_a_merge_counts_the_rows_that_reshaping_dropped(run, run_forge, write):
    write("rows.jsonl", [{"n": 1}, {"n": 2}])
    run("input: {path: rows.jsonl, where: n > 1}", None, "--shard", "1/1", "-o", "shard.jsonl")
    assert "2 rows in, where dropped 1" in run_forge("merge", "pipeline.yaml", "shard.jsonl").stderr


def test_a_plan_marks_the_figures_of_a_phase_that_lacks_rows(pipeline, run_forge, fake_server, write):
    write("code.py", "def one(): return 1")
    first = (
        "input: [{n: 1}, {n: 2}]\nsteps: {a: {when: n == 1, uses: python, with: {function: 'code.py:one'}}}"
    )
    pipeline(first + "\nthen: [{steps: {b: {prompt: Hi}}}]", fake_server())
    assert re.search(r"^b +(about )?1\+ ", run_forge("plan", "pipeline.yaml").stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("reshaping", "planned", "made"),
    [
        ("{where: n > 0}", "2+", 2),
        ("{sort: n}", "2+", 2),
        ("{top: 1}", "about 1+", 0),
        ("{sort: n, top: 2}", "about 2+", 1),
        ("{unique: kind}", "about 1+", 0),
        ("{group_by: {n: kind == 'x' and 2}}", "about 1+", 1),
    ],
)
def test_a_plan_gives_no_bound_where_rows_that_it_lacks_could_displace_others(
    pipeline, run_forge, fake_server, write, reshaping, planned, made
):
    write("code.py", "def one(): return 1")
    server = fake_server()
    text = """
    input: [{n: 1, kind: x}, {n: 2, kind: x}, {n: 3, kind: x}]
    steps: {a: {when: n == 1, uses: python, with: {function: 'code.py:one'}}}
    then:
      - {input: RESHAPING, steps: {b: {value: n}}}
      - steps: {c: {when: n > 1, prompt: 'On {{ n }}'}}
    """
    path = pipeline(text.replace("RESHAPING", reshaping), server)
    assert re.search(rf"^c +{re.escape(planned)} ", run_forge("plan", path).stdout, re.MULTILINE)
    assert (run_forge("run", path).exit_code, len(server.calls)) == (0, made)


def test_a_plan_is_unsure_of_the_top_rows_by_an_answer_that_it_made_up(pipeline, run_forge, fake_server):
    text = """
    input: [{n: 1}, {n: 2}]
    steps: {a: {prompt: '{{ n }}', schema: {type: integer}}}
    then: [{input: {sort: a, top: 1}, steps: {b: {when: n == 2, prompt: Hi}}}]
    """
    assert re.search(r"^b +about 0 ", run_forge("plan", pipeline(text, fake_server())).stdout, re.MULTILINE)


def test_a_plan_says_why_a_step_failed_on_made_up_answers(pipeline, run_forge, fake_server):
    text = """
    input: [{n: 1}, {n: 2}]
    steps: {a: {prompt: '{{ n }}'}}
    then: [{input: {group_by: []}, steps: {b: {reduce: rows, prompt: '{{ items }}'}}}]
    """
    plan = run_forge("plan", pipeline(text, fake_server(kind="openai"))).stdout
    assert "b: it failed on made-up answers, and may in a run too:\n| reduce needs the model's window" in plan


@pytest.mark.parametrize("phase", ["first", "later"])
def test_a_count_of_failures_never_covers_every_row(run, fake_server, write, phase):
    write("rows.jsonl", [{"word": word} for word in ("bad", "bad", "good")])
    steps = "steps: {loud: {prompt: '{{ word }}'}}"
    text = (
        "max_failed_rows: 5\n"
        + {
            "first": f"input: {{path: rows.jsonl, top: TOP}}\n{steps}",
            "later": f"input: rows.jsonl\nthen: [{{input: {{top: TOP}}, {steps}}}]",
        }[phase]
    )
    server = fake_server(shout)
    assert run(text.replace("TOP", "3"), server).exit_code == 0
    result = run(text.replace("TOP", "2"), server)
    assert (result.exit_code, "2 failed, 1 may" in result.stderr) == (3, True)


def test_causes_that_tie_are_listed_in_the_order_of_the_output(run, fake_server):
    server = fake_server(lambda call: Failure(400, delay=0.2))
    text = "matrix: {k: [1, 2]}\nsteps: {slow: {when: k == 1, prompt: Hi}, quick: {when: k == 2, value: k.x}}"
    log = run(text, server).stderr
    assert log.rindex("INVALID_REQUEST") < log.rindex("TEMPLATE")
