"""From a step's keys, its preset and the defaults to the asker that makes its calls."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from msgspec import ValidationError, convert, json
from msgspec.structs import replace

from forge.core.chat import Request, ToolSpec
from forge.core.errors import CallError, ErrorCode, Problem, UsageError, suggest
from forge.core.settings import Route
from forge.core.steps import Names
from forge.core.yaml12 import KeyPath
from forge.pipeline.config import check_served, load_file
from forge.pipeline.scope import Scope
from forge.steps.answers import AnswerSchema
from forge.steps.asker import ModelAsker
from forge.steps.mcp import McpChoice
from forge.steps.tools import FunctionTool, Tool, defined_tools

SAMPLING_KEYS = (
    *("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "repeat_penalty"),
    *("max_tokens", "stop", "seed", "reasoning_budget", "extra_body"),
)
ASKING_KEYS = (
    *SAMPLING_KEYS,
    *(
        "model",
        "complexity",
        "preset",
        "schema",
        "ensure",
        "repairs",
        "allow_truncated",
        "tools",
        "max_turns",
        "logprobs",
    ),
)
"""For any step that asks a model. `run_tools` and `allow_refusal` are for a prompt alone."""
RIVAL_KEYS = (("prompt", "prompt_file", "turns"), ("system", "system_file"), ("model", "complexity"))
_REPLY_COUNTS = ("n", "best_of", "n_cmpl", "num_return_sequences", "candidate_count", "candidateCount")


def check_one_reply(extra_body: Mapping[str, Any] | None) -> None:
    for key in _REPLY_COUNTS:
        if extra_body and extra_body.get(key) not in (None, 1):
            hint = "For several answers, give a step 'samples', or make several calls."
            raise UsageError(Problem(f"'{key}' pays for several replies, but only one is kept", hint=hint))


def optional_fields(from_preset: Iterable[str]) -> tuple[str, ...]:
    """Those that may be left out where a server refuses them. Without the rest, a reply is another reply."""
    return tuple(key for key in from_preset if key not in ("max_tokens", "stop", "extra_body"))


class Keys:
    """A step's keys, each with the place where it was set."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.paths: dict[str, KeyPath] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __getitem__(self, key: str) -> tuple[Any, KeyPath]:
        return self.values[key], self.paths[key]

    def over(self, layer: dict[str, Any], path: KeyPath, scope: Scope) -> Keys:
        """These keys, beaten by the layer's preset, which the layer's own keys beat."""
        merged = Keys()
        beaten = {key for rivals in RIVAL_KEYS if layer.keys() & set(rivals) for key in rivals}
        for key, value in self.values.items():
            if key not in beaten and not ("preset" in layer and self.paths[key][0] == "presets"):
                merged.values[key], merged.paths[key] = value, self.paths[key]
        if "preset" in layer:
            with scope.config.document.at(*path, "preset"):
                name, presets = str(scope.constant(layer["preset"], (*path, "preset"))), scope.config.presets
                if name not in presets and scope.config.document.is_sound("presets"):
                    raise UsageError(
                        Problem(f"unknown preset '{name}'", hint=suggest(name, presets, "presets"))
                    )
                merged._set(presets.get(name, {}), ("presets", name))
        for rivals in RIVAL_KEYS:
            if len(both := [key for key in rivals if key in layer]) > 1:
                scope.config.document.report(
                    (*path, both[1]), f"'{both[0]}' is given too", "Keep one of them."
                )
        merged._set(layer, path)
        return merged

    def _set(self, layer: dict[str, Any], path: KeyPath) -> None:
        self.values |= layer
        self.paths |= {key: (*path, key) for key in layer}

    def compiled[T](self, key: str, compile: Callable[[Any, KeyPath], T], scope: Scope) -> T | None:
        """None if the key is absent or has a problem, which is then reported."""
        if key in self:
            with scope.config.document.at(*self.paths[key]):
                return compile(*self[key])
        return None

    def count(self, key: str, scope: Scope, least: int = 0) -> int | None:
        def whole_number(given: Any, path: KeyPath) -> int:
            value = scope.constant(given, path)
            if not str(value).isdecimal() or int(value) < least:
                raise UsageError(f"must be a whole number from {least}, not {value!r}")
            return int(value)

        return self.compiled(key, whole_number, scope)


class AskerBuilder:
    def __init__(self, keys: Keys, step: str, scope: Scope, pinned: bool = False) -> None:
        self._keys = keys
        self._pinned = pinned
        self._step = step
        self._scope = scope
        self.routes: list[Route] = []
        """Every route that the asker may take."""
        self.fixed_schema: AnswerSchema | None = None
        self._mcp: list[McpChoice] = []

    def build(self) -> ModelAsker:
        keys, scope = self._keys, self._scope
        offered = self._offered()
        tools: dict[str, Tool] = {} if offered else keys.compiled("tools", self._tools, scope) or {}
        repairs = keys.count("repairs", scope)
        return ModelAsker(
            request=replace(self._request(), tools=tuple(tool.spec for tool in tools.values())),
            route=self._route(),
            schema=keys.compiled("schema", self._schema, scope),
            ensure=keys.compiled("ensure", lambda text, path: scope.condition(text, path, self._step), scope),
            repairs=2 if repairs is None else repairs,
            allow_truncated=keys.values.get("allow_truncated", False),
            tools=tools,
            max_turns=keys.count("max_turns", scope, least=1) or 10,
            allow_refusal=keys.values.get("allow_refusal", False),
            offered=offered,
            mcp=self._mcp,
        )

    def _offered(self) -> Callable[[Names], tuple[ToolSpec, ...]] | None:
        keys, document = self._keys, self._scope.config.document
        if keys.values.get("run_tools", True):
            return None
        if "tools" not in keys:
            if keys.paths["run_tools"][0] == "steps":
                document.report(keys.paths["run_tools"], "it needs 'tools'")
            return None
        for key in ("schema", "turns"):
            if key in keys:
                message = f"the value is one reply's text and calls, so the step cannot have '{key}'"
                document.report(keys.paths["run_tools"], message)
        self.fixed_schema = AnswerSchema({"properties": {"text": {}, "calls": {}}})
        return keys.compiled("tools", self._definitions, self._scope) or (lambda names: ())

    def _definitions(self, given: str | list[str], path: KeyPath) -> Callable[[Names], tuple[ToolSpec, ...]]:
        scope, before = self._scope, len(self._scope.uses)
        if isinstance(given, list):
            fixed = tuple(tool.spec for tool in self._tools(given, path).values())
            return lambda names: fixed
        fill = scope.value(given, path)
        if scope.names_since(before) - scope.constants.keys():
            return lambda names: defined_tools(fill(names))
        fixed = defined_tools(fill(scope.constants))
        return lambda names: fixed

    def _request(self) -> Request:
        def checked(given: Any, path: KeyPath) -> Any:
            key, value = str(path[-1]), self._scope.constant(given, path)
            value = [value] if key == "stop" and isinstance(value, str) else value
            try:
                request = convert({"messages": (), key: value}, Request, strict=False)
            except ValidationError:
                raise UsageError(f"{value!r} is not a value that it can take") from None
            check_one_reply(request.extra_body)
            return getattr(request, key)

        keys = self._keys
        fields: dict[str, Any] = {key: keys.compiled(key, checked, self._scope) for key in SAMPLING_KEYS}
        fields = {key: value for key, value in fields.items() if value is not None}
        optional = optional_fields(key for key in fields if keys.paths[key][0] == "presets")
        return Request((), optional=optional, logprobs=keys.values.get("logprobs") or None, **fields)

    def _route(self) -> Callable[[Names], Route]:
        if by_complexity := self._keys.compiled("complexity", self._routed, self._scope):
            return by_complexity
        route: Route = self._keys.compiled("model", self.named, self._scope) or Route(pinned=self._pinned)
        if "model" not in self._keys and "complexity" not in self._keys:
            with self._scope.config.document.at("steps", self._step):
                self._check_endpoints_choose()
        self.routes = [route]
        return lambda names: route

    def named(self, given: str, path: KeyPath) -> Route:
        config, before = self._scope.config, len(self._scope.uses)
        model = str(self._scope.constant(given, path))
        check_served(model, config)
        is_compared = not self._scope.names_since(before).isdisjoint(config.section("matrix"))
        return Route(model, pinned=self._pinned or is_compared)

    def _routed(self, given: str, path: KeyPath) -> Callable[[Names], Route]:
        level_of, config = self._scope.template(given, path), self._scope.config
        pinned = self._pinned or not level_of.names.isdisjoint(config.section("matrix"))
        routes = {level: Route(model, pinned) for level, model in config.section("routes").items()}
        if "routes" not in config.document.data:
            raise UsageError(Problem("there are no routes", hint="Add routes: {low: MODEL, high: MODEL}."))
        self.routes = list(routes.values())

        def route(names: Names) -> Route:
            if (level := level_of(names)) not in routes:
                message = (
                    f"the complexity '{level[:60]}' is not in routes. {suggest(level[:60], routes, 'routes')}"
                )
                raise CallError(ErrorCode.TEMPLATE, message)
            return routes[level]

        if not level_of.names and config.document.is_sound("routes"):
            self.routes = [route({})]
        return route

    def _check_endpoints_choose(self) -> None:
        config = self._scope.config
        endpoints = [each for each in config.settings.endpoints if each.model]
        hint = "Give the step, or 'defaults', a model."
        if not endpoints and config.document.is_sound("endpoints") and config.document.is_sound("defaults"):
            raise UsageError(Problem("it names no model, and no endpoint has a 'model'", hint=hint))
        for one in endpoints:
            for other in endpoints:
                if one.priority == other.priority and one.model != other.model:
                    message = f"it names no model, and '{one.id}' and '{other.id}' tie with different ones"
                    raise UsageError(Problem(message, hint=f"{hint} Or give the endpoints priorities."))

    def _schema(self, given: Any, path: KeyPath) -> Callable[[Names], AnswerSchema]:
        scope = self._scope
        given = scope.constant(given, path)
        if isinstance(given, str):
            given = load_file(given, scope.config)
        before = len(scope.uses)
        fill = scope.tree(given, path)

        @lru_cache(256)
        def compiled(text: bytes) -> AnswerSchema:
            try:
                return AnswerSchema(json.decode(text))
            except ValueError as error:
                raise CallError(ErrorCode.TEMPLATE, f"bad JSON Schema: {error}") from None

        if scope.names_since(before) - scope.constants.keys():
            return lambda names: compiled(json.encode(fill(names)))
        fixed = self.fixed_schema = compiled(json.encode(fill(scope.constants)))
        return lambda names: fixed

    def _tools(self, names: str | list[str], path: KeyPath) -> dict[str, Tool]:
        if isinstance(names, str):
            hint = "List the names of plugins' tools, or set run_tools: false on a prompt step."
            raise UsageError(Problem("tools that a template defines cannot be run", hint=hint))
        config, tools = self._scope.config, dict[str, Tool]()
        for name in names:
            server, dot, tool = name.partition(".")
            if not dot:
                tools[name] = FunctionTool(name, config.plugins.find("tools", name, "tool"))
            elif server in config.settings.mcp:
                self._mcp.append(McpChoice(config.settings.mcp[server], tool))
            elif config.document.is_sound("mcp"):
                hint = suggest(server, config.settings.mcp, "servers")
                raise UsageError(Problem(f"the tool '{name}' names no server under 'mcp'", hint=hint))
        return tools
