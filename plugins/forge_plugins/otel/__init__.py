"""`plugins: [otel]`: OpenTelemetry spans. The SDK is imported only once there is something to trace."""

from collections.abc import Callable, Mapping
from importlib import import_module

from forge import Observer, hookimpl, missing_extra


@hookimpl
def forge_tracers() -> Mapping[str, Callable[[Callable[[str], str]], Observer]]:
    return {"otel": _spans}


def _spans(scrub: Callable[[str], str]) -> Observer:
    try:
        import_module("opentelemetry.sdk.trace")
        import_module("opentelemetry.exporter.otlp.proto.http")
    except ImportError:
        raise missing_extra("otel", "the plugin otel") from None
    from forge_plugins.otel.spans import Spans

    return Spans(scrub)
