"""The pages that show a run, and the report, which is those pages as one self-contained file."""

import base64
import hashlib
from contextlib import closing, suppress
from pathlib import Path

from markupsafe import Markup

from forge.core.summary import Summary
from forge.results.report.index import RunIndex
from forge.results.report.kept import UNREADABLE, kept_in
from forge.results.report.pages import Pages
from forge.results.report.pairing import Pairing
from forge.results.report.picking import pick

STATIC = Path(__file__).with_name("static")
_STYLES = ("tokens.css", "report-page.css", "viewer.css", "viewer-plots.css", "viewer-rows.css")
_PAGE_CHARS = 6_000_000
_ROW_CHARS = 60_000


def write_report(summary: Summary, kept: Path, path: Path) -> None:
    """`kept` is the folder of a RunFiles."""
    with closing(RunIndex(kept_in(kept, summary), is_searched=False)) as index:
        pairing = None
        with suppress(*UNREADABLE):
            pairing = Pairing(index, index.run.last_phase)
        path.write_bytes(report_of(index, pairing))


def report_of(index: RunIndex, pairing: Pairing | None) -> bytes:
    """`pairing` is against the baseline."""
    pages, lists, picked = Pages(index), {}, None
    if not index.absence:
        picked = pick(index, pairing)

        def held(table: str) -> list[int]:
            return [id for id in index.find(table, {}) if id in picked.ids]

        allowance = min(_ROW_CHARS, _PAGE_CHARS // (len(picked.ids) or 1))
        stories = {row.id: pages.story(row, allowance, pairing) for row in index.rows(picked.ids)}
        lists["rows"] = pages.rows(held("rows"), stories)
        if index.has_matrix:
            lists["matrix"] = pages.inputs(held("inputs"))
        if pairing:
            lists["changes"] = pages.changes(held(pairing.table), pairing)
            lists["comparison"] = pages.comparison(pairing)
    style, script = _static(*_STYLES), _static("viewer.js", "report-page.js")
    page = pages.render(
        "page.html",
        frame=pages.frame(lists=lists, picked=picked),
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "base-uri 'none'; form-action 'none'",
    )
    return page.encode(errors="replace")


def _static(*names: str) -> Markup:
    return Markup("".join((STATIC / name).read_text("utf-8") for name in names))


def _digest(source: str) -> str:
    """The policy lets only this exact source run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
