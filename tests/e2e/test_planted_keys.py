"""A key is planted in each place that can hold one, and every server repeats the keys wherever it can."""

import gzip
import json
import os
import subprocess
import sys
from compression import zstd
from pathlib import Path

from viewer_client import Viewer

from forge.testing import Answer, Failure, Raw, ToolCall

MARK = "Zq7Lm2Xv9Tb4"
PLACES = ("PRINTED", "APP_PRINTED", "INCLUDED_KEY", "APP_HEADER", "SHOP_TOKEN", "WIKI_TOKEN", "HF_TOKEN")
# Long, and with the mark first, so that it shows in a message that was cut before it was masked.
KEYS = {place: f"{MARK}{number}/{'x7' * 30}" for number, place in enumerate(PLACES)}
SHOP = Path(__file__).parents[1] / "support/mcp_shop.py"
JOB = """
include: shared/common.yaml
plugins: [otel]
endpoints:
  main: {url: "${MAIN}", model: fake, models: [fake, embedder], api_key_command: [cat, secret/PRINTED]}
  app:
    url: "${APP}"
    api: http
    retries: 0
    api_key_command: [cat, secret/APP_PRINTED]
    headers: {X-Tenant-Key: "${APP_HEADER}"}
mcp:
  shop: {command: ["${PYTHON}", "${SHOP}"], env: {SHOP_TOKEN: "${SHOP_TOKEN}", HUB: "${HF_TOKEN}"}}
  wiki: {url: "${APP}/mcp", headers: {Authorization: "Bearer ${WIKI_TOKEN}"}}
input: [{q: text}, {q: json}, {q: refused}, {q: broken}, {q: variables}, {q: wiki}]
max_failed_rows: 100%
steps:
  asked: {uses: http, revision: "1", with: {endpoint: app, path: /ask, json: {q: "{{ q }}"}}}
  said: {prompt: "{{ q }}"}
  vector: {embed: "{{ q }}", model: embedder}
  shopped: {when: q == 'variables', prompt: "{{ q }}", tools: [shop.*]}
  looked: {when: q == 'wiki', prompt: "{{ q }}", tools: [wiki.*]}
  spare: {prompt: "{{ q }}", model: included}
exports: {calls.csv: {columns: {calls: _forge.steps.shopped.tool_calls}}}
then:
  - input: {where: "q != 'json'"}
    steps:
      died: {when: q == 'text', prompt: die, tools: [shop.die]}
    output: second.jsonl.gz
  - input: {sort: asked}
"""


def echo(*places):
    return " ".join(f"you sent {KEYS[place]}" for place in places * 8)


def model_with(place):
    def answer(call):
        if call.body.get("tools") and len(call.messages) == 1:
            return Answer(tool_calls=[ToolCall(f"shop_{call.prompt}")])
        if call.prompt == "refused":
            return Failure(400, echo(place))
        return echo(place) + call.messages[-1]["content"]

    return answer


def app(body):
    said = echo("APP_PRINTED", "APP_HEADER")
    return {
        "refused": Raw(said, 400, "text/plain"),
        "broken": Raw(f'{{"said": {said}', 200, "application/json"),
        "text": Raw(said, 200, "text/plain"),
    }.get(body["q"], {"said": said, KEYS["APP_HEADER"]: [said]})


def content_of(path):
    return {".zst": zstd.decompress, ".gz": gzip.decompress}.get(path.suffix, bytes)(path.read_bytes())


def test_no_key_is_in_any_file_stream_span_or_page(fake_server, write, view, tmp_path):
    def vectors(call):
        return Failure(400, echo("PRINTED")) if "refused" in call.texts else None

    main = fake_server(
        model_with("PRINTED"), models=["fake", "embedder"], api_key=KEYS["PRINTED"], vectors=vectors
    )
    included = fake_server(model_with("INCLUDED_KEY"), models=["included"], api_key=KEYS["INCLUDED_KEY"])
    own = fake_server(routes={"POST /ask": app, "POST /mcp": Failure(400, echo("WIKI_TOKEN"))})
    hub = fake_server(api_key="another")
    write("pipeline.yaml", JOB)
    endpoint = {"url": included.url, "model": "included", "api_key_env": "INCLUDED_KEY", "priority": 1}
    write("shared/common.yaml", json.dumps({"endpoints": {"spare": endpoint}}))
    write("shared/.env", f"INCLUDED_KEY={KEYS['INCLUDED_KEY']}")
    write(".env", "".join(f"{place}={KEYS[place]}\n" for place in PLACES[3:]))
    for place in PLACES[:2]:
        write(f"secret/{place}", KEYS[place])
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("HF_", "OTEL_", "FORGE_"))
    }
    env |= {"MAIN": main.url, "APP": own.url, "PYTHON": sys.executable, "SHOP": str(SHOP)}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "GITHUB_STEP_SUMMARY": "page.md"}
    env |= {"OTEL_TRACES_EXPORTER": "console", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    seen = {}

    def forge(command, *args):
        arguments = [sys.executable, "-m", "forge", *command.split(), "pipeline.yaml", *args]
        done = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode in (0, 2, 3), done.stderr
        seen[command, *args] = done.stdout + done.stderr
        return done.stdout + done.stderr

    log = forge("run", "--junit=j.xml", "--summary=s.json", "--report=r.html", "--metrics-file=metrics.txt")
    for expected in ("execute_tool shop_variables", "fatal: *** has expired", "you sent ***", "phase 3"):
        assert expected in log.lower(), log[-3000:]
    assert ("POST", "/mcp") in own.requests
    assert "you sent ***" in forge("store show", "--row=5")
    assert "HF_TOKEN" in forge("run", "-i", "hf://datasets/acme/set/rows.csv", "--summary=hub.json")
    forge("plan")
    forge("doctor")

    viewer = Viewer(server := view("--no-open"))
    run = viewer.ids()[-1]
    for path in ("", "/rows", "/report", *(f"/rows/{row}" for row in range(1, 7))):
        seen[path] = viewer.get(f"/{run}{path}", phase=1).replace("<wbr>", "")
    assert "you sent ***" in seen["/rows/1"]
    seen["view"] = server.log.read_text()

    for path in tmp_path.rglob("*"):
        if path.is_file() and path.name != ".env" and path.parent.name != "secret":
            seen[path] = content_of(path).decode(errors="replace")
    seen["sent to models"] = json.dumps([call.body for call in main.calls + included.calls])
    assert {where: text[text.index(MARK) - 80 :][:120] for where, text in seen.items() if MARK in text} == {}
