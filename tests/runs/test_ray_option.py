"""What `--ray` refuses before it needs a cluster. tests/real/test_ray.py has the rest."""

import base64
import json
import pickle
import socket
import sys

import pytest

from forge import UsageError
from forge.pipeline.config import read_config
from forge.runs.ray.access import KeylessSettings

ONE_STEP = "steps: {one: {value: 1}}"


def test_a_python_that_ray_lacks_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    result = run(ONE_STEP, None, "--ray", "local")
    assert result.exit_code == 2
    assert "--ray needs Python 3.14" in result.stderr


@pytest.mark.ray
def test_a_missing_extra_names_its_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = run(ONE_STEP, None, "--ray", "local")
    assert result.exit_code == 2
    assert "pip install" in result.stderr and '"ray>=' in result.stderr


@pytest.mark.ray
@pytest.mark.parametrize("address", ["", "head", "ray://127.0.0.1:10001", "127.0.0.1:99999"])
def test_what_is_no_address_is_refused(run, address):
    result = run(ONE_STEP, None, "--ray", address)
    assert result.exit_code == 2
    assert "not a cluster's address" in result.stderr


@pytest.mark.ray
def test_a_head_that_is_not_there_is_refused_at_once(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run(ONE_STEP, None, "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 2
    assert "refused" in result.stderr


KEY = "sk-Wr1ttenInAF1le0123456789"


def test_worker_calls_needs_ray(run):
    result = run(ONE_STEP, None, "--worker-calls")
    assert (result.exit_code, "--worker-calls goes with --ray" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "endpoint",
    [
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"headers": {"x-api-key": "plain-password"}},
        {"headers": {"x-api-key": f"${{UNSET:-{KEY}}}"}},
        {"url": f"http://127.0.0.1:9/v1?key={KEY}"},
        {"url": "http://me:secret@127.0.0.1:9"},
    ],
)
def test_a_key_that_is_written_in_the_pipeline_is_not_sent(run, fake_server, endpoint):
    result = run(ONE_STEP, fake_server(), "--ray", "nowhere", "--worker-calls", **endpoint)
    assert (result.exit_code, "'main' has a key written in a file" in result.stderr) == (2, True)
    assert KEY not in result.stderr


def test_a_key_that_is_written_in_a_registry_is_not_sent(run, write):
    profile = {"id": "main", "base_url": "http://127.0.0.1:9", "model": "m", "api_key": KEY}
    write("registry.json", json.dumps({"profiles": [profile]}))
    result = run(
        "steps: {a: {prompt: Hi}}", None, "--registry=registry.json", "--ray=nowhere", "--worker-calls"
    )
    assert (result.exit_code, "'main' has a key written in a file" in result.stderr) == (2, True)


def test_a_runtime_cannot_be_called_by_workers(run):
    text = "endpoints: {own: {runtime: {model: 'hf:owner/repo'}}}\nsteps: {a: {prompt: Hi}}"
    result = run(text, None, "--ray", "nowhere", "--worker-calls")
    assert (result.exit_code, "'own' is a runtime" in result.stderr) == (2, True)


@pytest.fixture
def on_a_node(pipeline, monkeypatch, tmp_path):
    """Give the endpoint as a node has it, whose variable SECRET is not the driver's."""

    def on_a_node(text, **variables):
        for name, value in {"SECRET": KEY, "HOST": "127.0.0.1:9", **variables}.items():
            monkeypatch.setenv(name, value)
        sent = pickle.dumps(KeylessSettings.of(read_config(pipeline(text))))
        assert KEY.encode() not in sent and base64.b64encode(f"me:{KEY}".encode()) not in sent
        for name, value in {"SECRET": KEY, **variables}.items():
            monkeypatch.setenv(name, value.replace(KEY, "the-nodes-own"))
        monkeypatch.delenv("HOST")
        return pickle.loads(sent).with_keys(tmp_path).endpoints[0]

    return on_a_node


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        ("url: 'http://${HOST}', api_key_env: SECRET", "api_key", "the-nodes-own"),
        ("url: 'http://${HOST}', headers: {x: 'a ${SECRET}'}", "headers", (("x", "a the-nodes-own"),)),
        ("url: 'http://127.0.0.1:9?key=${SECRET}'", "query", "key=the-nodes-own"),
        ("url: 'http://127.0.0.1:9/${SECRET}'", "url", "http://127.0.0.1:9/the-nodes-own"),
        ("url: '${WHOLE}'", "headers", (("Authorization", "Basic bWU6dGhlLW5vZGVzLW93bg=="),)),
    ],
)
def test_a_node_supplies_each_kind_of_key(on_a_node, keys, field, value):
    endpoint = on_a_node(f"endpoints: {{main: {{rpm: 5, {keys}}}}}", WHOLE=f"http://me:{KEY}@127.0.0.1:9")
    assert (getattr(endpoint, field), endpoint.rpm) == (value, 5)


def test_a_node_supplies_llm_api_key(on_a_node):
    endpoint = on_a_node(ONE_STEP, LLM_BASE_URL="http://127.0.0.1:9", LLM_MODEL="m", LLM_API_KEY=KEY)
    assert (endpoint.api_key, endpoint.model) == ("the-nodes-own", "m")


def test_a_node_may_not_have_another_server(pipeline, monkeypatch, tmp_path):
    monkeypatch.setenv("URL", "http://127.0.0.1:9?key=one")
    keyless = KeylessSettings.of(read_config(pipeline("endpoints: {main: {url: '${URL}'}}")))
    monkeypatch.setenv("URL", "http://127.0.0.1:10?key=two")
    with pytest.raises(UsageError, match="its url is not the one that the driver has"):
        keyless.with_keys(tmp_path)
