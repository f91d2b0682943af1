"""The runtime's saved settings: one file for each served folder, and one for the user."""

import os
import sys
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from forge.core.errors import Problem, SetupError, UsageError
from forge.core.settings import RuntimeSpec
from forge.runtime.views import RuntimeSettings


class SavedRuntime(Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    settings: RuntimeSettings = RuntimeSettings()
    replaces: RuntimeSpec | None = None
    """The file's `runtime:` when these were saved. Once that is edited, they no longer apply."""


class Preferences(Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    models_folder: str | None = None


def preferences_path() -> Path:
    home = os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME")
    return Path(home or Path.home() / ".config") / "forge" / "models.json"


def load_preferences() -> Preferences:
    return load(preferences_path(), Preferences)


def load[T: (SavedRuntime, Preferences)](path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except FileNotFoundError, NotADirectoryError:
        return kind()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        hint = "Mend or delete the file. This forge reads version 1."
        raise UsageError(Problem(f"cannot read the saved settings: {error}", str(path), hint=hint)) from None


def save(path: Path, saved: SavedRuntime | Preferences) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        if not path.parent.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (path.parent / ".gitignore").write_bytes(b"*\n")
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(saved)) + b"\n")
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
