import pytest

from forge.testing import Failure, Raw

KEY = "sk-doctor-0123456789abcdef"
ASK = "steps: {a: {prompt: hi}}\n"
LOCAL = ["ollama", "lmstudio", "lmstudio-v0", "llama-server", "llama-router", "vllm"]
LISTING = ["generic", "openai", "anthropic", *LOCAL]
KINDS = [*LISTING, "azure"]


@pytest.fixture
def doctor(pipeline, run_forge):
    def doctor(server, text=ASK, **endpoint):
        if server is not None and server.kind == "azure":
            endpoint["url"] = f"{server.url}/openai/deployments/fake?api-version=2024-10-21"
        pipeline(text, server, **endpoint)
        result = run_forge("doctor", "pipeline.yaml", env={"THE_KEY": KEY})
        assert KEY[:12] not in result.stdout + result.stderr
        return result

    return doctor


def table_row(result, model):
    return next(line.split()[1:] for line in result.stdout.splitlines() if line.startswith(f"  {model}"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_server(doctor, fake_server, kind):
    server = fake_server(kind=kind, api_key=KEY)
    result = doctor(server, api_key_env="THE_KEY")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "All is well."), result.stdout
    assert f"main: {server.url}" in result.stdout
    assert "\n  up" in result.stdout
    assert not server.loads
    assert not any(call.body for call in server.calls)


def test_windows_slots_and_load_state_are_shown(doctor, fake_server):
    result = doctor(fake_server(kind="llama-server", window=2048, slots=3, vision=False))
    assert "up; llama-server, openai dialect" in result.stdout
    loaded, window, _, slots, vision = table_row(result, "fake")
    assert (loaded, window, slots, vision) == ("yes", "2,048", "3", "no")
    assert table_row(doctor(fake_server(kind="ollama", loaded=())), "fake")[0] == "no"


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_that_is_down_does_not_hide_the_others(doctor, fake_server, kind):
    down, up = fake_server(kind=kind), fake_server()
    down.stop()
    text = f"endpoints:\n  a: {{url: '{down.url}', model: fake}}\n  b: {{url: '{up.url}', model: fake}}\n"
    result = doctor(None, text + ASK)
    assert result.exit_code == 3
    assert f"a: {down.url}\n  down\n  fix: Start the server" in result.stdout
    assert f"b: {up.url}\n  up" in result.stdout
    assert result.stdout.endswith("1 thing to fix.\n")


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_or_absent_key(doctor, fake_server, kind):
    server = fake_server(kind=kind, api_key="another-key")
    refused, absent = doctor(server, api_key_env="THE_KEY"), doctor(server)
    assert (refused.exit_code, absent.exit_code) == (3, 3)
    assert "  key refused" in refused.stdout
    assert "  needs a key" in absent.stdout


def test_a_key_in_a_header_is_not_shown(doctor, fake_server):
    result = doctor(fake_server(api_key="another-key"), headers={"Authorization": "Bearer ${THE_KEY}"})
    assert "key refused" in result.stdout


@pytest.mark.parametrize("padding", [340, 360, 380, 500])
@pytest.mark.parametrize("listing", [True, False])
def test_shortening_an_error_leaves_no_part_of_a_key(doctor, fake_server, padding, listing):
    route = "GET /v1/models" if listing else "POST /v1/chat/completions"
    server = fake_server(listing=listing, routes={route: Failure(401, "x" * padding + KEY * 3)})
    result = doctor(server, api_key_env="THE_KEY")
    assert "key refused" in result.stdout
    assert "sk-" not in result.stdout


@pytest.mark.parametrize("kind", LISTING)
def test_a_missing_model(doctor, fake_server, kind):
    result = doctor(fake_server(kind=kind, models=["qwen3-8b"]), model="qwen3-9b")
    assert result.exit_code == 3
    assert "It does not list 'qwen3-9b'. Did you mean 'qwen3-8b'?" in result.stdout
    assert ("ollama pull qwen3-9b" in result.stdout) == (kind == "ollama")


def test_a_model_that_only_a_step_names(doctor, fake_server):
    result = doctor(fake_server(), "steps: {a: {prompt: hi, model: absent}}")
    assert result.exit_code == 3
    assert "fix: No endpoint serves 'absent'" in result.stdout


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_with_no_listing(doctor, fake_server, kind):
    server = fake_server(kind=kind, listing=False)
    result = doctor(server)
    assert result.exit_code == 0, result.stdout
    assert "lists no models" in result.stdout
    assert not any(call.body for call in server.calls)


@pytest.mark.parametrize("answer", [Failure(404), Raw([b"<html></html>"], 200, "text/html")])
def test_a_web_server_is_not_taken_for_a_gateway(doctor, fake_server, answer):
    result = doctor(fake_server(listing=False, routes={"POST /v1/chat/completions": answer}))
    assert result.exit_code == 3
    assert "no model server here" in result.stdout


def test_a_server_that_is_still_starting(doctor, fake_server):
    result = doctor(fake_server(routes={"GET /v1/models": Failure(503)}))
    assert result.exit_code == 3
    assert "  failing\n" in result.stdout


def test_a_declared_window_that_is_not_served(doctor, fake_server):
    server = fake_server(kind="llama-server", window=2048)
    result = doctor(server, "models: {fake: {context_window: 4000}}\n" + ASK)
    assert result.exit_code == 3
    assert "The context_window of 'fake' is 4,000" in result.stdout


def test_an_unset_key_variable_is_named(doctor, fake_server):
    result = doctor(fake_server(), api_key_env="NO_SUCH_VARIABLE")
    assert result.exit_code == 3
    assert "NO_SUCH_VARIABLE" in result.stdout


def test_a_long_listing_is_cut_and_keeps_the_model_in_use(doctor, fake_server):
    result = doctor(fake_server(models=[*(f"m{n}" for n in range(30)), "fake"]))
    assert table_row(result, "fake")
    assert "and 10 more" in result.stdout


def test_with_no_pipeline_the_environment_gives_the_endpoint(run_forge, fake_server):
    result = run_forge("doctor", env={"LLM_BASE_URL": fake_server().url, "LLM_MODEL": "fake"})
    assert result.exit_code == 0
    assert "Using the endpoints of LLM_BASE_URL" in result.stdout


def test_with_no_endpoints_at_all(run_forge):
    result = run_forge("doctor")
    assert result.exit_code == 3
    assert "LLM_BASE_URL" in result.stdout
