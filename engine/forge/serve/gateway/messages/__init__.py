"""Anthropic's protocol: reads the body of `POST /v1/messages`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, json

from forge.core.chat import Effort, Message, Request, Thought, ToolCall, ToolSpec
from forge.serve.errors import HttpError
from forge.serve.gateway.content import (
    Conversation,
    Piece,
    content_of,
    document_from,
    document_text,
    image_from,
)
from forge.serve.gateway.extras import AnyEffort, with_extras, within_range
from forge.serve.gateway.protocol import (
    SIGNATURE_MARK,
    ClientRequest,
    Count,
    ModelName,
    RequestPart,
    decoded,
    id_and_signature,
    only_defaults,
    refuse,
    tool_choice_among,
    unpacked,
)


class _Cacheable(RequestPart, kw_only=True):
    cache_control: Any = None

    @property
    def ends_cache(self) -> bool:
        return bool(self.cache_control)

    def pieces(self) -> Sequence[Piece]:
        return ()


class _Text(_Cacheable, tag="text"):
    text: str
    citations: Annotated[list[Any], Meta(max_length=0)] | None = None
    parsed_output: Any = None  # The official client adds its own reading to what it sends back.

    def pieces(self) -> Sequence[Piece]:
        return (self.text,)


class _Source(RequestPart, tag="base64"):
    data: str
    media_type: str = ""


class _Image(_Cacheable, tag="image"):
    source: _Source

    def pieces(self) -> Sequence[Piece]:
        return (image_from(self.source.data, "source"),)


class _TextSource(_Source, tag="text"):
    pass


class _BlockSource(RequestPart, tag="content"):
    content: str | list[_Text | _Image]


class _Document(_Cacheable, tag="document"):
    source: _Source | _TextSource | _BlockSource
    title: str | None = None
    context: str | None = None
    citations: dict[str, bool] | None = None

    def pieces(self) -> Sequence[Piece]:
        if self.citations and self.citations.get("enabled"):
            refuse("citations", "a reply through the gateway has none")
        context = [self.context] if self.context else []
        match self.source:
            case _BlockSource():
                content = content_of(self.source.content)
                return (*context, document_text(content.text, self.title), *content.images)
            case _TextSource():
                return (*context, document_text(self.source.data, self.title))
        return (*context, document_from(self.source.data, "source", self.title))


class _Thinking(_Cacheable, tag="thinking"):
    thinking: str
    signature: str | None = None


class _Redacted(_Cacheable, tag="redacted_thinking"):
    data: str


class _ToolUse(_Cacheable, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None
    toolset_name: None = None


class _ToolResult(_Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image | _Document] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    toolset_name: None = None


class _User(RequestPart, tag_field="role", tag="user"):
    content: str | list[_Text | _Image | _Document | _ToolResult]


class _Assistant(RequestPart, tag_field="role", tag="assistant"):
    content: str | list[_Text | _Thinking | _Redacted | _ToolUse]


class _Tool(_Cacheable):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    type: Literal["custom"] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    eager_input_streaming: bool | None = None
    allowed_callers: Any = None
    defer_loading: Any = None

    def spec(self) -> ToolSpec:
        only_defaults(self, {"allowed_callers": ["direct"], "defer_loading": False})
        examples = (f"Example input: {json.encode(each).decode()}" for each in self.input_examples or ())
        return ToolSpec(self.name, "\n".join(filter(None, (self.description, *examples))), self.input_schema)


class _Definition(RequestPart, tag="tool_definition"):
    definition: _Tool


class _Reference(RequestPart, tag="tool_reference"):
    name: str


class _ToolAddition(_Cacheable, tag="tool_addition"):
    tool: _Definition


class _ToolRemoval(_Cacheable, tag="tool_removal"):
    tool: _Reference


class _System(RequestPart, tag_field="role", tag="system"):
    content: str | list[_Text | _ToolAddition | _ToolRemoval]


class _ToolChoice(RequestPart):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Reasoning(RequestPart):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class _Format(RequestPart):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(RequestPart):
    format: _Format | None = None
    effort: AnyEffort | None = None


class _Body(_Cacheable):
    messages: Annotated[list[_User | _Assistant | _System], Meta(min_length=1)]
    model: ModelName | None = None
    system: str | list[_Text] | None = None
    stream: bool | None = None
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: tuple[str, ...] | None = None
    thinking: _Reasoning | None = None
    output_config: _Output | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    metadata: dict[str, Any] | None = None
    service_tier: Literal["auto", "standard_only"] | None = None
    inference_geo: str | None = None
    speed: Literal["standard", "fast"] | None = None
    thread: Any = None


_DECODER = json.Decoder(_Body)


def read_message(data: bytes) -> ClientRequest:
    body = decoded(_DECODER, data)
    if body.thread is not None:
        # On this code, the official client's tool runner asks again with the whole conversation.
        message = "forge cannot honour `thread`: the gateway keeps no state; send the whole conversation"
        raise HttpError(400, message, details={"error_code": "thread_unsupported_request"})
    conversation, tools = Conversation(), body.tools or []
    _add_system(body.system or "", conversation)
    for turn in body.messages:
        if isinstance(turn, _User):
            _add_user(turn, conversation)
        elif isinstance(turn, _Assistant):
            _add_assistant(turn, conversation)
        else:
            _add_system(turn.content, conversation)
            tools = _changed(tools, turn)
    output, choice = body.output_config or _Output(), body.tool_choice
    budget = _budget(body.thinking, within_range(output.effort))
    request = Request(
        conversation.messages(),
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or (),
        reasoning_budget=budget,
        schema=output.format.schema if output.format else None,
        tools=tuple(tool.spec() for tool in tools),
        tool_choice=_tool_choice(choice, tools) if choice else None,
        shared_prefix=conversation.length if body.cache_control else conversation.cached,
    )
    extras = {
        "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
        "user": body.metadata and body.metadata.get("user_id"),
        "service_tier": "default" if body.service_tier == "standard_only" else None,
        "inference_geo": body.inference_geo,
    }
    strict = tuple(tool.name for tool in tools if tool.strict)
    request = with_extras(request, extras, None if budget == "none" else output.effort)
    return ClientRequest(request, body.model, bool(body.stream), strict_tools=strict)


def _changed(tools: list[_Tool], turn: _System) -> list[_Tool]:
    """The tools that are on offer after this turn."""
    for block in turn.content:
        if isinstance(block, _ToolAddition):
            added = block.tool.definition
            tools = [*(tool for tool in tools if tool.name != added.name), added]
        elif isinstance(block, _ToolRemoval):
            tools = [tool for tool in tools if tool.name != block.tool.name]
    return tools


def _budget(thinking: _Reasoning | None, effort: Effort | None) -> int | Effort | None:
    if thinking is None:
        return effort
    return "none" if thinking.type == "disabled" else thinking.budget_tokens or effort or "high"


def _tool_choice(choice: _ToolChoice, tools: list[_Tool]) -> str | None:
    if (choice.type == "tool") != (choice.name is not None):
        refuse("tool_choice", "`name` and the type `tool` go together")
    mode = "required" if choice.type == "any" else choice.type
    return tool_choice_among([tool.name for tool in tools], mode, choice.name)


def _add_system(blocks: str | Sequence[_Cacheable], conversation: Conversation) -> None:
    if (content := content_of(blocks)).text:
        conversation.add(Message("system", content.text), content)


def _add_user(turn: _User, conversation: Conversation) -> None:
    blocks = () if isinstance(turn.content, str) else turn.content
    results = [block for block in blocks if isinstance(block, _ToolResult)]
    for block in results:
        content, id = content_of(block.content or ""), id_and_signature(block.tool_use_id, "tool_use_id")[0]
        if block.ends_cache:
            content.marked = max(1, len(content.text))
        is_error = bool(block.is_error) or block.status == "failed"
        conversation.add(Message("tool", content.text, tool_call_id=id, is_error=is_error), content)
    if results:
        content = content_of([block for block in blocks if not isinstance(block, _ToolResult)])
    else:
        content = content_of(turn.content)
    if content.text or content.has_files or not results:
        conversation.add(Message("user", content.text), content)


def _add_assistant(turn: _Assistant, conversation: Conversation) -> None:
    thoughts: list[Thought] = []
    calls: list[ToolCall] = []
    for block in () if isinstance(turn.content, str) else turn.content:
        match block:
            case _Thinking():
                thoughts.append(_signed_thought(block.thinking, block.signature or ""))
            case _Redacted():
                thoughts.append(_redacted_thought(block.data))
            case _ToolUse():
                id, signature = id_and_signature(block.id, "tool_use.id")
                calls.append(ToolCall(id, block.name, json.encode(block.input).decode(), signature))
    content = content_of(turn.content)
    conversation.add(
        Message("assistant", content.text, tool_calls=tuple(calls), thoughts=tuple(thoughts)), content
    )


def _signed_thought(text: str, signature: str) -> Thought:
    if signature.startswith(SIGNATURE_MARK):
        return Thought(text, unpacked(signature, "signature"))
    return Thought(text, {"anthropic": {"signature": signature}} if signature else None)


def _redacted_thought(data: str) -> Thought:
    return Thought("", {"anthropic": {"data": data}})
