"""How long `forge view` takes to open, page, search and compare a large run, and the disk that it takes."""

import argparse
import json
import re
import subprocess
import time
import urllib.request
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlencode

from bench import empty_folder, serving, time_process
from replies import MODEL
from table import markdown, verdict
from tools import IN_FLIGHT, Forge

SERVER = Path(__file__).with_name("server.py")
FORGE = Forge().program[0]
MOST_MILLISECONDS = 300
LABELS = 77


def lay_out(folder: Path, inputs: int, url: str, step: int) -> None:
    """The server always gives the same reply, so the labels come from the input."""
    text = "Order {} came a week late and the box was damaged, so how do I send it back?"
    rows = ({"id": n, "text": text.format(n), "label": f"label {n % LABELS}"} for n in range(inputs))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pipeline = {
        "endpoints": {"a": {"url": url, "model": MODEL, "max_concurrent": IN_FLIGHT}},
        "matrix": {"shift": [1, 2]},
        "input": "rows.jsonl",
        "output": "out.csv",
        "steps": {
            "answer": {"prompt": "Variant {{ shift }}. Summarise: {{ text }}"},
            "guess": {"value": f"'label ' ~ (id + shift * (id % ({step} + shift) == 0)) % {LABELS}"},
        },
        "checks": {"rare": {"that": "id % 1000 > 0", "min_rate": 0}},
        "scores": {"intent": {"predicted": "guess", "expected": "label"}, "size": "text | length"},
    }
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))


def get(key: str, url: str, **query: object) -> tuple[float, Any]:
    """Milliseconds, and the answer."""
    direct, started = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.perf_counter()
    request = urllib.request.Request(f"{url}?{urlencode(query)}", headers={"x-api-key": key})
    with direct.open(request) as response:
        answer = json.load(response)
    return 1000 * (time.perf_counter() - started), answer


def measure(origin: str, key: str, rows: int, repeats: int) -> list[list[str]]:
    timed = partial(get, key)
    new, old = (run["id"] for run in timed(f"{origin}/api/runs")[1]["runs"])
    run = f"{origin}/api/runs/{new}"
    lines = [
        ["Opening it, which makes the index", "", f"{timed(run)[0]:,.0f} ms", "", ""],
        [
            "The first comparison with another run",
            "",
            f"{timed(f'{run}/changes', against=old)[0]:,.0f} ms",
            "",
            "",
        ],
    ]
    requests: dict[str, tuple[str, dict[str, object]]] = {
        "The overview": ("", {}),
        "The last page of rows": ("/rows", {"page": rows // 50}),
        "A search for one late input": ("/rows", {"search": f"order {rows // 2 - 1} came"}),
        "A search that every row matches": ("/rows", {"search": "damaged"}),
        "Passed rows of one combination": ("/rows", {"outcome": "ok", "combination": "B"}),
        "A failed check": ("/rows", {"check": "rare"}),
        "A range of a score": ("/rows", {"score": "size: number", "least": 79}),
        "A square of the confusion matrix": (
            "/rows",
            {"expected": "intent: label 0", "predicted": "intent: label 1"},
        ),
        "Side by side, where results differ": ("/matrix", {"differ": "results"}),
        "Side by side, with a search": ("/matrix", {"search": "damaged"}),
        "Rows that broke": ("/changes", {"against": old, "flip": "broke"}),
        "The last row's story": (f"/rows/{rows}", {}),
    }
    for title, (path, query) in requests.items():
        times, answers = zip(*(timed(run + path, **query) for _ in range(repeats)), strict=True)
        if not answers[0]["html"].strip():
            raise SystemExit(f"{title}: nothing was found")
        found = f"{answers[0]['total']:,}" if "total" in answers[0] else ""
        figures = [f"{median(times):.0f} ms", f"{max(times):.0f} ms"]
        lines.append([title, found, *figures, verdict(max(times), MOST_MILLISECONDS, " ms")])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="output rows, half in each combination")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with empty_folder() as folder:
        with serving(SERVER, ()) as url:
            for step in (3, 5):
                lay_out(folder, options.rows // 2, url, step)
                time_process([FORGE, "run", "pipeline.yaml"], folder, {})
        size = sum(file.stat().st_size for file in max((folder / ".forge/runs").iterdir()).iterdir())
        with subprocess.Popen(
            [FORGE, "view"], cwd=folder, env={}, stderr=subprocess.PIPE, text=True
        ) as viewer:
            try:
                origin, key = re.search(r"(http://[^/]+)/\?key=(\w+)", viewer.stderr.readline()).groups()
                lines = measure(origin, key, options.rows, options.repeats)
            finally:
                viewer.terminate()
    print(markdown([["Request", "Found", "Median", "Slowest", "Target"], *lines]))
    print(f"\nThe run's {options.rows:,} rows and their calls take {size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
