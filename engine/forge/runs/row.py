"""One row's way through the steps and checks, for one matrix combination."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Struct

from forge.core.calls import PHASE_SHIFT, Lineage, RunStopped, leaves_pending
from forge.core.errors import CallError, ErrorCode
from forge.core.events import RunEvent
from forge.core.formats import Row
from forge.core.values import digest
from forge.pipeline.model import Check, Export, Pipeline, Variant
from forge.pipeline.names import ROW, Binding
from forge.runs.reshape import EARLIER_ERROR, SKIPPED_COLUMNS, without_skipped
from forge.runs.scoring import Scorer
from forge.steps.concurrency import side_by_side
from forge.steps.context import Context, Session
from forge.steps.node import Node
from forge.steps.record import StepReplies, facts_of
from forge.templating.compiler import Expression
from forge.templating.syntax import FORGE
from forge.templating.values import SKIPPED, NeedsSkippedStep


class _Origin(NamedTuple):
    """The part of a step's lineage that is the same for every row."""

    whose: tuple[Any, ...]
    """Its name and matrix values, and how many earlier phases have that name, if any do."""
    order: int
    recipe: bytes
    """A digest of its definition and of those of the steps that it needs."""
    guards: list[str | None]
    """Columns that decide whether it asks, but not what. None is the whole row."""


def _origins(pipeline: Pipeline, variant: Variant, binding: Binding) -> dict[str, _Origin]:
    constants, given = pipeline.constants | variant.matrix, pipeline.config.section("steps")
    origins: dict[str, _Origin] = {}
    seen: dict[str, set[str]] = {}
    for order, (name, step) in enumerate(variant.steps.items()):
        needs = sorted(step.node.needs)
        names = {each for use in step.uses for each in use.names}
        seen[name] = names.union(*(seen[each] for each in needs))
        definition = (
            {key: value for key, value in given[name].items() if key not in ("samples", "min_ok", "hide")},
            [use.compiled.source for use in step.uses],
            [(asker.request, routes) for asker, routes in step.askers],
            step.schema and step.schema.schema,
            [constants[each] for each in sorted(names & constants.keys())],
            [(origins[each].recipe, variant.steps[each].node.samples) for each in needs],
        )
        columns = (seen[name] & {*binding.columns, ROW}).difference(binding.reads[name])
        repeats = [binding.repeats[name]] if name in binding.repeats else []
        whose = name, dict(sorted(variant.matrix.items())), *repeats
        guards = [binding.columns.get(each) for each in sorted(columns)]
        origins[name] = _Origin(whose, order, digest(repr(definition)), guards)
    return origins


class Graph:
    """One variant's steps, arranged for running."""

    def __init__(self, pipeline: Pipeline, index: int, binding: Binding) -> None:
        variant = pipeline.variants[index]
        self.index = index
        self.first_position = binding.phase << PHASE_SHIFT
        self.is_handed_on = binding.is_handed_on
        self.variants = len(pipeline.variants)
        self.matrix = variant.matrix
        self.checks = pipeline.checks
        self.scorer = Scorer(pipeline.scores) if pipeline.scores else None
        self.exports = pipeline.exports
        self.nodes = [step.node for step in variant.steps.values()]
        self.roots = [node for node in self.nodes if not node.needs]
        self.followers = {
            node: [each for each in self.nodes if node.name in each.needs] for node in self.nodes
        }
        self.kinds = {name: step.kind for name, step in variant.steps.items()}
        self.step_names = frozenset(variant.steps)
        self.asking = {step.node for step in variant.steps.values() if step.askers}
        self.storing = self.asking | {step.node for step in variant.steps.values() if step.revision}
        self.origins = _origins(pipeline, variant, binding)
        self._binding = binding
        facts = {path[2:] for use in pipeline.uses for path in use.compiled.forge_paths}
        self.inspected = {step for step, *_ in facts}
        """The steps that some expression reads as `_forge.steps.NAME`."""
        self.shows_tool_calls = {step for step, *fields in facts if fields[:1] in ([], ["tool_calls"])}
        used = (
            {name for use in pipeline.uses for name in use.names} - binding.columns.keys() - self.step_names
        )
        known = pipeline.functions | pipeline.constants | variant.matrix
        self._constants = {name: value for name, value in known.items() if name in used}

    def names_for(self, row: Row) -> dict[str, Any]:
        names = self._constants.copy()
        for name, column in self._binding.columns.items():
            if column in row:
                names[name] = row[column]
        if skipped := row.get(SKIPPED_COLUMNS):
            names |= {name: SKIPPED for name, column in self._binding.columns.items() if column in skipped}
        if self._binding.uses_row:
            names[ROW] = without_skipped(row)
        if self.inspected:
            names[FORGE] = {"steps": {}}
        return names

    def shown(self, row: Row) -> Row:
        hidden = self._binding.hidden
        return {column: value for column, value in row.items() if column not in hidden} if hidden else row

    def exported(self, export: Export, row: Row, entries: dict[str, Any]) -> Row | None:
        """What `export` makes of a row's columns, steps and `_forge.steps`. None leaves the row out."""
        names = self.names_for({key: row[key] for key in row if key not in self.step_names})
        names |= {step: SKIPPED for step in self._binding.earlier_steps if names.get(step, 0) is None}
        names |= {step: SKIPPED if row[step] is None else row[step] for step in self.step_names}
        for step in self.inspected:
            is_skipped = row[step] is None and step not in entries
            names[FORGE]["steps"][step] = SKIPPED if is_skipped else facts_of(entries.get(step))
        if export.where is not None and not _unless_skipped(export.where, names):
            return None
        if export.columns is None:
            return self.matrix | self.shown(row)
        return {column: _unless_skipped(each, names) for column, each in export.columns.items()}


def _unless_skipped(expression: Expression, names: dict[str, Any]) -> Any:
    try:
        return expression(names)
    except NeedsSkippedStep:
        return None


def graphs_of(pipeline: Pipeline, binding: Binding) -> list[Graph]:
    return [Graph(pipeline, index, binding) for index in range(len(pipeline.variants))]


class WorkItem(Struct):
    """One input row, for one matrix combination."""

    place: int
    """Its line in the output, from 0."""
    number: int
    row: Row
    graph: Graph
    marks: dict[str, tuple[bytes, int]]
    """For each step: a digest of the columns that it reads, and which row with those values this is."""

    def lineage(self, step: str) -> Lineage:
        graph = self.graph
        whose, order, recipe, guards = graph.origins[step]
        inputs = (
            digest((recipe, [self.row.get(each) if each else self.row for each in guards]))
            if guards
            else recipe
        )
        position = graph.first_position + ((self.number * graph.variants + graph.index) << 24) + (order << 14)
        return Lineage(step, self.number, graph.index, (whose, self.marks.get(step)), inputs, position)


StepRunner = Callable[[Node, Context], Awaitable[Any]]


class RowRun:
    __slots__ = ("_errors", "_item", "_names", "_records", "_run_step", "_session", "_settled")

    def __init__(self, item: WorkItem, session: Session, run_step: StepRunner = Node.run) -> None:
        self._item = item
        self._session = session
        self._run_step = run_step
        self._names = item.graph.names_for(item.row)
        self._records: dict[str, StepReplies] = {}
        self._errors: dict[str, CallError] = {}
        self._settled: set[str] = set()
        """Steps that have a value or were skipped."""

    @property
    def combination(self) -> int:
        return self._item.graph.index

    def run(self) -> Awaitable[None]:
        if self._session.observers:
            self._emit("row-started", None)
        roots = [] if EARLIER_ERROR in self._item.row else self._item.graph.roots
        return side_by_side(self._run_from, roots)

    async def _run_from(self, node: Node) -> None:
        item, session = self._item, self._session
        while True:  # A loop, so that a chain may be of any length.
            name = node.name
            record = self._records[name] = StepReplies()
            context = Context(session, self._names, item.lineage(name), record)
            if session.observers:
                self._emit("value-started", name, kind=item.graph.kinds[name])
            try:
                self._names[name] = await self._run_step(node, context)
                if record.replies:
                    session.control.note_result(name, item.graph.index, None)
            except NeedsSkippedStep:
                self._names[name] = SKIPPED
            except CallError as error:
                self._errors[name] = error.with_traceback(None)
                if session.observers:
                    self._emit("value-failed", name, error=self._described(name, error))
                if isinstance(error, RunStopped):
                    session.stop(error)
                elif node in item.graph.asking and not leaves_pending(error):
                    session.control.note_result(name, item.graph.index, error)
                return
            self._settled.add(name)
            if name in item.graph.inspected:
                is_skipped = self._names[name] is SKIPPED
                self._names[FORGE]["steps"][name] = SKIPPED if is_skipped else facts_of(self._entry(name))
            if session.observers:
                value = None if self._names[name] is SKIPPED else self._names[name]
                self._emit("value-ready", name, value=value)
            if not (followers := item.graph.followers[node]):
                return
            ready = [each for each in followers if each.needs <= self._settled]
            if len(ready) != 1:
                break
            node = ready[0]
        if ready:
            await side_by_side(self._run_from, ready)

    def _emit(self, type: str, step: str | None, **data: Any) -> None:
        self._session.emit(RunEvent(type, data | {"combination": self.combination}, self._item.number, step))

    def _entry(self, step: str) -> dict[str, Any] | None:
        if (record := self._records.get(step)) and record.replies:
            return record.entry(with_tool_calls=step in self._item.graph.shows_tool_calls)
        return None

    @property
    def reused(self) -> int:
        count = 0
        for record in self._records.values():
            count += record.reused_results
            for reply in record.replies:
                count += reply.reused
        return count

    def output(self) -> Row:
        """The row as it stands; it is pending if the run stopped before its steps were through."""
        item, row = self._item, self._item.row.copy()
        error = row.pop(EARLIER_ERROR, None)
        skipped = row.pop(SKIPPED_COLUMNS, ())
        status = "failed" if error else "ok"
        entries = {}
        for node in item.graph.nodes:
            value = self._names.get(node.name)
            row[node.name] = None if value is SKIPPED else value
            if entry := self._entry(node.name):
                entries[node.name] = entry
        if not error and len(self._settled) < len(item.graph.nodes):
            status, error = self._fault()
        checks: dict[str, bool | None] = {}
        for check in item.graph.checks:
            try:
                checks[check.name] = None if status == "pending" else self._passes(check)
            except CallError as failure:
                checks[check.name] = False
                status, error = "failed", error or self._described(f"checks.{check.name}", failure)
        scored: dict[str, Any] = {}
        if item.graph.scorer and status != "pending":
            scored, fault = item.graph.scorer.facts(self._names, item.graph.step_names - self._settled)
            if fault:
                status, error = "failed", error or self._described(*fault)
        for export in item.graph.exports if status == "ok" else ():
            try:
                # Tried now, so that a fault fails its row and not the run.
                item.graph.exported(export, row, entries)
            except CallError as failure:
                status, error = "failed", error or self._described(f"exports.{export.path.name}", failure)
        row["_forge"] = {
            "row": item.number,
            "status": status,
            "error": error,
            "checks": checks,
            **scored,
            "matrix": item.graph.matrix,
            "steps": entries,
        }
        if item.graph.is_handed_on:
            own = [node.name for node in item.graph.nodes if self._names.get(node.name) is SKIPPED]
            if skipped := [*(each for each in skipped if each in item.row), *own]:
                row["_forge"]["skipped"] = skipped
        return row

    def _fault(self) -> tuple[str, dict[str, Any]]:
        unsettled = [node.name for node in self._item.graph.nodes if node.name not in self._settled]
        errors = [(name, self._errors[name]) for name in unsettled if name in self._errors]
        for name, error in errors:
            if not leaves_pending(error):
                return "failed", self._described(name, error)
        for name, error in errors:
            if error.code is not ErrorCode.ABORTED:
                return "pending", self._described(name, error)
        cause = self._session.stopped_by
        code = ErrorCode.BUDGET if cause and cause.code is ErrorCode.BUDGET else ErrorCode.ABORTED
        return "pending", self._described(unsettled[0], CallError(code, "the run stopped first"))

    def _described(self, step: str, error: CallError) -> dict[str, Any]:
        message = self._session.control.scrub(error.message)
        return {"step": step, "code": error.code.value, "message": message.encode(errors="replace").decode()}

    def _passes(self, check: Check) -> bool | None:
        """None leaves the row out of the check."""
        steps = self._item.graph.step_names
        try:
            if check.when is not None:
                if not check.when.names & steps <= self._settled:
                    return False
                if not check.when(self._names):
                    return None
            if not check.that.names & steps <= self._settled:
                return False
            return bool(check.that(self._names))
        except NeedsSkippedStep:
            return None
