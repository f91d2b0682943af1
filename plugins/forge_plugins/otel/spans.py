"""Turns a run's events into spans: run, row, step, and then call or tool."""

import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from forge import RunEvent
from forge_plugins.otel import conventions, export

_UNFINISHED = {"code": "ABORTED", "message": "the run stopped first"}


class _Row(Struct):
    span: Span
    steps: dict[str | None, Span] = {}
    """Those that have not ended."""


class Spans:
    """Parents are found by row and step, not by context, since an event may come from a Ray worker."""

    def __init__(self, scrub: Callable[[str], str]) -> None:
        self._scrub = scrub
        self._tracer = export.tracer()
        self._has_content = export.captures_content()
        self._run: Span | None = None
        self._rows: dict[tuple[int | None, int | None], _Row] = {}
        """By number and combination."""

    def __call__(self, event: RunEvent) -> None:
        data = event.data
        key = event.row, data.get("combination")
        row = self._rows.get(key)
        match event.type:
            case "run-started":
                named = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": data["name"]}
                self._run = self._start(
                    f"invoke_workflow {data['name']}", None, named | {"forge.rows": data["rows"]}
                )
            case "row-started":
                if row:  # Its Ray worker was lost.
                    self._end_row(row, _UNFINISHED)
                place = {"forge.row": event.row, "forge.combination": data["combination"]}
                self._rows[key] = _Row(self._start("row", self._run, place))
            case "value-started" if row:
                row.steps[event.step] = self._start_step(str(event.step), data["kind"], row.span)
            case "value-ready" | "value-failed" if row and event.step in row.steps:
                self._end(row.steps.pop(event.step), data.get("error"))
            case "attempt-completed":
                self._call(data, row.steps.get(event.step, row.span) if row else self._run)
            case "tool-completed" if data["seconds"] is not None:
                self._tool(data, row.steps.get(event.step, row.span) if row else self._run)
            case "row-completed" if row:
                facts = data["row"]["_forge"]
                checks = {f"forge.check.{name}": passed for name, passed in facts["checks"].items()}
                row.span.set_attributes(self._clean({"forge.status": facts["status"], **checks}))
                self._end_row(self._rows.pop(key), facts["error"])
            case "run-completed" if self._run:
                summary = data["summary"]
                counts = ("exit_code", "ok", "failed", "pending", "calls", "reused")
                self._run.set_attributes({f"forge.{name}": getattr(summary, name) for name in counts})
                if summary.exit_code:
                    self._run.set_status(StatusCode.ERROR, f"exit code {summary.exit_code}")
                self._run.end()

    def _start_step(self, name: str, kind: str, row: Span) -> Span:
        attributes = {"forge.step": name, "forge.step.kind": kind}
        if kind != "agent":
            return self._start(f"step {name}", row, attributes)
        attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        return self._start(f"invoke_agent {name}", row, attributes)

    def _end_row(self, row: _Row, error: dict[str, str] | None) -> None:
        for step in row.steps.values():
            self._end(step, _UNFINISHED)
        self._end(row.span, error)

    def _call(self, data: dict[str, Any], parent: Span | None) -> None:
        attributes = {f"forge.{name}": data[name] for name in ("endpoint", "batched", "first_token_seconds")}
        attributes["forge.usd"] = data["cost"]
        if (request := data["request"]) is None:
            name = f"request {data['endpoint']}"  # To the user's own app.
        else:
            name = f"{conventions.OPERATIONS[request.purpose]} {data['model']}"
            attributes |= conventions.of_call(data)
            if self._has_content:
                attributes |= conventions.content_of(request, data["reply"])
        self._end(self._start(name, parent, attributes, SpanKind.CLIENT, data["seconds"]), data["error"])

    def _tool(self, data: dict[str, Any], parent: Span | None) -> None:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": data["tool"],
            "gen_ai.tool.call.id": data["id"],
        }
        if self._has_content:
            attributes |= {f"gen_ai.tool.call.{name}": data[name] for name in ("arguments", "result")}
        span = self._start(f"execute_tool {data['tool']}", parent, attributes, ago=data["seconds"])
        self._end(span, {"code": "tool_error", "message": data["result"]} if data["is_error"] else None)

    def _start(
        self,
        name: str,
        parent: Span | None,
        attributes: dict[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
        ago: float = 0,
    ) -> Span:
        """With no parent, it joins the span that the calling program is in, if any."""
        context = None if parent is None else set_span_in_context(parent)
        began = time.time_ns() - round(ago * 1e9)
        if parent_began := getattr(parent, "start_time", None):
            began = max(began, parent_began)  # The event loop's clock may count whole milliseconds.
        return self._tracer.start_span(
            self._scrub(name), context, kind, self._clean(attributes), start_time=began
        )

    def _end(self, span: Span, error: dict[str, str] | None) -> None:
        if error:
            span.set_attribute("error.type", error["code"])
            # A message may quote a prompt or a reply.
            span.set_status(StatusCode.ERROR, self._scrub(error["message"]) if self._has_content else None)
        span.end()

    def _clean(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._scrub(value) if isinstance(value, str) else value
            for name, value in attributes.items()
            if value is not None
        }
