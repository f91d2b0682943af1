"""What is known of a server, and what passes to and from it."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from forge.core.chat import Message
from forge.core.settings import Endpoint, ModelSettings


class ModelInfo(Struct, frozen=True):
    """A model as its server describes it. None means that the server does not say."""

    id: str
    aliases: tuple[str, ...] = ()
    """Other names that the server takes or reports for it."""
    loaded: bool | None = None
    window: int | None = None
    """Tokens that one request may use as the model is loaded now."""
    max_window: int | None = None
    """Tokens that the model could be loaded with."""
    max_output: int | None = None
    vision: bool | None = None
    slots: int | None = None
    weights: str | None = None
    """What identifies the weights, such as a digest. It must not change when the server restarts."""
    capabilities: frozenset[str] | None = None
    """Among others `tools`, `thinking`, `adaptive-thinking`, `always-thinks` and `structured-outputs`."""


class ServerInfo(Struct, frozen=True):
    kind: str = "generic"
    """`lmstudio`, `ollama`, `llama-server`, `llama-router`, `vllm`, `openai`, `azure`, `anthropic`..."""
    api: str = "openai"
    """The dialect to use when the endpoint names none."""
    models: tuple[ModelInfo, ...] | None = None
    """None when the server has no listing."""
    listing_is_complete: bool = False
    """A model that is not listed is not there, even if the server would answer to its name."""
    loads_on_demand: bool = False
    """Asking for one model may push another out of memory."""
    unlisted: str | None = None
    """A pattern for names that it passes on to another server, and so need not list."""

    def find(self, name: str) -> ModelInfo | None:
        models = self.models or ()
        exact = next((model for model in models if model.id == name), None)
        found = exact or next((model for model in models if name in model.aliases), None)
        if found is None and self.unlisted and re.search(self.unlisted, name):
            return ModelInfo(name)
        return found


class Target(Struct, frozen=True):
    """One model on one endpoint, with all that is known of both."""

    endpoint: Endpoint
    model: str
    settings: ModelSettings
    server: ServerInfo
    info: ModelInfo | None
    hint: Hashable = None
    """While a reply is read: the `hint` of the HttpRequest that it answers."""

    @property
    def api(self) -> str:
        return self.endpoint.api or self.server.api


class HttpRequest(Struct, frozen=True):
    """A POST that a dialect built. The engine adds the endpoint's own headers and query."""

    url: str
    headers: Mapping[str, str]
    body: dict[str, Any]
    streamed: bool
    messages: tuple[Message, ...] = ()
    """As the model sees them, if the dialect may add words. Token counts and `forge plan` use them."""
    hint: Hashable = None
    """What the dialect's translator needs to know of this request."""


class HttpResponse(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    """Names match in any letter case."""
    body: bytes


class Http(Protocol):
    """The run's HTTP client, for stages that ask a server something."""

    async def fetch(
        self,
        endpoint: Endpoint,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        timeout: float = 10,
    ) -> HttpResponse:
        """GET `url`, or POST `json` to it, with the endpoint's own headers, query and proxy.

        `headers` carries the key, since its header differs by server. Redirects are not followed.
        Raises CallError (TRANSPORT, TIMEOUT, or SERVER past 4 MB), but not for an HTTP status.
        """
