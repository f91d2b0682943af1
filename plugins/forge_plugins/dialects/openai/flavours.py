"""How each kind of OpenAI-style server differs from the others."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from msgspec import Struct, field

from forge import Effort, Request, Target
from forge.dialects import api_url, is_azure
from forge_plugins.dialects import prompting, schemas
from forge_plugins.dialects.learning import Refused, json_mode, setting_names
from forge_plugins.dialects.prompting import as_effort, as_tokens


def _effort(budget: int | Effort) -> dict[str, Any]:
    return {"reasoning_effort": as_effort(budget)}


def _openrouter(budget: int | Effort) -> dict[str, Any]:
    in_tokens = isinstance(budget, int) and budget > 0
    return {"reasoning": {"max_tokens": budget} if in_tokens else {"effort": as_effort(budget)}}


def _llama_server(budget: int | Effort) -> dict[str, Any]:
    tokens = as_tokens(budget)
    if not tokens:
        return {"chat_template_kwargs": {"enable_thinking": False}}
    template = {"enable_thinking": True, "reasoning_effort": as_effort(budget)}
    # The field was renamed, and each build ignores the name that it does not know.
    return {
        "chat_template_kwargs": template,
        "reasoning_budget_tokens": tokens,
        "thinking_budget_tokens": tokens,
    }


def _vllm(budget: int | Effort) -> dict[str, Any]:
    if not as_tokens(budget):
        return {"chat_template_kwargs": {"enable_thinking": False}}
    control = _effort(budget) if isinstance(budget, str) else {"thinking_token_budget": budget}
    return {"chat_template_kwargs": {"enable_thinking": True}, **control}


def _deepseek(budget: int | Effort) -> dict[str, Any]:
    if not as_tokens(budget):
        return {"thinking": {"type": "disabled"}}
    return {"thinking": {"type": "enabled"}, **_effort(budget)}


class Flavour(Struct, frozen=True):
    names: Mapping[str, str] = field(default_factory=setting_names)
    unsendable: Mapping[str, str] = {}
    reasoning: Callable[[int | Effort], dict[str, Any]] = _effort
    may_ignore_reasoning: bool = False
    shows_schema: bool = False
    """The server shows the schema to the model, and lets it call tools as well. Others only mask tokens."""
    strict_subset: bool = False
    always_sent: Mapping[str, Any] = {}


def _lacking(reason: str, *fields: str) -> dict[str, str]:
    return dict.fromkeys(fields, reason)


_OPENAI = Flavour(
    setting_names(max_tokens="max_completion_tokens"),
    _lacking("OpenAI's API has no such setting", "top_k", "repeat_penalty"),
    shows_schema=True,
    strict_subset=True,
)
_FOUNDRY = Flavour(
    unsendable=_lacking("Azure Foundry's API has no such setting", "top_k", "repeat_penalty"),
    may_ignore_reasoning=True,
)
_FOUNDRY_VERSION = "2024-05-01-preview"
_LLAMA_SERVER = Flavour(reasoning=_llama_server)
_GENERIC = Flavour(setting_names(repeat_penalty="repetition_penalty"), may_ignore_reasoning=True)
_FLAVOURS = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "gemini": Flavour(
        unsendable=_lacking("Gemini's chat route has no such setting", "top_k", "repeat_penalty")
    ),
    "openrouter": Flavour(
        setting_names(repeat_penalty="repetition_penalty"),
        reasoning=_openrouter,
        strict_subset=True,
        # Left alone, it drops the middle of a prompt that is too long for a small window.
        always_sent={"plugins": [{"id": "context-compression", "enabled": False}]},
    ),
    "deepseek": Flavour(reasoning=_deepseek),
    "mistral": Flavour(
        setting_names(seed="random_seed", repeat_penalty="repetition_penalty"), may_ignore_reasoning=True
    ),
    "lmstudio": Flavour(may_ignore_reasoning=True),
    "ollama": Flavour(
        unsendable=_lacking("Ollama ignores it on /v1; use 'api: ollama'", "top_k", "repeat_penalty")
    ),
    "llama-server": _LLAMA_SERVER,
    "llama-router": _LLAMA_SERVER,
    "vllm": Flavour(setting_names(repeat_penalty="repetition_penalty"), reasoning=_vllm),
}


def flavour_of(target: Target) -> Flavour:
    return _FOUNDRY if _is_foundry(target) else _FLAVOURS.get(target.server.kind, _GENERIC)


def _is_foundry(target: Target) -> bool:
    """Azure's `/models` routes, which serve other makers' models under an API of their own."""
    return target.server.kind == "azure" and api_url(target.endpoint, "").endswith("/models/")


def unsendable(flavour: Flavour, target: Target) -> Mapping[str, str]:
    """Each setting that cannot go to this model, and why."""
    taken = target.info.capabilities if target.info and target.server.kind == "openrouter" else None
    if not taken:
        return flavour.unsendable
    ignored = (each for each, name in flavour.names.items() if name not in taken and each != "max_tokens")
    return _lacking(f"OpenRouter ignores it for {target.model}", *ignored)


def url_of(target: Target, route: str = "chat/completions") -> str:
    endpoint = target.endpoint
    url = api_url(endpoint, route)
    if _is_foundry(target):
        return url if "api-version=" in endpoint.query else f"{url}?api-version={_FOUNDRY_VERSION}"
    # Azure's dated API has a route for each deployment, but one for all responses.
    if "api-version=20" in endpoint.query and is_azure(endpoint.url):
        if route == "responses":
            return f"{url.partition('/openai/')[0]}/openai/responses"
        return url.replace("/openai/v1/", f"/openai/deployments/{quote(target.model, safe='')}/")
    return url


def response_format(
    schema: dict[str, Any], request: Request, target: Target, refused: Refused
) -> tuple[dict[str, Any] | None, bool]:
    """The format to ask for, and whether it shows the model the whole schema."""
    flavour = flavour_of(target)
    if prompting.may_call_tools(request) and not flavour.shows_schema:
        return None, False  # A grammar would keep the model from calling any tool.
    if flavour.strict_subset and schema.get("type") != "object":
        return None, False
    mode = json_mode(request, target, refused)
    if mode != "schema":
        return {"type": "json_object"} if mode == "object" else None, False
    fitted = schemas.fit(schema, schemas.OPENAI_STRICT)
    if fitted and (flavour.strict_subset or fitted.schema == schema):
        described = {"name": "answer", "schema": fitted.schema, "strict": True}
        shown = flavour.shows_schema and not fitted.loosened
    else:
        described, shown = {"name": "answer", "schema": schema}, flavour.shows_schema
    return {"type": "json_schema", "json_schema": described}, shown
