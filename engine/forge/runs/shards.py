"""`--shard I/N`: which rows a shard takes, and its part of the budget and the limits."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, json
from msgspec.structs import asdict, replace

from forge.core.formats import Row
from forge.core.settings import Ceilings, Endpoint, Settings
from forge.core.summary import ShardNote
from forge.pipeline.model import Pipeline
from forge.runs.intake import Intake

_encode = json.Encoder(order="sorted").encode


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
        mark = hashlib.sha256(_encode(row if value in (None, "") else value)).digest()
        return int.from_bytes(mark[:8]) % self.count + 1

    def file_beside(self, output: Path) -> Path:
        return output.with_name(f"{output.stem}.shard-{self.index}-of-{self.count}.jsonl")


class Share(Struct, frozen=True):
    shard: Shard
    rows: int
    """How many of the input's rows it takes."""
    note: ShardNote


def take_share(shard: Shard, pipeline: Pipeline, intake: Intake) -> Share:
    """Also cuts the pipeline's budget and limits down to this shard's part."""
    sizes = Counter(shard.owner(row, intake.key) for row in intake.rows)
    rows, before = sizes[shard.index], sum(size for index, size in sizes.items() if index < shard.index)
    config, ceilings, parts = pipeline.config, pipeline.ceilings, []
    if ceilings is not None:
        # By rows, since shares are uneven and a budget that fits the job should fit each of them.
        pipeline.ceilings = Ceilings(
            ceilings.usd and ceilings.usd * rows / intake.count,
            ceilings.tokens and _whole_part(ceilings.tokens, before, rows, intake.count),
            ceilings.calls and _whole_part(ceilings.calls, before, rows, intake.count),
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
    return Share(shard, rows, ShardNote(shard.index, shard.count, rows, intake.count, parts))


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
    return replace(settings, endpoints=tuple(map(endpoint, settings.endpoints)), models=models)


def _limits(settings: Settings) -> Iterator[tuple[str, float]]:
    for endpoint in settings.endpoints:
        for name in ("max_concurrent", "rpm", "tpm"):
            if (limit := getattr(endpoint, name)) and endpoint.runtime is None:
                yield f"endpoints.{endpoint.id}.{name}", limit
    for name, model in settings.models.items():
        if model.max_concurrent:
            yield f"models.{name}.max_concurrent", model.max_concurrent


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
