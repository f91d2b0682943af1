"""Anthropic's Messages API, and the servers that imitate it: the dialect and its requests."""

import re
from functools import lru_cache
from typing import Any

from msgspec import Struct

from forge import (
    BatchApi,
    CallError,
    Dialect,
    Document,
    Effort,
    HttpRequest,
    Image,
    JsonMode,
    Message,
    ModelInfo,
    Request,
    StageContext,
    Target,
    Thought,
    ToolCall,
    Translator,
)
from forge.dialects import anthropic_url, classify, key_headers
from forge_plugins.dialects import caching, extras, prompting, replay, schemas
from forge_plugins.dialects.anthropic.reply import anthropic_translator
from forge_plugins.dialects.learning import (
    Refusals,
    Refused,
    budget_to_send,
    json_mode,
    leave_out,
    setting_names,
    settings,
)


class AnthropicDialect:
    classify = staticmethod(classify)

    def __init__(self, context: StageContext[Dialect]) -> None:
        self._refusals = Refusals()
        self._context = context

    def build(self, request: Request, target: Target) -> HttpRequest:
        return _build_request(request, target, self._refusals.of(target))

    def translator(self, target: Target, streamed: bool) -> Translator:
        return anthropic_translator(target, streamed)

    def batch_api(self, target: Target) -> BatchApi | None:
        from forge_plugins.dialects.batches import AnthropicBatches

        return AnthropicBatches(self._context.http, target) if target.server.kind == "anthropic" else None

    def learn(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> None:
        mode: JsonMode = "schema" if "format" in (sent.body.get("output_config") or ()) else "none"
        self._refusals.learn(error, request, target, sent=sent.body, names=_FIELD_NAMES, mode=mode)


_FIELD_NAMES = setting_names(stop="stop_sequences")

_UNSENDABLE = dict.fromkeys(
    ("seed", "frequency_penalty", "presence_penalty", "repeat_penalty"), "Anthropic's API has no such setting"
)
_ANSWER_TOKENS = 8192
_LEAST_THINKING = 1024
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def _build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    traits = _traits_of(target.model, target.server.kind, target.info)
    if request.logprobs:
        leave_out(request, "logprobs", "Anthropic's API gives no log probabilities")
    controls = settings(request, _FIELD_NAMES, refused, _UNSENDABLE)
    controls.setdefault("max_tokens", _default_max_tokens(request, target, traits))
    notes: list[str] = []
    if (asked := request.reasoning_budget) is not None:
        must_think = traits.always_thinks and prompting.as_effort(asked) == "none"
        budget = budget_to_send("low" if must_think else asked, refused)
        thinking = {} if budget is None else _thinking(budget, request, traits, controls["max_tokens"])
        controls.update(thinking)
        if budget != asked or not (thinking and traits.is_claude):
            notes.append(prompting.reasoning_reminder(asked))
    if traits.is_claude:
        _settle_sampling(controls, request, traits)
    if request.schema is not None:
        fitted = _fitted(request.schema, request, target, traits, refused)
        if fitted:
            controls.setdefault("output_config", {})["format"] = {
                "type": "json_schema",
                "schema": fitted.schema,
            }
        if not fitted or fitted.loosened or not traits.is_claude:
            notes.append(prompting.schema_note(request.schema))
    if request.tools:
        controls.update(_tools(request, target))

    extras.check_documents(request, target, "anthropic")
    messages = prompting.with_notes(request.messages, notes, refused)
    caches = traits.is_claude and "cache_control" not in refused
    mark = caching.end_of_prefix(request, messages) if caches else (-1, 0)
    endpoint = target.endpoint
    body = {"model": target.model, **_conversation(messages, mark, refused), **controls}
    body = extras.with_extras({**body, "stream": endpoint.stream}, request, target, "anthropic", refused)
    headers = key_headers(endpoint, "anthropic")
    return HttpRequest(anthropic_url(endpoint, "messages"), headers, body, bool(body["stream"]), messages)


def _default_max_tokens(request: Request, target: Target, traits: _Traits) -> int:
    # Adaptive models may think unasked, and thinking counts against the cap.
    unasked: Effort = "medium" if traits.adaptive else "none"
    budget = unasked if request.reasoning_budget is None else request.reasoning_budget
    tokens = _ANSWER_TOKENS + prompting.as_tokens(budget)
    window = target.info.window if target.info else None
    if window and target.server.kind == "vllm":  # It refuses a cap that the window cannot hold.
        tokens = min(tokens, max(window - request.most_input_tokens(), window // 8))
    return min(tokens, traits.max_output or tokens)


def _thinking(budget: int | Effort, request: Request, traits: _Traits, max_tokens: int) -> dict[str, Any]:
    """The model's own control, or nothing where this request leaves no room for one."""
    effort = prompting.as_effort(budget)
    if not traits.thinks:
        return {}
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    if request.tools and request.tool_choice not in (None, "auto", "none"):
        return {}
    if traits.adaptive:
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": "low" if effort == "minimal" else effort},
        }
    if max_tokens <= _LEAST_THINKING:
        return {}
    tokens = prompting.as_tokens(budget)
    if tokens >= max_tokens:
        tokens = max_tokens * 3 // 4
    return {"thinking": {"type": "enabled", "budget_tokens": max(_LEAST_THINKING, tokens)}}


def _settle_sampling(controls: dict[str, Any], request: Request, traits: _Traits) -> None:
    """Takes out a preset's settings that Claude refuses. The user's own go, for the server to judge."""
    if controls.get("thinking", {}).get("type") in ("enabled", "adaptive"):
        allowed = {
            "temperature": request.temperature == 1,
            "top_p": (request.top_p or 0) >= 0.95,
            "top_k": False,
        }
        for field, is_allowed in allowed.items():
            if field in controls and not is_allowed:
                leave_out(request, field, "Claude takes no such value while it thinks (reasoning_budget)")
                del controls[field]
    from_preset = [field for field in ("top_p", "temperature", "top_k") if field in request.optional]
    for field in from_preset:
        clashes = field != "top_k" and "temperature" in controls and "top_p" in controls
        if clashes or not traits.takes_sampling:
            controls.pop(field, None)


def _fitted(
    schema: dict[str, Any], request: Request, target: Target, traits: _Traits, refused: Refused
) -> schemas.Fitted | None:
    if not traits.structured or (prompting.may_call_tools(request) and not traits.is_claude):
        return None
    return schemas.fit(schema, schemas.ANTHROPIC) if json_mode(request, target, refused) == "schema" else None


def _tools(request: Request, target: Target) -> dict[str, Any]:
    tools, choice = prompting.offered_tools(request, target)
    specs = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        for tool in tools
    ]
    controls: dict[str, Any] = {"tools": specs} if specs else {}
    if choice:
        controls["tool_choice"] = (
            {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}
        )
    return controls


# What a model behind the Messages API takes: as its listing says, or else as its name implies.

_VERSION = r"claude-(?:[a-z]+-)?(\d{1,2})(?!\d)(?:[-.](\d)(?!\d))?"


class _Traits(Struct, frozen=True):
    is_claude: bool
    """Claude's rules on sampling and caching apply, and it is shown the schema that it is held to."""
    thinks: bool
    adaptive: bool
    structured: bool
    takes_sampling: bool
    max_output: int | None
    always_thinks: bool = False


@lru_cache(maxsize=256)
def _traits_of(model: str, kind: str, info: ModelInfo | None) -> _Traits:
    max_output = info.max_output if info else None
    if kind != "anthropic" and "claude" not in model.lower():
        return _Traits(False, True, False, True, True, max_output)
    found = re.search(_VERSION, model.lower())
    version = (int(found[1]), int(found[2] or 0)) if found else (4, 5)
    if listed := (info.capabilities if info and kind == "anthropic" else None):
        adaptive, structured = "adaptive-thinking" in listed, "structured-outputs" in listed
        thinks = adaptive or "thinking" in listed
    else:
        thinks, adaptive, structured = version >= (3, 7), version >= (4, 6), version >= (4, 1)
    by_version = 4096 if version < (3, 5) else 8192 if version < (3, 7) else 32_000
    always = "always-thinks" in (listed or ())
    return _Traits(True, thinks, adaptive, structured, version < (4, 7), max_output or by_version, always)


_Block = dict[str, Any]


def _conversation(messages: tuple[Message, ...], mark: tuple[int, int], refused: Refused) -> dict[str, Any]:
    """Turns messages into Anthropic's `system` and turns of content blocks, with a mark for its cache."""

    marked, offset = mark
    system: list[_Block] = []
    turns: list[dict[str, Any]] = []
    ids = _ToolIds()
    for number, message in enumerate(messages):
        blocks = _blocks(message, offset if number == marked else 0, ids, refused)
        role = "assistant" if message.role == "assistant" else "user"
        if message.role == "system":
            if system and blocks:
                blocks[0]["text"] = "\n\n" + blocks[0]["text"]
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks or role == "user":
            turns.append({"role": role, "content": blocks})
    for turn in turns:
        if len(turn["content"]) <= 1:
            turn["content"] = _plain_if_possible(turn["content"])
    return {"system": _plain_if_possible(system), "messages": turns} if system else {"messages": turns}


def _plain_if_possible(blocks: list[_Block]) -> str | list[_Block]:
    if all(block.keys() == {"type", "text"} for block in blocks):
        return "".join(block["text"] for block in blocks)
    return blocks


class _ToolIds:
    """Ids from another server may repeat between turns, or hold characters that this API refuses."""

    def __init__(self) -> None:
        self._latest: dict[str, str] = {}
        self._used: set[str] = set()

    def of_call(self, given: str) -> str:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", given)
        while not name or name in self._used:
            name += f"_{len(self._used)}"
        self._used.add(name)
        self._latest[given] = name
        return name

    def of_result(self, given: str) -> str:
        return self._latest.get(given, given)


def _blocks(message: Message, cut: int, ids: _ToolIds, refused: Refused) -> list[_Block]:
    text = message.content
    if message.role == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": ids.of_result(message.tool_call_id or ""),
            "content": text,
        }
        return [{**result, "is_error": True} if message.is_error else result]
    blocks: list[_Block] = []
    for document in message.documents:
        title = {"title": document.name} if document.name else {}
        blocks.append({"type": "document", "source": _source(document), **title})
    for image in message.images:
        blocks.append({"type": "image", "source": _source(image)})
    for part in replay.in_order(message, "anthropic", refused):
        if isinstance(part, Thought):
            blocks += filter(None, [_thinking_block(part)])
        elif isinstance(part, ToolCall):
            arguments = prompting.parsed_arguments(part)
            blocks.append(
                {"type": "tool_use", "id": ids.of_call(part.id), "name": part.name, "input": arguments}
            )
        elif cut and part == text:
            blocks += caching.Caching(0, cut, caching.CLAUDES_MARK).parts(text, "text")
        else:
            blocks.append({"type": "text", "text": part})
    return blocks


def _source(file: Image | Document) -> _Block:
    return {"type": "base64", "media_type": file.media_type, "data": prompting.base64_of(file)}


def _thinking_block(thought: Thought) -> _Block | None:
    own = prompting.own_signature(thought.signature, "anthropic")
    if "data" in own:
        return {"type": "redacted_thinking", "data": own["data"]}
    if "signature" in own:
        return {"type": "thinking", "thinking": thought.text, "signature": own["signature"]}
    return None
