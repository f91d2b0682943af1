import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from forge import (
    Attempt,
    CallError,
    Endpoint,
    ErrorCode,
    ModelSettings,
    ServerInfo,
    StageContext,
    Target,
    Usage,
    UsageError,
)
from forge_plugins.metrics import PrometheusMetrics


def metrics(**options):
    return PrometheusMetrics(StageContext(options, None, None, None))


def target(model="m"):
    return Target(Endpoint("e", "http://unused"), model, ModelSettings(), ServerInfo(), None)


def samples(text):
    """Each value by its name and its labels' `key=value`, sorted by key."""
    return {
        " ".join([sample.name, *map("=".join, sorted(sample.labels.items()))]): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }


def test_everything_recorded_is_exposed():
    stage = metrics()
    stage.attempted(Attempt(target(), 2.0, 0.25, Usage(100, 7, 60, 30), 0.5))
    stage.attempted(Attempt(target(), 4000.0, 0.3, Usage(10, 1), 0.25))
    stage.attempted(Attempt(target(), 1.0, error=CallError(ErrorCode.SERVER, "a secret")))
    stage.refused("m", CallError(ErrorCode.OVERFLOW, ""))
    for change in (1, 1, 1, -1):
        stage.queued("m", change)
    stage.listing("hit")
    stage.fell_back("m", "n", "SERVER")

    expected = {
        "forge_ttft_seconds_bucket le=0.1 model=m": 0,
        "forge_ttft_seconds_bucket le=0.25 model=m": 1,
        "forge_ttft_seconds_bucket le=0.5 model=m": 2,
        "forge_ttft_seconds_count model=m": 2,
        "forge_request_seconds_bucket le=1800.0 model=m": 2,
        "forge_request_seconds_bucket le=+Inf model=m": 3,
        "forge_request_seconds_sum model=m": 4003,
        "forge_tokens_total kind=input model=m": 110,
        "forge_tokens_total kind=output model=m": 8,
        "forge_tokens_total kind=cached model=m": 60,
        "forge_tokens_total kind=cache_write model=m": 30,
        "forge_cost_usd_total model=m": 0.75,
        "forge_queue_depth model=m": 2,
        "forge_errors_total code=SERVER model=m": 1,
        "forge_errors_total code=OVERFLOW model=m": 1,
        "forge_listing_cache_total outcome=hit": 1,
        "forge_fallback_total from=m reason=SERVER to=n": 1,
    }
    found = samples(stage.exposition())
    assert {name: found.get(name) for name in expected} == expected
    assert b"secret" not in stage.exposition()


def test_a_model_with_no_price_has_no_cost():
    stage = metrics()
    stage.attempted(Attempt(target(), 1.0, usage=Usage(1, 1)))
    assert not any("cost" in name for name in samples(stage.exposition()))


def test_two_runs_share_nothing_and_each_has_its_prefix():
    one, other = metrics(prefix="acme"), metrics(prefix="acme")
    one.listing("miss")
    assert samples(one.exposition()) == {"acme_listing_cache_total outcome=miss": 1}
    assert samples(other.exposition()) == {}


def test_any_model_name_stays_one_label():
    stage, name = metrics(), 'a"b\\c\n模型'
    stage.queued(name, 1)
    assert samples(stage.exposition())[f"forge_queue_depth model={name}"] == 1


@pytest.mark.parametrize("options", [{"prefix": "my-app"}, {"prefix": ""}, {"prefix": 1}, {"prefixx": "a"}])
def test_a_bad_prefix_is_refused(options):
    with pytest.raises(UsageError, match="prefix"):
        metrics(**options)


def test_prometheus_client_is_not_imported_until_asked():
    code = "import sys, forge_plugins.metrics; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
