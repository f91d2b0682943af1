"""Holds a reply to what its request demanded, since a server may take a demand and ignore it."""

from collections.abc import Callable
from typing import Any

from msgspec import DecodeError, Raw, json

from forge.call.answers import fault_in
from forge.core import limits
from forge.core.chat import Reply
from forge.core.errors import CallError, ErrorCode
from forge.serve.gateway.protocol import ClientRequest, refuse
from forge.steps.answers import AnswerSchema, Miss

Compile = Callable[[bytes], AnswerSchema]


def compiled(schema: bytes) -> AnswerSchema:
    return AnswerSchema(json.decode(schema))


class ReplyChecks:
    """Refuses a schema that cannot be checked before any model is called."""

    def __init__(self, asked: ClientRequest, compile: Compile) -> None:
        request = asked.request
        self._choice = request.tool_choice
        self._wants_logprobs = request.logprobs
        self._schema = None if request.schema is None else _usable(request.schema, "schema", compile)
        self._arguments = {
            tool.name: _usable(tool.parameters, "strict", compile)
            for tool in request.tools
            if tool.name in asked.strict_tools
        }

    def checked_text(self, reply: Reply) -> str:
        """The text to hand over. Raises CallError for a fault that the finish reason does not show."""
        if self._wants_logprobs and reply.text and not (reply.tokens or reply.tool_calls):
            lack = f"{reply.model} on {reply.endpoint} gave no log probabilities, which `logprobs` asks for"
            raise CallError(ErrorCode.INVALID_OUTPUT, lack)
        if reply.finish_reason in ("length", "refusal"):
            return reply.text
        if fault := fault_in(reply, allow_truncated=False):
            raise fault
        self._check_choice({call.name for call in reply.tool_calls})
        for call in reply.tool_calls:
            schema, what = self._arguments.get(call.name), f"the call of '{call.name}'"
            if schema and _fitting(call.arguments, schema, what) != call.arguments:
                raise CallError(ErrorCode.INVALID_OUTPUT, f"{what} is not plain JSON")
        if self._schema is None or reply.tool_calls:
            return reply.text
        return _fitting(reply.text, self._schema, "the reply")

    def _check_choice(self, called: set[str]) -> None:
        match self._choice:
            case None | "auto":
                return
            case "none" | "required":
                is_kept = bool(called) == (self._choice == "required")
            case name:
                is_kept = called == {name}
        if not is_kept:
            raise CallError(ErrorCode.INVALID_OUTPUT, "the model did not keep to `tool_choice`")


def _usable(schema: dict[str, Any], field: str, compile: Compile) -> AnswerSchema:
    try:
        if len(encoded := json.encode(schema)) > limits.REQUEST_SCHEMA_BYTES:
            refuse(field, f"the JSON Schema is larger than {limits.REQUEST_SCHEMA_BYTES // 1024} KB")
        return compile(encoded)
    except (ValueError, TypeError, RecursionError) as error:
        refuse(field, f"the JSON Schema is not usable: {str(error)[:1000]}")


def _fitting(text: str, schema: AnswerSchema, what: str) -> str:
    """The JSON as the model wrote it, or else taken out of its code fence."""
    try:
        value = schema.parse(text)
    except Miss as miss:
        raise CallError(ErrorCode.INVALID_OUTPUT, f"{what} is not what was asked for. {miss}") from None
    except RecursionError:
        refuse("schema", "it refers to itself without end")
    try:
        json.decode(text, type=Raw)
    except DecodeError:
        return json.encode(value).decode()
    return text
