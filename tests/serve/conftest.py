"""One gateway with a fake of each dialect behind it, and the official clients in front."""

from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import openai
import pytest
from gateways import (
    HELLO,
    KINDS,
    MODELS,
    ODD_NAME,
    running_gateway,
)

from forge.testing import FakeServer


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with ExitStack() as stack:
        servers, endpoints = {}, {}

        def add(name, model, kind="generic", **keys):
            servers[name] = stack.enter_context(FakeServer(kind=kind, models=[model]))
            endpoints[name] = {"url": servers[name].url, "models": [model], "retries": 0, **keys}

        for dialect, kind in KINDS.items():
            add(dialect, MODELS[dialect], kind, api=dialect)
        add("hosted", "gpt-4.1", "azure")  # On loopback, only Azure's path shows that a service is hosted.
        endpoints["hosted"]["url"] += "/openai/deployments/gpt-4.1?api-version=2024-10-21"
        add("newest", "gpt-6-luna", "azure")
        endpoints["newest"]["url"] += "/openai/deployments/gpt-6-luna?api-version=2024-10-21"
        add("strict", "strict")
        add("llama", "llama", "llama-server")
        add("odd", ODD_NAME)
        add("single", "single", max_concurrent=1)
        add("impatient", "impatient", max_concurrent=1, timeout={"idle": 1})
        add("spare", "spare")
        failing = [f"failing{number}" for number in range(16)]  # Each has a breaker of its own.
        servers["failing"] = stack.enter_context(FakeServer(models=failing))
        endpoints["failing"] = {"url": servers["failing"].url, "models": failing, "retries": 0}
        models = {name: {"fallback": ["spare"]} for name in failing}
        url = stack.enter_context(running_gateway(folder, {"endpoints": endpoints, "models": models}))
        yield SimpleNamespace(
            url=url,
            servers=servers,
            failing=iter(failing),
            openai=stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)),
            anthropic=stack.enter_context(anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)),
            http=stack.enter_context(openai.DefaultHttpxClient(base_url=url, timeout=60)),
        )


@pytest.fixture
def scripted(shared):
    def scripted(name, *answers):
        server, waiting = shared.servers[name], list(answers)
        server.script = lambda call: waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return server

    return scripted


@pytest.fixture
def complete(shared):
    def complete(stream, model="plain", messages=HELLO, **fields):
        completions = shared.openai.chat.completions
        if not stream:
            return completions.create(model=model, messages=messages, **fields)
        options = {"include_usage": True}
        with completions.stream(model=model, messages=messages, stream_options=options, **fields) as events:
            return events.until_done().current_completion_snapshot

    return complete


@pytest.fixture
def message(shared):
    def message(stream, model="plain", messages=HELLO, **fields):
        fields |= {"model": model, "messages": messages, "max_tokens": 2000}
        if not stream:
            return shared.anthropic.messages.create(**fields)
        with shared.anthropic.messages.stream(**fields) as events:
            return events.get_final_message()

    return message
