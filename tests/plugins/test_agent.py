"""`uses: agent`, through the command."""

import json
import re
from pathlib import Path

import pytest

from forge.testing import Answer, Cut, Failure, ToolCall

ROOT = Path(__file__).parents[2]
HOOKS = """
import json, forge

def look(topic: str) -> str:
    with open("looked", "a") as file:
        print(topic, file=file)
    return "42"

def see(event):
    if "branch" in event.data:
        with open("events", "a") as file:
            print(json.dumps({"type": event.type, **event.data}), file=file)

@forge.hookimpl
def forge_tools(): return {"look": look}

@forge.hookimpl
def forge_observers(): return {"log": lambda: see}
"""
AGENT = """\
plugins: [hooks.py]
input: [{topic: tides}]
steps:
  job:
    uses: agent
    with:
      goal: "Explain {{ topic }}"
      max_steps: 2
      specialists:
        finder: {system: You find., tools: [look]}
        writer: {system: You write., model: large}
"""
PLAN = {
    "title": "Tides",
    "overview": "Find, then write.",
    "steps": [
        {"title": "Find", "specialist": "finder", "sub_steps": ["Look", "Note"]},
        {"title": "Write", "specialist": "writer", "sub_steps": ["Draft"]},
    ],
}
PASSED = {"verdict": "completed"}


def part_of(call):
    asked = next(each["content"] for each in call.messages if each["role"] == "user")
    marks = {"Write a plan": "plan", "Review this": "review", "the final reply": "answer"}
    return next((part for mark, part in marks.items() if mark in asked), None) or call.system.split()[1][:-1]


def find(call):
    if call.messages[-1]["role"] == "tool":
        return f"Found {call.messages[-1]['content']}"
    return Answer(reasoning="I should look", tool_calls=[ToolCall("look", {"topic": "tides"})])


def team(**changes):
    parts = {"plan": PLAN, "find": find, "write": "A draft", "review": PASSED, "answer": "The moon"} | changes

    def script(call):
        answer = parts[part_of(call)]
        return answer(call) if callable(answer) else answer

    return script


@pytest.fixture
def server(fake_server, write):
    write("hooks.py", HOOKS)
    return fake_server(team(), models=["fake", "large"])


@pytest.fixture
def events(tmp_path):
    """Those since the last look."""

    def events(*types):
        seen = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
        (tmp_path / "events").unlink()
        return [event for event in seen if not types or event["type"] in types]

    return events


def statuses(plan):
    return [step["status"] for step in plan["steps"]]


def thinking(events):
    """What a console would show of each block."""
    shown = {}
    for event in events:
        if event["type"] == "specialist-thinking-update":
            turn = event["number"], event["turn"]
            if event["restart"]:
                shown = {key: text for key, text in shown.items() if key[:2] != turn}
            key = (*turn, event["kind"], event["tool"])
            shown[key] = shown.get(key, "") + event["text"]
    return shown


THOUGHTS = {
    (1, 1, "reasoning", None): "I should look",
    (1, 1, "tool-call", "look"): '{"topic":"tides"}',
    (1, 2, "text", None): "Found 42",
    (2, 1, "text", None): "A draft",
}


@pytest.mark.parametrize("kind", ["generic", "anthropic", "ollama"])
def test_it_returns_the_plan_the_artifacts_and_an_answer(run, fake_server, write, kind):
    write("hooks.py", HOOKS)
    server = fake_server(team(), kind=kind, models=["fake", "large"], window=100_000)
    job = run(AGENT, server, api=kind.replace("generic", "openai")).rows[0]["job"]
    done = {"status": "completed"}
    steps = [
        {**step, "number": number, "sub_steps": [{"title": each} | done for each in step["sub_steps"]]} | done
        for number, step in enumerate(PLAN["steps"], 1)
    ]
    assert job == {
        "plan": PLAN | {"steps": steps} | done,
        "artifacts": [
            {"number": 1, "title": "Find", "specialist": "finder", "content": "Found 42"},
            {"number": 2, "title": "Write", "specialist": "writer", "content": "A draft"},
        ],
        "answer": "The moon",
    }
    assert [(part_of(call), call.model, "tools" in call.body) for call in server.calls] == [
        ("plan", "fake", False),
        *[("find", "fake", True)] * 2,
        ("review", "fake", False),
        ("write", "large", False),
        ("review", "fake", False),
        ("answer", "fake", False),
    ]
    assert "finder: You find. (tools: look)" in server.calls[0].prompt
    assert all(text in server.calls[4].prompt for text in ("Explain tides", "Found 42", "): Draft"))
    assert all(text in server.calls[6].prompt for text in ("Found 42", "A draft"))


def test_events_draw_the_plan_and_stream_the_thinking_live_or_stored(run, server, events):
    manual = (ROOT / "docs/reference/plugins.md").read_text()
    for _ in ("live", "stored"):
        run(AGENT, server)
        seen = events()
        assert thinking(seen) == THOUGHTS
        start = ["step-started", "specialist-thinking-started"]
        end = ["specialist-response-completed", "artifact-ready", "step-completed"]
        order = [each["type"] for each in seen if not each["type"].endswith("-update")]
        assert order == [*start, "tool-completed", *end, *start, *end, "plan-completed"]
        assert [statuses(each["plan"]) for each in seen if "plan" in each] == [
            ["running", "pending"],
            ["completed", "pending"],
            ["completed", "running"],
            *[["completed", "completed"]] * 2,
        ]
        for event in seen:
            (row,) = re.findall(rf"^\| `{event['type']}` \|.*", manual, re.M)
            assert [key for key in event if f"`{key}`" not in row and key not in ("type", "branch")] == []
    assert len(server.calls) == 7


def test_a_retried_reply_is_never_spliced(run, server, events):
    drafts = iter([Cut("A dud that"), "A draft"])
    server.script = team(write=lambda call: next(drafts))
    assert run(AGENT, server).exit_code == 0
    seen = events()
    assert sum(each.get("restart", 0) for each in seen) == 1
    assert thinking(seen) == THOUGHTS


def test_samples_are_told_apart(run, server, events):
    assert len(run(AGENT + "    samples: 2\n", server).rows[0]["job"]) == 2
    assert len({each["branch"] for each in events()}) == 2
    assert len(server.calls) == 14


def gives_up(call):
    return {"verdict": "failed"} if "I cannot" in call.prompt else PASSED


@pytest.mark.parametrize(
    ("reply", "code", "cause"),
    [
        (Failure(400, "bad prompt"), "INVALID_REQUEST", "bad prompt"),
        (Answer("A dra", finish_reason="length"), "TRUNCATED", ""),
        ("I cannot", "STEP", "no result in the reply 'I cannot'"),
    ],
)
def test_a_failed_specialist_fails_the_row_and_alone_is_asked_again(run, server, events, reply, code, cause):
    server.script = team(write=reply, review=gives_up)
    result = run(AGENT, server)
    error = result.rows[0]["_forge"]["error"]
    assert (result.exit_code, result.rows[0]["job"], error["code"]) == (3, None, code)
    assert error["message"].startswith("plan step 2 (writer): ")
    assert cause in error["message"]
    last = events("plan-completed")[0]
    assert (statuses(last["plan"]), last["plan"]["status"]) == (["completed", "failed"], "failed")
    assert (len(last["artifacts"]), last["error"]["code"]) == (1, code)

    server.script, before = team(review=gives_up), len(server.calls)
    mended = run(AGENT, server)
    assert mended.exit_code == 0
    assert run(AGENT, server).stdout == mended.stdout
    assert [part_of(call) for call in server.calls[before:]] == ["write", "review", "answer"]


def test_a_failed_review_goes_back_to_the_specialist(run, server, events):
    def find_when_told(call):
        return "I cannot" if len(call.messages) == 2 else find(call)

    server.script = team(find=find_when_told, review=gives_up)
    text = AGENT.replace("tools: [look]", "tools: [look], max_turns: 1")
    result = run(text, server)
    assert [each["content"] for each in result.rows[0]["job"]["artifacts"]] == ["Found 42", "A draft"]
    assert result.rows[0]["_forge"]["steps"]["job"]["repairs"] == 1
    assert [part_of(call) for call in server.calls[1:6]] == ["find", "review", "find", "find", "review"]
    assert "the review found no result" in server.calls[3].messages[-1]["content"]
    assert [each["number"] for each in events("review-failed")] == [1]
    assert (run(text, server).stdout, len(server.calls)) == (result.stdout, 9)


@pytest.mark.parametrize(("keys", "tries"), [("", 3), (", repairs: 0", 1)])
def test_repairs_bounds_the_send_backs(run, server, keys, tries):
    server.script = team(write="I cannot", review=gives_up)
    assert run(AGENT.replace("model: large", f"model: large{keys}"), server).exit_code == 3
    assert [part_of(call) for call in server.calls].count("write") == tries


def test_review_false_takes_each_result_as_it_is(run, server):
    server.script = team(write="I cannot", review=gives_up)
    assert run(AGENT + "      review: false\n", server).exit_code == 0
    assert [part_of(call) for call in server.calls] == ["plan", "find", "find", "write", "answer"]


@pytest.mark.parametrize(
    "steps", [[], PLAN["steps"] * 2, [{"title": "Go", "specialist": "nobody", "sub_steps": ["Go"]}]]
)
def test_a_plan_out_of_bounds_is_never_carried_out(run, server, events, steps):
    server.script = team(plan=PLAN | {"steps": steps})
    assert run(AGENT, server).rows[0]["_forge"]["error"]["code"] == "INVALID_OUTPUT"
    assert [part_of(call) for call in server.calls] == ["plan"] * 3
    assert [(each["type"], each["plan"]) for each in events()] == [("plan-completed", None)]


def test_a_budget_stops_it_and_reruns_finish_it_without_paying_twice(run, server, events, tmp_path):
    text = AGENT + "budget: {calls: 2}\n"
    stopped = run(text, server)
    assert (stopped.exit_code, stopped.rows[0]["_forge"]["status"]) == (4, "pending")
    assert statuses(events("plan-completed")[0]["plan"]) == ["pending", "pending"]
    results = [run(text, server) for _ in range(3)]
    assert [each.exit_code for each in results] == [4, 4, 0]
    assert (len(server.calls), (tmp_path / "looked").read_text()) == (7, "tides\n")
    assert run(AGENT, server, "--fresh").stdout == results[-1].stdout


def test_a_refused_key_still_stops_the_run(run, server):
    server.script = team(write=Failure(401, "bad key"))
    result = run(AGENT, server)
    assert (result.exit_code, result.rows[0]["_forge"]["status"]) == (3, "pending")


def test_the_steps_schema_and_ensure_hold_for_the_answer_and_a_specialists_for_its_artifact(run, server):
    answers = iter([1, 7])
    server.script = team(write=["a", "b"], answer=lambda call: str(next(answers)))
    text = AGENT.replace("model: large", "schema: {type: array}")
    job = run(text + "    schema: {type: integer}\n    ensure: job > 5\n", server).rows[0]["job"]
    assert ([each["content"] for each in job["artifacts"]], job["answer"]) == (["Found 42", ["a", "b"]], 7)


def test_a_row_that_cannot_be_rendered_costs_nothing(run, server):
    text = AGENT.replace("[{topic: tides}]", "[{topic: a}, {topic: '', tone: dry}]")
    result = run(text.replace("You write.", "'{{ tone }}'").replace("Explain ", ""), server)
    assert [row["_forge"]["error"]["code"] for row in result.rows] == ["TEMPLATE"] * 2
    assert server.calls == []


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("goal:", "gaol:", "Did you mean 'goal'?"),
        ("{{ topic }}", "{{ topci }}", "Did you mean 'topic'?"),
        ("max_steps: 2", "max_steps: 0", "max_steps"),
        ("max_steps: 2", "max_steps: 101", "<= 100"),
        ("max_steps: 2", "planner: {tools: [look]}", "planner: unknown key 'tools'"),
        ("tools:", "tool:", "specialists.finder: unknown key 'tool'"),
        ("[look]", "look", "specialists.finder: Expected `array"),
        ("[look]", "[lok]", "Did you mean 'look'?"),
        ("system: You write., ", "", "specialists.writer: Object missing required field `system`"),
        ("{system: You write., model: large}", "You write.", "specialists.writer: Expected `object`"),
        ("model: large", "preset: precis", "Did you mean 'precise'?"),
        ("model: large", "max_turns: 0", "max_turns"),
        ("model: large", "temperature: hot", "temperature"),
        ("model: large", "schema: {type: lsit}", "bad JSON Schema"),
        ("writer:", "'{{ a }}':", "cannot name a specialist"),
    ],
)
def test_a_mistake_in_with_comes_before_any_call(run, server, old, new, cause):
    result = run(AGENT.replace(old, new), server)
    assert (result.exit_code, server.calls) == (2, [])
    assert cause in result.stderr


def test_the_example_prices_each_order_with_its_tool(run_forge, fake_server, write, tmp_path):
    steps = [{"title": name, "specialist": name, "sub_steps": ["Do it"]} for name in ("pricer", "writer")]

    def script(call):
        if "You price" in call.system:
            if prices := [float(each["content"]) for each in call.messages if each["role"] == "tool"]:
                return f"${sum(prices):g}"
            order = re.findall(r"(\d+) (tyre|chain|bell)", call.prompt)
            return Answer(tool_calls=[ToolCall("price", {f"{part}s": int(count) for count, part in order})])
        if "Write a plan" in call.prompt:
            return PLAN | {"steps": steps}
        return PASSED if "Review this" in call.prompt else "Total " + re.search(r"\$\d+", call.prompt)[0]

    profile = {"id": "fake", "base_url": fake_server(script).url, "model": "fake"}
    write("fake.json", json.dumps({"profiles": [profile]}))
    env = {"FORGE_STORE": str(tmp_path)}
    result = run_forge("run", str(ROOT / "pipelines/agent.yaml"), "--registry", "fake.json", env=env)
    assert result.exit_code == 0, result.stderr
    assert [row["quote"]["answer"] for row in result.rows] == ["Total $167", "Total $27"]
