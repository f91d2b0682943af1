"""Finds out, before any call, whether a run would write over something that it reads."""

import os
from collections.abc import Iterator
from pathlib import Path

from forge.core.errors import Problem, UsageError
from forge.pipeline.registry import registry_file
from forge.results.placing import check_targets, is_same_file, refuse_target
from forge.runs.destinations import Destinations
from forge.runs.job import Job
from forge.steps.images import media_type_of

_CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
_IN_STORE = ("store.sqlite*", "chats.sqlite*", "runtime.json", "runs", "runs/**", ".gitignore", "**/*.lock")


def check_overwrites(job: Job, to: Destinations, targets: list[Path], inputs: list[Path]) -> None:
    store = job.pipeline.config.store_folder.resolve()
    for path in targets:
        if to.baseline and is_same_file(to.baseline, path):
            # A run that fell short would become the standard, and the same command would then pass.
            hint = "Compare with a copy of it, or write to another file."
            raise UsageError(Problem(f"this run would overwrite its baseline, {to.baseline}", hint=hint))
        if (real := path.resolve()).is_relative_to(store) and any(
            map(real.relative_to(store).full_match, _IN_STORE)
        ):
            raise refuse_target(path, "part of the store")
        if kind := _kind_only_read(path):
            raise refuse_target(path, f"{kind}, which a step may read")
    check_targets(targets, [*inputs, store, *_files_read(job, to.registry)])


def _files_read(job: Job, registry: Path | None) -> Iterator[Path]:
    config = job.pipeline.config
    yield from config.plugins.files.values()
    yield from filter(
        None, (config.path, config.folder / ".env", registry_file(registry, config.environment))
    )
    yield from (Path(each.runtime.model) for each in config.settings.endpoints if each.runtime)
    yield from (Path(name) for name in map(config.environment.get, _CERTIFICATES) if name)
    if job.input.path == "-":
        yield Path("/dev/stdin")


def _kind_only_read(path: Path) -> str | None:
    """Data may name an image, and code may import more code, so these are known only by their kind."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    if path.resolve().suffix == ".py":
        return "Python code"
    with path.open("rb") as file:
        return "an image" if media_type_of(file.read(12)) else None
