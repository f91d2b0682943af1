"""`include`: the endpoints, models, routes and presets that a pipeline takes from other files."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forge.core.errors import Problem, UsageError
from forge.pipeline.document import Document, parse_file
from forge.pipeline.endpoints import is_app
from forge.pipeline.environment import Environment

SHARED = ("endpoints", "models", "routes", "presets")
_EXPANDED = ("endpoints", "models")
_DEEPEST = 20


class File(NamedTuple):
    folder: Path
    document: Document
    environment: Environment


class EndpointOrigin(NamedTuple):
    """Where an endpoint was written, and how."""

    folder: Path
    environment: Environment
    written: Any


def merge_includes(
    pipeline: File, unread: Collection[str], files_read: list[Path], *, keeps_apps: bool
) -> dict[str, EndpointOrigin]:
    """Leaves the winning entries, expanded, in the pipeline's document. Gives each endpoint's home.

    The sections in `unread` are dropped, but for endpoints with `api: http` if `keeps_apps`, since a
    registry stands in only for the servers of models.
    `files_read` gains each file, also when one is at fault.
    """
    document = pipeline.document
    files = list(
        _with_includes(pipeline, {os.path.realpath(document.name): document.name}, set(), files_read)
    )
    homes: dict[str, EndpointOrigin] = {}
    for section in SHARED:
        for file in files if section in unread else ():
            given = file.document.data.pop(section, None)
            if keeps_apps and isinstance(given, dict) and any(map(is_app, given.values())):
                file.document.data[section] = {id: keys for id, keys in given.items() if is_app(keys)}
        givers = [file for file in files if section in file.document.data]
        if not givers or not isinstance(document.data.get(section, {}), dict):
            continue
        merged: dict[str, Any] = {}
        for file in givers:
            expand = file.environment.expand if section in _EXPANDED else lambda value, *_: value
            for written, entry in file.document.data[section].items():
                name = expand(written, (section, written), file.document)
                if name in merged:  # It lost, so its variables need not be set.
                    continue
                document.place((section, name), file.document, (section, written))
                merged[name] = expand(entry, (section, name), document)
                if section == "endpoints":
                    homes[name] = EndpointOrigin(file.folder, file.environment, entry)
        document.data[section] = merged
    for file in files[1:]:
        file.document.raise_problems()
    return homes


def _with_includes(
    file: File, chain: dict[str, str], seen: set[str], files_read: list[Path]
) -> Iterator[File]:
    """Strongest first: the file, and then what it includes, from the last to the first."""
    yield file
    document = file.document
    given = document.data.get("include", [])
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(isinstance(name, str) and "\0" not in name for name in names):
        document.report(("include",), "must be a path or a list of paths")
        document.raise_problems()
    for index, written in reversed(list(enumerate(names))):
        place = ("include",) if isinstance(given, str) else ("include", index)
        path = file.folder / os.path.expanduser(file.environment.expand(written, place, document))
        real, included = os.path.realpath(path), None
        if not document.is_sound(*place):
            document.raise_problems()
        with document.at(*place):
            if real in chain:
                circle = " -> ".join([*list(chain.values())[list(chain).index(real) :], str(path)])
                raise UsageError(f"files include each other in a circle: {circle}")
            if len(chain) > _DEEPEST:
                raise UsageError(f"includes are nested more than {_DEEPEST} deep")
            if real in seen:
                continue
            seen.add(real)
            files_read += [path, path.parent / ".env"]
            included = File(path.parent, _parse(path), file.environment.beside(path.parent))
        if included is None:
            document.raise_problems()
        else:
            yield from _with_includes(included, chain | {real: str(path)}, seen, files_read)


def _parse(path: Path) -> Document:
    hint = f"An included file gives only {', '.join(SHARED)} and include."
    document = parse_file(path)
    if not isinstance(document.data, dict):
        raise UsageError(Problem("this is not a mapping of keys to values", str(path), 1, hint))
    for key, value in document.data.items():
        if key in SHARED and not isinstance(value, dict):
            document.report((key,), "must be a mapping of keys to values")
        elif key not in (*SHARED, "include") and not key.startswith("x-"):
            document.report((key,), "this key cannot be included", hint)
    document.raise_problems()
    return document
