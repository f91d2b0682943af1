"""The settings that not every endpoint has. The dialect sends each, or leaves out a label, or refuses."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from forge.core.chat import Effort, Request
from forge.serve.gateway.protocol import ModelName, RequestPart

AnyEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TopCount = Annotated[int, Meta(ge=0, le=20)]

_OPTIONAL = frozenset(
    (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        "parallel_tool_calls",  # It changes the answer, but the gateway itself keeps to it.
    )
)
_DEFAULTS = {"verbosity": "medium", "service_tier": "auto", "store": False, "parallel_tool_calls": True}


class _Extras(RequestPart, kw_only=True):
    """The extras that both of OpenAI's protocols have."""

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    min_p: float | None = None
    store: bool | None = None
    metadata: Any = None
    user: Any = None
    safety_identifier: Any = None
    service_tier: str | None = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None


class OpenAIBody(_Extras, kw_only=True):
    """The fields that both of OpenAI's protocols have."""

    model: ModelName | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    top_logprobs: TopCount | None = None

    def extras(self, more: tuple[str, ...] = ()) -> dict[str, Any]:
        given = {name: value for name in _SHARED + more if (value := getattr(self, name)) is not None}
        if not self.store:
            given.pop("metadata", None)  # OpenAI takes it only for a completion that it stores.
        return given


_SHARED = _Extras.__struct_fields__


def within_range(effort: AnyEffort | None) -> Effort | None:
    """A level above `high` is an extra, which takes the place of this one."""
    return "high" if effort in ("xhigh", "max") else effort


def with_extras(request: Request, given: dict[str, Any], effort: AnyEffort | None) -> Request:
    if effort and effort != within_range(effort):
        given["reasoning_effort"] = effort
    if not given:
        return request
    extras = {name: value for name, value in given.items() if value not in (None, {}, _DEFAULTS.get(name))}
    if not request.tools or request.tool_choice == "none":
        extras.pop("parallel_tool_calls", None)
    elif "parallel_tool_calls" in extras:
        request = replace(request, tool_choice=request.tool_choice or "auto")  # Anthropic puts it there.
    # A `min_p` of 0 turns off what some servers do by default, and asks nothing of the others.
    optional = tuple(name for name in extras if name in _OPTIONAL or (name, extras[name]) == ("min_p", 0))
    return replace(request, extras=extras or None, optional=optional)
