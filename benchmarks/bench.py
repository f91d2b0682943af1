"""Times whole processes against one server. A wrong output or number of calls ends the benchmark."""

import json
import os
import subprocess
import sys
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from replies import MODEL
from tools import Job, Tool


class Sample(NamedTuple):
    seconds: float
    peak_bytes: int


@contextmanager
def empty_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="forge-benchmark-") as name:
        yield Path(name)


@contextmanager
def serving(script: Path, arguments: Sequence[str]) -> Iterator[str]:
    with subprocess.Popen([sys.executable, script, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            if not port.isdigit():
                raise SystemExit(f"{script} did not print its port")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def time_process(command: Sequence[str | Path], folder: Path, env: Mapping[str, str]) -> Sample:
    # A bare environment keeps the user's keys, proxies and caches out of the run.
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **env}
    stopwatch = [sys.executable, "-I", "-S", Path(__file__).with_name("stopwatch.py")]
    done = subprocess.run(
        [*stopwatch, *command], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode or not done.stdout.startswith("0 "):
        raise SystemExit(f"This failed: {' '.join(map(str, command))}\n{done.stderr[-3000:]}")
    _, seconds, peak_bytes = done.stdout.split()
    return Sample(float(seconds), int(peak_bytes))


def _text(number: int) -> str:
    return f"Order {number} came a week late and the box was damaged, so how do I send it back?"


class Bench:
    def __init__(self, url: str, folder: Path) -> None:
        self._url = url
        self._inputs = folder
        question = {"model": MODEL, "messages": [{"role": "user", "content": "?"}]}
        self.answer = self._ask("/v1/chat/completions", question)["choices"][0]["message"]["content"].strip()

    def time_job(self, tool: Tool, folder: Path, rows: int, *, stream: bool, stored: bool = False) -> Sample:
        """`stored` says that `folder` holds this job's replies, so that no call is due."""
        job = Job(self._url, self.source(rows), stream, folder)
        job.target.unlink(missing_ok=True)
        with self.making_calls(0 if stored else rows + tool.probes, tool.name):
            sample = time_process(tool.prepare(job), folder, tool.env)
        self._check_output(tool, job, rows)
        return sample

    @contextmanager
    def making_calls(self, due: int, name: str) -> Iterator[None]:
        before = self.served()
        yield
        if (calls := self.served() - before) != due:
            raise SystemExit(f"{name} made {calls} calls where {due} were due")

    def served(self) -> int:
        return self._ask("/stats")["served"]

    def _check_output(self, tool: Tool, job: Job, rows: int) -> None:
        numbers = []
        for row in tool.rows(job):
            numbers.append(int(row["id"]))
            if row["text"] != _text(numbers[-1]) or str(row["answer"]).strip() != self.answer:
                raise SystemExit(f"{tool.name} wrote a wrong row: {row}")
        if sorted(numbers) != list(range(rows)):
            raise SystemExit(f"{tool.name} did not write each of {rows} rows once: it wrote {len(numbers)}")

    def source(self, rows: int) -> Path:
        path = self._inputs / f"{rows}.jsonl"
        if not path.exists():
            with path.open("w") as source:
                source.writelines(json.dumps({"id": str(n), "text": _text(n)}) + "\n" for n in range(rows))
        return path

    def _ask(self, path: str, body: object = None) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self._url + path, json.dumps(body).encode() if body else None, timeout=60) as reply:
            return json.load(reply)
