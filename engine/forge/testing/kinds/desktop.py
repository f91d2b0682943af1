"""Ollama and LM Studio, which load models on demand."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from forge.testing.kinds.generic import ChatRoutes, Generic, Machine, Refusal, Routes
from forge.testing.responses import AlwaysCompletedWire
from forge.testing.script import Call, Failure, Json, Raw
from forge.testing.wires import TIMESTAMP, AnthropicWire, OllamaWire, OpenAIWire

# Ollama: its native routes, and its OpenAI and Anthropic ones.

ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error"}


class CompatibleWire(OpenAIWire):
    reasoning_key = "reasoning"

    def fragments(self, call: Json) -> Iterator[Json]:
        yield call

    @staticmethod
    def error(failure: Failure) -> Json:
        kind = failure.type or ERROR_TYPES.get(failure.status, "api_error")
        return OpenAIWire.error(replace(failure, type=kind))

    def error_frame(self, error: Json) -> str:
        """This route swallows an error that comes mid-stream."""
        return self.delta({"role": "assistant", "content": ""})


class Ollama(Generic):
    """Cuts a long prompt and says nothing, unless the native route is told `truncate: false`."""

    default_window = 4096
    default_slots = 1
    chat_routes: ClassVar[ChatRoutes] = {
        "/api/chat": OllamaWire,
        "/v1/chat/completions": CompatibleWire,
        "/v1/responses": AlwaysCompletedWire,
        "/v1/messages": AnthropicWire,
    }
    vector_routes: ClassVar[Mapping[str, str]] = {"/api/embed": "ollama", "/v1/embeddings": "openai"}

    def listings(self) -> Routes:
        return super().listings() | {
            "GET /api/tags": lambda _: {"models": [self._entry(model) for model in self.machine.models]},
            "GET /api/ps": lambda _: {"models": [self._running(model) for model in self.machine.in_memory()]},
            "POST /api/show": self._show,
        }

    def routes(self) -> Routes:
        return {
            "GET /": lambda _: Raw("Ollama is running", content_type="text/plain"),
            "GET /api/version": lambda _: {"version": "0.24.0"},
            "POST /api/generate": self._preload,
        }

    def error(self, path: str, failure: Failure) -> Json:
        return (self.wire(path) or OllamaWire).error(failure)

    def unknown_route(self, method: str, path: str) -> object:
        return Raw("404 page not found", 404, "text/plain")

    def known(self, model: str) -> str:
        for name in self.machine.models:
            if _tagged(name) == _tagged(model):
                return name
        raise Refusal(404, f"model '{model}' not found")

    async def choose_model(self, call: Call) -> str:
        return await self._load(call.model, call.body if call.api == "ollama" else {})

    def name_in_reply(self, call: Call, model: str) -> str:
        return call.model

    def check_parameters(self, call: Call) -> None:
        thinks = call.body.get("think") or call.body.get("reasoning_effort", "none") != "none"
        if thinks and not self.machine.thinking:
            raise Refusal(400, f'"{call.model}" does not support thinking')
        if call.body.get("tools") and not self.machine.tools:
            raise Refusal(400, f"registry.ollama.ai/library/{_tagged(call.model)} does not support tools")
        if call.api == "ollama" and not all(map(_is_native, call.body.get("messages", ()))):
            raise Refusal(400, "json: cannot unmarshal a message: content is text, and arguments an object")

    def check_vision(self) -> None:
        """A text-only model answers as if there were no image."""

    def check_fit(self, call: Call, window: int) -> None:
        if call.api == "ollama" and call.body.get("truncate") is False and call.input_tokens > window:
            raise Refusal(400, "the input length exceeds the context length")

    def check_long_text(self, call: Call, tokens: int, window: int) -> None:
        if call.api == "ollama" and call.body.get("truncate") is False:
            raise Refusal(400, "the input length exceeds the context length")

    def list_models(self, params: Json) -> Json:
        data = [self.describe(_tagged(model)) | {"owned_by": "library"} for model in self.machine.models]
        return {"object": "list", "data": data or None}

    async def _load(self, name: str, body: Json) -> str:
        model = self.known(name)
        asked = (body.get("options") or {}).get("num_ctx")
        await self.machine.load(model, None if asked == self.configured_window(model) else asked)
        return model

    async def _preload(self, params: Json) -> Json:
        name = params.get("model", "")
        unload = params.get("keep_alive") == 0
        if unload:
            self.machine.unload(self.known(name))
        else:
            await self._load(name, params)
        reason = "unload" if unload else "load"
        return {"model": name, "created_at": TIMESTAMP, "response": "", "done": True, "done_reason": reason}

    def _show(self, params: Json) -> Json:
        model = self.known(params.get("model", ""))
        able = {
            "completion": True,
            "tools": self.machine.tools,
            "vision": self.machine.vision,
            "thinking": self.machine.thinking,
        }
        return {
            "details": self._entry(model)["details"],
            "model_info": {
                "general.architecture": "llama",
                "llama.context_length": self.trained_window(model),
            },
            "capabilities": [name for name, present in able.items() if present],
        }

    def _entry(self, model: str) -> Json:
        return {
            "name": _tagged(model),
            "model": _tagged(model),
            "size": self.file_size(model),
            "digest": self.digest(model),
            "details": {"format": "gguf", "family": "llama"},
        }

    def _running(self, model: str) -> Json:
        return self._entry(model) | {
            "context_length": self.window(model),
            "expires_at": "2999-01-01T00:00:00Z",
        }


def _tagged(model: str) -> str:
    return model if ":" in model else f"{model}:latest"


def _is_native(message: Json) -> bool:
    arguments = [call["function"].get("arguments") for call in message.get("tool_calls") or ()]
    return not isinstance(message.get("content"), list) and not any(isinstance(a, str) for a in arguments)


# LM Studio, with and without the native v1 API of 0.4.


class LMStudioV0(Generic):
    """Loads a model when first asked for it, and answers to an unknown name with a loaded model."""

    default_window = 4096
    default_slots = 1

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._loaded_on_demand: str | None = None

    def listings(self) -> Routes:
        return super().listings() | {
            "GET /api/v0/models": lambda _: {"object": "list", "data": [*map(self._v0, self.machine.models)]}
        }

    def error(self, path: str, failure: Failure) -> Json:
        return super().error(path, failure) if failure.code or failure.type else {"error": failure.message}

    def unknown_route(self, method: str, path: str) -> object:
        return {"error": f"Unexpected endpoint or method. ({method} {path}). Returning 200 anyway"}

    async def choose_model(self, call: Call) -> str:
        if call.model not in self.machine.models and (loaded := self.machine.in_memory()):
            return loaded[0]
        if not self.machine.is_loaded(self.known(call.model)):
            if self._loaded_on_demand:
                self.machine.unload(self._loaded_on_demand)
            self._loaded_on_demand = call.model
            await self.machine.load(call.model)
        return call.model

    def check_parameters(self, call: Call) -> None:
        if (call.body.get("response_format") or {}).get("type") == "json_object":
            raise Refusal(400, "'response_format.type' must be 'json_schema' or 'text'")

    def no_vision(self) -> Refusal:
        return Refusal(400, "Model does not support images. Please use a model that does.")

    def check_fit(self, call: Call, window: int) -> None:
        if call.input_tokens > window:
            raise Refusal(400, f"The prompt has more tokens than the model's context length of {window}.")

    def _v0(self, model: str) -> Json:
        loaded = {"state": "loaded", "loaded_context_length": self.window(model)}
        return {
            "id": model,
            "object": "model",
            "type": "vlm" if self.machine.vision else "llm",
            "quantization": f"Q4_{self.machine.weights}",
            "max_context_length": self.trained_window(model),
            "capabilities": ["tool_use"] if self.machine.tools else [],
            **(loaded if self.machine.is_loaded(model) else {"state": "not-loaded"}),
        }


class LMStudio(LMStudioV0):
    default_slots = 4

    def listings(self) -> Routes:
        return super().listings() | {
            "GET /api/v1/models": lambda _: {"models": [*map(self._v1, self.machine.models)]}
        }

    def routes(self) -> Routes:
        return {"POST /api/v1/models/load": self._load, "POST /api/v1/models/unload": self._unload}

    async def _load(self, params: Json) -> Json:
        model = self.known(params.get("model", ""))
        await self.machine.load(model, params.get("context_length"))
        return {"type": "llm", "instance_id": model, "status": "loaded"}

    def _unload(self, params: Json) -> Json:
        self.machine.unload(self.known(params.get("instance_id", "")))
        return {"instance_id": params["instance_id"]}

    def _v1(self, model: str) -> Json:
        instance = {"id": model, "config": {"context_length": self.window(model), "parallel": self.slots}}
        reasoning = {"reasoning": {"allowed_options": ["off", "on"]}} if self.machine.thinking else {}
        return {
            "key": model,
            "type": "llm",
            "size_bytes": self.file_size(model),
            "max_context_length": self.trained_window(model),
            "capabilities": {
                "vision": self.machine.vision,
                "trained_for_tool_use": self.machine.tools,
                **reasoning,
            },
            "loaded_instances": [instance] if self.machine.is_loaded(model) else [],
        }
