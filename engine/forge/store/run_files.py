"""What is kept of a run besides its figures: each phase's rows, every call, and the baseline's rows.

Each is JSONL in Zstandard frames of whole lines. A run only appends, and whoever reads makes the index.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import MsgspecError, Struct, json
from msgspec.structs import replace

from forge.core import limits
from forge.core.calls import Lineage
from forge.core.chat import Image, Reply, Request
from forge.core.errors import CallError, ForgeError
from forge.core.formats import Row, RowFile
from forge.core.summary import Summary
from forge.core.text import scrubbed_bytes

log = logging.getLogger("forge")

CALLS, BASELINE, LAYOUT = "calls.jsonl.zst", "baseline.jsonl.zst", "layout.json"
_FRAME_BYTES = 256 * 1024
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*":?')
_FIELD_NAME = re.compile(rb'"[a-z_]{1,20}":')
_encode_into = json.Encoder().encode_into


def rows_name(phase: int) -> str:
    """`phase` counts from 1."""
    return f"rows-{phase}.jsonl.zst"


class PhaseLayout(Struct):
    """What a phase's rows do not say of the pipeline that made them."""

    key: list[str]
    """The columns that identify a row."""
    steps: list[str]
    checks: dict[str, str] = {}
    """Each one's condition."""


class Layout(Struct):
    phases: list[PhaseLayout] = []
    calls_missing: str | None = None
    """Why some or all of the calls were not kept."""


class CallPlace(Struct, array_like=True, gc=False):
    """The start of a call's line. The fields are those of its Lineage."""

    position: int
    row: int
    combination: int


class KeptCall(CallPlace):
    step: str
    sample: int
    request: Request
    """Its images have no data."""
    reply: Reply | None
    error: str | None


class RunFiles:
    """Writes them into a folder, with keys masked. No fault of its own reaches the run."""

    def __init__(self, folder: Path, secrets: Callable[[], Sequence[str]]) -> None:
        """`secrets` gives the keys so far, to which a key command may add."""
        self.folder = folder
        self.layout = Layout()
        self._secrets = secrets
        self._calls = bytearray()
        self._call_bytes = 0

    def add_call(
        self, lineage: Lineage, request: Request, reply: Reply | None, error: CallError | None
    ) -> None:
        """On the path of every call, so it only encodes."""
        if not write_call(self._calls, lineage, request, reply, error):
            self.note_unwritten_call()
        if len(self._calls) > _FRAME_BYTES:
            self._flush_calls()

    def add_calls(self, lines: bytes) -> None:
        """What `write_call` wrote on a Ray worker."""
        self._calls += lines
        if len(self._calls) > _FRAME_BYTES:
            self._flush_calls()

    def note_unwritten_call(self) -> None:
        self.layout.calls_missing = "Some calls held text that could not be written."

    def _flush_calls(self) -> None:
        if self._call_bytes >= limits.RECORDED_CALLS_BYTES:
            size = limits.RECORDED_CALLS_BYTES // limits.MB
            self.layout.calls_missing = f"The run's calls passed {size} MB, and later ones were not kept."
        else:
            try:
                self._call_bytes += self._append(CALLS, bytes(self._calls))
            except (OSError, ValueError) as error:
                self.layout.calls_missing = f"Some calls could not be kept: {error}."
        self._calls.clear()

    def add_phase(self, rows: RowFile, layout: PhaseLayout) -> None:
        self.layout.phases.append(layout)
        self._add(rows_name(len(self.layout.phases)), _chunks(rows.path))

    def add_baseline(self, rows: Iterable[Row]) -> None:
        self._add(BASELINE, _encoded(rows))

    def end(self) -> None:
        if self._calls:
            self._flush_calls()
        with suppress(OSError, ValueError):
            self.folder.mkdir(exist_ok=True)
            (self.folder / LAYOUT).write_bytes(self._masked(json.encode(self.layout)))

    def masked(self, summary: Summary) -> Summary:
        """Its matrix values and labels then match those of the kept rows."""
        with suppress(ValueError, MsgspecError):
            if self._secrets() and (masked := self._masked(plain := json.encode(summary))) != plain:
                return json.decode(masked, type=Summary)
        return summary

    def _add(self, name: str, chunks: Iterable[bytes]) -> None:
        """Whole or not at all."""
        try:
            self._append(name, b"")
            for chunk in chunks:
                self._append(name, chunk)
        except (OSError, ValueError, ForgeError) as error:
            log.debug("cannot keep the run's rows: %s", error)
            with suppress(OSError):
                (self.folder / name).unlink()

    def _append(self, name: str, lines: bytes) -> int:
        self.folder.mkdir(exist_ok=True)
        with (self.folder / name).open("ab") as file:
            return file.write(zstd.compress(self._masked(lines), 1))

    def _masked(self, data: bytes) -> bytes:
        return masked_json(data, self._secrets())


def masked_json(data: bytes, secrets: Sequence[str]) -> bytes:
    """Only within texts, so that it is still JSON whatever a key looks like."""
    if not (secrets and any(map(data.lower().__contains__, {each.encode().lower() for each in secrets}))):
        return data
    return _STRING.sub(
        lambda text: text[0] if _FIELD_NAME.fullmatch(text[0]) else scrubbed_bytes(text[0], secrets), data
    )


def write_call(
    lines: bytearray, lineage: Lineage, request: Request, reply: Reply | None, error: CallError | None
) -> bool:
    """Adds a KeptCall's line. False if it holds text that JSON cannot."""
    for message in request.messages:
        if message.images:
            request = _without_image_data(request)
            break
    if reply is not None and reply.vectors:
        reply = replace(reply, vectors=())
    size = len(lines)
    line = (
        lineage.position,
        lineage.row,
        lineage.combination,
        lineage.step,
        lineage.sample,
        request,
        reply,
        error and str(error).encode(errors="replace").decode(),
    )
    try:
        _encode_into(line, lines, -1)
    except ValueError, TypeError:
        del lines[size:]
        return False
    lines.append(10)
    return True


def _without_image_data(request: Request) -> Request:
    messages = (
        replace(each, images=tuple(Image(image.media_type, b"") for image in each.images))
        for each in request.messages
    )
    return replace(request, messages=tuple(messages))


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_FRAME_BYTES):
            yield chunk + file.readline()


def _encoded(rows: Iterable[Any]) -> Iterator[bytes]:
    chunk = bytearray()
    for row in rows:
        _encode_into(row, chunk, -1)
        chunk.append(10)
        if len(chunk) > _FRAME_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def frames(path: Path, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each frame's offset and lines. Raises OSError or ValueError."""
    with path.open("rb") as file:
        file.seek(offset)
        while file.peek(1):
            unpacker, parts = zstd.ZstdDecompressor(), []
            try:
                for packed in iter(partial(file.read, 32 * 1024), b""):
                    parts.append(unpacker.decompress(packed))
                    if unpacker.eof:
                        break
                else:
                    raise ValueError("it is cut short")
            except zstd.ZstdError as error:
                raise ValueError(str(error)) from None
            yield offset, b"".join(parts)
            offset = file.seek(-len(unpacker.unused_data), 1)


def lines_of(path: Path) -> Iterator[bytes]:
    for _, lines in frames(path):
        yield from lines.splitlines()
