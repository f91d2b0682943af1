"""Builds the body for Ollama's `/api/chat`."""

from typing import Any

from forge import Effort, HttpRequest, Message, Request, Target
from forge_plugins.dialects import prompting
from forge_plugins.dialects.addresses import key_headers, native_url
from forge_plugins.dialects.refusals import Refused, json_mode, setting_names, settings

OPTION_NAMES = setting_names(max_tokens="num_predict")


def build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    options = settings(request, OPTION_NAMES, refused, {})
    if target.settings.context_window:
        options["num_ctx"] = target.settings.context_window
    controls: dict[str, Any] = {"options": options, "truncate": False, "shift": False}
    notes: list[str] = []
    if (budget := request.reasoning_budget) is not None:
        think = _think(budget, target, refused)
        if think is not None:
            controls["think"] = think
        if think is not False:  # Most models take any level as plain "on".
            notes.append(prompting.reasoning_reminder(budget))
    if request.schema is not None:
        notes.append(prompting.schema_note(request.schema))
        # A format would keep the model from calling any tool.
        mode = "none" if prompting.may_call_tools(request) else json_mode(request, target, refused)
        if mode != "none":
            controls["format"] = request.schema if mode == "schema" else "json"
    if request.tools and (tools := prompting.offered_tools(request, target)[0]):
        controls["tools"] = [prompting.function_spec(tool) for tool in tools]

    messages = prompting.with_notes(request.messages, notes, refused)
    endpoint = target.endpoint
    body = {"model": target.model, "messages": _messages(messages), **controls, "stream": endpoint.stream}
    body = prompting.merged(body, request.extra_body)
    return HttpRequest(
        native_url(endpoint, "api/chat"),
        key_headers(endpoint, "ollama"),
        body,
        bool(body["stream"]),
        messages,
    )


def _think(budget: int | Effort, target: Target, refused: Refused) -> str | bool | None:
    effort = prompting.as_effort(budget)
    capabilities = target.info and target.info.capabilities
    if ("reasoning", budget) in refused or (
        effort != "none" and capabilities and "thinking" not in capabilities
    ):
        return None
    return False if effort == "none" else "low" if effort == "minimal" else effort


def _messages(messages: tuple[Message, ...]) -> list[dict[str, Any]]:
    tool_names: dict[str | None, str] = {}
    wire_messages = []
    for message in messages:
        wire: dict[str, Any] = {"role": message.role, "content": prompting.result_text(message)}
        if message.images:
            wire["images"] = [prompting.base64_of(image) for image in message.images]
        if message.tool_calls:
            tool_names.update((call.id, call.name) for call in message.tool_calls)
            wire["tool_calls"] = [
                {
                    "id": call.id,
                    "function": {"name": call.name, "arguments": prompting.parsed_arguments(call)},
                }
                for call in message.tool_calls
            ]
            if thinking := "".join(thought.text for thought in message.thoughts):
                wire["thinking"] = thinking
        if message.role == "tool":
            wire.update(tool_call_id=message.tool_call_id, tool_name=tool_names.get(message.tool_call_id, ""))
        wire_messages.append(wire)
    return wire_messages
