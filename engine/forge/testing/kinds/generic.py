"""A plain OpenAI-compatible server and the models that it holds. Other kinds override what differs."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from forge.testing.responses import ResponsesWire
from forge.testing.script import Answer, Call, Failure, Json, Usage, count_tokens
from forge.testing.wires import OpenAIWire, Wire


@dataclass(kw_only=True, eq=False)
class Machine:
    """Where an option is None, the kind of server gives its usual value."""

    models: Sequence[str] = ("fake",)
    api_key: str | None = None
    window: int | Mapping[str, int] | None = None  # tokens, for all models or by model
    slots: int | None = None  # requests beyond these queue
    rate_limit: int | None = None  # requests beyond this many in flight get a 429
    vision: bool = True
    thinking: bool = True
    tools: bool = True
    weights: str = "v1"  # what digests and file sizes are made from
    loaded: Sequence[str] | None = None  # by default, as many of `models` as fit
    load_time: float = 0
    max_loaded: int | None = None  # loading one more evicts the oldest
    listing: bool = True
    dimensions: int = 64  # the numbers in a vector, unless the request says

    in_flight: int = field(default=0, init=False)  # chat requests being answered or waiting for a slot
    loads: list[str] = field(default_factory=list, init=False)  # each load, in order
    loading: dict[str, asyncio.Task[None]] = field(default_factory=dict, init=False, repr=False)
    loaded_windows: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def is_loaded(self, model: str) -> bool:
        return model in self.in_memory()

    def in_memory(self) -> list[str]:
        return list(self.models[: self.max_loaded] if self.loaded is None else self.loaded)

    def unload(self, model: str) -> None:
        self.loaded = [name for name in self.in_memory() if name != model]
        self.loaded_windows.pop(model, None)

    def begin_load(self, model: str, window: int | None = None) -> asyncio.Task[None]:
        if model not in self.loading:
            self.unload(model)
            self.loads.append(model)
            self.loading[model] = asyncio.create_task(self._load(model, window))
        return self.loading[model]

    async def load(self, model: str, window: int | None = None) -> None:
        """Wait until the model is in memory. The load goes on if the client leaves."""
        if not self.is_loaded(model) or window != self.loaded_windows.get(model):
            await asyncio.shield(self.begin_load(model, window))

    async def _load(self, model: str, window: int | None) -> None:
        try:
            await asyncio.sleep(self.load_time)
        finally:
            del self.loading[model]
        while self.max_loaded and len(self.in_memory()) >= self.max_loaded:
            self.unload(self.in_memory()[0])
        self.loaded = [*self.in_memory(), model]
        if window:
            self.loaded_windows[model] = window


# Takes the query and the JSON body as one dict. Gives JSON, a Failure or a Raw, or an awaitable of one.
Route = Callable[[Json], object]
Routes = dict[str, Route]
ChatRoutes = Mapping[str, type[Wire]]


class Refusal(Exception):
    """The server turns a request down before the script sees it."""

    def __init__(
        self, status: int, message: str, *, code: str | None = None, type: str | None = None, **extra: object
    ) -> None:
        self.failure = Failure(status, message, code=code, type=type, extra=extra)


class Generic:
    """Answers to any model name, under that name, and takes any parameter."""

    default_window: int | None = None
    default_slots: int | None = None
    key_headers: tuple[str, ...] = ("Authorization",)
    chat_routes: ClassVar[ChatRoutes] = {"/v1/chat/completions": OpenAIWire, "/v1/responses": ResponsesWire}
    vector_routes: ClassVar[Mapping[str, str]] = {"/v1/embeddings": "openai", "/v1/rerank": "openai"}
    takes_dimensions = True

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def listings(self) -> Routes:
        """The routes that `listing=False` turns off."""
        return {"GET /v1/models": self.list_models}

    def routes(self) -> Routes:
        return {}

    def wire(self, path: str) -> type[Wire] | None:
        return self.chat_routes.get(path)

    def error(self, path: str, failure: Failure) -> Json:
        return (self.wire(path) or OpenAIWire).error(failure)

    def unknown_route(self, method: str, path: str) -> object:
        return Failure(404, f"Invalid URL ({method} {path})")

    def admit(self, path: str, headers: Mapping[str, str]) -> None:
        """Refuse a request of any route, such as one with the wrong key."""
        given = next((headers[name] for name in self.key_headers if name in headers), "")
        given = given.removeprefix("Bearer ")
        if self.machine.api_key not in (None, given):
            raise Refusal(401, f"Incorrect API key provided: {given}", code="invalid_api_key")

    def requested_model(self, path: str, body: Json) -> str:
        return str(body.get("model", ""))

    async def prepare(self, call: Call) -> str:
        """Do all that comes before the first token, and name the model that answers."""
        model = await self.choose_model(call)
        self.check_parameters(call)
        if call.has_images:
            self.check_vision()
        if window := self.window(model):
            self.check_fit(call, window)
        return model

    async def choose_model(self, call: Call) -> str:
        return call.model

    def check_parameters(self, call: Call) -> None:
        pass

    def check_vision(self) -> None:
        if not self.machine.vision:
            raise self.no_vision()

    def no_vision(self) -> Refusal:
        return Refusal(400, "Invalid content type. image_url is only supported by certain models.")

    def check_fit(self, call: Call, window: int) -> None:
        if (needed := call.input_tokens + (call.max_tokens or 0)) > window:
            message = f"This model's maximum context length is {window} tokens, but you requested {needed}."
            raise Refusal(400, message, code="context_length_exceeded")

    def check_long_text(self, call: Call, tokens: int, window: int) -> None:
        """For a text to embed or rerank that is longer than the window."""
        message = f"This model's maximum context length is {window} tokens, but you requested {tokens}."
        raise Refusal(400, message)

    def complete(self, call: Call, model: str, answer: Answer) -> Answer:
        """Fill in what the script left to the server."""
        written = [answer.reasoning, answer.text, *(tool.arguments_text for tool in answer.tool_calls)]
        output = count_tokens(" ".join(written))
        read = min(call.input_tokens, self.window(model) or call.input_tokens)
        if answer.finish_reason == "length" and call.api == "responses":
            output = call.max_tokens or output  # On some servers, only the count shows the cut.
        usage = answer.usage or Usage(read, min(output, max(call.max_tokens or 0, 0) or output))
        return replace(answer, usage=usage, model=answer.model or self.name_in_reply(call, model))

    def name_in_reply(self, call: Call, model: str) -> str:
        return model

    def list_models(self, params: Json) -> Json:
        return {"object": "list", "data": [self.describe(model) for model in self.machine.models]}

    def describe(self, model: str) -> Json:
        return {"id": model, "object": "model", "created": 1_700_000_000, "owned_by": "fake"}

    def known(self, model: str) -> str:
        if model not in self.machine.models:
            raise self.unknown_model(model)
        return model

    def unknown_model(self, model: str) -> Refusal:
        return Refusal(404, f"The model `{model}` does not exist.", code="model_not_found")

    def window(self, model: str) -> int | None:
        return self.machine.loaded_windows.get(model) or self.configured_window(model)

    def configured_window(self, model: str) -> int | None:
        given = self.machine.window
        return (given.get(model) if isinstance(given, Mapping) else given) or self.default_window

    def trained_window(self, model: str) -> int:
        """Above the live window, so that a client which reads the wrong one is caught."""
        return max(131_072, 2 * (self.configured_window(model) or 0))

    @property
    def slots(self) -> int | None:
        return self.machine.slots or self.default_slots

    def digest(self, model: str) -> str:
        return hashlib.sha256(f"{model} {self.machine.weights}".encode()).hexdigest()

    def file_size(self, model: str) -> int:
        return int(self.digest(model)[:8], 16)
