"""Endpoints for a pipeline that declares none."""

import json

import pytest

from forge.testing import Failure, Silence

STEPS = "steps: {say: {prompt: hi}}"


@pytest.fixture(autouse=True)
def short_waits(timings):
    timings(first_backoff=0.01)


def profile(server, id="main", **keys):
    return {"id": id, "base_url": server.url, "model": "fake", **keys}


def registry(*profiles, **layout):
    return json.dumps({"profiles": profiles}, **layout).encode()


@pytest.fixture
def run_with(run, write):
    def run_with(content, steps=STEPS):
        write("registry.json", content)
        return run(steps, None, "--registry", "registry.json")

    return run_with


def test_the_first_of_the_four_sources_is_used_and_named(run, write, fake_server, monkeypatch):
    def expect(answer, source, *args):
        result = run(STEPS, None, "--fresh", *args)
        assert (result.rows[0]["say"], source in result.stderr) == (answer, True)

    nothing = run(STEPS)
    assert (nothing.exit_code, "LLM_BASE_URL" in nothing.stderr) == (2, True)
    monkeypatch.setenv("LLM_BASE_URL", fake_server("variables", api_key="sk-12345").url)
    monkeypatch.setenv("LLM_MODEL", "fake")
    monkeypatch.setenv("LLM_API_KEY", "sk-12345")
    expect("variables", "LLM_BASE_URL")
    write("config/llm-priority.json", registry(profile(fake_server("usual"))))
    expect("usual", "llm-priority.json")
    monkeypatch.setenv("FORGE_LCDL_LLM_PRIORITY_FILE", "named.json")
    assert "cannot read named.json" in run(STEPS).stderr
    write("named.json", registry(profile(fake_server("named"))))
    expect("named", "FORGE_LCDL_LLM_PRIORITY_FILE")
    write("given.json", registry(profile(fake_server("given"))))
    expect("given", "--registry", "--registry", "given.json")


def test_only_the_option_overrides_a_pipelines_endpoints(run, write, fake_server):
    own, path = fake_server("own"), write("config/llm-priority.json", registry(profile(fake_server("file"))))
    assert run(STEPS, own).rows[0]["say"] == "own"
    assert run(STEPS, own, "--fresh", "--registry", path).rows[0]["say"] == "file"


def test_profiles_go_by_priority_then_by_file_order(run_with, fake_server):
    last, broken, second = fake_server(), fake_server(Failure(402)), fake_server()
    profiles = profile(last, "a", priority=5), profile(broken, "z"), profile(second, "b"), profile(last, "c")
    rows = run_with(registry(*profiles), STEPS + "\ninput: [{n: 1}, {n: 2}, {n: 3}]").rows
    assert [row["_forge"]["steps"]["say"]["endpoint"] for row in rows] == ["b"] * 3
    assert (len(broken.calls), last.requests) == (1, [])


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["plain", "BOM"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_file_as_editors_save_it(run_with, fake_server, start, newline):
    key = "sk\\ultra/1"
    text = registry(profile(fake_server("ok", api_key=key), "büro 🙂", api_key=key), indent="\t")
    row = run_with(start + text.replace(b"\n", newline)).rows[0]
    assert (row["say"], row["_forge"]["steps"]["say"]["endpoint"]) == ("ok", "büro 🙂")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not JSON"),
        ('{"profiles": [\n{ONE},\n]}', "registry.json:2: not JSON: Illegal trailing comma"),
        ("[{ONE}]", "registry.json"),
        ("null", "registry.json"),
        ('{"profiles": []}', "profiles"),
        ('{"profiles": [{ONE},\n{ONE}]}', "registry.json:2: profiles[1]: the id 'a' is given twice"),
        ('{"profiles": [{ONE,\n"id": "b"}]}', "registry.json:2"),
        ('{"profiles": [{ONE, "priorty": 1}]}', "Did you mean 'priority'"),
        ('{"profiles": [{ONE, "priority": "1"}]}', "priority"),
        ('{"profiles": [{ONE, "priority": NaN}]}', "priority"),
        ('{"profiles": [{ONE, "timeout_sec": 0}]}', "timeout_sec"),
        ('{"profiles": [{ONE, "api_key": ["sk-secret-1"]}]}', "api_key"),
        ('{"profiles": [{"id": "a", "model": "m"}]}', "base_url"),
        ('{"profiles": [{"id": "a", "model": " ", "base_url": "URL"}]}', "blank"),
        ('{"profiles": [{"id": "a", "model": "m", "base_url": "nowhere"}]}', "http"),
    ],
)
def test_a_malformed_file_is_an_error(run_with, fake_server, text, complaint):
    server = fake_server()
    result = run_with(
        text.replace("ONE", '"id": "a", "base_url": "URL", "model": "m"').replace("URL", server.url)
    )
    assert (result.exit_code, server.requests) == (2, [])
    assert complaint in result.stderr
    assert "sk-secret-1" not in result.stderr


@pytest.mark.parametrize("bypass", [True, False])
def test_ngrok_bypass(run_with, fake_server, bypass):
    server = fake_server()
    run_with(registry(profile(server, ngrok_bypass=bypass)))
    assert ("ngrok-skip-browser-warning" in server.calls[0].headers) == bypass


@pytest.mark.parametrize(("mode", "sent"), [(True, "json_schema"), ("object", "json_object"), (False, None)])
def test_json_mode(run_with, fake_server, mode, sent):
    server = fake_server({"a": 1})
    run_with(registry(profile(server, json_mode=mode)), "steps: {say: {prompt: hi, schema: {type: object}}}")
    assert server.calls[0].body.get("response_format", {}).get("type") == sent


def test_timeout_sec(run_with, fake_server):
    result = run_with(registry(profile(fake_server(Silence()), timeout_sec=0.1)))
    assert result.rows[0]["_forge"]["error"]["code"] == "TIMEOUT"


@pytest.mark.parametrize(
    ("value", "keys", "calls"),
    [("", {}, 3), ("0", {}, 1), ("4", {}, 5), ("4", {"retries": 1}, 2), ("x", {}, 0)],
)
def test_the_variable_that_sets_the_default_retries(run, fake_server, monkeypatch, value, keys, calls):
    monkeypatch.setenv("FORGE_LCDL_CHAT_HTTP_RETRIES", value)
    server = fake_server(Failure(500))
    assert (run(STEPS, server, **keys).exit_code, len(server.calls)) == (3 if calls else 2, calls)
