"""A server whose certificate a company's own authority signed."""

import asyncio
import os
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

import pytest

JOB = "max_outage: 0\nsteps: {a: {prompt: Hi}}"


@pytest.fixture
def behind_tls(tmp_path, monkeypatch):
    """Gives an https address for a local server. Its certificate is its own authority, in ca.pem."""
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out ca.pem"
    )
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    loop, done, servers = asyncio.new_event_loop(), asyncio.Event(), []

    async def pipe(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.transport.close()

    def behind_tls(url):
        async def relay(reader, writer):
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
            await asyncio.gather(
                pipe(reader, inner_writer), pipe(inner_reader, writer), return_exceptions=True
            )

        start = asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
        servers.append(asyncio.run_coroutine_threadsafe(start, loop).result())
        return f"https://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}"

    async def serve():
        await done.wait()
        for server in servers:
            server.close()
            server.abort_clients()

    thread = threading.Thread(target=lambda: asyncio.run(serve(), loop_factory=lambda: loop))
    thread.start()
    yield behind_tls
    loop.call_soon_threadsafe(done.set)
    thread.join()


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
@pytest.mark.parametrize("place", ["environment", ".env"])
def test_a_named_authority_is_trusted(
    run, fake_server, behind_tls, write, monkeypatch, tmp_path, name, place
):
    server = fake_server()
    if place == ".env":
        write(".env", f"{name}={tmp_path / 'ca.pem'}")
    else:
        monkeypatch.setenv(name, str(tmp_path / "ca.pem"))
    assert run(JOB, server, url=behind_tls(server.url)).rows[0]["a"] == "Hi"


@pytest.mark.parametrize(
    ("dotenv", "said"),
    [("", "set SSL_CERT_FILE"), ("REQUESTS_CA_BUNDLE=typo.pem", "REQUESTS_CA_BUNDLE names typo.pem")],
)
def test_otherwise_the_error_says_what_to_set(run, fake_server, behind_tls, write, dotenv, said):
    server = fake_server()
    write(".env", dotenv)
    result = run(JOB, server, url=behind_tls(server.url))
    assert (result.exit_code != 0, server.requests) == (True, [])
    assert said in result.stderr


def test_plain_http_reads_no_certificates(run, fake_server, write):
    write(".env", "REQUESTS_CA_BUNDLE=typo.pem")
    assert run(JOB, fake_server()).exit_code == 0


def test_a_model_download_trusts_it_too(run_forge, hub, behind_tls, write, monkeypatch, tmp_path):
    hub.files = {"m.gguf": b"weights"}
    monkeypatch.setenv("HF_ENDPOINT", behind_tls(os.environ["HF_ENDPOINT"]))
    write(".env", f"REQUESTS_CA_BUNDLE={tmp_path / 'ca.pem'}")
    result = run_forge("models", "pull", "hf:acme/tiny")
    assert result.exit_code == 0, result.stderr
