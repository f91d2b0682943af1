"""Cuts a body that arrives in arbitrary pieces into JSON payloads."""

from codecs import BOM_UTF8
from typing import Protocol

from msgspec import json

_SSE_FIELDS = (b":", b"id:", b"retry:")
_STRAY_LINES_KEPT = 200


class Framing(Protocol):
    def feed(self, data: bytes) -> list[bytes]:
        """The payloads that `data` completes."""

    def end(self) -> list[bytes]:
        """What was left with no terminator, which may have been cut."""


class WholeBody:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        self._pieces.append(data)
        return []

    def end(self) -> list[bytes]:
        return [b"".join(self._pieces).removeprefix(BOM_UTF8)]


class Lines:
    """Lines that end in LF, CRLF or CR. Each byte is copied a fixed number of times."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._after_cr = False
        self._at_start = True

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr and data:
            self._after_cr = False
            data = data.removeprefix(b"\n")
        if not data:
            return []
        lines = data.splitlines()
        last = data[-1]
        self._after_cr = last == 13
        rest = b"" if last == 10 or last == 13 else lines.pop()
        if lines:
            if self._unfinished:
                lines[0] = b"".join([*self._unfinished, lines[0]])
                self._unfinished.clear()
            if self._at_start:
                lines[0] = lines[0].removeprefix(BOM_UTF8)
                self._at_start = False
        if rest:
            self._unfinished.append(rest)
        return lines

    def end(self) -> list[bytes]:
        self._after_cr = False
        return self.feed(b"\n")


class ServerSentEvents:
    """Gives each event's data. An `error` event is given as `{"error": text}`."""

    def __init__(self) -> None:
        self._lines = Lines()
        self._data: bytes | bytearray | None = None
        self._is_error = False
        self._stray: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        lines = self._lines.feed(data)
        if self._data is None and not self._is_error and not any(lines[1::2]):
            # Nearly always, each event is one line of data.
            payloads = [line[5:] for line in lines[::2] if line[:5] == b"data:"]
            if 2 * len(payloads) == len(lines) and all(payloads):
                return payloads
        return self._read(lines)

    def end(self) -> list[bytes]:
        last = [
            line for line in self._lines.end() if not (b"data".startswith(line) or b"event".startswith(line))
        ]
        payloads = self._read([*last, b""])
        # Lines that belong to no event are most often a plain error body or a web page.
        return [*payloads, b"\n".join(self._stray)] if self._stray else payloads

    def _read(self, lines: list[bytes]) -> list[bytes]:
        payloads: list[bytes] = []
        data = self._data
        for line in lines:
            if not line:
                if self._is_error:
                    payloads.append(_as_error(data or b""))
                    self._is_error = False
                elif data:
                    payloads.append(data if isinstance(data, bytes) else bytes(data))
                data = None
            elif line[:5] == b"data:":
                if data is None:
                    data = line[5:]
                else:
                    data = bytearray(data) if isinstance(data, bytes) else data
                    data += b"\n" + line[5:]
            elif line[:6] == b"event:":
                self._is_error = line[6:].strip() == b"error"
            elif line[:6] == b"error:":  # Older llama-server.
                payloads.append(_as_error(line[6:]))
            elif not line.startswith(_SSE_FIELDS) and len(self._stray) < _STRAY_LINES_KEPT:
                self._stray.append(line)
        self._data = data
        return payloads


def _as_error(data: bytes | bytearray) -> bytes:
    return json.encode({"error": data.decode(errors="replace").strip() or "an error event with no text"})
