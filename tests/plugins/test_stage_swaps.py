"""Each of the seven stages is swapped from YAML for a third party's, and the run differs."""

import textwrap

import pytest

from forge.testing import Answer, Failure, Raw

ASK = "steps: {reply: {prompt: Hello}}\n"
PRELUDE = """
import asyncio
import forge
from msgspec.structs import replace

class Wrapper:
    def __init__(self, context):
        self.context, self.inner = context, context.builtin()

    def __getattr__(self, name):
        return getattr(self.inner, name)

@forge.hookimpl
def forge_STAGE():
    return {"mine": Mine}
"""


@pytest.fixture
def swap(write):
    """Offer the class `Mine` for a stage. Gives the YAML that chooses it."""

    def swap(stage, code, options="{}"):
        write("hooks.py", PRELUDE.replace("STAGE", stage) + textwrap.dedent(code))
        return f"plugins: [hooks.py]\nstages: {{{stage}: {{uses: mine, with: {options}}}}}\n"

    return swap


def test_discovery(swap, run, fake_server):
    code = """
    class Mine:
        def __init__(self, context): pass
        def forget(self, endpoint): pass
        async def discover(self, endpoint):
            return forge.ServerInfo(models=(forge.ModelInfo("other"),), listing_is_complete=True)
    """
    server = fake_server()
    assert "MODEL_NOT_FOUND" in run(swap("discovery", code) + ASK, server).stderr
    assert not server.requests
    assert run(ASK, server).rows[0]["reply"] == "Hello"


def test_autoload(swap, run, fake_server):
    code = """
    class Mine:
        def __init__(self, context):
            self.http = context.http
        async def ensure_loaded(self, target):
            await self.http.fetch(target.endpoint, f"{target.endpoint.url}/wake/{target.model}")
            return False
    """
    server = fake_server()
    assert run(swap("autoload", code) + ASK, server).exit_code == 0
    assert server.requests[-2][1].endswith("/wake/fake")
    assert server.requests[-1][1].endswith("/chat/completions")


def test_preflight(swap, run, fake_server):
    code = """
    class Mine(Wrapper):
        async def check(self, request, target):
            if len(request.messages[-1].content) > self.context.options["most"]:
                raise forge.CallError(forge.ErrorCode.OVERFLOW, "too wordy")
    """
    server = fake_server()
    assert "too wordy" in run(swap("preflight", code, "{most: 4}") + ASK, server).stderr
    assert not server.calls
    assert run(swap("preflight", code, "{most: 5}") + ASK, server).rows[0]["reply"] == "Hello"


def test_semaphore(swap, run, fake_server, write):
    code = """
    class Slot:
        shared_prefix = 0
        def __init__(self, target, lock):
            self.target, self.release = target, lambda attempt: lock.release()

    class Mine:
        def __init__(self, context):
            self.lock = asyncio.Lock()
        async def acquire(self, request, targets, arrival):
            await self.lock.acquire()
            return Slot(targets[0], self.lock)
    """
    write("in.jsonl", [{"n": n} for n in range(8)])
    text = "input: in.jsonl\nsteps: {reply: {prompt: 'Row {{ n }}'}}\n"
    usual, swapped = fake_server(Answer("ok", delay=0.2)), fake_server(Answer("ok", delay=0.02))
    assert run(text, usual, max_concurrent=8).exit_code == 0
    write("in.jsonl", [{"n": n} for n in range(8, 16)])
    assert run(swap("semaphore", code) + text, swapped, max_concurrent=8).exit_code == 0
    assert (len(swapped.calls), swapped.peak_in_flight) == (8, 1)
    assert usual.peak_in_flight > 1


def test_fallback(swap, run, fake_server):
    code = """
    class Mine(Wrapper):
        def chain(self, route, settings):
            return list(reversed(self.inner.chain(route, settings)))
    """
    first, last = fake_server("first"), fake_server("last")
    text = (
        f"endpoints:\n  a: {{url: '{first.url}', model: fake}}\n"
        f"  b: {{url: '{last.url}', model: fake, priority: 1}}\n"
    )
    assert run(text + "steps: {reply: {prompt: Hi}}").rows[0]["reply"] == "first"
    assert run(text + swap("fallback", code) + ASK).rows[0]["reply"] == "last"


def test_fallback_decides_what_a_failure_means(swap, run, fake_server):
    code = """
    class Mine(Wrapper):
        def decide(self, error):
            return forge.Decision.FAIL
    """
    server = fake_server([Failure(500, "oops"), "fine"])
    assert "oops" in run(swap("fallback", code) + ASK, server).stderr
    assert len(server.calls) == 1


SIGNED = """
class Mine(Wrapper):
    def build(self, request, target):
        built = self.inner.build(request, target)
        return replace(built, headers={**built.headers, "x-signed": "yes"})
"""


@pytest.mark.parametrize(("kind", "path"), [("generic", "/v1/chat/completions"), ("ollama", "/api/chat")])
def test_translation_wraps_the_servers_own_dialect(swap, run, fake_server, kind, path):
    server = fake_server(kind=kind)
    assert run(swap("translation", SIGNED) + ASK, server).rows[0]["reply"] == "Hello"
    assert (server.calls[0].path, server.calls[0].headers["x-signed"]) == (path, "yes")


def test_translation_by_an_endpoints_api(swap, run, fake_server):
    code = """
    class Mine(Wrapper):
        def translator(self, target, streamed):
            return PlainText()

    class PlainText:
        body = b""
        def feed(self, data):
            self.body += data
            return []
        def end(self):
            text = forge.TextDelta(0, self.body.decode())
            return [forge.BlockStart(0, "text"), text, forge.BlockEnd(0), forge.Finish("stop")]
    """
    swap("translation", code)
    server = fake_server(Raw([b"no JSON ", b"here"], 200, "text/plain"))
    assert run("plugins: [hooks.py]\n" + ASK, server, api="mine").rows[0]["reply"] == "no JSON here"
    assert [request.path for request in server.requests] == ["/v1/chat/completions"]


def test_metrics(swap, run, fake_server, tmp_path):
    code = """
    class Mine(Wrapper):
        sends = 0
        def attempted(self, attempt):
            self.sends += 1
            self.inner.attempted(attempt)
        def exposition(self):
            return self.inner.exposition() + b"my_sends %d\\n" % self.sends
    """
    text = swap("metrics", code) + "metrics: {prefix: acme}\n" + ASK
    assert run(text, fake_server(), "--metrics-file", "out.prom").exit_code == 0
    metrics = (tmp_path / "out.prom").read_text()
    assert "my_sends 1\n" in metrics
    assert "acme_tokens_total{" in metrics


def test_a_stage_is_closed_once(swap, run, fake_server, tmp_path):
    code = """
    class Mine(Wrapper):
        async def aclose(self):
            with open("closed", "a") as file:
                file.write("x")
    """
    assert run(swap("autoload", code) + ASK, fake_server()).exit_code == 0
    assert (tmp_path / "closed").read_text() == "x"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Mine:\n def __init__(self, context): pass", "lacks check, verify, count"),
        ("class Mine(Wrapper):\n async def verify(self, *args): pass", "has an async verify"),
        ("def Mine(context): 1 / 0", "failed to set up: ZeroDivisionError"),
    ],
)
def test_a_faulty_stage_is_refused_before_any_call(swap, run, fake_server, code, message):
    server = fake_server()
    result = run(swap("preflight", code) + ASK, server)
    assert (result.exit_code, len(server.calls)) == (70, 0)
    assert f"the preflight stage 'mine' {message}" in result.stderr
