"""`hf://datasets/…`, against a fake Hugging Face. Its library reads the environment once, on import."""

import gzip
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

TOKEN = "hf_not_for_anyone_to_see"
MAIN, CONVERTED = "a" * 40, "b" * 40
REVISIONS = {"main": MAIN, "refs/convert/parquet": CONVERTED}
FILES = {
    MAIN: {
        "data/2.jsonl": b'{"text": "b"}\n',
        "data/1.jsonl.gz": gzip.compress(b'{"text": "a"}\n'),
        "data/more/3.jsonl": b'{"text": "c"}\n',
        "README.md": b"About",
    },
    CONVERTED: {"rows.csv": b"text\nconverted\n"},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, bodies, commit = unquote(urlsplit(self.path).path), {}, MAIN
        for name, each in REVISIONS.items():
            listing = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in FILES[each]]
            bodies[f"/api/datasets/acme/set/revision/{name}"] = json.dumps({"id": "acme/set", "sha": each})
            bodies[f"/api/datasets/acme/set/tree/{each}"] = json.dumps(listing)
            bodies |= {f"/datasets/acme/set/resolve/{each}/{file}": FILES[each][file] for file in FILES[each]}
            commit = each if each in path else commit
        given = self.headers.get("Authorization")
        status = 401 if given != f"Bearer {TOKEN}" else 200 if path in bodies else 404
        body = bodies[path] if status == 200 else json.dumps({"error": f"refused {given}"})
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        if status != 200:
            self.send_header("X-Error-Code", "RepoNotFound" if status == 401 else "RevisionNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def fake_hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def read(fake_hub, write, tmp_path):
    """Gives each row's text, or else the error."""
    write("pipeline.yaml", "steps: {copy: {value: text}}")
    usual = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    usual |= {"HF_ENDPOINT": f"http://127.0.0.1:{fake_hub.server_port}", "HF_HOME": str(tmp_path / "hf")}

    def read(rest, *args, token=TOKEN):
        command = [
            sys.executable,
            "-m",
            "forge",
            "run",
            "pipeline.yaml",
            "-i",
            f"hf://datasets/acme/set{rest}",
        ]
        env = usual | {"HF_TOKEN": token}
        done = subprocess.run([*command, *args], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert token not in done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return [json.loads(line)["copy"] for line in done.stdout.splitlines()] or done.stderr

    return read


def test_files_are_fetched_once_and_then_serve_offline(read, fake_hub, tmp_path):
    assert read("/data/**/*.jsonl*", "--limit", "1") == ["a"]
    assert read("/data/*") == ["a", "b"]
    assert sum("/resolve/" in each for each in fake_hub.fetched) == 2
    fake_hub.shutdown()
    fake_hub.server_close()
    assert read("/data/*") == ["a", "b"]
    assert "not all in the cache" in read("/data/**")
    assert not [
        each for each in tmp_path.rglob("*") if each.is_file() and TOKEN.encode() in each.read_bytes()
    ]


@pytest.mark.parametrize("revision", ["~parquet", "refs/convert/parquet", CONVERTED])
def test_a_revision_is_spelled_as_in_duckdb_or_pandas(read, revision):
    assert read(f"@{revision}/rows.csv") == ["converted"]


def test_a_glob_of_texts_gives_a_row_for_each_file(read):
    assert read("/*.md") == ["About"]


def test_a_refusal_names_its_cause(read):
    assert "OWNER/NAME/PATH" in read("")
    assert "README.md" in read("/README.mb")
    assert "no such revision" in read("@gone/README.md")
    assert "needs HF_TOKEN" in read("/README.md", token="hf_a_wrong_one")
