"""The console's routes for past and live runs."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import json

from forge.results.report import report_of
from forge.results.report.pages import PAGE_ROWS, Pages
from forge.serve.errors import HttpError
from forge.serve.kept_runs import KeptRuns

_STORY_CHARS = 2_000_000
_MOST_SIDE_BY_SIDE = 2_000
_NUMBER = re.compile(r"[-+]?([0-9]+\.?|[0-9]*\.[0-9]+)([eE][-+]?[0-9]+)?")
_FLIP_FILTERS = {"flip", "broke", "fixed"}

Params = dict[str, str]
Route = Callable[[KeptRuns, str, Params], Any]


def install(app: web.Application, runs: KeptRuns) -> None:
    def in_thread(route: Route) -> Handler:
        def answer(params: Params) -> Any:
            with runs.lock:
                return route(runs, params.pop("id"), params)

        async def handle(request: web.Request) -> web.Response:
            given = {name: value for name, value in request.query.items() if value}
            result = await asyncio.to_thread(answer, given | dict(request.match_info))
            return result if isinstance(result, web.Response) else _json(result)

        return handle

    async def listing(_: web.Request) -> web.Response:
        return _json(await asyncio.to_thread(runs.listing))

    async def closing(_: web.Application) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(runs.close)

    app.cleanup_ctx.append(closing)
    app.router.add_get("/api/runs", listing)
    app.router.add_get("/api/runs/{id}", in_thread(_frame))
    app.router.add_get("/api/runs/{id}/{view:rows|matrix|changes}", in_thread(_list))
    app.router.add_get("/api/runs/{id}/rows/{row_id}", in_thread(_story))
    app.router.add_get("/api/runs/{id}/report", in_thread(_report))


def _json(value: Any) -> web.Response:
    return web.Response(body=json.encode(value), content_type="application/json")


def _text(html: str) -> str:
    """A file's name need not be UTF-8."""
    return html.encode(errors="replace").decode()


def _pages(runs: KeptRuns, id: str) -> Pages:
    return Pages(runs.index(id), f"#/runs/{id}")


def _whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < len(text) < 10 and int(text)):
        raise HttpError(400, f"{name} must be a whole number from 1, not {text[:40]!r}")
    return int(text)


def _frame(runs: KeptRuns, id: str, _: Params) -> dict[str, Any]:
    pages = _pages(runs, id)
    return {
        "name": _text(pages.name),
        "has_baseline": runs.index(id).run.baseline is not None,
        "html": _text(pages.frame()),
    }


def _list(runs: KeptRuns, id: str, query: Params) -> dict[str, Any]:
    view, against = query.pop("view"), query.pop("against", None)
    page = _whole_number("page", query.pop("page", "1"))
    for name in query.keys() & {"least", "most"}:
        if not _NUMBER.fullmatch(query[name]):
            raise HttpError(400, f"{name} must be a number, not {query[name][:40]!r}")
    index, pages, pairing = runs.index(id), _pages(runs, id), None
    if index.absence:
        raise HttpError(410, index.absence)
    if view == "changes" or (view == "rows" and _FLIP_FILTERS & query.keys()):
        phase = _whole_number("phase", query["phase"]) if "phase" in query else None
        if (pairing := runs.pairing(id, against, phase)) is None:
            raise HttpError(400, "Choose a run to compare this one with.")
    found = index.find(pairing.table if pairing else "inputs" if view == "matrix" else "rows", query)
    size = (
        max(1, min(PAGE_ROWS, _MOST_SIDE_BY_SIDE // len(index.readers[1].names)))
        if view == "matrix"
        else PAGE_ROWS
    )
    ids = found[(page - 1) * size : page * size]
    answer = {"total": len(found), "page_size": size, "ids": ids}
    if pairing and view == "changes":
        return answer | {
            "html": _text(pages.changes(ids, pairing)),
            "comparison": _text(pages.comparison(pairing, against)),
        }
    return answer | {"html": _text(pages.inputs(ids) if view == "matrix" else pages.rows(ids))}


def _story(runs: KeptRuns, id: str, query: Params) -> dict[str, Any]:
    index, against = runs.index(id), query.get("against")
    if index.absence:
        raise HttpError(410, index.absence)
    if (row := index.row(_whole_number("a row's id", query["row_id"]))) is None:
        raise HttpError(404, "The run has no such row.")
    pairing = runs.pairing(id, against, row.phase) if "changes" in query else None
    old_index = runs.index(against) if pairing and against else None
    return {"html": _text(_pages(runs, id).story(row, _STORY_CHARS, pairing, old_index))}


def _report(runs: KeptRuns, id: str, _: Params) -> web.Response:
    index = runs.index(id)
    page = report_of(index, None if index.absence else runs.pairing(id, None))
    headers = {"Content-Security-Policy": "sandbox allow-scripts"}
    return web.Response(body=page, content_type="text/html", charset="utf-8", headers=headers)
