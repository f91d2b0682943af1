"""Builds the body for `/v1/messages`."""

from typing import Any

from forge import Effort, HttpRequest, Request, Target
from forge_plugins.dialects import prompting, schemas
from forge_plugins.dialects.addresses import anthropic_url, key_headers
from forge_plugins.dialects.anthropic.messages import conversation
from forge_plugins.dialects.anthropic.models import Traits, traits_of
from forge_plugins.dialects.refusals import Refused, json_mode, leave_out, setting_names, settings

FIELD_NAMES = setting_names(stop="stop_sequences")

_UNSENDABLE = dict.fromkeys(
    ("seed", "frequency_penalty", "presence_penalty", "repeat_penalty"), "Anthropic's API has no such setting"
)
_ANSWER_TOKENS = 8192
_LEAST_THINKING = 1024
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def build_request(request: Request, target: Target, refused: Refused) -> HttpRequest:
    traits = traits_of(target.model, target.server.kind, target.info)
    controls = settings(request, FIELD_NAMES, refused, _UNSENDABLE)
    controls.setdefault("max_tokens", _default_max_tokens(request, target, traits))
    notes: list[str] = []
    if (budget := request.reasoning_budget) is not None:
        thinking = (
            {}
            if ("reasoning", budget) in refused
            else _thinking(budget, request, traits, controls["max_tokens"])
        )
        controls.update(thinking)
        if not (thinking and traits.is_claude):
            notes.append(prompting.reasoning_reminder(budget))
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

    messages = prompting.with_notes(request.messages, notes, refused)
    shared = _shared_prefix(request, messages[0].content) if notes else request.shared_prefix
    caches = traits.is_claude and "cache_control" not in refused
    endpoint = target.endpoint
    body = {"model": target.model, **conversation(messages, shared if caches else 0), **controls}
    body = prompting.merged({**body, "stream": endpoint.stream}, request.extra_body)
    headers = key_headers(endpoint, "anthropic")
    return HttpRequest(anthropic_url(endpoint, "messages"), headers, body, bool(body["stream"]), messages)


def _shared_prefix(request: Request, system_with_notes: str) -> int:
    """The notes move the end of the shared text, if they come before it."""
    has_system = request.messages and request.messages[0].role == "system"
    system = len(request.messages[0].content) if has_system else 0
    if not request.shared_prefix or request.shared_prefix < system:
        return request.shared_prefix
    return request.shared_prefix + len(system_with_notes) - system


def _default_max_tokens(request: Request, target: Target, traits: Traits) -> int:
    # Adaptive models may think unasked, and thinking counts against the cap.
    unasked: Effort = "medium" if traits.adaptive else "none"
    budget = unasked if request.reasoning_budget is None else request.reasoning_budget
    tokens = _ANSWER_TOKENS + prompting.as_tokens(budget)
    window = target.info.window if target.info else None
    if window and target.server.kind == "vllm":  # It refuses a cap that the window cannot hold.
        tokens = min(tokens, max(window - request.most_input_tokens(), window // 8))
    return min(tokens, traits.max_output or tokens)


def _thinking(budget: int | Effort, request: Request, traits: Traits, max_tokens: int) -> dict[str, Any]:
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


def _settle_sampling(controls: dict[str, Any], request: Request, traits: Traits) -> None:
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
    schema: dict[str, Any], request: Request, target: Target, traits: Traits, refused: Refused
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
