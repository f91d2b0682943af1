"""What a script is given, a `Call`, and what it can tell the fake server to do with it."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import msgspec

Json = dict[str, Any]


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def count_tokens(text: str) -> int:
    """One token a word, and one more for each further eight characters of a long word."""
    return len(re.findall(r"\S{1,8}", text))


def text_of(content: str | list[Json] | None) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or text_of(part.get("content")) for part in content)
    return content or ""


@dataclass
class Call:
    """One request to a model, refused or not."""

    number: int  # from 1, in order of arrival
    model: str
    api: str  # "openai", "responses", "anthropic" or "ollama"
    path: str
    streamed: bool
    body: Json
    headers: Mapping[str, str] = field(repr=False)  # any letter case finds a header
    query: Mapping[str, str] = field(default_factory=dict)
    batch: str | None = None  # the id of the batch that it came in
    disconnected: bool = False  # the client left before the reply ended

    @property
    def messages(self) -> list[dict[str, str]]:
        """Each message as `{"role", "content"}` with its text alone, the system prompt included."""
        return plain_messages(self.body)

    @property
    def prompt(self) -> str:
        """The text of the last user message."""
        return next((m["content"] for m in reversed(self.messages) if m["role"] == "user"), "")

    @property
    def texts(self) -> list[str]:
        """Those to embed or to rerank. A chat request has none."""
        if self.api == "responses":
            return []
        given = self.body.get("documents") or self.body.get("input") or []
        return [given] if isinstance(given, str) else list(given)

    @property
    def system(self) -> str:
        return "\n\n".join(m["content"] for m in self.messages if m["role"] in ("system", "developer"))

    @property
    def input_tokens(self) -> int:
        return count_input(self.body)

    @property
    def max_tokens(self) -> int | None:
        cap: int | None = self.body.get("max_completion_tokens") or self.body.get("max_tokens")
        return (
            cap or self.body.get("max_output_tokens") or (self.body.get("options") or {}).get("num_predict")
        )

    @property
    def has_images(self) -> bool:
        return any(
            message.get("images") or _has_part(message, "image", "image_url", "input_image")
            for message in sent_messages(self.body)
        )


def sent_messages(body: Json) -> list[Json]:
    """With the system prompt. A response's items are given as the messages that they stand for."""
    system = body.get("system") or body.get("instructions")
    messages = [{"role": "system", "content": system}] if system else []
    given = body.get("messages") or body.get("input") or ()
    for item in [given] if isinstance(given, str) else given:
        if not isinstance(item, dict):
            messages.append({"role": "user", "content": str(item)})
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "content": item["output"]})
        elif item.get("type") == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
        elif "role" in item:
            messages.append(item)
    return messages


def plain_messages(body: Json) -> list[dict[str, str]]:
    return [
        {"role": "tool" if _has_part(m, "tool_result") else m["role"], "content": text_of(m.get("content"))}
        for m in sent_messages(body)
    ]


def prompt_text(body: Json) -> str:
    """All the text that counts towards the window."""
    tools = [to_json(body["tools"])] if body.get("tools") else []
    return "\n".join([*tools, *(message["content"] for message in plain_messages(body))])


def count_input(body: Json) -> int:
    return count_tokens(prompt_text(body))


def _has_part(message: Json, *types: str) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part.get("type") in types for part in content)


# What a script can tell the fake server to do with one chat request.


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks for. Text arguments are sent as they are, valid JSON or not."""

    name: str
    arguments: Json | str = field(default_factory=dict)
    id: str | None = None

    @property
    def arguments_text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else to_json(self.arguments)

    @property
    def arguments_value(self) -> object:
        """For the routes that carry arguments as an object."""
        try:
            return msgspec.json.decode(self.arguments_text or "{}")
        except msgspec.DecodeError:
            return self.arguments


@dataclass(frozen=True)
class Usage:
    """Token counts. `input_tokens` is the whole prompt, the cached tokens included."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0


@dataclass(frozen=True)
class Answer:
    """A complete reply. The server fills in the finish reason, usage and model where they are None."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    finish_reason: str | None = None  # OpenAI's word for it; each route translates
    usage: Usage | None = None
    model: str | None = None
    delay: float = 0  # seconds before the headers
    token_delay: float = 0  # seconds before each streamed piece
    chunk_size: int | None = None  # characters in a streamed piece; by default a word
    signature: str = "fake-signature"  # of the reasoning, on Anthropic's route and in a response
    redacted_reasoning: str = ""  # on the Anthropic route


@dataclass(frozen=True)
class Failure:
    """An error status, with a body in the shape that the route uses."""

    status: int = 500
    message: str = "The server had an error."
    _: KW_ONLY
    code: str | None = None
    type: str | None = None
    retry_after: float | str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    extra: Json = field(default_factory=dict)  # more fields for the error object
    delay: float = 0


@dataclass(frozen=True)
class Raw:
    """Exact bytes, one write for each chunk. The content type defaults to the one that the client expects."""

    chunks: str | bytes | Sequence[str | bytes] = ()
    status: int = 200
    content_type: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0
    chunk_delay: float = 0


@dataclass(frozen=True)
class Cut:
    """Send `text`, then drop the connection. With `clean`, the HTTP body ends properly but too early."""

    text: str = ""
    clean: bool = False


@dataclass(frozen=True)
class Loop:
    """Repeat `token` 31 times, then end with no finish reason and no counts, as Ollama does."""

    token: str = "0"


@dataclass(frozen=True)
class StreamError:
    """Answer 200, open the reply, send `text`, then an error. A blocking call gets 200 and an error body."""

    message: str = "The server is overloaded."
    _: KW_ONLY
    text: str = ""
    status: int = 500  # the status that the error would have had
    code: str | None = None
    type: str | None = None


@dataclass(frozen=True)
class Stall:
    """Send `text`, then nothing more."""

    text: str = "Hello"


@dataclass(frozen=True)
class Silence:
    """Send the headers, then nothing."""


@dataclass(frozen=True)
class KeepAlive:
    """Send the headers, then only keep-alives, one in `every` seconds."""

    every: float = 0.02


@dataclass(frozen=True)
class Drop:
    """Close the connection before any header."""


Action = Answer | Failure | Raw | Cut | Loop | StreamError | Stall | Silence | KeepAlive | Drop
Scripted = Action | str | Json | list[Any]
Script = Scripted | Callable[[Call], Scripted | Awaitable[Scripted]] | None


def as_action(scripted: object) -> Action:
    if isinstance(scripted, Action):
        return scripted
    if isinstance(scripted, str):
        return Answer(scripted)
    if isinstance(scripted, dict | list):
        return Answer(to_json(scripted))
    raise TypeError(f"A script must give text, a dict, a list, an Answer or a fault, not {scripted!r}")
