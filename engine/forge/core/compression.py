"""gzip and Zstandard around another format, whose reader or writer sees only a plain temporary file."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Literal

from msgspec import Struct
from msgspec.structs import replace

from forge.core import limits
from forge.core.errors import Problem, UsageError
from forge.core.formats import Reader, Row, RowFile, Source, Writer

_NAMES = {".gz": "gzip", ".zst": "Zstandard"}
_STARTS = {b"\x1f\x8b": ".gz", b"\x28\xb5\x2f\xfd": ".zst"}
_PACKED_FORMATS = (b"PK\x03\x04", b"PAR1\x15")
"""They unpack in their turn, which would multiply the limit."""


def compression_suffix(path: PurePath) -> str:
    """`.gz`, `.zst`, or empty."""
    return path.suffix if path.suffix.lower() in _NAMES else ""


def compression_by_content(path: Path) -> str:
    """For a pipe, which has no name to go by."""
    with path.open("rb") as file:
        start = file.read(4)
    return next((suffix for mark, suffix in _STARTS.items() if start.startswith(mark)), "")


def unpacked_name[P: PurePath](path: P) -> P:
    return path.with_suffix("") if compression_suffix(path) else path


def format_of(path: PurePath) -> str:
    """`csv` for both rows.CSV and rows.csv.gz. Empty if the name does not say."""
    return unpacked_name(path).suffix[1:].lower()


def _stream(file: BinaryIO, packing: str, mode: Literal["rb", "wb"]) -> BufferedIOBase:
    if packing.lower() == ".gz":
        import gzip

        # With no name or time in the header, the same rows give the same bytes.
        return gzip.GzipFile("", mode, 6, file, mtime=0)
    from compression import zstd

    if mode == "wb":
        return zstd.ZstdFile(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    return zstd.ZstdFile(file)


@contextmanager
def _unpacked(source: Source, most: int | None) -> Iterator[Source]:
    """The whole file is unpacked first, so that no row comes from one that is damaged further on."""
    if not compression_suffix(source.path):
        yield source
        return
    with TemporaryDirectory(prefix="forge-") as folder:
        plain = Path(folder, unpacked_name(source.path).name)
        try:
            with source.path.open("rb") as packed, plain.open("wb") as copy:
                copy.writelines(_pieces(packed, source, most))
        except OSError as error:
            raise UsageError(
                Problem(f"cannot unpack it in {folder}: {error.strerror}", source.name)
            ) from None
        yield replace(source, path=plain)


def _pieces(packed: BinaryIO, source: Source, most: int | None) -> Iterator[bytes]:
    def refusal(cause: str, hint: str | None = None) -> UsageError:
        return UsageError(Problem(cause, source.name, hint=hint))

    packing, size = compression_suffix(source.path), 0
    with _stream(packed, packing, "rb") as stream:
        while True:
            try:
                piece = stream.read(limits.MB)
                if not packed.tell():
                    raise EOFError
            except EOFError:
                raise refusal("the file is cut off", "Download or copy it again.") from None
            except Exception as error:  # Each library has its own class.
                hint = f"If it is not compressed, take {packing} off its name."
                if "too much memory" in str(error):
                    raise refusal(
                        "it was packed with --long", "Unpack it with `zstd -d --long=31`."
                    ) from None
                raise refusal(f"it is damaged, or not {_NAMES[packing.lower()]}: {error}", hint) from None
            if not piece:
                return
            if not size and piece.startswith(_PACKED_FORMATS):
                raise refusal("it holds a file that is compressed itself", "Unpack it first.")
            size += len(piece)
            if most is not None and size > most:
                raise refusal(f"it unpacks to more than {most // limits.MB} MB")
            # Against what has been read so far, so that the refusal does not wait for the end.
            if size > max(limits.UNPACKED_BYTES, limits.UNPACKED_RATIO * packed.tell()):
                cause = f"it unpacks to over {(size - 1) // limits.MB:,} MB"
                cause += f", {limits.UNPACKED_RATIO} times its size"
                raise refusal(cause, "If that is right, unpack it first.")
            yield piece


class UnpackingReader(Struct):
    """Takes compressed and plain files alike."""

    reader: Reader

    @property
    def is_document(self) -> bool:
        return hasattr(self.reader, "text")

    def rows(self, source: Source) -> Iterator[Row]:
        with _unpacked(source, None) as plain:
            yield from self.reader.rows(plain)

    def load(self, source: Source) -> Any:
        with _unpacked(source, limits.SMALL_FILE_BYTES) as plain:
            return self.reader.load(plain)

    def text(self, source: Source) -> str:
        """A document's text, or else what the reader loads."""
        with _unpacked(source, None) as plain:
            text: str = getattr(self.reader, "text", self.reader.load)(plain)
        return text


class PackingWriter(Struct):
    writer: Writer
    packing: str

    def __getattr__(self, name: str) -> Any:
        """The writer's optional methods."""
        return getattr(self.writer, name)

    def write(self, rows: RowFile, path: Path) -> None:
        with TemporaryDirectory(prefix="forge-") as folder:
            self.writer.write(rows, plain := Path(folder, "rows"))
            with (
                plain.open("rb") as text,
                path.open("wb") as file,
                _stream(file, self.packing, "wb") as packed,
            ):
                shutil.copyfileobj(text, packed, limits.MB)
