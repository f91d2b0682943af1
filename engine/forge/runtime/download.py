"""Runs in a child process: downloads a reference from Hugging Face, converting it if it has no GGUF."""

import shutil
import sys
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from huggingface_hub import model_info

from forge.runtime.convert import SETTINGS_FILES, Conversion
from forge.runtime.faults import unusable
from forge.runtime.hub import reporting_failure, say
from forge.runtime.library import Manifest, find_model, manifest_path, read_manifest, repo_folder
from forge.runtime.reference import HubReference, choose_model, choose_projector, hub_reference, parts_of
from forge.runtime.transfer import fetch_file

_LISTING_SECONDS = 30


class _Download:
    def __init__(self, reference: HubReference) -> None:
        self._reference = reference
        self._folder = repo_folder(reference)
        if earlier := read_manifest(reference):
            # Keeping to the same commit keeps the stored replies.
            self._revision, self._listing = earlier.revision, earlier.listing
        else:
            info = model_info(reference.repo, timeout=_LISTING_SECONDS)
            self._revision = info.sha or "main"
            self._listing = [sibling.rfilename for sibling in info.siblings or ()]

    def run(self) -> Manifest:
        model = choose_model(self._reference, self._listing)
        if model is None:
            return Manifest(self._revision, self._listing, self._convert(), None)
        projector = choose_projector(self._listing)
        for file in filter(None, [*parts_of(model), projector]):
            say(f"Downloading {self._reference.repo}/{file}")
            self._fetch(file, self._folder)
        return Manifest(self._revision, self._listing, model, projector)

    def _convert(self) -> str:
        repo = self._reference.repo
        if "config.json" not in self._listing or not any(f.endswith(".safetensors") for f in self._listing):
            raise unusable(f"{repo} has neither a GGUF file nor a safetensors model")
        say(f"Downloading {repo}")
        source = self._folder / "source" / self._revision
        # The small files come first, so that a model is refused before its weights are fetched.
        for file in SETTINGS_FILES:
            if file in self._listing:
                self._fetch(file, source)
        conversion = Conversion(source, repo)
        for file in conversion.weight_files:
            self._fetch(file, source)
        target = self._folder / f"{self._folder.name}-F16.gguf"
        say(f"Converting it to {target}")
        conversion.write(target)
        shutil.rmtree(source.parent, ignore_errors=True)
        return target.name

    def _fetch(self, file: str, folder: Path) -> None:
        if file not in self._listing:
            raise unusable(f"{self._reference.repo} lacks {file}")
        fetch_file(self._reference.repo, self._revision, file, folder)


def _download_once(model: str) -> None:
    reference = hub_reference(model)
    assert reference
    folder = repo_folder(reference)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process that is downloading {reference.repo}")
    with lock:
        if find_model(model) is None:
            manifest = _Download(reference).run()
            partial = folder / "receipt.partial"
            partial.write_bytes(msgspec.json.encode(manifest))
            partial.replace(manifest_path(reference))


if __name__ == "__main__":
    with reporting_failure(sys.argv[1]):
        _download_once(sys.argv[1])
