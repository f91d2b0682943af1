"""The built-in `metrics` stage: plain counters, put in Prometheus's format only when asked."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from forge import Attempt, CallError, StageContext, UsageError

if TYPE_CHECKING:
    from prometheus_client import Metric

_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0)

Samples = Mapping[tuple[str, ...], float]


class _Options(Struct, forbid_unknown_fields=True):
    prefix: str = "forge"


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip((*map(str, _BOUNDS), "+Inf"), accumulate(self.counts), strict=True))


class _ModelTotals:
    def __init__(self) -> None:
        self.first_token = _Histogram()
        self.request = _Histogram()
        self.input = self.output = self.cached = self.cache_write = self.waiting = 0
        self.cost: float | None = None
        self.errors: defaultdict[str, int] = defaultdict(int)

    def tokens(self) -> dict[str, int]:
        return {
            "input": self.input,
            "output": self.output,
            "cached": self.cached,
            "cache_write": self.cache_write,
        }


class PrometheusMetrics:
    def __init__(self, context: StageContext[Any]) -> None:
        self._prefix = context.options_as(_Options).prefix
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", self._prefix):
            raise UsageError(
                f"the metrics prefix {self._prefix!r} must be letters, digits and underscores, "
                "and not start with a digit"
            )
        self._models: defaultdict[str, _ModelTotals] = defaultdict(_ModelTotals)
        self._listings: defaultdict[tuple[str, ...], int] = defaultdict(int)
        self._fallbacks: defaultdict[tuple[str, ...], int] = defaultdict(int)

    def attempted(self, attempt: Attempt) -> None:
        totals = self._models[attempt.target.model]
        totals.request.observe(attempt.seconds)
        if attempt.first_token_seconds is not None:
            totals.first_token.observe(attempt.first_token_seconds)
        if (usage := attempt.usage) is not None:
            totals.input += usage.input_tokens
            totals.output += usage.output_tokens
            totals.cached += usage.cached_tokens
            totals.cache_write += usage.cache_write_tokens
        if attempt.cost is not None:
            totals.cost = (totals.cost or 0.0) + attempt.cost
        if attempt.error is not None:
            totals.errors[attempt.error.code] += 1

    def refused(self, model: str, error: CallError) -> None:
        self._models[model].errors[error.code] += 1

    def queued(self, model: str, change: int) -> None:
        self._models[model].waiting += change

    def listing(self, outcome: str) -> None:
        self._listings[outcome,] += 1

    def fell_back(self, source: str, destination: str, reason: str) -> None:
        self._fallbacks[source, destination, reason] += 1

    def exposition(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Makes this object a prometheus_client collector."""
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge
        from prometheus_client.core import HistogramMetricFamily

        def family(kind: type[Counter | Gauge], name: str, text: str, labels: str, of: Samples) -> Metric:
            metric = kind(f"{self._prefix}_{name}", text, labels=labels.split())
            for values, amount in of.items():
                metric.add_metric(values, amount)
            return metric

        def histogram(name: str, text: str, of: Mapping[str, _Histogram]) -> Metric:
            metric = HistogramMetricFamily(f"{self._prefix}_{name}", text, labels=["model"])
            for model, each in of.items():
                metric.add_metric([model], each.buckets(), each.total)
            return metric

        models = self._models.items()
        first_tokens = {model: totals.first_token for model, totals in models}
        yield histogram("ttft_seconds", "Time from send to the first token.", first_tokens)
        requests = {model: totals.request for model, totals in models}
        yield histogram("request_seconds", "Time from send to the end, failed sends included.", requests)
        tokens: Samples = {(model, kind): n for model, each in models for kind, n in each.tokens().items()}
        yield family(Counter, "tokens", "Tokens. Input includes the two cache kinds.", "model kind", tokens)
        costs: Samples = {(model,): totals.cost for model, totals in models if totals.cost is not None}
        yield family(Counter, "cost_usd", "Dollars spent on models that have a price.", "model", costs)
        depths: Samples = {(model,): totals.waiting for model, totals in models}
        yield family(Gauge, "queue_depth", "Calls waiting for a slot.", "model", depths)
        errors: Samples = {(model, code): n for model, each in models for code, n in each.errors.items()}
        yield family(Counter, "errors", "Failed sends and refused calls.", "model code", errors)
        yield family(Counter, "listing_cache", "Look-ups of a server's models.", "outcome", self._listings)
        yield family(Counter, "fallback", "Calls that went down a chain.", "from to reason", self._fallbacks)
