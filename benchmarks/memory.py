"""The command's peak memory on jobs whose rows, replies or batches are large."""

import argparse
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from bench import Sample, empty_folder, serving, time_process
from replies import MODEL
from table import markdown

SERVER = Path(__file__).with_name("server.py")
BATCH_SERVER = Path(__file__).with_name("batch_server.py")
KB = 1000
ASK = {"answer": {"prompt": "{{ n }} {{ text }}"}}
LARGE_REPLIES = "--tokens=20 --words=5000 --delay=0.5"


class Case(NamedTuple):
    title: str
    rows: int
    steps: dict[str, Any]
    server: str | None
    """The options of server.py. None runs the job with --batch."""
    text_bytes: int = 50
    has_slow_row: bool = False


CASES = [
    Case("Replies of 500 KB behind one slow row", 1500, ASK, LARGE_REPLIES, has_slow_row=True),
    Case(
        "Replies of 500 KB that wait for a second step",
        500,
        ASK | {"next": {"prompt": "{{ n }} {{ answer | length }}"}},
        LARGE_REPLIES,
    ),
    Case("Streams of 5,000 tokens", 1000, ASK, "--tokens=5000 --delay=1 --first-token=0.05"),
    Case(
        "Rows of 500 KB, of which the prompt uses little",
        1000,
        {"answer": {"prompt": "{{ n }}"}},
        "--delay=0.5",
        500 * KB,
    ),
    Case("Prompts of 500 KB", 500, ASK, "--delay=0.5", 500 * KB),
    Case(
        "Documents of 500 KB, read by a step",
        1000,
        {"document": {"read": "document.txt"}, "answer": {"prompt": "{{ n }} {{ document[:100] }}"}},
        "--delay=0.5",
    ),
    Case(
        "Images of 4 MB, 32 slots at 2 s",
        200,
        {"answer": {"prompt": "{{ n }}", "images": ["image.png"]}},
        "--delay=2 --slots=32",
    ),
    Case("Vectors of 384 numbers", 20_000, {"vector": {"embed": "{{ n }} {{ text }}", "model": MODEL}}, ""),
    Case("--batch, short rows", 60_000, ASK, None),
    Case("--batch, prompts of 20 KB", 6000, ASK, None, 20 * KB),
]


def write_job(case: Case, rows: int, endpoint: dict[str, str], folder: Path) -> None:
    text = "word " * (case.text_bytes // 5)
    with (folder / "rows.jsonl").open("w") as lines:
        for n in range(rows):
            # The first calls go alone, so an earlier one would hold up the rest.
            is_slow = case.has_slow_row and n == 10
            lines.write(json.dumps({"n": n, "text": "(slow)" if is_slow else text}) + "\n")
    (folder / "document.txt").write_text("word " * 100 * KB)
    (folder / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(4000 * KB))
    pipeline = {
        "input": "rows.jsonl",
        "output": "out.jsonl",
        "endpoints": {"it": endpoint},
        "steps": case.steps,
    }
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))


def measure(case: Case, rows: int) -> Sample:
    command = [sys.executable, "-m", "forge", "run", "pipeline.yaml"]
    with ExitStack() as stack:
        folder = stack.enter_context(empty_folder())
        if case.server is None:
            url = stack.enter_context(serving(BATCH_SERVER, []))
            command.append("--batch")
        else:
            url = stack.enter_context(serving(SERVER, case.server.split()))
        write_job(case, rows, {"url": url, "model": MODEL}, folder)
        sample = time_process(command, folder, {})
        with (folder / "out.jsonl").open("rb") as lines:
            if (count := sum(b'"status":"ok"' in line for line in lines)) != rows:
                raise SystemExit(f"{case.title}: only {count} of {rows} rows are ok")
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words from the titles to run")
    parser.add_argument(
        "--times", type=float, nargs="+", default=[1], help="multiples of each job's rows, such as 1 10"
    )
    options = parser.parse_args()
    lines = [["Job", "Rows", "Peak memory", "Time"]]
    for case in CASES:
        if not options.only or any(word in case.title for word in options.only):
            for rows in (round(case.rows * times) for times in options.times):
                seconds, peak_bytes = measure(case, rows)
                lines.append([case.title, f"{rows:,}", f"{peak_bytes / 1e6:.0f} MB", f"{seconds:.1f} s"])
    print(markdown(lines))


if __name__ == "__main__":
    main()
