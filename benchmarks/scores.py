"""What five scores with slices, compared across a 2 x 2 matrix, add to a run whose replies are all stored."""

import argparse
import json
import random
from pathlib import Path
from statistics import median

from bench import Bench, empty_folder, serving, time_process
from replies import MODEL
from table import markdown, verdict
from tools import IN_FLIGHT, Forge

SERVER = Path(__file__).with_name("server.py")
MATRIX = {"style": ["plain", "polite"], "length": ["short", "long"]}
COMBINATIONS = 4
MOST_ADDED_PERCENT = 20
LABELS = [f"label {number}" for number in range(10)]
# The server always gives the same reply, so what differs between combinations comes from the input.
SCORES = {
    "intent": {"predicted": "got.label", "expected": "label", "aggregate": "macro_f1"},
    "tags": {"predicted": "got.tags", "expected": "tags", "aggregate": "f1"},
    "right": {"value": "got.label == label"},
    "rating": {"value": "got.rating"},
    "size": {"value": "got.size", "aggregate": "p95"},
}


def make_row(number: int, rng: random.Random) -> dict[str, object]:
    label = rng.choice(LABELS)

    def outcome() -> dict[str, object]:
        return {
            "label": label if rng.random() < 0.7 else rng.choice(LABELS),
            "tags": rng.sample("abcde", 2),
            "rating": rng.randint(1, 5),
            "size": round(rng.lognormvariate(5, 0.5)),
        }

    outcomes = {style: {length: outcome() for length in MATRIX["length"]} for style in MATRIX["style"]}
    columns = {"id": number, "language": rng.choice(["de", "en", "es", "fr"]), "label": label}
    return columns | {"tags": rng.sample("abcde", 2), "outcomes": outcomes}


def lay_out(folder: Path, rows: int, url: str) -> None:
    rng = random.Random(0)
    (folder / "rows.jsonl").write_text("".join(json.dumps(make_row(n, rng)) + "\n" for n in range(rows)))
    plain = {
        "endpoints": {"a": {"url": url, "model": MODEL, "max_concurrent": IN_FLIGHT}},
        "models": {MODEL: {"revision": "1"}},
        "matrix": MATRIX,
        "input": "rows.jsonl",
        "output": "out.jsonl",
        "steps": {
            "answer": {"prompt": "{{ style }} {{ length }} {{ id }}"},
            "got": {"value": "outcomes[style][length]"},
        },
    }
    scores = {name: score | {"by": ["language"]} for name, score in SCORES.items()}
    (folder / "plain.yaml").write_text(json.dumps(plain))
    (folder / "scored.yaml").write_text(json.dumps(plain | {"scores": scores}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=100_000, help="output rows, a quarter in each combination"
    )
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    run = [Forge().program[0], "run", "--summary", "summary.json"]
    times: dict[str, list[float]] = {"plain.yaml": [], "scored.yaml": []}
    with serving(SERVER, ()) as url, empty_folder() as folder:
        lay_out(folder, options.rows // COMBINATIONS, url)
        time_process([*run, "plain.yaml"], folder, {})
        with Bench(url, folder).making_calls(0, "stored runs"):
            for _ in range(options.repeats):
                for name, seconds in times.items():
                    seconds.append(time_process([*run, name], folder, {}).seconds)
        comparisons = json.loads((folder / "summary.json").read_text())["comparisons"]
    if len(comparisons) != len(SCORES) * (COMBINATIONS - 1):
        raise SystemExit(f"The run made {len(comparisons)} comparisons.")
    plain, scored = map(median, times.values())
    added = 100 * (scored / plain - 1)
    figures = [f"{plain:.2f} s", f"{scored:.2f} s", f"{added:.0f}%", verdict(added, MOST_ADDED_PERCENT, "%")]
    headings = ["Stored rows", "Without scores", "With them", "Added", "Target"]
    print(markdown([headings, [f"{options.rows:,}", *figures]]))


if __name__ == "__main__":
    main()
