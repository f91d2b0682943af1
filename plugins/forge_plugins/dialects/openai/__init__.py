"""The dialect of OpenAI and the servers that imitate it, and its requests for chat completions."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from forge import (
    BatchApi,
    CallError,
    Dialect,
    HttpRequest,
    Image,
    JsonMode,
    Message,
    Request,
    StageContext,
    Target,
    ToolCall,
    Translator,
)
from forge.dialects import classify, key_headers
from forge_plugins.dialects import caching, extras, prompting, vectors
from forge_plugins.dialects.learning import (
    UNKNOWN_FIELD,
    Refusals,
    Refused,
    budget_to_send,
    mentions,
    settings,
)
from forge_plugins.dialects.openai import responses
from forge_plugins.dialects.openai.flavours import Flavour, flavour_of, response_format, unsendable, url_of
from forge_plugins.dialects.openai.reply import JSON_MAY_BE_REASONING, openai_translator
from forge_plugins.dialects.openai.responses_reply import ResponseLimits, responses_translator
from forge_plugins.dialects.prompting import as_effort


def responses_dialect(context: StageContext[Dialect]) -> OpenAIDialect:
    return OpenAIDialect(context, always_responses=True)


class OpenAIDialect:
    """Chat completions, or the Responses API for a request that they cannot do."""

    classify = staticmethod(classify)
    read_vectors = staticmethod(vectors.read_vectors)

    def __init__(self, context: StageContext[Dialect], *, always_responses: bool = False) -> None:
        self._always_responses = always_responses
        self._refusals = Refusals()
        self._context = context

    def build(self, request: Request, target: Target) -> HttpRequest:
        refused = self._refusals.of(target)
        if self._always_responses:
            return responses.build_request(request, target, refused)
        if (request.tools or refused) and _needs_responses(request, target, refused):
            with suppress(CallError):  # It has no `stop` or `seed`, so chat is still the better chance.
                return responses.build_request(request, target, refused)
        return _build_request(request, target, refused)

    def build_vectors(self, request: Request, target: Target) -> HttpRequest:
        return vectors.openai_request(request, target, url_of)

    def translator(self, target: Target, streamed: bool) -> Translator:
        if isinstance(target.hint, ResponseLimits):
            return responses_translator(target, streamed, target.hint)
        if self._always_responses:
            return responses_translator(target, streamed, ResponseLimits())
        return openai_translator(target, streamed)

    def batch_api(self, target: Target) -> BatchApi | None:
        from forge_plugins.dialects.batches import OpenAIBatches

        return (
            OpenAIBatches(self._context.http, target) if target.server.kind in ("openai", "generic") else None
        )

    def learn(self, error: CallError, sent: HttpRequest, request: Request, target: Target) -> None:
        complaint, body = error.message.lower(), sent.body
        refused, flavour = self._refusals.of(target), flavour_of(target)
        if isinstance(sent.hint, ResponseLimits):
            names, sent_mode = responses.FIELD_NAMES, responses.json_mode_of(body)
            self._refusals.learn(error, request, target, sent=body, names=names, mode=sent_mode)
            return
        if "v1/responses" in complaint:
            refused.add(_chat_refuses(request))
            if isinstance(self.build(request, target).hint, ResponseLimits):
                return
        if "stream_options" in body and re.search("stream_options|include_usage", complaint):
            self._refusals.note_for_server(target, "stream_options")
        cap = flavour.names["max_tokens"]
        if cap in body and mentions(complaint, cap) and re.search(UNKNOWN_FIELD, complaint):
            refused.add("cap")
        mode: JsonMode = "none"
        if "response_format" in body and "response_format" not in (request.extra_body or ()):
            mode = "schema" if "json_schema" in body["response_format"] else "object"
        self._refusals.learn(
            error, request, target, sent=body, names=_field_names(flavour, refused), mode=mode
        )


def _chat_refuses(request: Request) -> tuple[object, ...]:
    return "chat", bool(request.tools), request.reasoning_budget


def _needs_responses(request: Request, target: Target, refused: Refused) -> bool:
    """From GPT-5.4, chat takes no tools while the model reasons. From 5.6, it reasons unless told not to."""
    if target.endpoint.api is not None:
        return False
    if _chat_refuses(request) in refused:
        return True
    if not request.tools or target.server.kind != "openai":
        return False
    version, asked = prompting.gpt_version(target.model), request.reasoning_budget
    budget = None if asked is None else budget_to_send(asked, refused)
    return version >= (5, 6) if budget is None else version >= (5, 4) and as_effort(budget) != "none"


_OTHER_CAP = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


def _build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    flavour, endpoint = flavour_of(target), target.endpoint
    controls = settings(request, _field_names(flavour, refused), refused, unsendable(flavour, target))
    controls.update(flavour.always_sent)
    notes: list[str] = []
    if (asked := request.reasoning_budget) is not None:
        if (budget := budget_to_send(asked, refused)) is not None:
            controls.update(flavour.reasoning(budget))
        if budget != asked or flavour.may_ignore_reasoning:
            notes.append(prompting.reasoning_reminder(asked))
    if request.schema is not None:
        wanted, shown = response_format(request.schema, request, target, refused)
        if wanted:
            controls["response_format"] = wanted
        if not shown:
            notes.append(prompting.schema_note(request.schema))
    if request.tools:
        controls.update(_tools(request, target))
    if request.logprobs:
        controls["logprobs"] = True
        if request.top_logprobs:  # llama.cpp takes 0 to mean no figures at all.
            controls["top_logprobs"] = request.top_logprobs

    extras.check_documents(request, target, "openai")
    messages = prompting.with_notes(request.messages, notes, refused)
    body = {"model": target.model, "messages": [_message(each) for each in messages], **controls}
    if cache := caching.for_openai(request, messages, target, refused):
        body |= cache.options
        if cache.message >= 0:
            body["messages"][cache.message]["content"] = cache.parts(messages[cache.message].content, "text")
    body["stream"] = prompting.streams(request, target)
    if endpoint.stream and "stream_options" not in refused:
        body["stream_options"] = {"include_usage": True}
    body = extras.with_extras(body, request, target, "openai", refused)
    if not body["stream"]:
        body.pop("stream_options", None)
    hint = JSON_MAY_BE_REASONING if target.server.kind == "lmstudio" and "response_format" in body else None
    return HttpRequest(
        url_of(target), key_headers(endpoint, "openai"), body, bool(body["stream"]), messages, hint
    )


def _field_names(flavour: Flavour, refused: Refused) -> Mapping[str, str]:
    if "cap" in refused:
        return {**flavour.names, "max_tokens": _OTHER_CAP[flavour.names["max_tokens"]]}
    return flavour.names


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
    if message.name:
        wire["name"] = message.name
    if message.images or message.documents:
        files = [{"type": "file", "file": extras.file_of(each)} for each in message.documents]
        text = [{"type": "text", "text": message.content}] if message.content else []
        wire["content"] = [*files, *text, *map(_image_part, message.images)]
    if message.tool_calls:
        wire["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
        # Reasoning goes back only in the field in which this kind of server gave it.
        signature = prompting.own_signature(message.tool_calls[0].signature, "openai")
        if details := signature.get("reasoning_details"):
            wire["reasoning_details"] = details
        elif field := signature.get("reasoning_field"):
            wire[field] = "".join(thought.text for thought in message.thoughts)
    return wire


def _image_part(image: Image) -> dict[str, Any]:
    detail = {"detail": image.detail} if image.detail else {}
    return {"type": "image_url", "image_url": {"url": prompting.data_url(image), **detail}}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    # Chat templates parse the arguments, and fail the whole request over malformed ones.
    arguments = call.arguments if prompting.parsed_arguments(call) else "{}"
    wire = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
    if extra := prompting.own_signature(call.signature, "openai").get("extra_content"):
        wire["extra_content"] = extra
    return wire
