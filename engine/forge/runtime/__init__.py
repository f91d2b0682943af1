"""The embedded runtime: a llama.cpp server that forge starts, and the models that it loads."""

from forge.runtime.launch import check_runtime
from forge.runtime.server import Address, EmbeddedServer

__all__ = ["Address", "EmbeddedServer", "check_runtime"]
