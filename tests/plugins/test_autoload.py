"""Models are loaded once, through each server's own route, before they are asked."""

import msgspec
import pytest

from forge.testing import Failure

LOAD_ROUTES = {"ollama": "/api/generate", "lmstudio": "/api/v1/models/load", "llama-router": "/models/load"}


@pytest.fixture
def run(run_forge, tmp_path):
    def run(server, *, rows=12, endpoint=None, model=None, steps=None, **options):
        pipeline = {
            "endpoints": {"e": {"url": server.url, "model": "fake", "max_concurrent": 4, **(endpoint or {})}},
            "models": {"fake": model or {}},
            "stages": {"autoload": {"with": {"poll_seconds": 0.02, **options}}},
            "input": [{"n": number} for number in range(rows)],
            "steps": steps or {"a": {"prompt": "Row {{ n }}"}},
        }
        (tmp_path / "p.yaml").write_bytes(msgspec.json.encode(pipeline))
        return run_forge("run", "p.yaml")

    return run


def load_requests(server):
    return sum(request.path in LOAD_ROUTES.values() for request in server.requests)


@pytest.mark.parametrize("kind", LOAD_ROUTES)
def test_one_load_serves_every_call_and_is_no_timeout(run, fake_server, kind):
    server = fake_server(kind=kind, loaded=(), load_time=0.8)
    assert run(server, endpoint={"timeout": {"first_token": 0.5}}).exit_code == 0
    assert (load_requests(server), server.loads, len(server.calls)) == (1, ["fake"], 12)


@pytest.mark.parametrize("kind", LOAD_ROUTES)
def test_a_loaded_model_is_left_alone(run, fake_server, kind):
    server = fake_server(kind=kind)
    assert run(server).exit_code == 0
    assert load_requests(server) == 0


@pytest.mark.parametrize(("kind", "loaded"), [("ollama", ()), ("ollama", ["fake"]), ("lmstudio", ())])
def test_the_declared_window_is_loaded_once(run, fake_server, kind, loaded):
    server = fake_server(kind=kind, loaded=loaded)
    server.script = lambda _: f"{server.loaded_windows}"
    assert {row["a"] for row in run(server, model={"context_window": 9000}).rows} == {"{'fake': 9000}"}
    assert (load_requests(server), server.loads) == (1, ["fake"])


def test_no_window_is_loaded_that_the_compatible_route_would_undo(run, fake_server):
    server = fake_server(kind="ollama", loaded=())
    assert run(server, endpoint={"api": "openai"}, model={"context_window": 9000}).exit_code == 0
    assert server.loads == ["fake"]


@pytest.mark.parametrize("kind", LOAD_ROUTES)
def test_a_failed_load_is_tried_once_and_the_calls_go_on(run, fake_server, kind):
    routes = {f"POST {LOAD_ROUTES[kind]}": Failure(500, "out of memory")}
    server = fake_server(kind=kind, loaded=(), routes=routes)
    result = run(server)
    assert (result.exit_code, load_requests(server)) == (0, 1)
    assert "out of memory" in result.stderr


def test_lm_studio_with_no_load_route_loads_when_asked(run, fake_server):
    server = fake_server(kind="lmstudio-v0", loaded=())
    assert run(server).exit_code == 0
    assert server.loads == ["fake"]


def test_calls_go_on_at_the_deadline(run, fake_server):
    server = fake_server(kind="ollama", loaded=(), routes={"POST /api/generate": Failure(500, delay=60)})
    assert run(server, deadline_seconds=0.1).exit_code == 0
    assert (load_requests(server), len(server.calls)) == (1, 12)


def test_a_model_that_was_pushed_out_is_loaded_again(run, fake_server):
    server = fake_server(kind="ollama", models=["fake", "other"], loaded=(), max_loaded=1)
    steps = {
        "a": {"prompt": "One"},
        "b": {"prompt": "{{ a }} two", "model": "other"},
        "c": {"prompt": "{{ b }} three"},
    }
    assert run(server, rows=1, steps=steps).exit_code == 0
    assert (load_requests(server), server.loads) == (3, ["fake", "other", "fake"])


@pytest.mark.parametrize("kind", LOAD_ROUTES)
def test_the_window_that_a_load_reveals_is_checked(run, fake_server, kind):
    server = fake_server(kind=kind, loaded=(), window=300)
    result = run(server, rows=3, steps={"a": {"prompt": "word " * 500}})
    assert [row["_forge"]["error"]["code"] for row in result.rows] == ["OVERFLOW"] * 3
    assert server.calls == []
