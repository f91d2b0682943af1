"""Endpoints and models as settings: from a pipeline, the priority registry or LLM_* variables."""

import base64
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import convert
from msgspec.structs import replace

from forge.core.errors import Problem, UsageError
from forge.core.settings import Endpoint, KeyCommand, ModelSettings, Price, RuntimeSpec, Timeouts
from forge.core.text import looks_generated, spellings
from forge.core.values import digest
from forge.core.yaml12 import KeyPath, load_yaml
from forge.pipeline.document import Document, check_shape, read_text
from forge.pipeline.environment import Environment

_HEADER_VALUE = re.compile(r"[\x20-\x7e]*")
_CACHE_WRITE_SURCHARGE = 1.25
# What local servers' guides tell people to send as a key. Scrubbing these would garble messages.
_DUMMY_KEYS = {"ollama", "lm-studio", "lmstudio", "empty", "none", "local"}
_SHORTEST_KEY, _SHORTEST_OTHER_SECRET = 4, 8
_CREDENTIAL_NAME = re.compile("key|token|secret|pass|auth|cookie|^sig|^code$", re.IGNORECASE)
_USUAL_FILE = Path("config/llm-priority.json")
_FOR_MODELS = ("runtime", "model", "models", "priority", "tpm", "stream", "json_mode", "finish_reasons")


def is_app(keys: Any) -> bool:
    """The endpoint is the user's own app, for `uses: http`."""
    return isinstance(keys, dict) and keys.get("api") == "http"


def endpoint_from(id: str, keys: dict[str, Any], folder: Path, environment: Environment) -> Endpoint:
    """`keys` fit the pipeline schema's endpoint, and may add `api_key`. Its secrets go to `environment`."""
    if ("url" in keys) == ("runtime" in keys):
        raise UsageError("an endpoint has either 'url' or 'runtime'")
    if is_app(keys) and (unfit := [key for key in _FOR_MODELS if key in keys]):
        raise UsageError(f"an endpoint with 'api: http' serves no model, so it does not take '{unfit[0]}'")
    if "model" in keys and keys["model"] not in keys.get("models", [keys["model"]]):
        raise UsageError(f"its model '{keys['model']}' is not among its models")
    if "api_key_command" in keys and (rivals := keys.keys() & {"api_key_env", "runtime"}):
        raise UsageError(f"an endpoint has either 'api_key_command' or '{min(rivals)}'")
    plain = {key: value for key, value in keys.items() if key not in ("runtime", "timeout", "headers")}
    fields = {"url": "", "retries": _default_retries(environment), **plain, "id": id}
    endpoint = convert(fields, Endpoint, strict=False)  # 1e6 is a whole number too.
    endpoint = replace(endpoint, timeout=_timeouts(keys.get("timeout", {})))
    if "runtime" in keys:
        return _embedded(endpoint, convert(keys["runtime"], RuntimeSpec, strict=False), folder)
    headers = {name: value.strip() for name, value in keys.get("headers", {}).items()}
    api_key = _api_key(keys, environment)
    if not all(_HEADER_VALUE.fullmatch(value) for value in (*headers.values(), api_key or "")):
        raise UsageError("its key or a header holds a line break or a character that is not ASCII")
    url, query, login = _split_url(keys["url"])
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
    sent = [*headers.items(), *((name, value.rpartition(" ")[2]) for name, value in headers.items())]
    sent += [(name, value) for name, value in parse_qsl(query) if name != "api-version"]
    credentials = {api_key or "", login[1] or login[0] if login else ""}
    credentials |= {each for each in environment.secrets if each in f"{url} {query} {headers}"}
    environment.secrets |= credentials | {value for _, value in sent if len(value) >= _SHORTEST_OTHER_SECRET}
    credentials |= {value for name, value in sent if _CREDENTIAL_NAME.search(name)}
    endpoint = replace(endpoint, given_keys=spellings(set(filter(looks_generated, credentials))))
    if arguments := tuple(map(str, keys.get("api_key_command", ()))):
        api_key = f"<key {digest((id, arguments)).hex()}>"
        endpoint = replace(
            endpoint, key_command=KeyCommand(arguments, folder.absolute(), environment.variables)
        )
    return replace(endpoint, url=url, query=query, headers=tuple(headers.items()), api_key=api_key)


def secrets_among(variables: Iterable[tuple[str, str]]) -> set[str]:
    """Of the names and values that a program is given: those that look like keys, and URLs' passwords."""
    found = set()
    for name, value in variables:
        if _CREDENTIAL_NAME.search(name) or ("/" not in value and looks_generated(value)):
            found |= {each for each in (value, *value.split()) if len(each) >= _SHORTEST_OTHER_SECRET}
        if login := re.search(r"://[^/:@\s]*:([^/\s]+)@", value):
            found |= {login[1], unquote(login[1])}
    return found


def secrets_of(environment: Environment) -> tuple[str, ...]:
    real = {
        each for each in environment.secrets if len(each) >= _SHORTEST_KEY and each.lower() not in _DUMMY_KEYS
    }
    return spellings(real)


def _default_retries(environment: Environment) -> int:
    retries = environment.get("FORGE_LCDL_CHAT_HTTP_RETRIES") or "2"
    if not retries.isdecimal():
        raise UsageError(f"FORGE_LCDL_CHAT_HTTP_RETRIES must be a whole number, not {retries!r}")
    return int(retries)


def _timeouts(given: float | dict[str, float]) -> Timeouts:
    if isinstance(given, dict):
        return Timeouts(**given)
    # One figure is the whole allowance, so no shorter default may cut a slow reply off first.
    return Timeouts(min(given, Timeouts().connect), given, given, given)


def _embedded(endpoint: Endpoint, spec: RuntimeSpec, folder: Path) -> Endpoint:
    from forge.runtime import check_runtime

    if endpoint.model or endpoint.models:
        hint = f"Remove 'model' and 'models'; steps call it '{spec.model_name}'."
        raise UsageError(Problem("a runtime serves the one model that it names", hint=hint))
    if not spec.model.startswith("hf:"):
        spec = replace(spec, model=str((folder / Path(spec.model).expanduser()).absolute()))
    check_runtime(spec)
    return replace(endpoint, runtime=spec, model=spec.model_name, models=(spec.model_name,))


def _api_key(keys: dict[str, Any], environment: Environment) -> str | None:
    if "api_key_env" not in keys:
        return (keys.get("api_key") or "").strip() or None
    name = keys["api_key_env"]
    if key := environment.get(name):
        return key
    if re.fullmatch(r"[A-Z][A-Z0-9_]{0,40}|[a-z_]{1,40}", name):
        hint = "Set it, or put it in a .env beside the pipeline."
        raise UsageError(Problem(f"the variable {name}, which holds its key, is not set", hint=hint))
    raise UsageError("api_key_env is the name of a variable that is set, not the key itself")


def _split_url(text: str) -> tuple[str, str, tuple[str, str] | None]:
    """The URL proper, its query, and its user name and password."""
    problem = Problem("its url is not an http or https address", hint="For example: http://localhost:11434")
    try:
        parts = urlsplit(text.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise UsageError(problem)
        if " " in parts.hostname or not parts.hostname.encode("idna"):
            raise UsageError(problem)
    except ValueError:
        raise UsageError(problem) from None
    url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return url, parts.query, login


def model_from(keys: dict[str, Any]) -> ModelSettings:
    model = convert(
        {key: keys[key] for key in keys.keys() - {"price", "revision"}}, ModelSettings, strict=False
    )
    revision = str(keys["revision"]) if "revision" in keys else None
    return replace(model, revision=revision, price=_price(keys["price"]) if "price" in keys else None)


def _price(given: float | dict[str, Any]) -> Price:
    rates: dict[str, Any] = dict(given) if isinstance(given, dict) else {"input": given, "output": given}
    rates.pop("above", None)
    tiers = {int(tier["above"]): _price(tier) for tier in rates.get("tiers", ())}
    if len(tiers) < len(rates.pop("tiers", ())):
        raise UsageError("two tiers have the same 'above'")
    usual = {"cached_input": rates["input"], "cache_write": rates["input"] * _CACHE_WRITE_SURCHARGE}
    return Price(**usual | rates, tiers=tuple(sorted(tiers.items())))


def registry_file(given: Path | None, environment: Environment) -> Path:
    """Where a registry would be read from."""
    return given or Path(environment.get("FORGE_LCDL_LLM_PRIORITY_FILE") or _USUAL_FILE).expanduser()


def registry_endpoints(
    given: Path | None, environment: Environment, *, may_be_none: bool = False
) -> tuple[list[Endpoint], str]:
    """The endpoints, and where they came from."""
    if given is not None:
        return _from_file(given, environment), f"{given} (--registry)"
    if named := environment.get("FORGE_LCDL_LLM_PRIORITY_FILE"):
        return _from_file(Path(named).expanduser(), environment), f"{named} (FORGE_LCDL_LLM_PRIORITY_FILE)"
    if _USUAL_FILE.exists():
        return _from_file(_USUAL_FILE, environment), str(_USUAL_FILE)
    if url := environment.get("LLM_BASE_URL"):
        keys = {"url": url, "model": environment.get("LLM_MODEL"), "api_key": environment.get("LLM_API_KEY")}
        try:
            return [endpoint_from("env", _without_nulls(keys), Path(), environment)], "LLM_BASE_URL"
        except UsageError as error:
            raise UsageError(f"LLM_BASE_URL: {error}") from None
    if may_be_none:
        return [], "the console's Models page"
    hint = f"Add 'endpoints', pass --registry, write {_USUAL_FILE}, or set LLM_BASE_URL and LLM_MODEL."
    raise UsageError(Problem("there is no endpoint to ask", hint=hint))


def _from_file(path: Path, environment: Environment) -> list[Endpoint]:
    document = _parse(path)
    check_shape(document, "registry")
    document.raise_problems()
    profiles = document.data["profiles"]
    endpoints: list[Endpoint] = []
    # Ranks stand in for priorities, so that ties go by file order and do not form a pool.
    for rank, index in enumerate(
        sorted(range(len(profiles)), key=lambda at: profiles[at].get("priority", 0))
    ):
        profile = profiles[index]
        with document.at("profiles", index):
            if any(endpoint.id == profile["id"] for endpoint in endpoints):
                raise UsageError(f"the id '{profile['id']}' is given twice")
            if not profile["model"].strip():
                raise UsageError("its model is blank")
            endpoints.append(endpoint_from(profile["id"], _keys(profile, rank), path.parent, environment))
    document.raise_problems()
    return endpoints


def _parse(path: Path) -> Document:
    text = read_text(path)
    lines: dict[KeyPath, int] = {}
    try:
        data = json.loads(text, parse_constant=str)  # NaN is then refused where a number belongs.
    except json.JSONDecodeError as error:
        raise UsageError(Problem(f"not JSON: {error.msg}", str(path), error.lineno)) from None
    except RecursionError:
        raise UsageError(Problem("it is nested too deeply", str(path))) from None
    # JSON is YAML, whose loader knows lines and refuses a key given twice. It takes fewer characters.
    load_yaml(re.sub(r"\\.|[^\n -~]", " ", text), str(path), lines)
    return Document(str(path), data, lines)


def _keys(profile: dict[str, Any], rank: int) -> dict[str, Any]:
    json_mode = profile.get("json_mode")
    return _without_nulls(
        {
            "url": profile["base_url"],
            "model": profile["model"].strip(),
            "priority": rank,
            "api_key": profile.get("api_key"),
            "timeout": profile.get("timeout_sec"),
            "json_mode": {True: None, False: "none"}.get(json_mode, json_mode),  # type: ignore[arg-type]
            "finish_reasons": profile.get("finish_reasons"),
            "headers": {"ngrok-skip-browser-warning": "true"} if profile.get("ngrok_bypass") else None,
        }
    )


def _without_nulls(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}
