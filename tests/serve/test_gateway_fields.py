"""A field is passed on where the endpoint has it, accepted if it is a label, or else refused by name."""

import base64
import json

import anthropic
import openai
import pytest
from gateways import CITY, HELLO, MODELS, PNG, each_dialect, each_mode, weather_calls

from forge.testing import Answer, Failure, FakeServer, Raw, ToolCall, Usage

PDF = base64.b64encode(b"%PDF-1.7\nOne page").decode()
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
LABELS = {
    "user": "ann",
    "store": True,
    "metadata": {"team": "a"},
    "service_tier": "flex",
    "prompt_cache_key": "k",
    "safety_identifier": "s",
}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def pdf_file(data=PDF):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}}


def pdf_block(**keys):
    return {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
        **keys,
    }


def test_labels_reach_a_service_that_has_them(scripted, complete, message):
    server = scripted("hosted", "Hi")
    complete(False, "gpt-4.1", **LABELS)
    assert LABELS.items() <= server.calls[-1].body.items()
    complete(False, "gpt-4.1", metadata={"team": "a"})
    assert "metadata" not in server.calls[-1].body  # OpenAI refuses it without `store`.
    server = scripted("anthropic", "Hi")
    message(False, MODELS["anthropic"], metadata={"user_id": "ann"}, service_tier="standard_only")
    sent = server.calls[-1].body
    assert (sent["metadata"], sent["service_tier"]) == ({"user_id": "ann"}, "standard_only")


@each_dialect
def test_labels_are_accepted_everywhere(scripted, complete, dialect):
    server = scripted(dialect, Answer("A dot", usage=Usage(900, 2)))
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}", "detail": "low"}}
    said = complete(False, MODELS[dialect], [user(image)[0] | {"name": "Ann"}], **LABELS)
    assert said.choices[0].message.content == "A dot"
    sent = server.calls[-1].body
    assert "store" not in sent
    has_them = dialect == "openai"
    assert ('"name": "Ann"' in json.dumps(sent), '"detail": "low"' in json.dumps(sent)) == (
        has_them,
        has_them,
    )


def test_a_local_servers_own_settings_reach_it(scripted, complete):
    server = scripted("llama", "Hi")
    own = {"chat_template_kwargs": {"tone": "dry"}, "min_p": 0.1, "logit_bias": {"7": -100}}
    complete(False, "llama", reasoning_effort="none", extra_body=own | {"repetition_penalty": 1.1})
    merged = {"chat_template_kwargs": {"tone": "dry", "enable_thinking": False}, "repeat_penalty": 1.1}
    assert (own | merged).items() <= server.calls[-1].body.items()

    server = scripted("ollama", "Hi")
    own = {"chat_template_kwargs": {"enable_thinking": False}, "min_p": 0.1}
    complete(False, MODELS["ollama"], temperature=0, extra_body=own)
    sent = server.calls[-1].body
    assert (sent["think"], sent["options"]) == (False, {"temperature": 0, "min_p": 0.1})


def test_the_highest_efforts_are_not_lowered(scripted, complete, message):
    server = scripted("openai", "Hi")
    complete(False, reasoning_effort="xhigh")
    message(False, output_config={"effort": "max"})
    assert [call.body["reasoning_effort"] for call in server.calls[-2:]] == ["xhigh", "max"]


@each_dialect
@each_mode
def test_one_call_at_a_time_holds_on_any_server(scripted, complete, message, dialect, stream):
    server = scripted(dialect, weather_calls())
    choice = complete(stream, MODELS[dialect], tools=TOOLS, parallel_tool_calls=False).choices[0]
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "Zürich"}]
    said = message(
        stream,
        MODELS[dialect],
        tools=[{"name": "weather", "input_schema": CITY}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
    )
    assert [block.input for block in said.content if block.type == "tool_use"] == [{"city": "Zürich"}]
    for call in server.calls[-2:]:
        assert call.body.get("parallel_tool_calls") is (False if dialect == "openai" else None)
        if dialect == "anthropic":
            assert call.body["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}


def test_a_server_that_refuses_parallel_tool_calls_is_asked_without_it_from_then_on(scripted, complete):
    refusal = Failure(400, "Unsupported parameter: 'parallel_tool_calls' is not supported with this model.")
    server = scripted("strict", refusal, weather_calls())
    for _ in range(2):
        said = complete(False, "strict", tools=TOOLS, parallel_tool_calls=False).choices[0].message
        assert len(said.tool_calls) == 1
    assert ["parallel_tool_calls" in call.body for call in server.calls[-3:]] == [True, False, False]


def test_one_clients_refused_effort_does_not_lower_anothers(scripted, complete):
    server = scripted("strict", Failure(400, "Unsupported value: 'reasoning_effort' cannot be 'max'."), "Hi")
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        complete(False, "strict", reasoning_effort="max")
    complete(False, "strict", reasoning_effort="high")
    assert server.calls[-1].body["reasoning_effort"] == "high"


def with_logprobs():
    likeliest = [{"id": 1, "token": "Sí", "logprob": -0.5}, {"id": 2, "token": "No", "logprob": -1.0}]
    logprobs = {"content": [likeliest[0] | {"top_logprobs": likeliest}]}
    choice = {"message": {"content": "Sí"}, "finish_reason": "stop", "logprobs": logprobs}
    return Raw(json.dumps({"choices": [choice]}))


@each_mode
def test_log_probabilities_come_back(shared, scripted, complete, stream):
    server = scripted("openai", with_logprobs())
    entry = {"token": "Sí", "logprob": -0.5, "bytes": list("Sí".encode())}
    choice = complete(stream, logprobs=True, top_logprobs=1).choices[0]
    assert [each.to_dict() for each in choice.logprobs.content] == [entry | {"top_logprobs": [entry]}]
    assert server.calls[-1].body["top_logprobs"] == 1
    assert complete(stream, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []

    asked = {
        "model": "plain",
        "input": "Hello",
        "include": ["message.output_text.logprobs"],
        "stream": stream,
    }
    response = shared.openai.responses.create(**asked)
    (part,) = (list(response)[-1].response if stream else response).output[0].content
    assert [each.to_dict() for each in part.logprobs] == [entry | {"top_logprobs": []}]


@each_mode
def test_a_server_that_ignores_logprobs_is_an_error(scripted, complete, stream):
    scripted("openai", "Hi")
    with pytest.raises(openai.APIError, match="no log probabilities"):
        complete(stream, logprobs=True)


def test_a_pdf_reaches_the_services_that_read_one(shared, scripted, complete, message):
    def ask_each_way(model):
        complete(False, model, user(pdf_file()))
        message(False, model, user(pdf_block(title="a.pdf")))
        shared.openai.responses.create(model=model, input=user({"type": "input_file", **pdf_file()["file"]}))

    for name, model, part in [
        ("hosted", "gpt-4.1", pdf_file()),
        ("anthropic", MODELS["anthropic"], pdf_block(title="a.pdf")),
    ]:
        server = scripted(name, "Hi")
        ask_each_way(model)
        assert [call.body["messages"] for call in server.calls[-3:]] == [user(part)] * 3


@pytest.mark.parametrize("model", [MODELS["ollama"], "llama"])
def test_a_pdf_is_refused_where_it_would_be_dropped(complete, model):
    with pytest.raises(openai.BadRequestError, match="no PDF document"):
        complete(False, model, user(pdf_file()))


def test_a_text_document_reaches_any_model(scripted, complete, message):
    server = scripted("ollama", "Hi")
    source = {"type": "text", "media_type": "text/plain", "data": "Grüße"}
    question = {"type": "text", "text": "Why?"}
    message(False, MODELS["ollama"], user({"type": "document", "source": source, "title": 'a"b'}, question))
    file = {"filename": 'a"b', "file_data": base64.b64encode("Grüße".encode()).decode()}
    complete(False, MODELS["ollama"], user({"type": "file", "file": file}, question))
    wanted = '<document title="a&quot;b">\nGrüße\n</document>\nWhy?'
    assert [call.prompt for call in server.calls[-2:]] == [wanted, wanted]


def test_documents_that_cannot_be_honoured_are_refused_by_name(complete, message):
    with pytest.raises(anthropic.BadRequestError, match="citations"):
        message(False, MODELS["anthropic"], user(pdf_block(citations={"enabled": True})))
    with pytest.raises(openai.BadRequestError, match="file_id"):
        complete(False, "gpt-4.1", user({"type": "file", "file": {"file_id": "file-1"}}))
    with pytest.raises(openai.BadRequestError, match="neither a PDF nor UTF-8"):
        complete(False, "gpt-4.1", user(pdf_file(PNG)))


def test_openais_cache_mark_reaches_claude_and_gpt(scripted, complete):
    server = scripted("anthropic", "Hi")
    text = "Be kind. " * 300
    marked = {"type": "text", "text": text, "prompt_cache_breakpoint": {"mode": "explicit"}}
    complete(False, MODELS["anthropic"], [{"role": "system", "content": [marked]}, *HELLO])
    assert server.calls[-1].body["system"][0]["cache_control"] == {"type": "ephemeral"}
    server, options = scripted("newest", "Hi"), {"mode": "explicit"}
    complete(
        False, "gpt-6-luna", [{"role": "system", "content": [marked]}, *HELLO], prompt_cache_options=options
    )
    sent = server.calls[-1].body
    assert (sent["messages"][0]["content"], sent["prompt_cache_options"]) == ([marked], options)


@each_mode
def test_anthropics_tool_runner_completes_a_loop_in_which_its_tools_change(shared, scripted, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"Sunny in {city}"

    @anthropic.beta_tool
    def clock() -> str:
        """The time."""
        return "Noon"

    calls = [
        Answer(tool_calls=[call]) for call in (ToolCall("weather", {"city": "Oslo"}), ToolCall("clock", {}))
    ]
    server = scripted("openai", *calls, "Done")
    before = len(server.calls)
    runner = shared.anthropic.beta.messages.tool_runner(
        model="plain", max_tokens=100, tools=[weather], messages=HELLO, stream=stream
    )
    next(runner)
    runner.add_tools(clock)
    assert runner.until_done().content[0].text == "Done"
    sent = server.calls[before:]
    assert [len(call.body["tools"]) for call in sent] == [1, 2, 2]
    assert [each["content"] for each in sent[-1].messages if each["role"] == "tool"] == [
        "Sunny in Oslo",
        "Noon",
    ]


@pytest.mark.parametrize("field", [{"service_tier": "priority"}, {"prediction": {"type": "content"}}])
def test_a_budget_refuses_what_would_cost_more_than_it_reserves(serve, write, field):
    with FakeServer(models=["m"]) as server:
        settings = {
            "endpoints": {"one": {"url": server.url, "model": "m"}},
            "models": {"m": {"price": {"input": 1, "output": 1}}},
            "budget": {"usd": 1},
        }
        url = serve(write("forge.yaml", json.dumps(settings))).url
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            with pytest.raises(openai.BadRequestError, match=next(iter(field))):
                client.chat.completions.create(model="m", messages=HELLO, max_tokens=5, **field)
            assert not server.calls
