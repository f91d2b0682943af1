"""Requests and replies in no server's dialect.

Stored replies and their keys are these types as JSON with defaults left out, so a new field
needs a default and no field may be renamed or moved.
"""

from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls", "refusal"]
Effort = Literal["none", "minimal", "low", "medium", "high"]
Purpose = Literal["embed", "rerank"]

# Chat templates add a few tokens to each message, and may add a default system prompt.
_TOKENS_PER_MESSAGE = 16
_TOKENS_PER_REQUEST = 64
_TOKENS_FOR_TOOL_USE = 768
_MOST_TOKENS_PER_IMAGE = 50_000
_MOST_TOKENS_PER_DOCUMENT = 1_000_000  # A small file can hold enough pages to fill any window.


class Image(Struct, frozen=True, omit_defaults=True):
    media_type: str
    data: bytes
    detail: str | None = None
    """How finely to look, for a server that offers the choice."""


class Document(Struct, frozen=True, omit_defaults=True):
    """A PDF, for a model that reads its pages itself."""

    media_type: str
    data: bytes
    name: str | None = None


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    arguments: str
    """JSON text, as the model wrote it."""
    signature: Any = None
    """Opaque data that the server wants back with this call."""


class Thought(Struct, frozen=True, omit_defaults=True):
    """One block of reasoning that the server kept apart from the answer."""

    text: str
    signature: Any = None
    """Opaque data that the server wants back with this block."""


class Message(Struct, frozen=True, omit_defaults=True):
    role: Role
    content: str
    images: tuple[Image, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    thoughts: tuple[Thought, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    """A tool's result that reports a failure."""
    name: str | None = None
    """A label for the speaker."""
    documents: tuple[Document, ...] = ()


class Request(Struct, frozen=True, omit_defaults=True):
    """What to ask. The route says of whom."""

    messages: tuple[Message, ...]
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_penalty: float | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None
    reasoning_budget: int | Effort | None = None
    """Tokens, or a level of effort."""
    schema: dict[str, Any] | None = None
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: str | None = None
    """`auto`, `none`, `required` or a tool's name."""
    extra_body: dict[str, Any] | None = None
    optional: tuple[str, ...] = ()
    """A preset's fields and a client's labels, which are left out where a server refuses them."""
    shared_prefix: int = 0
    """How many leading characters of the messages' content other waiting requests share."""
    logprobs: bool | None = None
    """True asks for the probability of each token of the reply."""
    purpose: Purpose | None = None
    """None for chat. Otherwise each user message is a text, and a reranker's query is the system message."""
    dimensions: int | None = None
    """How many numbers each vector is to have."""
    top_logprobs: int | None = None
    """With `logprobs`: the reply is to list its tokens, each with this many of the likeliest."""
    extras: dict[str, Any] | None = None
    """A gateway client's other settings, by their names in chat completions. Each is sent or refused."""
    is_conversation: bool = False
    """Someone is waiting on a later turn of a chat, so the next request is likely to repeat this one."""
    is_last_turn: bool = False
    """Its tools are only offered, so no request will carry on from the reply."""

    @property
    def texts(self) -> list[str]:
        """Those to embed or to rerank."""
        return [message.content for message in self.messages if message.role == "user"]

    def most_input_tokens(self) -> int:
        """A bound that needs no tokenizer: no token is shorter than a byte."""
        total = _TOKENS_PER_REQUEST
        for message in self.messages:
            total += _TOKENS_PER_MESSAGE + _byte_length(message.content)
            total += len(message.images) * _MOST_TOKENS_PER_IMAGE
            if message.documents:
                total += len(message.documents) * _MOST_TOKENS_PER_DOCUMENT
            for call in message.tool_calls:
                total += _TOKENS_PER_MESSAGE + _byte_length(call.name + call.arguments)
            for thought in message.thoughts:
                total += _byte_length(thought.text)
        if self.purpose == "rerank":  # The query is read again with each document.
            total += len(self.messages) * _byte_length(self.messages[0].content)
        if self.tools:
            total += _TOKENS_FOR_TOOL_USE + _byte_length(repr(self.tools))
        if self.schema is not None:
            total += _TOKENS_PER_REQUEST + _byte_length(repr(self.schema))
        return total


def _byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


class Usage(Struct, frozen=True, omit_defaults=True):
    input_tokens: int
    """The whole prompt, the parts read from and written to the server's cache included."""
    output_tokens: int
    """The whole reply, reasoning included."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0


class Reply(Struct, omit_defaults=True):
    """One complete reply, and who gave it."""

    text: str
    finish_reason: FinishReason
    usage: Usage | None = None
    thoughts: tuple[Thought, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    model: str = ""
    endpoint: str = ""
    fallback_from: str | None = None
    """The model (or, for the same model, the endpoint) that was asked first and did not answer."""
    reused: bool = False
    """It came from the store, where an earlier run left it."""
    untrimmed: str | None = None
    """`text` with the white space that the model put round it, if any. Later turns are sent this."""
    is_worded: bool = False
    """The dialect asked in words for something that the server has no setting for, such as a schema."""
    price_share: float = 1
    """How much of the model's price it was bought at: less than 1 in a batch."""
    usd: float | None = None
    """Its cost at today's price, so never stored. None with no price, and NaN with no token counts."""
    logprob: float | None = None
    """The sum over its tokens, if the request asked for it."""
    vectors: tuple[bytes, ...] = ()
    """For each text of a request with a `purpose`: its vector or score, as little-endian 32-bit floats."""
    weights: str | None = None
    """With vectors: the kind of server and its mark for the model's weights, if it has one."""
    tokens: tuple[dict[str, Any], ...] = ()
    """With `top_logprobs`: the server's entry for each token, in OpenAI's form."""

    @property
    def reasoning(self) -> str:
        return "\n\n".join(thought.text for thought in self.thoughts if thought.text)

    def as_message(self) -> Message:
        return Message(
            "assistant", self.untrimmed or self.text, tool_calls=self.tool_calls, thoughts=self.thoughts
        )
