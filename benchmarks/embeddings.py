"""Short texts embedded against an instant server: forge with its store on, and a script on the openai SDK."""

import argparse
import json
import sys
from pathlib import Path
from statistics import median

from bench import empty_folder, serving, time_process
from replies import DIMENSIONS, MODEL
from table import markdown, verdict
from tools import Forge

HERE = Path(__file__).parent


def run_once(name: str, rows: int, url: str) -> float:
    with empty_folder() as folder:
        texts = (f"Order {number} came a week late, so how do I send it back?" for number in range(rows))
        (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        pipeline = {
            "endpoints": {"instant": {"url": url}},
            "input": "rows.jsonl",
            "output": "out.jsonl",
            "steps": {"vector": {"embed": "{{ text }}", "model": MODEL}},
        }
        (folder / "pipeline.yaml").write_text(json.dumps(pipeline))
        script = [sys.executable, HERE / "clients/embed_on_openai.py", f"{url}/v1", MODEL]
        command = [*Forge().program, "run", "pipeline.yaml"] if name == "forge" else script
        seconds = time_process(command, folder, {}).seconds
        with (folder / "out.jsonl").open() as lines:
            if sum(len(json.loads(line)["vector"]) == DIMENSIONS for line in lines) != rows:
                raise SystemExit(f"{name} did not write a vector for every row.")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with serving(HERE / "server.py", ()) as url:
        times = [
            [run_once(name, options.rows, url) for name in ("forge", "sdk")] for _ in range(options.repeats)
        ]
    forge, sdk = map(median, zip(*times, strict=True))
    figures = [f"{forge:.2f} s", f"{sdk:.2f} s", f"{forge / sdk:.2f}x", verdict(forge / sdk, 1, "x")]
    print(markdown([["Texts", "forge", "openai SDK", "Ratio", "Target"], [f"{options.rows:,}", *figures]]))


if __name__ == "__main__":
    main()
