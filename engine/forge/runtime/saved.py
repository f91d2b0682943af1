"""The runtime's saved settings: one file for each served folder, and one for the user."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from forge.core.errors import Problem, SetupError, UsageError
from forge.core.settings import RuntimeSpec

Mode = Literal["local", "remote"]
ModelId = Annotated[str, Meta(min_length=1, max_length=1000)]


class RuntimeSettings(Struct, frozen=True, forbid_unknown_fields=True):
    mode: Mode = "local"
    model: ModelId | None = None
    """Local: a library model's `id`, or `hf:owner/repo[/file.gguf]`. Remote: its name on that server."""
    address: Annotated[str, Meta(max_length=1000)] | None = None
    """The remote server's URL. No key is ever sent to it."""
    gpu_layers: Annotated[int, Meta(ge=0, le=9999)] | None = None
    ctx_size: Annotated[int, Meta(ge=64, le=2**24)] | None = None


class SavedRuntime(Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1, 2] = 2
    settings: RuntimeSettings = RuntimeSettings()
    other_model: str | None = None
    """The `model` of the mode that is not in use."""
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
        hint = f"Mend or delete the file. This forge reads version {kind().version} or earlier."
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
