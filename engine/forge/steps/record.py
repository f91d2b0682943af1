"""What a step's replies were: its entry in the output row, and `_forge.steps.NAME` in expressions."""

import math
from typing import Any

from msgspec import DecodeError, Struct, json

from forge.core.chat import Reply, ToolCall
from forge.core.values import is_too_deep

_USD_DECIMALS = 12
_LEFT_OUT: dict[str, Any] = {
    "model": None,
    "endpoint": None,
    "input_tokens": 0,
    "output_tokens": 0,
    "usd": None,
    "fallback_from": None,
    "repairs": 0,
    "refused": False,
    "confidence": None,
    "tool_calls": [],
    "tool_errors": [],
}
"""What expressions see for each field that an entry leaves out."""
FIELDS = tuple(_LEFT_OUT)


def facts_of(entry: dict[str, Any] | None) -> dict[str, Any]:
    """Every field. A step that asked nothing, as for an empty `for_each`, has no entry."""
    return _LEFT_OUT | (entry or {"usd": 0})


def call_as_data(call: ToolCall) -> dict[str, Any]:
    """Arguments that are not JSON stay text."""
    try:
        arguments = json.decode(call.arguments.strip() or "{}")
    except DecodeError, RecursionError:
        arguments = call.arguments
    return {"name": call.name, "arguments": call.arguments if is_too_deep(arguments) else arguments}


class StepReplies(Struct):
    """The replies behind one step's value for one row."""

    replies: list[Reply] = []
    repairs: int = 0
    tool_errors: tuple[str, ...] = ()
    tool_uses: tuple[tuple[ToolCall, str | None], ...] = ()
    """Each call, with what the model was told, or None if the tool was not run."""
    logprobs: tuple[float, ...] = ()
    """Of the replies that gave a value."""
    reused_results: int = 0
    """Those of a step with a `revision` that came from the store."""

    def add(self, other: StepReplies) -> None:
        self.replies += other.replies
        self.repairs += other.repairs
        self.tool_errors += other.tool_errors
        self.tool_uses += other.tool_uses
        self.logprobs += other.logprobs
        self.reused_results += other.reused_results

    def entry(self, *, with_tool_calls: bool = False) -> dict[str, Any]:
        """The step's entry in `_forge.steps`. It does not depend on the order in which replies came."""
        lead, tokens_in, tokens_out = self.replies[0], 0, 0
        is_counted, is_priced, is_refused = True, False, False
        for reply in self.replies:
            if reply is not lead:
                lead = max(
                    lead, reply, key=lambda each: (each.fallback_from or "", each.model, each.endpoint)
                )
            if reply.usage is None:
                is_counted = False
            else:
                tokens_in += reply.usage.input_tokens
                tokens_out += reply.usage.output_tokens
            is_priced |= reply.usd is not None
            is_refused |= reply.finish_reason == "refusal"
        entry: dict[str, Any] = {
            "model": lead.model,
            "endpoint": lead.endpoint,
            "input_tokens": tokens_in if is_counted else None,
            "output_tokens": tokens_out if is_counted else None,
        }
        if is_priced:
            usd = math.fsum([math.nan if reply.usd is None else reply.usd for reply in self.replies])
            entry["usd"] = None if math.isnan(usd) else round(usd, _USD_DECIMALS)
        if lead.fallback_from:
            entry["fallback_from"] = lead.fallback_from
        if self.repairs:
            entry["repairs"] = self.repairs
        if is_refused:
            entry["refused"] = True
        if self.logprobs:
            entry["confidence"] = math.exp(min(0, *self.logprobs))
        if with_tool_calls and self.tool_uses:
            entry["tool_calls"] = [call_as_data(call) | {"result": result} for call, result in self.tool_uses]
        if self.tool_errors:
            entry["tool_errors"] = sorted(self.tool_errors)
        return entry
