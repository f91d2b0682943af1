"""The engine's own kinds of step: a prompt, a value, and the text of a file."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.core import limits
from forge.core.chat import Image, Message, Role
from forge.core.errors import CallError, ErrorCode
from forge.core.steps import Names
from forge.steps.asker import ModelAsker
from forge.steps.context import Context, TextOf
from forge.templating.compiler import Expression, Template
from forge.templating.values import as_text, shown


class PromptStep(Struct):
    asker: ModelAsker
    system: Template | None
    messages: list[tuple[Role, Template]] | Expression
    prompt: Template | None
    turns: Expression | None
    images: list[Callable[[Names], Any]]
    folder: Path

    def __call__(self, context: Context) -> Awaitable[Any]:
        messages = self.rendered(context.names)
        if self.turns is not None:
            return self._ask_in_turn(context, messages, _user_turns(self.turns(context.names)))
        if self.images:
            return self._ask_with_images(context, messages)
        return self.asker.converse(context, _checked(messages, ()))

    async def _ask_with_images(self, context: Context, messages: list[Message]) -> Any:
        return await self.asker.converse(context, _checked(messages, await self._images(context)))

    async def _ask_in_turn(self, context: Context, messages: list[Message], turns: list[str]) -> list[Any]:
        values: list[Any] = []
        for turn in turns:
            messages.append(Message("user", turn))
            asked = tuple(messages) if values else _checked(messages, await self._images(context))
            values.append(await self.asker.converse(context, asked))
            reply = context.record.replies[-1]
            messages.append(Message("assistant", reply.untrimmed or reply.text))
        return values

    def rendered(self, names: Names) -> list[Message]:
        """The messages, without `turns` or images."""
        system = self.system(names) if self.system else ""
        messages = [Message("system", system)] if system else []
        if isinstance(self.messages, list):
            for role, content in self.messages:
                messages.append(Message(role, content(names)))
        else:
            messages += _messages_from(self.messages(names))
        if self.prompt is not None:
            messages.append(Message("user", self.prompt(names)))
        return messages

    async def _images(self, context: Context) -> tuple[Image, ...]:
        found = [image(context.names) for image in self.images]
        paths = [path for each in found for path in (each if isinstance(each, list) else [each])]
        return tuple([await context.session.control.read_image(path, self.folder) for path in paths])


def _checked(messages: list[Message], images: tuple[Image, ...]) -> tuple[Message, ...]:
    """With the images on the last user message, which must say or show something."""
    for place in range(len(messages) - 1, -1, -1):
        if messages[place].role == "user":
            if images:
                messages[place] = replace(messages[place], images=images)
            if images or messages[place].content.strip():
                return tuple(messages)
            break
    raise CallError(ErrorCode.TEMPLATE, "the prompt is empty for this row")


def _messages_from(value: Any) -> list[Message]:
    if not isinstance(value, list):
        raise CallError(ErrorCode.TEMPLATE, f"messages must give a list, not {shown(value)}")
    for each in value:
        is_message = isinstance(each, dict) and each.get("content") is not None
        if not is_message or each.get("role") not in ("system", "user", "assistant"):
            raise CallError(ErrorCode.TEMPLATE, f"a message has a role and content, unlike {shown(each)}")
    return [Message(each["role"], as_text(each["content"])) for each in value]


def _user_turns(value: Any) -> list[str]:
    if not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
        raise CallError(ErrorCode.TEMPLATE, f"turns must give a list of texts, not {shown(value)}")
    for number, turn in enumerate(value, 1):
        if not turn.strip():
            raise CallError(ErrorCode.TEMPLATE, f"turn {number} is empty for this row")
    return value


class ValueStep(Struct):
    expression: Expression

    async def __call__(self, context: Context) -> Any:
        return self.expression(context.names)


def read_image(name: object, folder: Path) -> Image:
    if not isinstance(name, str):
        raise CallError(ErrorCode.TEMPLATE, f"an image is a path, not {name!r}")
    path = folder / name
    try:
        if not path.is_file():
            raise CallError(ErrorCode.STEP, f"there is no image file {name!r}")
        with path.open("rb") as file:
            data = file.read(limits.IMAGE_BYTES + 1)
    except OSError as error:
        raise CallError(ErrorCode.STEP, f"cannot read the image {name!r}: {error.strerror}") from None
    if len(data) > limits.IMAGE_BYTES:
        message = f"the image {name!r} is larger than {limits.IMAGE_BYTES // limits.MB} MB"
        raise CallError(ErrorCode.UNSUPPORTED_CONTENT, message)
    if (media_type := media_type_of(data)) is None:
        raise CallError(ErrorCode.UNSUPPORTED_CONTENT, f"{name!r} is not a PNG, JPEG, GIF or WebP image")
    return Image(media_type, data)


def media_type_of(data: bytes) -> str | None:
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if data.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if data.startswith(b"RIFF") and data[8:12] == b"WEBP" else None


class ReadStep(Struct):
    path: Callable[[Names], Any]
    text_of: TextOf

    async def __call__(self, context: Context) -> str:
        name = self.path(context.names)
        if not isinstance(name, str) or not name.strip():
            raise CallError(ErrorCode.TEMPLATE, f"read needs a path, not {shown(name)}")
        return await context.session.control.read_text(name, self.text_of)
