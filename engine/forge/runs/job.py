"""A pipeline with its input checked and its names bound: all that can be known without a model."""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forge.core.calls import basis_of
from forge.core.errors import SetupError
from forge.core.settings import Settings
from forge.core.values import digest
from forge.pipeline.config import read_config
from forge.pipeline.load import compile_pipeline
from forge.pipeline.model import InputSpec, Pipeline
from forge.pipeline.names import ROW, Binder, Binding
from forge.runs.inputs import CheckedInput, check_input
from forge.runs.row import Graph, WorkItem, graphs_of
from forge.runs.shards import Shard, Share, take_share
from forge.runs.trials import try_filters
from forge.store.scratch import Occurrences, scratch_folder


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


class Job(Struct):
    options: JobOptions
    pipeline: Pipeline
    input: InputSpec
    checked_input: CheckedInput
    binding: Binding
    scratch: Path
    graphs: list[Graph]
    share: Share | None = None

    @property
    def size(self) -> int:
        """How many rows come out."""
        return (self.share.rows if self.share else self.checked_input.count) * len(self.graphs)

    def items(self, *, in_all_shards: bool = False) -> Generator[WorkItem]:
        steps_by_reads: dict[tuple[str, ...], list[str]] = {}
        for name, step in self.pipeline.variants[0].steps.items():
            if step.askers:
                steps_by_reads.setdefault(self.binding.reads[name], []).append(name)
        columns, place, shard = self.binding.columns, 0, self.share and self.share.shard
        with closing(Occurrences()) as occurrences:
            for number, row in enumerate(self.checked_input.rows, 1):
                marks = {}
                for names, steps in steps_by_reads.items():
                    mark = digest({name: row if name == ROW else row.get(columns[name]) for name in names})
                    occurrence = mark, occurrences.count(mark)
                    for step_name in steps:
                        marks[step_name] = occurrence
                # Only now, so that occurrences, and with them store keys, are those of a single run.
                if shard and not in_all_shards and shard.owner(row, self.checked_input.key) != shard.index:
                    continue
                for graph in self.graphs:
                    yield WorkItem(place, number, row, graph, marks)
                    place += 1

    def owners(self) -> Occurrences:
        """The owner and the bases of each call that the job will make, as forge.call.cache explains."""
        found = Occurrences()
        for item in self.items(in_all_shards=True):
            for node in item.graph.asking:
                lineage = item.lineage(node.name)
                found.count(owner := digest(lineage.owner)[:8])
                for sample in range(node.samples or 1):
                    found.count(basis_of(owner, lineage.inputs, sample))
        return found

    def name(self) -> bytes:
        """The same for the same command, whatever was edited in between."""
        source = self.input.path if self.input.rows is None else next(iter(self.checked_input.rows))
        options = self.options
        return digest((source, repr(sorted(options.variables.items())), options.limit, str(options.shard)))

    def rivals(self) -> object:
        """The same for runs that would buy the same replies."""
        options = self.options
        return (
            repr(sorted(options.variables.items())),
            str(options.shard),
            next(iter(self.checked_input.rows)),
        )


@contextmanager
def open_job(options: JobOptions) -> Iterator[Job]:
    """Raises UsageError with every problem in the pipeline and its input."""
    config = read_config(
        options.pipeline, options.registry, needs_endpoints=False, host=options.host, offline=options.offline
    )
    pipeline = compile_pipeline(config, options.variables)
    document, spec = pipeline.config.document, _input_spec(pipeline.input, options.input)
    with scratch_folder() as folder:
        checked_input = None
        if document.is_sound("input"):
            with document.at(*(["input"] if options.input is None else [])):
                try:
                    checked_input = check_input(spec, pipeline, folder, options.limit)
                except OSError as error:
                    raise SetupError(
                        f"cannot copy the input to {folder}: {error}. TMPDIR moves it."
                    ) from None
        binding = Binder(pipeline, checked_input.columns if checked_input else None).bind()
        document.raise_problems()
        assert checked_input is not None
        try_filters(pipeline, binding, checked_input)
        graphs = graphs_of(pipeline, binding)
        share = take_share(options.shard, pipeline, checked_input) if options.shard else None
        yield Job(options, pipeline, spec, checked_input, binding, folder, graphs, share)


@asynccontextmanager
async def aside[T](opening: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Opens a job without holding up the event loop."""
    with ExitStack() as stack:
        yield await asyncio.to_thread(stack.enter_context, opening)


def _input_spec(spec: InputSpec, given: str | Iterable[Mapping[str, Any]] | None) -> InputSpec:
    if given is None:
        return spec
    if not isinstance(given, str):
        return replace(spec, path=None, rows=given)
    usual = Path(spec.path or "").suffix[1:].lower()
    if given == "-":
        # A pipe has no name to go by, so it is taken to hold what the pipeline's own input does.
        format = spec.format or (usual if usual and "*" not in (spec.path or "") else None)
        return replace(spec, path="-", rows=None, format=format)
    if usual and Path(given).suffix[1:].lower() not in ("", usual):
        spec = replace(spec, format=None, encoding=None, delimiter=None, sheet=None)
    return replace(spec, path=given, rows=None, folder=Path())
