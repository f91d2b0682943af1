"""Reads a request's body, within the limits on one request and on all that are open."""

import asyncio
import zlib
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from io import BytesIO

from aiohttp import web
from aiohttp.typedefs import Handler

from forge.core import limits
from forge.serve.errors import HttpError
from forge.serve.host import Host

BODY = web.RequestKey("body", bytes)
"""Whole and unpacked. Every request but a GET or a HEAD has it."""
_ENCODINGS = ("gzip", "deflate", "zstd")
_ANY_HEADER = 32 + zlib.MAX_WBITS


async def with_body(request: web.Request, handler: Handler, host: Host) -> web.StreamResponse:
    if host.is_draining:
        raise _busy("the gateway is stopping")
    if host.open_requests >= limits.OPEN_REQUESTS:
        raise _busy(f"{limits.OPEN_REQUESTS} requests are already open")
    held = 0

    def hold(size: int) -> None:
        nonlocal held
        if size > limits.REQUEST_BYTES:
            message = f"the body is larger than {limits.REQUEST_BYTES // limits.MB} MB"
            raise HttpError(413, message, code="request_too_large")
        if size > held:
            if host.held_bytes + size - held > limits.OPEN_REQUESTS_BYTES:
                raise _busy(f"the open requests would pass {limits.OPEN_REQUESTS_BYTES // limits.MB} MB")
            host.held_bytes += size - held
            held = size

    host.open_requests += 1
    try:
        hold(request.content_length or 0)
        request[BODY] = await _read(request, hold)
        return await handler(request)
    finally:
        host.open_requests -= 1
        host.held_bytes -= held


async def _read(request: web.Request, hold: Callable[[int], None]) -> bytes:
    """`hold` is told the size so far, since a chunked or compressed body does not state it."""
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding != "identity" and encoding not in _ENCODINGS:
        raise HttpError(415, f"a Content-Encoding can be {', '.join(_ENCODINGS)}, not {encoding[:40]!r}")
    try:
        if request.content.is_eof():  # The usual case, which needs no timer.
            hold(len(body := request.content.read_nowait()))
        else:
            body = await _as_it_arrives(request, hold)
    except web.RequestPayloadError:
        raise HttpError(400, "the body does not match its Transfer-Encoding") from None
    if encoding != "identity":
        hold(len(body := _unpacked(body, encoding)))
    return body


async def _as_it_arrives(request: web.Request, hold: Callable[[int], None]) -> bytes:
    body = BytesIO()
    try:
        async with asyncio.timeout(limits.REQUEST_BODY_SECONDS):
            async for piece in request.content.iter_any():
                hold(body.tell() + len(piece))
                body.write(piece)
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {limits.REQUEST_BODY_SECONDS} s") from None
    return body.getvalue()


def _unpacked(packed: bytes, encoding: str) -> bytes:
    """It stops past the limit. aiohttp would unpack all of a refused body, while every other caller waits."""
    # Some clients leave out zlib's header, whose first byte names method 8.
    is_bare = encoding == "deflate" and bool(packed) and packed[0] & 0xF != 8
    bits = -zlib.MAX_WBITS if is_bare else _ANY_HEADER
    unpacker = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(bits)
    with suppress(zlib.error, zstd.ZstdError):
        body = unpacker.decompress(packed, limits.REQUEST_BYTES + 1)
        if len(body) > limits.REQUEST_BYTES or (unpacker.eof and not unpacker.unused_data):
            return body
    raise HttpError(400, f"the body is not one whole stream of {encoding}, which is its Content-Encoding")


def _busy(reason: str) -> HttpError:
    return HttpError(503, f"{reason}; try again", code="overloaded", headers={"Retry-After": "1"})
