"""A pipeline with its input checked and its names bound: all that can be known without a model."""

import asyncio
import sqlite3
from array import array
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from forge.core.calls import basis_of
from forge.core.compression import format_of
from forge.core.errors import Problem, SetupError, UsageError
from forge.core.formats import Row, RowFile
from forge.core.settings import Settings
from forge.core.summary import Selection
from forge.core.values import digest
from forge.pipeline.columns import bind_phases
from forge.pipeline.config import read_config
from forge.pipeline.load import compile_pipeline, for_another_input
from forge.pipeline.model import InputSpec, Pipeline
from forge.pipeline.names import ROW, Binding
from forge.runs.inputs import CheckedInput, check_input
from forge.runs.reshape import EARLIER_ERROR
from forge.runs.row import Graph, WorkItem, graphs_of
from forge.runs.sample import Sample
from forge.runs.scoring import try_scores
from forge.runs.shards import Shard, Share, take_share
from forge.runs.tables import read_tables
from forge.runs.trials import try_filters
from forge.store.scratch import Occurrences, scratch_db, scratch_folder

_MarkedRow = tuple[int, Row, dict[str, tuple[bytes, int]]]
"""An input row's number, its values and its marks, as in WorkItem."""


class JobOptions(Struct, frozen=True):
    pipeline: Path
    input: str | Iterable[Mapping[str, Any]] | None = None
    """A path, a glob or `-`, relative to the working directory; or the rows themselves."""
    variables: Mapping[str, Any] = {}
    registry: Path | None = None
    limit: int | None = None
    host: Settings | None = None
    """For a task: those of the client or gateway that runs it."""
    shard: Shard | None = None
    offline: bool = False
    """No model will be called."""
    sample: int | None = None
    seed: int | None = None
    until_decided: bool = False

    @property
    def is_drawn(self) -> bool:
        return self.sample is not None or self.until_decided

    @property
    def may_leave_rows_out(self) -> bool:
        return self.is_drawn or self.limit is not None

    def check(self) -> None:
        for name, count in (("limit", self.limit), ("sample", self.sample)):
            if count is not None and count < 1:
                raise UsageError(f"{name} must be at least 1, not {count}")
        if self.limit is not None and self.sample is not None:
            raise UsageError("--limit takes the first rows and --sample draws from all; give one of them")
        if self.seed is not None and not self.is_drawn:
            hint = "A model's seed is a step's key, `seed`."
            raise UsageError(Problem("--seed goes with --sample or --until-decided", hint=hint))
        if self.until_decided and self.shard:
            raise UsageError("--until-decided cannot go with --shard: no shard sees enough to judge a gate")


class Job(Struct):
    """One phase. The first holds the others, whose inputs are empty until their turn comes."""

    options: JobOptions
    pipeline: Pipeline
    input: InputSpec
    checked_input: CheckedInput
    binding: Binding
    scratch: Path
    graphs: list[Graph]
    share: Share | None = None
    sample: Sample | None = None
    later: list[Job] = []

    @property
    def phases(self) -> list[Job]:
        return [self, *self.later]

    @property
    def size(self) -> int:
        """How many rows come out."""
        if self.checked_input.counts is not None:
            return self.checked_input.count
        return (self.share.rows if self.share else self.checked_input.count) * len(self.graphs)

    @property
    def may_fail(self) -> int:
        """How many rows of its largest combination may fail."""
        return self.pipeline.may_fail(max(self.checked_input.counts or [self.size // len(self.graphs)]))

    @property
    def marks(self) -> list[str]:
        """The options that keep it from being a run of the whole input."""
        options, share = self.options, self.share
        marks = [f"--limit {options.limit}"] * (options.limit is not None)
        marks += [f"--sample {options.sample}"] * (options.sample is not None)
        marks += ["--until-decided"] * options.until_decided
        return marks + ([f"--shard {share.shard.index}/{share.shard.count}"] if share else [])

    @property
    def key_columns(self) -> list[str]:
        """Those that tell which row of another run is the same one."""
        key, hidden = self.checked_input.key, self.binding.hidden
        return [key] if key else [column for column in self.checked_input.columns if column not in hidden]

    def source_of(self, number: int, combination: int) -> int:
        """The row that `explode` made this one from. Rows of one source are not independent."""
        earlier = sum((self.checked_input.counts or ())[:combination])
        return self.checked_input.exploded_from[earlier + number - 1]

    def shown_rows(self, rows: RowFile) -> RowFile:
        """`rows` themselves if nothing is hidden, or else a file beside them."""
        if not self.binding.hidden:
            return rows
        shown = RowFile(rows.path.with_suffix(".shown.jsonl"))
        with shown.path.open("wb") as lines:
            lines.writelines(json.encode(self.graphs[0].shown(row)) + b"\n" for row in rows)
        return shown

    def selection(self) -> Selection | None:
        count = self.checked_input.count
        if self.sample and self.options.until_decided:
            return Selection("until-decided", count, count, self.sample.seed)
        if self.sample:
            return Selection("sample", count, self.sample.of_rows, self.sample.seed)
        is_judged = any(phase.checks or phase.scores for phase in self.pipeline.phases)
        return Selection("limit", count) if is_judged and not self.checked_input.is_whole else None

    def position(self, number: int) -> int:
        """How many of the job's input rows precede the one with this `_forge.row`; -1 if it has none."""
        if self.sample:
            return self.sample.position(number)
        return number - 1 if number <= self.checked_input.count else -1

    def items(self) -> Generator[WorkItem]:
        """In the input's order, or with `until_decided` in the order drawn."""
        # Rows are left out only after marking, so that store keys are those of a run of the whole input.
        rows: Iterator[_MarkedRow] = self._marked_rows()
        if self.sample:
            chosen = self.sample.chosen(rows)
            rows = _by_turn(chosen) if self.options.until_decided else (row for _, row in chosen)
        if self.share:
            shard, key = self.share.shard, self.checked_input.key
            rows = (each for each in rows if shard.owner(each[1], key) == shard.index)
        return self._items_of(rows)

    def _items_of(self, rows: Iterator[_MarkedRow]) -> Generator[WorkItem]:
        place, combination = 0, -1
        is_apart = self.checked_input.counts is not None
        for number, row, marks in rows:
            combination += number == 1
            for graph in [self.graphs[combination]] if is_apart else self.graphs:
                yield WorkItem(place, number, row, graph, marks)
                place += 1

    def _marked_rows(self) -> Iterator[_MarkedRow]:
        rows = iter(self.sample.whole if self.sample else self.checked_input.rows)
        counts: Sequence[int | None] = self.checked_input.counts or [None]
        for count in counts:
            yield from self._marked(islice(rows, count))

    def _marked(self, rows: Iterator[Row]) -> Iterator[_MarkedRow]:
        steps_by_reads: dict[tuple[str, ...], list[str]] = {}
        for name, step in self.pipeline.variants[0].steps.items():
            if step.askers or step.revision:
                steps_by_reads.setdefault(self.binding.reads[name], []).append(name)
        columns = self.binding.columns
        with closing(Occurrences()) as occurrences:
            for number, row in enumerate(rows, 1):
                marks = {}
                for names, steps in steps_by_reads.items():
                    mark = digest({name: row if name == ROW else row.get(columns[name]) for name in names})
                    occurrence = mark, occurrences.count(mark)
                    for step_name in steps:
                        marks[step_name] = occurrence
                yield number, row, marks

    def owners(self) -> Occurrences:
        """The owner and the bases of each call that the job will make, as forge.call.cache explains."""
        found = Occurrences()
        for item in self._items_of(self._marked_rows()):
            for node in item.graph.storing:
                lineage = item.lineage(node.name)
                found.count(owner := digest(lineage.owner)[:8])
                for sample in range(node.samples or 1):
                    found.count(basis_of(owner, lineage.inputs, sample))
        return found

    def name(self) -> bytes:
        """The same for the same command, whatever was edited in between."""
        source = self.input.path if self.input.rows is None else next(iter(self.checked_input.rows))
        options = self.options
        draw = (options.sample, str(self.sample.seed), options.until_decided) if self.sample else ()
        variables = repr(sorted(options.variables.items()))
        return digest((source, variables, options.limit, str(options.shard), *draw))

    def lock_key(self) -> object:
        """The same for runs that would buy the same replies."""
        options = self.options
        return (
            repr(sorted(options.variables.items())),
            str(options.shard),
            next(iter(self.sample.whole if self.sample else self.checked_input.rows)),
        )


def _by_turn(rows: Iterator[tuple[int, _MarkedRow]]) -> Iterator[_MarkedRow]:
    decode = json.Decoder(_MarkedRow).decode
    with closing(scratch_db("CREATE TABLE drawn (turn INTEGER PRIMARY KEY, line)")) as db:
        db.executemany("INSERT INTO drawn VALUES (?, ?)", ((turn, json.encode(row)) for turn, row in rows))
        for (line,) in db.execute("SELECT line FROM drawn ORDER BY turn"):
            yield decode(line)


def pipeline_for(options: JobOptions) -> Pipeline:
    """Problems stay in its document."""
    config = read_config(
        options.pipeline, options.registry, needs_endpoints=False, host=options.host, offline=options.offline
    )
    return compile_pipeline(config, options.variables)


@contextmanager
def open_job(options: JobOptions, ready: Pipeline | None = None) -> Iterator[Job]:
    """Raises UsageError with every problem in the pipeline and its input.

    `ready` is the pipeline, if it has been compiled and its tables read.
    """
    options.check()
    pipeline = for_another_input(ready) if ready else pipeline_for(options)
    document, spec = pipeline.config.document, _input_spec(pipeline.input, options.input)
    _check_phases(pipeline, options)
    # A host may have hundreds of tasks under way, and each would try the locks of all the others.
    with scratch_folder(tidies=options.host is None) as folder, ExitStack() as stack:
        checked_input = None
        if document.is_sound("input"):
            with document.at(*(["input"] if options.input is None else [])):
                try:
                    checked_input = check_input(spec, pipeline, folder, options.limit)
                except OSError as error:
                    raise SetupError(
                        f"cannot copy the input to {folder}: {error}. TMPDIR moves it."
                    ) from None
        binding, *bindings = bind_phases(pipeline, checked_input.columns if checked_input else None)
        if ready is None:
            read_tables(pipeline.config, folder)
        document.raise_problems()
        assert checked_input is not None
        try_filters(pipeline, binding, checked_input)
        graphs = graphs_of(pipeline, binding)
        numbered = enumerate(checked_input.rows, 1)
        named = ((number, graphs[0].names_for(row)) for number, row in numbered if EARLIER_ERROR not in row)
        try_scores(pipeline, named, pipeline.may_fail(checked_input.count))
        document.raise_problems()
        sample = None
        if options.is_drawn:
            try:
                sample = Sample(checked_input.rows, checked_input.key, options.seed or 0, options.sample)
                stack.callback(sample.close)
                if sample.size < sample.of_rows:
                    sample.write(rows := RowFile(folder / "sample.jsonl"))
                    checked_input = replace(checked_input, rows=rows, count=sample.size, is_whole=False)
            except (OSError, sqlite3.Error) as error:
                raise SetupError(f"cannot draw the rows in {folder}: {error}. TMPDIR moves it.") from None
        share = take_share(options.shard, pipeline, checked_input) if options.shard else None
        later = [_later_job(options, *each, folder) for each in zip(pipeline.later, bindings, strict=True)]
        yield Job(options, pipeline, spec, checked_input, binding, folder, graphs, share, sample, later)


def _check_phases(pipeline: Pipeline, options: JobOptions) -> None:
    document = pipeline.config.document
    if not (document.data.get("steps") or pipeline.later or pipeline.input.reshaping.keys):
        document.report((), "there are no steps", "Add, for example, steps: {answer: {prompt: Say hello}}")
    for option, is_given in (("--shard", options.shard), ("--until-decided", options.until_decided)):
        if pipeline.later and is_given:
            document.report(
                ("then",), f"it cannot go with {option}, as a phase needs every row of the one before"
            )


def _later_job(options: JobOptions, pipeline: Pipeline, binding: Binding, parent: Path) -> Job:
    (folder := parent / f"phase-{binding.phase + 1}").mkdir()
    (rows := RowFile(folder / "input.jsonl")).path.touch()
    empty = CheckedInput(rows, 0, [], None, True, array("I"), counts=[])
    return Job(options, pipeline, pipeline.input, empty, binding, folder, graphs_of(pipeline, binding))


@asynccontextmanager
async def opened_in_thread[T](opening: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Opens a job without holding up the event loop."""
    with ExitStack() as stack:
        yield await asyncio.to_thread(stack.enter_context, opening)


def _input_spec(spec: InputSpec, given: str | Iterable[Mapping[str, Any]] | None) -> InputSpec:
    if given is None:
        return spec
    if not isinstance(given, str):
        return replace(spec, path=None, rows=given)
    usual = format_of(Path(spec.path or ""))
    if given == "-":
        # A pipe has no name to go by, so it is taken to hold what the pipeline's own input does.
        format = spec.format or (usual if usual and "*" not in (spec.path or "") else None)
        return replace(spec, path="-", rows=None, format=format)
    if usual and format_of(Path(given)) not in ("", usual):
        spec = replace(spec, format=None, encoding=None, delimiter=None, sheet=None)
    return replace(spec, path=given, rows=None, folder=Path())
