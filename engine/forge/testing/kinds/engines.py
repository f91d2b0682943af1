"""The inference engines' own servers: llama.cpp and vLLM."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar

from forge.testing.kinds.generic import ChatRoutes, Generic, Refusal, Routes
from forge.testing.responses import AlwaysCompletedWire, VLLMResponsesWire
from forge.testing.script import Call, Failure, Json, Raw, count_input, count_tokens, prompt_text
from forge.testing.wires import AnthropicWire, OpenAIWire

# llama.cpp's server, with one model and in router mode.

LLAMA_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    503: "unavailable_error",
}
PUBLIC_PATHS = ("/health", "/v1/health", "/models", "/v1/models")
ModelRoute = Callable[[str, Json], object]


class LlamaServer(Generic):
    """Answers to any name with the first of `models`. With `loaded=()`, gives 503 for `load_time`."""

    default_window = 4096
    default_slots = 4
    takes_dimensions = False
    key_headers = ("Authorization", "x-api-key")
    chat_routes: ClassVar[ChatRoutes] = {
        "/v1/chat/completions": OpenAIWire,
        "/v1/responses": AlwaysCompletedWire,
        "/chat/completions": OpenAIWire,
        "/v1/messages": AnthropicWire,
    }

    def listings(self) -> Routes:
        return {
            "GET /v1/models": self.list_models,
            "GET /models": self.list_models,
            "GET /props": self.props,
            "GET /slots": partial(self._ask_model, self._slots),
        }

    def routes(self) -> Routes:
        counting: dict[str, ModelRoute] = {
            "POST /apply-template": lambda _, params: {"prompt": prompt_text(params)},
            "POST /tokenize": lambda _, params: {"tokens": [0] * count_tokens(params.get("content", ""))},
            "POST /v1/messages/count_tokens": lambda _, params: {"input_tokens": count_input(params)},
        }
        health: Routes = dict.fromkeys(("GET /health", "GET /v1/health"), lambda _: {"status": "ok"})
        return health | {name: partial(self._ask_model, route) for name, route in counting.items()}

    def error(self, path: str, failure: Failure) -> Json:
        kind = failure.type or LLAMA_ERROR_TYPES.get(failure.status, "server_error")
        return {"error": {"code": failure.status, "message": failure.message, "type": kind} | failure.extra}

    def check_long_text(self, call: Call, tokens: int, window: int) -> None:
        raise Refusal(
            500, f"input ({tokens} tokens) is too large to process. increase the physical batch size"
        )

    def unknown_route(self, method: str, path: str) -> object:
        return Failure(404, "File Not Found")

    def admit(self, path: str, headers: Mapping[str, str]) -> None:
        self.check_ready()
        if path not in PUBLIC_PATHS:
            super().admit(path, headers)

    def check_ready(self) -> None:
        if not self.machine.is_loaded(self.machine.models[0]):
            self.machine.begin_load(self.machine.models[0])
            raise Refusal(503, "Loading model")

    async def choose_model(self, call: Call) -> str:
        return await self.model_for({**call.query, **call.body})

    async def model_for(self, params: Json) -> str:
        return self.machine.models[0]

    def no_vision(self) -> Refusal:
        return Refusal(500, "image input is not supported - hint: you may need to provide the mmproj")

    def check_fit(self, call: Call, window: int) -> None:
        if (tokens := call.input_tokens) >= window:
            message = f"request ({tokens} tokens) exceeds the available context size ({window} tokens)"
            raise Refusal(
                400, message, type="exceed_context_size_error", n_prompt_tokens=tokens, n_ctx=window
            )

    def list_models(self, params: Json) -> Json:
        model = self.machine.models[0]
        able = ["completion", "multimodal"] if self.machine.vision else ["completion"]
        # The real server has this imitation of Ollama's listing too.
        tags = [{"name": model, "model": model, "digest": "", "capabilities": able}]
        return {"models": tags, "object": "list", "data": [self.describe(model)]}

    def describe(self, model: str) -> Json:
        meta = {
            "n_ctx": self.window(model),
            "n_ctx_train": self.trained_window(model),
            "size": self.file_size(model),
        }
        entry = super().describe(model) | {"owned_by": "llamacpp"}
        return entry | {"meta": meta} if self.machine.is_loaded(model) else entry

    async def props(self, params: Json) -> Json:
        model = await self.model_for(params)
        return {
            "default_generation_settings": {"n_ctx": self.window(model)},
            "total_slots": self.slots,
            "model_alias": model,
            "model_path": f"models/{model}-{self.machine.weights}.gguf",
            "modalities": {"vision": self.machine.vision, "audio": False},
            "chat_template_caps": dict.fromkeys(
                ("supports_tools", "supports_tool_calls"), self.machine.tools
            ),
        }

    def _slots(self, model: str, params: Json) -> list[Json]:
        return [
            {"id": slot, "n_ctx": self.window(model), "is_processing": slot < self.machine.in_flight}
            for slot in range(self.slots or 0)
        ]

    async def _ask_model(self, route: ModelRoute, params: Json) -> object:
        return route(await self.model_for(params), params)


class LlamaRouter(LlamaServer):
    """Any request that names a model loads it, unless it says `?autoload=false`."""

    def routes(self) -> Routes:
        return super().routes() | {"POST /models/load": self._load, "POST /models/unload": self._unload}

    def check_ready(self) -> None:
        pass

    def unknown_model(self, model: str) -> Refusal:
        return Refusal(
            400, f"model '{model}' not found" if model else "model name is missing from the request"
        )

    async def model_for(self, params: Json) -> str:
        model = self.known(params.get("model", ""))
        if params.get("autoload") == "false" and not self.machine.is_loaded(model):
            raise Refusal(400, "model is not loaded")
        await self.machine.load(model)
        return model

    def list_models(self, params: Json) -> Json:
        architecture = {"input_modalities": ["text", "image"] if self.machine.vision else ["text"]}
        data = [
            self.describe(model) | {"status": {"value": self._status(model)}, "architecture": architecture}
            for model in self.machine.models
        ]
        return {"object": "list", "data": data}

    async def props(self, params: Json) -> Json:
        if "model" in params:
            return await super().props(params)
        return {"role": "router", "model_path": "none", "default_generation_settings": {"n_ctx": 0}}

    def _status(self, model: str) -> str:
        if model in self.machine.loading:
            return "loading"
        return "loaded" if self.machine.is_loaded(model) else "unloaded"

    def _load(self, params: Json) -> object:
        model = params.get("model", "")
        if model not in self.machine.models:
            return self.unknown_route("POST", "/models/load")
        if self._status(model) != "unloaded":
            raise Refusal(400, "model is already running")
        self.machine.begin_load(model)
        return {"success": True}

    def _unload(self, params: Json) -> Json:
        if not self.machine.is_loaded(params.get("model", "")):
            raise Refusal(400, "model is not running")
        self.machine.unload(params["model"])
        return {"success": True}


# vLLM's OpenAI-compatible server.

VLLM_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class VLLMWire(OpenAIWire):
    reasoning_key = "reasoning"


class VLLM(Generic):
    """The prompt and the output cap together must fit the window."""

    default_window = 4096
    chat_routes: ClassVar[ChatRoutes] = {"/v1/chat/completions": VLLMWire, "/v1/responses": VLLMResponsesWire}

    def routes(self) -> Routes:
        return {"GET /health": lambda _: Raw(""), "POST /tokenize": self._tokenize}

    def error(self, path: str, failure: Failure) -> Json:
        kind = failure.type or VLLM_ERROR_TYPES.get(failure.status, "Error")
        error = {"message": failure.message, "type": kind, "param": None, "code": failure.status}
        return {"error": error | failure.extra}

    def unknown_route(self, method: str, path: str) -> object:
        return Raw('{"detail":"Not Found"}', 404)

    async def choose_model(self, call: Call) -> str:
        return self.known(call.model)

    def no_vision(self) -> Refusal:
        return Refusal(400, "This model is not a multimodal model")

    def describe(self, model: str) -> Json:
        root = f"models/{model}-{self.machine.weights}"
        return super().describe(model) | {
            "owned_by": "vllm",
            "root": root,
            "max_model_len": self.window(model),
        }

    def _tokenize(self, params: Json) -> Json:
        model = self.known(params.get("model") or self.machine.models[0])
        count = count_tokens(params["prompt"]) if "prompt" in params else count_input(params)
        return {"count": count, "max_model_len": self.window(model), "tokens": [0] * count}
