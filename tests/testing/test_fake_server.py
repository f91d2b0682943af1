"""The fake server, checked with the vendors' own clients and with plain HTTP."""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

import anthropic
import openai
import pytest

from forge.testing import (
    Answer,
    Cut,
    Drop,
    Failure,
    FakeServer,
    KeepAlive,
    Raw,
    Silence,
    Stall,
    StreamError,
    ToolCall,
    Usage,
)

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LONG = [{"role": "user", "content": "word " * 50}]
RICH = Answer(
    "Héllo 世界 🎉",
    reasoning="Let me think.",
    tool_calls=[ToolCall("weather", {"city": "Zürich"}), ToolCall("clock")],
    usage=Usage(100, 7, cached_tokens=60),
    redacted_reasoning="opaque",
)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])
every_dialect = pytest.mark.parametrize(
    ("kind", "path"), [("generic", CHAT), ("anthropic", "/v1/messages"), ("ollama", "/api/chat")]
)


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def send(server, path, body=None):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=10)
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, path, data, {"anthropic-version": "2023-06-01", "Connection": "close"})
    return connection.getresponse()


def fetch(server, path, body=None):
    with send(server, path, body) as response:
        return Reply(response.status, response.read().decode())


def request(**fields):
    body = {"model": "fake", "messages": HELLO, "max_tokens": 16, "stream": False} | fields
    return {key: value for key, value in body.items() if value is not None}


def chat(server, path=CHAT, **fields):
    return fetch(server, path, request(**fields))


def said(server):
    return chat(server).json["choices"][0]["message"]["content"]


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def openai_client(server, key="key"):
    if server.kind == "azure":
        return openai.AzureOpenAI(
            azure_endpoint=server.url, api_key=key, api_version="2024-10-21", max_retries=0
        )
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key="key"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


@streamed_or_not
@pytest.mark.parametrize("kind", ["generic", "openai", "azure", "ollama", "lmstudio", "llama-server", "vllm"])
def test_the_openai_client_reads_a_full_answer(fake_server, kind, stream):
    completions = openai_client(fake_server(RICH, kind, api_key="key")).chat.completions
    if stream:
        with completions.stream(
            model="fake", messages=HELLO, stream_options={"include_usage": True}
        ) as events:
            reply = events.get_final_completion()
    else:
        reply = completions.create(model="fake", messages=HELLO)
    message = reply.choices[0].message
    assert message.content == RICH.text
    assert (
        getattr(message, "reasoning" if kind in ("ollama", "vllm") else "reasoning_content") == RICH.reasoning
    )
    tools = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert tools == [("weather", {"city": "Zürich"}), ("clock", {})]
    assert reply.choices[0].finish_reason == "tool_calls"
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (107, 60)


@streamed_or_not
@pytest.mark.parametrize("kind", ["anthropic", "ollama", "llama-server"])
def test_the_anthropic_client_reads_a_full_answer(fake_server, kind, stream):
    server = fake_server(RICH, kind, api_key=None if kind == "ollama" else "key")
    messages = anthropic_client(server).messages
    asked = {"model": "fake", "max_tokens": 9, "system": "Be brief.", "messages": HELLO}
    if stream:
        with messages.stream(**asked) as events:
            reply = events.get_final_message()
    else:
        reply = messages.create(**asked)
    thinking, redacted, text, weather, clock = reply.content
    assert (thinking.thinking, thinking.signature, redacted.data) == (
        RICH.reasoning,
        RICH.signature,
        "opaque",
    )
    assert (text.text, weather.input, clock.input) == (RICH.text, {"city": "Zürich"}, {})
    assert reply.stop_reason == "tool_use"
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (
        40,
        60,
        7,
    )
    (call,) = server.calls
    assert (call.api, call.system, call.prompt, call.streamed) == ("anthropic", "Be brief.", "Hello", stream)


def test_the_clients_recognise_errors(fake_server):
    script = [Failure(429, "Slow down", retry_after=3), StreamError("Overloaded", text="Hel")]
    for sdk, create in (
        (openai, openai_client(fake_server(script)).chat.completions.create),
        (anthropic, anthropic_client(fake_server(script, "anthropic")).messages.create),
    ):
        with pytest.raises(sdk.RateLimitError, match="Slow down") as raised:
            create(**request())
        assert raised.value.response.headers["retry-after"] == "3"
        with pytest.raises(sdk.APIError, match="Overloaded"):
            list(create(**request(stream=True)))


def test_a_wrong_key_is_echoed(fake_server):
    with pytest.raises(openai.AuthenticationError, match="sk-wrong"):
        openai_client(fake_server(api_key="right"), "sk-wrong").models.list()


def test_the_anthropic_client_pages_and_counts(fake_server):
    names = [f"model-{number}" for number in range(45)]
    server = fake_server(kind="anthropic", models=names)
    client = anthropic_client(server)
    assert [model.id for model in client.models.list()] == names
    assert server.requests == [("GET", "/v1/models")] * 3
    assert client.messages.count_tokens(model="model-0", messages=LONG).input_tokens == 50


def test_scripts(fake_server):
    async def numbered(call):
        return f"call {call.number}"

    server = fake_server()
    assert said(server) == "Hello"
    server.script = ["a", {"b": 1}, [2]]
    assert [said(server) for _ in range(4)] == ["a", '{"b":1}', "[2]", "[2]"]
    server.script = ["c", "d"]
    assert said(server) == "c"
    assert said(server) == "d"
    server.script = numbered
    assert said(server) == "call 8"


def test_an_exception_in_a_script_reaches_the_test():
    with pytest.raises(ZeroDivisionError), FakeServer(lambda call: 1 / 0) as server:
        status = chat(server).status
    assert status == 500


@streamed_or_not
@every_dialect
def test_faults_that_end(fake_server, kind, path, stream):
    script = [
        Drop(),
        Cut("Hello wo"),
        Cut("Hello wo", clean=True),
        StreamError("boom"),
        Raw(["a", b"b"], 418),
    ]
    server = fake_server(script, kind)
    for _ in range(2):
        with pytest.raises(HTTPException):
            chat(server, path, stream=stream)
    cut, error, raw = (chat(server, path, stream=stream) for _ in range(3))
    assert " wo" in cut.text
    assert not any(end in cut.text for end in ("[DONE]", "message_stop"))
    if stream:
        assert '"done":true' not in cut.text
    else:
        with pytest.raises(json.JSONDecodeError):
            json.loads(cut.text)
    assert (error.status, "boom" in error.text) == (200, True)
    assert raw == (418, "ab")
    assert not any(call.disconnected for call in server.calls)


@streamed_or_not
@every_dialect
@pytest.mark.parametrize("fault", [Silence(), KeepAlive(), Stall()])
def test_faults_that_last_until_the_client_leaves(fake_server, kind, path, stream, fault):
    server = fake_server(fault, kind)
    with send(server, path, request(stream=stream)) as response:
        assert (response.status, server.in_flight) == (200, 1)
        assert fault == Silence() or response.read1()
    wait_until(lambda: server.in_flight == 0)
    assert server.calls[0].disconnected


def test_stop_drops_connections_and_start_keeps_the_port(fake_server):
    server = fake_server([Stall(), "back"], slots=1)
    url = server.url
    with send(server, CHAT, request(stream=True)) as response:
        server.stop()
        with pytest.raises((HTTPException, ConnectionError)):
            response.read()
    with pytest.raises(ConnectionError):
        chat(server)
    assert (server.start().url, said(server)) == (url, "back")
    assert not server.calls[0].disconnected


def test_slots_queue_and_the_rate_limit_refuses(fake_server):
    answering = []

    async def hold(call):
        answering.append(call)
        while len(server.calls) < 5:
            await asyncio.sleep(0.002)
        return str(len(answering))

    server = fake_server(hold, slots=1, rate_limit=3)
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(chat, [server] * 5))
    assert sorted(reply.status for reply in replies) == [200, 200, 200, 429, 429]
    assert {r.json["choices"][0]["message"]["content"] for r in replies if r.status == 200} == {"1", "2", "3"}
    assert server.peak_in_flight == 3


def strict(**schema):
    wanted = {
        "name": "reply",
        "strict": True,
        "schema": {"type": "object", "properties": {"a": {}}, **schema},
    }
    return {"response_format": {"type": "json_schema", "json_schema": wanted}}


BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("kind", "fields", "status", "words"),
    [
        ("generic", {"model": "other", "top_k": 1}, 200, '"model":"other"'),
        ("generic", {"messages": IMAGE}, 400, "image"),
        ("openai", {"top_k": 1}, 400, "top_k"),
        ("openai", {"model": "o3"}, 400, "max_completion_tokens"),
        ("openai", {"model": "o3", "max_tokens": None, "temperature": 0}, 400, "temperature"),
        ("openai", {"model": "o3", "max_tokens": None, "reasoning_effort": "low"}, 200, "Hello"),
        ("openai", strict(required=["a"]), 400, "additionalProperties"),
        ("openai", strict(additionalProperties=False), 400, "Missing 'a'"),
        ("openai", strict(required=["a"], additionalProperties=False), 200, "Hello"),
        ("openai", {"messages": LONG}, 400, "context_length_exceeded"),
        ("openai", {"model": "other"}, 404, "model_not_found"),
        ("anthropic", {"max_tokens": None}, 400, "max_tokens: Field required"),
        ("anthropic", {"seed": 1}, 400, "seed"),
        ("anthropic", {"temperature": 0, "top_p": 1}, 400, "cannot both"),
        ("anthropic", BUDGET, 400, "less than"),
        ("anthropic", BUDGET | {"max_tokens": 2000}, 200, "Hello"),
        ("anthropic", BUDGET | {"model": "claude-opus-4-7", "max_tokens": 2000}, 400, "not supported"),
        ("anthropic", {"messages": LONG}, 400, "prompt is too long"),
        ("ollama", {"messages": LONG}, 200, '"prompt_tokens":40'),
        ("ollama", {"model": "other"}, 404, "not_found_error"),
        ("lmstudio", {"model": "other"}, 200, '"model":"fake"'),
        ("lmstudio", {"response_format": {"type": "json_object"}}, 400, "json_schema"),
        ("llama-server", {"model": "other"}, 200, '"model":"fake"'),
        ("llama-server", {"messages": LONG}, 400, '"n_prompt_tokens":50'),
        ("llama-server", {"max_tokens": 100}, 200, "Hello"),
        ("llama-server", {"messages": IMAGE}, 500, "mmproj"),
        ("llama-router", {"model": "other"}, 400, "not found"),
        ("vllm", {"max_tokens": 100}, 400, "maximum context length"),
    ],
)
def test_what_each_kind_takes_and_refuses(fake_server, kind, fields, status, words):
    server = fake_server(kind=kind, models=["fake", "o3", "claude-opus-4-7"], window=40, vision=False)
    reply = chat(server, "/v1/messages" if kind == "anthropic" else CHAT, **fields)
    assert reply.status == status
    assert words in reply.text


def test_ollama_streams_natively_and_loads_on_demand(fake_server):
    server = fake_server(RICH, "ollama", models=["fake", "b"], loaded=[], max_loaded=1, window=40)
    *parts, last = map(json.loads, chat(server, "/api/chat", stream=None).text.splitlines())
    assert "".join(part["message"]["content"] for part in parts) == RICH.text
    assert parts[-2]["message"]["tool_calls"][0]["function"]["arguments"] == {"city": "Zürich"}
    assert (last["done_reason"], last["eval_count"]) == ("stop", 7)

    uncut = {"model": "b:latest", "messages": LONG, "truncate": False}
    assert chat(server, "/api/chat", **uncut).status == 400
    assert chat(server, "/api/chat", **uncut, options={"num_ctx": 64}).status == 200
    assert [(m["name"], m["context_length"]) for m in fetch(server, "/api/ps").json["models"]] == [
        ("b:latest", 64)
    ]
    assert server.loads == ["fake", "b", "b"]


def test_lmstudio_evicts_only_what_it_loaded_on_demand(fake_server):
    server = fake_server(kind="lmstudio", models=["fake", "b", "c"], loaded=[])
    fetch(server, "/api/v1/models/load", {"model": "fake"})
    chat(server, model="b")
    chat(server, model="c")
    assert [m["state"] for m in fetch(server, "/api/v0/models").json["data"]] == [
        "loaded",
        "not-loaded",
        "loaded",
    ]
    assert [len(m["loaded_instances"]) for m in fetch(server, "/api/v1/models").json["models"]] == [1, 0, 1]
    unknown = fetch(server, "/api/tags")
    assert (unknown.status, list(unknown.json)) == (200, ["error"])


def test_llama_server_is_unavailable_until_loaded(fake_server):
    server = fake_server(kind="llama-server", loaded=[], load_time=0.01)
    assert chat(server).status == 503
    wait_until(lambda: fetch(server, "/health").status == 200)
    prompt = fetch(server, "/apply-template", {"messages": LONG}).json["prompt"]
    assert len(fetch(server, "/tokenize", {"content": prompt}).json["tokens"]) == 50


def test_the_llama_router_loads_when_asked(fake_server):
    server = fake_server(kind="llama-router", loaded=[], load_time=0.01)
    assert fetch(server, "/props?model=fake&autoload=false").status == 400
    assert fetch(server, "/models/load", {"model": "fake"}).json == {"success": True}
    wait_until(lambda: fetch(server, "/models").json["data"][0]["status"]["value"] == "loaded")
    assert fetch(server, "/props?model=fake").json["total_slots"] == 4
    assert server.loads == ["fake"]


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("ollama", "/api/tags"),
        ("lmstudio", "/api/v1/models"),
        ("llama-server", "/props"),
        ("vllm", "/v1/models"),
    ],
)
def test_a_listing_shows_new_weights_and_can_be_turned_off_or_replaced(fake_server, kind, path):
    server = fake_server(kind=kind)
    before = fetch(server, path)
    assert fetch(server, path) == before
    server.weights = "v2"
    assert fetch(server, path) != before
    server.listing = False
    assert "fake" not in fetch(server, path).text
    server.routes = {f"GET {path}": Failure(503)}
    assert fetch(server, path).status == 503


def test_importing_needs_neither_pytest_nor_the_dialects():
    code = "import sys, forge.testing; print(sorted({'pytest', 'forge_plugins'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
