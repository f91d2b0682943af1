"""Endpoints on their way to workers that call them. No key goes along: each node supplies its own."""

from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from forge.core.errors import Problem, UsageError
from forge.core.settings import Endpoint, Settings
from forge.pipeline.config import Config
from forge.pipeline.document import Document
from forge.pipeline.endpoints import endpoint_from, secrets_among, secrets_of
from forge.pipeline.environment import Environment

_MAY_HOLD_KEYS = ("url", "headers", "api_key_env", "api_key_command")
_FROM_THE_NODE = ("url", "query", "headers", "api_key", "given_keys", "key_command")


class KeylessEndpoint(Struct, frozen=True):
    endpoint: Endpoint
    """With its URL scrubbed, and none of the other fields that may hold a key."""
    written: dict[str, Any]
    """What gives those fields, with its variables not filled in."""

    @classmethod
    def of(cls, endpoint: Endpoint, config: Config) -> Self:
        if endpoint.runtime is not None:
            hint = "Leave the flag out: --ray alone starts a server on each node."
            raise _refusal(endpoint, "is a runtime, whose servers only the driver can reach", hint)
        written, url = _as_written(endpoint, config), config.settings.scrub(endpoint.url)
        has_login = len(endpoint.headers) > len(written.get("headers", ())) or "@" in written["url"]
        if url == endpoint.url and not (endpoint.query or has_login):
            written["url"] = url  # So that the nodes need only the variables that hold keys.
        if _holds_key(written, endpoint):
            hint = "Put the key in a variable on each node, and name that in api_key_env or as ${NAME}."
            raise _refusal(endpoint, "has a key written in a file, and keys are not sent to workers", hint)
        blank = Endpoint(endpoint.id, url)
        return cls(replace(endpoint, **{name: getattr(blank, name) for name in _FROM_THE_NODE}), written)

    def with_keys(self, folder: Path, environment: Environment) -> Endpoint:
        document = Document("", {}, {})
        keys = environment.expand(self.written, ("endpoints",), document)
        document.raise_problems()
        own = endpoint_from(self.endpoint.id, keys, folder, environment)
        if Settings((), secrets=secrets_of(environment)).scrub(own.url) != self.endpoint.url:
            raise UsageError("its url is not the one that the driver has")
        return replace(self.endpoint, **{name: getattr(own, name) for name in _FROM_THE_NODE})


def _as_written(endpoint: Endpoint, config: Config) -> dict[str, Any]:
    if keys := config.written_endpoints.get(endpoint.id):
        return {key: keys[key] for key in _MAY_HOLD_KEYS if key in keys}
    if config.endpoints_from == "LLM_BASE_URL":
        return {"url": "${LLM_BASE_URL}"} | ({"api_key_env": "LLM_API_KEY"} if endpoint.api_key else {})
    url = f"{endpoint.url}?{endpoint.query}".removesuffix("?")
    keys = {"url": url, "headers": dict(endpoint.headers)}
    # A registry may give a word such as `ollama`, which is no secret.
    return keys | {"api_key": config.settings.scrub(endpoint.api_key)} if endpoint.api_key else keys


def _holds_key(written: dict[str, Any], endpoint: Endpoint) -> bool:
    url = written["url"]
    values = [*written.get("headers", {}).items(), *parse_qsl(urlsplit(url).query), ("", url.split("?")[0])]
    return (
        written.get("api_key", endpoint.api_key) != endpoint.api_key
        or any(key in repr(written) for key in endpoint.given_keys)
        or bool(secrets_among((name, value) for name, value in values if "${" not in value))
    )


def _refusal(endpoint: Endpoint, cause: str, hint: str) -> UsageError:
    return UsageError(Problem(f"--worker-calls: the endpoint '{endpoint.id}' {cause}", hint=hint))


class KeylessSettings(Struct, frozen=True):
    endpoints: list[KeylessEndpoint]
    apps: list[KeylessEndpoint]
    rest: Settings

    @classmethod
    def of(cls, config: Config) -> Self:
        """Raises UsageError for an endpoint that workers cannot call."""
        settings = config.settings
        return cls(
            [KeylessEndpoint.of(each, config) for each in settings.endpoints],
            [KeylessEndpoint.of(each, config) for each in settings.apps],
            Settings((), settings.models, settings.max_outage),
        )

    def with_keys(self, folder: Path) -> Settings:
        """From this node's environment. Raises UsageError."""
        environment = Environment(folder)

        def completed(keyless: KeylessEndpoint) -> Endpoint:
            try:
                return keyless.with_keys(folder, environment)
            except UsageError as error:
                raise UsageError(f"endpoint '{keyless.endpoint.id}': {error.problems[0].message}") from None

        endpoints, apps = tuple(map(completed, self.endpoints)), tuple(map(completed, self.apps))
        return replace(self.rest, endpoints=endpoints, apps=apps, secrets=secrets_of(environment))
