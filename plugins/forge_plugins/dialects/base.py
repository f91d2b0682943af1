"""What the built-in dialects have in common."""

import re
from collections.abc import Mapping
from typing import Any

from forge import CallError, Dialect, HttpResponse, JsonMode, Request, StageContext, Target
from forge_plugins.dialects.decoding import FinishReasons
from forge_plugins.dialects.failures import classify
from forge_plugins.dialects.refusals import Refusals, mentions

_ABOUT_REASONING = (
    r"reasoning(?![ _](model|content|details))|\bthink|effort|budget_tokens|chat_template_kwargs"
)
_ABOUT_SOMETHING_ELSE = r"messages[.\[]|signature|temperature|top_[pk]|tool_choice"
_ABOUT_THE_SYSTEM_ROLE = r"system (role|message|prompt|instruction)|developer instruction|must alternate"
_GIVE_FINISH_REASONS = frozenset(
    (
        "anthropic",
        "azure",
        "llama-router",
        "llama-server",
        "lmstudio",
        "ollama",
        "openai",
        "openrouter",
        "vllm",
    )
)


class LearningDialect:
    def __init__(self, context: StageContext[Dialect]) -> None:
        self._refusals = Refusals()
        self._context = context
        self._reasons: dict[tuple[str, str, bool], FinishReasons] = {}

    def classify(self, response: HttpResponse, target: Target) -> CallError:
        return classify(response, target)

    def _finish_reasons(self, target: Target, streamed: bool) -> FinishReasons:
        """Learnt for each model, since a gateway may pass each to a different server."""
        if target.server.kind in _GIVE_FINISH_REASONS:
            return FinishReasons(are_given=True)
        return self._reasons.setdefault((target.endpoint.url, target.model, streamed), FinishReasons())

    def _learn(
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
        complaint, refused = error.message.lower(), self._refusals.of(target)
        self._refusals.learn_json(complaint, mode, request, target)
        named = [
            field
            for field, name in names.items()
            if field in request.optional and name in sent and mentions(complaint, name)
        ]
        for field in named[-1:] if "both" in complaint else named:
            refused.add((field, getattr(request, field)))
        if re.search(_ABOUT_THE_SYSTEM_ROLE, complaint):
            refused.add("system")
        if re.search(_ABOUT_REASONING, complaint) and not re.search(_ABOUT_SOMETHING_ELSE, complaint):
            refused.add(("reasoning", request.reasoning_budget))
