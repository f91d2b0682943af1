"""A model server that answers at once, so that a benchmark times the client alone.

It prints its loopback port, and counts chat requests at GET /stats. POST /app stands for an app.

Every response is made once, and
HTTP is read by hand, because a web framework would cost more per request than the clients being timed.
"""

import argparse
import asyncio
import json
import re
import time
from collections import deque
from functools import cache

import replies
import uvloop

_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)
_STREAM = re.compile(rb'"stream": *(true|false)')
_SLOW, _SLOW_SECONDS = b"(slow)", 15
"""With --delay, a request that has this mark waits so much longer."""


def json_response(body: object, status: str = "200 OK") -> bytes:
    text = json.dumps(body)
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


def chunked_response(frames: list[str], media_type: str) -> bytes:
    chunks = "".join(f"{len(frame):x}\r\n{frame}\r\n" for frame in [*frames, ""])
    head = f"HTTP/1.1 200 OK\r\ncontent-type: {media_type}\r\ntransfer-encoding: chunked"
    return f"{head}\r\n\r\n{chunks}".encode()


@cache
def embeddings_response(count: int) -> bytes:
    return json_response(replies.embeddings(count))


class Routes:
    def __init__(self, pieces: list[str], *, as_ollama: bool, tool: str | None) -> None:
        self._tool = tool
        self._app_reply = json_response({"answer": "".join(pieces)})
        self.served = 0
        self._chats = {
            path: (json_response(whole), chunked_response(frames, media_type))
            for path, (whole, frames), media_type in [
                (b"/v1/chat/completions", replies.openai(pieces), "text/event-stream"),
                (b"/v1/responses", replies.responses(pieces), "text/event-stream"),
                (b"tool call", replies.openai_tool_call(tool or ""), "text/event-stream"),
                (b"/v1/messages", replies.anthropic(pieces), "text/event-stream"),
                (b"/api/chat", replies.ollama(pieces), "application/x-ndjson"),
            ]
        }
        self._pages: dict[bytes, object] = {
            b"/v1/models": {"object": "list", "data": [{"id": replies.MODEL, "object": "model"}]}
        }
        if as_ollama:
            listing = {"models": [{"name": replies.MODEL, "digest": "0" * 64, "context_length": 131072}]}
            self._pages |= {b"/api/tags": listing, b"/api/ps": listing, b"/api/show": {}}

    def chat(self, path: bytes, body: bytes) -> bytes | None:
        if path == b"/v1/embeddings":
            return embeddings_response(len(json.loads(body)["input"]))
        if path not in self._chats and path != b"/app":
            return None
        self.served += 1
        if path == b"/app":
            return self._app_reply
        if self._tool and b"tool_call_id" not in body:
            path = b"tool call"
        asked = _STREAM.search(body)
        streams = asked[1] == b"true" if asked else path == b"/api/chat"
        return self._chats[path][streams]

    def page(self, path: bytes) -> bytes:
        page = {"served": self.served} if path == b"/stats" else self._pages.get(path.partition(b"?")[0])
        return (
            json_response({"error": "no such route"}, "404 Not Found")
            if page is None
            else json_response(page)
        )


class Slots:
    """Each reply takes one slot for `delay` seconds. Calls beyond the slots queue, or are refused."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._free_at = deque([0.0] * options.slots)
        self._delay = options.delay
        self._refuses = options.refuse
        self.writing_seconds = 0 if options.first_token is None else options.delay - options.first_token
        """From the start of a reply to its end."""

    def seconds_to_reply(self) -> float | None:
        now = time.monotonic()
        if self._refuses and self._free_at[0] > now + 0.002:  # A timer can fire a tick early.
            return None
        self._free_at.append(max(now, self._free_at.popleft()) + self._delay)
        return self._free_at[-1] - now


class Client(asyncio.Protocol):
    """One connection. Clients wait for each response, so it holds at most one request."""

    def __init__(self, routes: Routes, slots: Slots | None) -> None:
        self._routes = routes
        self._slots = slots
        self._request = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._request += data
        head, blank_line, body = self._request.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not blank_line or (length and len(body) < int(length[1])):
            return
        self._request = b""
        path = head.split(b" ", 2)[1]
        chat = self._routes.chat(path, body)
        if not (chat and self._slots):
            self._respond(chat or self._routes.page(path))
        elif (seconds := self._slots.seconds_to_reply()) is None:
            self._respond(json_response({"error": {"message": "Slow down."}}, "429 Too Many Requests"))
        else:
            later, writing = asyncio.get_running_loop().call_later, self._slots.writing_seconds
            if writing:
                later(seconds - writing, self._respond, chat[: len(chat) // 2])
                chat = chat[len(chat) // 2 :]
            later(seconds + _SLOW_SECONDS * (_SLOW in body), self._respond, chat)

    def _respond(self, response: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(response)


async def serve(options: argparse.Namespace) -> None:
    token = "text " * options.words
    pieces = re.findall(r"(?s).{1,4}", options.json) if options.json else [token] * options.tokens
    routes = Routes(pieces, as_ollama=options.ollama, tool=options.tool)
    loop = asyncio.get_running_loop()
    slots = Slots(options) if options.delay else None
    server = await loop.create_server(lambda: Client(routes, slots), "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32, help="the length of each reply (default 32)")
    parser.add_argument("--words", type=int, default=1, help="the words in each token (default 1)")
    parser.add_argument("--json", metavar="TEXT", help="reply with this JSON, four characters a token")
    parser.add_argument("--delay", type=float, default=0, metavar="SECONDS", help="wait before each reply")
    parser.add_argument(
        "--first-token", type=float, metavar="SECONDS", help="with --delay: send half by then"
    )
    parser.add_argument("--slots", type=int, default=100_000, help="with --delay: replies made at once")
    parser.add_argument("--refuse", action="store_true", help="answer 429 when every slot is taken")
    parser.add_argument("--ollama", action="store_true", help="list models as Ollama does, to pass for it")
    parser.add_argument("--tool", metavar="NAME", help="call this tool once before each answer")
    uvloop.run(serve(parser.parse_args()))
