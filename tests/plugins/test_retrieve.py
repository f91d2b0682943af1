"""`uses: retrieve`, through the command."""

import json
import re

import pytest

CORPUS = ["The ferry leaves at nine.", "Bicycles ride the ferry free.", "Dogs need a lead.", "Tea is hot."]


def searching(*queries, top="", step=None, later=None, **options):
    given = {"query": "{{ q }}", "from": "corpus.jsonl", **options}
    steps = {"found": {"uses": "retrieve", "with": given, **(step or {})}, **(later or {})}
    return f"{top}\ninput: {json.dumps([{'q': each} for each in queries])}\nsteps: {json.dumps(steps)}"


@pytest.fixture
def corpus(write):
    def corpus(texts):
        write("corpus.jsonl", [{"id": id, "text": text} for id, text in enumerate(texts)])

    corpus(CORPUS)
    return corpus


def ids(result):
    assert result.exit_code == 0, result.stderr
    return [[hit["id"] for hit in row["found"]] for row in result.rows]


def test_rows_come_best_first_with_a_score_and_no_call(run, fake_server, corpus):
    result = run(searching("bicycle on FERRIES?", "dog", "zebra", "?!"), server := fake_server())
    assert ids(result)[1:] == [[2], [], []]
    first, *rest = result.rows[0]["found"]
    assert first == {"id": 1, "text": CORPUS[1], "score": first["score"]}
    assert all(first["score"] > each["score"] > 0 for each in rest)
    assert not server.calls


def test_a_query_is_only_text(run, fake_server, corpus):
    queries = ['"tea', "tea NOT hot", "text:tea*", "NEAR(tea", "^tea -hot", "tea\0'; --", "te*"]
    queries.append(" ".join(f"w{n}" for n in range(3000)) + " tea")
    assert ids(run(searching(*queries), fake_server())) == [[3]] * 6 + [[], [3]]


def test_words_are_found_in_any_script(run, fake_server, corpus):
    found_by = {
        "東京タワーは高い": "タワー",
        "我喜欢吃苹果": "苹果好吃吗",
        "서울에서 만나요": "서울",
        "ฉันชอบกินข้าว": "ข้าว",
        "मुझे किताब पसंद है": "किताब",
        "Die Straße": "STRASSE",
        "Un café": "cafe",
        "新型ｉＰｈｏｎｅ発売": "iphone",
    }
    corpus(found_by)
    assert ids(run(searching(*found_by.values()), fake_server())) == [[id] for id in range(len(found_by))]


def test_ties_keep_the_order_of_the_corpus(run, fake_server, corpus):
    corpus(["", "other", *["same"] * 50])
    assert ids(run(searching("same"), fake_server())) == [[2, 3, 4, 5, 6]]


def test_documents_are_cut_by_a_matrix_value(run, fake_server, write):
    write("a.md", "Ferry times|Dog rules|Tea;Dog food")
    source = {"path": "*.md", "explode": {"text": "text.split(mark)"}}
    text = searching("food", top="matrix: {mark: ['|', ';']}", text="path ~ ' ' ~ text", **{"from": source})
    found = [[(hit["path"], hit["text"]) for hit in row["found"]] for row in run(text, fake_server()).rows]
    assert found == [[("a.md", "Tea;Dog food")], [("a.md", "Dog food")]]


def test_the_path_may_be_a_var_and_the_query_an_item(run, fake_server, corpus):
    source = {"from": "{{ name }}.jsonl"}
    text = searching(
        ["dog", "tea"], top="vars: {name: corpus}", step={"for_each": "q"}, query="{{ item }}", **source
    )
    assert [hits[0]["id"] for hits in run(text, fake_server()).rows[0]["found"]] == [2, 3]


def test_a_blank_query_fails_its_row(run, fake_server, corpus):
    assert "the query is empty" in run(searching(" "), fake_server()).rows[0]["_forge"]["error"]["message"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"from": "none.jsonl"}, "none.jsonl"),
        ({"from": "none/*.md"}, "no file matches"),
        ({"from": "-"}, "it needs the path of a file"),
        ({"from": "{{ q }}"}, "'q' is not in vars"),
        ({"from": {"path": "corpus.jsonl", "shet": "a"}}, "shet: unknown key"),
        ({"from": {"path": "corpus.jsonl", "explode": 3}}, "explode: must be a mapping"),
        ({"from": "scored.jsonl"}, "it has a column 'score'"),
        ({"from": "failed.jsonl"}, "row 1: failed in the run"),
        ({"text": "txt"}, "corpus.jsonl: it has no column 'txt'"),
        ({"text": "id"}, "row 1: `text` must give text"),
        ({"text": "''"}, "every row is blank"),
        ({"k": 3}, "k"),
    ],
)
def test_a_mistake_is_found_before_any_call(run, fake_server, corpus, write, options, said):
    write("scored.jsonl", [{"text": "a", "score": 1}])
    write("failed.jsonl", [{"text": "a", "_forge": {"status": "failed"}}])
    result = run(searching("tea", later={"other": {"prompt": "Hi"}}, **options), server := fake_server())
    assert (result.exit_code, said in result.stderr, server.calls) == (2, True, []), result.stderr


def test_the_corpus_is_not_overwritten(run, fake_server, corpus):
    result = run(searching("tea"), fake_server(), "-o", "corpus.jsonl")
    assert (result.exit_code, "corpus.jsonl" in result.stderr) == (2, True)


def test_shards_of_two_corpora_are_not_merged(run, run_forge, fake_server, corpus):
    text, server = searching(*"abcdef", top="output: out.jsonl"), fake_server()
    files = [f"out.shard-{n}-of-2.jsonl" for n in (1, 2)]
    run(text, server, "--shard", "1/2")
    run(text, server, "--shard", "2/2")
    assert run_forge("merge", "pipeline.yaml", *files).exit_code == 0
    corpus(CORPUS[1:])
    run(text, server, "--shard", "2/2")
    assert run_forge("merge", "pipeline.yaml", *files).exit_code == 2


def test_a_plan_follows_what_is_found(pipeline, run_forge, fake_server, corpus):
    later = {"note": {"for_each": "found", "prompt": "{{ q }}: {{ item.text }}"}}
    pipeline(searching("ferry", "tea", later=later), fake_server())
    plan = run_forge("plan", "pipeline.yaml")
    assert re.search(r"note .*\b3\b", plan.stdout), plan.stdout
