"""`uses: http`, and `revision` on http and python steps."""

import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ASK = "steps:\n  a:\n    uses: http\n    with: {endpoint: app, path: /ask, json: {q: '{{ q }}'}}\n"
ROWS = "input: [{q: one}, {q: two}]\n"
KEY = "sk-Abc123Def456Ghi789"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.json = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.calls.append(self)
        given = self.server.script(self)
        status, body, kind = (
            given if isinstance(given, tuple) else (200, json.dumps(given), "application/json")
        )
        body = body if isinstance(body, bytes) else body.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def app(timings):
    timings(first_backoff=0.001, first_rest=0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.script = [], lambda call: {"echo": call.json, "number": len(server.calls)}
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_app(run, app):
    def run_app(text, *args, others=None, **keys):
        endpoints = {"app": {"url": app.url, "api": "http", **keys}, **(others or {})}
        return run(f"endpoints: {json.dumps(endpoints)}\n{text}", None, *args)

    return run_app


def test_the_body_keeps_its_types_and_the_key_stays_secret(run_app, app, monkeypatch):
    monkeypatch.setenv("APP_KEY", KEY)
    app.script = lambda call: {"echo": call.json, "key": call.headers["Authorization"]}
    result = run_app("input: [{q: [1, null]}]\n" + ASK, "--summary", "s.json", api_key_env="APP_KEY")
    assert (result.rows[0]["a"]["echo"], KEY in result.stdout) == ({"q": [1, None]}, False), result.stderr
    [call] = app.calls
    assert (call.command, call.path, call.headers["Authorization"]) == ("POST", "/ask", f"Bearer {KEY}")
    assert json.loads(Path("s.json").read_text())["models"]["http:app"]["calls"] == 1


def test_data_cannot_choose_the_route(run_app, app):
    step = "steps: {a: {uses: http, with: {endpoint: app, path: '/é/{{ q }}?k={{ q }}'}}}"
    result = run_app(
        f"input: [{{q: 'a/../b?c=#%41 &'}}, {{q: '..'}}, {{q: ''}}]\n{step}", url=f"{app.url}/v?x=1"
    )
    escaped = "a%2F..%2Fb%3Fc%3D%23%2541%20%26"
    assert [(call.command, call.path) for call in app.calls] == [
        ("GET", f"/v/%C3%A9/{escaped}?k={escaped}&x=1")
    ]
    assert [row["_forge"]["error"]["code"] for row in result.rows[1:]] == ["TEMPLATE", "TEMPLATE"]


@pytest.mark.parametrize(
    ("response", "value", "code"),
    [
        ((200, "42", "text/plain"), "42", None),
        ((201, "42", "application/problem+json"), 42, None),
        ((200, b"caf\xe9", "text/plain; charset=latin-1"), "café", None),
        ((204, "", "application/json"), "", None),
        ((200, '{"cut": ', "application/json"), None, "INVALID_OUTPUT"),
        ((200, b"\xff", "image/png"), None, "INVALID_OUTPUT"),
        ((302, "", "text/plain"), None, "INVALID_REQUEST"),
        ((404, "no such model", "text/plain"), None, "INVALID_REQUEST"),
        ((401, "who?", "text/plain"), None, "AUTH"),
    ],
)
def test_a_response_is_a_value_or_a_failure(run_app, app, response, value, code):
    app.script = lambda call: response
    [row] = run_app("input: [{q: one}]\n" + ASK).rows
    assert (row["a"], (row["_forge"]["error"] or {}).get("code"), len(app.calls)) == (value, code, 1)


@pytest.mark.parametrize(
    ("method", "fault", "is_retried"),
    [
        *(("POST", status, True) for status in (429, 503)),
        *(("POST", fault, False) for fault in (500, 502, "slow", "drop")),
        *(("PUT", fault, True) for fault in (500, "slow", "drop")),
        ("PUT", 400, False),
    ],
)
def test_only_a_harmless_repeat_is_sent(run_app, app, method, fault, is_retried):
    def script(call):
        if len(app.calls) > 1:
            return "fine"
        if fault == "drop":
            raise ConnectionError
        return time.sleep(1) if fault == "slow" else (fault, "no", "text/plain")

    app.script = script
    result = run_app("input: [{q: one}]\n" + ASK.replace("/ask", f"/ask, method: {method}"), timeout=0.5)
    assert (result.exit_code, len(app.calls)) == ((0, 2) if is_retried else (3, 1)), result.stderr


def test_an_app_that_is_down_stops_the_run(run_app, fake_server):
    gone = fake_server()
    gone.stop()
    result = run_app(ROWS + ASK, url=gone.url)
    assert (result.exit_code, {row["_forge"]["status"] for row in result.rows}) == (3, {"pending"})


def test_limits_and_the_budget_hold(run_app, app):
    active, counts = [], []

    def script(call):
        active.append(call)
        counts.append(len(active))
        time.sleep(0.05)
        active.remove(call)

    app.script = script
    result = run_app(f"{ROWS}budget: {{calls: 9, usd: 1}}\n{ASK}    samples: 6", max_concurrent=2)
    assert (result.exit_code, len(app.calls), max(counts)) == (4, 9, 2), result.stderr


def test_a_step_that_always_fails_is_given_up(run_app, app):
    app.script = lambda call: (404, "", "text/plain")
    result = run_app(f"input: {[{'q': n} for n in range(200)]}\n{ASK}", max_concurrent=1)
    assert (result.exit_code, len(app.calls)) == (3, 50)


def test_an_app_never_serves_a_model(run_app, app, fake_server, write):
    server, text = fake_server("Good."), ROWS + ASK + "  b: {prompt: '{{ a.echo }}', model: fake}"
    result = run_app(text, "--batch", others={"llm": {"url": server.url, "priority": 5}})
    assert [row["b"] for row in result.rows] == ["Good.", "Good."], result.stderr
    write("registry.json", json.dumps({"profiles": [{"id": "r", "base_url": server.url, "model": "fake"}]}))
    assert run_app(text, "--registry", "registry.json").exit_code == 0
    assert [call.path for call in app.calls] == ["/ask"] * 4


def test_results_are_reused_only_under_the_same_revision(run_app, run_forge, app, monkeypatch):
    def calls(text, *args):
        app.calls.clear()
        assert (result := run_app(text, *args)).exit_code == 0, result.stderr
        return len(app.calls)

    assert (calls(ROWS + ASK), calls(ROWS + ASK)) == (2, 2)
    assert "calls the app for every row" in run_forge("plan", "pipeline.yaml", "--run-code").stdout
    monkeypatch.setenv("COMMIT", "one")
    text = ROWS + ASK + "    revision: ${COMMIT}\nchecks: {echoes: a.echo.q == q}"
    assert (calls(text, "-o", "old.jsonl"), calls(text, "--baseline", "old.jsonl")) == (2, 0)
    assert run_forge("store", "prune", "pipeline.yaml", "--unused").exit_code == 0
    assert (calls(text), calls(text.replace("two", "three")), calls(text, "--fresh")) == (0, 1, 2)
    assert calls(text.replace("    revision", "    samples: 2\n    revision").partition("checks")[0]) == 2
    monkeypatch.setenv("COMMIT", "two")
    app.calls.clear()
    assert "0 results stored; a run would do the work for 2 rows" in run_forge("plan", "pipeline.yaml").stdout
    assert (len(app.calls), calls(text)) == (0, 2)


def test_equal_rows_each_have_their_own_stored_result(run_app, app):
    numbers = itertools.count()
    app.script = lambda call: next(numbers)
    text = "input: [{q: one}, {q: one}]\n" + ASK + "    revision: one"
    first = run_app(text)
    assert sorted(row["a"] for row in first.rows) == [0, 1]
    assert (run_app(text).stdout, len(app.calls)) == (first.stdout, 2)


def test_shards_merge_only_under_one_revision(run_app, run_forge, monkeypatch):
    text = ROWS + ASK + "    revision: ${COMMIT}"
    for name, shard, commit in (("1", "1/2", "one"), ("2", "2/2", "one"), ("3", "2/2", "two")):
        monkeypatch.setenv("COMMIT", commit)
        assert run_app(text, "--shard", shard, "-o", f"{name}.jsonl").exit_code == 0
    monkeypatch.delenv("COMMIT")
    assert len(run_forge("merge", "pipeline.yaml", "1.jsonl", "2.jsonl").rows) == 2
    assert "revision" in run_forge("merge", "pipeline.yaml", "1.jsonl", "3.jsonl").stderr


def test_a_python_step_stores_results_but_not_failures(run, run_forge, write):
    code = """
        def shout(q, log=open):
            with log("log", "a") as file:
                file.write(q + " ")
            assert q != "two"
            return {"loud": q.upper()}
    """
    write("hooks.py", code)
    text = ROWS + "steps: {a: {uses: python, with: {function: 'hooks.py:shout'}, revision: 1}}"
    first, second = run(text), run(text)
    assert (first.rows[0]["a"], second.stdout) == ({"loud": "ONE"}, first.stdout)
    assert "1 result stored" in run_forge("plan", "pipeline.yaml").stdout
    assert sorted(Path("log").read_text().split()) == ["one", "two", "two"]
    run(text.replace("revision: 1", "revision: 2"))
    assert Path("log").read_text().count("one") == 2


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (ASK + "    revision: ${UNSET_COMMIT}", {}, "UNSET_COMMIT is not set"),
        (ASK + "    revision: ${UNSET_COMMIT:-}", {}, "it is empty"),
        (ASK + "    revision: '{{ q }}'", {}, "not in vars"),
        (ASK + "    temperature: 0", {}, "does not take this key"),
        (ASK + "  b: {prompt: Hi, revision: 1}", {}, "for an http or python step"),
        (ASK.replace("app,", "ap,"), {}, "Did you mean 'app'"),
        (ASK.replace("app,", "'{{ q }}',"), {}, "not in vars"),
        (ASK.replace("/ask", "/ask, method: PSOT"), {}, "unknown method"),
        (ASK.replace("/ask", "'/{{ q | urlencode }}'"), {}, "escaped already"),
        (ASK.replace("{{ q", "{{ question"), {}, "unknown name"),
        (ASK, {"model": "fake"}, "serves no model"),
        (ASK, {"api": "openai"}, "not an endpoint with 'api: http'"),
    ],
)
def test_a_mistake_is_refused_before_any_request(run_app, app, text, keys, message):
    result = run_app(ROWS + text, **keys)
    assert (result.exit_code, app.calls, message in result.stderr) == (2, [], True), result.stderr


def test_a_template_with_only_statements_is_filled_in_the_body(run_app, app):
    result = run_app(ROWS + ASK.replace("{{ q }}", '{% if q == "one" %}first{% else %}other{% endif %}'))
    assert [row["a"]["echo"] for row in result.rows] == [{"q": "first"}, {"q": "other"}]
