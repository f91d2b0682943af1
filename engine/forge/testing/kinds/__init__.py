"""The servers that the fake can imitate."""

from forge.testing.kinds.desktop import LMStudio, LMStudioV0, Ollama
from forge.testing.kinds.engines import VLLM, LlamaRouter, LlamaServer
from forge.testing.kinds.generic import Generic
from forge.testing.kinds.hosted import Anthropic, Azure, OpenAI

KINDS: dict[str, type[Generic]] = {
    "generic": Generic,
    "openai": OpenAI,
    "azure": Azure,
    "anthropic": Anthropic,
    "ollama": Ollama,
    "lmstudio": LMStudio,
    "lmstudio-v0": LMStudioV0,
    "llama-server": LlamaServer,
    "llama-router": LlamaRouter,
    "vllm": VLLM,
}
