"""Finding plugins, and what they offer."""

import importlib
import inspect
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pluggy

from forge.core import hookspecs
from forge.core.errors import ForgeError, Problem, SetupError, UsageError, suggest

BUILTIN = "builtin"
HOOKS = [name for name in vars(hookspecs) if name.startswith("forge_")]
KINDS = [name.removeprefix("forge_") for name in HOOKS]


class Offer(NamedTuple):
    plugin: str
    name: str
    thing: Any


Offers = dict[str, list[Offer]]
"""By kind."""


@contextmanager
def setting_up(what: str) -> Iterator[None]:
    """Report a crash in a plugin's own code as that plugin's."""
    try:
        yield
    except ForgeError:
        raise
    except (Exception, SystemExit) as error:
        raise SetupError(f"{what} failed to set up: {type(error).__name__}: {error}") from error


class Plugins:
    """One run's plugins.

    The built-ins and the listed plugins are loaded at once. Other installed plugins are loaded only
    when a name is not found among those, so that installing one changes no run.
    """

    def __init__(
        self, listed: Iterable[str] = (), folder: Path = Path(), files: Mapping[str, Path] | None = None
    ) -> None:
        self._folder = folder
        self.files = dict(files or {})
        """Where each file is that the pipeline has named: code, prompts, schemas and `files`."""
        self._installed = _installed(_import_folders())
        self._modules: dict[Path, ModuleType] = {}
        self._listed = list(dict.fromkeys([BUILTIN, *listed]))
        self._offers = {name: self._load(name) for name in self._listed}
        self.broken: dict[str, str] = {}
        """Why each installed plugin that was not listed could not be loaded."""

    def find(self, kind: str, name: str, noun: str) -> Any:
        """What is offered as `name`. A listed plugin's offer beats a built-in one."""
        offers = [each for each in self.listed(kind) if each.name == name]
        offers = [each for each in offers if each.plugin != BUILTIN] or offers
        offers = offers or [each for each in self.everything(kind) if each.name == name]
        if not offers:
            hint = self.hint(name, (each.name for each in self.everything(kind)))
            raise UsageError(Problem(f"no plugin offers the {noun} '{name}'", hint=hint))
        if len(offers) > 1:
            rivals = " and ".join(each.plugin for each in offers)
            hint = "List only the one that you mean under 'plugins'."
            raise UsageError(Problem(f"{rivals} both offer the {noun} '{name}'", hint=hint))
        return offers[0].thing

    def hint(self, name: str, known: Iterable[str], noun: str = "names") -> str:
        """For a name that nothing offers, perhaps because its plugin is broken."""
        return " ".join([suggest(name, known, noun), *(f"({cause})" for cause in self.broken.values())])

    def builtin(self, kind: str, name: str) -> Any:
        return {each.name: each.thing for each in self._offers[BUILTIN][kind]}.get(name)

    def listed(self, kind: str) -> list[Offer]:
        return [offer for plugin in self._listed for offer in self._offers[plugin][kind]]

    def everything(self, kind: str) -> list[Offer]:
        for name in sorted(self._installed.keys() - self._offers.keys() - self.broken.keys()):
            try:
                self._offers[name] = self._load(name)
            except ForgeError as error:
                self.broken[name] = str(error)
        return [offer for offers in self._offers.values() for offer in offers[kind]]

    def observers(self, kind: str, *arguments: object) -> dict[str, hookspecs.Observer]:
        """New ones, from the listed plugins' `observers` or `tracers`."""
        observers = {}
        for offer in self.listed(kind):
            with setting_up(f"the observer {offer.name}"):
                observer = observers[f"{offer.name} ({offer.plugin})"] = offer.thing(*arguments)
                if inspect.iscoroutinefunction(observer) or inspect.iscoroutinefunction(observer.__call__):
                    raise TypeError("an observer is a plain function; start a task from it for async work")
        return observers

    def origin(self, plugin: str) -> str:
        """The distribution and version that a plugin comes from."""
        point = self._installed.get(plugin)
        return f"{point.dist.name} {point.dist.version}" if point and point.dist else "local file"

    def locate(self, name: str) -> Path:
        return self.files.setdefault(name, self._folder / name)

    def module(self, name: str) -> ModuleType:
        """A `.py` file beside the pipeline, imported once, or else an installed module."""
        if not name.endswith(".py"):
            with setting_up(f"the module {name}"):
                return importlib.import_module(name)
        path = self.locate(name).resolve()
        if path not in self._modules:
            from forge.modules import helper_files, load_module

            if not os.path.isfile(path):
                raise UsageError(Problem(f"{name} does not exist", hint=f"Looked for {path}."))
            with setting_up(name):
                self._modules[path] = load_module(path)
                for file in helper_files(path):
                    self.files.setdefault(str(Path(name).parent / file.relative_to(path.parent)), file)
        return self._modules[path]

    def _load(self, name: str) -> Offers:
        if not name.endswith(".py") and name not in self._installed:
            hint = f"{suggest(name, self._installed, 'installed plugins')} A local file ends in .py."
            raise UsageError(Problem(f"the plugin '{name}' is not installed", hint=hint))
        with setting_up(f"the plugin {name}"):
            plugin = self.module(name) if name.endswith(".py") else self._installed[name].load()
            return _builtin_offers(plugin) if name == BUILTIN else _offers_of(name, plugin)


def _import_folders() -> object:
    """Differs once a package has been installed or removed."""
    return tuple(
        [
            (folder, os.stat(folder).st_mtime_ns)
            for folder in map(os.path.abspath, sys.path)
            if os.path.exists(folder)
        ]
    )


@lru_cache(1)  # A client loads a task for each call, and this search would be half of the work.
def _installed(folders: object) -> dict[str, EntryPoint]:
    """By name, or as NAME@DISTRIBUTION where two chose the same name, so that neither hides the other."""
    points = entry_points(group="forge")
    uses = Counter(point.name for point in points)

    def name_of(point: EntryPoint) -> str:
        if uses[point.name] == 1 or point.value == "forge_plugins" or point.dist is None:
            return point.name
        return f"{point.name}@{point.dist.name}"

    return {name_of(point): point for point in points}


@cache
def _builtin_offers(plugin: ModuleType) -> Offers:
    """They hold no state, so runs can share them."""
    return _offers_of(BUILTIN, plugin)


def _offers_of(name: str, plugin: object) -> Offers:
    """Every hook is called now, so that a plugin is either whole or broken."""
    manager = pluggy.PluginManager("forge")
    manager.add_hookspecs(hookspecs)
    for attribute, function in inspect.getmembers(plugin, inspect.isroutine):
        if fault := _fault_in(attribute, function, manager.parse_hookimpl_opts(plugin, attribute)):
            raise SetupError(f"the plugin {name}: {attribute} {fault}")
    manager.register(plugin, name)
    offers: Offers = {kind: [] for kind in KINDS}
    for kind in KINDS:
        for hook in getattr(manager.hook, f"forge_{kind}").get_hookimpls():
            with setting_up(f"forge_{kind} of the plugin {name}"):
                things = hook.function()
                if not isinstance(things, Mapping):
                    raise TypeError(f"it must return a dict of names, not {type(things).__name__}")
                for key, thing in things.items():
                    if not isinstance(key, str) or not callable(thing):
                        raise TypeError(f"{key!r} must be the name of a function or a class")
                    offers[kind].append(Offer(name, key, thing))
    return offers


def _fault_in(attribute: str, function: object, marks: pluggy.HookimplOpts | None) -> str | None:
    if marks is None:
        if attribute in HOOKS:
            return "is not marked as a hook. Decorate it with @forge.hookimpl."
        if f"{attribute}s" not in HOOKS and attribute.removesuffix("s") not in HOOKS:
            return None
    hook = (marks and marks.get("specname")) or attribute
    if hook not in HOOKS:
        return f"is not a hook. {suggest(hook, HOOKS, 'hooks')}"
    if marks and (marks.get("wrapper") or marks.get("hookwrapper")):
        return (
            "is a wrapper, but a hook only returns what its plugin offers. "
            "To wrap a built-in stage, offer a stage that calls StageContext.builtin."
        )
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        return "is async. A hook is a plain function; the objects that it offers do the async work."
    return None
