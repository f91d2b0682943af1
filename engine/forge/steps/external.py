"""Work that no model does: requests to the user's app, and results that are stored under a revision."""

import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote, unquote

from msgspec import UNSET, Struct
from msgspec import json as msgjson

from forge.core.calls import AppRequest, AskOptions, Work, leaves_pending
from forge.core.chat import Message
from forge.core.errors import CallError, ErrorCode
from forge.core.steps import StepContext
from forge.core.values import digest
from forge.steps.context import Context
from forge.templating.values import plain

_URL_SYNTAX = "/?&=%:@!$'()*+,;"
_LONE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")


class AppEndpoint(Struct, frozen=True):
    id: str

    async def __call__(self, context: StepContext, method: str, path: str, json: Any = UNSET) -> Any:
        assert isinstance(context, Context)
        session, lineage = context.session, context.lineage
        request = AppRequest(self.id, method, _encoded(path), None if json is UNSET else msgjson.encode(json))
        try:
            value = await session.caller.call_app(request, lineage)
        except CallError as error:
            if not leaves_pending(error):
                session.control.note_result(lineage.step, lineage.combination, error)
            raise
        session.control.note_result(lineage.step, lineage.combination, None)
        return value


def _encoded(path: str) -> str:
    if not {".", ".."}.isdisjoint(map(unquote, path.partition("?")[0].split("/"))):
        raise CallError(ErrorCode.TEMPLATE, f"the path {path[:200]!r} has a part that is . or ..")
    path = quote(_LONE_PERCENT.sub("%25", path), _URL_SYNTAX)
    return path if path[:1] in "/?" else f"/{path}"


class StoredResults(Struct, frozen=True):
    kind: str
    revision: str | None

    async def __call__(self, context: StepContext, inputs: Any, make: Callable[[], Awaitable[Any]]) -> Any:
        assert isinstance(context, Context)
        if self.revision is None:
            return await make()
        session, lineage, is_reused = context.session, context.lineage, True

        async def made() -> Message:
            nonlocal is_reused
            is_reused = False
            return Message("tool", msgjson.encode(plain(await make())).decode())

        # Digested now, since the work may change what it is given.
        work = Work((self.kind, digest(inputs)), self.revision, is_shared=False, is_step_result=True)
        result = await session.caller.stored(work, made, AskOptions(lineage))
        context.record.reused_results += is_reused
        session.control.note_result(lineage.step, lineage.combination, None)
        return msgjson.decode(result.content)
