"""`api: responses` on real llama-server and real Ollama."""

import re
from pathlib import Path
from string import Template

import pytest

pytestmark = pytest.mark.real

TOOL = '''
    import forge

    def weather(city: str) -> str:
        """The weather in a city."""
        return "17 degrees"

    @forge.hookimpl
    def forge_tools():
        return {"weather": weather}
'''
TOOL_LOOP = """
    plugins: [tools.py]
    defaults: {temperature: 0, max_tokens: 40, repairs: 0}
    steps:
      tool: {prompt: "How warm is it in Paris?", tools: [weather]}
"""
SHAPED = """
    defaults: {temperature: 0, max_tokens: 40, repairs: 0}
    steps:
      mood:
        prompt: Is this review positive or negative? It broke at once.
        schema: {type: object, properties: {label: {enum: [positive, negative]}}, required: [label]}
"""
CUT = "steps: {a: {prompt: Count to 50., max_tokens: 3}}"


@pytest.fixture
def check(run):
    def check(server):
        for stream in True, False:
            endpoint = {"model": server.model, "api": "responses", "stream": stream}
            (cut,) = run(CUT, server, "--fresh", **endpoint).rows
            assert cut["_forge"]["error"]["code"] == "TRUNCATED", cut
            (row,) = run(SHAPED, server, "--fresh", **endpoint).rows
            assert row["mood"] in ({"label": "positive"}, {"label": "negative"}), row
        assert set(server.chats()) == {"/v1/responses"}

    return check


class TestWithTools:
    @pytest.fixture
    def gguf(self, granite):
        return granite

    @pytest.fixture
    def ollama_template(self, granite):
        """So small a model calls tools well only after the words that it was trained on."""
        with open(granite, "rb") as file:
            words = re.findall(rb"tools_system_message_(prefix|suffix) = '(.*?)'", file.read(16_000_000))
        template = Template(Path(__file__).with_name("granite.gotmpl").read_text().strip())
        return template.substitute({name.decode(): text.decode("unicode_escape") for name, text in words})

    def test_on_llama_server(self, check, llama_server, run, write):
        write("tools.py", TOOL)
        (row,) = run(TOOL_LOOP, llama_server, model=llama_server.model, api="responses", stream=True).rows
        assert "17" in (row["tool"] or ""), row
        check(llama_server)

    def test_on_ollama(self, ollama, run, write):
        write("tools.py", TOOL)
        for api, stream in ("responses", True), ("responses", False), ("ollama", True):
            endpoint = {"model": ollama.model, "api": api, "stream": stream}
            (row,) = run(TOOL_LOOP, ollama, "--fresh", **endpoint).rows
            assert "17" in (row["tool"] or ""), row
        assert ollama.chats() == ["/v1/responses"] * 4 + ["/api/chat"] * 2


def test_on_ollama(check, ollama):
    check(ollama)
