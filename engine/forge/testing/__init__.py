"""A scriptable fake model server. The pytest fixtures are in `forge.testing.fixtures`."""

from forge.testing.script import (
    Answer,
    Call,
    Cut,
    Drop,
    Failure,
    KeepAlive,
    Loop,
    Raw,
    Silence,
    Stall,
    StreamError,
    ToolCall,
    Usage,
)
from forge.testing.server import FakeServer
from forge.testing.vectors import fake_vector

__all__ = [
    "Answer",
    "Call",
    "Cut",
    "Drop",
    "Failure",
    "FakeServer",
    "KeepAlive",
    "Loop",
    "Raw",
    "Silence",
    "Stall",
    "StreamError",
    "ToolCall",
    "Usage",
    "fake_vector",
]
