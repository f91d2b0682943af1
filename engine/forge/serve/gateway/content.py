"""The images and documents in a client's messages. forge opens no address or file to get one."""

from base64 import b64decode
from collections.abc import Sequence
from html import escape
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from forge.core.chat import Document, Image, Message
from forge.serve.gateway.protocol import RequestPart, refuse
from forge.steps.prompt import media_type_of

Piece = str | Image | Document


def image_from(encoded: str, field: str, detail: str | None = None) -> Image:
    data = _bytes(encoded, field)
    kind = media_type_of(data) or refuse(field, "it is not a PNG, JPEG, GIF or WebP image")
    return Image(kind, data, None if detail == "auto" else detail)


def image_at(url: str, detail: str | None) -> Image:
    head, _, encoded = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        refuse("image_url", "give a base64 data URL; forge opens no address or file for a client")
    return image_from(encoded, "image_url", detail)


def document_from(encoded: str, field: str, name: str | None) -> Document | str:
    """`encoded` is base64, alone or in a data URL. A text file becomes text, which any model can read."""
    data = _bytes(encoded.partition(",")[2] if encoded.startswith("data:") else encoded, field)
    if data.lstrip().startswith(b"%PDF-"):
        return Document("application/pdf", data, name)
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text or text.encode() != data.removeprefix(b"\xef\xbb\xbf"):
        refuse(field, "it is neither a PDF nor UTF-8 text")
    return document_text(text, name)


def document_text(text: str, name: str | None) -> str:
    title = f' title="{escape(name)}"' if name else ""
    return f"<document{title}>\n{text}\n</document>"


def _bytes(encoded: str, field: str) -> bytes:
    try:
        return b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        refuse(field, "it is not valid base64")


class Part(Protocol):
    """One part of a message's content, in any protocol."""

    @property
    def ends_cache(self) -> bool:
        """The client asks for the prompt to be cached this far."""

    def pieces(self) -> Sequence[Piece]: ...


class OpenAIPart(RequestPart, kw_only=True):
    prompt_cache_breakpoint: Any = None

    @property
    def ends_cache(self) -> bool:
        return bool(self.prompt_cache_breakpoint)


class RefusalPart(OpenAIPart, tag="refusal"):
    refusal: str

    def pieces(self) -> Sequence[Piece]:
        return (self.refusal,)


class Content(Struct):
    text: str
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    marked: int = 0
    """The characters up to the last mark for the cache. What follows may differ from call to call."""

    @property
    def has_files(self) -> bool:
        return bool(self.images or self.documents)


def content_of(parts: str | Sequence[Part]) -> Content:
    if isinstance(parts, str):
        return Content(parts)
    content, texts, length = Content(""), [], -1
    for part in parts:
        for piece in part.pieces():
            if isinstance(piece, str):
                texts.append(piece)
                length += len(piece) + 1
            elif isinstance(piece, Image):
                content.images += (piece,)
            else:
                content.documents += (piece,)
        if part.ends_cache:
            content.marked = max(1, length)
    content.text = "\n".join(texts)
    return content


class Conversation:
    """A request's messages as they are read, and how far the client wants them cached."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._waiting: Message | None = None
        """Few servers take a file in a tool's result, so those follow the results in a user's message."""
        self.length = 0
        self.cached = 0

    def add(self, message: Message, content: Content) -> None:
        """`message` holds the text of `content`."""
        if content.has_files:
            if message.role not in ("user", "tool"):
                refuse("content", "only a user's message or a tool's result can hold an image or a PDF")
            held = self._waiting or Message("user", "")
            images, documents = held.images + content.images, held.documents + content.documents
            self._waiting = replace(held, images=images, documents=documents)
        if self._waiting and message.role != "tool":
            files, self._waiting = self._waiting, None
            if message.role == "user":
                message = replace(message, images=files.images, documents=files.documents)
            else:
                self._messages.append(files)
        if content.marked:
            self.cached = self.length + content.marked
        self.length += len(message.content)
        self._messages.append(message)

    def messages(self) -> tuple[Message, ...]:
        return (*self._messages, self._waiting) if self._waiting else tuple(self._messages)
