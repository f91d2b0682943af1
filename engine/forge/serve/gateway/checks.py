"""Holds a reply to what its request demanded, since a server may take a demand and ignore it."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import DecodeError, Raw, json

from forge.call.answers import fault_in
from forge.core import limits
from forge.core.chat import Reply, Request
from forge.core.errors import CallError, ErrorCode
from forge.serve.gateway.protocol import ClientRequest, refuse
from forge.steps.answers import AnswerSchema, Miss

Compile = Callable[[bytes], AnswerSchema]
_QUICK_SCHEMA_BYTES = 8 * 1024
"""Compiling more than this would hold up the other callers."""


def compiled(schema: bytes) -> AnswerSchema:
    return AnswerSchema(json.decode(schema))


async def checks_for(asked: ClientRequest, compile: Compile) -> ReplyChecks:
    """Refuses a schema that cannot be checked before any model is called."""
    request = asked.request
    if request.schema is None and not asked.strict_tools:
        return ReplyChecks(request, None, {})
    reply = None if request.schema is None else _encoded(request.schema, "schema")
    strict = set(asked.strict_tools)
    tools = {tool.name: _encoded(tool.parameters, "strict") for tool in request.tools if tool.name in strict}
    if (size := len(reply or b"") + sum(map(len, tools.values()))) > limits.REQUEST_SCHEMAS_BYTES:
        most = limits.REQUEST_SCHEMAS_BYTES // limits.MB
        refuse("strict", f"the JSON Schemas are larger than {most} MB together")

    def checks() -> ReplyChecks:
        schema = None if reply is None else _usable(reply, "schema", compile)
        return ReplyChecks(request, schema, {name: _usable(tools[name], "strict", compile) for name in tools})

    return checks() if size <= _QUICK_SCHEMA_BYTES else await asyncio.to_thread(checks)


class ReplyChecks:
    def __init__(
        self, request: Request, schema: AnswerSchema | None, arguments: dict[str, AnswerSchema]
    ) -> None:
        self._choice = request.tool_choice
        self._wants_logprobs = request.logprobs
        self._schema = schema
        self._arguments = arguments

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


def _encoded(schema: dict[str, Any], field: str) -> bytes:
    try:
        encoded = json.encode(schema)
    except RecursionError:
        refuse(field, "the JSON Schema is nested too deeply")
    if len(encoded) > limits.REQUEST_SCHEMA_BYTES:
        refuse(field, f"the JSON Schema is larger than {limits.REQUEST_SCHEMA_BYTES // 1024} KB")
    return encoded


def _usable(schema: bytes, field: str, compile: Compile) -> AnswerSchema:
    try:
        return compile(schema)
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
