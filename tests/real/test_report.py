"""The report's figures against what the embedded server itself counts."""

import json
import urllib.request
from contextlib import closing

import pytest
from viewer_client import words

from forge.api import LoopThread
from forge.core.settings import RuntimeSpec
from forge.runtime import EmbeddedServer

pytestmark = pytest.mark.real

QUESTIONS = ("Say hello.", "Write a very long story about a dragon.")
PIPELINE = """
input: {rows}
endpoints: {{local: {{url: "{url}", model: "{model}", api_key_env: SERVER_KEY}}}}
models: {{"{model}": {{price: {{input: 1000, output: 4000}}}}}}
steps: {{said: {{prompt: "{{{{ question }}}}", temperature: 0, max_tokens: 24}}}}
"""


@pytest.fixture
def address(gguf):
    server = EmbeddedServer(RuntimeSpec(str(gguf), slots=1))
    with closing(LoopThread()) as thread:
        try:
            yield thread.wait(server.start())
        finally:
            thread.wait(server.stop())


def ask(address, path, body=None):
    headers = {"Authorization": f"Bearer {address.api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(address.url + path, body and json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


def own_counts(address, question):
    """The tokens that the server read and wrote, asked without forge."""
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 24}
    timings = ask(address, "/v1/chat/completions", body)["timings"]
    return timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]


def test_tokens_and_cost_are_the_servers_own_even_for_a_cut_reply(address, run, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", address.api_key)
    rows = json.dumps([{"question": each} for each in QUESTIONS])
    model = ask(address, "/v1/models")["data"][0]["id"]
    result = run(PIPELINE.format(rows=rows, url=address.url, model=model), None, "--report", "report.html")
    assert result.rows[1]["_forge"]["error"]["code"] == "TRUNCATED"

    text, counts = (
        words((tmp_path / "report.html").read_text()),
        [own_counts(address, each) for each in QUESTIONS],
    )
    for read, written in counts:
        assert f"{read} tokens in, {written} out · ${read / 1000 + written / 250:.4f}" in text
    read, written = map(sum, zip(*counts, strict=True))
    cost = f"${read / 1000 + written / 250:.4f}"
    assert f"Tokens spent {read + written} {written} of them output Cost {cost}" in text
    assert f"Cost {cost} Tokens {read} in {written} out" in text
