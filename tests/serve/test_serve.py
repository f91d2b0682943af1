"""The gateway's frame: its guard, limits, reloading, draining and status routes."""

import asyncio
import gzip
import json
import signal
import threading
import zlib
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import openai
import pytest
from served import connect, send

from forge.core import limits
from forge.core.chat import Message, Request
from forge.core.settings import Route
from forge.serve.host import Host
from forge.testing import Failure, Silence

CHAT = "/v1/chat/completions"
KEY = "gateway-key-1234"
PLUGIN_API = """
import forge

@forge.hookimpl
def forge_translation():
    return {"mine": lambda context: context.builtin()}
"""


def question(model="fake", text="Hi", **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


def answer(gateway):
    return send(gateway, CHAT, question()).json["choices"][0]["message"]["content"]


def held_until(event, text="late"):
    async def script(call):
        while not event.is_set():
            await asyncio.sleep(0.005)
        return text

    return script


@pytest.fixture
def lowered(write):
    """Settings under which the gateway's process has lower limits."""

    def lowered(**values):
        write("lower.py", f"from forge.core import limits\nvars(limits).update({values!r})\n")
        return "plugins: [lower.py]\n"

    return lowered


def test_another_sites_page_can_do_nothing(serve, pipeline, fake_server):
    server = fake_server("Hello")
    gateway = serve(pipeline("", server))
    port = gateway.url.rpartition(":")[2]
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": f"other.example:{port}", "Origin": f"http://other.example:{port}"},
        {"Host": "127.0.0.1.other.example"},
        {"Host": "[bad"},
    ):
        assert send(gateway, CHAT, question(), headers).status == 403, headers
        assert send(gateway, "/v1/models", None, headers).status == 403, headers
    assert not server.calls
    for host in (f"localhost:{port}", f"[::1]:{port}"):
        assert send(gateway, CHAT, question(), {"Host": host, "Origin": f"http://{host}"}).status == 200
    page = send(gateway, "/", None, {"Sec-Fetch-Site": "cross-site"})
    assert page.status == 200
    for response in (page, send(gateway, "/nothing")):
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        assert response.headers["X-Content-Type-Options"] == "nosniff"


def test_a_key_guards_all_but_the_consoles_files(serve, pipeline, fake_server):
    server = fake_server("Hello")
    gateway = serve(pipeline("", server), env={"FORGE_API_KEY": KEY})
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"x-api-key": "é"}, {"Authorization": KEY}):
        assert send(gateway, CHAT, question(), headers).json["error"]["code"] == "invalid_api_key"
    for path in ("/health", "/metrics", "/v1/models", "/static/../v1/models", "//v1/models"):
        assert send(gateway, path).status == 401
    refusal = send(gateway, "/v1/messages", question())
    assert (refusal.json["type"], refusal.json["error"]["type"]) == ("error", "authentication_error")
    assert [send(gateway, path).status for path in ("/", "/static/tokens.css")] == [200, 200]
    for headers in ({"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY, "Host": "models.example"}):
        assert send(gateway, CHAT, question(), headers).status == 200
    assert KEY not in str([call.headers for call in server.calls])


def test_an_open_address_needs_a_key(run_forge, pipeline, fake_server):
    result = run_forge("serve", pipeline("", fake_server()), "--host", "0.0.0.0", "--port", "0")
    assert result.exit_code == 2
    assert "FORGE_API_KEY" in result.stderr


def test_a_taken_port_is_named(run_forge, pipeline, fake_server):
    server = fake_server()
    port = server.url.split(":")[2].removesuffix("/v1")
    result = run_forge("serve", pipeline("", server), "--port", port)
    assert result.exit_code == 2
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr


def test_upstream_failures_keep_their_meaning_and_hide_the_key(serve, pipeline, fake_server):
    server, secret = fake_server(), "sk-upstream-secret"
    gateway = serve(pipeline("", server, api_key_env="UP", retries=0), env={"UP": secret})
    for failure, status in [(Failure(400, secret), 400), (Failure(401, secret), 502)]:
        server.script = failure
        response = send(gateway, CHAT, question())
        assert (response.status, response.headers["x-should-retry"]) == (status, "false")
        assert "***" in response.text
        assert secret not in response.text
    server.script = Failure(429, retry_after=7)
    response = send(gateway, CHAT, question())
    assert (response.status, response.headers["Retry-After"]) == (429, "7")


def test_a_large_body_is_refused_unread(serve, pipeline, fake_server):
    gateway = serve(pipeline("", fake_server()))
    claimed = send(gateway, "/v1/messages", b"", {"Content-Length": str(limits.REQUEST_BYTES + 1)})
    assert (claimed.status, claimed.json["error"]["type"]) == (413, "request_too_large")
    packed = gzip.compress(b" " * (limits.REQUEST_BYTES + 1), 1)
    assert send(gateway, CHAT, packed, {"Content-Encoding": "gzip"}).status == 413


@pytest.mark.parametrize("limit", [{"OPEN_REQUESTS": 1}, {"OPEN_REQUESTS_BYTES": 100}])
def test_a_full_gateway_refuses_until_a_caller_leaves(
    serve, pipeline, fake_server, lowered, wait_until, limit
):
    server = fake_server([Silence(), "Hello"])
    gateway = serve(pipeline(lowered(**limit), server))
    first = connect(gateway)
    first.request("POST", CHAT, json.dumps(question()))
    wait_until(lambda: server.calls)
    refusal = send(gateway, CHAT, question())
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
    assert send(gateway, "/health").status == 200
    first.close()
    wait_until(lambda: server.calls[0].disconnected)
    assert answer(gateway) == "Hello"


def test_a_compressed_body_is_unpacked_up_to_the_limit(serve, pipeline, fake_server, lowered):
    gateway = serve(pipeline(lowered(REQUEST_BYTES=3 * limits.MB), fake_server("Hello")))
    largest = json.dumps(question()).encode().ljust(3 * limits.MB)
    for encoding, pack in (
        ("gzip", gzip.compress),
        ("zstd", zstd.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ):
        bodies = pack(largest), pack(largest + b" "), pack(largest)[:-5], b"{}"
        statuses = [send(gateway, CHAT, each, {"Content-Encoding": encoding}).status for each in bodies]
        assert statuses == [200, 413, 400, 400], encoding
    assert send(gateway, CHAT, question(), {"Content-Encoding": "compress"}).status == 415


def test_a_chunked_body_counts_while_it_arrives(serve, pipeline, fake_server, lowered):
    gateway = serve(pipeline(lowered(OPEN_REQUESTS_BYTES=100), fake_server("Hello")))
    unfinished = send(gateway, CHAT, b"%x\r\n%b\r\n" % (101, b" " * 101), {"Transfer-Encoding": "chunked"})
    assert (unfinished.status, "the open requests would pass" in unfinished.text) == (503, True)
    assert send(gateway, CHAT, iter([json.dumps(question()).encode()])).status == 200


def test_schemas_are_bounded_one_by_one_and_together(serve, pipeline, fake_server):
    gateway = serve(pipeline("", fake_server("Hello")))

    def with_tools(count, size):
        schema = {"description": "x" * (size - len('{"description":""}'))}
        tools = [{"function": {"name": f"t{n}", "strict": True, "parameters": schema}} for n in range(count)]
        return send(gateway, CHAT, question(tools=tools))

    assert with_tools(8, limits.REQUEST_SCHEMA_BYTES).status == 200
    assert "larger than 1 MB together" in with_tools(9, limits.REQUEST_SCHEMA_BYTES).text
    assert "larger than 128 KB" in with_tools(1, limits.REQUEST_SCHEMA_BYTES + 1).text


def test_the_console_refuses_what_is_too_long_or_too_deep(serve, pipeline, fake_server):
    server = fake_server()
    gateway, long = serve(pipeline("", server), env={"HF_ENDPOINT": server.url}), "m" * 257
    for path, body, cause in (
        ("/api/chats/new/messages", {"content": "Hi", "model": long}, "<= 256"),
        ("/api/chats/new/messages", {"content": "Hi", "model": "a\nb"}, "printable"),
        ("/api/chats/new/messages", {"content": "Hi", "preset": long}, "<= 256"),
        ("/api/library/pull", {"model": f"hf:a/{long * 4}"}, "<= 1000"),
    ):
        refusal = send(gateway, path, body)
        assert (refusal.status, cause in refusal.text) == (400, True), refusal.text
    with closing(connect(gateway)) as connection:
        connection.request("PUT", "/api/runtime/settings", b'{"model":' + b"[" * 1_000_000)
        assert connection.getresponse().status == 400


def test_a_body_that_never_comes_is_given_up(serve, pipeline, fake_server, lowered):
    gateway = serve(pipeline(lowered(REQUEST_BODY_SECONDS=0.05), fake_server()))
    assert send(gateway, CHAT, b"{", {"Content-Length": "9"}).status == 408


def test_callers_model_names_are_bounded(serve, pipeline, fake_server, lowered):
    server = fake_server("Hello", models=["fake", "listed"])
    gateway = serve(pipeline(lowered(UNDECLARED_MODELS=2), server))
    assert send(gateway, CHAT, question("x" * 300)).status == 400
    assert {send(gateway, CHAT, question(f"junk-{n}")).status for n in range(6)} == {404}
    assert [send(gateway, CHAT, question(name)).status for name in ("fake", "listed")] == [200, 200]
    kept = send(gateway, "/metrics").text + send(gateway, "/api/endpoints").text
    assert 'model="listed"' in kept
    assert not any(f"junk-{n}" in kept for n in range(2, 6))


def test_both_clients_list_the_models(serve, pipeline, fake_server):
    gateway = serve(pipeline("", fake_server(models=["other/one", "fake"])))
    with (
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none") as first,
        anthropic.Anthropic(base_url=gateway.url, api_key="none") as second,
    ):
        assert [(each.id, each.owned_by) for each in first.models.list()] == [
            ("fake", "main"),
            ("other/one", "main"),
        ]
        assert [each.display_name for each in second.models.list()] == ["fake", "other/one"]
        assert first.models.retrieve("other/one").id == "other/one"
        with pytest.raises(anthropic.NotFoundError):
            second.models.retrieve("missing")


def test_health_follows_the_server(serve, pipeline, fake_server, wait_until):
    server = fake_server("Hello", kind="ollama", loaded=())
    gateway = serve(pipeline("", server, retries=0))
    health = send(gateway, "/health").json
    assert (health["status"], health["model_id"], health["model_loaded"]) == ("ok", "fake", False)
    wait_until(lambda: send(gateway, "/health").json["uptime_secs"] > health["uptime_secs"])
    assert answer(gateway) == "Hello"
    assert send(gateway, "/health").json["model_loaded"] is True
    server.stop()
    assert send(gateway, CHAT, question()).status == 502
    health = send(gateway, "/health").json
    assert (health["status"], health["model_loaded"]) == ("degraded", False)


def test_a_dead_server_is_noticed_when_its_api_is_a_plugins(serve, pipeline, fake_server, write, wait_until):
    write("hooks.py", PLUGIN_API)
    server = fake_server()
    path = pipeline("plugins: [hooks.py]", server, api="mine")

    def states(gateway):
        def shown():
            return send(gateway, "/api/endpoints").json["endpoints"][0]["health"]

        wait_until(lambda: shown() != "checking")
        return send(gateway, "/health").json["status"], shown()

    gateway = serve(path)
    assert states(gateway) == ("ok", "unproven")
    assert not server.calls
    server.stop()
    wait_until(lambda: states(gateway) == ("degraded", "down"))


def test_an_edit_reaches_new_calls_and_a_bad_one_does_not(serve, pipeline, fake_server, wait_until):
    release = threading.Event()
    old, new = fake_server(held_until(release, "old")), fake_server("new")
    gateway = serve(pipeline("", old))
    with ThreadPoolExecutor() as pool:
        under_way = pool.submit(answer, gateway)
        wait_until(lambda: old.calls)
        pipeline("stages: {autoload: none}", new)
        wait_until(lambda: "Reloaded" in gateway.log.read_text())
        assert answer(gateway) == "new"
        release.set()
        assert under_way.result() == "old"
    assert "restart the gateway to apply the change to: stages" in gateway.log.read_text()
    pipeline("modles: {}", old)
    wait_until(lambda: "last good settings stay" in gateway.log.read_text())
    assert answer(gateway) == "new"
    assert "modles" in send(gateway, "/health").json["reload_error"]
    pipeline("", old)
    wait_until(lambda: send(gateway, "/health").json["status"] == "ok")
    assert answer(gateway) == "old"


def test_a_new_key_in_the_env_file_is_used(serve, pipeline, fake_server, write, wait_until):
    write(".env", "UP=sk-the-old-key")
    gateway = serve(pipeline("", fake_server("Hello", api_key="sk-the-new-key"), api_key_env="UP"))
    assert send(gateway, CHAT, question()).status == 502
    write(".env", "UP=sk-the-new-key")
    wait_until(lambda: "Reloaded" in gateway.log.read_text())
    assert answer(gateway) == "Hello"


def test_a_raised_limit_is_used(serve, pipeline, fake_server, wait_until):
    release = threading.Event()
    server = fake_server(held_until(release))
    gateway = serve(pipeline("", server, max_concurrent=1))
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(answer, gateway)]
        wait_until(lambda: server.calls)
        pipeline("", server, max_concurrent=3)
        wait_until(lambda: "Reloaded" in gateway.log.read_text())
        calls += [pool.submit(answer, gateway) for _ in range(2)]
        try:
            wait_until(lambda: server.in_flight == 3, 20)
        finally:
            release.set()
    assert [call.result() for call in calls] == ["late"] * 3


def test_sigterm_lets_open_requests_finish(serve, pipeline, fake_server, wait_until):
    release = threading.Event()
    server = fake_server(held_until(release))
    gateway = serve(pipeline("", server))
    kept_alive = connect(gateway)
    kept_alive.request("GET", "/health")
    kept_alive.getresponse().read()
    with ThreadPoolExecutor() as pool:
        under_way = pool.submit(answer, gateway)
        wait_until(lambda: server.calls)
        gateway.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping" in gateway.log.read_text())
        kept_alive.request("POST", CHAT, json.dumps(question()))
        late = kept_alive.getresponse()
        release.set()
        assert (late.status, under_way.result()) == (503, "late")
    kept_alive.close()
    assert gateway.wait(60) == 0


def test_a_second_signal_cuts_the_drain_short(serve, pipeline, fake_server, wait_until):
    server = fake_server(Silence())
    gateway = serve(pipeline("", server))
    caller = connect(gateway)
    caller.request("POST", CHAT, json.dumps(question()))
    wait_until(lambda: server.calls)
    gateway.send_signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in gateway.log.read_text())
    gateway.send_signal(signal.SIGTERM)
    assert gateway.wait(20) == 143
    caller.close()


def test_the_budget_holds_for_chat_and_tasks(serve, pipeline, fake_server, write):
    server = fake_server("Hello")
    write("tasks/ask.yaml", "steps: {said: {prompt: Hi}}")
    write("tasks/own.yaml", "budget: {calls: 1}\nsteps: {said: {prompt: Hi, samples: 2}}")
    gateway = serve(pipeline("budget: {calls: 3}", server))
    assert send(gateway, "/v1/tasks/own", {}).json["error"]["code"] == "budget"
    turns = [(CHAT, question()), ("/v1/tasks/ask", {})] * 2
    assert [send(gateway, *turn).status for turn in turns] == [200, 200, 429, 429]
    assert len(server.calls) == 3


def test_a_budget_in_dollars_needs_a_known_cost(serve, pipeline, fake_server):
    server = fake_server("Hello", models=["fake", "unpriced"])
    gateway = serve(pipeline("budget: {usd: 1}\nmodels: {fake: {price: {input: 1, output: 1}}}", server))
    assert "needs max_tokens" in send(gateway, CHAT, question()).text
    assert "needs a price" in send(gateway, CHAT, question("unpriced", max_tokens=5)).text
    assert send(gateway, CHAT, question(max_tokens=2_000_000)).status == 429
    assert not server.calls
    assert send(gateway, CHAT, question(max_tokens=5)).status == 200


@pytest.mark.parametrize(
    ("default", "given", "order"),
    [(0, "{}", "aba"), (0, "{max_wait: 60}", "aab"), (60, "{max_wait: 0}", "aba")],
)
def test_the_wait_behind_other_work_is_bounded(pipeline, fake_server, monkeypatch, default, given, order):
    """Calls with one prefix go together, unless another has waited too long."""
    monkeypatch.setattr(limits, "GATEWAY_MAX_WAIT_SECONDS", default)
    release = threading.Event()
    server = fake_server(held_until(release))
    path = pipeline(f"stages: {{semaphore: {{uses: default, with: {given}}}}}", server, max_concurrent=1)
    host = Host(path, None)

    async def ask_in_turn():
        async with host.service, asyncio.timeout(30), asyncio.TaskGroup() as calls:
            for number, letter in enumerate("aba"):
                request = Request((Message("user", f"{letter * 2000} {number}"),))
                calls.create_task(host.calls.live(request, Route("fake")))
                while not server.calls or host.service.stages.semaphore.waiting("main") < number:
                    await asyncio.sleep(0.005)
            release.set()

    asyncio.run(ask_in_turn())
    assert "".join(call.prompt[0] for call in server.calls) == order
