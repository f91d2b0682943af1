"""What the gateway's protocols share: reading a request, writing a reply, and carrying signatures.

A protocol is a module with a function from a body to a ClientRequest, and a ReplyWriter.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from random import getrandbits
from typing import Annotated, Any, NoReturn, Protocol

from msgspec import DecodeError, Meta, Struct, ValidationError, json

from forge.core import limits
from forge.core.chat import Reply, Request, ToolCall, ToolSpec
from forge.core.errors import CallError, ErrorCode
from forge.core.events import StreamEvent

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

    @property
    def allows_one_call(self) -> bool:
        return "parallel_tool_calls" in (self.request.extras or ())


class Decoder[T](Protocol):
    def decode(self, data: bytes, /) -> T: ...


def decoded[T](decoder: Decoder[T], body: bytes) -> T:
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


def described(schema: dict[str, Any], description: str | None) -> dict[str, Any]:
    return schema | {"description": description} if description else schema


def tool_spec(name: str, description: str | None, parameters: dict[str, Any] | None) -> ToolSpec:
    return ToolSpec(name, description or "", parameters or {"type": "object", "properties": {}})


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


def new_id() -> str:
    """It gives access to nothing, so it is spared the system call of `secrets`."""
    return f"{getrandbits(96):024x}"


def packed(value: Any) -> str:
    """A server's opaque signature as text that a client of any protocol can send back."""
    return SIGNATURE_MARK + urlsafe_b64encode(json.encode(value)).decode().rstrip("=")


def unpacked(text: str, field: str, kind: Any = Any) -> Any:
    try:
        return json.decode(urlsafe_b64decode(text.removeprefix(SIGNATURE_MARK) + "=="), type=kind)
    except ValueError, DecodeError, RecursionError:
        refuse(field, "it is not as forge gave it")


def signed_id(call: ToolCall) -> str:
    """For a protocol in which a call has no other field that every client sends back."""
    return call.id if call.signature is None else call.id + packed(call.signature)


def id_and_signature(signed: str, field: str) -> tuple[str, Any]:
    id, mark, rest = signed.partition(SIGNATURE_MARK)
    return id, unpacked(rest, field) if mark else None


def listed_tokens(reply: Reply, top: int) -> list[dict[str, Any]]:
    """The log probabilities in OpenAI's form. Servers add fields, leave some out, and exceed `top`."""

    def entry(given: dict[str, Any]) -> dict[str, Any]:
        token = str(given.get("token") or "")
        data = given.get("bytes") or list(token.encode())
        return {"token": token, "logprob": given.get("logprob"), "bytes": data}

    def likeliest(given: Any) -> list[dict[str, Any]]:
        return (
            [entry(each) for each in given[:top] if isinstance(each, dict)] if isinstance(given, list) else []
        )

    return [entry(each) | {"top_logprobs": likeliest(each.get("top_logprobs"))} for each in reply.tokens]
