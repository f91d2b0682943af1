"""`/v1/responses` and `/v1/embeddings`, through the official client."""

import json

import openai
import pydantic
import pytest
from gateways import CITY, HELLO, MODELS, PNG, assert_turn_came_back, each_dialect, each_mode, weather_calls
from openai.types.responses import Response, ResponseStreamEvent

from forge.testing import Answer, Cut, Failure, ToolCall, Usage, fake_vector

TOOLS = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]


class City(pydantic.BaseModel):
    city: str


@pytest.fixture
def respond(shared):
    def respond(stream, model="plain", input="Hello", **fields):
        if not stream:
            return shared.openai.responses.parse(model=model, input=input, **fields)
        with shared.openai.responses.stream(model=model, input=input, **fields) as events:
            return events.get_final_response()

    return respond


@pytest.fixture
def events_of(shared):
    def events_of(**fields):
        body = {"model": "plain", "input": "Hello", "stream": True} | fields
        lines = shared.http.post("/v1/responses", json=body).text.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data:")]

    return events_of


@each_dialect
@each_mode
def test_tools_are_called_and_reasoning_comes_back_signed(scripted, respond, dialect, stream):
    server = scripted(dialect, weather_calls(), Answer("Sunny ☀", usage=Usage(300, 7)))
    said = respond(stream, MODELS[dialect], tools=TOOLS)
    assert [item.type for item in said.output][-4:] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": json.loads(call.arguments)["city"],
        }
        for call in said.output[-2:]
    ]
    final = respond(stream, MODELS[dialect], [*HELLO, *said.output, *results], tools=TOOLS)
    assert (final.output_text, final.status, final.model) == ("Sunny ☀", "completed", MODELS[dialect])
    assert final.usage.total_tokens == 307
    assert_turn_came_back(dialect, server.calls[-1].body)


@pytest.mark.parametrize("reasoning", [None, {"summary": "auto"}], ids=["content", "summary"])
def test_events_fit_the_clients_types_and_add_up_to_the_response(shared, scripted, events_of, reasoning):
    scripted("openai", weather_calls())
    events = events_of(tools=TOOLS, reasoning=reasoning)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    texts = {item["id"]: "" for item in output}
    for event in events:
        if "delta" in event:
            assert output[event["output_index"]]["id"] == event["item_id"]
            texts[event["item_id"]] += event["delta"]
    assert list(texts.values()) == ["Two cities.", "Looking.", *(item["arguments"] for item in output[2:])]
    assert output[0]["summary" if reasoning else "content"][0]["text"] == "Two cities."

    body = {"model": "plain", "input": "Hello", "tools": TOOLS, "reasoning": reasoning}
    whole = Response.model_validate(shared.http.post("/v1/responses", json=body).json())
    assert [item.type for item in whole.output] == [item["type"] for item in output]


def test_settings_reach_the_server(scripted, respond):
    server = scripted("openai", "Hi")
    settings = {"instructions": "Be brief.", "temperature": 0, "max_output_tokens": 9}
    labels = {"store": True, "metadata": {"a": "b"}, "truncation": "auto"}
    response = respond(False, **settings, **labels, reasoning={"effort": "low"}, text={"verbosity": "low"})
    wanted = {"temperature": 0, "max_tokens": 9, "reasoning_effort": "low", "verbosity": "low"}
    assert wanted.items() <= server.calls[-1].body.items()
    assert server.calls[-1].system.startswith("Be brief.")
    assert (settings | {"metadata": {"a": "b"}, "store": False}).items() <= response.to_dict().items()


@each_mode
def test_json_is_parsed_or_is_an_error(scripted, respond, stream):
    scripted("openai", '```json\n{"city": "Oslo"}\n```', '{"city": 7}')
    assert respond(stream, text_format=City).output_parsed == City(city="Oslo")
    with pytest.raises(openai.APIError, match="not what was asked for"):
        respond(stream, text_format=City)


@each_mode
def test_words_before_a_call_are_not_parsed_as_the_answer(scripted, respond, stream):
    scripted("openai", Answer("Looking.", tool_calls=[ToolCall("weather", {"city": "Oslo"})]))
    response = respond(stream, text_format=City, tools=TOOLS)
    assert (response.output_parsed, response.output[-1].name) == (None, "weather")


def test_an_image_in_a_result_follows_all_the_results(scripted, respond):
    server = scripted("openai", Answer("A dot", usage=Usage(900, 2)))
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}", "detail": "auto"}
    calls = [{"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"} for id in "ab"]
    results = [{"type": "function_call_output", "call_id": id, "output": [image]} for id in "ab"]
    respond(False, input=[*HELLO, *calls, *results])
    sent = server.calls[-1].body["messages"]
    assert [each["role"] for each in sent] == ["user", "assistant", "tool", "tool", "user"]
    assert len(sent[-1]["content"]) == 2


@pytest.mark.parametrize(("reason", "named"), [("length", "max_output_tokens"), ("content_filter",) * 2])
def test_a_cut_reply_is_incomplete(shared, scripted, events_of, reason, named):
    scripted("openai", Answer("Once upon", finish_reason=reason))
    last = events_of()[-1]
    assert last["type"] == "response.incomplete"
    for response in last["response"], shared.openai.responses.create(model="plain", input="Hello").to_dict():
        assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
        assert response["incomplete_details"] == {"reason": named}


def test_a_broken_stream_raises_in_the_client_and_ends_as_failed(shared, scripted, respond, events_of):
    scripted("failing", Cut("Hello wo"))
    with pytest.raises(openai.APIError, match=r"ended|closed"):
        respond(True, next(shared.failing))
    assert [event["type"] for event in events_of(model=next(shared.failing))[-2:]] == [
        "error",
        "response.failed",
    ]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"background": True}, "background"),
        ("responses", {"input": [{"id": "msg_1"}]}, "item_reference"),
        ("responses", {"input": []}, "input"),
        ("responses", {"input": [7]}, "input[0]"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"tool_choice": "required"}, "tool_choice"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ("responses", {"temprature": 1}, "temprature"),
        ("embeddings", {"input": [[1, 2]]}, "token ids"),
        ("embeddings", {"input": ["a", ""]}, "index 1 is empty"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a"] * 2049}, "2,048"),
        ("embeddings", {"model": None}, "model"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(shared, path, fields, named):
    before = len(shared.servers["openai"].calls)
    response = shared.http.post(f"/v1/{path}", json={"model": "plain", "input": "Hello"} | fields)
    assert (response.status_code, len(shared.servers["openai"].calls)) == (400, before)
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("dialect", ["openai", "ollama"])
@pytest.mark.parametrize("form", [openai.omit, "float"], ids=["base64", "float"])
def test_texts_are_embedded_in_order(shared, dialect, form):
    texts, model = ["red apple", "東京", "red apple pie"], MODELS[dialect]
    reply = shared.openai.embeddings.create(model=model, input=texts, dimensions=8, encoding_format=form)
    assert [each.index for each in reply.data] == [0, 1, 2]
    for text, each in zip(texts, reply.data, strict=True):
        assert each.embedding == pytest.approx(fake_vector(text, model, 8), abs=1e-6)
    assert (reply.model, reply.usage.total_tokens > 0) == (model, True)


def test_no_other_model_embeds_in_place_of_one_that_fails(shared, monkeypatch):
    monkeypatch.setattr(shared.servers["failing"], "vectors", lambda call: Failure(500))
    before = len(shared.servers["spare"].calls)
    with pytest.raises(openai.InternalServerError):
        shared.openai.embeddings.create(model=next(shared.failing), input="Hello")
    assert len(shared.servers["spare"].calls) == before


@pytest.mark.parametrize(
    ("vectors", "fields", "fault"),
    [
        ([[1, 0], [0, 0]], {}, "zeros"),
        ([[1, 0], [1]], {}, "different sizes"),
        ([[1, 0]], {}, "1 usable results for 2"),
        ([[1, 0], [0, 1]], {"dimensions": 3}, "dimensions"),
    ],
)
def test_unusable_vectors_are_an_error(shared, monkeypatch, vectors, fields, fault):
    monkeypatch.setattr(shared.servers["openai"], "vectors", lambda call: vectors)
    with pytest.raises(openai.InternalServerError, match=fault):
        shared.openai.embeddings.create(model="plain", input=["a", "b"], **fields)
