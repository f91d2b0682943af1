"""A small help desk to test. POST /ask takes {"question": ...} and gives {"answer": ..., "notes": [...]}."""

import argparse
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import forge

HERE = Path(__file__).parent
NOTES = (HERE / "notes.txt").read_text("utf-8").splitlines()


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def help_desk(client: forge.Client, port: int, most_notes: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if self.path != "/ask":
                self.send_error(404)
                return
            question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["question"]
            notes = sorted(NOTES, key=lambda note: -len(words(note) & words(question)))[:most_notes]
            system = "\n".join(["You work in a bicycle shop. Answer in one short sentence.", *notes])
            try:
                answer = client.chat(question, system=system, temperature=0, max_tokens=100).text
            except forge.CallError as error:
                self.send_error(500, error.code)
                return
            body = json.dumps({"answer": answer, "notes": notes}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8765)
    parser.add_argument("--notes", type=int, default=2, help="how many notes the model is shown")
    options = parser.parse_args()
    with forge.Client(HERE / "model.yaml") as client, suppress(KeyboardInterrupt):
        help_desk(client, options.port, options.notes).serve_forever()
