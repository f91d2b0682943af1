"""Replies that hold vectors: how they are stored, and which of them may be used together."""

from math import isfinite

from msgspec import json
from msgspec.structs import replace

from forge.call.routing import ResolvedRoute
from forge.core.calls import RunStopped
from forge.core.chat import Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.core.vectors import size_of, unpacked

_encode = json.Encoder().encode
_decode = json.Decoder(Reply).decode


def stored_form(reply: Reply) -> bytes:
    """JSON. A vector follows it on a new line, as its own bytes."""
    return _encode(replace(reply, vectors=())) + b"\n" + reply.vectors[0] if reply.vectors else _encode(reply)


def from_stored(content: bytes) -> Reply:
    head, _, vector = content.partition(b"\n")
    reply = _decode(head)
    if vector:
        reply.vectors = (vector,)
    return reply


def fault_in_vector(vector: bytes, request: Request, reply: Reply) -> CallError | None:
    if request.dimensions not in (None, size := size_of(vector)):
        fault = f"{size:,} numbers, not the {request.dimensions:,} of 'dimensions', which it may not support"
    elif not isfinite(sum(numbers := unpacked(vector))):
        fault = "numbers that are not finite"
    elif request.purpose == "embed" and not any(numbers):
        fault = "a vector of zeros"
    else:
        return None
    return CallError(ErrorCode.INVALID_OUTPUT, f"{reply.model} on {reply.endpoint} gave {fault}")


class SameModel:
    """Stops a run whose vectors, stored or new, turn out to be of two models with one name."""

    def __init__(self) -> None:
        self._by_size: dict[tuple[object, ...], tuple[int, str]] = {}
        self._by_weights: dict[tuple[str, str], tuple[str, str]] = {}

    def check(self, reply: Reply, request: Request, route: ResolvedRoute) -> None:
        model, size = route.first_model, size_of(reply.vectors[0])
        if reply.model != model:
            raise RunStopped(
                ErrorCode.INVALID_OUTPUT, f"the fallback stage let {reply.model} stand in for {model}"
            )
        key = model, request.purpose, request.dimensions
        first_size, where = self._by_size.setdefault(key, (size, reply.endpoint))
        if size != first_size:
            raise _mixed(model, f"{first_size:,} numbers from {where}, and {size:,} from {reply.endpoint}")
        if reply.weights is not None and route.settings.model(model).revision is None:
            # Each kind of server names weights in its own way.
            kind = reply.weights.partition(" ")[0]
            weights, where = self._by_weights.setdefault((model, kind), (reply.weights, reply.endpoint))
            if weights != reply.weights:
                remedy = f" If they are one model, give it a models.{model}.revision."
                raise _mixed(model, f"some weights on {where}, and others on {reply.endpoint}", remedy)


def _mixed(model: str, evidence: str, remedy: str = "") -> RunStopped:
    message = f"'{model}' names two models ({evidence}), whose results cannot be mixed."
    return RunStopped(
        ErrorCode.INVALID_OUTPUT, f"{message} Remove an endpoint or, if it changed, use --fresh.{remedy}"
    )
