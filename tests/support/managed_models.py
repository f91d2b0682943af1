"""A gateway's console API, and a fake `llama-server` that answers with its file's name."""

import json
import sys
import urllib.error
import urllib.request

import pytest
from runtime_fakes import gguf

FAKE_SERVER = """
import http.server, json, os, pathlib, sys, time
here, options = pathlib.Path(__file__).parent, dict(zip(sys.argv, sys.argv[1:]))
with open(here / "starts", "a") as starts:
    print(json.dumps({"pid": os.getpid(), **options}), file=starts)
if "damaged" in options["--model"]:
    sys.exit("llama_model_load: error loading model: a tensor is not within the file bounds")
if (here / "fail").exists():
    sys.exit((here / "fail").read_text())
while (here / "loading").exists():
    time.sleep(0.01)
class Handler(http.server.BaseHTTPRequestHandler):
    def send(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())
    def do_GET(self):
        pages = {"/props": {}, "/v1/models": {"data": [{"id": options["--alias"]}]}}
        self.send(200 if self.path in pages else 404, "application/json", json.dumps(pages.get(self.path)))
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        (here / "asked").touch()
        while (here / "thinking").exists():
            time.sleep(0.01)
        choice = {"delta": {"content": pathlib.Path(options["--model"]).name}, "finish_reason": "stop"}
        chunk = json.dumps({"choices": [choice]})
        self.send(200, "text/event-stream", f"data: {chunk}\\n\\ndata: [DONE]\\n\\n")
http.server.ThreadingHTTPServer(("127.0.0.1", int(options["--port"])), Handler).serve_forever()
"""


class Console:
    def __init__(self, process, wait_until):
        self.process, self.wait_until = process, wait_until

    def __call__(self, line, expect=200, **body):
        method, path = line.split()
        data = None if method == "GET" else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.process.url + path, data, headers, method=method), timeout=100
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        assert response.status == expect, text
        return json.loads(text.splitlines()[-1])

    def ask(self, model, expect=200):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        keys = {"model": model, "messages": messages, "max_tokens": 20, "temperature": 0}
        reply = self("POST /v1/chat/completions", expect, **keys)
        return reply["choices"][0]["message"]["content"] if expect == 200 else reply["error"]["message"]

    def until(self, **wanted):
        self.wait_until(lambda: wanted.items() <= self("GET /api/runtime").items())
        return self("GET /api/runtime")


@pytest.fixture
def console(serve, wait_until):
    return lambda *args, **options: Console(serve(*args, **options), wait_until)


@pytest.fixture
def llama(program, write, hub):
    """The fake's folder, in which a file can hold it up or fail it."""
    for name in "ab":
        write(f"models/{name}.gguf", gguf())
    return program("llama-server", f"#!{sys.executable}\n{FAKE_SERVER}").parent
