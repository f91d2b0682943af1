"""Puts files in place whole, and finds out before any call whether that can be done."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from forge.core.compression import compression_suffix, unpacked_name
from forge.core.errors import Problem, SetupError, UsageError


def partial_name(path: Path) -> Path:
    plain = unpacked_name(path)
    return path.with_name(f"{plain.stem}.partial{plain.suffix}{compression_suffix(path)}")


def check_targets(targets: Iterable[Path], sources: Iterable[Path]) -> None:
    """Each target can be written, and is neither a source nor another target."""
    taken = {_identity(path) for path in sources}
    for path in targets:
        if (identity := _identity(path)) in taken:
            raise refuse_target(path, "already a file of this run")
        taken.add(identity)
        try:
            if path.exists() and not path.is_file():
                raise UsageError(f"cannot write {path}: it is not a regular file")
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            _temporary(path).touch()
            _temporary(path).unlink()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def refuse_target(path: Path, what: str) -> UsageError:
    return UsageError(Problem(f"{path} is {what}", hint="forge would overwrite it. Choose another name."))


def is_same_file(one: Path, other: Path) -> bool:
    return _identity(one) == _identity(other)


def _identity(path: Path) -> object:
    try:
        status = path.resolve().stat()
    except OSError:
        return path.resolve()
    return status.st_dev, status.st_ino


def _temporary(path: Path) -> Path:
    real = path.resolve()
    return real.with_name(f".{real.stem}.{os.getpid()}.tmp{real.suffix}")


def place(path: Path, write: Callable[[Path], object]) -> os.stat_result:
    """`write` fills a temporary file, which then replaces `path`. On a failure the old file stays."""
    temporary = _temporary(path)
    try:
        write(temporary)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        status = temporary.stat()
        temporary.replace(path.resolve())
        return status
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        temporary.unlink(missing_ok=True)


def place_result(
    path: Path, write: Callable[[Path], object], *, is_good: bool
) -> tuple[Path, os.stat_result]:
    """Only a good result replaces `path`. Any other goes beside it, until a good one comes."""
    target = path if is_good else partial_name(path)
    status = place(target, write)
    if is_good:
        partial_name(path).unlink(missing_ok=True)
    return target, status


def place_bytes(path: Path, content: bytes) -> None:
    place(path, lambda temporary: temporary.write_bytes(content))
