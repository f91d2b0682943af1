"""The console's routes for past and live runs."""

import asyncio
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from aiohttp import web
from msgspec import MsgspecError, json

from forge.core import limits
from forge.core.formats import RowFile
from forge.core.summary import Summary
from forge.results.gates import Verdict, verdict_of
from forge.results.report import report_pieces
from forge.serve.host import HOST
from forge.store.history import ROWS, SUMMARY, FileId, RunRecord, records_in

# A frame cannot send the key, so the console fetches a report and posts it to this empty page.
# The sandbox cuts it off from the console and the key; the report's own policy then narrows this one.
_FRAME = """<!doctype html><meta name="color-scheme" content="light dark"><script>
addEventListener("message", ({ source, origin, data }) => {
  if (source !== parent || origin !== location.origin) return;
  document.open();
  document.write(data);
  document.close();
});
</script>"""
_FRAME_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)
_RERUN = "Run it again with --report; stored replies are reused."
_UNREADABLE = (OSError, ValueError, MsgspecError)


def install(app: web.Application) -> None:
    @lru_cache(2 * limits.RECORDED_RUNS)
    def verdict(folder: Path) -> Verdict:
        return verdict_of(_summary(folder))

    def view(folder: Path, record: RunRecord) -> dict[str, Any]:
        shown = _unjudged(record)
        has_report = False
        if record.exit_code is not None:
            with suppress(*_UNREADABLE):
                shown, has_report = verdict(folder), True
        fields = ("pipeline", "rows", "started", "updated", "counts", "exit_code", "output")
        return {
            "id": folder.name,
            "name": Path(record.pipeline).name,
            "live": record.is_live,
            "has_report": has_report,
            **shown._asdict(),
            **{name: getattr(record, name) for name in fields},
        }

    async def listing(request: web.Request) -> web.Response:
        store = request.app[HOST].config.store_folder
        runs = await asyncio.to_thread(lambda: [view(*each) for each in records_in(store)])
        body = json.encode({"store": str(store.absolute()), "runs": runs})
        return web.Response(body=body, content_type="application/json")

    app.router.add_get("/api/runs", listing)
    app.router.add_get("/api/runs/{id}/report", _report)
    app.router.add_get("/static/report-frame", _frame)


def _unjudged(record: RunRecord) -> Verdict:
    if record.is_live:
        return Verdict("warn", "Running", "")
    if record.error is not None:
        return Verdict("bad", "Crashed", record.error)
    if record.exit_code is not None:
        return Verdict("warn", "Ended", f"It exited with {record.exit_code}; its summary cannot be read.")
    return Verdict("bad", "Lost", "It was killed or is suspended. The same command resumes it.")


def _summary(folder: Path) -> Summary:
    return json.decode((folder / SUMMARY).read_bytes(), type=Summary)


async def _frame(_: web.Request) -> web.Response:
    headers = {"Content-Security-Policy": _FRAME_POLICY, "X-Frame-Options": "SAMEORIGIN"}
    return web.Response(text=_FRAME, content_type="text/html", headers=headers)


async def _report(request: web.Request) -> web.Response:
    page = await asyncio.to_thread(_page_of, request.app[HOST].config.store_folder, request.match_info["id"])
    headers = {"Content-Security-Policy": "sandbox allow-scripts", "Cache-Control": "no-store"}
    body = page.encode(errors="replace")
    return web.Response(body=body, content_type="text/html", charset="utf-8", headers=headers)


def _page_of(store: Path, run_id: str) -> str:
    """The id comes from a caller, so it is looked up among the records and never made into a path."""
    for folder, record in records_in(store):
        if folder.name == run_id and record.exit_code is not None:
            with suppress(*_UNREADABLE):
                return _render(folder, record)
    raise web.HTTPNotFound(text="there is no report of that run")


def _render(folder: Path, record: RunRecord) -> str:
    summary, stamp = _summary(folder), record.rows_file
    path = Path(stamp.path) if stamp else folder / ROWS

    def is_intact() -> bool:
        status = path.stat()
        return FileId.of(path, status) == stamp if stamp else status.st_size == record.copied_bytes

    with suppress(*_UNREADABLE):
        if is_intact():
            page = "".join(report_pieces(summary, RowFile(path)))
            if is_intact():  # Another run may have replaced it meanwhile.
                return page
    if stamp is None and record.copied_bytes is None:
        cause = "they were too large to copy, and went to no JSONL file"
    else:
        cause = f"{path} has changed since this run" if path.exists() else f"{path} is gone"
    return "".join(report_pieces(summary, f"The rows are not shown: {cause}. {_RERUN}"))
