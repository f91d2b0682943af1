"""The built-in plugins. Each is imported only when a run uses it."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from forge import hookimpl

Offers = Mapping[str, Callable[..., Any]]


def _offer(**places: str) -> Offers:
    def on_use(place: str) -> Callable[..., Any]:
        module, name = place.split(":")
        return lambda *args: getattr(import_module(f"{__name__}.{module}"), name)(*args)

    return {name: on_use(place) for name, place in places.items()}


@hookimpl
def forge_discovery() -> Offers:
    return _offer(default="discovery:CachedDiscovery", none="disabled:NoDiscovery")


@hookimpl
def forge_autoload() -> Offers:
    return _offer(default="autoload:NativeAutoload", none="disabled:NoAutoload")


@hookimpl
def forge_preflight() -> Offers:
    return _offer(default="preflight:WindowPreflight", none="disabled:NoPreflight")


@hookimpl
def forge_semaphore() -> Offers:
    return _offer(default="semaphore:AdaptiveSemaphore")


@hookimpl
def forge_fallback() -> Offers:
    return _offer(default="fallback:PriorityFallback", none="fallback:NoFallback")


@hookimpl
def forge_translation() -> Offers:
    return _offer(
        openai="dialects.openai:OpenAIDialect",
        responses="dialects.openai:responses_dialect",
        anthropic="dialects.anthropic:AnthropicDialect",
        ollama="dialects.ollama:OllamaDialect",
    )


@hookimpl
def forge_metrics() -> Offers:
    return _offer(default="metrics:PrometheusMetrics", none="disabled:NoMetrics")


@hookimpl
def forge_steps() -> Offers:
    return _offer(
        python="python_step:PythonStep",
        http="http_step:HttpStep",
        agent="agent:agent",
        judge="judge:Judge",
        retrieve="retrieve:Retrieve",
    )


@hookimpl
def forge_filters() -> Offers:
    from forge_plugins.filters import FILTERS  # The functions themselves, so that arguments can be checked.

    return FILTERS


@hookimpl
def forge_aggregates() -> Offers:
    from forge_plugins.aggregates import AGGREGATES

    return AGGREGATES


@hookimpl
def forge_readers() -> Offers:
    return _offer(
        csv="formats.delimited:csv_reader",
        tsv="formats.delimited:tsv_reader",
        jsonl="formats.json:JsonlReader",
        ndjson="formats.json:JsonlReader",
        json="formats.json:JsonReader",
        yaml="formats.text:YamlReader",
        yml="formats.text:YamlReader",
        txt="formats.text:TextReader",
        text="formats.text:TextReader",
        md="formats.text:MarkdownReader",
        xlsx="formats.xlsx:XlsxReader",
        parquet="formats.parquet:ParquetReader",
        pdf="formats.documents:pdf_reader",
        docx="formats.documents:docx_reader",
    )


@hookimpl
def forge_writers() -> Offers:
    return _offer(
        jsonl="formats.json:JsonlWriter",
        ndjson="formats.json:JsonlWriter",
        csv="formats.delimited:csv_writer",
        tsv="formats.delimited:tsv_writer",
        xlsx="formats.xlsx:XlsxWriter",
        parquet="formats.parquet:ParquetWriter",
    )
