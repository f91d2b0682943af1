"""PDF and DOCX. Their parsers run in a child process, so that a crash or a hang costs one document."""

import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from msgspec import json

from forge import Row, Source, limits, missing_extra
from forge_plugins.formats.documents.messages import ParseRequest, ParseResult
from forge_plugins.formats.reading import refusal

_MOST_PARSERS = min(4, os.process_cpu_count() or 1)


class DocumentReader:
    def __init__(self, kind: str, library: str) -> None:
        if not find_spec(library):
            raise missing_extra("documents", f"Reading a {kind.upper()} file")
        self._kind = kind
        self._idle: list[_Parser] = []
        self._turns = threading.Semaphore(_MOST_PARSERS)

    def rows(self, source: Source) -> Iterator[Row]:
        yield {"text": self.text(source)}

    def load(self, source: Source) -> str:
        return self.text(source)

    def text(self, source: Source) -> str:
        path = os.fsencode(source.path.absolute())
        request = ParseRequest(self._kind, path, limits.DOCUMENT_SECONDS, limits.DOCUMENT_MEMORY_BYTES)
        with self._turns:
            try:
                parser = self._idle.pop()
            except IndexError:
                parser = _Parser()
            result = parser.read(request)
            if parser.is_running:
                self._idle.append(parser)
        if result.fault:
            raise refusal(source, None, result.fault)
        if result.lack and not source.allow_partial:
            fix = "Run OCR on it, or set `allow_partial_documents: true` to read the rest."
            raise refusal(source, None, result.lack, fix)
        return result.text


pdf_reader = partial(DocumentReader, "pdf", "pypdfium2")
docx_reader = partial(DocumentReader, "docx", "docx")


class _Parser:
    """A child process that reads one document after another. It ends when this object or forge does."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            # -P keeps the user's working directory from shadowing a library.
            [sys.executable, "-P", "-m", f"{__name__}.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # A terminal's Ctrl-C must not look like a crash.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._stop = weakref.finalize(self, _stop, self._process)

    @property
    def is_running(self) -> bool:
        return self._stop.alive

    def read(self, request: ParseRequest) -> ParseResult:
        assert self._process.stdin and self._process.stdout
        started = time.monotonic()
        with suppress(OSError):
            self._process.stdin.write(json.encode(request) + b"\n")
            self._process.stdin.flush()
            if (line := self._process.stdout.readline()).endswith(b"\n"):
                return json.decode(line, type=ParseResult)
        self._stop()
        if time.monotonic() - started >= request.seconds:
            return ParseResult(fault=f"reading it took longer than the limit of {request.seconds:g} s")
        memory = f"{request.memory // limits.MB:,} MB"
        return ParseResult(fault=f"its parser crashed: it is damaged, or needs more than {memory} of memory")


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()
