"""The hooks that a plugin may implement.

Each is synchronous, is called at most once in a run, and only offers things by name. The pipeline
chooses among the names, and the objects do the work.
"""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

from forge.core.aggregates import Aggregate
from forge.core.events import RunEvent
from forge.core.formats import Reader, Writer
from forge.core.stages import (
    Autoload,
    Dialect,
    Discovery,
    Fallback,
    Metrics,
    Preflight,
    Semaphore,
    StageFactory,
)
from forge.core.steps import StepFactory

hookspec = pluggy.HookspecMarker("forge")
hookimpl = pluggy.HookimplMarker("forge")

Observer = Callable[[RunEvent], None]


@hookspec
def forge_discovery() -> Mapping[str, StageFactory[Discovery]]:
    """Ways to learn what a server holds, for `stages: {discovery: NAME}`."""


@hookspec
def forge_autoload() -> Mapping[str, StageFactory[Autoload]]:
    """Ways to load a model, for `stages: {autoload: NAME}`."""


@hookspec
def forge_preflight() -> Mapping[str, StageFactory[Preflight]]:
    """Checks that a request fits, for `stages: {preflight: NAME}`."""


@hookspec
def forge_semaphore() -> Mapping[str, StageFactory[Semaphore]]:
    """Ways to limit and order calls, for `stages: {semaphore: NAME}`."""


@hookspec
def forge_fallback() -> Mapping[str, StageFactory[Fallback]]:
    """Orders in which to try endpoints and models, for `stages: {fallback: NAME}`."""


@hookspec
def forge_translation() -> Mapping[str, StageFactory[Dialect]]:
    """Wire dialects, for an endpoint's `api: NAME`, or `stages: {translation: NAME}` for all."""


@hookspec
def forge_metrics() -> Mapping[str, StageFactory[Metrics]]:
    """Ways to count, for `stages: {metrics: NAME}`."""


@hookspec
def forge_steps() -> Mapping[str, StepFactory]:
    """Kinds of step, for `uses: NAME`."""


@hookspec
def forge_tools() -> Mapping[str, Callable[..., Any]]:
    """Typed functions, sync or async, for `tools: [NAME]`. The docstring describes each to the model."""


@hookspec
def forge_filters() -> Mapping[str, Callable[..., Any]]:
    """Template filters, for `{{ value | NAME }}`."""


@hookspec
def forge_aggregates() -> Mapping[str, Callable[[], Aggregate]]:
    """Ways to make one figure of a score's rows, for `aggregate: NAME`."""


@hookspec
def forge_readers() -> Mapping[str, Callable[[], Reader]]:
    """Input formats, by file extension without its dot, or `input: {format: NAME}`."""


@hookspec
def forge_writers() -> Mapping[str, Callable[[], Writer]]:
    """Output formats, by file extension without its dot."""


@hookspec
def forge_observers() -> Mapping[str, Callable[[], Observer]]:
    """Receivers of run events. They are used when the pipeline lists their plugin in `plugins`."""


@hookspec
def forge_tracers() -> Mapping[str, Callable[[Callable[[str], str]], Observer]]:
    """Observers that also hear of calls outside a run. Each is made with a function that masks keys."""
