"""tiktoken's encodings, loaded so that a missing network never holds up a run or its exit."""

import asyncio
import hashlib
import logging
import os
import tempfile
import threading
from concurrent.futures import Future
from time import monotonic
from typing import TYPE_CHECKING

from forge import CallError, ErrorCode, suggest

if TYPE_CHECKING:
    from tiktoken import Encoding

_log = logging.getLogger("forge")

ENCODINGS = ("o200k_base", "o200k_harmony", "cl100k_base", "p50k_base", "p50k_edit", "r50k_base")
FOR_OTHER_MODELS = "cl100k_base"
_POLL_SECONDS = 0.02


def own_encoding(model: str, declared: str | None = None) -> str | None:
    """The name of the model's encoding, if it has one of tiktoken's."""
    if declared is not None:
        name = declared if declared in ENCODINGS else f"{declared}_base"
        if name not in ENCODINGS:
            hint = suggest(declared, ENCODINGS, "tokenizers")
            raise CallError(
                ErrorCode.INVALID_REQUEST, f"{model} has an unknown tokenizer '{declared}'. {hint}"
            )
        return name
    from tiktoken.model import encoding_name_for_model

    try:
        return encoding_name_for_model(model.rpartition("/")[2].lower())
    except KeyError:
        return None


class Tokenizers:
    def __init__(self, deadline_seconds: float) -> None:
        self._deadline_seconds = deadline_seconds
        self._loads: dict[str, Future[Encoding | None]] = {}
        self._deadline: float | None = None
        """One for all downloads: a network that gave no table will give no other."""
        self._told = False

    async def get(self, name: str, *, download: bool) -> Encoding | None:
        """None if its table cannot be had. Without `download`, only a table on disk will do."""
        load = self._loads.get(name)
        if load is None and (download or is_on_disk(name)):
            load = self._loads[name] = Future()
            # tiktoken's download has no timeout, and the interpreter waits for an executor's threads.
            threading.Thread(target=_load, args=(name, load), name="tiktoken", daemon=True).start()
        if load is not None and not load.done():
            await self._wait(load, name, download)
        encoding = load.result() if load is not None and load.done() else None
        if encoding is None and not self._told:
            self._told = True
            _log.warning(
                "tiktoken's %s table is not available, so token counts are rough. A prompt that the server "
                "cuts is still caught by the count in its reply. TIKTOKEN_CACHE_DIR can name a copy.",
                name,
            )
        return encoding

    async def _wait(self, load: Future[Encoding | None], name: str, download: bool) -> None:
        deadline = monotonic() + self._deadline_seconds
        if not is_on_disk(name):
            if not download:
                return
            deadline = self._deadline = self._deadline or deadline
        while not load.done() and monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)


def is_on_disk(name: str) -> bool:
    """tiktoken offers no way to ask this, so it follows the rule by which tiktoken names its copies."""
    table = {"o200k_harmony": "o200k_base", "p50k_edit": "p50k_base"}.get(name, name)
    url = f"https://openaipublic.blob.core.windows.net/encodings/{table}.tiktoken"
    default = os.path.join(tempfile.gettempdir(), "data-gym-cache")
    folder = os.environ.get("TIKTOKEN_CACHE_DIR", os.environ.get("DATA_GYM_CACHE_DIR", default))
    file = hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()
    return bool(folder) and os.path.isfile(os.path.join(folder, file))


def _load(name: str, result: Future[Encoding | None]) -> None:
    try:
        import tiktoken

        result.set_result(tiktoken.get_encoding(name))
    except Exception as error:  # The network, the disk and a damaged table each raise their own.
        _log.debug("Could not load tiktoken's %s: %s", name, error)
        result.set_result(None)
