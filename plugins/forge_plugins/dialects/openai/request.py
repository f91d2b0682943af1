"""Builds the body of a chat completion."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from forge import HttpRequest, Message, Request, Target, ToolCall
from forge_plugins.dialects import prompting, schemas
from forge_plugins.dialects.addresses import api_url, is_azure, key_headers
from forge_plugins.dialects.openai.flavours import Flavour, flavour_of, unsendable
from forge_plugins.dialects.refusals import Refused, json_mode, settings

_OTHER_CAP = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


def build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    flavour, endpoint = flavour_of(target), target.endpoint
    controls = settings(request, field_names(flavour, refused), refused, unsendable(flavour, target))
    controls.update(flavour.always_sent)
    notes: list[str] = []
    if (budget := request.reasoning_budget) is not None:
        has_control = ("reasoning", budget) not in refused
        if has_control:
            controls.update(flavour.reasoning(budget))
        if not has_control or flavour.may_ignore_reasoning:
            notes.append(prompting.reasoning_reminder(budget))
    if request.schema is not None:
        response_format, shown = _response_format(request.schema, request, target, refused)
        if response_format:
            controls["response_format"] = response_format
        if not shown:
            notes.append(prompting.schema_note(request.schema))
    if request.tools:
        controls.update(_tools(request, target))

    messages = prompting.with_notes(request.messages, notes, refused)
    body = {"model": target.model, "messages": [_message(each) for each in messages], **controls}
    body["stream"] = endpoint.stream
    if endpoint.stream and "stream_options" not in refused:
        body["stream_options"] = {"include_usage": True}
    body = prompting.merged(body, request.extra_body)
    if not body["stream"]:
        body.pop("stream_options", None)
    return HttpRequest(_url(target), key_headers(endpoint, "openai"), body, bool(body["stream"]), messages)


def field_names(flavour: Flavour, refused: Refused) -> Mapping[str, str]:
    if "cap" in refused:
        return {**flavour.names, "max_tokens": _OTHER_CAP[flavour.names["max_tokens"]]}
    return flavour.names


def _url(target: Target) -> str:
    endpoint = target.endpoint
    url = api_url(endpoint, "chat/completions")
    # Azure's dated API has a route for each deployment.
    if "api-version=20" in endpoint.query and is_azure(endpoint.url):
        return url.replace("/openai/v1/", f"/openai/deployments/{quote(target.model, safe='')}/")
    return url


def _response_format(
    schema: dict[str, Any], request: Request, target: Target, refused: Refused
) -> tuple[dict[str, Any] | None, bool]:
    """The format to ask for, and whether it shows the model the whole schema."""
    flavour = flavour_of(target)
    if prompting.may_call_tools(request) and not flavour.shows_schema:
        return None, False  # A grammar would keep the model from calling any tool.
    if flavour.strict_subset and schema.get("type") != "object":
        return None, False
    mode = json_mode(request, target, refused)
    if mode != "schema":
        return {"type": "json_object"} if mode == "object" else None, False
    fitted = schemas.fit(schema, schemas.OPENAI_STRICT)
    if fitted and (flavour.strict_subset or fitted.schema == schema):
        described = {"name": "answer", "schema": fitted.schema, "strict": True}
        shown = flavour.shows_schema and not fitted.loosened
    else:
        described, shown = {"name": "answer", "schema": schema}, flavour.shows_schema
    return {"type": "json_schema", "json_schema": described}, shown


def _tools(request: Request, target: Target) -> dict[str, Any]:
    tools, choice = prompting.offered_tools(request, target)
    controls: dict[str, Any] = {"tools": [prompting.function_spec(tool) for tool in tools]} if tools else {}
    if choice in ("auto", "none", "required"):
        controls["tool_choice"] = choice
    elif choice:
        controls["tool_choice"] = {"type": "function", "function": {"name": choice}}
    return controls


def _message(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        wire.update(content=prompting.result_text(message), tool_call_id=message.tool_call_id)
    if message.images:
        urls = (f"data:{image.media_type};base64,{prompting.base64_of(image)}" for image in message.images)
        text = [{"type": "text", "text": message.content}] if message.content else []
        wire["content"] = [*text, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
    if message.tool_calls:
        wire["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
        # Reasoning goes back only in the field in which this kind of server gave it.
        signature = prompting.own_signature(message.tool_calls[0].signature, "openai")
        if details := signature.get("reasoning_details"):
            wire["reasoning_details"] = details
        elif field := signature.get("reasoning_field"):
            wire[field] = "".join(thought.text for thought in message.thoughts)
    return wire


def _tool_call(call: ToolCall) -> dict[str, Any]:
    # Chat templates parse the arguments, and fail the whole request over malformed ones.
    arguments = call.arguments if prompting.parsed_arguments(call) else "{}"
    wire = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
    if extra := prompting.own_signature(call.signature, "openai").get("extra_content"):
        wire["extra_content"] = extra
    return wire
