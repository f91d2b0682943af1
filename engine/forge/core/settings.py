"""Endpoints and models: the snapshot of settings that each call reads."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from forge.core.chat import Usage
from forge.core.text import looks_generated, scrubbed, spellings

JsonMode = Literal["schema", "object", "none"]
DEFAULT = "default"
"""The name of each built-in stage."""


class Timeouts(Struct, frozen=True):
    """Seconds. The clock starts at send; `first_token` and `idle` apply to streamed calls."""

    connect: float = 10
    first_token: float = 600
    idle: float = 600
    """As long as `first_token`, since a model may also reason in silence between two parts of its reply."""
    total: float = 1800


class RuntimeSpec(Struct, frozen=True):
    """A llama.cpp server that forge starts itself."""

    model: str
    """An absolute path to a GGUF file, or `hf:owner/repo[/file.gguf]`."""
    ctx_size: int | None = None
    """The window of each slot."""
    gpu_layers: int | None = None
    slots: int | None = None

    @property
    def model_name(self) -> str:
        return Path(self.model).name.removesuffix(".gguf")


class KeyCommand:
    """A program that prints an endpoint's key, and the keys that it has lately printed."""

    def __init__(self, arguments: tuple[str, ...], folder: Path, variables: Mapping[str, str]) -> None:
        self.arguments = arguments
        self.folder = folder
        self.variables = variables
        self.secrets: tuple[str, ...] = ()
        self.keys: tuple[str, ...] = ()
        self._printed: list[str] = []

    def note(self, key: str) -> None:
        """Calls under way may still hold the keys before it."""
        self._printed = [*(each for each in self._printed[-2:] if each != key), key]
        self.secrets = spellings(set(self._printed))
        self.keys = spellings(set(filter(looks_generated, self._printed)))


class Endpoint(Struct, frozen=True, cache_hash=True):
    id: str
    url: str
    """As the user wrote it, less any query, user name, password and final slash."""
    api: str | None = None
    model: str | None = None
    models: tuple[str, ...] | None = None
    priority: float = 0
    api_key: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    query: str = ""
    """The URL's query, which goes with every request."""
    max_concurrent: int | None = None
    rpm: float | None = None
    tpm: float | None = None
    timeout: Timeouts = Timeouts()
    retries: int = 2
    stream: bool = True
    json_mode: JsonMode | None = None
    runtime: RuntimeSpec | None = None
    given_keys: tuple[str, ...] = ()
    key_command: KeyCommand | None = None
    """With one, `api_key` is a placeholder. The HTTP client puts the key in its place in each header."""
    finish_reasons: bool = True
    """The server says why each reply ended, so one without a reason was broken off."""

    @property
    def keys(self) -> tuple[str, ...]:
        """Those of its secrets that no model writes by chance, so that replies too can be cleared of them."""
        return self.given_keys if self.key_command is None else self.key_command.keys + self.given_keys

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc or "embedded"

    @property
    def is_local(self) -> bool:
        """It is on this machine."""
        host = urlsplit(self.url).hostname or "localhost"
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost" or host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    @property
    def root(self) -> str:
        """Where a server's native routes start: the URL without `/v1`."""
        return self.url.removesuffix("/v1")

    def __repr__(self) -> str:
        return f"Endpoint({self.id!r}, {self.url!r})"  # Never the key or the headers.


class Price(Struct, frozen=True):
    """Dollars per million tokens."""

    input: float
    output: float
    cached_input: float
    cache_write: float
    tiers: tuple[tuple[int, Price], ...] = ()
    """The price of a whole call that has more than so many input tokens, shortest first."""

    def of(self, usage: Usage) -> float:
        """The cost of one call. A sum of several calls' usage would reach a tier that none of them did."""
        if self.tiers:
            return self.tier(usage.input_tokens).of(usage)
        plain = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        return (
            plain * self.input
            + usage.cached_tokens * self.cached_input
            + usage.cache_write_tokens * self.cache_write
            + usage.output_tokens * self.output
        ) / 1e6

    def tier(self, input_tokens: int) -> Price:
        """The price of a call of that size, with no tiers."""
        reached = (tier for above, tier in reversed(self.tiers) if input_tokens > above)
        return next(reached, replace(self, tiers=()))

    def most(self, input_tokens: int, output_tokens: int) -> float:
        """The most that a call of up to this size can cost."""
        dearest_input = max(self.input, self.cached_input, self.cache_write)
        own = (input_tokens * dearest_input + output_tokens * self.output) / 1e6
        reached = (tier for above, tier in self.tiers if input_tokens > above)
        return max([own, *(tier.most(input_tokens, output_tokens) for tier in reached)])

    def times(self, share: float) -> Price:
        return Price(
            self.input * share,
            self.output * share,
            self.cached_input * share,
            self.cache_write * share,
            tuple((above, tier.times(share)) for above, tier in self.tiers),
        )


class ModelSettings(Struct, frozen=True):
    fallback: tuple[str, ...] = ()
    on_overflow: tuple[str, ...] = ()
    context_window: int | None = None
    max_concurrent: int | None = None
    tokenizer: str | None = None
    price: Price | None = None
    revision: str | None = None
    transcript_guard: bool = False


_UNDECLARED = ModelSettings()


class McpServer(Struct, frozen=True):
    """A server of tools: a command to start, or an address."""

    name: str
    version: bytes = b""
    """Changes with what the server is, but not with its keys. A change retires its stored results."""
    command: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    folder: str = ""
    url: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    timeout: float = 60
    max_concurrent: int = 8

    def __repr__(self) -> str:
        return f"McpServer({self.name!r})"  # The rest may hold keys.


class Settings(Struct, frozen=True):
    endpoints: tuple[Endpoint, ...]
    models: dict[str, ModelSettings] = {}
    max_outage: float = 120
    secrets: tuple[str, ...] = ()
    """Values that must appear in nothing that forge writes, longest first."""
    apps: tuple[Endpoint, ...] = ()
    """The endpoints with `api: http`, kept apart so that none is ever asked for a model."""
    mcp: dict[str, McpServer] = {}

    def model(self, name: str) -> ModelSettings:
        return self.models.get(name, _UNDECLARED)

    def current_secrets(self) -> tuple[str, ...]:
        """With the keys that programs have printed."""
        commands = (each.key_command for each in (*self.endpoints, *self.apps))
        return (*(secret for each in commands if each for secret in each.secrets), *self.secrets)

    def scrub(self, text: str) -> str:
        return scrubbed(text, self.current_secrets())


class Ceilings(Struct, frozen=True):
    """A pipeline's `budget`."""

    usd: float | None = None
    tokens: int | None = None
    calls: int | None = None


class StageChoice(Struct, frozen=True):
    uses: str = DEFAULT
    options: Mapping[str, Any] = {}
    builtin_options: Mapping[str, Any] = {}
    """What the built-in keeps when a plugin wraps it."""
    file: str | None = None
    line: int | None = None


class Route(Struct, frozen=True, cache_hash=True):
    """Whom a call asks."""

    model: str | None = None
    """None asks each endpoint's own model."""
    pinned: bool = False
    """No other model may answer."""
