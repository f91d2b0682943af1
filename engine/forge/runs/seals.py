"""A shard's file: its rows, then the seal, a line that says whose they are and that all are there."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import MsgspecError, Struct, field, json

from forge.core import limits
from forge.core.digests import digest
from forge.core.errors import Problem, UsageError
from forge.core.formats import RowFile
from forge.core.summary import ModelUse, Summary
from forge.pipeline.model import Pipeline
from forge.runs.job import Job
from forge.runs.shards import Shard

VERSION = 1
_START = b'{"_forge":{"shard":'
_LONGEST = 8 * limits.MB
_SHAPING_ROWS = ("steps", "defaults", "presets", "routes", "matrix", "exports", "plugins")


class Origin(Struct, frozen=True):
    """Digests of what decides the rows. Paths, servers, keys, limits and thresholds are no part of it."""

    pipeline: str
    vars: str
    input: str


class Seal(Struct, frozen=True):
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
    seal: Seal = field(name="_forge")


def origin_of(job: Job) -> Origin:
    pipeline, config = job.pipeline, job.pipeline.config
    recipe = (
        [config.document.data.get(key) for key in _SHAPING_ROWS],
        [check.name for check in pipeline.checks],
        [use.compiled.source for use in pipeline.uses],
        sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in config.plugins.files.values()),
    )
    rows = job.intake.key, _sha256(job.intake.rows)
    return Origin(*(digest(each).hex() for each in (recipe, sorted(pipeline.constants.items()), rows)))


def _asked(pipeline: Pipeline) -> dict[str, Any]:
    settings = pipeline.config.settings
    steps = [step for variant in pipeline.variants for step in variant.steps.values()]
    asked = {
        f"the revision of {name}": each.revision for name, each in settings.models.items() if each.revision
    }
    if any(route.model is None for step in steps for _, routes in step.askers for route in routes):
        first = min((each for each in settings.endpoints if each.model), key=lambda each: each.priority)
        asked["the model"] = str(first.model)
    return asked


def _sha256(rows: RowFile) -> str:
    with rows.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Sealer:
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
        self._spare_other_shards()

    def seal(self, rows: RowFile, summary: Summary) -> None:
        seal = Seal(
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
        self.line = json.encode(_Line(seal)) + b"\n"

    def write(self, rows: RowFile, path: Path) -> None:
        shutil.copyfile(rows.path, path)
        with path.open("ab") as file:
            file.write(self.line)
        self._spare_other_shards()  # One may have finished meanwhile.

    def _spare_other_shards(self) -> None:
        seal = None
        if self._output is not None and self._output.is_file():
            with suppress(OSError), self._output.open("rb") as file:
                seal, _ = read_seal(file)
        if seal and seal.of == self._shard.count and seal.shard != self._shard.index:
            hint = "Give each shard a file of its own."
            raise UsageError(Problem(f"{self._output} holds shard {seal.shard}/{seal.of}", hint=hint))


def read_seal(file: BinaryIO) -> tuple[Seal | None, int]:
    """The seal, if the file ends in one, and the size of the rows above it."""
    offset = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST))
    tail = file.read().rstrip()
    start = tail.rfind(b"\n") + 1
    try:
        seal = json.decode(tail[start:], type=_Line).seal if tail.startswith(_START, start) else None
    except MsgspecError, ValueError:
        seal = None
    return seal, offset + start
