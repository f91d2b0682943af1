"""Whole files as text: for a glob's `text`, and for the `read` step."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from forge.core.compression import UnpackingReader, format_of
from forge.core.errors import CallError, ErrorCode, UsageError
from forge.core.formats import Source
from forge.pipeline.config import Config, reader_for
from forge.plugins import Plugins

_THREADS = 4
_REMEMBERED = 4


class TextReaders:
    """Keeps a reader for each format, since a document's reader is slow to start."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._plain = UnpackingReader(plugins.builtin("readers", "md")())
        self._readers: dict[str, UnpackingReader] = {}

    def of(self, path: Path) -> UnpackingReader:
        """The reader of the file's format if that is a document, and else that of plain text."""
        if (format := format_of(path)) not in self._readers:
            is_known = any(offer.name == format for offer in self._plugins.listed("readers"))
            reader = reader_for(path, self._plugins) if is_known else self._plain
            self._readers[format] = reader if reader.is_document else self._plain
        return self._readers[format]


class FolderTexts:
    """The files under a pipeline's folder, which data may name."""

    def __init__(self, config: Config) -> None:
        self._folder = config.folder.resolve()
        self._store = config.store_folder.resolve()
        self._allows_partial = config.allows_partial_documents
        self._readers = TextReaders(config.plugins)
        # Not the loop's own pool, which a slow document would keep from name look-ups.
        self._threads = ThreadPoolExecutor(_THREADS, "forge-read")
        # Rows that follow each other often name the same file.
        self._text = lru_cache(_REMEMBERED)(self._read)

    async def __call__(self, name: str) -> str:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._text, name)
        except UsageError as error:
            raise CallError(ErrorCode.STEP, " ".join(str(error).split("\n  "))) from None

    def _read(self, name: str) -> str:
        shown = repr(name[:200])
        path = self._folder / name
        real = Path(os.path.realpath(path)) if "\0" not in name else path
        if not real.is_relative_to(self._folder):
            raise UsageError(f"{shown} is outside the pipeline's folder")
        # These hold keys and other rows' replies, which data must not be able to send to a model.
        is_in_store = not self._folder.is_relative_to(self._store) and real.is_relative_to(self._store)
        if is_in_store or any(part.startswith(".") for part in real.relative_to(self._folder).parts):
            raise UsageError(f"{shown} is a hidden file or part of the store, which `read` never opens")
        if not os.path.isfile(path):
            hint = (
                f" For the file that a column names, write {{{{ {name} }}}}." if name.isidentifier() else ""
            )
            raise UsageError(f"there is no file {shown}.{hint}")
        return self._readers.of(path).text(Source(path, name, allow_partial=self._allows_partial))
