"""The hosted services, which refuse parameters and schemas that they do not take."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar

from forge.testing.kinds.generic import ChatRoutes, Generic, Machine, Refusal, Routes
from forge.testing.prompt_cache import PromptCache
from forge.testing.responses import ResponsesWire
from forge.testing.script import Answer, Call, Failure, Json, count_input, prompt_text
from forge.testing.wires import AnthropicWire, OpenAIWire, Wire

# OpenAI's own API, and Azure's form of it.

FOREIGN_PARAMETERS = {
    "chat_template_kwargs",
    "min_p",
    "reasoning_budget_tokens",
    "repeat_penalty",
    "repetition_penalty",
    "thinking_token_budget",
    "top_k",
}
CHAT_PARAMETERS = {
    "messages",
    "max_tokens",
    "max_completion_tokens",
    "response_format",
    "reasoning_effort",
    "seed",
    "stop",
}
NEUTRAL_SAMPLING = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
DEPLOYMENT_PATH = re.compile(r"/openai/deployments/([^/]+)/chat/completions")


class OpenAI(Generic):
    """Models named like `o3` or `gpt-5` are reasoning models. From `gpt-5.4` on, each has its own rules."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._cache = PromptCache()

    def complete(self, call: Call, model: str, answer: Answer) -> Answer:
        completed = super().complete(call, model, answer)
        if answer.usage or _gpt_version(model) < (5, 6):
            return completed
        is_explicit = (call.body.get("prompt_cache_options") or {}).get("mode") == "explicit"
        return self._cache.billed(call, completed, marks_the_end=not is_explicit)

    async def choose_model(self, call: Call) -> str:
        return self.known(call.model)

    def check_parameters(self, call: Call) -> None:
        body = call.body
        reasons = re.match(r"o\d|gpt-[5-9]", call.model)
        if found := body.keys() & (
            FOREIGN_PARAMETERS if reasons else FOREIGN_PARAMETERS | {"reasoning_effort"}
        ):
            raise Refusal(400, f"Unrecognized request argument supplied: {min(found)}")
        if call.api == "responses" and (found := body.keys() & CHAT_PARAMETERS):
            raise Refusal(400, f"Unknown parameter: '{min(found)}'.", code="unknown_parameter")
        if "prompt_cache_options" in body and _gpt_version(call.model) < (5, 6):
            raise Refusal(400, "prompt_cache_options is not supported on this model")
        if "stream_options" in body and not call.streamed:
            message = "The 'stream_options' parameter is only allowed when 'stream' is enabled."
            raise Refusal(400, message, param="stream_options")
        if isinstance(body.get("stop"), list) and len(body["stop"]) > 4:
            message = "Invalid 'stop': array too long. Expected an array with maximum length 4."
            raise Refusal(400, message, code="array_above_max_length", param="stop")
        if reasons:
            _check_reasoning_model(call)
            _check_effort(call)
        _check_response_format(body)


def _check_reasoning_model(call: Call) -> None:
    refused = [name for name, neutral in NEUTRAL_SAMPLING.items() if call.body.get(name, neutral) != neutral]
    if call.body.get("stop") and call.model.startswith(("o3", "o4-mini")):
        refused.append("stop")
    if "max_tokens" in call.body:
        refused.insert(0, "max_tokens")
    if refused:
        advice = " Use 'max_completion_tokens' instead." if refused[0] == "max_tokens" else ""
        message = f"Unsupported parameter: '{refused[0]}' is not supported with this model.{advice}"
        raise Refusal(400, message, code="unsupported_parameter", param=refused[0])


def _gpt_version(model: str) -> Version:
    found = re.match(r"gpt-(\d)(?:\.(\d+))?", model)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def _check_effort(call: Call) -> None:
    version = _gpt_version(call.model)
    effort = call.body.get("reasoning_effort") or (call.body.get("reasoning") or {}).get("effort")
    if "astra" in call.model and effort in ("none", "minimal"):
        message = f"Unsupported value: '{effort}' is not supported. Supported values are: 'low', 'medium'."
        raise Refusal(400, message, param="reasoning_effort" if call.api == "openai" else "reasoning.effort")
    reasons = (effort or ("medium" if version >= (5, 6) else "none")) != "none"
    if call.api == "openai" and call.body.get("tools") and version >= (5, 4) and reasons:
        message = (
            f"Function tools with reasoning_effort are not supported for {call.model} in "
            "/v1/chat/completions. Use /v1/responses or set reasoning_effort to 'none'."
        )
        raise Refusal(400, message, param="reasoning_effort")


def _check_response_format(body: Json) -> None:
    wanted = body.get("response_format") or {}
    if flat := (body.get("text") or {}).get("format"):
        wanted = {"type": flat["type"], "json_schema": flat}
    if wanted.get("type") == "json_object" and "json" not in prompt_text(body).lower():
        message = "'messages' must contain the word 'json' to use 'response_format' of type 'json_object'."
        raise Refusal(400, message, param="messages")
    if wanted.get("type") == "json_schema" and (
        problem := _strict_schema_problem(wanted.get("json_schema", {}))
    ):
        raise Refusal(400, f"Invalid schema for response_format: {problem}", param="response_format")


def _strict_schema_problem(given: Json) -> str | None:
    schema = given.get("schema", {})
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", given.get("name", "")):
        return "'name' must be 1 to 64 letters, digits, underscores or dashes."
    if schema.get("type") != "object":
        return "schema must be a JSON Schema of 'type: \"object\"'."
    if given.get("strict"):
        return _schema_problem(schema, {"allOf", "oneOf", "not", "if"}, all_required=True)
    return None


class AzureWire(OpenAIWire):
    """Adds the content filter's chunks: one with no choices, and one with no delta."""

    def content(self) -> Iterator[str]:
        blank = {"id": "", "object": "", "model": ""}
        verdict: Json = {"index": 0, "finish_reason": None, "content_filter_results": {}}
        yield self.chunk(**blank, choices=[], prompt_filter_results=[{"prompt_index": 0}])
        yield from super().content()
        yield self.chunk(**blank, choices=[verdict])


class Azure(OpenAI):
    """`models` are the deployments. No listing shows them."""

    key_headers = ("api-key",)

    def listings(self) -> Routes:
        return {}

    def wire(self, path: str) -> type[Wire] | None:
        if path in ("/openai/v1/responses", "/openai/responses"):
            return ResponsesWire
        return AzureWire if path == "/openai/v1/chat/completions" or DEPLOYMENT_PATH.fullmatch(path) else None

    def unknown_route(self, method: str, path: str) -> object:
        return Failure(404, "Resource not found", code="404")

    def requested_model(self, path: str, body: Json) -> str:
        deployment = DEPLOYMENT_PATH.fullmatch(path)
        return deployment[1] if deployment else super().requested_model(path, body)

    async def choose_model(self, call: Call) -> str:
        if DEPLOYMENT_PATH.fullmatch(call.path) and "api-version" not in call.query:
            raise Refusal(404, "Resource not found", code="404")
        return self.known(call.model)

    def unknown_model(self, model: str) -> Refusal:
        return Refusal(404, "The API deployment for this resource does not exist.", code="DeploymentNotFound")


# Anthropic's API. A model's name, such as `claude-opus-4-7`, decides which parameters it takes.

PARAMETERS = {
    *("model", "messages", "system", "max_tokens", "stream", "stop_sequences", "metadata", "service_tier"),
    *("temperature", "top_p", "top_k", "tools", "tool_choice", "thinking", "output_config", "cache_control"),
}
SCHEMA_BOUNDS = {
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "maxItems",
}
MAX_OUTPUT = 64_000
Version = tuple[int, int]


class Anthropic(Generic):
    default_window = 200_000
    key_headers = ("x-api-key", "Authorization")
    chat_routes: ClassVar[ChatRoutes] = {"/v1/messages": AnthropicWire}

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._cache = PromptCache()

    def complete(self, call: Call, model: str, answer: Answer) -> Answer:
        completed = super().complete(call, model, answer)
        return completed if answer.usage else self._cache.billed(call, completed)

    def routes(self) -> Routes:
        return {"POST /v1/messages/count_tokens": self.count}

    def error(self, path: str, failure: Failure) -> Json:
        return AnthropicWire.error(failure)

    def admit(self, path: str, headers: Mapping[str, str]) -> None:
        super().admit(path, headers)
        if path.startswith("/v1/") and "anthropic-version" not in headers:
            raise Refusal(400, "anthropic-version: header is required")

    async def choose_model(self, call: Call) -> str:
        return self.known(call.model)

    def unknown_model(self, model: str) -> Refusal:
        return Refusal(404, f"model: {model}")

    def check_parameters(self, call: Call) -> None:
        if "fable" in call.model and call.body.get("thinking") == {"type": "disabled"}:
            raise Refusal(400, '"thinking.type.disabled" is not supported for this model.')
        for check in _shape_problems, _sampling_problems, _thinking_problems:
            if problem := next(check(call.body, _version(call.model)), None):
                raise Refusal(400, problem)

    def check_fit(self, call: Call, window: int) -> None:
        if call.input_tokens > window:
            raise Refusal(400, f"prompt is too long: {call.input_tokens} tokens > {window} maximum")

    def count(self, params: Json) -> Json:
        self.known(params.get("model", ""))
        if found := params.keys() & {
            "max_tokens",
            "stream",
            "temperature",
            "top_p",
            "top_k",
            "stop_sequences",
        }:
            raise Refusal(400, f"{min(found)}: Extra inputs are not permitted")
        return {"input_tokens": count_input(params)}

    def list_models(self, params: Json) -> Json:
        models = list(self.machine.models)
        start = models.index(self.known(params["after_id"])) + 1 if "after_id" in params else 0
        page = models[start : start + int(params.get("limit", 20))]
        return {
            "data": [self.describe(model) for model in page],
            "has_more": start + len(page) < len(models),
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
        }

    def describe(self, model: str) -> Json:
        modes = {
            mode: {"supported": mode in _thinking_modes(_version(model))} for mode in ("enabled", "adaptive")
        }
        modes["disabled"] = {"supported": "fable" not in model}
        return {
            "id": model,
            "type": "model",
            "display_name": model,
            "created_at": "2025-01-01T00:00:00Z",
            "max_input_tokens": self.window(model),
            "max_tokens": MAX_OUTPUT,
            "capabilities": {
                "image_input": {"supported": self.machine.vision},
                "structured_outputs": {"supported": True},
                "effort": modes["adaptive"],
                "thinking": {"supported": True, "types": modes},
            },
        }


def _version(model: str) -> Version:
    found = re.search(r"^claude\D*(\d)(?:-(\d)\b)?", model)
    return (int(found[1]), int(found[2] or 0)) if found else (4, 5)


def _thinking_modes(version: Version) -> set[str]:
    if version == (4, 6):
        return {"disabled", "enabled", "adaptive"}
    return {"disabled", "enabled" if version < (4, 6) else "adaptive"}


def _shape_problems(body: Json, version: Version) -> Iterator[str]:
    yield from (f"{name}: Extra inputs are not permitted" for name in sorted(body.keys() - PARAMETERS))
    yield from (f"{name}: Field required" for name in ("max_tokens", "messages") if not body.get(name))
    if body["max_tokens"] > MAX_OUTPUT:
        yield f"max_tokens: {body['max_tokens']} > {MAX_OUTPUT}, the maximum allowed number of output tokens"
    for message in body["messages"]:
        if message["role"] not in ("user", "assistant"):
            yield f'messages: Unexpected role "{message["role"]}".'
        blocks = message["content"] if isinstance(message["content"], list) else []
        if any(block["type"] == "thinking" and not block.get("signature") for block in blocks):
            yield "messages: Invalid `signature` in `thinking` block"
    if version >= (4, 6) and body["messages"][-1]["role"] == "assistant":
        yield "This model does not support assistant message prefill."
    schema = body.get("output_config", {}).get("format", {}).get("schema", {})
    if problem := _schema_problem(schema, SCHEMA_BOUNDS):
        yield f"output_config.format.schema: {problem}"


def _sampling_problems(body: Json, version: Version) -> Iterator[str]:
    given = body.keys() & {"temperature", "top_p", "top_k"}
    if given and version >= (4, 7):
        yield f"`{min(given)}` is deprecated for this model."
    if given >= {"temperature", "top_p"} and version >= (4, 0):
        yield "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
    if not 0 <= body.get("temperature", 1) <= 1:
        yield "temperature: range: 0..1"


def _thinking_problems(body: Json, version: Version) -> Iterator[str]:
    thinking = body.get("thinking", {"type": "disabled"})
    if thinking["type"] not in _thinking_modes(version):
        yield f'"thinking.type.{thinking["type"]}" is not supported for this model.'
    if thinking["type"] != "enabled":
        return
    if not 1024 <= thinking.get("budget_tokens", 0) < body["max_tokens"]:
        yield "`thinking.budget_tokens` must be at least 1024 and less than `max_tokens`."
    if body.get("temperature", 1) != 1:
        yield "`temperature` may only be set to 1 when thinking is enabled."
    if "top_k" in body:
        yield "`top_k` must be unset when thinking is enabled."
    if body.get("top_p", 1) < 0.95:
        yield "`top_p` must be greater than or equal to 0.95 or unset when thinking is enabled."
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        yield "Thinking may not be enabled when tool_choice forces tool use."


# Finds what hosted services look at before they accept a JSON schema.


def _subschemas(schema: object) -> Iterator[Json]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in "properties", "$defs", "definitions":
            yield from _subschemas(list(schema.get(key, {}).values()))
        for key in "items", "prefixItems", "anyOf", "oneOf", "allOf":
            yield from _subschemas(schema.get(key))


def _schema_problem(schema: Json, refused: set[str], *, all_required: bool = False) -> str | None:
    for part in _subschemas(schema):
        if found := refused & part.keys():
            return f"'{min(found)}' is not permitted."
        is_object = part.get("type") == "object" or "properties" in part
        if is_object and part.get("additionalProperties") is not False:
            return "'additionalProperties' is required to be supplied and to be false."
        if all_required and (missing := part.get("properties", {}).keys() - part.get("required", ())):
            return f"'required' must include every key in properties. Missing '{min(missing)}'."
    return None
