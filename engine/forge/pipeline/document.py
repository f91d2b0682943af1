"""A parsed file: the line of each key, its check against a JSON Schema, and the problems found so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jsonschema_rs

import forge_schemas
from forge.core import limits
from forge.core.errors import CallError, Problem, UsageError, suggest
from forge.core.formats import Source, refuse_binary
from forge.core.yaml12 import KeyPath, load_yaml

if TYPE_CHECKING:
    from jsonschema import ValidationError

PHASE_KEYS = ("input", "steps", "checks", "scores", "exports", "output")
_MOST_REPORTED = 100
_TYPES = {
    "string": "text",
    "number": "a number",
    "integer": "a whole number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping of keys to values",
    "null": "null",
}
_BOUNDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "minLength": "must not be empty",
    "minItems": "must not be empty",
    "minProperties": "must not be empty",
    "maxLength": "must be a single character",
    "uniqueItems": "holds the same value twice",
}
_PLACEHOLDERS = (r"\$\{", r"\{\{")
_SETTINGS = ("endpoints", "models", "budget", "max_outage", "max_failed_rows")
_HINTS = {
    "api_key": "Keys stay out of the file: put it in a variable or in .env, and name that in api_key_env."
}


def read_text(path: Path, name: str | None = None) -> str:
    """A small text file that the user wrote."""
    name = name or str(path)
    try:
        with path.open("rb") as file:
            data = file.read(limits.PIPELINE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    refuse_binary(data, Source(path, name))
    if len(data) > limits.PIPELINE_BYTES:
        hint = "Put data in the input or under 'files'."
        raise UsageError(
            Problem(f"it is larger than {limits.PIPELINE_BYTES // limits.MB} MB", name, hint=hint)
        )
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(Problem("this is not UTF-8 text", name, line, "Save the file as UTF-8.")) from None


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


class Document:
    """Problems are gathered rather than raised, so that the user sees them all at once."""

    def __init__(self, name: str, data: Any, lines: dict[KeyPath, int]) -> None:
        self.name = name
        self.data = data
        self._lines = lines
        self._problems: dict[Problem, KeyPath | None] = {}
        self._places: dict[KeyPath, tuple[Document, KeyPath]] = {}
        self._phase: KeyPath = ()

    def of_phase(self, index: int) -> Document:
        """The file with an item of `then` in place of the first phase. The two share their problems."""
        phase, own = copy(self), self.data["then"][index]
        phase.data = {key: value for key, value in self.data.items() if key not in (*PHASE_KEYS, "then")}
        phase.data |= {key: own[key] for key in PHASE_KEYS if isinstance(own, dict) and key in own}
        phase._phase = ("then", index)
        return phase

    def without_problems(self) -> Document:
        """A copy, whose problems are its own."""
        own = copy(self)
        own._problems = {}
        return own

    def _in_file(self, path: KeyPath) -> KeyPath:
        return (*self._phase, *path) if path and path[0] in PHASE_KEYS else path

    def place(self, entry: KeyPath, source: Document, written: KeyPath) -> None:
        """An entry, such as ("models", NAME), stands at `written` in `source`, perhaps an included file."""
        self._places[entry] = source, written

    def line(self, path: KeyPath) -> int | None:
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path)

    def report(self, path: KeyPath, message: str, hint: str | None = None) -> None:
        self.add(Problem(message, hint=hint), path)

    def add(self, problem: Problem, path: KeyPath | None = None) -> None:
        """A problem that names no file of its own is placed at `path`."""
        path = path and self._in_file(path)
        if problem.file is None and path is not None:
            message = f"{dotted(path)}: {problem.message}" if path else problem.message
            source, written = self._places.get(path[:2], (self, path[:2]))
            line = source.line((*written, *path[2:]))
            if line and problem.line and problem.line > 1:
                line += problem.line  # Text of several lines is a block, which starts below its key.
            problem = Problem(message, source.name, line, problem.hint)
        self._problems[problem] = path

    @contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Gather what the block raises as problems of the key at `path`."""
        try:
            yield
        except UsageError as error:
            for problem in error.problems:
                self.add(problem, path or None)
        except CallError as error:
            self.report(path, error.message)

    def is_sound(self, *path: str | int) -> bool:
        """No problem lies at or below `path`."""
        path = self._in_file(path)
        return not any(at is not None and at[: len(path)] == path for at in self._problems.values())

    def raise_problems(self) -> None:
        if self._problems:
            order = sorted(
                self._problems, key=lambda each: (each.file != self.name, each.file or "", each.line or 0)
            )
            raise UsageError(*order)


def parse_file(path: Path) -> Document:
    lines: dict[KeyPath, int] = {}
    duplicates: list[Problem] = []
    document = Document(str(path), load_yaml(read_text(path), str(path), lines, duplicates), lines)
    for problem in duplicates:
        document.add(problem)
    return document


def check_shape(document: Document, name: forge_schemas.Name) -> None:
    if not _is_valid(document.data, name):
        # It says more of a fault, but importing it would add a tenth to every short run.
        from jsonschema import Draft202012Validator

        schema = forge_schemas.load(name)
        for error in islice(Draft202012Validator(schema).iter_errors(document.data), _MOST_REPORTED):
            for path, message, hint in _explain(error, schema):
                document.report(path, message, hint)
    if name == "pipeline":
        _check_values(document, document.data, ())


def _is_valid(data: Any, name: forge_schemas.Name) -> bool:
    try:
        return _validator(name).is_valid(data)
    except ValueError:  # It takes only what JSON could hold.
        return False


@cache
def _validator(name: forge_schemas.Name) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(forge_schemas.load(name))


def _check_values(document: Document, value: Any, path: KeyPath) -> None:
    """What fits the schema, but no setting or file name could hold."""
    if isinstance(value, dict):
        for key, each in value.items():
            if "\0" in key:
                _check_values(document, key, (*path, key))
            _check_values(document, each, (*path, key))
    elif isinstance(value, list):
        for index, each in enumerate(value):
            _check_values(document, each, (*path, index))
    elif isinstance(value, str):
        is_row = path[0] == "input" and len(path) > 1 and isinstance(path[1], int)
        if "\0" in value and not is_row:
            document.report(path, "it holds a NUL character", "Put a path with \\ in single quotes.")
    elif isinstance(value, int | float) and path[0] in _SETTINGS and abs(value) > limits.SETTING_NUMBER:
        document.report(path, f"must be at most {limits.SETTING_NUMBER:,}")


def _explain(error: ValidationError, root: dict[str, Any]) -> Iterator[tuple[KeyPath, str, str | None]]:
    path: KeyPath = tuple(error.absolute_path)
    rule = error.validator
    value: Any = error.instance
    wanted: Any = error.validator_value
    schema: Any = error.schema
    about = schema.get("description")
    if rule == "additionalProperties":
        for key in value:
            if key not in schema["properties"] and not (schema is root and key.startswith("x-")):
                yield (*path, key), "unknown key", _key_hint(key, schema, root)
    elif rule == "required":
        for key in wanted:
            if key not in value:
                yield path, f"'{key}' is missing", schema["properties"][key].get("description")
    elif "propertyNames" in error.schema_path:
        yield (
            (*path, str(value)),
            "this name is not allowed",
            "Use letters, digits and _, starting with a letter.",
        )
    elif rule == "type" or (rule == "pattern" and wanted in _PLACEHOLDERS):
        kinds = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        kinds = [kind for kind in kinds if kind != "string" or schema.get("pattern") not in _PLACEHOLDERS]
        yield path, f"must be {' or '.join(_TYPES[kind] for kind in kinds)}, not {_kind(value)}", about
    elif rule == "enum":
        yield path, f"{value!r} is not allowed", suggest(str(value), map(str, wanted), "values")
    elif rule == "pattern":
        yield path, f"{value!r} is not allowed", about
    else:
        yield path, _BOUNDS[rule].format(wanted) if rule in _BOUNDS else error.message, about


def _kind(value: Any) -> str:
    """Never the value itself, which may be a secret."""
    kinds = {str: "text", bool: "true or false", list: "a list", dict: "a mapping", int: "a whole number"}
    return "empty" if value is None else kinds.get(type(value), "a number")


def _key_hint(key: str, schema: dict[str, Any], root: dict[str, Any]) -> str:
    if key in _HINTS and "api_key_env" in schema["properties"]:
        return _HINTS[key]
    homes = {"the top level": root}
    for name, noun in (
        ("step", "a step"),
        ("endpoint", "an endpoint"),
        ("model_settings", "a model in 'models'"),
    ):
        homes[noun] = root.get("$defs", {}).get(name, {})
    if places := [noun for noun, home in homes.items() if key in home.get("properties", ())]:
        return f"'{key}' belongs to {' or '.join(places)}; check its indentation."
    return suggest(key, schema["properties"], "keys")
