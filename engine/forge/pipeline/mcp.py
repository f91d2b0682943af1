"""A pipeline's `mcp` section: the servers whose tools its steps may list."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from forge.core import limits
from forge.core.errors import UsageError, missing_extra
from forge.core.settings import McpServer
from forge.core.text import scrubbed
from forge.core.values import digest
from forge.pipeline.endpoints import endpoint_from, secrets_among, secrets_of
from forge.pipeline.environment import Environment


def server_from(name: str, keys: dict[str, Any], folder: Path, environment: Environment) -> McpServer:
    """`keys` fit the schema. Its secrets go to `environment`."""
    if ("command" in keys) == ("url" in keys):
        raise UsageError("an MCP server has either 'command' or 'url'")
    for key, needed in (("env", "command"), ("headers", "url")):
        if key in keys and needed not in keys:
            raise UsageError(f"'{key}' needs '{needed}'")
    if find_spec("mcp") is None:
        raise missing_extra("mcp", "an MCP server")
    plain: dict[str, Any] = {key: keys[key] for key in ("timeout", "max_concurrent") if key in keys}
    server = convert({"name": name, **plain}, McpServer, strict=False)
    if "url" in keys:
        given: dict[str, Any] = {key: keys[key] for key in ("url", "headers") if key in keys}
        endpoint = endpoint_from(name, given, folder, environment)  # For its checks and its secrets.
        server = replace(server, url=keys["url"].strip(), headers=endpoint.headers)
        shaping: list[Any] = [endpoint.url]
    else:
        command = tuple(map(str, keys["command"]))
        env = tuple(sorted((key, _as_text(value)) for key, value in keys.get("env", {}).items()))
        environment.secrets |= secrets_among([*env, *(("", part) for part in command if "://" in part)])
        server = replace(server, command=command, env=env, folder=str(folder.absolute()))
        # Neither a new key nor another install of the same program makes it another server.
        parts = [Path(command[0]).name, *command[1:], *(f"{key}={value}" for key, value in env)]
        shaping = [scrubbed(part, secrets_of(environment)) for part in parts]
        shaping += [_script(folder, part) for part in command]
    return replace(server, version=digest([*shaping, str(keys.get("revision", ""))]))


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _script(folder: Path, part: str) -> bytes:
    """A digest of the code that a part of the command names, if any. A data file may change as tools run."""
    path = folder / part
    is_script = path.suffix in (".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".sh") and os.path.isfile(path)
    return digest(path.read_bytes()) if is_script and path.stat().st_size <= limits.SMALL_FILE_BYTES else b""
