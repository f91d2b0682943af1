"""The models on this machine: where they are kept, what identifies their weights, and how they are listed."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from forge.core.errors import Problem, SetupError, UsageError, suggest
from forge.core.settings import RuntimeSpec
from forge.runtime.header import Kind, kind_of
from forge.runtime.reference import HubReference, hub_reference, named_by, note_name, parts_of, whole_models
from forge.runtime.saved import load_preferences
from forge.runtime.unfinished import Unfinished, find_unfinished, no_download_into

_SAMPLES = 256
_SAMPLE_BYTES = 4096
_MANIFEST_SUFFIX = ".receipt.json"


class Manifest(Struct, frozen=True):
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


def manifest_path(reference: HubReference) -> Path:
    return repo_folder(reference) / note_name(reference, _MANIFEST_SUFFIX)


def read_manifest(reference: HubReference) -> Manifest | None:
    try:
        return msgspec.json.decode(manifest_path(reference).read_bytes(), type=Manifest)
    except OSError, msgspec.DecodeError:
        return None


def find_model(model: str) -> LocalModel | None:
    """The files of a runtime's `model`, if they are all on this machine."""
    reference = hub_reference(model)
    if reference is None:
        found = LocalModel(Path(parts_of(model)[0]))
    elif manifest := read_manifest(reference):
        folder = repo_folder(reference)
        projector = folder / manifest.projector if manifest.projector else None
        found = LocalModel(folder / manifest.model, projector, manifest.revision)
    else:
        return None
    return found if all(file.is_file() for file in found.files) else None


class LibraryModel(Struct, frozen=True):
    id: str
    """Its path inside the models folder."""
    name: str
    """What the gateway calls it."""
    size_bytes: int
    reference: str | None
    """`hf:…`, if forge downloaded it."""
    kind: Kind | None
    """None if its header cannot be read."""


class ModelFolder:
    """The GGUF files of the models folder as it is now.

    A caller's id is looked up in the listing and never made into a path, and the listing follows no link.
    """

    def __init__(self) -> None:
        self.folder = models_folder()
        paths = (Path(parent, name) for parent, _, names in os.walk(self.folder) for name in names)
        self._sizes: dict[Path, int] = {}
        self._times: dict[Path, int] = {}
        for path in paths:
            with suppress(OSError):  # A download may have just renamed it.
                if path.is_file() and not path.is_symlink():
                    status = path.stat()
                    self._sizes[path], self._times[path] = status.st_size, status.st_mtime_ns
        self._downloads = self._read_manifests()
        begun = find_unfinished(self.folder, self._sizes)
        self.unfinished = {each.reference: each for each in begun if each.reference not in self._downloads}
        arriving = {file for each in self.unfinished.values() for file in each.files}
        firsts = [path for path in map(Path, whole_models(map(str, self._sizes))) if path in self._sizes]
        self.models = [
            self._describe(path) for path in firsts if path not in arriving or find_model(str(path))
        ]

    def has(self, reference: str) -> bool:
        return reference in self._downloads

    def find(self, wanted: str) -> LibraryModel:
        """By id, by reference, or by a name that only one model has."""
        found = [each for each in self.models if wanted in (each.id, each.reference)]
        if download := self._downloads.get(wanted):
            found = [each for each in self.models if self.folder / each.id == download.path]
        found = found or [each for each in self.models if each.name == wanted]
        if len(found) == 1:
            return found[0]
        hint = suggest(wanted[:200], [each.id for each in found or self.models], "models")
        cause = "several models are named" if found else f"{self.folder} has no model"
        raise UsageError(Problem(f"{cause} {wanted[:200]!r}", hint=hint))

    def source(self, model: LibraryModel) -> str:
        """What a runtime's `model` says to load it."""
        return model.reference or str(self.folder / model.id)

    def remove(self, model: LibraryModel) -> None:
        """With its other parts, its manifests, and a projector that no other download uses."""
        path = self.folder / model.id
        files = set(LocalModel(path).files)
        others = {file for each in self._downloads.values() if each.path != path for file in each.files}
        for name, download in self._downloads.items():
            if download.path == path and (reference := hub_reference(name)):
                files |= {*download.files, manifest_path(reference)} - others
        self._delete(files)

    def discard(self, download: Unfinished) -> None:
        """What has arrived of it, but for files that a model or another download has too."""
        kept = {file for each in self._downloads.values() for file in each.files}
        kept.update(file for each in self.models for file in LocalModel(self.folder / each.id).files)
        kept.update(file for each in self.unfinished.values() if each is not download for file in each.files)
        with no_download_into(self.folder, download.reference):
            self._delete({*download.files, *filter(None, [download.plan])} - kept)

    def _delete(self, files: set[Path]) -> None:
        try:
            for file in files & self._sizes.keys():
                file.unlink(missing_ok=True)
        except OSError as error:
            raise SetupError(f"cannot remove {error.filename}: {error.strerror}") from None

    def _read_manifests(self) -> dict[str, LocalModel]:
        """Oldest first. A file's first reference names it, so that a later download renames nothing."""
        downloads = {}
        manifests = (path for path in self._sizes if path.name.endswith(_MANIFEST_SUFFIX))
        for path in sorted(manifests, key=lambda path: (self._times[path], len(path.name), path)):
            reference = named_by(path.relative_to(self.folder), _MANIFEST_SUFFIX)
            with suppress(UsageError):
                if found := find_model(reference):
                    downloads[reference] = found
        return downloads

    def _describe(self, path: Path) -> LibraryModel:
        references = (name for name, download in self._downloads.items() if download.path == path)
        reference = next(references, None)
        return LibraryModel(
            path.relative_to(self.folder).as_posix(),
            RuntimeSpec(reference or str(path)).model_name,
            sum(self._sizes.get(Path(part), 0) for part in parts_of(str(path))),
            reference,
            kind_of(path),
        )
