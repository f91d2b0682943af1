"""What the gateway's protocols share: reading a request, writing a reply, and carrying signatures.

A protocol is a module with a function from a body to a ClientRequest, and a ReplyWriter.
"""

from base64 import b64decode, urlsafe_b64decode, urlsafe_b64encode
from typing import Annotated, Any, NoReturn, Protocol

from msgspec import DecodeError, Meta, Struct, ValidationError, json

from forge.core import limits
from forge.core.chat import Image, Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.events import StreamEvent
from forge.steps.prompt import media_type_of

ModelName = Annotated[str, Meta(max_length=limits.MODEL_NAME_CHARS)]
Count = Annotated[int, Meta(ge=1, le=2**31)]
SIGNATURE_MARK = "__forge_"


class RequestPart(Struct, forbid_unknown_fields=True):
    """Part of a client's request. A field that is not declared is refused by name."""


class ClientRequest(Struct):
    """A client's request, in no protocol's terms."""

    request: Request
    model: str | None
    stream: bool
    include_usage: bool = True
    strict_tools: tuple[str, ...] = ()
    """The tools whose arguments must fit their schema."""


def decoded[T](decoder: json.Decoder[T], body: bytes) -> T:
    try:
        return decoder.decode(body)
    except ValidationError as error:
        message = str(error).replace("Object contains unknown field", "forge cannot honour the field")
        message = message.replace("Expected `null`, got", "forge cannot honour this")
        raise CallError(ErrorCode.INVALID_REQUEST, message[:1000]) from None
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CallError(ErrorCode.INVALID_REQUEST, f"the body is not JSON: {error}") from None


def refuse(field: str, reason: str) -> NoReturn:
    raise CallError(ErrorCode.INVALID_REQUEST, f"forge cannot honour `{field}`: {reason}")


def only_defaults(part: RequestPart, defaults: dict[str, Any]) -> None:
    """Refuses each of these fields unless it asks for what happens anyway."""
    for field, default in defaults.items():
        if (value := getattr(part, field)) is not None and value != default:
            refuse(field, f"it can only be {json.encode(default).decode()}")


def image_from(encoded: str, field: str) -> Image:
    try:
        data = b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        refuse(field, "the image is not valid base64")
    return Image(media_type_of(data) or refuse(field, "it is not a PNG, JPEG, GIF or WebP image"), data)


def tool_choice_among(names: list[str], mode: str | None, name: str | None) -> str | None:
    """`mode` is `auto`, `none` or `required`; `name` is that of the one tool to call."""
    if name is not None:
        if name not in names:
            refuse("tool_choice", f"`tools` has no {name[:100]!r}")
        if name in ("auto", "none", "required"):
            refuse("tool_choice", f"a tool named {name!r} cannot be forced")
        return name
    if mode == "required" and not names:
        refuse("tool_choice", "there are no `tools`")
    return mode if names else None


class ReplyWriter(Protocol):
    """Turns one reply into a protocol's bytes, with no I/O. `speed` is in tokens a second."""

    def whole(self, reply: Reply, speed: float) -> dict[str, Any]: ...

    def start(self, model: str) -> bytes: ...

    def events(self, events: list[StreamEvent]) -> bytes: ...

    def end(self, reply: Reply, speed: float) -> bytes: ...

    def failure(self, body: dict[str, Any]) -> bytes:
        """Ends a stream that has begun."""


def packed(value: Any) -> str:
    """A server's opaque signature as text that a client of any protocol can send back."""
    return SIGNATURE_MARK + urlsafe_b64encode(json.encode(value)).decode().rstrip("=")


def unpacked(text: str, field: str, kind: Any = Any) -> Any:
    try:
        return json.decode(urlsafe_b64decode(text.removeprefix(SIGNATURE_MARK) + "=="), type=kind)
    except ValueError, DecodeError, RecursionError:
        refuse(field, "it is not as forge gave it")
