"""OpenAI's Responses protocol, with no state: reads the body of `POST /v1/responses`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, convert, field, json, to_builtins

from forge.core.chat import Message, Request, Thought, ToolCall
from forge.serve.gateway.content import (
    Conversation,
    OpenAIPart,
    Piece,
    RefusalPart,
    content_of,
    document_from,
    image_at,
)
from forge.serve.gateway.extras import AnyEffort, OpenAIBody, with_extras, within_range
from forge.serve.gateway.protocol import (
    SIGNATURE_MARK,
    ClientRequest,
    Count,
    RequestPart,
    decoded,
    described,
    id_and_signature,
    only_defaults,
    refuse,
    tool_choice_among,
    tool_spec,
    unpacked,
)
from forge.serve.gateway.responses.writer import ResponseWriter


class _Text(OpenAIPart, tag="input_text"):
    text: str

    def pieces(self) -> Sequence[Piece]:
        return (self.text,)


class _OutputText(_Text, tag="output_text"):
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None  # The official client adds its own reading to what it sends back.


class _Image(OpenAIPart, tag="input_image"):
    image_url: str = ""
    detail: str | None = None
    file_id: None = None

    def pieces(self) -> Sequence[Piece]:
        return (image_at(self.image_url, self.detail),)


class _File(OpenAIPart, tag="input_file"):
    file_data: str
    filename: str | None = None
    detail: str | None = None
    file_id: None = None

    def pieces(self) -> Sequence[Piece]:
        return (document_from(self.file_data, "file_data", self.filename),)


_Parts = str | list[_Text | _OutputText | RefusalPart | _Image | _File]


class _Item(RequestPart, kw_only=True):
    id: str | None = None
    status: str | None = None


class _Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts
    phase: str | None = None


class _Call(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None
    caller: Any = None
    namespace: None = None
    is_async: Literal[False] | None = field(default=None, name="async")


class _Result(_Item, tag="function_call_output"):
    call_id: str
    output: _Parts
    name: str | None = None
    caller: Any = None
    namespace: None = None


class _ReasoningText(RequestPart):
    text: str
    type: str = ""


class _Reasoning(_Item, tag="reasoning"):
    summary: list[_ReasoningText] | None = None
    content: list[_ReasoningText] | None = None
    encrypted_content: str | None = None


_Input = _Message | _Call | _Result | _Reasoning


class _Tool(RequestPart, tag="function", omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: Any = None
    allowed_callers: Any = None
    defer_loading: Any = None


class _Format(RequestPart, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _TextOptions(RequestPart, omit_defaults=True):
    format: _Format | None = None
    verbosity: str | None = None


class _ReasoningOptions(RequestPart, omit_defaults=True):
    effort: AnyEffort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class _Body(OpenAIBody):
    input: Annotated[list[_Input], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: _ReasoningOptions | None = None
    text: _TextOptions | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    include: list[str] | None = None
    background: bool | None = None
    # Labels, which change no answer.
    stream_options: Any = None
    max_tool_calls: Any = None  # It counts only OpenAI's own tools.
    truncation: Literal["auto", "disabled"] | None = None  # A prompt that is too long is an error either way.


class _Decoder:
    """Clients leave out a message's `type`, which msgspec needs to tell items apart."""

    _as_object = json.Decoder(dict[str, Any])

    def decode(self, data: bytes, /) -> _Body:
        body = self._as_object.decode(data)
        for name in ("previous_response_id", "conversation", "prompt"):
            if body.pop(name, None) is not None:
                refuse(name, "the gateway keeps no state; send the whole conversation as `input`")
        if isinstance(text := body.get("input"), str):
            body["input"] = [{"role": "user", "content": text}]
        for item in body["input"] if isinstance(body.get("input"), list) else ():
            if isinstance(item, dict):
                item.setdefault("type", "message" if "role" in item else "item_reference")
        return convert(body, _Body)


_ECHOED = (
    *("instructions", "temperature", "top_p", "max_output_tokens", "reasoning", "text", "top_logprobs"),
    *("metadata", "user", "safety_identifier", "prompt_cache_key"),
)


def read_response(data: bytes) -> tuple[ClientRequest, ResponseWriter]:
    body = decoded(_Decoder(), data)
    only_defaults(body, {"background": False})
    tools, choice = body.tools or [], body.tool_choice
    text, reasoning = body.text or _TextOptions(), body.reasoning or _ReasoningOptions()
    mode, name = (None, choice.name) if isinstance(choice, _Tool) else (choice, None)
    wants_logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in (body.include or ())
    conversation = _conversation(body)
    request = Request(
        conversation.messages(),
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        max_tokens=body.max_output_tokens,
        reasoning_budget=within_range(reasoning.effort),
        schema=_schema(text.format),
        tools=tuple(tool_spec(tool.name, tool.description, tool.parameters) for tool in tools),
        tool_choice=tool_choice_among([tool.name for tool in tools], mode, name),
        shared_prefix=conversation.cached,
        logprobs=wants_logprobs or None,
        top_logprobs=(body.top_logprobs or 0) if wants_logprobs else None,
    )
    for tool in tools:
        only_defaults(tool, {"allowed_callers": ["direct"], "defer_loading": False})
    # Nothing could fetch a stored response through the gateway.
    extras = body.extras() | {"verbosity": text.verbosity, "store": None, "metadata": None}
    strict = tuple(tool.name for tool in tools if tool.strict)
    asked = ClientRequest(
        with_extras(request, extras, reasoning.effort), body.model, bool(body.stream), strict_tools=strict
    )
    settings = {name: getattr(body, name) for name in _ECHOED} | {
        "tools": tools,
        "tool_choice": choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
    }
    as_summary = bool(reasoning.summary or reasoning.generate_summary)
    return asked, ResponseWriter(to_builtins(settings), request.top_logprobs, as_summary)


def _schema(wanted: _Format | None) -> dict[str, Any] | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.schema is not None):
        refuse("text.format", "`schema` and the type `json_schema` go together")
    if wanted.schema is not None:
        return described(wanted.schema, wanted.description)
    return {"type": "object"} if wanted.type == "json_object" else None


def _conversation(body: _Body) -> Conversation:
    conversation = Conversation()
    if body.instructions:
        conversation.add(Message("system", body.instructions), content_of(body.instructions))
    for is_assistants, items in groupby(body.input, _is_assistants):
        if is_assistants:
            _add_turn(list(items), conversation)
            continue
        for item in items:
            if isinstance(item, _Result):
                content, id = content_of(item.output), id_and_signature(item.call_id, "call_id")[0]
                conversation.add(Message("tool", content.text, tool_call_id=id), content)
            elif isinstance(item, _Message):
                content = content_of(item.content)
                conversation.add(Message("user" if item.role == "user" else "system", content.text), content)
    return conversation


def _is_assistants(item: _Input) -> bool:
    return item.role == "assistant" if isinstance(item, _Message) else not isinstance(item, _Result)


def _add_turn(items: list[_Input], conversation: Conversation) -> None:
    """One reply's reasoning, text and calls are separate items here, and one message everywhere else."""
    parts: list[_Text | RefusalPart | _Image | _File] = []
    thoughts: list[Thought] = []
    calls: list[ToolCall] = []
    for item in items:
        match item:
            case _Message():
                parts += [_Text(item.content)] if isinstance(item.content, str) else item.content
            case _Reasoning():
                thoughts += _thoughts(item)
            case _Call():
                id, signature = id_and_signature(item.call_id, "call_id")
                calls.append(ToolCall(id, item.name, item.arguments, signature))
    content = content_of(parts)
    conversation.add(
        Message("assistant", content.text, tool_calls=tuple(calls), thoughts=tuple(thoughts)), content
    )


def _thoughts(item: _Reasoning) -> list[Thought]:
    """Content that another service encrypted means nothing to the endpoint, so only its text goes on."""
    if (sealed := item.encrypted_content or "").startswith(SIGNATURE_MARK):
        return [unpacked(sealed, "encrypted_content", Thought)]
    text = "\n\n".join(part.text for part in item.content or item.summary or ())
    return [Thought(text)] if text else []
