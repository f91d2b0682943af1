"""The embedded server's life, against a fake `llama-server` on PATH."""

import asyncio
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest

from forge.core.errors import CallError, ErrorCode, UsageError
from forge.core.settings import RuntimeSpec
from forge.runtime import EmbeddedServer, check_runtime

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake llama-server is a Unix script")

FAKE_SERVER = """
import http.server, json, os, pathlib, sys, time
here = pathlib.Path(__file__).parent
env = {name: value for name, value in os.environ.items() if name.startswith("LLAMA")}
with open(here / "starts", "a") as starts:
    print(json.dumps({"pid": os.getpid(), "argv": sys.argv, "env": env}), file=starts)
if (here / "fail").exists():
    sys.exit((here / "fail").read_text())
while (here / "hold").exists():
    time.sleep(0.01)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer " + env["LLAMA_API_KEY"] else 401)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""

OWNER = """
import asyncio, signal, sys
from forge.core.settings import RuntimeSpec
from forge.runtime import EmbeddedServer
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
server = EmbeddedServer(RuntimeSpec(sys.argv[1]))
for _ in sys.stdin:
    print(asyncio.run(server.start()).url, flush=True)
"""


def gguf_header(window):
    def text(value):
        return struct.pack("<Q", len(value)) + value

    tags = text(b"general.tags") + struct.pack("<IIQ", 9, 8, 2) + text(b"a") + text(b"bc")
    length = text(b"llama.context_length") + struct.pack("<II", 4, window)
    return b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + tags + length


@pytest.fixture
def model(tmp_path, monkeypatch):
    program = tmp_path / "llama-server"
    program.write_text(f"#!{sys.executable}\n{FAKE_SERVER}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("FORGE_MODELS", str(tmp_path / "models"))
    path = tmp_path / "tiny.gguf"
    path.write_bytes(gguf_header(32768))
    return path


@pytest.fixture
def owner(model):
    command = [sys.executable, "-c", OWNER, str(model)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        yield process
        process.kill()


def ask_address(owner):
    print(file=owner.stdin, flush=True)
    return owner.stdout.readline().strip()


def starts(model):
    record = model.with_name("starts")
    return [json.loads(line) for line in record.read_text().splitlines()] if record.exists() else []


def listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def using(model, scenario=EmbeddedServer.start, **settings):
    async def main():
        server = EmbeddedServer(RuntimeSpec(str(model), **settings))
        try:
            return await scenario(server)
        finally:
            await server.stop()

    return asyncio.run(main())


def test_many_callers_share_one_server_which_stop_ends(model):
    async def scenario(server):
        [address] = set(await asyncio.gather(*(server.start() for _ in range(1000))))
        assert listening(address.url)
        return address

    assert not listening(using(model, scenario).url)
    assert len(starts(model)) == 1


def test_the_server_is_private_and_ignores_the_users_llama_settings(model, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "vicuna")
    address = using(model)
    [start] = starts(model)
    line = " ".join(start["argv"])
    assert start["env"]["LLAMA_API_KEY"] == address.api_key != using(model).api_key
    assert address.api_key not in line
    assert "LLAMA_ARG_CHAT_TEMPLATE" not in start["env"]
    for option in ("--host 127.0.0.1", "--alias tiny", "--no-context-shift"):
        assert option in line


@pytest.mark.parametrize(
    ("trained", "settings", "options"),
    [
        (32768, {}, "--parallel 4 --ctx-size 16384 --jinja"),
        (2048, {}, "--parallel 4 --ctx-size 8192 --jinja"),
        (
            32768,
            {"ctx_size": 1024, "slots": 3, "gpu_layers": 0},
            "--parallel 3 --ctx-size 3072 --gpu-layers 0",
        ),
    ],
)
def test_the_window_is_per_slot(model, trained, settings, options):
    model.write_bytes(gguf_header(trained))
    using(model, **settings)
    assert options in " ".join(starts(model)[0]["argv"])


def test_a_cancelled_caller_leaves_the_start_to_the_others(model):
    async def scenario(server):
        first, second = asyncio.create_task(server.start()), asyncio.create_task(server.start())
        await asyncio.sleep(0)
        first.cancel()
        assert listening((await second).url)

    using(model, scenario)
    assert len(starts(model)) == 1


def test_stop_ends_a_start_and_a_later_start_works(model):
    async def scenario(server):
        model.with_name("hold").touch()
        waiter = asyncio.create_task(server.start())
        await asyncio.to_thread(until, lambda: starts(model))
        await server.stop()
        with pytest.raises(CallError, match="stopped"):
            await waiter
        with pytest.raises(ProcessLookupError):
            os.kill(starts(model)[0]["pid"], 0)
        model.with_name("hold").unlink()
        assert listening((await server.start()).url)

    using(model, scenario)


def test_a_dead_server_is_started_again(model):
    async def scenario(server):
        first = await server.start()
        os.kill(starts(model)[0]["pid"], signal.SIGKILL)
        async with asyncio.timeout(20):
            while (second := await server.start()) == first:
                await asyncio.sleep(0.01)
        assert listening(second.url)

    using(model, scenario)
    assert len(starts(model)) == 2


@pytest.mark.parametrize(
    ("log", "code"),
    [
        ("error loading model: unknown model architecture: 'x'", ErrorCode.MODEL_NOT_FOUND),
        ("error loading model: unable to allocate CUDA0 buffer", ErrorCode.TRANSPORT),
        ("couldn't bind HTTP server socket", ErrorCode.TRANSPORT),
    ],
)
def test_a_failed_start_gives_its_cause_and_is_not_repeated_at_once(model, log, code):
    model.with_name("fail").write_text(log)

    async def scenario(server):
        for _ in range(20):
            with pytest.raises(CallError, match=log) as caught:
                await server.start()
            assert (caught.value.code, caught.value.unreachable) == (code, code is ErrorCode.TRANSPORT)

    using(model, scenario)
    assert len(starts(model)) == 1


def test_a_failed_start_is_tried_again_later(model, monkeypatch):
    monkeypatch.setattr("forge.core.limits.RUNTIME_RETRY_SECONDS", 0)
    model.with_name("fail").write_text("busy")

    async def scenario(server):
        with pytest.raises(CallError, match="busy"):
            await server.start()
        model.with_name("fail").unlink()
        assert listening((await server.start()).url)

    using(model, scenario)


@pytest.mark.parametrize("content", [b"", b"<html>", gguf_header(1)[:40], b"GGUF" + b"\xff" * 64])
def test_a_file_that_is_not_a_model_is_a_permanent_fault(model, content):
    model.write_bytes(content)
    with pytest.raises(CallError, match=r"MODEL_NOT_FOUND: .*tiny.gguf is .*GGUF file"):
        using(model)


def test_the_server_ends_when_its_owner_is_killed(owner):
    url = ask_address(owner)
    assert listening(url)
    owner.kill()
    until(lambda: not listening(url))


def test_ctrl_c_does_not_reach_the_server(owner, model):
    url = ask_address(owner)
    os.killpg(owner.pid, signal.SIGINT)
    assert owner.stdout.readline() == "interrupted\n"
    assert os.getpgid(starts(model)[0]["pid"]) != owner.pid
    assert ask_address(owner) == url


def test_weights_follow_the_file(model):
    def weights():
        return EmbeddedServer(RuntimeSpec(str(model))).weights()

    before, status = weights(), model.stat()
    assert before and before == weights()
    model.write_bytes(gguf_header(16384))
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weights() not in (before, None)
    model.unlink()
    assert weights() is None


@pytest.mark.parametrize(
    "reference", ["hf:", "hf:repo", "hf:a/b/", "hf:a/b:Q4_0", "hf:a/b/x.bin", "hf:../b", "hf:a/b/../x.gguf"]
)
def test_a_malformed_reference_is_refused(reference):
    with pytest.raises(UsageError, match="Write hf:owner/repo"):
        check_runtime(RuntimeSpec(reference))


def test_a_missing_file_or_part_is_refused(model):
    first = model.with_name("big-00001-of-00002.gguf")
    with pytest.raises(UsageError, match=r"00001-of-00002\.gguf does not exist"):
        check_runtime(RuntimeSpec(str(first)))
    first.touch()
    with pytest.raises(UsageError, match=r"00002-of-00002\.gguf does not exist"):
        check_runtime(RuntimeSpec(str(first)))


def test_the_extra_is_needed_only_to_download_or_without_llama_server(model, monkeypatch):
    for library in ("xllamacpp", "huggingface_hub", "gguf", "numpy"):
        monkeypatch.setitem(sys.modules, library, None)
    check_runtime(RuntimeSpec(str(model)))
    assert using(model).api_key
    with pytest.raises(UsageError, match="'local' extra"):
        check_runtime(RuntimeSpec("hf:a/b"))
    model.with_name("llama-server").unlink()
    with pytest.raises(UsageError, match="'local' extra"):
        check_runtime(RuntimeSpec(str(model)))
