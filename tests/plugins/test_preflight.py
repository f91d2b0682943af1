"""What does not fit is OVERFLOW, before the call where that can be known; what fits is never refused."""

import asyncio
import hashlib
import struct
import threading

import msgspec
import pytest
import tiktoken

from forge import Endpoint, Image, Message, ModelSettings, Request, ServerInfo, StageContext, Target
from forge.call.http import HttpClient
from forge.testing import Answer, Failure, Usage
from forge_plugins.dialects.openai import OpenAIDialect
from forge_plugins.preflight import WindowPreflight
from forge_plugins.tokenizers import Tokenizers, own_encoding

COUNTING = ["llama-server", "llama-router", "vllm", "anthropic"]
COUNT_ROUTES = ("tokenize", "count_tokens", "input_tokens", "apply-template")


def words(count):
    return "word " * count


def png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + bytes(20)


def jpeg(width, height):
    return b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08" + struct.pack(">HH", height, width)


@pytest.fixture(autouse=True)
def downloads(monkeypatch, tmp_path):
    """No tables and no network. Gives the encodings that were asked for."""
    asked = []

    def offline(name):
        asked.append(name)
        raise OSError("no network")

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    return asked


@pytest.fixture
def byte_table(downloads, monkeypatch, tmp_path):
    """Puts on disk a cl100k_base in which each byte is a token."""
    url = b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
    (tmp_path / hashlib.sha1(url).hexdigest()).touch()
    ranks = {bytes([byte]): byte for byte in range(256)}
    table = tiktoken.Encoding(
        "bytes", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256}
    )
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: table)


@pytest.fixture
def run(run_forge, tmp_path):
    def run(server, *texts, api=None, model=None, **step):
        pipeline = {
            "endpoints": {"e": {"url": server.url, "model": "fake", **({"api": api} if api else {})}},
            "models": {"fake": model or {}},
            "input": [{"text": text} for text in texts],
            "steps": {"a": {"prompt": "{{ text }}", **step}},
        }
        (tmp_path / "p.yaml").write_bytes(msgspec.json.encode(pipeline))
        return run_forge("run", "p.yaml")

    return run


def codes(result):
    return [(row["_forge"].get("error") or {}).get("code", "ok") for row in result.rows]


@pytest.mark.parametrize("kind", COUNTING)
def test_what_plainly_fits_is_not_counted(run, fake_server, kind):
    server = fake_server("Yes", kind=kind)
    assert codes(run(server, "Hi", max_tokens=100)) == ["ok"]
    assert not any(request.path.endswith(COUNT_ROUTES) for request in server.requests)


@pytest.mark.parametrize("kind", COUNTING)
def test_the_servers_own_count_decides_to_the_token(run, fake_server, byte_table, kind):
    server = fake_server("Yes", kind=kind, window=1000)
    most = 1000 if kind == "anthropic" else 900  # Anthropic's window is for the input alone.
    assert codes(run(server, words(most), words(most + 1), max_tokens=100)) == ["ok", "OVERFLOW"]
    assert len(server.calls) == 1


def test_a_failed_count_leaves_the_refusal_to_the_server(run, fake_server, byte_table):
    server = fake_server("Yes", kind="vllm", window=1000, routes={"POST /tokenize": Failure(500)})
    assert codes(run(server, words(990), words(1010))) == ["ok", "OVERFLOW"]


@pytest.mark.parametrize("api", [None, "openai"])
def test_ollama_never_answers_a_cut_prompt(run, fake_server, api):
    result = run(fake_server("Yes", kind="ollama"), words(4000), words(4200), words(9646), api=api)
    assert codes(result) == ["ok", "OVERFLOW", "OVERFLOW"]


def test_max_tokens_counts_on_ollama_which_is_not_judged_by_an_estimate(run, fake_server, byte_table):
    server = fake_server("Yes", kind="ollama", window=1000)
    result = run(server, words(900), words(901), max_tokens=100)
    assert codes(result) == ["ok", "OVERFLOW"]


def test_ollamas_window_is_the_declared_one_up_to_the_trained_length(run, fake_server):
    server = fake_server("Yes", kind="ollama")
    result = run(server, words(9646), words(150_000), model={"context_window": 1_000_000})
    assert codes(result) == ["ok", "OVERFLOW"]


def test_a_small_window_that_another_client_left_in_ollama_refuses_nothing(run, fake_server):
    server = fake_server("Yes", kind="ollama")
    server.loaded_windows["fake"] = 512
    assert codes(run(server, words(2000), words(3000))) == ["ok", "ok"]
    assert server.loads == ["fake"]


@pytest.mark.parametrize("kind", ["llama-server", "lmstudio"])
@pytest.mark.parametrize(("declared", "served"), [(100_000, 1000), (1000, 100_000)])
def test_the_smaller_window_holds(run, fake_server, kind, declared, served):
    server = fake_server("Yes", kind=kind, window=served)
    result = run(server, words(500), words(2000), model={"context_window": declared})
    assert (codes(result), len(server.calls)) == (["ok", "OVERFLOW"], 1)


def test_tiktoken_counts_where_the_server_cannot(run, fake_server, byte_table):
    server = fake_server("Yes")
    result = run(server, "<|endoftext|>" + "a" * 970, "a" * 1100, model={"context_window": 1000})
    assert (codes(result), len(server.calls)) == (["ok", "OVERFLOW"], 1)


def test_a_local_server_starts_no_download_and_that_is_said_once(run, fake_server, downloads):
    result = run(fake_server("Yes"), words(600), words(700), words(1050), model={"context_window": 1000})
    assert (codes(result), downloads) == (["ok", "ok", "OVERFLOW"], [])
    assert result.stderr.count("TIKTOKEN_CACHE_DIR") == 1


@pytest.mark.parametrize("declared", [{}, {"context_window": 100_000}])
@pytest.mark.parametrize("read", [4096, 2050, 1000])
def test_a_cut_shows_in_the_reported_count(run, fake_server, read, declared):
    server = fake_server(Answer("Yes", usage=Usage(read, 1)))
    assert codes(run(server, words(9000), model=declared)) == ["OVERFLOW"]


def test_figures_cut_to_half_of_ollamas_window_are_caught(run, fake_server):
    server = fake_server(Answer("Yes", usage=Usage(2050, 1)), kind="ollama")
    assert codes(run(server, "1234567890" * 500, api="openai")) == ["OVERFLOW"]


@pytest.mark.parametrize("declared", [{}, {"context_window": 4096}])
@pytest.mark.parametrize("text", ["=" * 40_000, "a" + " " * 40_000 + "b", "哈" * 2000], ids=range(3))
def test_compressible_text_is_no_cut(run, fake_server, text, declared):
    server = fake_server(Answer("Yes", usage=Usage(512, 1)))
    assert codes(run(server, text, model=declared)) == ["ok"]


@pytest.mark.parametrize("kind", ["generic", "ollama"])
@pytest.mark.parametrize("read", [0, 7, 300])
def test_a_count_that_leaves_out_the_cached_part_is_no_cut(run, fake_server, kind, read):
    server = fake_server(Answer("Yes", usage=Usage(read, 1)), kind=kind)
    assert codes(run(server, words(250), system=words(2500))) == ["ok"]


@pytest.mark.parametrize("kind", ["ollama", "lmstudio", "llama-server", "anthropic"])
def test_an_image_is_not_sent_to_a_text_model(run, fake_server, tmp_path, kind):
    (tmp_path / "a.png").write_bytes(png(8, 8))
    server = fake_server(kind=kind, vision=False)
    assert (codes(run(server, "Hi", images=["a.png"])), server.calls) == (["UNSUPPORTED_CONTENT"], [])


def count(url, model, message, kind="generic"):
    async def counted():
        http = HttpClient()
        context = StageContext({}, http, None, lambda name: OpenAIDialect(context))
        target = Target(Endpoint("e", url), model, ModelSettings(), ServerInfo(kind), None)
        try:
            return await WindowPreflight(context).count(Request((message,)), target)
        finally:
            await http.aclose()

    return asyncio.run(counted())


def test_count_is_exact_and_falls_back_when_the_server_is_down(fake_server):
    server = fake_server(kind="vllm")
    assert count(server.url, "fake", Message("user", words(100)), "vllm") == 100
    server.stop()
    assert count(server.url, "fake", Message("user", words(100)), "vllm") == 500 // 4 + 7


@pytest.mark.parametrize(
    ("model", "data", "tokens"),
    [
        ("gpt-4o", png(1024, 1024), 765),
        ("gpt-4o", jpeg(2048, 4096), 1105),
        ("gpt-4o-mini", png(100, 100), 8500),
        ("claude-haiku-4-5", jpeg(1000, 750), 1000),
        ("gpt-4o", b"\x89PNG", 765),
    ],
    ids=range(5),
)
def test_images_are_counted_by_their_size(fake_server, model, data, tokens):
    url = fake_server().url
    with_image = Message("user", "Hi", (Image("image/png", data),))
    assert count(url, model, with_image) - count(url, model, Message("user", "Hi")) == tokens


@pytest.mark.parametrize(
    ("model", "declared", "name"),
    [
        ("openai/gpt-4o-mini", None, "o200k_base"),
        ("gpt-4", None, "cl100k_base"),
        ("text-davinci-003", None, "p50k_base"),
        ("text-davinci-edit-001", None, "p50k_edit"),
        ("davinci", None, "r50k_base"),
        ("qwen3", None, None),
        ("qwen3", "o200k", "o200k_base"),
    ],
)
def test_the_encoding_follows_the_model(model, declared, name):
    assert own_encoding(model, declared) == name


def test_a_download_that_hangs_is_given_up_on(monkeypatch):
    over, threads = threading.Event(), []

    def hang(name):
        threads.append(threading.current_thread())
        over.wait()

    async def ask():
        tokenizers = Tokenizers(0.2)
        return await asyncio.gather(*(tokenizers.get("cl100k_base", download=True) for _ in range(5)))

    monkeypatch.setattr(tiktoken, "get_encoding", hang)
    try:
        assert asyncio.run(ask()) == [None] * 5
    finally:
        over.set()
    assert [thread.daemon for thread in threads] == [True]
