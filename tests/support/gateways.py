"""What the tests of the gateway's protocols share. Their fixtures are in tests/serve/conftest.py."""

import base64
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from forge.testing import Answer, ToolCall

KINDS = {"openai": "generic", "anthropic": "anthropic", "ollama": "ollama"}
MODELS = {"openai": "plain", "anthropic": "claude-haiku-4-5", "ollama": "qwen3:8b"}
ODD_NAME = "模型 100%\r\nx-injected: 1"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(24)).decode()

each_dialect = pytest.mark.parametrize("dialect", KINDS)
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["blocking", "streamed"])


@contextmanager
def running_gateway(folder, settings):
    """Gives its URL. Unlike the `serve` fixture, it can outlive one test."""
    (folder / "forge.yaml").write_text(json.dumps(settings, ensure_ascii=False))
    command, log = [sys.executable, "-m", "forge", "serve", "forge.yaml", "--port", "0"], folder / "log.txt"
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as process:
        try:
            while not (found := re.search(r"Serving on (http://\S+)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            yield found[1].rstrip("/")
        finally:
            process.terminate()  # So that it stops any model server of its own.
    assert "Traceback" not in log.read_text()


def weather_calls():
    calls = [ToolCall("weather", {"city": "Zürich"}), ToolCall("weather", {"city": "東京"})]
    return Answer(
        "Looking.", "Two cities.", calls, signature="sig+/=", redacted_reasoning="hidden", chunk_size=3
    )


def assert_turn_came_back(dialect, sent):
    assert "forge_" not in json.dumps(sent)
    turn = sent["messages"][1]
    if dialect == "anthropic":
        assert {"type": "thinking", "thinking": "Two cities.", "signature": "sig+/="} in turn["content"]
        assert {"type": "redacted_thinking", "data": "hidden"} in turn["content"]
        ids = [block["id"] for block in turn["content"] if block["type"] == "tool_use"]
        results = [(block["tool_use_id"], block["content"]) for block in sent["messages"][2]["content"]]
    else:
        assert turn["thinking" if dialect == "ollama" else "reasoning_content"] == "Two cities."
        ids = [call["id"] for call in turn["tool_calls"]]
        results = [(each["tool_call_id"], each["content"]) for each in sent["messages"][2:]]
    assert results == list(zip(ids, ["Zürich", "東京"], strict=True))
