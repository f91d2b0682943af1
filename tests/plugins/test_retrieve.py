"""`uses: retrieve`, through the command."""

import json
import random
import re
import sqlite3
from contextlib import closing

import pytest

CORPUS = ["The ferry leaves at nine.", "Bicycles ride the ferry free.", "Dogs need a lead.", "Tea is hot."]
BY_VECTOR = {"model": "fake"}


def searching(*queries, above="", step=None, later=None, **options):
    given = {"query": "{{ q }}", "from": "corpus.jsonl", **options}
    steps = {"found": {"uses": "retrieve", "with": given, **(step or {})}, **(later or {})}
    return f"{above}\ninput: {json.dumps([{'q': each} for each in queries])}\nsteps: {json.dumps(steps)}"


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


def test_rows_and_scores_are_those_of_sqlite_for_the_whole_query(run, corpus):
    rng, words = random.Random(0), [f"w{n}" for n in range(300)]
    texts = [" ".join(rng.choices(words, [1 / n for n in range(1, 301)], k=1 + n % 12)) for n in range(400)]
    queries = [list(dict.fromkeys(text.split())) for text in texts[:40]] + [words[-4:], words[-1::-50]]
    corpus(texts)
    rows = run(searching(*map(" ".join, queries))).rows
    best = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ? ORDER BY 2 DESC, rowid LIMIT 5"
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE words USING fts5(text)")
        db.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", enumerate(texts))
        for query, row in zip(queries, rows, strict=True):
            found = [(hit["id"], pytest.approx(hit["score"], rel=1e-12)) for hit in row["found"]]
            assert found == db.execute(best, [" OR ".join(query)]).fetchall()


def test_documents_are_cut_by_a_matrix_value(run, fake_server, write):
    write("a.md", "Ferry times|Dog rules|Tea;Dog food")
    source = {"path": "*.md", "explode": {"text": "text.split(mark)"}}
    text = searching("food", above="matrix: {mark: ['|', ';']}", text="path ~ ' ' ~ text", **{"from": source})
    found = [[(hit["path"], hit["text"]) for hit in row["found"]] for row in run(text, fake_server()).rows]
    assert found == [[("a.md", "Tea;Dog food")], [("a.md", "Dog food")]]


def test_the_path_may_be_a_var_and_the_query_an_item(run, fake_server, corpus):
    source = {"from": "{{ name }}.jsonl"}
    text = searching(
        ["dog", "tea"], above="vars: {name: corpus}", step={"for_each": "q"}, query="{{ item }}", **source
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
        ({"k": 3}, "'k'"),
        ({"top": 0}, "top must be a whole number from 1"),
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
    text, server = searching(*"abcdef", above="output: out.jsonl"), fake_server()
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


def sent(server):
    return sorted(text for call in server.calls for text in call.texts)


def test_a_corpus_is_embedded_once_and_then_only_what_changed(run, fake_server, corpus):
    server, queries = fake_server(), [f"need a lead {n}" for n in range(40)]
    text = searching(*queries, above="matrix: {k: [1, 2]}", step=BY_VECTOR, top="{{ k }}")
    first = run(text, server)
    assert [(found[0], len(found)) for found in ids(first)] == [(2, 1), (2, 2)] * 40
    assert sent(server) == sorted([*CORPUS, *queries])
    assert len(server.calls) <= 6
    server.calls.clear()
    assert run(text, server).rows == first.rows
    corpus([*CORPUS, "New."])
    assert run(text, server).exit_code == 0
    assert sent(server) == ["New."]


def test_the_score_is_the_cosine_and_ties_keep_their_order(run, fake_server, corpus):
    vectors = {"near": [6.0, 8.0], "far": [-2.0, 0.0], "query": [5.0, 0.0], "same": [0.5, 0.0]}
    corpus(["far", "near", *["far"] * 1100, "same", "near", "same"])
    server = fake_server(vectors=lambda call: [vectors[text] for text in call.texts])
    [row] = run(searching("query", step=BY_VECTOR), server).rows
    found = [(hit["id"], hit["score"]) for hit in row["found"]]
    assert found == [(1102, 1), (1104, 1), (1, 0.6), (1103, 0.6), (0, -1)]


def test_each_model_has_its_own_vectors(run, fake_server, corpus):
    text = searching(CORPUS[3], above="matrix: {m: [fake, other]}", step={"model": "{{ m }}"})
    result = run(text, fake_server(models=["fake", "other"]))
    assert [(row["found"][0]["id"], row["found"][0]["score"]) for row in result.rows] == [(3, 1), (3, 1)]


@pytest.mark.parametrize("step", [{}, BY_VECTOR], ids=["words", "vectors"])
def test_a_reranker_orders_the_candidates(run, fake_server, corpus, step):
    def score(call):
        return [float(text.split()[1]) // 2 for text in call.texts] if "query" in call.body else None

    corpus([f"tea {n}" for n in range(12)])
    [row] = run(searching("tea", step=step, rerank="fake"), fake_server(vectors=score)).rows
    assert [hit["score"] for hit in row["found"]] == [5, 5, 4, 4, 3]
    assert all(hit["score"] == hit["id"] // 2 for hit in row["found"])


def test_a_text_that_is_too_long_fails_every_search(run, fake_server, corpus):
    corpus([*CORPUS, "long " * 900])
    result = run(searching("tea", "dog", step=BY_VECTOR), fake_server(kind="llama-server", window=300))
    errors = [row["_forge"]["error"] for row in result.rows]
    assert [error["code"] for error in errors] == ["OVERFLOW"] * 2
    assert all("cannot embed the corpus: the text that starts 'long" in each["message"] for each in errors)


def test_a_plan_counts_the_texts_that_are_not_stored(run, pipeline, run_forge, fake_server, corpus):
    def planned():
        pipeline(text, server)
        return run_forge("plan", "pipeline.yaml").stdout

    server = fake_server()
    text = searching("tea", "dog", step=BY_VECTOR)
    assert "6 texts" in planned()
    assert not server.calls
    run(text, server)
    corpus(["New.", *CORPUS])
    text = searching("tea", "cat", "rat", step=BY_VECTOR)
    assert "3 texts" in planned()


def test_pruning_keeps_the_vectors_of_the_corpus(run, run_forge, fake_server, corpus):
    text, server = searching("tea", step=BY_VECTOR), fake_server()
    first = run(text, server)
    assert run_forge("store", "prune", "pipeline.yaml", "--unused").exit_code == 0
    server.calls.clear()
    assert (run(text, server).rows, server.calls) == (first.rows, [])


def test_a_later_phase_searches_a_reshaped_corpus(run, fake_server, corpus, write):
    write("scored.jsonl", [{"id": id, "text": "tea", "score": id} for id in range(4)])
    source = {"path": "scored.jsonl", "where": "score > least", "keep": ["id", "text"]}
    found = {"uses": "retrieve", "with": {"query": "{{ word }}", "from": source}}
    later = [{"input": {"keep": ["word"]}, "steps": {"found": found}}]
    text = f"matrix: {{least: [0, 2]}}\nsteps: {{word: {{value: \"'tea'\"}}}}\nthen: {json.dumps(later)}"
    assert ids(run(text, server := fake_server())) == [[1, 2, 3], [3]]
    assert run(text, server, "-o", "scored.jsonl").exit_code == 2


def test_a_search_by_words_needs_no_endpoint(run, corpus):
    assert ids(run(searching("dog"))) == [[2]]


def test_a_var_in_the_text_is_not_taken_for_a_column_with_a_like_name(run, fake_server, write):
    write("corpus.jsonl", [{"id": 0, "title": "Tea", "body": "Dogs", "Field": "title"}])
    assert ids(run(searching("dog", above="vars: {field: body}", text="row[field]"), fake_server())) == [[0]]
    result = run(searching("dog", above="vars: {title: body}", text="row[title]"), fake_server())
    assert result.exit_code == 2
    assert "'title' is both a column and in vars, files or matrix" in result.stderr
