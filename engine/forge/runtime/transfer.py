"""Runs in a child process: fetches one file, resuming what an earlier try left, and verifies it.

`hf_hub_download` discards an unfinished file, so this uses the library's `http_get` on a file of its own.
"""

import glob
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils._headers import build_hf_headers
from msgspec import Struct

from forge.runtime.faults import unavailable, unusable
from forge.runtime.hub import say

_LONGEST_TIMEOUT = 86_400
"""A user may set a huge one to mean none, and the HTTP library overflows on that."""


class RemoteFile(Struct, frozen=True):
    repo: str
    name: str
    url: str
    size: int
    etag: str


def locate(repo: str, revision: str, file: str) -> RemoteFile:
    name = PureWindowsPath(file)  # It takes both kinds of slash as separators.
    if name.anchor or ".." in name.parts:
        raise unusable(f"{repo} lists a file outside itself: {file}")
    url = hf_hub_url(repo, file, revision=revision)
    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    metadata = get_hf_file_metadata(url, timeout=timeout, retry_on_errors=True)
    size, etag = metadata.size, metadata.etag
    if size is None or not etag:
        raise unavailable(f"Hugging Face gave no size or ETag for {repo}/{file}")
    return RemoteFile(repo, file, url, size, etag)


def fetch_file(remote: RemoteFile, folder: Path, on_bytes: Callable[[int], None]) -> None:
    """`on_bytes` hears how much of the file is here. The caller keeps other writers away."""
    file, size, etag = remote.name, remote.size, remote.etag
    target = folder / file
    if target.is_file() and _is_sound(target, size, etag):
        return
    partial = _partial_of(target, etag)
    with partial.open("ab") as stream:
        if stream.tell() > size:
            stream.seek(stream.truncate(0))
        if have := stream.tell():
            say(f"Resuming {file} at {100 * have // size}%")
        on_bytes(have)
        http_get(
            remote.url,
            stream,
            resume_size=have,
            headers=build_hf_headers() | {"Accept-Encoding": "identity"},
            # Told of a larger size, the library refuses to begin.
            expected_size=size if have or size <= constants.MAX_HTTP_DOWNLOAD_SIZE else None,
            tqdm_class=_reporter(on_bytes),
        )
        stream.flush()
        os.fsync(stream.fileno())
    if not _is_sound(partial, size, etag):
        partial.unlink()
        raise unavailable(f"{remote.repo}/{file} did not match its size or checksum, and was discarded")
    partial.replace(target)


def _partial_of(target: Path, etag: str) -> Path:
    """Named after the content, so that bytes of another version are never resumed."""
    partial = target.with_name(f"{target.name}.{hashlib.sha256(etag.encode()).hexdigest()[:12]}.incomplete")
    target.parent.mkdir(parents=True, exist_ok=True)
    for stale in set(target.parent.glob(f"{glob.escape(target.name)}.*.incomplete")) - {partial}:
        stale.unlink()
    return partial


def _is_sound(path: Path, size: int, etag: str) -> bool:
    """The ETag of a large file is its SHA-256. Only the size of any other is checked."""
    if path.stat().st_size != size:
        return False
    if not re.fullmatch("[0-9a-f]{64}", etag):
        return True
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == etag


def _reporter(on_bytes: Callable[[int], None]) -> Any:
    class Reporter:
        """As much of a tqdm bar as `http_get` uses."""

        def __init__(self, initial: int = 0, **_: Any) -> None:
            self._done = initial

        def __enter__(self) -> Reporter:
            return self

        def __exit__(self, *_: object) -> None:
            """There is nothing to close."""

        def update(self, count: int) -> None:
            self._done += count
            on_bytes(self._done)

    return Reporter
