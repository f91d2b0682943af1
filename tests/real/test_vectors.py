"""Real embeddings and reranking, on each server that has them."""

import asyncio
import json

import pytest

from forge.runtime.pull import ensure_model

pytestmark = pytest.mark.real

EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["It's so sunny outside!", "He drove to the stadium.", "The sun is out. " * 150]
STEPS = """
steps:
  one: {embed: "{{ text }}", model: "{{ name }}"}
  other: {embed: The weather is lovely today., model: "{{ name }}"}
  cosine: {value: one | similarity(other)}
"""
# From a forward pass in NumPy over the repository's 32-bit weights.
SCORES = {
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.": (
        8.607
    ),
    "Berlin is well known for its museums.": -4.320,
    "Many people live in Paris.": -5.983,
}


@pytest.fixture
def gguf():
    return asyncio.run(ensure_model(EMBEDDER)).path


def check_cosines(run, endpoint, model="smol"):
    rows = json.dumps([{"text": text} for text in TEXTS])
    result = run(
        f"endpoints: {json.dumps({'main': endpoint})}\nvars: {{name: {model}}}\ninput: {rows}{STEPS}"
    )
    assert [row["cosine"] for row in result.rows[:2]] == pytest.approx([0.666, 0.105], abs=0.005), (
        result.stderr
    )
    assert result.rows[2]["_forge"]["error"]["code"] == "OVERFLOW"
    assert "Could not load" not in result.stderr


def test_embedded(run):
    check_cosines(run, {"runtime": {"model": EMBEDDER}}, "all-MiniLM-L6-v2")


@pytest.mark.parametrize("llama_server", [["--embeddings"]], indirect=True)
def test_llama_server(run, llama_server):
    check_cosines(run, {"url": llama_server.url})


def test_ollama(run, ollama):
    check_cosines(run, {"url": ollama.url})


def test_the_embedded_reranker_gives_the_reference_scores(run, write):
    write("corpus.jsonl", [{"text": text} for text in SCORES])
    endpoints = {"main": {"runtime": {"model": RERANKER}}}
    options = {
        "query": "How many people live in Berlin?",
        "from": "corpus.jsonl",
        "rerank": RERANKER.partition("/")[2],
    }
    steps = {"hits": {"uses": "retrieve", "with": options}}
    result = run(f"endpoints: {json.dumps(endpoints)}\nsteps: {json.dumps(steps)}")
    assert result.exit_code == 0, result.stderr
    assert {hit["text"]: hit["score"] for hit in result.rows[0]["hits"]} == pytest.approx(SCORES, abs=0.05)
