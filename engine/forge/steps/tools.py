"""Tools for a model: typed Python functions, or definitions that are only offered."""

import inspect
import re
import time
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import msgspec

from forge.core.calls import AskOptions, Work
from forge.core.chat import Message, Request, ToolCall, ToolSpec
from forge.core.errors import CallError, ErrorCode, UsageError, suggest
from forge.core.values import digest
from forge.modules import helper_files, is_pipelines_own
from forge.steps.context import Context
from forge.templating.values import as_text


class Tool(Protocol):
    spec: ToolSpec
    version: bytes
    """A change retires its stored results."""

    async def run(self, arguments: str, context: Context) -> Message:
        """The model is told of any exception but ToolUnavailable."""


class ToolUnavailable(CallError):
    """The tool's server failed. The row fails too, since the model would otherwise guess."""


class FunctionTool:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise UsageError(f"servers refuse the tool name '{name}'; use up to 64 letters, digits, _ and -")
        self._function = function
        try:
            self._arguments = _arguments_of(function)
            parameters = _schema_of(self._arguments)
        except (TypeError, NameError, ValueError) as error:
            raise UsageError(f"the tool '{name}' has no usable signature: {error}") from None
        self.spec = ToolSpec(name, inspect.getdoc(function) or "", parameters)
        self.version = _version_of(inspect.unwrap(function))

    async def run(self, arguments: str, context: Context) -> Message:
        checked = msgspec.json.decode(arguments.strip() or "{}", type=self._arguments)
        result = await context.call(self._function, **msgspec.structs.asdict(checked))
        return Message("tool", as_text(msgspec.to_builtins(result)))


def _version_of(function: Callable[..., Any]) -> bytes:
    code = getattr(function, "__code__", None)
    if code is None or not (file := Path(code.co_filename)).is_file():
        return b""
    helpers = helper_files(file) if is_pipelines_own(function.__module__ or "") else []
    return digest(b"\0".join(each.read_bytes() for each in (file, *helpers)))


def _arguments_of(function: Callable[..., Any]) -> type[msgspec.Struct]:
    hints = typing.get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) or each.name not in hints:
            raise TypeError(f"'{each.name}' must be a named parameter with a type")
        default = () if each.default is each.empty else (each.default,)
        fields.append((each.name, hints[each.name], *default))
    return msgspec.defstruct("ToolArguments", fields, kw_only=True, forbid_unknown_fields=True)


def _schema_of(arguments: type[msgspec.Struct]) -> dict[str, Any]:
    """With each class written out in place, as chat templates do not follow a `$ref`."""
    (root,), classes = msgspec.json.schema_components([arguments], ref_template="{name}")

    def inlined(part: Any, within: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [inlined(each, within) for each in part]
        if not isinstance(part, dict):
            return part
        if not isinstance(name := part.get("$ref"), str):
            return {key: inlined(each, within) for key, each in part.items() if not _is_for_refs(key, each)}
        if name in within:
            raise TypeError(f"the type {name} contains itself")
        whole = {key: each for key, each in (classes[name] | part).items() if key not in ("$ref", "title")}
        return inlined(whole, (*within, name))

    schema: dict[str, Any] = inlined(root, ())
    return schema


def _is_for_refs(key: str, value: Any) -> bool:
    return key == "discriminator" and "propertyName" in value


class _Definition(msgspec.Struct, forbid_unknown_fields=True):
    name: typing.Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    type: typing.Literal["function"] = "function"
    strict: bool | None = None


def defined_tools(given: Any) -> tuple[ToolSpec, ...]:
    """From OpenAI's definitions, with or without their `function` wrapper, or from JSON text of them."""
    try:
        items = msgspec.json.decode(given) if isinstance(given, str) else given
        bare = [each.get("function", each) for each in msgspec.convert(items, list[dict[str, Any]])]
        definitions = msgspec.convert(bare, list[_Definition])
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"tools must give a list of objects with name, description and parameters: {error}"
        raise CallError(ErrorCode.TEMPLATE, message) from None
    specs: dict[str, ToolSpec] = {}
    for each in definitions:
        if each.name in specs:
            raise CallError(ErrorCode.TEMPLATE, f"tools defines {each.name[:64]!r} twice")
        parameters = each.parameters or {"type": "object", "properties": {}}
        specs[each.name] = ToolSpec(each.name, each.description or "", parameters)
    return tuple(specs.values())


async def answer_call(
    call: ToolCall, place: int, tools: dict[str, Tool], request: Request, context: Context, how: AskOptions
) -> Message:
    """A tool's result, or its error, for the model. It is stored, so a rerun sends the same messages."""
    session, tool = context.session, tools.get(call.name)
    work = Work(
        (request.messages, call, place), tool.version if tool else list(tools), request.temperature == 0
    )

    seconds: float | None = None

    async def run() -> Message:
        nonlocal seconds
        began = time.monotonic()
        try:
            if tool is None:
                raise LookupError(f"there is no tool '{call.name}'. {suggest(call.name, tools, 'tools')}")
            told = await tool.run(call.arguments, context)
            text, is_error = told.content, told.is_error
        except ToolUnavailable as error:
            report(error.message, True, time.monotonic() - began)
            raise
        except (Exception, SystemExit) as error:
            text, is_error = f"{type(error).__name__}: {error}", True
        seconds = time.monotonic() - began
        text = session.control.scrub(text).encode(errors="replace").decode()
        return Message("tool", text, tool_call_id=call.id, is_error=is_error)

    def report(result: str, is_error: bool, seconds: float | None) -> None:
        if context.observed:
            outcome = {"result": result, "is_error": is_error, "branch": context.branch, "seconds": seconds}
            place = {"id": call.id, "combination": context.lineage.combination}
            context.emit("tool-completed", tool=call.name, arguments=call.arguments, **outcome, **place)

    result = await session.caller.stored(work, run, how)
    report(result.content, result.is_error, seconds)
    return result
