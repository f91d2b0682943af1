"""Where spans go: to the program's own provider if it has set one, or else where `OTEL_*` says."""

import os
import sys
from functools import cache

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from forge import UsageError

_QUEUED_SPANS = 65_536  # The SDK's 2,048 would drop most spans of a run that is stored.


def tracer() -> trace.Tracer:
    provider = trace.get_tracer_provider()
    return (_own_provider() if isinstance(provider, trace.ProxyTracerProvider) else provider).get_tracer(
        "forge"
    )


@cache
def _own_provider() -> TracerProvider:
    """One for the process, so that a gateway's tasks share its thread. It sends what is left at exit."""
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "forge"}))
    provider = TracerProvider(resource=resource)
    if exporter := _exporter():
        size = None if _setting("BSP_MAX_QUEUE_SIZE") else _QUEUED_SPANS
        provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=size))
    return provider


def _exporter() -> SpanExporter | None:
    match _setting("TRACES_EXPORTER") or "otlp":
        case "otlp":
            protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("EXPORTER_OTLP_PROTOCOL")
            if protocol not in ("", "http/protobuf"):
                raise UsageError(f"the plugin otel sends OTLP as http/protobuf, not as {protocol}")
            return OTLPSpanExporter()
        case "console":
            return ConsoleSpanExporter(out=sys.stderr)  # Rows go to stdout.
        case "none":
            return None
        case other:
            raise UsageError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {other!r}")


def captures_content() -> bool:
    return _setting("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT") in (
        "true",
        "span_only",
        "span_and_event",
    )


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
