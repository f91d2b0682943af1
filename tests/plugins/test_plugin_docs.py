"""The plugins in the how-to work as printed, and the reference covers the whole public API."""

import enum
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import forge
import forge.dialects
import forge.testing
from forge.testing import Answer, Failure, Raw

DOCS = Path(__file__).parents[2] / "docs"
HOW_TO = (DOCS / "how-to/write-a-plugin.md").read_text("utf-8")
REFERENCE = (DOCS / "reference/plugins.md").read_text("utf-8")
FILES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", HOW_TO, re.S))
ASK = "steps: {reply: {prompt: Hello}}\n"
ROWS = "input: in.jsonl\nsteps: {reply: {prompt: 'Row {{ n }}'}}\n"
END = {"reason": "end", "read": 9, "written": 2}


@pytest.fixture
def plugin(write):
    """Write the page's plugin for a stage. Gives the YAML that the page prints under it."""

    def plugin(stage):
        (name,) = [name for name, code in FILES.items() if f"def forge_{stage}()" in code]
        write(name, FILES[name])
        return re.search(rf"```yaml\n(plugins: \[{name}\].*?)```", HOW_TO, re.S)[1]

    return plugin


@pytest.fixture
def acme(plugin, fake_server, run):
    """Run `steps` on a server in the page's dialect. Gives the result and the bodies sent."""

    def acme(answer, steps=ASK):
        bodies = []
        server = fake_server(routes={"POST /generate": lambda body: bodies.append(body) or answer})
        text = plugin("translation").replace("http://localhost:9000", server.url)
        return run(text.replace("api: acme", "api: acme, retries: 0") + steps), bodies

    return acme


def lines(*chunks):
    body = "".join(json.dumps(chunk) + "\n" for chunk in chunks).encode()
    return Raw([body[at : at + 5] for at in range(0, len(body), 5)], 200, "application/x-ndjson")


def test_discovery(plugin, run, fake_server):
    server = fake_server()
    assert "MODEL_NOT_FOUND" in run(plugin("discovery") + ASK, server).stderr
    assert not server.requests
    assert run(plugin("discovery") + ASK, server, model="small").rows[0]["reply"] == "Hello"
    assert len(server.requests) == 1


def test_autoload(plugin, run, fake_server, write):
    woken = []
    server = fake_server(routes={"POST /wake": lambda body: woken.append((body, len(server.calls))) or {}})
    write("in.jsonl", [{"n": n} for n in range(3)])
    assert run(plugin("autoload") + ROWS, server, max_concurrent=3).exit_code == 0
    assert (woken, len(server.calls)) == ([({"model": "fake"}, 0)], 3)


def test_preflight(plugin, run, fake_server):
    server = fake_server()
    assert "over 500 characters" in run(plugin("preflight") + ASK.replace("Hello", "a" * 501), server).stderr
    assert not server.calls
    assert run(plugin("preflight") + ASK, server).rows[0]["reply"] == "Hello"


def test_semaphore(plugin, run, fake_server, write):
    server = fake_server(Answer("ok", delay=0.03))
    write("in.jsonl", [{"n": n} for n in range(6)])
    assert run(plugin("semaphore") + ROWS, server, max_concurrent=6).exit_code == 0
    assert (len(server.calls), server.peak_in_flight) == (6, 1)


def test_fallback_passes_the_test_on_the_page(write, tmp_path):
    for name in "conftest.py", "no_retry_on_500.py", "test_no_retry_on_500.py":
        write(f"project/{name}", FILES[name])
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'runs'}"]
    result = subprocess.run(command, cwd=tmp_path / "project", capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def test_fallback_leaves_other_failures_to_the_built_in(plugin, run, fake_server):
    server = fake_server([Failure(429, retry_after=0), "Paris"])
    assert run(plugin("fallback") + ASK, server).rows[0]["reply"] == "Paris"


@pytest.mark.parametrize("answer", [lines({"text": "Par"}, {"text": "is"}, END), {"text": "Paris", **END}])
def test_translation(acme, answer):
    result, bodies = acme(answer, "steps: {reply: {prompt: Hello, temperature: 0}}")
    assert result.rows[0]["reply"] == "Paris"
    assert bodies == [{"temperature": 0, "model": "small", "turns": [["user", "Hello"]]}]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (lines({"text": "Par"}, END | {"reason": "limit"}), "TRUNCATED"),
        ({"text": "Par"}, "TRUNCATED"),
        (lines({"text": "Par"}, {"error": "the prompt is too long"}), "OVERFLOW"),
        (Failure(401, "who are you"), "AUTH"),
    ],
)
def test_translation_takes_no_broken_reply_for_an_answer(acme, answer, code):
    result, _ = acme(answer)
    assert result.exit_code != 0
    assert code in result.stderr


@pytest.mark.parametrize(("key", "value"), [("seed", 0), ("schema", "{type: object}"), ("stop", "[x]")])
def test_translation_refuses_what_it_cannot_send(acme, key, value):
    result, bodies = acme(lines(END), f"steps: {{reply: {{prompt: Hello, {key}: {value}}}}}")
    assert f"Acme does not take {key}" in result.stderr
    assert not bodies


def test_metrics(plugin, run, fake_server, tmp_path):
    server = fake_server(Answer("ok", delay=0.05))
    assert run(plugin("metrics") + ASK, server, "--metrics-file", "out.prom").exit_code == 0
    name, seconds = (tmp_path / "out.prom").read_text().split()
    assert name == "slowest_attempt_seconds"
    assert float(seconds) >= 0.04


@pytest.mark.parametrize("module", [forge, forge.dialects, forge.testing], ids=lambda module: module.__name__)
def test_the_reference_has_every_export(module):
    assert [name for name in module.__all__ if not re.search(rf"`(with )?{name}[`(]", REFERENCE)] == []


def members(kind):
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    if getattr(kind, "_is_protocol", False):
        return [name for name in kind.__protocol_attrs__ if not name.startswith("_")]
    return getattr(kind, "__struct_fields__", ())


def test_the_reference_has_every_field_and_method_that_a_plugin_meets():
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", REFERENCE))))
    kinds = [getattr(forge, name) for name in forge.__all__ if name not in ("Summary", "Result")]
    wanted = [(kind.__name__, name) for kind in kinds if isinstance(kind, type) for name in members(kind)]
    assert len(wanted) > 200
    assert [each for each in wanted if each[1] not in quoted] == []
