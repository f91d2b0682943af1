"""A parsed file, with the line of each key and the problems found in it so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forge.core import limits
from forge.core.errors import CallError, Problem, UsageError
from forge.core.formats import Source, refuse_binary
from forge.core.yaml12 import KeyPath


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

    def line(self, path: KeyPath) -> int | None:
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path)

    def report(self, path: KeyPath, message: str, hint: str | None = None) -> None:
        self.add(Problem(message, hint=hint), path)

    def add(self, problem: Problem, path: KeyPath | None = None) -> None:
        """A problem that names no file of its own is placed at `path`."""
        if problem.file is None and path is not None:
            message = f"{dotted(path)}: {problem.message}" if path else problem.message
            line = self.line(path)
            if line and problem.line and problem.line > 1:
                line += problem.line  # Text of several lines is a block, which starts below its key.
            problem = Problem(message, self.name, line, problem.hint)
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
        return not any(at is not None and at[: len(path)] == path for at in self._problems.values())

    def raise_problems(self) -> None:
        if self._problems:
            order = sorted(self._problems, key=lambda each: (each.file != self.name, each.line or 0))
            raise UsageError(*order)
