"""`--shard I/N`: a shard's rows, its part of the limits, and the footer that ends its file."""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from msgspec import MsgspecError, Struct, field, json
from msgspec.structs import asdict, replace

from forge.core import limits
from forge.core.compression import unpacked_name
from forge.core.errors import Problem, UsageError
from forge.core.formats import Row, RowFile
from forge.core.settings import Ceilings, Endpoint, Settings
from forge.core.summary import ModelUse, ShardNote, Summary
from forge.core.values import canonical_json, digest
from forge.pipeline.model import Pipeline
from forge.runs.inputs import CheckedInput

if TYPE_CHECKING:
    from forge.runs.job import Job

VERSION = 1
_START = b'{"_forge":{"shard":'
_LONGEST = 8 * limits.MB
_SHAPING_ROWS = ("steps", "defaults", "presets", "routes", "matrix", "exports", "plugins")


class Shard(Struct, frozen=True):
    index: int
    """From 1."""
    count: int
    own_limits: bool = False
    """It shares no server with the others, so it keeps the endpoints' limits whole."""

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def owner(self, row: Row, key: str | None) -> int:
        """Goes by the row alone, so that adding or reordering rows moves no other."""
        value = row.get(key) if key else None
        mark = hashlib.sha256(canonical_json(row if value in (None, "") else value)).digest()
        return int.from_bytes(mark[:8]) % self.count + 1

    def file_beside(self, output: Path) -> Path:
        return output.with_name(f"{unpacked_name(output).stem}.shard-{self.index}-of-{self.count}.jsonl")


class Share(Struct, frozen=True):
    shard: Shard
    rows: int
    """How many of the input's rows it takes."""
    note: ShardNote


def take_share(shard: Shard, pipeline: Pipeline, checked_input: CheckedInput) -> Share:
    """Also cuts the pipeline's budget and limits down to this shard's part."""
    sizes = Counter(shard.owner(row, checked_input.key) for row in checked_input.rows)
    rows, before = sizes[shard.index], sum(size for index, size in sizes.items() if index < shard.index)
    config, ceilings, parts = pipeline.config, pipeline.ceilings, []
    if ceilings is not None:
        # By rows, since shares are uneven and a budget that fits the job should fit each of them.
        pipeline.ceilings = Ceilings(
            ceilings.usd and ceilings.usd * rows / checked_input.count,
            ceilings.tokens and _whole_part(ceilings.tokens, before, rows, checked_input.count),
            ceilings.calls and _whole_part(ceilings.calls, before, rows, checked_input.count),
        )
        for name, part in asdict(pipeline.ceilings).items():
            if part is not None:
                parts.append(f"budget.{name} {_figure(part)} of {_figure(getattr(ceilings, name))}")
    whole = dict(_limits(config.settings))
    if not shard.own_limits:
        config.settings = _divided(config.settings, shard)
    for name, part in _limits(config.settings):
        is_over = not shard.own_limits and not name.endswith("tpm") and whole[name] < shard.count
        caveat = f" (too few to divide: {shard.count} shards at once can pass it)" if is_over else ""
        parts.append(f"{name} {_figure(part)} of {_figure(whole[name])}{caveat}")
    return Share(shard, rows, ShardNote(shard.index, shard.count, rows, checked_input.count, parts))


def _whole_part(total: int, before: int, own: int, out_of: int) -> int:
    """The parts of all the shards add up to exactly `total`."""
    return total * (before + own) // out_of - total * before // out_of


def _divided(settings: Settings, shard: Shard) -> Settings:
    def slots(limit: int | None) -> int | None:
        return limit and max(1, _whole_part(limit, shard.index - 1, 1, shard.count))

    def endpoint(whole: Endpoint) -> Endpoint:
        if whole.runtime is not None:  # Each shard starts its own.
            return whole
        rpm, tpm = (rate and rate / shard.count for rate in (whole.rpm, whole.tpm))
        return replace(whole, max_concurrent=slots(whole.max_concurrent), rpm=rpm, tpm=tpm)

    models = {
        name: replace(model, max_concurrent=slots(model.max_concurrent))
        for name, model in settings.models.items()
    }
    endpoints, apps = tuple(map(endpoint, settings.endpoints)), tuple(map(endpoint, settings.apps))
    return replace(settings, endpoints=endpoints, apps=apps, models=models)


def _limits(settings: Settings) -> Iterator[tuple[str, float]]:
    for endpoint in (*settings.endpoints, *settings.apps):
        for name in ("max_concurrent", "rpm", "tpm"):
            if (limit := getattr(endpoint, name)) and endpoint.runtime is None:
                yield f"endpoints.{endpoint.id}.{name}", limit
    for name, model in settings.models.items():
        if model.max_concurrent:
            yield f"models.{name}.max_concurrent", model.max_concurrent


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


class Origin(Struct, frozen=True):
    """Digests of what decides the rows. Paths, servers, keys, limits and thresholds are no part of it."""

    pipeline: str
    vars: str
    input: str


class ShardFooter(Struct, frozen=True):
    shard: int
    of: int
    version: int
    origin: Origin
    asked: dict[str, Any]
    """The models that the endpoints chose, which a merge has no endpoints to know."""
    complete: bool
    sha256: str
    """Of the lines above it."""
    may_hide_drift: bool
    models: dict[str, ModelUse]
    reused: int
    seconds: float


class _Line(Struct):
    footer: ShardFooter = field(name="_forge")


def origin_of(job: Job) -> Origin:
    pipeline, config = job.pipeline, job.pipeline.config
    recipe = (
        [config.document.data.get(key) for key in _SHAPING_ROWS],
        [check.name for check in pipeline.checks] + [score.name for score in pipeline.scores],
        [use.compiled.source for use in pipeline.uses],
        sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in config.plugins.files.values()),
        *(_sha256(table.rows) for table in config.tables.values()),
    )
    rows = job.checked_input.key, _sha256(job.checked_input.rows)
    return Origin(*(digest(each).hex() for each in (recipe, sorted(pipeline.constants.items()), rows)))


def _asked(pipeline: Pipeline) -> dict[str, Any]:
    settings = pipeline.config.settings
    steps = [step for variant in pipeline.variants for step in variant.steps.values()]
    asked = {
        f"the revision of {name}": each.revision for name, each in settings.models.items() if each.revision
    }
    asked |= {f"the revision {text}": filled for text, filled in pipeline.config.revisions.items()}
    if any(route.model is None for step in steps for _, routes in step.askers for route in routes):
        first = min((each for each in settings.endpoints if each.model), key=lambda each: each.priority)
        asked["the model"] = str(first.model)
    return asked


def _sha256(rows: RowFile) -> str:
    with rows.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ShardWriter:
    """Made before any call, so that it describes the files that the run read, whatever is edited later."""

    def __init__(self, job: Job, shard: Shard, output: Path | None, *, seeks_drift: bool) -> None:
        self._shard = shard
        self._output = output
        self._seeks_drift = seeks_drift
        self._origin = origin_of(job)
        self._asked = _asked(job.pipeline)
        self.line = b""
        if output and output.suffix.lower() not in (".jsonl", ".ndjson"):
            hint = "Name it like rows.jsonl. `forge merge -o` writes the other formats."
            raise UsageError(Problem(f"a shard is written as JSONL, so it cannot be {output}", hint=hint))
        self._refuse_another_shards_file()

    def end(self, rows: RowFile, summary: Summary) -> None:
        footer = ShardFooter(
            self._shard.index,
            self._shard.count,
            VERSION,
            self._origin,
            self._asked,
            summary.is_complete,
            _sha256(rows),
            bool(summary.reused) and not self._seeks_drift,
            summary.models,
            summary.reused,
            summary.seconds,
        )
        self.line = json.encode(_Line(footer)) + b"\n"

    def write(self, rows: RowFile, path: Path) -> None:
        shutil.copyfile(rows.path, path)
        with path.open("ab") as file:
            file.write(self.line)
        self._refuse_another_shards_file()  # One may have finished meanwhile.

    def _refuse_another_shards_file(self) -> None:
        footer = None
        if self._output is not None and self._output.is_file():
            with suppress(OSError), self._output.open("rb") as file:
                footer, _ = read_footer(file)
        if footer and footer.of == self._shard.count and footer.shard != self._shard.index:
            hint = "Give each shard a file of its own."
            raise UsageError(Problem(f"{self._output} holds shard {footer.shard}/{footer.of}", hint=hint))


def read_footer(file: BinaryIO) -> tuple[ShardFooter | None, int]:
    """The footer, if the file ends in one, and the size of the rows above it."""
    offset = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST))
    tail = file.read().rstrip()
    start = tail.rfind(b"\n") + 1
    try:
        footer = json.decode(tail[start:], type=_Line).footer if tail.startswith(_START, start) else None
    except MsgspecError, ValueError:
        footer = None
    return footer, offset + start
