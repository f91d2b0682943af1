"""A fake Hugging Face, which follows the requests that huggingface_hub makes, and a fake nvidia-smi."""

import contextlib
import hashlib
import http.server
import json
import os
import struct
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

COMMIT = "c" * 40


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        repo = {"id": "acme/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
        if path == "/api/models":
            hub.query = parse_qs(urlsplit(self.path).query)
            found = repo | {"downloads": 1234, "likes": 5, "gated": "manual", "pipeline_tag": hub.task}
            body = json.dumps([found] if hub.query["search"][0] in repo["id"] else []).encode()
        elif path == "/api/models/acme/tiny":
            if "blobs" in parse_qs(urlsplit(self.path).query):
                repo["siblings"] = [
                    {"rfilename": name, "size": len(data)} for name, data in hub.files.items()
                ]
            body = json.dumps(repo).encode()
        else:
            body = hub.files.get(path.removeprefix(f"/acme/tiny/resolve/{COMMIT}/"))
        if hub.status:
            body = b'{"error": "Not now."}'
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
        if self.command == "GET" and "/resolve/" in path:
            hub.starts.append(start)
        start *= hub.takes_ranges
        self.send_response(hub.status or (404 if body is None else 206 if start else 200))
        if body is None:
            self.send_header("X-Error-Code", "RepoNotFound")
        body = body or b""
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        return body[start:]

    def do_GET(self):
        hub, body = self.server, self.do_HEAD()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: hub.stall_at])
            if "/resolve/" in self.path:
                hub.sending.set()
                hub.may_send.wait()
            self.wfile.write(body[hub.stall_at :])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With `may_send` cleared, a file stalls after `stall_at` bytes. `starts` has each range asked for."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests, server.status = {}, [], None
        server.starts, server.stall_at, server.takes_ranges = [], 0, True
        server.task = "text-generation"
        server.sending, server.may_send = threading.Event(), threading.Event()
        server.may_send.set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("FORGE_MODELS", str(tmp_path / "models"))
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_send.set()
        server.shutdown()


@pytest.fixture
def program(write, monkeypatch):
    """Put a script first on PATH."""

    def program(name, text):
        path = write(f"bin/{name}", text)
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
        return path

    return program


def gguf(layers=31, pooling=None):
    """A header alone. A `pooling` of 1 makes it a model that embeds, and 4 one that reranks."""
    numbers = {b"llama.block_count": layers} | ({b"llama.pooling_type": pooling} if pooling else {})
    entries = [struct.pack("<Q", len(key)) + key + struct.pack("<II", 4, n) for key, n in numbers.items()]
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries)) + b"".join(entries)
