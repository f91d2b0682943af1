"""The models on this machine: where they are kept, and what identifies their weights."""

import hashlib
import os
import sys
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct

from forge.runtime.reference import HubReference, hub_reference, parts_of
from forge.runtime.saved import load_preferences

_SAMPLES = 256
_SAMPLE_BYTES = 4096


class Receipt(Struct, frozen=True):
    """Written once a reference's files are all in place, so that using it again needs no network."""

    revision: str
    listing: list[str]
    model: str
    projector: str | None


class LocalModel(Struct, frozen=True):
    path: Path
    projector: Path | None = None
    revision: str | None = None
    """The repository's commit, if forge downloaded the model."""

    @property
    def files(self) -> list[Path]:
        parts = [Path(part) for part in parts_of(str(self.path))]
        return [*parts, self.projector] if self.projector else parts

    def fingerprint(self) -> str:
        """A digest of sizes and sampled bytes. The commit or the file's time covers the bytes between."""
        digest = hashlib.sha256()
        for file in self.files:
            status = file.stat()
            digest.update(f"{status.st_size} {self.revision or status.st_mtime_ns}".encode())
            with file.open("rb") as stream:
                for offset in range(0, status.st_size, max(status.st_size // _SAMPLES, _SAMPLE_BYTES)):
                    stream.seek(offset)
                    digest.update(stream.read(_SAMPLE_BYTES))
        return f"gguf:{digest.hexdigest()[:32]}"


def models_folder() -> Path:
    if chosen := os.environ.get("FORGE_MODELS") or load_preferences().models_folder:
        return Path(chosen).expanduser().absolute()
    cache = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(cache or Path.home() / ".cache") / "forge" / "models"


def repo_folder(reference: HubReference) -> Path:
    return models_folder() / reference.repo


def receipt_path(reference: HubReference) -> Path:
    return repo_folder(reference) / f"{quote(reference.file or 'default', safe='')}.receipt.json"


def read_receipt(reference: HubReference) -> Receipt | None:
    try:
        return msgspec.json.decode(receipt_path(reference).read_bytes(), type=Receipt)
    except OSError, msgspec.DecodeError:
        return None


def find_model(model: str) -> LocalModel | None:
    """The files of a runtime's `model`, if they are all on this machine."""
    reference = hub_reference(model)
    if reference is None:
        found = LocalModel(Path(parts_of(model)[0]))
    elif receipt := read_receipt(reference):
        folder = repo_folder(reference)
        projector = folder / receipt.projector if receipt.projector else None
        found = LocalModel(folder / receipt.model, projector, receipt.revision)
    else:
        return None
    return found if all(file.is_file() for file in found.files) else None
