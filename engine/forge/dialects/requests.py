"""Building a request: where a server's routes are, how it wants its key, and what there is to send."""

from functools import lru_cache
from urllib.parse import urlsplit

from forge.core.chat import Request
from forge.core.settings import Endpoint

_PASTED_ROUTES = ("/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")
_BASE_PATHS = {"openrouter.ai": "/api/v1", "api.groq.com": "/openai/v1", "api.fireworks.ai": "/inference/v1"}
_AZURE_HOSTS = (".azure.com", ".azure.us", ".azure.cn", ".azure-api.net")
# A virtual machine, or an endpoint of one model, has neither Azure OpenAI's routes nor its key header.
_OTHER_AZURE_HOSTS = (".cloudapp.", ".ml.azure.", ".models.ai.azure.")


def api_url(endpoint: Endpoint, path: str) -> str:
    """The URL of a versioned route, such as `models`. A base with a path of its own is kept as it is."""
    return f"{_api_base(endpoint.url)}/{path.lstrip('/')}"


def anthropic_url(endpoint: Endpoint, path: str) -> str:
    """As `api_url`, for Anthropic's routes, which are under `/v1` whatever comes before."""
    return native_url(endpoint, f"v1/{path.lstrip('/')}")


def native_url(endpoint: Endpoint, path: str) -> str:
    """The URL of a route beside `/v1`, such as `api/chat` or `props`."""
    return f"{_without_route(endpoint.url).removesuffix('/v1')}/{path.lstrip('/')}"


def key_headers(endpoint: Endpoint, api: str) -> dict[str, str]:
    key = endpoint.api_key
    headers = {"anthropic-version": "2023-06-01"} if api == "anthropic" else {}
    if not key:
        return headers
    on_azure = is_azure(endpoint.url)
    # A program gives Azure's Entra tokens. Its v1 routes take a plain key as a bearer token too.
    is_entra = on_azure and endpoint.key_command is not None
    if is_entra or not (on_azure or api == "anthropic"):
        headers["Authorization"] = f"Bearer {key}"
    else:
        headers["x-api-key" if api == "anthropic" else "api-key"] = key
    return headers


def fields_set(request: Request) -> set[str]:
    """What the request asks of a server beyond its messages, so that a dialect can refuse what it lacks."""
    fields = set(request.__struct_fields__) - {
        "messages",
        "optional",
        "shared_prefix",
        "is_conversation",
        "is_last_turn",
        "extras",
    }
    given = {name for name in fields if getattr(request, name) not in (None, (), {})}
    if any(message.documents for message in request.messages):
        given.add("documents")
    return given.union(request.extras or ())


@lru_cache(maxsize=256)
def is_azure(url: str) -> bool:
    parts = urlsplit(url)
    host = parts.hostname or ""
    hosted = host.endswith(_AZURE_HOSTS) and not any(part in host for part in _OTHER_AZURE_HOSTS)
    return hosted or "/openai/deployments/" in parts.path


def _without_route(url: str) -> str:
    if url.endswith(_PASTED_ROUTES):
        return next(url.removesuffix(route) for route in _PASTED_ROUTES if url.endswith(route))
    return url


@lru_cache(maxsize=256)
def _api_base(url: str) -> str:
    if url.endswith("/chat/completions"):
        return _without_route(url)
    base = _without_route(url)
    parts = urlsplit(base)
    if is_azure(base) and parts.path in ("", "/openai"):
        return f"{base.removesuffix('/openai')}/openai/v1"
    if parts.hostname == "generativelanguage.googleapis.com" and parts.path in ("", "/v1beta"):
        return f"{base.removesuffix('/v1beta')}/v1beta/openai"
    if parts.hostname in _BASE_PATHS and not parts.path:
        return base + _BASE_PATHS[parts.hostname]
    if is_azure(base) and parts.path == "/models":  # Foundry's route for other makers' models.
        return base
    versioned = any(part[:1] == "v" and part[1:2].isdigit() for part in parts.path.split("/"))
    return base if versioned or "/deployments/" in parts.path else f"{base}/v1"
