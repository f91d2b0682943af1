"""What discovery learns of each kind of server, and how seldom it asks."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from forge import CallError, Endpoint, ErrorCode, HttpResponse, StageContext, limits
from forge.call.http import HttpClient
from forge.testing import Failure, Raw
from forge_plugins.discovery import CachedDiscovery


@pytest.fixture
def stage():
    """Makes a discovery stage whose coroutines `run` drives, all on one loop."""
    with asyncio.Runner() as runner:
        client, made = HttpClient(), []

        def make(http=client, **options):
            outcomes = Counter()
            metrics = SimpleNamespace(listing=lambda outcome: outcomes.update([outcome]))
            discovery = CachedDiscovery(StageContext(options, http, None, {"metrics": metrics}.get))
            made.append(discovery)

            def look(server, *, again=False, **settings):
                endpoint = Endpoint("e", **{"url": server.url, **settings})
                if again:
                    discovery.forget(endpoint)
                return runner.run(discovery.discover(endpoint))

            return SimpleNamespace(discovery=discovery, run=runner.run, look=look, outcomes=outcomes)

        yield make
        for each in [*made, client]:
            runner.run(each.aclose())


def asked(server):
    return Counter(request.path for request in server.requests)


@pytest.mark.parametrize("suffix", ["", "/v1"])
@pytest.mark.parametrize(
    ("fake", "kind", "api", "slots", "vision", "on_demand"),
    [
        ("ollama", "ollama", "ollama", None, False, True),
        ("lmstudio", "lmstudio", "openai", 3, False, True),
        ("lmstudio-v0", "lmstudio", "openai", None, False, True),
        ("llama-server", "llama-server", "openai", 3, False, False),
        ("llama-router", "llama-router", "openai", 3, False, True),
        ("vllm", "vllm", "openai", None, None, False),
        ("anthropic", "anthropic", "anthropic", None, False, False),
    ],
)
def test_each_kind_is_recognised(stage, fake_server, fake, kind, api, slots, vision, on_demand, suffix):
    server = fake_server(kind=fake, window=1234, slots=3, vision=False, api_key="sesame")
    found = stage().look(server, url=server.url + suffix, api_key="sesame")
    model = found.find("fake")
    assert (found.kind, found.api, found.loads_on_demand) == (kind, api, on_demand)
    assert found.listing_is_complete == (kind != "anthropic")
    assert (model.window, model.slots, model.vision) == (1234, slots, vision)


@pytest.mark.parametrize("kind", ["ollama", "lmstudio", "lmstudio-v0", "llama-router"])
def test_looking_loads_nothing(stage, fake_server, kind):
    server = fake_server(kind=kind, loaded=())
    model = stage().look(server).find("fake")
    assert (model.loaded, model.window, server.loads) == (False, None, [])


@pytest.mark.parametrize("kind", ["ollama", "lmstudio", "lmstudio-v0", "llama-server", "vllm"])
def test_weights_survive_a_restart_and_differ_for_other_weights(stage, fake_server, kind):
    first, again, other = (
        stage().look(fake_server(kind=kind, weights=weights)).find("fake").weights
        for weights in ("v1", "v1", "v2")
    )
    assert first == again != other


def test_a_file_saved_over_another_of_the_same_size_has_other_weights(stage, fake_server, tmp_path):
    file = tmp_path / "tuned.gguf"
    props = {"default_generation_settings": {"n_ctx": 512}, "model_path": str(file)}
    server = fake_server(kind="llama-server", routes={"GET /props": props})
    weights = []
    for filling in b"a", b"a", b"b":
        file.write_bytes(b"GGUF" + filling * 100_000)
        weights.append(stage().look(server).find("tuned").weights)
    assert weights[0] == weights[1] != weights[2]


def test_anthropic_is_read_to_its_last_page(stage, fake_server):
    models = [f"claude-{number}" for number in range(1100)] + ["claude-haiku-4-5-20251001"]
    found = stage().look(fake_server(kind="anthropic", models=models))
    assert len(found.models) == len(models)
    assert "thinking" in found.find("claude-haiku-4-5").capabilities


@pytest.mark.parametrize(
    "listing",
    [
        Failure(404),
        Failure(500),
        Failure(403, "Forbidden"),
        Failure(401, "You have insufficient permissions. Missing scopes: api.model.read"),
        Raw("<html>Welcome</html>", content_type="text/html"),
        Raw(b"\xff\xfe"),
        Raw(" " * (limits.LISTING_BYTES + 1)),
        {"error": "Unexpected endpoint"},
        {"data": [1, 2]},
    ],
    ids=range(9),
)
def test_a_gateway_needs_no_listing(stage, fake_server, listing):
    found = stage().look(fake_server(routes={"GET /v1/models": listing}))
    assert (found.kind, found.api, found.models) == ("generic", "openai", None)


def test_a_gateway_that_leaves_only_its_listing_unanswered_is_up(stage, fake_server):
    server = fake_server(routes={"GET /v1/models": Failure(404, delay=5)})
    assert stage(timeout_seconds=0.5).look(server).models is None


@pytest.mark.parametrize("kind", ["openai", "anthropic", "llama-server"])
def test_a_wrong_key_is_refused_and_spoils_nothing_for_the_right_one(stage, fake_server, kind):
    server, made = fake_server(kind=kind, api_key="right"), stage()
    with pytest.raises(CallError) as refusal:
        made.look(server, api_key="wrong")
    assert refusal.value.code is ErrorCode.AUTH
    assert made.look(server, api_key="right").find("fake")


def test_a_loading_server_is_unavailable(stage, fake_server):
    with pytest.raises(CallError) as refusal:
        stage().look(fake_server(kind="llama-server", loaded=(), load_time=30))
    assert (refusal.value.code, refusal.value.status) == (ErrorCode.SERVER, 503)


def test_a_passing_fault_never_makes_ollama_look_generic(stage, fake_server):
    server, made = fake_server(kind="ollama", routes={"GET /api/tags": Failure(503)}), stage()
    with pytest.raises(CallError, match="503"):
        made.look(server)
    server.routes = {}
    assert made.look(server, again=True).kind == "ollama"


@pytest.mark.parametrize("fault", ["stopped", "busy", "tunnel gone"])
def test_only_the_probe_hears_of_a_failed_refresh(stage, fake_server, fault):
    server, made = fake_server(kind="ollama"), stage(cache_seconds=0)
    known = made.look(server)
    if fault == "stopped":
        server.stop()
    server.routes = {"GET /api/tags": Failure(503)} if fault == "busy" else {}
    server.listing = fault != "tunnel gone"
    assert made.look(server) is known
    with pytest.raises(CallError):
        made.look(server, again=True)
    assert made.look(server) is known


def test_a_refresh_asks_only_what_the_kind_needs(stage, fake_server):
    ollama, generic, made = fake_server(kind="ollama"), fake_server(), stage()
    for server in ollama, generic:
        known = made.look(server)
        server.requests.clear()
        assert made.look(server, again=True) is known
    assert asked(ollama) == {"/api/tags": 1, "/api/ps": 1}
    assert asked(generic) == {"/v1/models": 1}


@pytest.mark.parametrize(("before", "after"), [("ollama", "vllm"), ("generic", "ollama")])
def test_another_server_on_the_same_port_is_noticed(stage, fake_server, before, after):
    server, made = fake_server(kind=before), stage()
    made.look(server)
    server.stop()
    assert made.look(fake_server(kind=after, port=server.port), again=True).kind == after


@pytest.mark.parametrize(("listing", "outcome"), [({"data": []}, "miss"), (Failure(503), "error")])
def test_a_thousand_calls_make_one_fetch_though_the_first_is_cancelled(stage, fake_server, listing, outcome):
    server, made = fake_server(routes={"GET /v1/models": listing}), stage()

    async def crowd():
        endpoints = [Endpoint(str(number), server.url) for number in range(1000)]
        first, *rest = (asyncio.create_task(made.discovery.discover(each)) for each in endpoints)
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*rest, return_exceptions=True)

    results = made.run(crowd())
    assert {type(each).__name__ for each in results} == {"ServerInfo" if outcome == "miss" else "CallError"}
    assert asked(server)["/v1/models"] == 1
    assert made.outcomes == {outcome: 1}


def test_an_answer_from_before_forget_is_not_used(stage, fake_server):
    server, made = fake_server(), stage()
    endpoint = Endpoint("e", server.url)

    async def listing(params):
        listed = {"data": [{"id": name} for name in server.models]}
        server.models = ["new"]
        await asyncio.sleep(0.2)
        return listed

    async def change_meanwhile():
        early = asyncio.create_task(made.discovery.discover(endpoint))
        while server.models != ["new"]:
            await asyncio.sleep(0.005)
        made.discovery.forget(endpoint)
        return await made.discovery.discover(endpoint), await early

    server.routes = {"GET /v1/models": listing}
    late, early = made.run(change_meanwhile())
    assert early.find("fake") and late.find("new")
    assert made.look(server) is late
    assert made.outcomes["hit"] == 1


@pytest.mark.parametrize(
    ("url", "kind", "listing"),
    [
        ("https://api.openai.com", "openai", "/v1/models"),
        ("https://api.anthropic.com/v1", "anthropic", "/v1/models?limit=1000"),
        ("https://openrouter.ai/api/v1", "openrouter", "/api/v1/models"),
        ("https://generativelanguage.googleapis.com", "gemini", "/v1beta/openai/models"),
        ("https://acme.openai.azure.com", "azure", "/openai/v1/models"),
    ],
)
def test_a_hosted_service_gets_no_native_probes(stage, url, kind, listing):
    urls = []

    async def fetch(endpoint, url, **_):
        urls.append(url)
        return HttpResponse(200, {}, msgspec.json.encode({"data": [{"id": "m"}]}))

    found = stage(SimpleNamespace(fetch=fetch)).look(SimpleNamespace(url=url))
    assert (found.kind, found.listing_is_complete) == (kind, False)
    assert ["/" + each.split("/", 3)[3] for each in urls] == [listing]


def run_one(run_forge, tmp_path, server, model, **more):
    pipeline = {"endpoints": {"e": {"url": server.url, "model": model}}, "steps": {"a": {"prompt": "Hi"}}}
    (tmp_path / "p.yaml").write_bytes(msgspec.json.encode(pipeline | more))
    return run_forge("run", "p.yaml")


@pytest.mark.parametrize("kind", ["lmstudio", "llama-server", "ollama"])
def test_no_other_model_answers_for_a_missing_one(run_forge, fake_server, tmp_path, kind):
    server = fake_server(kind=kind, models=["present"])
    result = run_one(run_forge, tmp_path, server, "absent")
    assert (result.exit_code, server.calls) == (3, [])
    assert "MODEL_NOT_FOUND" in result.stderr and "present" in result.stderr


def test_a_run_needs_no_listing(run_forge, fake_server, tmp_path):
    assert run_one(run_forge, tmp_path, fake_server(listing=False), "any").rows[0]["a"] == "Hi"


def test_a_misspelt_option_is_refused(run_forge, fake_server, tmp_path):
    stages = {"discovery": {"with": {"cache_secs": 5}}}
    result = run_one(run_forge, tmp_path, fake_server(), "fake", stages=stages)
    assert result.exit_code == 2
    assert "cache_secs" in result.stderr
