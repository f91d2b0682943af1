"""Studying kept runs through `forge view`: finding rows, their stories, and comparisons."""

import gzip
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from viewer_client import Viewer, words

from forge.testing import Answer, Failure, ToolCall

ASK = "input: rows.jsonl\nmax_failed_rows: 100%\nsteps: {reply: {prompt: '{{ text }}'}}\n"
MARKUP = "<img src=x id=planted>&amp;"
LONG = "Sort this message into one of the intents of a bank, and think of what its writer needs. " * 7
MATRIX = f"""
input: rows.jsonl
output: out.jsonl
models: {{fake: {{price: {{input: 1000, output: 1000}}}}}}
matrix: {{style: ["{LONG}Be quick.", "{LONG}Be very careful."]}}
steps: {{reply: {{system: "{{{{ style }}}}", prompt: "{{{{ text }}}}"}}}}
scores: {{intent: {{predicted: reply, expected: label, by: half}}, size: reply | length}}
checks: {{never_answers_with_a_label_that_is_made_of_markup: {{that: "'<' not in reply", min_rate: 0}}}}
"""
TOOLS = '''
import forge

def price(part: str) -> int:
    """The price of a part."""
    return 1234

@forge.hookimpl
def forge_tools():
    return {"price": price}
'''


@pytest.fixture
def labeller(fake_server, write):
    """Of 120 inputs, the quick style gets every third wrong, and the careful one only the first two."""
    write(
        "rows.jsonl", [{"text": f"message {n}", "label": f"l{n % 4}", "half": n > 60} for n in range(1, 121)]
    )

    def answer(call):
        number = int(call.prompt.split()[1])
        is_wrong = number % 3 == 0 if "quick" in call.system else number <= 2
        return (MARKUP if number == 3 else "l0" if number % 4 else "l1") if is_wrong else f"l{number % 4}"

    return fake_server(answer)


def test_every_row_is_found_by_each_filter(labeller, run, view):
    run(MATRIX, labeller)
    viewer = Viewer(view("pipeline.yaml"))
    [id] = viewer.ids()
    pages = [viewer.find(id, page=page)["ids"] for page in range(1, 7)]
    assert (sorted(each for page in pages for each in page), pages[-1]) == (list(range(1, 241)), [])
    assert viewer.numbers(id, search="MESSAGE 119") == [119, 119]
    assert viewer.numbers(id, search="%") == viewer.numbers(id, search="text") == []
    assert viewer.numbers(id, check="never_answers_with_a_label_that_is_made_of_markup") == [3]
    assert viewer.numbers(id, score="intent: wrong", combination="B") == [1, 2]
    assert viewer.numbers(id, score="size: number", least=3) == [3]
    assert viewer.find(id, score="size: number", most=2.5)["total"] == 239
    assert viewer.find(id, outcome="ok", slice="half: true", combination="A")["total"] == 40
    assert viewer.numbers(id, expected="intent: l0", predicted="intent: l1") == list(range(12, 121, 12))
    for bad in ({"page": "0"}, {"page": "x"}, {"score": "size: number", "least": "many"}):
        with pytest.raises(LookupError, match=r"400 .* must be a"):
            viewer.find(id, **bad)


def test_a_matrix_stands_side_by_side_with_its_costs_and_full_prompts(labeller, run, view, tmp_path):
    run(MATRIX, labeller)
    run(MATRIX, labeller, "--summary", "s.json")
    viewer = Viewer(view("pipeline.yaml"))
    id, _ = viewer.ids()
    assert viewer.find(id, "matrix")["total"] == 120
    assert viewer.find(id, "matrix", differ="results")["total"] == 42
    assert viewer.numbers(id, "matrix", passes="intent: A", fails="intent: B") == [1, 2]
    assert viewer.numbers(id, "matrix", search="planted") == [3]
    text = viewer.overview(id)
    assert "intent: B is better than A" in text
    assert "B beats A on 40 inputs A beats B on 2 inputs" in text
    assert f"{LONG}Be very careful ." in re.sub(r"\d+ characters alike ", "", text)
    costs = [each["usd"] for each in json.loads((tmp_path / "s.json").read_text())["combinations"]]
    assert f"Cost $0.00 ${sum(costs):,.2f} with the reused replies" in text
    assert all(f"Cost ${cost:.2f} Tokens" in text for cost in costs)


def test_a_story_has_failed_replies_repairs_reasoning_and_tool_calls(fake_server, write, run, view, tmp_path):
    def answer(call):
        first = call.messages[0]["content"]
        if first == "cut":
            return Answer("It goes on and", reasoning="A thought.", finish_reason="length")
        if first == "tool":
            return (
                Answer(tool_calls=[ToolCall("price", {"part": "bell"})]) if len(call.messages) == 1 else "OK"
            )
        return Failure(400, "no such thing") if first == "bad" else f"{'x' * 300} end{len(call.messages)}"

    write("tools.py", TOOLS)
    write("rows.jsonl", [{"text": text} for text in ("cut", "missed", "tool", "bad")])
    text = """
    plugins: [tools.py]
    input: rows.jsonl
    models: {fake: {price: {input: 1000, output: 1000}}}
    steps: {reply: {prompt: "{{ text }}", tools: [price], ensure: "'OK' in reply", repairs: 1}}
    """
    result = run(text, fake_server(answer), "--summary", "s.json")
    viewer = Viewer(view())
    [id] = viewer.ids()
    cut, missed, tool, bad = (viewer.story(id, row) for row in range(1, 5))
    entry = result.rows[0]["_forge"]["steps"]["reply"]
    spent = f"{entry['input_tokens']} tokens in, {entry['output_tokens']} out · ${entry['usd']:.4f}"
    assert f"A thought. It goes on and fake on main · {spent} · cut at the length limit" in cut
    assert re.search(r"User missed Reply x{300} end1 .* Repair The reply, .* Reply x{300} end3", missed)
    assert re.search(r'Calls price \{"part":"bell"\} .* Tool result 1234 Reply OK', tool)
    assert "User bad Error INVALID_REQUEST: HTTP 400: no such thing" in bad
    summary = json.loads((tmp_path / "s.json").read_text())
    for figure in ("input_tokens", "output_tokens", "usd"):
        assert summary["combinations"][0][figure] == pytest.approx(summary["models"]["fake"][figure])
    assert viewer.numbers(id, cause="TRUNCATED in reply") == [1]
    assert viewer.numbers(id, outcome="repaired") == [2]


def test_a_story_outlasts_an_edit_and_fresh_replies_and_any_two_runs_compare(fake_server, write, run, view):
    write("rows.jsonl", [{"text": "a"}, {"text": "b"}, {"text": "gone"}])
    checked = ASK + "checks: {fox: {that: \"'quick' in reply\", min_rate: 0}}"
    run(checked, fake_server(lambda call: f"the {'quick' if call.prompt == 'a' else 'slow'} brown fox"))
    write("rows.jsonl", [{"text": "new"}, {"text": "b"}, {"text": "a"}])
    server = fake_server(lambda call: f"the {'quick' if call.prompt == 'Now b' else 'lazy'} brown fox")
    run(checked.replace("'{{", "'Now {{"), server, "--fresh", "-o", "out.csv")
    viewer = Viewer(view())
    new, old = viewer.ids()
    assert "User b Reply the slow brown fox" in viewer.story(old, 2)
    found = viewer.find(new, "changes", against=old)
    assert found["ids"] == [3, 2, 1]
    assert "the <del>quick</del> brown fox" in found["html"]
    assert "the <ins>lazy</ins> brown fox" in found["html"]
    assert "fox 33.3% 33.3% 1 1 1 2 rows matched on text" in words(found["comparison"])
    assert "1 row is only in the old run" in words(found["comparison"])
    assert viewer.numbers(new, "changes", against=old, fixed="fox") == [2]
    assert viewer.numbers(new, flip="broke", against=old) == [3]
    assert "Sent for reply Old User: a New User: Now a" in viewer.story(new, 3, changes=1, against=old)
    with pytest.raises(LookupError, match="Choose a run"):
        viewer.find(new, "changes")


def test_it_matches_rows_as_a_baseline_does(fake_server, write, run, view, tmp_path):
    """Rows come twice, move, come and go, and one was failed by the server."""
    text = ASK + "matrix: {m: [1, 2]}\nchecks: {good: {that: reply == 'yes', min_rate: 0, max_drop: 1}}"
    answers = {"twice": "yes", "breaks": "yes", "mends": "no", "gone": "yes", "down": Failure(400)}
    server = fake_server(lambda call: answers.get(call.prompt, "yes"))
    write("rows.jsonl", [{"text": each} for each in ("twice", *answers)])
    run(text, server, "-o", "old.jsonl")
    write("old.jsonl", (tmp_path / "old.jsonl").read_text().replace("INVALID_REQUEST", "SERVER"))
    answers |= {"twice": "no", "breaks": "no", "mends": "yes", "down": "yes"}
    write("rows.jsonl", [{"text": each} for each in ("down", "mends", "new", "breaks", *["twice"] * 3)])
    run(text, server, "--baseline", "old.jsonl", "--fresh", "--summary", "summary.json")
    summary, viewer = json.loads((tmp_path / "summary.json").read_text()), Viewer(view())
    gates = [each["checks"]["good"]["baseline"] for each in summary["combinations"]]
    expected = {"broke": 6, "fixed": 2, "new": 4, "unanswered": 2}
    assert expected == {
        "broke": sum(each["broke"] for each in gates),
        "fixed": sum(each["fixed"] for each in gates),
        "new": summary["baseline"]["only_new"],
        "unanswered": summary["baseline"]["unanswered"],
    }
    found = {flip: viewer.find(viewer.ids()[0], "changes", flip=flip) for flip in expected}
    assert {flip: each["total"] for flip, each in found.items()} == expected
    assert "2 rows are only in the old run" in found["new"]["comparison"]
    assert summary["baseline"]["only_old"] == 2


def test_a_story_has_apps_vectors_images_turns_and_samples(fake_server, write, run, view):
    server = fake_server(lambda call: f"re {call.prompt}", routes={"POST /ask": {"said": "pong"}})
    write("dot.png", b"\x89PNG\r\n\x1a\n" + b"pixels" * 100)
    text = f"""
    input: [{{text: ping}}]
    endpoints:
      main: {{url: "{server.url}", model: fake}}
      app: {{api: http, url: "{server.url}"}}
    steps:
      asked: {{uses: http, with: {{endpoint: app, method: POST, path: /ask, json: {{q: "{{{{ text }}}}"}}}}}}
      vector: {{embed: "{{{{ text }}}}", model: fake}}
      seen: {{prompt: Look, images: dot.png}}
      talk: {{turns: "['one', 'two']"}}
      drawn: {{prompt: Draw, samples: 2}}
    """
    result = run(text)
    assert result.exit_code == 0, result.stderr
    viewer = Viewer(view())
    story = viewer.story(viewer.ids()[0], 1)
    assert 'User POST /ask {"q":"ping"} Reply {"said":"pong"} app' in story
    assert re.search(r"User ping Reply fake on main Value \[", story)
    assert "User Look With 1 image, not kept Reply re Look" in story
    assert re.search(r"User one Reply re one fake on main [^A-Z]* User two Reply re two", story)
    assert "2 of 2 · sample 2 User Draw" in story


def test_each_phase_has_its_rows_and_calls(fake_server, write, run, view):
    write("rows.jsonl", [{"text": text} for text in ("a", "a", "b")])
    run(ASK + "then: [{input: {unique: text}, steps: {more: {prompt: 'More {{ text }}'}}}]", fake_server())
    viewer = Viewer(view())
    [id] = viewer.ids()
    assert [viewer.find(id, phase=phase)["ids"] for phase in (1, 2)] == [[1, 2, 3], [4, 5]]
    assert "User a Reply" in viewer.story(id, 2)
    assert "User More b Reply" in viewer.story(id, 5)
    assert "Came out 2 Dropped by unique 1" in viewer.overview(id)


def test_it_needs_no_server_or_key_and_an_output_is_enough(labeller, run, view, write, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-only-for-the-run")
    run(MATRIX, labeller, api_key_env="MY_KEY")
    monkeypatch.delenv("MY_KEY")
    labeller.stop()
    for target in ("pipeline.yaml", "out.jsonl"):
        viewing = view(target)
        assert "User message 1 Reply l1" in Viewer(viewing).story(viewing.run, 1)
    write("elsewhere/copy.jsonl.gz", gzip.compress((tmp_path / "out.jsonl").read_bytes()))
    viewing = view("elsewhere/copy.jsonl.gz")
    viewer, id = Viewer(viewing), viewing.run
    text = viewer.overview(id)
    assert text.startswith("Overview Rows Side by side Compare Output file")
    assert "intent: B is better than A" in text
    assert "does not hold what was sent" in viewer.story(id, 1)
    assert viewer.find(id, "matrix", differ="results")["total"] == 42
    assert viewer.find(id, "changes", against=viewer.ids()[0], flip="same")["total"] == 240


def test_only_the_printed_key_opens_the_runs(labeller, run, view):
    run(MATRIX, labeller)
    viewing, other = view("pipeline.yaml"), view("pipeline.yaml")
    viewer = Viewer(viewing)
    assert viewer.ids() == [viewing.run]
    for viewer.headers in ({}, {"Authorization": "Bearer "}, Viewer(other).headers):
        for path in ("", *(f"/{viewing.run}{each}" for each in ("", "/rows", "/rows/1", "/report"))):
            with pytest.raises(LookupError, match="401 Open the whole address"):
                viewer.get(path)


def test_a_browser_gets_the_key_from_a_private_file(labeller, run, spawn_forge, write, tmp_path, wait_until):
    run(MATRIX, labeller)
    write("browser", '#!/bin/sh\necho "$1" > given.part && mv given.part given\n')
    (tmp_path / "browser").chmod(0o700)
    screen, terminal = os.openpty()
    env = os.environ | {"BROWSER": str(tmp_path / "browser"), "DISPLAY": ":0"}
    process = spawn_forge("view", stderr=terminal, env=env)
    wait_until((tmp_path / "given").exists)
    page = Path.from_uri((tmp_path / "given").read_text().strip())
    assert page.stat().st_mode & 0o077 == 0
    url, key = re.search(r"url=(http://[^/]+)/\?key=(\w+)#", page.read_text()).groups()
    assert len(Viewer(SimpleNamespace(url=url, key=key)).ids()) == 1
    process.terminate()
    process.communicate()
    os.close(screen)
    os.close(terminal)
    assert not page.exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("pipeline.yaml", "", "no run is kept"),
        ("rows.jsonl", [{"text": "a"}], "row 1 has no sound `_forge`"),
        ("rows.jsonl", "", "no rows"),
        ("rows.jsonl", "{", "rows.jsonl:1"),
        ("out.csv", "a\n1\n", "only JSONL"),
    ],
)
def test_what_cannot_be_viewed_is_refused(run_forge, write, name, content, cause):
    write(name, content)
    result = run_forge("view", name)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


def test_in_a_browser_pictures_lead_to_rows_and_the_address_keeps_the_place(
    labeller, pipeline, spawn_forge, view, browser_page
):
    pipeline(MATRIX, labeller)
    spawn_forge("run", "pipeline.yaml").communicate()
    page, viewing = browser_page, view("pipeline.yaml")
    page.set_default_timeout(30_000)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{viewing.url}/#/runs/{viewing.run}")
    expect(page.locator("main")).to_contain_text("Open the whole address", timeout=30_000)
    page.goto(f"{viewing.url}/?key={viewing.key}#/runs/{viewing.run}")
    lines, count = page.locator(".line:visible"), page.locator("#count")

    def fits():
        return page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")

    page.locator(".confusion a.bad").first.click()
    expect(count).to_have_text("1 row", timeout=30_000)
    lines.locator("summary").first.press("Enter")
    expect(lines.locator(".is-reply")).to_contain_text("l0")
    page.reload()
    expect(lines.locator(".is-reply")).to_contain_text("l0", timeout=30_000)
    assert fits()

    page.go_back()
    page.get_by_role("link", name="B beats A on 40 inputs").click()
    expect(count).to_have_text("40 inputs")
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(lines.first.locator(".is-reply").first).to_contain_text(MARKUP)
    assert (page.locator("#planted").count(), fits()) == (0, True)

    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("heading", name="Passed")).to_be_visible()
    assert fits()
    page.keyboard.press("/")
    page.keyboard.type("#120")
    expect(count).to_have_text("2 rows")
    page.get_by_role("searchbox").fill("")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#pager")).to_contain_text("Page 2 of 5")
