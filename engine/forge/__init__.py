"""forge's whole public API, for programs that run pipelines and for plugins."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from forge.core import limits
from forge.core.aggregates import Aggregate
from forge.core.chat import (
    Document,
    Effort,
    FinishReason,
    Image,
    Message,
    Reply,
    Request,
    Thought,
    ToolCall,
    ToolSpec,
    Usage,
)
from forge.core.errors import (
    CallError,
    ErrorCode,
    ForgeError,
    Problem,
    SetupError,
    UsageError,
    missing_extra,
    suggest,
)
from forge.core.events import (
    BlockEnd,
    BlockKind,
    BlockStart,
    Finish,
    ReasoningDelta,
    RunEvent,
    StreamEvent,
    TextDelta,
    ToolCallDelta,
    UsageReport,
)
from forge.core.formats import Reader, Row, RowFile, Source, Writer, refuse_binary
from forge.core.hookspecs import Observer, hookimpl
from forge.core.servers import Http, HttpRequest, HttpResponse, ModelInfo, ServerInfo, Target
from forge.core.settings import Endpoint, JsonMode, ModelSettings, Price, Route, Settings, Timeouts
from forge.core.stages import (
    Attempt,
    Autoload,
    BatchApi,
    BatchDialect,
    BatchState,
    Candidate,
    Chain,
    Decision,
    Dialect,
    Discovery,
    Fallback,
    Metrics,
    Preflight,
    Semaphore,
    Slot,
    StageContext,
    StageFactory,
    Translator,
    VectorDialect,
)
from forge.core.steps import (
    App,
    Asker,
    Embedder,
    Names,
    Reranker,
    Results,
    Step,
    StepContext,
    StepFactory,
    StepSetup,
)
from forge.core.summary import Summary
from forge.core.values import compile_pattern, is_too_deep
from forge.core.yaml12 import load_yaml, yaml_items

if _TYPE_CHECKING:
    from forge.api import AsyncClient, ChatOptions, Client, Result, RunOptions, arun, run
else:

    def __getattr__(name: str) -> object:
        """The engine is imported on first use, so that plugins and `forge --help` start quickly."""
        if name not in __all__:
            raise AttributeError(f"module 'forge' has no attribute '{name}'")
        return getattr(_import_module("forge.api"), name)


__all__ = [
    "Aggregate",
    "App",
    "Asker",
    "AsyncClient",
    "Attempt",
    "Autoload",
    "BatchApi",
    "BatchDialect",
    "BatchState",
    "BlockEnd",
    "BlockKind",
    "BlockStart",
    "CallError",
    "Candidate",
    "Chain",
    "ChatOptions",
    "Client",
    "Decision",
    "Dialect",
    "Discovery",
    "Document",
    "Effort",
    "Embedder",
    "Endpoint",
    "ErrorCode",
    "Fallback",
    "Finish",
    "FinishReason",
    "ForgeError",
    "Http",
    "HttpRequest",
    "HttpResponse",
    "Image",
    "JsonMode",
    "Message",
    "Metrics",
    "ModelInfo",
    "ModelSettings",
    "Names",
    "Observer",
    "Preflight",
    "Price",
    "Problem",
    "Reader",
    "ReasoningDelta",
    "Reply",
    "Request",
    "Reranker",
    "Result",
    "Results",
    "Route",
    "Row",
    "RowFile",
    "RunEvent",
    "RunOptions",
    "Semaphore",
    "ServerInfo",
    "Settings",
    "SetupError",
    "Slot",
    "Source",
    "StageContext",
    "StageFactory",
    "Step",
    "StepContext",
    "StepFactory",
    "StepSetup",
    "StreamEvent",
    "Summary",
    "Target",
    "TextDelta",
    "Thought",
    "Timeouts",
    "ToolCall",
    "ToolCallDelta",
    "ToolSpec",
    "Translator",
    "Usage",
    "UsageError",
    "UsageReport",
    "VectorDialect",
    "Writer",
    "arun",
    "compile_pattern",
    "hookimpl",
    "is_too_deep",
    "limits",
    "load_yaml",
    "missing_extra",
    "refuse_binary",
    "run",
    "suggest",
    "yaml_items",
]
