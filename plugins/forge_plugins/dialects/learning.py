"""What a dialect learns of a server as a run goes on, and the settings that it can then send."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from msgspec import json

from forge import CallError, Effort, ErrorCode, JsonMode, Request, Target, Thought

Refused = Collection[Hashable]

_SAMPLING = ("temperature", "top_p", "top_k")
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repeat_penalty": 1}
"""Each with the value at which it has no effect."""

UNKNOWN_FIELD = r"unsupported|not supported|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed)"
_ABOUT_JSON = (
    r"response.?format|json.?(schema|object|mode)|schema|structured|grammar|samplers|guided"
    r"|output.(config|format)|(for |request\.|^http \d+: invalid )format"
)
_ABOUT_ONE_SCHEMA = (
    r"invalid (json )?schema|conversion|grammar|samplers|keyword|propert(y|ies)\b(?! .?response_format)"
    r"|\$ref|too (complex|large|many)|recursi|pattern|(this|provided) (json )?schema|\.schema\b"
)
_ABOUT_THE_FEATURE = (
    r"support|unknown|unrecogni[sz]ed|unexpected|must be|should be|not (permitted|allowed|enabled|available)"
    r"|unavailable|invalid value|vocabulary|unmarshal"
)
_ABOUT_OTHER_INPUT = r"image|\btools?\b[.\[]|for function|input_schema|effort"
_ABOUT_REASONING = (
    r"reasoning(?![ _](model|content|details))|\bthink|effort|budget_tokens|chat_template_kwargs"
)
_ABOUT_SOMETHING_ELSE = r"messages[.\[]|signature|temperature|top_[pk]|tool_choice"
_ABOUT_MUST_REASON = r"\blow\b|disabled|mandatory"
_ABOUT_STALE_THOUGHTS = (
    r"bound to a different conversation|thinking.{0,80}cannot be modified|encrypted.content"
)
_ABOUT_THE_SYSTEM_ROLE = r"system (role|message|prompt|instruction)|developer instruction|must alternate"


class Refusals:
    """Remembers what each server has refused, so that it is refused once."""

    def __init__(self) -> None:
        self._by_model: dict[tuple[str, str], set[Hashable]] = {}
        self._by_server: dict[str, set[Hashable]] = {}

    def of(self, target: Target) -> set[Hashable]:
        key = (target.endpoint.url, target.model)
        refused = self._by_model.get(key)
        if refused is None:
            refused = self._by_model[key] = set(self._by_server.get(key[0], ()))
        return refused

    def note_for_server(self, target: Target, feature: Hashable) -> None:
        self._by_server.setdefault(target.endpoint.url, set()).add(feature)
        for (url, _), refused in self._by_model.items():
            if url == target.endpoint.url:
                refused.add(feature)

    def learn(
        self,
        error: CallError,
        request: Request,
        target: Target,
        *,
        sent: Mapping[str, Any],
        names: Mapping[str, str],
        mode: JsonMode,
    ) -> None:
        """`sent` holds the settings that went, under `names`; `mode` is the JSON mode that went."""
        complaint, refused = error.message.lower(), self.of(target)
        if request.extras and (blamed := _extras_blamed(complaint, request)):
            # One client's setting, so it says nothing of those that forge sends for the others.
            if re.search(UNKNOWN_FIELD, complaint) and "value" not in complaint:
                refused.update(("extra", field) for field in blamed)
            return
        self._learn_json(complaint, mode, request, target)
        named = [
            field
            for field, name in names.items()
            if field in request.optional and name in sent and mentions(complaint, name)
        ]
        for field in named[-1:] if "both" in complaint else named:
            refused.add((field, getattr(request, field)))
        if re.search(_ABOUT_THE_SYSTEM_ROLE, complaint):
            refused.add("system")
        if "cache_control" in complaint:
            self.note_for_server(target, "cache_control")
        elif "prompt_cache" in complaint:
            refused.add("cache_control")
        if re.search(_ABOUT_STALE_THOUGHTS, complaint):
            # They are signed for a conversation that has since been edited, or for another server.
            refused.update(thought_key(each) for message in request.messages for each in message.thoughts)
        elif re.search(_ABOUT_REASONING, complaint) and not re.search(_ABOUT_SOMETHING_ELSE, complaint):
            budget = request.reasoning_budget
            controls = [sent.get(name) for name in ("reasoning_effort", "reasoning", "output_config")]
            refused.add(("reasoning", budget))
            if budget in (0, "none", "minimal"):
                if any(
                    each == "low" or (isinstance(each, dict) and each.get("effort") == "low")
                    for each in controls
                ):
                    refused.add(("reasoning", "low"))
                elif re.search(_ABOUT_MUST_REASON, complaint):
                    refused.add(("low instead", budget))

    def _learn_json(self, complaint: str, mode: JsonMode, request: Request, target: Target) -> None:
        """`mode` is the one that was sent. A doubtful complaint counts against this schema alone."""
        if mode == "none" or request.schema is None or not re.search(_ABOUT_JSON, complaint):
            return
        if "response_format" not in complaint and re.search(_ABOUT_OTHER_INPUT, complaint):
            return
        if re.search(_ABOUT_ONE_SCHEMA, complaint) or not re.search(_ABOUT_THE_FEATURE, complaint):
            self.of(target).add((mode, hash(json.encode(request.schema))))
        elif "model" in complaint or mentions(complaint, target.model.lower()):
            self.of(target).add(mode)
        else:
            self.note_for_server(target, mode)


def thought_key(thought: Thought) -> Hashable:
    return "thought", hash(json.encode(thought.signature))


def budget_to_send(asked: int | Effort, refused: Refused) -> int | Effort | None:
    """A model that must reason gets `low`, since with no setting it would reason more."""
    if ("reasoning", asked) not in refused:
        return asked
    return "low" if ("low instead", asked) in refused and ("reasoning", "low") not in refused else None


def _extras_blamed(complaint: str, request: Request) -> list[str]:
    # Other APIs have the effort under other names, and many a complaint speaks of a user's message.
    patterns = {"reasoning_effort": "effort", "user": r"(argument|parameter|field)( supplied)?\W+user\b"}
    return [
        field for field in request.extras or () if re.search(patterns.get(field, rf"\b{field}\b"), complaint)
    ]


def mentions(complaint: str, name: str) -> bool:
    if name.endswith("_penalty") and "penalty is not enabled" in complaint:  # Gemini names neither.
        return True
    return re.search(rf"(?<![a-z_]){re.escape(name).replace('_', '[_ ]?')}(?![a-z_])", complaint) is not None


def json_mode(request: Request, target: Target, refused: Refused) -> JsonMode:
    """The best mode that the endpoint allows and has not refused."""
    schema, best = request.schema, target.endpoint.json_mode
    if schema is None or best == "none":
        return "none"
    if best != "object" and not _is_refused("schema", schema, refused):
        return "schema"
    # Object mode can give nothing that another type of schema accepts.
    return (
        "object" if schema.get("type") == "object" and not _is_refused("object", schema, refused) else "none"
    )


def _is_refused(mode: JsonMode, schema: dict[str, Any], refused: Refused) -> bool:
    return bool(refused) and (mode in refused or (mode, hash(json.encode(schema))) in refused)


def setting_names(**renamed: str) -> dict[str, str]:
    """Each of a request's plain settings, with the name that a server gives it."""
    return {
        field: renamed.get(field, field) for field in (*_SAMPLING, *_PENALTIES, "max_tokens", "stop", "seed")
    }


def settings(
    request: Request, names: Mapping[str, str], refused: Refused, unsendable: Mapping[str, str]
) -> dict[str, Any]:
    """The fields in `names` that are set, under the server's names. `unsendable` says why one cannot go."""
    body = {}
    for field, name in names.items():
        if (value := getattr(request, field)) is None or value == ():
            continue
        if field in unsendable:
            leave_out(request, field, unsendable[field])
        elif not (refused and field in request.optional and (field, value) in refused):
            body[name] = list(value) if field == "stop" else value
    return body


def leave_out(request: Request, field: str, reason: str) -> None:
    """Raises unless the field came from a preset, or has the value that means no effect."""
    if field not in request.optional and getattr(request, field) != _PENALTIES.get(field):
        raise CallError(ErrorCode.INVALID_REQUEST, f"'{field}' cannot be sent: {reason}")
