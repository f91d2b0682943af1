"""`plugins: [otel]`, through the SDK's OTLP exporter to a receiver on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from forge.testing import Answer, Failure, ToolCall, Usage

KEY = "sesame-street"
TOOLS = """
import forge

def look(topic: str) -> str:
    return "forty-two"

@forge.hookimpl
def forge_tools(): return {"look": look}
"""
JOB = """
plugins: [otel, tools.py]
input: [{topic: tides}, {topic: sesame-street}]
matrix: {tone: [dry, warm]}
steps:
  facts: {prompt: "Explain {{ topic }}, {{ tone }}", tools: [look], max_tokens: 50}
  size: {value: facts | length}
checks: {long: size > 3}
"""
ONE_CALL = "plugins: [otel]\nsteps: {s: {prompt: Hi, schema: {type: integer}, repairs: 0}}"


def look_first(call):
    if call.messages[-1]["role"] == "tool":
        return Answer("moonlight", usage=Usage(11, 3))
    return Answer(tool_calls=[ToolCall("look", {"topic": "gravity"})])


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in [each for each in os.environ if each.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("KEY", KEY)
        yield server
        server.shutdown()


def spans_at(collector):
    """Those since the last look, in the order in which they began. `path` names each one's ancestors."""
    sent = [ExportTraceServiceRequest.FromString(body) for body in collector.bodies]
    collector.bodies.clear()
    raw = [
        span
        for each in sent
        for part in each.resource_spans
        for scope in part.scope_spans
        for span in scope.spans
    ]
    by_id = {span.span_id: span for span in raw}

    def path(span):
        if not span.parent_span_id:
            return span.name
        parent = by_id[span.parent_span_id]
        assert parent.start_time_unix_nano <= span.start_time_unix_nano
        assert span.end_time_unix_nano <= parent.end_time_unix_nano
        return f"{path(parent)} > {span.name}"

    def values(span):
        return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}

    raw.sort(key=lambda span: span.start_time_unix_nano)
    return [SimpleNamespace(path=path(span), values=values(span), raw=span) for span in raw]


@pytest.fixture
def traced(collector, spawn_forge, pipeline, write):
    """In a process of its own, as the last spans are sent at exit."""
    write("tools.py", TOOLS)

    def traced(text, server, *args):
        pipeline(text, server, api_key_env="KEY")
        process = spawn_forge("run", "pipeline.yaml", *args)
        _, errors = process.communicate(timeout=120)
        assert "the observer" not in errors
        return process.returncode, errors

    return traced


@pytest.mark.parametrize("flags", [(), pytest.param(("--ray", "local"), marks=pytest.mark.ray)])
def test_spans_nest_and_hold_no_content(traced, collector, fake_server, flags):
    server = fake_server(look_first)
    assert traced(JOB, server, *flags)[0] == 0
    wire = b"".join(collector.bodies).decode(errors="replace")
    assert [word for word in ("tides", "gravity", "forty-two", "moonlight", KEY) if word in wire] == []
    run, *spans = spans_at(collector)
    row = "invoke_workflow pipeline > row"
    facts = f"{row} > step facts"
    each_row = [
        row,
        facts,
        *[f"{facts} > chat fake"] * 2,
        f"{facts} > execute_tool look",
        f"{row} > step size",
    ]
    assert sorted(span.path for span in spans) == sorted(each_row * 4)
    for step in (span.raw for span in spans if span.path == facts):
        assert sum(span.raw.parent_span_id == step.span_id for span in spans) == 3
    assert (run.values["forge.calls"], run.values["forge.exit_code"]) == (8, 0)
    rows = [span.values for span in spans if span.path == row]
    assert {(each["forge.row"], each["forge.combination"], each["forge.check.long"]) for each in rows} == {
        (number, combination, True) for number in (1, 2) for combination in (0, 1)
    }
    answer = next(span.values for span in spans if span.values.get("gen_ai.usage.input_tokens") == 11)
    assert (
        answer.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": "fake",
            "gen_ai.request.max_tokens": 50,
            "gen_ai.usage.output_tokens": 3,
        }.items()
    )

    traced(JOB, server)
    assert {span.raw.name.split()[0] for span in spans_at(collector)} == {"invoke_workflow", "row", "step"}


def test_content_comes_when_asked_for_but_keys_never(traced, collector, fake_server, write):
    write(".env", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY")
    traced(JOB, fake_server(look_first))
    assert KEY.encode() not in b"".join(collector.bodies)
    values = [span.values for span in spans_at(collector)]
    asked = [json.loads(each["gen_ai.input.messages"]) for each in values if "gen_ai.input.messages" in each]
    assert [{"role": "user", "parts": [{"type": "text", "content": "Explain ***, dry"}]}] in asked
    assert sum("moonlight" in each.get("gen_ai.output.messages", "") for each in values) == 4
    assert [each["gen_ai.tool.call.result"] for each in values if "gen_ai.tool.name" in each] == [
        "forty-two"
    ] * 4


def test_failures_have_their_codes_and_not_their_words(traced, collector, fake_server):
    assert traced(ONE_CALL, fake_server([Failure(500, "private"), "private"]))[0] == 3
    assert b"private" not in b"".join(collector.bodies)
    spans = spans_at(collector)
    assert [(span.raw.name, span.raw.status.code == 2, span.values.get("error.type")) for span in spans] == [
        ("invoke_workflow pipeline", True, None),
        ("row", True, "INVALID_OUTPUT"),
        ("step s", True, "INVALID_OUTPUT"),
        ("chat fake", True, "SERVER"),
        ("chat fake", False, None),
    ]


def test_a_gateways_calls_have_spans(collector, serve, pipeline, fake_server):
    pipeline("plugins: [otel]", fake_server("Hello"))
    gateway = serve("pipeline.yaml")
    body = json.dumps({"model": "fake", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    request = urllib.request.Request(
        f"{gateway.url}/v1/chat/completions", body, {"Content-Type": "application/json"}
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    gateway.terminate()
    gateway.wait(60)
    assert [span.path for span in spans_at(collector)] == ["chat fake"]


def test_a_collector_that_is_down_does_not_fail_the_run(traced, fake_server, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.5")
        exit_code, errors = traced(ONE_CALL, fake_server("1"))
    assert (exit_code, "Failed to export" in errors) == (0, True)


def test_a_protocol_that_it_lacks_is_refused_before_any_call(traced, fake_server, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    exit_code, errors = traced(ONE_CALL, server := fake_server())
    assert (exit_code, "not as grpc" in errors, server.calls) == (2, True, [])


def python(code, folder):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, check=True
    ).stdout


def test_a_programs_own_provider_and_span_are_used(collector, pipeline, fake_server, tmp_path):
    pipeline(ONE_CALL, fake_server("1"))
    code = """if True:
        import asyncio, forge
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
        with trace.get_tracer("app").start_as_current_span("mine"):
            asyncio.run(forge.arun("pipeline.yaml"))
    """
    python(code, tmp_path)
    assert spans_at(collector)[-1].path == "mine > invoke_workflow pipeline > row > step s > chat fake"


def test_without_the_plugin_nothing_of_it_is_imported(pipeline, fake_server, tmp_path):
    pipeline("steps: {s: {prompt: Hi}}", fake_server())
    code = "import forge, sys; print(forge.run('pipeline.yaml').exit_code, *sys.modules)"
    exit_code, *modules = python(code, tmp_path).split()
    assert (exit_code, [each for each in modules if each.startswith(("opentelemetry", "mcp"))]) == ("0", [])
