"""Real clients, changed only in their base URL, each complete a tool loop on a real model."""

import asyncio
import json
import math
import os
from types import SimpleNamespace

import anthropic
import openai
import pydantic
import pytest
from gateways import running_gateway

from forge.runtime.pull import ensure_model

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("llama_program")]

CHAT, EMBEDDER = "granite-4.0-350m", "all-MiniLM-L6-v2"
MODELS = {"chat": f"hf:ibm-granite/{CHAT}", "embedder": f"hf:sentence-transformers/{EMBEDDER}"}
QUESTION = "What is the temperature in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
GREEDY = {"model": CHAT, "temperature": 0}
TOOL = {
    "name": "get_temperature",
    "description": "Get the temperature in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    return "37 degrees" if "Oslo" in city else "unknown"  # No model would guess it.


class Capital(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """One for all the tests, since each start would load the model again."""
    for model in MODELS.values():
        asyncio.run(ensure_model(model))
    endpoints = {name: {"runtime": {"model": model}} for name, model in MODELS.items()}
    with running_gateway(tmp_path_factory.mktemp("gateway"), {"endpoints": endpoints}) as url:
        yield SimpleNamespace(
            openai={"base_url": f"{url}/v1", "api_key": "unused"},
            anthropic={"base_url": url, "api_key": "unused"},
        )


@pytest.fixture
def client(gateway):
    with openai.OpenAI(**gateway.openai) as client:
        yield client


def heavy(name):
    """From the extra `clients`, which CI must have."""
    return __import__(name) if os.environ.get("CI") == "true" else pytest.importorskip(name)


def test_openai_chat(client):
    tools = [{"type": "function", "function": TOOL}]
    asked = GREEDY | {"tools": tools, "parallel_tool_calls": False, "store": True, "max_tokens": 60}
    said = client.chat.completions.create(**asked, messages=ASKED).choices[0].message
    (call,) = said.tool_calls
    result = get_temperature(**json.loads(call.function.arguments))
    turns = [*ASKED, said, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert "37" in client.chat.completions.create(**asked, messages=turns).choices[0].message.content


def test_openai_parse_with_log_probabilities(client):
    asked = [{"role": "user", "content": "What is the capital of France?", "name": "Ann"}]
    (choice,) = client.chat.completions.parse(
        **GREEDY, messages=asked, response_format=Capital, logprobs=True, top_logprobs=2, max_tokens=40
    ).choices
    assert choice.message.parsed == Capital(city="Paris")
    assert "".join(each.token for each in choice.logprobs.content).strip() == choice.message.content
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}


def test_openai_responses(client):
    asked = GREEDY | {"tools": [{"type": "function", **TOOL}], "max_output_tokens": 60}
    said = client.responses.create(**asked, input=QUESTION).output
    result = get_temperature(**json.loads(said[-1].arguments))
    turns = [*ASKED, *said, {"type": "function_call_output", "call_id": said[-1].call_id, "output": result}]
    with client.responses.stream(**asked, input=turns) as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert "37" in text == events.get_final_response().output_text


def test_openai_embeddings(client):
    texts = ["It is sunny outside.", "The weather is lovely.", "He drove to the stadium."]
    sunny, lovely, drove = (
        each.embedding for each in client.embeddings.create(model=EMBEDDER, input=texts).data
    )
    assert len(sunny) == 384
    assert math.sumprod(sunny, lovely) > math.sumprod(sunny, drove) + 0.2


def test_anthropic_tool_runner(gateway):
    with anthropic.Anthropic(**gateway.anthropic) as client:
        runner = client.beta.messages.tool_runner(
            model=CHAT,
            max_tokens=60,
            max_iterations=3,
            tools=[anthropic.beta_tool(get_temperature)],
            messages=ASKED,
            extra_body={"temperature": 0},
        )
        assert "37" in runner.until_done().content[0].text


@pytest.mark.parametrize("stream", [False, True], ids=["blocking", "streamed"])
def test_openai_agents_sdk(gateway, stream):
    agents = heavy("agents")
    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(temperature=0, max_tokens=60)
    agent = agents.Agent(
        "Weather", model=CHAT, model_settings=settings, tools=[agents.function_tool(get_temperature)]
    )

    async def answer():
        async with openai.AsyncOpenAI(**gateway.openai) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not stream:
                return (await agents.Runner.run(agent, QUESTION, max_turns=3, run_config=config)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3, run_config=config)
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert "37" in asyncio.run(answer())


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_langchain(gateway, protocol, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    heavy("langchain")
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if protocol == "messages":
        model = ChatAnthropic(**GREEDY, **gateway.anthropic, max_tokens=60)
    else:
        model = ChatOpenAI(
            **GREEDY, **gateway.openai, max_tokens=60, use_responses_api=protocol == "responses"
        )
    agent = create_agent(model, [get_temperature], name="weather")
    assert "37" in agent.invoke({"messages": ASKED}, {"recursion_limit": 6})["messages"][-1].text
