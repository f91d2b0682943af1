"""Compiles one step of the file into a node of the graph."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec import Struct

from forge.core import limits
from forge.core.errors import CallError, ErrorCode, Problem, SetupError, UsageError, suggest
from forge.core.settings import Route
from forge.core.steps import Names, Prepare, Step
from forge.core.values import checked_options
from forge.core.yaml12 import KeyPath
from forge.pipeline.asking import ASKING_KEYS, AskerBuilder, Keys
from forge.pipeline.scope import Scope, Use
from forge.pipeline.texts import FolderTexts
from forge.plugins import setting_up
from forge.steps.answers import AnswerSchema
from forge.steps.asker import ModelAsker
from forge.steps.context import Context
from forge.steps.external import AppEndpoint, StoredResults
from forge.steps.node import Node
from forge.steps.prompt import PromptStep, ReadStep, ValueStep
from forge.steps.reduce import ITEMS, ReduceStep
from forge.steps.vectors import EmbedStep, ModelEmbedder, ModelReranker
from forge.templating.compiler import Template
from forge.templating.values import NeedsSkippedStep, plain

Asking = ModelAsker | ModelEmbedder | ModelReranker

_OWN_KINDS = ("read", "value", "embed")
"""Keys that decide a step's kind."""
_FLOW_KEYS = ("when", "for_each", "samples", "min_ok")


class CompiledStep(Struct):
    node: Node
    kind: str
    uses: list[Use]
    askers: list[tuple[Asking, list[Route]]]
    schema: AnswerSchema | None
    """The schema of its value, where that is one fixed for all rows."""
    apps: tuple[str, ...] = ()
    """The endpoints with `api: http` that it calls."""
    revision: str | None = None
    """What its results are stored under."""
    has_table: bool = False


class StepCompiler:
    """Also the StepSetup that a plugin's step kind is given."""

    def __init__(self, name: str, given: dict[str, Any], scope: Scope) -> None:
        self._name = name
        self._given = given
        self._scope = scope
        self._path: KeyPath = ("steps", name)
        self._document = scope.config.document
        self._askers: list[tuple[Asking, list[Route]]] = []
        self._schema: AnswerSchema | None = None
        self._has_table = False
        self._apps: list[str] = []
        self._results: StoredResults | None = None
        self._taken: set[str] = set()
        """The step's keys that a plugin's step kind has a use for."""
        self._kind = next((key for key in _OWN_KINDS if key in given), given.get("uses", "prompt"))
        defaults = scope.config.section("defaults") if self._kind not in ("value", "read") else {}
        if self._kind != "prompt":
            defaults = {key: value for key, value in defaults.items() if key in ASKING_KEYS}
        self._keys = Keys().over(defaults, ("defaults",), scope).over(given, self._path, scope)

    def compile(self) -> CompiledStep:
        keys, scope = self._keys, self._scope
        for_each = keys.compiled("for_each", scope.expression, scope)
        scope.locals = frozenset(["item"] if "for_each" in keys else [])
        if self._kind == "value":
            self._refuse_keys_but("value", *_FLOW_KEYS)
            expression = keys.compiled("value", scope.expression, scope)
            action: Any = expression and ValueStep(expression)
        elif self._kind == "read":
            self._refuse_keys_but("read", *_FLOW_KEYS)
            path = keys.compiled("read", scope.value, scope)
            action = path and ReadStep(path, FolderTexts(scope.config))
        elif self._kind == "embed":
            action = self._embed_step()
        else:
            action = self._asking_step() if "uses" not in keys else self._plugin_step()
        if "min_ok" in self._given and "for_each" not in keys and "samples" not in keys:
            self._document.report(keys.paths["min_ok"], "it needs for_each or samples")
        when = keys.compiled("when", scope.condition, scope)
        samples, min_ok = keys.count("samples", scope, least=1), keys.count("min_ok", scope)
        if samples and samples > limits.FAN_OUT:
            self._document.report(keys.paths["samples"], f"the limit is {limits.FAN_OUT:,}")
        if samples and (min_ok or 0) > samples:
            self._document.report(keys.paths["min_ok"], f"it is more than the {samples} samples")
        node = Node(self._name, action, when, for_each, samples, min_ok)
        is_single = self._kind == "prompt" and not any(
            key in keys for key in ("for_each", "samples", "turns")
        )
        schema = self._schema if is_single else None
        revision = self._results.revision if self._results else None
        return CompiledStep(
            node,
            self._kind,
            scope.uses,
            self._askers,
            schema,
            tuple(self._apps),
            revision,
            has_table=self._has_table,
        )

    def _refuse_keys_but(self, *allowed: str) -> None:
        article = "an" if self._kind == "embed" else "a"
        for key in self._given.keys() - {*allowed, "hide"}:
            self._document.report((*self._path, key), f"{article} {self._kind} step does not take this key")

    def _embed_step(self) -> EmbedStep | None:
        self._refuse_keys_but("embed", "model", "dimensions", "when", "for_each", "min_ok")
        text = self._keys.compiled("embed", self._scope.template, self._scope)
        with self._document.at(*self._path):
            embedder = self.embedder()
            return EmbedStep(text, embedder) if text else None
        return None

    def _asking_step(self) -> PromptStep | ReduceStep | None:
        keys, scope, report = self._keys, self._scope, self._document.report
        if "reduce" not in keys:
            if "batch_size" in keys:
                report(keys.paths["batch_size"], "it needs 'reduce'")
            return self._prompt_step()
        items = keys.compiled("reduce", scope.expression, scope)
        outer, before = scope.locals, len(scope.uses)
        scope.locals |= {ITEMS}
        step = self._prompt_step()
        scope.locals = outer
        is_shown = any(ITEMS in use.compiled.own_names for use in scope.uses[before:] if use.shapes_request)
        if "turns" in keys:
            report(keys.paths["turns"], "it cannot go with 'reduce'")
        elif not is_shown and self._document.is_sound(*self._path):
            report(
                keys.paths["reduce"], f"the prompt does not use '{ITEMS}'", f"Add {{{{ {ITEMS} }}}} to it."
            )
        batch_size = keys.count("batch_size", scope, least=2)
        return ReduceStep(items, step, batch_size) if items else None

    def _prompt_step(self) -> PromptStep:
        keys, scope = self._keys, self._scope
        if "dimensions" in keys:
            self._document.report(keys.paths["dimensions"], "it needs 'embed'")
        if "with" in keys:
            self._document.report(keys.paths["with"], "it needs 'uses'")
        if "revision" in keys:
            hint = "A model's revision goes under 'models'."
            self._document.report(keys.paths["revision"], "it is for an http or python step", hint)
        if not any(key in keys for key in ("prompt", "prompt_file", "messages", "turns", "images")):
            hint = "Give it a prompt, prompt_file, messages, turns, value or uses."
            self._document.report(self._path, "this step does nothing", hint)
        images = keys.compiled("images", self._images, scope) or []
        prompt = self._template("prompt")
        if prompt is None and images and "messages" not in keys:
            prompt = scope.template("", self._path)
        messages = keys.compiled("messages", self._messages, scope) or []
        turns = keys.compiled("turns", scope.expression, scope)
        return PromptStep(
            self._asker(keys), self._template("system"), messages, prompt, turns, images, self.folder
        )

    def _template(self, key: str) -> Template | None:
        def from_file(name: str, path: KeyPath) -> Template:
            return scope.template_file(str(scope.constant(name, path)), path)

        keys, scope = self._keys, self._scope
        return keys.compiled(key, scope.template, scope) or keys.compiled(f"{key}_file", from_file, scope)

    def _messages(self, given: str | list[dict[str, str]], path: KeyPath) -> Any:
        if isinstance(given, str):
            return self._scope.expression(given, path)
        return [
            (each["role"], self._scope.template(each["content"], (*path, index, "content")))
            for index, each in enumerate(given)
        ]

    def _images(self, given: str | list[str], path: KeyPath) -> list[Callable[[Names], Any]]:
        return [self._scope.value(each, path) for each in ([given] if isinstance(given, str) else given)]

    def _asker(self, keys: Keys, pinned: bool = False) -> ModelAsker:
        builder = AskerBuilder(keys, self._name, self._scope, pinned)
        asker = builder.build()
        self._askers.append((asker, builder.routes))
        self._schema = builder.fixed_schema
        self._taken.update(ASKING_KEYS)
        return asker

    def _plugin_step(self) -> PluginStep | None:
        step = None
        with self._document.at(*self._path, "uses"):
            factory = self._scope.config.plugins.find("steps", self._kind, "step kind")
            with self._document.at(*self._path, "with"), setting_up(f"the step kind '{self._kind}'"):
                step = PluginStep(factory(self))
        if step is not None:
            taken = (*self._taken, *(["revision"] if self._results else ()))
            self._refuse_keys_but("uses", "with", *_FLOW_KEYS, *taken)
        return step

    @property
    def options(self) -> Mapping[str, Any]:
        options: dict[str, Any] = self._given.get("with", {})
        return options

    @property
    def keys(self) -> Mapping[str, Any]:
        return self._given

    @property
    def folder(self) -> Path:
        return self._scope.config.folder

    def options_as[T](self, kind: type[T]) -> T:
        return checked_options(self.options, kind)

    def template(self, source: str, *, percent_encode: bool = False) -> Callable[[Names], str]:
        compile = self._scope.url_template if percent_encode else self._scope.template
        return compile(source, (*self._path, "with"))

    def data(self, given: Any) -> Callable[[Names], Any]:
        return self._scope.tree(given, (*self._path, "with"))

    def expression(self, source: str, *, optional: bool = False) -> Callable[[Names], Any]:
        return self._scope.expression(source, (*self._path, "with"), optional=optional)

    def asker(
        self, *, pinned: bool = False, defaults: Mapping[str, Any] | None = None, **keys: Any
    ) -> ModelAsker:
        for key in keys.keys() - set(ASKING_KEYS):
            raise UsageError(Problem(f"unknown key '{key}'", hint=suggest(key, ASKING_KEYS, "keys")))
        base = self._keys
        if defaults is not None:
            base = Keys().over(dict(defaults), ("presets", self._kind), self._scope)
            base = base.over(self._given, self._path, self._scope)
        merged = base.over(keys, (*self._path, "with"), self._scope)
        merged.values = {key: value for key, value in merged.values.items() if value is not None}
        return self._asker(merged, pinned)

    def embedder(self, *, model: str | None = None, dimensions: int | None = None) -> ModelEmbedder:
        keys = self._own_keys(model=model, dimensions=dimensions)
        embedder = ModelEmbedder(self._pinned_route(keys), keys.count("dimensions", self._scope, least=1))
        self._askers.append((embedder, [embedder.route]))
        self._taken.update(("model", "dimensions"))
        return embedder

    def reranker(self, *, model: str) -> ModelReranker:
        reranker = ModelReranker(self._pinned_route(self._own_keys(model=model)))
        self._askers.append((reranker, [reranker.route]))
        return reranker

    def _own_keys(self, **over: Any) -> Keys:
        """Without the pipeline's defaults, whose model is one that writes."""
        given = {key: value for key, value in over.items() if value is not None}
        return (
            Keys().over(self._given, self._path, self._scope).over(given, (*self._path, "with"), self._scope)
        )

    def _pinned_route(self, keys: Keys) -> Route:
        if "model" not in keys:
            hint = "Neither 'defaults' nor an endpoint chooses a model that embeds."
            raise UsageError(Problem("it needs its own 'model'", hint=hint))
        builder = AskerBuilder(keys, self._name, self._scope, pinned=True)
        return keys.compiled("model", builder.named, self._scope) or Route(pinned=True)

    def table[T](self, source: str | Mapping[str, Any], value: str, prepare: Prepare[T]) -> Callable[[], T]:
        self._has_table = True
        return self._scope.table(source, value, prepare, (*self._path, "with"))

    def app(self, endpoint: str) -> AppEndpoint:
        config = self._scope.config
        name = str(self._scope.constant(endpoint, (*self._path, "with")))
        known = [each.id for each in config.settings.apps]
        if name not in known and not config.is_offline and self._document.is_sound("endpoints"):
            hint = suggest(name, known, "such endpoints")
            raise UsageError(Problem(f"'{name}' is not an endpoint with 'api: http'", hint=hint))
        self._apps.append(name)
        return AppEndpoint(name)

    def results(self) -> StoredResults:
        if self._results is None:
            revision = self._keys.compiled("revision", self._revision, self._scope)
            self._results = StoredResults(self._kind, revision)
        return self._results

    def _revision(self, given: str | float, path: KeyPath) -> str:
        config, written = self._scope.config, self._scope.constant(given, path)
        text = "" if written is None else str(written)
        if text not in config.revisions and not config.is_offline:
            config.revisions[text] = config.environment.expand(text, path, self._document)
        if not (revision := config.revisions.get(text, text)).strip():
            raise UsageError(Problem("it is empty", hint="Remove it, and no result is reused."))
        return revision

    def module(self, name: str) -> ModuleType:
        return self._scope.config.plugins.module(name)


class PluginStep(Struct):
    """Makes a plugin's step safe to run: its crash, or a value that is not JSON, fails only the row."""

    step: Step

    async def __call__(self, context: Context) -> Any:
        try:
            return plain(await self.step(context))
        except CallError, NeedsSkippedStep, SetupError:
            raise
        except (Exception, SystemExit) as error:
            raise CallError(ErrorCode.STEP, f"{type(error).__name__}: {error}") from error
