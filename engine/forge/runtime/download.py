"""Runs in a child process: downloads a reference from Hugging Face, converting it if it has no GGUF."""

import os
import shutil
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from huggingface_hub import model_info

from forge.runtime.convert import SETTINGS_FILES, Conversion
from forge.runtime.faults import unusable
from forge.runtime.hub import reporting_failure, say, send
from forge.runtime.library import Manifest, ModelFolder, find_model, manifest_path, read_manifest, repo_folder
from forge.runtime.pull import Report
from forge.runtime.reference import (
    HubReference,
    choose_model,
    choose_projector,
    files_to_fetch,
    hub_reference,
    note_name,
)
from forge.runtime.transfer import RemoteFile, fetch_file, locate
from forge.runtime.unfinished import LOCK_FILE, PLAN_SUFFIX, DownloadPlan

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
        self._fetch_all(files_to_fetch(model, self._listing), self._folder)
        return Manifest(self._revision, self._listing, model, choose_projector(self._listing))

    def _convert(self) -> str:
        repo = self._reference.repo
        if "config.json" not in self._listing or not any(f.endswith(".safetensors") for f in self._listing):
            raise unusable(f"{repo} has neither a GGUF file nor a safetensors model")
        say(f"Downloading {repo}")
        source = self._folder / "source" / self._revision
        # The small files come first, so that a model is refused before its weights are fetched.
        settings = [file for file in SETTINGS_FILES if file in self._listing]
        for file in settings:
            fetch_file(self._locate(file), source, lambda _: None)
        conversion = Conversion(source, repo)
        self._fetch_all([*settings, *conversion.weight_files], source, fetched=len(settings))
        target = self._folder / f"{self._folder.name}-F16.gguf"
        say(f"Converting it to {target.name}")
        conversion.write(target)
        shutil.rmtree(source.parent, ignore_errors=True)
        return target.name

    def _fetch_all(self, files: Sequence[str], folder: Path, fetched: int = 0) -> None:
        """Progress is that of all the files together. The first `fetched` of them are here already."""
        remotes = list(map(self._locate, files))
        sizes = {(folder / each.name).relative_to(self._folder).as_posix(): each.size for each in remotes}
        _plan_path(self._reference).write_bytes(msgspec.json.encode(DownloadPlan(sizes)))

        def report(file: str, before: int, count: int) -> None:
            send(Report("bytes", file, before + count, sum(sizes.values())))

        for place, remote in enumerate(remotes[fetched:], fetched):
            say(f"Downloading {remote.repo}/{remote.name}")
            on_bytes = partial(report, remote.name, sum(each.size for each in remotes[:place]))
            fetch_file(remote, folder, on_bytes)
            on_bytes(remote.size)

    def _locate(self, file: str) -> RemoteFile:
        if file not in self._listing:
            raise unusable(f"{self._reference.repo} lacks {file}")
        return locate(self._reference.repo, self._revision, file)


def _plan_path(reference: HubReference) -> Path:
    return repo_folder(reference) / note_name(reference, PLAN_SUFFIX)


def _write_receipt(reference: HubReference, manifest: Manifest, *, is_first: bool = False) -> None:
    """A file's oldest receipt names it, so one that `is_first` keeps the name that the file had."""
    receipt = repo_folder(reference) / "receipt.partial"
    receipt.write_bytes(msgspec.json.encode(manifest))
    if is_first:
        os.utime(receipt, (time.time() - 60,) * 2)  # Some file systems have a coarse clock.
    receipt.replace(manifest_path(reference))


def _download_once(model: str) -> None:
    reference = hub_reference(model)
    assert reference
    folder = repo_folder(reference)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process that is downloading {reference.repo}")
    with lock:
        if find_model(model) is None:
            # Such as the files of a folder that another program filled.
            by_hand = {each.id for each in ModelFolder().models if each.reference is None}
            is_resumed = _plan_path(reference).exists()
            manifest = _Download(reference).run()
            if f"{reference.repo}/{manifest.model}" in by_hand and not is_resumed:
                _write_receipt(HubReference(reference.repo, manifest.model), manifest, is_first=True)
            _write_receipt(reference, manifest)
        _plan_path(reference).unlink(missing_ok=True)


if __name__ == "__main__":
    with reporting_failure(sys.argv[1]):
        _download_once(sys.argv[1])
