"""The `embed` step, `similarity` and reranking, through the command."""

import json
import math
import sqlite3
from contextlib import closing

import pytest

from forge.testing import Failure, Raw, fake_vector

LONG = "word " * 3000


def embedding(texts, top="", **keys):
    step = {"embed": "{{ text }}", "model": "fake", **keys}
    return f"{top}\ninput: {json.dumps([{'text': each} for each in texts])}\nsteps: {json.dumps({'v': step})}"


def numbered(count):
    return [f"text {number}" for number in range(count)]


def sent(server):
    return [text for call in server.calls for text in call.texts]


def errors(result):
    return [(error := row["_forge"]["error"]) and error["code"] for row in result.rows]


def two_endpoints(first, second):
    both = {"a": {"url": first.url, "retries": 0}, "b": {"url": second.url, "priority": 5}}
    return f"endpoints: {json.dumps(both)}\nmax_outage: 0"


@pytest.mark.parametrize("kind", ["generic", "openai", "ollama", "llama-server", "vllm", "lmstudio"])
def test_rows_share_requests_and_only_misses_are_sent(run, fake_server, kind):
    server, texts = fake_server(kind=kind), numbered(200) * 2
    first = run(embedding(texts), server)
    assert [row["v"] for row in first.rows] == [pytest.approx(fake_vector(each), abs=1e-6) for each in texts]
    assert sorted(sent(server)) == sorted(numbered(200))
    assert len(server.calls) <= 4
    server.calls.clear()
    assert run(embedding([*texts, "new"]), server).rows[:400] == first.rows
    assert sent(server) == ["new"]


@pytest.mark.parametrize("api", [{}, {"api": "openai"}])
@pytest.mark.parametrize("kind", ["generic", "ollama", "llama-server", "lmstudio"])
def test_a_text_that_is_too_long_fails_only_its_row(run, fake_server, kind, api):
    result = run(embedding([*numbered(5), LONG, " ", "last"]), fake_server(kind=kind, window=512), **api)
    assert errors(result) == [None] * 5 + ["OVERFLOW", "TEMPLATE", None]


@pytest.fixture
def cutting(fake_server):
    """It lists no window and cuts at 512 tokens, of which a word makes `cost`."""

    def cutting(cost=1, *, counts=True):
        def cut(body):
            data = [{"index": index, "embedding": [1, 2]} for index in range(len(body["input"]))]
            read = sum(min(512, int(len(each.split()) * cost)) for each in body["input"])
            return {"data": data, "usage": {"prompt_tokens": read} if counts else None}

        return fake_server(routes={"POST /v1/embeddings": cut})

    return cutting


def test_a_long_text_is_not_sent_to_a_server_that_may_cut_it_unseen(run, cutting):
    result = run(embedding(["word " * 100, "word " * 520, "b"]), cutting())
    assert errors(result) == [None, "OVERFLOW", None]
    assert "models.fake.context_window" in result.rows[1]["_forge"]["error"]["message"]


@pytest.mark.parametrize(
    ("window", "words", "cost", "counts"),
    [(4000, 3000, 1, True), (512, 400, 1.3, True), (512, 520, 1, True), (512, 520, 1, False)],
)
def test_a_cut_that_forge_could_not_foresee_is_an_overflow(run, cutting, window, words, cost, counts):
    texts = ["a", "word " * 380, "word " * words, "b"]
    top = f"models: {{fake: {{context_window: {window}}}}}"
    assert errors(run(embedding(texts, top), cutting(cost, counts=counts))) == [None, None, "OVERFLOW", None]


def test_a_refused_pack_is_halved_and_later_packs_are_smaller(run, fake_server):
    server = fake_server(vectors=lambda call: Failure(400, "batch too big") if len(call.texts) > 32 else None)
    assert errors(run(embedding(numbered(2500)), server)) == [None] * 2500
    assert sum(len(call.texts) for call in server.calls if len(call.texts) <= 32) == 2500
    assert sum(len(call.texts) > 32 for call in server.calls) < 40


def test_dimensions_is_passed_on_and_checked(run, fake_server):
    assert len(run(embedding(["a"], dimensions=8), fake_server()).rows[0]["v"]) == 8
    [row] = run(embedding(["a"], dimensions=8), fake_server(kind="llama-server")).rows
    assert "64 numbers, not the 8" in row["_forge"]["error"]["message"]


def test_vectors_are_placed_by_index_and_a_bad_one_fails_only_its_row(run, fake_server):
    data = [{"index": 2, "embedding": [0, 0]}, {"index": 1, "embedding": [None, 1]}, {"embedding": [3, 4]}]
    result = run(embedding("abc"), fake_server(vectors=lambda call: {"data": data}))
    assert errors(result) == [None, "INVALID_OUTPUT", "INVALID_OUTPUT"]
    assert result.rows[0]["v"] == [3, 4]


@pytest.mark.parametrize(
    "reply",
    [[[1.0]], [[1.0], []], {"data": [{"index": 1, "embedding": [1]}] * 2}, [[math.inf], [math.nan]]],
)
def test_a_reply_that_does_not_match_its_texts_gives_no_value(run, fake_server, reply):
    assert errors(run(embedding("ab"), fake_server(vectors=lambda call: reply))) == ["INVALID_OUTPUT"] * 2


def test_it_fails_over_between_endpoints_and_never_to_another_model(run, fake_server):
    down, spare = fake_server(vectors=lambda call: Raw("<html>", 503)), fake_server()
    [row] = run(embedding(["a"], two_endpoints(down, spare))).rows
    assert row["_forge"]["steps"]["v"]["endpoint"] == "b"
    server = fake_server(models=["fake", "big"], window={"fake": 512})
    top = "models: {fake: {fallback: [big], on_overflow: [big]}}"
    assert errors(run(embedding([LONG, "short"], top), server)) == ["OVERFLOW", None]
    assert {call.model for call in server.calls} == {"fake"}


@pytest.mark.parametrize("other", [{"weights": "v2"}, {"dimensions": 32}])
def test_two_models_with_one_name_are_not_mixed(run, fake_server, other):
    first, second = fake_server(kind="ollama"), fake_server(kind="ollama", **other)
    assert run(embedding(["a"], two_endpoints(first, second))).exit_code == 0
    first.vectors = lambda call: Failure(503)
    result = run(embedding(["a", "b"], two_endpoints(first, second)))
    assert (result.exit_code, result.rows[1]["v"]) == (3, None)
    assert "names two models" in result.stderr


def test_the_budget_counts_requests_and_tokens(run, fake_server):
    server, top = fake_server(), "budget: {calls: 1, usd: 1}\nmodels: {fake: {price: {input: 1, output: 0}}}"
    result = run(embedding(numbered(200), top), server)
    assert (result.exit_code, len(server.calls)) == (4, 1)
    assert errors(result).count(None) == len(sent(server))


def test_plan_and_the_store_commands_know_vectors(run, run_forge, pipeline, fake_server, tmp_path):
    server = fake_server(dimensions=384)
    pipeline(embedding(numbered(130)), server)
    assert "130 texts" in run_forge("plan", "pipeline.yaml").stdout
    assert not server.calls
    run(embedding(numbered(130)), server)
    assert "384 numbers" in run_forge("store", "show", "pipeline.yaml", "--row", "1").stdout
    assert " 260 " in run_forge("store", "info", "pipeline.yaml").stdout
    with closing(sqlite3.connect(next(tmp_path.rglob("store.sqlite")))) as db:
        assert db.execute("SELECT max(length(reply)) FROM replies").fetchone()[0] < 384 * 4 + 200
    pipeline(embedding(numbered(100)), server)
    assert "Dropped 30 of 130" in run_forge("store", "prune", "pipeline.yaml", "--unused").stdout


def test_with_batch_it_goes_live_and_says_so(run, fake_server):
    result = run(embedding("ab"), server := fake_server(kind="openai"), "--batch")
    assert (errors(result), server.batches) == ([None, None], [])
    assert "live" in result.stderr


def test_with_batch_it_says_so_of_a_later_phase_too(run, fake_server):
    text = "input: [{text: a}]\nthen: [{steps: {v: {embed: '{{ text }}', model: fake}}}]"
    assert "v: embedding and reranking go live" in run(text, fake_server(kind="openai"), "--batch").stderr


def test_store_show_does_not_list_a_whole_corpus(run, run_forge, write, fake_server):
    write("corpus.jsonl", [{"text": each} for each in numbered(300)])
    run(
        "steps: {hits: {uses: retrieve, model: fake, with: {query: text, from: corpus.jsonl}}}", fake_server()
    )
    shown = run_forge("store", "show", "pipeline.yaml", "--row", "1").stdout
    assert (shown.count("64 numbers"), shown.count("are not shown")) == (30, 1)


def test_shards_give_the_rows_of_one_run(run, fake_server):
    server, text = fake_server(), embedding(numbered(20))
    rows = [row for shard in ("1/2", "2/2") for row in run(text, server, "--shard", shard).rows if "v" in row]
    assert sorted(sent(server)) == sorted(numbered(20))
    assert sorted(rows, key=lambda row: row["_forge"]["row"]) == run(text, server, "--fresh").rows


@pytest.mark.ray
def test_on_ray_rows_are_the_same(run, fake_server):
    server = fake_server()
    on_ray = run(embedding(numbered(50)), server, "--ray", "local")
    assert on_ray.rows == run(embedding(numbered(50)), server, "--fresh").rows


PAIR = """
input: [{x: red fox, y: red hen}]
steps:
  a: {embed: "{{ x }}", model: fake}
  b: {embed: "{{ y }}", model: %s}
  same: {value: b}
  itself: {value: a | similarity(a)}
  close: {value: a | similarity(same)}
"""


MIXED = """
then:
  - input: {explode: {v: "[a, b]"}, unique: {by: v, similar: 0.9}}
"""


def test_similarity_is_the_cosine(run, fake_server):
    [row] = run(PAIR % "fake", fake_server()).rows
    assert row["itself"] == 1
    assert row["close"] == pytest.approx(math.sumprod(fake_vector("red fox"), fake_vector("red hen")))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (PAIR % "other", "vectors of two models"),
        (PAIR % "fake, dimensions: 8", "vectors of two models"),
        (PAIR.partition("  same")[0] % "other" + MIXED, "vectors of two models"),
        ("defaults: {model: fake}\nsteps: {v: {embed: a}}", "its own 'model'"),
        (embedding("a", temperature=0), "does not take this key"),
        (embedding("a", samples=2), "does not take this key"),
        ("steps: {v: {prompt: a, dimensions: 3}}", "needs 'embed'"),
    ],
)
def test_refused_before_any_call(run, fake_server, text, problem):
    result = run(text, server := fake_server(models=["fake", "other"]))
    assert (result.exit_code, server.calls) == (2, [])
    assert problem in result.stderr


def test_a_reranker_scores_each_pair_once(run, write, fake_server):
    write("corpus.jsonl", [{"text": each} for each in ("red hen", "red fox runs", "fox")])
    options = {"query": "red fox", "from": "corpus.jsonl", "rerank": "fake"}
    text = json.dumps({"hits": {"uses": "retrieve", "model": "fake", "with": options}})
    text = f"steps: {text}"
    [row] = run(text, server := fake_server()).rows
    assert row["hits"][0] == {"text": "red fox runs", "score": 1}
    assert [len(call.texts) for call in server.calls if "query" in call.body] == [3]
    server.calls.clear()
    assert (run(text, server).rows, server.calls) == ([row], [])


def test_a_combination_has_the_cost_of_its_other_steps_and_names_the_one_left_out(run, fake_server, tmp_path):
    text = """
    input: [{text: bell}, {text: tyre}]
    models: {fake: {price: 1000}}
    matrix: {words: [1, 9]}
    checks: {long: {that: words > 1, min_rate: 0}}
    steps:
      answer: {prompt: "{{ text }}{{ ' please' * words }}"}
      vector: {embed: "{{ text }}", model: fake, hide: true}
    """
    server = fake_server()
    for _ in ("bought", "stored"):
        result = run(text, server, "--summary", "summary.json", "--report", "report.html")
        for each in json.loads((tmp_path / "summary.json").read_text())["combinations"]:
            own = [row["_forge"] for row in result.rows if row["_forge"]["matrix"] == each["matrix"]]
            names = ("usd", "input_tokens", "output_tokens")
            usd, read, written = (sum(facts["steps"]["answer"][name] for facts in own) for name in names)
            assert [each[name] for name in names] == [pytest.approx(usd), read, written]
            assert (each["uncounted"], each["unpriced"]) == (["vector"], False)
            assert f"${usd:.4f}, {read} tokens in, {written} out, not counting vector" in result.stderr
    assert "Against cost, not counting vector" in (tmp_path / "report.html").read_text()
