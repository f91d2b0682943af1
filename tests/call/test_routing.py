"""Who is asked, and by which way."""

import json
import os
from collections import Counter

import pytest

from forge.testing import Answer, Failure, Raw

BROKEN = Failure(500)
TOO_LONG = Failure(400, "The prompt is too long.", code="context_length_exceeded")


@pytest.fixture(autouse=True)
def short_waits(timings):
    timings(first_backoff=0.01)


@pytest.fixture
def ask(run):
    """Run one step, `say`. Each endpoint is a server or URL, with its other keys."""

    def ask(endpoints, step=None, *args, **top):
        endpoints = {id: {"url": getattr(at, "url", at), **keys} for id, (at, keys) in endpoints.items()}
        steps = {"say": {"prompt": "hi", **(step or {})}}
        return run(json.dumps({"endpoints": endpoints, "steps": steps, **top}), None, *args)

    return ask


def who(row):
    entry = row["_forge"]["steps"]["say"]
    return entry["model"], entry["endpoint"], entry.get("fallback_from")


def by_model(**answers):
    return lambda call: answers.get(call.model, "ok")


def models_asked(server):
    return [call.model for call in server.calls]


def test_the_lowest_priority_goes_first_wherever_it_is_written(ask, fake_server):
    late, early = fake_server(), fake_server()
    endpoints = {"late": (late, {"model": "fake", "priority": 2}), "early": (early, {"model": "fake"})}
    assert who(ask(endpoints).rows[0]) == ("fake", "early", None)
    assert late.requests == []
    early.script = BROKEN
    assert who(ask(endpoints, None, "--fresh").rows[0]) == ("fake", "late", "early")


@pytest.mark.parametrize("one_is_down", [False, True])
def test_equal_priorities_share_the_load(ask, fake_server, one_is_down):
    servers = {id: fake_server(Answer("ok", delay=0.005)) for id in "ab"}
    if one_is_down:
        servers["a"].stop()
    endpoints = {id: (server, {"model": "fake", "max_concurrent": 2}) for id, server in servers.items()}
    rows = ask(endpoints, input=[{"n": n} for n in range(40)]).rows
    assert Counter(map(who, rows)).keys() == {("fake", id, None) for id in ("b" if one_is_down else "ab")}


def test_a_model_is_tried_on_every_endpoint_before_its_fallbacks(ask, fake_server):
    first, second = (fake_server(by_model(a=BROKEN, b=BROKEN), models="abc") for _ in range(2))
    keys = {"models": list("abc"), "retries": 0}
    endpoints = {"first": (first, keys), "second": (second, {**keys, "priority": 1})}
    result = ask(endpoints, {"model": "a"}, models={"a": {"fallback": ["b"]}, "b": {"fallback": ["a", "c"]}})
    assert who(result.rows[0]) == ("c", "first", "a")
    assert (models_asked(first), models_asked(second)) == (["a", "b", "c"], ["a", "b"])


def test_with_no_model_each_endpoint_is_asked_for_its_own(ask, fake_server):
    one, two = fake_server(BROKEN, models=["a"]), fake_server(models=["b"])
    result = ask({"one": (one, {"model": "a"}), "two": (two, {"model": "b", "priority": 1})})
    assert who(result.rows[0]) == ("b", "two", "a")
    assert ask({"one": (one, {"model": "a"}), "two": (two, {"model": "b"})}).exit_code == 2


def test_an_endpoint_with_no_models_serves_what_it_lists(ask, fake_server):
    one, two = fake_server(models=["a"]), fake_server(models=["b"])
    endpoints = {"one": (one, {}), "two": (two, {"priority": 1})}
    assert who(ask(endpoints, {"model": "b"}).rows[0]) == ("b", "two", None)
    missing = ask(endpoints, {"model": "c"})
    assert (missing.exit_code, missing.rows[0]["_forge"]["error"]["code"]) == (3, "MODEL_NOT_FOUND")
    assert (len(one.calls), len(two.calls)) == (0, 1)


def test_an_endpoint_with_no_listing_is_asked_only_if_no_other_names_the_model(ask, fake_server):
    mute, named = fake_server(listing=False), fake_server()
    both = {"mute": (mute, {}), "named": (named, {"model": "fake", "priority": 1})}
    assert who(ask(both, {"model": "fake"}).rows[0]) == ("fake", "named", None)
    assert who(ask({"mute": (mute, {})}, {"model": "fake"}, "--fresh").rows[0]) == ("fake", "mute", None)


@pytest.mark.parametrize("pool", ["a", "ab"])
@pytest.mark.parametrize("window", [None, 5], ids=["the server refuses", "pre-flight refuses"])
def test_an_overflow_goes_down_on_overflow_and_its_reply_is_stored(ask, fake_server, pool, window):
    names = ["small", "medium", "large", "spare"]
    server = fake_server(by_model(small=TOO_LONG, medium=TOO_LONG), "vllm", models=names)
    small = {"on_overflow": ["medium", "large"], "fallback": ["spare"]}
    models = {"small": small | ({"context_window": window} if window else {})}
    endpoints, step = {id: (server, {"models": names}) for id in pool}, {"model": "small", "max_tokens": 9}
    first = ask(endpoints, step, models=models)
    assert who(first.rows[0])[::2] == ("large", "small")
    assert models_asked(server) == names[bool(window) : 3]
    server.calls.clear()
    assert (ask(endpoints, step, models=models).stdout, server.calls) == (first.stdout, [])
    without = ask(endpoints, step, models={"small": {"fallback": ["spare"]}})
    assert without.rows[0]["_forge"]["error"]["code"] == "OVERFLOW"


def test_a_circle_of_on_overflow_ends(ask, fake_server):
    server = fake_server(TOO_LONG, models="ab")
    models = {"a": {"on_overflow": ["b"]}, "b": {"on_overflow": ["a"]}}
    result = ask({"main": (server, {})}, {"model": "a"}, models=models)
    assert (result.rows[0]["_forge"]["error"]["code"], models_asked(server)) == ("OVERFLOW", ["a", "b"])


def test_complexity_chooses_only_among_routes(ask, fake_server):
    server = fake_server(models="abc")
    levels = [{"level": level} for level in ("low", "high", "c")]
    routes = {"low": "a", "high": "b"}
    low, high, other = ask(
        {"m": (server, {})}, {"complexity": "{{ level }}"}, routes=routes, input=levels
    ).rows
    assert (who(low)[0], who(high)[0], other["_forge"]["error"]["code"]) == ("a", "b", "TEMPLATE")


@pytest.mark.parametrize("fault", [BROKEN, TOO_LONG])
def test_a_model_from_the_matrix_never_falls_back(ask, fake_server, fault):
    endpoints = {"main": (fake_server(by_model(a=fault), models="ab"), {})}
    models = {"a": {"fallback": ["b"], "on_overflow": ["b"]}}
    assert who(ask(endpoints, {"model": "a", "temperature": 0}, models=models).rows[0])[0] == "b"
    step = {"model": "{{ m }}", "temperature": 0}
    rows = ask(endpoints, step, models=models, matrix={"m": ["a", "b"]}).rows
    assert [row["_forge"]["status"] for row in rows] == ["failed", "ok"]


def test_a_redirect_is_never_followed(ask, fake_server):
    elsewhere = fake_server()
    moved = Raw("", 307, headers={"Location": f"{elsewhere.url}/v1/chat/completions"})
    result = ask({"main": (fake_server(moved, routes={"GET /v1/models": moved}), {"model": "fake"})})
    assert (result.exit_code, elsewhere.requests) == (3, [])
    assert "redirect" in result.stderr


@pytest.mark.parametrize("place", ["key", "header", "query"])
def test_a_key_that_a_401_echoes_appears_nowhere(ask, fake_server, monkeypatch, tmp_path, place):
    secret = "sk-very-secret-0123456789"
    monkeypatch.setenv("MY_VALUE", secret)
    server = fake_server(Failure(401, f"Incorrect API key provided: {secret}."))
    keys = {
        "key": {"api_key_env": "MY_VALUE"},
        "header": {"headers": {"Authorization": "Bearer ${MY_VALUE}"}},
        "query": {"url": server.url + "?key=${MY_VALUE}"},
    }[place]
    files = ["-o", "out.jsonl", "--metrics-file", "metrics.txt"]
    files += ["--summary", "s.json", "--junit", "j.xml", "--report", "r.html"]
    result = ask({"main": (server, {"model": "fake", **keys})}, None, *files)
    assert secret in f"{server.calls[0].headers}{server.calls[0].query}"
    assert "provided: ***" in result.stderr
    assert secret not in result.stdout + result.stderr
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


@pytest.fixture
def proxy(fake_server, monkeypatch):
    """Stands for a proxy and all that lies behind it."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return fake_server("through the proxy")


FAR = {"far": ("http://models.invalid/v1", {"model": "fake", "retries": 0})}


@pytest.mark.parametrize("name", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("start", ["http://", "", "http://me:pass@"])
def test_proxy_variables_are_honoured(ask, proxy, monkeypatch, name, start):
    monkeypatch.setenv(name, f"{start}127.0.0.1:{proxy.port}")
    assert ask(FAR).rows[0]["say"] == "through the proxy"
    assert proxy.calls[0].headers["Host"] == "models.invalid"
    assert ("Proxy-Authorization" in proxy.calls[0].headers) == ("@" in start)


def test_this_machine_is_never_reached_through_a_proxy(ask, proxy, fake_server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert ask({"near": (fake_server("direct"), {"model": "fake"})}).rows[0]["say"] == "direct"


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("other.invalid, .models.invalid", "a.models.invalid", True),
        ("models.invalid", "notmodels.invalid", False),
        ("*", "models.invalid", True),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/30", "192.0.2.7", False),
    ],
)
def test_no_proxy(proxy, monkeypatch, no_proxy, host, is_direct):
    from yarl import URL

    from forge.call.http import proxy_for

    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(URL(f"http://{host}/v1")) == (None if is_direct else proxy.url)


@pytest.mark.parametrize("form", ["socks5://me:hunter2@127.0.0.1:{}", "http://me:hunter2@127.0.0.1:{}x"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(ask, proxy, monkeypatch, form):
    monkeypatch.setenv("ALL_PROXY", form.format(proxy.port))
    result = ask(FAR)
    assert (result.exit_code, "ALL_PROXY is not" in result.stderr) == (3, True)
    assert "hunter2" not in result.stdout + result.stderr
