"""The chat routes, through the official clients. One gateway and one fake of each dialect serve them all."""

import base64
import json
import socket
from urllib.parse import unquote, urlsplit

import anthropic
import openai
import pytest
from gateways import (
    CITY,
    HELLO,
    MODELS,
    ODD_NAME,
    PNG,
    assert_turn_came_back,
    each_dialect,
    each_mode,
    weather_calls,
)

from forge.testing import Answer, Cut, Failure, Stall, StreamError, ToolCall, Usage


@pytest.fixture(params=["openai", "anthropic"])
def text_of(request, complete, message):
    """Asks in one of the protocols, for JSON if there is a schema."""

    def text_of(stream, model="plain", schema=None):
        if request.param == "openai":
            wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
            fields = {"response_format": wanted} if schema else {}
            return complete(stream, model, **fields).choices[0].message.content
        fields = {"output_config": {"format": {"type": "json_schema", "schema": schema}}} if schema else {}
        return "".join(block.text for block in message(stream, model, **fields).content)

    return text_of


@each_dialect
@each_mode
def test_openai_client_calls_tools_and_reasoning_comes_back_signed(scripted, complete, dialect, stream):
    server = scripted(dialect, weather_calls(), Answer("Sunny ☀", usage=Usage(300, 7)))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    choice = complete(stream, MODELS[dialect], tools=tools).choices[0]
    said = choice.message
    assert (choice.finish_reason, said.content, said.reasoning_content) == (
        "tool_calls",
        "Looking.",
        "Two cities.",
    )
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": json.loads(call.function.arguments)["city"]}
        for call in said.tool_calls
    ]
    final = complete(stream, MODELS[dialect], [*HELLO, said, *results], tools=tools)
    assert (final.model, final.choices[0].message.content) == (MODELS[dialect], "Sunny ☀")
    assert (final.choices[0].finish_reason, final.usage.total_tokens) == ("stop", 307)
    assert final.usage.tokens_per_second > 0
    assert_turn_came_back(dialect, server.calls[-1].body)


@each_dialect
@each_mode
def test_anthropic_client_calls_tools_and_reasoning_comes_back_signed(scripted, message, dialect, stream):
    server = scripted(dialect, weather_calls(), Answer("Sunny ☀", usage=Usage(300, 7)))
    tools = [{"name": "weather", "input_schema": CITY}]
    said = message(stream, MODELS[dialect], tools=tools)
    assert said.stop_reason == "tool_use"
    kinds = [block.type for block in said.content if block.type != "redacted_thinking"]
    assert kinds == ["thinking", "text", "tool_use", "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": call.input["city"]}
        for call in said.content[-2:]
    ]
    turns = [*HELLO, {"role": "assistant", "content": said.content}, {"role": "user", "content": results}]
    final = message(stream, MODELS[dialect], turns, tools=tools)
    assert (final.content[0].text, final.stop_reason) == ("Sunny ☀", "end_turn")
    assert (final.usage.input_tokens, final.usage.output_tokens) == (300, 7)
    assert_turn_came_back(dialect, server.calls[-1].body)


@each_mode
def test_cached_tokens_are_counted_as_each_protocol_counts_them(scripted, complete, message, stream):
    scripted("anthropic", Answer("Hi", usage=Usage(100, 1, cached_tokens=60, cache_write_tokens=30)))
    usage = complete(stream, MODELS["anthropic"]).usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (100, 60)
    usage = message(stream, MODELS["anthropic"]).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (
        10,
        60,
        30,
    )


def test_a_cache_mark_reaches_claude(scripted, message):
    server = scripted("anthropic", "Hi")
    system = [{"type": "text", "text": "Be kind. " * 300, "cache_control": {"type": "ephemeral"}}]
    message(False, MODELS["anthropic"], system=system)
    assert server.calls[-1].body["system"] == system
    content = [*system, {"type": "text", "text": "A question that changes"}]
    message(False, MODELS["anthropic"], [{"role": "user", "content": content}])
    cached, rest = server.calls[-1].body["messages"][0]["content"]
    assert (cached["text"].strip(), "cache_control" in rest) == (system[0]["text"].strip(), False)


@each_mode
@pytest.mark.parametrize(("reason", "stop_reason"), [("length", "max_tokens"), ("content_filter", "refusal")])
def test_finish_reasons_pass_through(scripted, complete, message, stream, reason, stop_reason):
    scripted("openai", Answer("Once upon", finish_reason=reason))
    assert complete(stream).choices[0].finish_reason == reason
    assert message(stream).stop_reason == stop_reason


def test_settings_reach_the_server(scripted, complete):
    server = scripted("openai", "Hi")
    settings = {"temperature": 0, "top_p": 0.5, "seed": 7, "stop": ["x"], "max_tokens": 9}
    complete(False, **settings, n=1, user="me", metadata={"a": "b"}, parallel_tool_calls=True, store=False)
    assert settings.items() <= server.calls[-1].body.items()


@each_dialect
def test_images_reach_the_server(scripted, complete, message, dialect):
    server = scripted(dialect, Answer("A dot", usage=Usage(900, 2)))
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    complete(False, MODELS[dialect], [{"role": "user", "content": [image]}])
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    message(False, MODELS[dialect], [{"role": "user", "content": [image]}])
    assert [PNG in json.dumps(call.body) for call in server.calls[-2:]] == [True, True]


def test_an_image_is_never_fetched_or_read(shared, write):
    server, file = shared.servers["spare"], write("dot.png", base64.b64decode(PNG))
    for url in (f"{server.url}/dot.png", str(file), file.as_uri()):
        for path, part in {
            "/v1/chat/completions": {"type": "image_url", "image_url": {"url": url}},
            "/v1/messages": {"type": "image", "source": {"type": "url", "url": url}},
        }.items():
            body = {"model": "spare", "messages": [{"role": "user", "content": [part]}]}
            assert shared.http.post(path, json=body).status_code == 400
    assert ("GET", "/dot.png") not in server.requests


TOOL = {"type": "function", "function": {"name": "weather"}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("chat/completions", {"n": 2}, "`n`"),
        ("chat/completions", {"model": MODELS["anthropic"], "logprobs": True}, "logprobs"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"model": MODELS["ollama"], "logit_bias": {"7": 1}}, "logit_bias"),
        ("chat/completions", {"model": "gpt-4.1", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ("chat/completions", {"model": MODELS["ollama"], "chat_template_kwargs": {"a": 1}}, "chat_template"),
        ("chat/completions", {"model": "llama", "verbosity": "low"}, "verbosity"),
        ("chat/completions", {"model": "llama", "reasoning_effort": "max"}, "reasoning_effort"),
        ("chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("chat/completions", {"temprature": 1}, "temprature"),
        ("chat/completions", {"max_tokens": 0}, "max_tokens"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"tool_choice": TOOL}, "tool_choice"),
        ("chat/completions", {"model": MODELS["anthropic"], "seed": 1}, "seed"),
        (
            "chat/completions",
            {"model": MODELS["ollama"], "tools": [TOOL], "tool_choice": TOOL},
            "tool_choice",
        ),
        (
            "messages",
            {"tools": [{"name": "big", "input_schema": {"title": "x" * 200_000}, "strict": True}]},
            "KB",
        ),
        ("messages", {"container": "one"}, "container"),
        ("messages", {"inference_geo": "us"}, "inference_geo"),
        ("messages", {"thread": {"type": "create"}}, "thread"),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "schema"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(shared, path, fields, named):
    before = [len(server.calls) for server in shared.servers.values()]
    response = shared.http.post(f"/v1/{path}", json={"model": "plain", "messages": HELLO} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert [len(server.calls) for server in shared.servers.values()] == before


@each_mode
@pytest.mark.parametrize("reply", ['{"city": "Oslo"}', '```json\n{"city": "Oslo"}\n```'])
def test_json_comes_plain(scripted, text_of, stream, reply):
    scripted("openai", reply)
    assert json.loads(text_of(stream, schema=CITY)) == {"city": "Oslo"}


@each_mode
@pytest.mark.parametrize(
    "reply", ['{"city": 7}', "It is Oslo.", '{draft}\n```json\n{"city": "Oslo"}\n```\n```\n1\n```']
)
def test_json_off_its_schema_is_an_error(scripted, text_of, stream, reply):
    scripted("openai", reply)
    with pytest.raises((openai.APIError, anthropic.APIError), match="not what was asked for"):
        text_of(stream, schema=CITY)


@each_mode
def test_json_object_must_be_an_object(scripted, complete, stream):
    scripted("openai", "Sure!")
    with pytest.raises(openai.InternalServerError, match="not JSON"):
        complete(stream, response_format={"type": "json_object"})


def test_a_forced_or_strict_tool_is_held_to_it(scripted, complete):
    server = scripted("openai", "No thanks.", Answer(tool_calls=[ToolCall("weather", {"town": "Oslo"})]))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
    with pytest.raises(openai.InternalServerError, match="tool_choice"):
        complete(False, tools=tools, tool_choice=TOOL)
    assert server.calls[-1].body["tool_choice"] == TOOL
    with pytest.raises(openai.InternalServerError, match="required property"):
        complete(False, tools=tools)


@each_mode
def test_broken_arguments_never_become_an_empty_input(scripted, message, stream):
    scripted("openai", Answer(tool_calls=[ToolCall("weather", '{"city": ')]))
    with pytest.raises(anthropic.APIError, match="not a JSON object"):
        message(stream, tools=[{"name": "weather", "input_schema": CITY}])


@each_mode
def test_headers_name_any_model_safely(shared, scripted, stream):
    scripted("odd", "Hi")
    body = {"model": ODD_NAME, "messages": HELLO, "stream": stream}
    response = shared.http.post("/v1/chat/completions", json=body)
    assert (response.headers["x-forge-endpoint"], unquote(response.headers["x-forge-model"])) == (
        "odd",
        ODD_NAME,
    )
    assert "x-injected" not in response.headers
    assert ('"usage"' in response.text) is not stream


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_failure_before_content_falls_back_or_has_its_status(shared, scripted, path):
    scripted("failing", StreamError(), Failure(400, "bad prompt"))
    scripted("spare", "Hello world")
    body = {"messages": HELLO, "stream": True}
    responses = [
        shared.http.post(path, json=body | {"model": model})
        for model in (next(shared.failing), next(shared.failing), "nobody")
    ]
    assert [response.status_code for response in responses] == [200, 400, 404]
    assert responses[0].headers["x-forge-model"] == "spare"


def test_a_broken_stream_is_never_spliced_but_a_blocking_call_falls_back(shared, scripted, text_of):
    scripted("failing", Cut("Hello wo"))
    spare = scripted("spare", "Hello world")
    before = len(spare.calls)
    with pytest.raises((openai.APIError, anthropic.APIError), match=r"ended|closed"):
        text_of(True, next(shared.failing))
    assert len(spare.calls) == before
    assert text_of(False, next(shared.failing)) == "Hello world"


def send_and_read_nothing(shared, model, stream):
    address = urlsplit(shared.url)
    body = json.dumps({"model": model, "messages": HELLO, "stream": stream})
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect((address.hostname, address.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json"
    client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return client


@each_mode
def test_a_client_that_leaves_frees_its_slot_and_ends_the_call(
    shared, scripted, complete, wait_until, stream
):
    server = scripted("single", Stall(), "Next")
    with send_and_read_nothing(shared, "single", stream):
        wait_until(lambda: server.in_flight)
    wait_until(lambda: server.calls[-1].disconnected)
    assert complete(False, "single").choices[0].message.content == "Next"


def test_a_client_that_stops_reading_frees_its_slot(shared, scripted, complete, wait_until):
    server = scripted("impatient", Answer("x" * 16_000_000, chunk_size=100_000, usage=Usage(9, 9)), "Next")
    with send_and_read_nothing(shared, "impatient", stream=True):
        wait_until(lambda: server.calls)
        assert complete(False, "impatient").choices[0].message.content == "Next"


@each_dialect
def test_tokens_are_counted_without_a_call(shared, dialect):
    server = shared.servers[dialect]
    before = len(server.calls)
    short, long = (
        shared.anthropic.messages.count_tokens(
            model=MODELS[dialect], messages=HELLO, system=system
        ).input_tokens
        for system in ("word", "word " * 100)
    )
    assert 0 < short < 30 < 100 < long < 200
    assert len(server.calls) == before
