"""Each example in pipelines/ does its job."""

import base64
import csv
import json
import re
import runpy
import shutil
import threading
from pathlib import Path

import openpyxl
import pytest

import forge
from forge.testing import Answer, Failure, ToolCall, fake_vector

EXAMPLES = Path(__file__).parents[2] / "pipelines"


@pytest.fixture
def example(run_forge, tmp_path, write):
    """Run an example on a fake server, by editing the registry that comes with it."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out", ".forge"))

    def example(name, server, *args, model="fake"):
        [profile] = json.loads((EXAMPLES / "ollama.json").read_text())["profiles"]
        write("ollama.json", json.dumps({"profiles": [profile | {"base_url": server.url, "model": model}]}))
        return run_forge("run", f"{name}.yaml", "--registry", "ollama.json", *args)

    return example


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_an_example_needs_no_server_unless_it_reads_images(file):
    pipeline = forge.load_yaml(file.read_text(), file.name)
    endpoint, *others = pipeline["endpoints"].values()
    assert all("runtime" in each for each in others)
    reads_images = any("images" in step for step in pipeline["steps"].values())
    assert reads_images or endpoint["runtime"] == {"model": "hf:ibm-granite/granite-4.0-350m"}


def test_word_problems_are_voted_on_and_gated_against_an_earlier_run(example, fake_server):
    right = {"shelf": "48", "ferry": "1,500", "notebooks": "$12.50", "ribbon": "60 cm"}

    def solve(call):
        (word,) = [word for word in right if word in call.prompt]
        if call.model == "worse" and word == "ferry":
            return "Answer: 137"
        wrong = {1: "Answer: 7", 2: "I cannot say.", 3: f"Answer: 3? No.\n**Answer:** {right[word]}."}
        return wrong.get(call.body["seed"], f"Step 1 is easy.\nAnswer: {right[word]}")

    server = fake_server(solve, models=["fake", "worse"])
    assert example("word-problems", server, "-o", "before.jsonl").exit_code == 0
    assert [row["vote"] for row in lines("before.jsonl")] == [48, 48, 1500, 1500, 12.5, 12.5, 60, 60]
    assert sorted("briefly" in call.prompt for call in server.calls) == [False] * 20 + [True] * 20
    assert example("word-problems", server, model="worse").exit_code == 0
    assert example("word-problems", server, "--baseline", "before.jsonl").exit_code == 0
    result = example("word-problems", server, "--baseline", "before.jsonl", model="worse")
    assert result.exit_code == 1
    assert "ferry" in result.stderr


def test_classification_takes_labels_and_examples_from_files(example, fake_server):
    words = {"invoice": "billing", "lamp": "returns", "email": "account"}
    server = fake_server(
        lambda call: {
            "label": next((label for word, label in words.items() if word in call.prompt), "delivery")
        }
    )
    assert example("classify", server).exit_code == 0
    rows = list(csv.DictReader(Path("out/classified.csv").read_text("utf-8-sig").splitlines()))
    assert [row["sorted.label"] for row in rows] == ["billing", "delivery", "returns", "account", "delivery"]
    assert 'I cannot reset my password.\nReply: {"label": "account"}' in server.calls[0].system
    assert '["billing", "delivery", "returns", "account"]' in json.dumps(server.calls[0].body)
    server.script = {"label": "billing"}
    assert example("classify", server, "--fresh").exit_code == 1


def test_only_the_good_pairs_become_training_data(example, fake_server):
    def reply(call):
        if asked := re.search("that an? (.+) might ask about (.+?)\\.", call.prompt):
            return f"{asked[1]} on {asked[2]}?"
        if call.prompt.startswith("Score"):
            return {"reason": "So it is.", "score": 5 if "expert" in call.prompt else 3}
        return f"Re: {call.prompt}"

    assert example("training-pairs", fake_server(reply)).exit_code == 0
    assert len(lines("out/judged-pairs.jsonl")) == 6
    assert lines("out/train.jsonl") == [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": f"Re: {asked}"}]}
        for asked in ("expert on sourdough bread?", "expert on ocean tides?")
    ]


def test_documents_longer_than_the_window_become_one_summary(example, fake_server, write):
    write("data/documents/long.txt", " ".join(f"Fact {number} is worth a note." for number in range(150)))
    server = fake_server(lambda call: f"<{call.number}>", kind="llama-server", window=600)
    assert example("summarise", server).exit_code == 0
    documents = lines("out/summaries.jsonl")
    assert len(documents) == 3
    for document in documents:
        for sentence in re.split(r"(?<=\.)\s+", Path(document["path"]).read_text().strip()):
            assert any(sentence in call.prompt for call in server.calls)
    assert lines("out/overview.jsonl")[0]["overview"] == f"<{len(server.calls)}>"
    assert all(each["summary"] in server.calls[-1].prompt for each in documents)


def test_no_summary_of_all_is_made_while_a_document_is_missing(example, fake_server):
    server = fake_server(
        lambda call: Failure(400) if "Deer" in call.prompt else "Noted.", kind="llama-server"
    )
    assert example("summarise", server).exit_code == 3
    assert not any("covers each" in call.prompt for call in server.calls)
    assert not Path("out/overview.jsonl").exists()


def test_a_rag_evaluation_scores_the_search_and_the_answers(example, fake_server):
    def reply(call):
        if "<answer>" in call.prompt:
            return {"reason": "So it is.", "verdict": "no" if "Made up" in call.prompt else "yes"}
        return "Made up." if "puppy" in call.prompt else "It says so."

    names = [f"--var={name}=fake" for name in ("writer", "judge", "embedder")]
    example("rag/eval", server := fake_server(reply), *names)
    rows = lines("out/rag.jsonl")
    assert [row["source"] for row in rows if not row["grade"]["pass"]] == ["animals"]
    for row in rows:
        assert len(row["found"]) == 5
        context = "\n".join(hit["text"] for hit in row["found"])
        assert sum(context in call.prompt for call in server.calls) == 2


def test_themes_come_from_messages_without_their_near_duplicates(example, fake_server):
    def vectors(call):
        return [fake_vector("late" if "not arrived" in text else text) for text in call.texts]

    example("themes", fake_server(vectors=vectors), "--var=writer=fake", "--var=embedder=fake")
    themes = {row["category"]: row for row in lines("out/themes.jsonl")}
    late = themes["card_not_received"]
    assert (len(themes), late["count"], late["theme"].count("not arrived")) == (3, 4, 1)


def test_receipts_become_a_spreadsheet(example, fake_server):
    bakery = base64.b64encode((EXAMPLES / "data/receipts/bakery.png").read_bytes()).decode()

    def read(call):
        if bakery in json.dumps(call.body):
            return {"shop": "Corner Bakery", "date": "2025-03-14", "total": 7.3}
        return {"shop": "Hill Hardware", "date": "2025-04-02", "total": 18.75}

    assert example("receipts", fake_server(read)).exit_code == 0
    assert [row[:4] for row in openpyxl.load_workbook("out/receipts.xlsx").active.values] == [
        ("path", "receipt.shop", "receipt.date", "receipt.total"),
        ("data/receipts/bakery.png", "Corner Bakery", "2025-03-14", 7.3),
        ("data/receipts/hardware.png", "Hill Hardware", "2025-04-02", 18.75),
    ]


def test_conversations_pass_only_if_earlier_turns_are_kept_in_mind(example, fake_server):
    def attentive(call):
        return re.findall("4417|Leeds|York|30 days", json.dumps(call.messages))[-1]

    server = fake_server(lambda call: "4417" if "4417" in json.dumps(call.messages) else attentive(call))
    assert example("conversations", server).exit_code == 0
    assert [len(row["replies"]) for row in lines("out/conversations.jsonl")] == [3, 3, 2]
    server.script = "4417, 30 days, York or Leeds"
    assert example("conversations", server, "--fresh").exit_code == 1
    assert lines("out/conversations.jsonl")[1]["_forge"]["checks"] == {"says_it": True, "avoids_it": False}


def test_a_new_prompt_is_judged_against_the_old_one(example, fake_server):
    def reply(call):
        if "<answer_a>" in call.prompt:
            return {"reason": "So.", "winner": "A" if f"<answer_a>\n{liked}" in call.prompt else "B"}
        return "Short" if "one word" in call.prompt else "Long"

    server, liked = fake_server(reply), "Long"
    assert example("pairwise", server, "--var", "judge=fake").exit_code == 0
    assert [row["grade"]["winner"] for row in lines("out/pairwise.jsonl")] == ["answer"] * 4
    liked = "Short"
    assert example("pairwise", server, "--var", "judge=fake", "--fresh").exit_code == 0
    assert [row["_forge"]["scores"]["new_wins"] for row in lines("out/pairwise.jsonl")] == [0] * 4


def test_the_job_that_is_moved_from_promptfoo_runs(run, fake_server):
    def reply(call):
        if call.model == "qwen3:32b":
            return {"reason": "So.", "verdict": "yes"}
        return "Paris" if "France" in call.prompt else "Sorry, 42" if "teacher" in call.prompt else "42"

    server = fake_server(reply, models=["qwen3:8b", "qwen3:32b"])
    page = (EXAMPLES.parent / "docs/how-to/coming-from-promptfoo.md").read_text("utf-8")
    result = run(re.search(r"```yaml\n(.*?)```", page, re.S)[1].replace("http://localhost:11434", server.url))
    assert result.exit_code == 1
    assert [row["_forge"]["checks"] for row in result.rows] == [
        {"as_expected": held, "polite": True} for held in (True, True, True, False)
    ]


def test_tool_calls_are_held_to_the_expected_ones(example, fake_server):
    expected = {row["request"]: row["expected"] for row in lines("data/tool-requests.jsonl")}
    server = fake_server(
        lambda call: Answer("Well.", tool_calls=[ToolCall(**each) for each in expected[call.prompt][::-1]])
    )
    assert example("tool-calls", server).exit_code == 0
    assert len(server.calls[0].body["tools"]) == 3
    server.script = "I cannot help."
    assert example("tool-calls", server, "--fresh").exit_code == 1


def test_the_app_fails_its_baseline_once_it_loses_its_notes(example, fake_server, pipeline, run_forge):
    help_desk = runpy.run_path("app/app.py")["help_desk"]

    def exit_code(notes, *args):
        with help_desk(client, 0, notes) as app:
            threading.Thread(target=app.serve_forever, args=[0.01], daemon=True).start()
            env = {"APP_URL": f"http://127.0.0.1:{app.server_port}", "APP_REVISION": str(notes)}
            result = run_forge("run", "app/eval.yaml", *args, env=env)
            app.shutdown()
        return result.exit_code

    with forge.Client(pipeline("", fake_server(lambda call: call.system))) as client:
        assert exit_code(2, "-o", "before.jsonl") == 0
        assert [exit_code(notes, "--baseline", "before.jsonl") for notes in (3, 0)] == [0, 1]


def test_the_prompt_that_lists_the_intents_wins(example, fake_server):
    right = dict(csv.reader(Path("data/intents.csv").read_text().splitlines()))
    server = fake_server(
        lambda call: {"intent": right[call.prompt] if "one of these" in call.system else "forgot_pin"}
    )
    result = example("intents", server)
    assert result.exit_code == 0
    assert "prompt=listed is better than prompt=bare, by 0.9" in result.stderr


def test_pass_at_k_counts_a_try_with_no_number_as_wrong(example, fake_server, write):
    write("set.jsonl", [{"question": "Q", "answer": "So 2 * 750 = 1500.\n#### 1,500"}])
    server = fake_server(
        lambda call: {1: "2 * 750 is 1,500.", 2: "I cannot say."}.get(call.body["seed"], "7")
    )
    assert example("pass-at-k", server, "-i", "set.jsonl", "-o", "rows.jsonl").exit_code == 0
    assert lines("rows.jsonl")[0]["_forge"]["scores"] == {"pass@1": 0.25, "pass@4": 1}
    assert example("pass-at-k", server).exit_code == 0


def test_pdfs_become_a_split_with_no_question_twice(example, fake_server):
    def reply(call):
        return "So it is." if "Answer from" in call.prompt else f"{call.prompt[:25]}?"

    server = fake_server(reply, models=["fake", "vectors"])
    result = example("pdfs/split", server, "--var=writer=fake", "--var=embedder=vectors")
    assert result.exit_code == 0, result.stderr
    train, test = (lines(f"out/pdfs-{part}.jsonl") for part in ("train", "test"))
    questions = [row["messages"][0]["content"] for row in train + test]
    assert len(train) > len(test) > 0
    assert len(set(questions)) == len(questions) == len(lines("out/pdfs.jsonl"))
    assert "unique dropped" in result.stderr
