"""The `read` step: the text of the file that a row names."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from forge.core.errors import CallError, ErrorCode
from forge.core.steps import Names
from forge.steps.context import Context, TextOf
from forge.templating.values import shown


class ReadStep(Struct):
    path: Callable[[Names], Any]
    text_of: TextOf

    async def __call__(self, context: Context) -> str:
        name = self.path(context.names)
        if not isinstance(name, str) or not name.strip():
            raise CallError(ErrorCode.TEMPLATE, f"read needs a path, not {shown(name)}")
        return await context.session.control.read_text(name, self.text_of)
