"""Requests to OpenAI's Responses API. The server keeps nothing, so each holds the whole conversation."""

from typing import Any

from forge import (
    CallError,
    ErrorCode,
    HttpRequest,
    Image,
    JsonMode,
    Message,
    Request,
    Target,
    Thought,
    ToolCall,
)
from forge.dialects import key_headers
from forge_plugins.dialects import caching, extras, prompting, replay
from forge_plugins.dialects.learning import Refused, budget_to_send, setting_names, settings
from forge_plugins.dialects.openai import flavours
from forge_plugins.dialects.openai.responses_reply import ResponseLimits

FIELD_NAMES = setting_names(max_tokens="max_output_tokens")
_UNSENDABLE = dict.fromkeys(
    ("stop", "seed", "top_k", "frequency_penalty", "presence_penalty", "repeat_penalty"),
    "the Responses API has no such setting",
)
_LLAMA = ("llama-server", "llama-router")

_Item = dict[str, Any]


def build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    kind = target.server.kind
    controls = settings(request, FIELD_NAMES, refused, _UNSENDABLE)
    if kind in (*_LLAMA, "ollama") and target.info and target.info.window:
        # They never say that a reply was cut, so no default of their own may cut it.
        controls.setdefault("max_output_tokens", target.info.window)
    notes: list[str] = []
    if (asked := request.reasoning_budget) is not None:
        if (budget := budget_to_send(asked, refused)) is not None:
            controls["reasoning"] = {"effort": prompting.as_effort(budget)}
        if budget != asked or kind not in ("openai", "azure"):
            notes.append(prompting.reasoning_reminder(asked))
    if request.schema is not None:
        wanted, shown = flavours.response_format(request.schema, request, target, refused)
        if wanted and kind in _LLAMA:  # It ignores `text.format`, but passes this on to its chat route.
            controls["response_format"] = wanted
        elif wanted:
            controls["text"] = {"format": {"type": wanted["type"], **wanted.get("json_schema", {})}}
        if not shown:
            notes.append(prompting.schema_note(request.schema))
    if request.tools:
        controls.update(_tools(request, target))
    if request.logprobs:
        controls["include"] = ["message.output_text.logprobs"]
        if request.top_logprobs:
            controls["top_logprobs"] = request.top_logprobs

    extras.check_documents(request, target, "responses")
    messages = prompting.with_notes(request.messages, notes, refused)
    cache = caching.for_openai(request, messages, target, refused)
    has_phases = prompting.gpt_version(target.model) >= (5, 3)
    items: list[_Item] = []
    for number, message in enumerate(messages):
        if cache and number == cache.message:
            items.append(_message(message.role, cache.parts(message.content, "input_text")))
        elif message.role == "assistant":
            items += _output_items(message, refused, has_phases=has_phases)
        else:
            items.append(_input_item(message))
    body = {"model": target.model, "input": items, **controls, **(cache.options if cache else {})}
    body |= {"store": False, "stream": prompting.streams(request, target)}
    body = extras.with_extras(body, request, target, "responses", refused)
    if body["store"] is not False:
        raise CallError(ErrorCode.INVALID_REQUEST, "'store' cannot be sent: forge has no response stored")
    cap = body.get("max_output_tokens")
    return HttpRequest(
        flavours.url_of(target, "responses"),
        key_headers(target.endpoint, "openai"),
        body,
        bool(body["stream"]),
        messages,
        ResponseLimits(cap if isinstance(cap, int) else None),
    )


def json_mode_of(body: dict[str, Any]) -> JsonMode:
    text = body.get("text")
    wanted = body.get("response_format") or (text.get("format") if isinstance(text, dict) else None)
    if not isinstance(wanted, dict):
        return "none"
    return "schema" if wanted.get("type") == "json_schema" else "object"


def _tools(request: Request, target: Target) -> dict[str, Any]:
    tools, choice = prompting.offered_tools(request, target)
    # Left unsaid, `strict` is on here, and makes every optional argument required.
    specs = [
        {"type": "function", **prompting.function_spec(tool)["function"], "strict": False} for tool in tools
    ]
    controls: dict[str, Any] = {"tools": specs} if specs else {}
    if choice:
        is_name = choice not in ("auto", "none", "required")
        controls["tool_choice"] = {"type": "function", "name": choice} if is_name else choice
    return controls


def _message(role: str, content: str | list[_Item]) -> _Item:
    return {"type": "message", "role": role, "content": content}


def _input_item(message: Message) -> _Item:
    if message.role == "tool":
        output = prompting.result_text(message)
        return {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
    if not (message.images or message.documents):
        return _message(message.role, message.content)
    files = [{"type": "input_file", **extras.file_of(each)} for each in message.documents]
    text = [{"type": "input_text", "text": message.content}] if message.content else []
    return _message(message.role, [*files, *text, *map(_image_part, message.images)])


def _image_part(image: Image) -> _Item:
    return {"type": "input_image", "image_url": prompting.data_url(image), "detail": image.detail or "auto"}


def _output_items(message: Message, refused: Refused, *, has_phases: bool) -> list[_Item]:
    items = []
    for part in replay.in_order(message, "responses", refused):
        if isinstance(part, Thought):
            if item := prompting.own_signature(part.signature, "responses").get("item"):
                items.append(item)
        elif isinstance(part, ToolCall):
            arguments = part.arguments if prompting.parsed_arguments(part) else "{}"
            items.append(
                {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments}
            )
        else:
            phase = {"phase": "final_answer"} if has_phases and not message.tool_calls else {}
            items.append(_message("assistant", [{"type": "output_text", "text": part}]) | phase)
    return items
