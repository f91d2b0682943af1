"""`uses: http`: a request to the user's own app, as a step."""

import re
from functools import partial
from typing import Any

from msgspec import UNSET, Struct

from forge import CallError, ErrorCode, Problem, StepContext, StepSetup, UsageError, suggest

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


class Options(Struct, forbid_unknown_fields=True):
    endpoint: str
    path: str = ""
    method: str | None = None
    json: Any = UNSET


class HttpStep:
    def __init__(self, setup: StepSetup) -> None:
        options = setup.options_as(Options)
        self._method = (options.method or ("GET" if options.json is UNSET else "POST")).upper()
        if self._method not in _METHODS:
            hint = suggest(self._method, _METHODS, "methods")
            raise UsageError(Problem(f"unknown method '{options.method}'", hint=hint))
        if re.match(r"https?://", options.path):
            raise UsageError(Problem("path is a whole address", hint="The host goes in the endpoint's url."))
        self._app = setup.app(options.endpoint)
        self._path = setup.template(options.path, percent_encode=True)
        self._ends_in_data = options.path.partition("?")[0].endswith("}}")
        self._json = setup.data(options.json)
        self._results = setup.results()

    async def __call__(self, context: StepContext) -> Any:
        path, body = self._path(context.names), self._json(context.names)
        route = path.partition("?")[0]
        # With an empty id, /users/ID would ask for every user.
        if "//" in route or (self._ends_in_data and route[-1:] in "/"):
            raise CallError(ErrorCode.TEMPLATE, f"a part of the path {path[:200]!r} is empty for this row")
        request = (self._method, path) if body is UNSET else (self._method, path, body)
        return await self._results(context, (self._app.id, *request), partial(self._app, context, *request))
