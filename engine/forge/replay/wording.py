"""Requests and replies as lines of text."""

from collections.abc import Iterable, Iterator

import msgspec

from forge.core.chat import Message, Request
from forge.core.settings import Settings
from forge.core.text import loggable, printable

_NOT_SETTINGS = ("messages", "optional", "shared_prefix")


def harmless(lines: Iterable[str], settings: Settings) -> Iterator[str]:
    """Without keys or control characters. What follows a line's first break is data, and is quoted.

    So no data starts a line, where it could pass for forge's own words or for a CI runner's command.
    """
    for line in lines:
        text = printable(settings.scrub(line)).encode(errors="replace").decode()
        first, *quoted = text.splitlines() or [""]
        yield loggable(first)
        indent = " " * (len(first) - len(first.lstrip()))
        yield from (loggable(f"{indent}| {each}") for each in quoted)


def request_lines(request: Request, already_shown: int = 0) -> Iterator[str]:
    if not already_shown:
        for name, value in msgspec.to_builtins(msgspec.structs.replace(request, messages=())).items():
            if name not in _NOT_SETTINGS:
                yield f"  {name}: {msgspec.json.encode(value).decode()}"
    for message in request.messages[already_shown:]:
        yield from message_lines(message)


def message_lines(message: Message) -> Iterator[str]:
    for thought in message.thoughts:
        if thought.text:
            yield f"  reasoning:\n{thought.text}"
    if message.content or not message.tool_calls:
        role = (
            ("tool error" if message.is_error else "tool result") if message.role == "tool" else message.role
        )
        yield f"  {role}:\n{message.content}"
    for image in message.images:
        yield f"  image: {image.media_type}, {len(image.data):,} bytes"
    for call in message.tool_calls:
        yield f"  tool call:\n{call.name} {call.arguments}"


def table(rows: list[list[str]]) -> Iterator[str]:
    """Names on the left, figures on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:], strict=True)]).rstrip()
