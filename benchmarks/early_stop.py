"""How many calls `--until-decided` makes through the real command, and how often its test is wrong."""

import argparse
import json
import random
import subprocess
import sys
from statistics import median

from bench import empty_folder
from table import markdown, verdict

from forge.runs.sequential import ERROR, SumTest, round_ends
from forge.testing import Answer, FakeServer

ROWS = 3080
GATE = 0.8
PIPELINE = """
endpoints: {main: {url: "%s", model: fake}}
input: {path: rows.jsonl, key: id}
steps:
  answer: {prompt: "{{ id }}"}
checks:
  right: {that: answer == "yes", min_rate: %s}
"""


def calls_made(passing: int, seed: int) -> int:
    """The rows are sorted by outcome, and misses come back sooner. The server counts all that it is sent."""
    right, wrong = Answer("yes", delay=0.01), Answer("no")
    with (
        empty_folder() as folder,
        FakeServer(lambda call: right if int(call.prompt) < passing else wrong) as server,
    ):
        (folder / "rows.jsonl").write_text("".join(json.dumps({"id": n}) + "\n" for n in range(ROWS)))
        (folder / "eval.yaml").write_text(PIPELINE % (server.url, GATE))
        command = [sys.executable, "-m", "forge", "run", "eval.yaml", "--until-decided", "--seed", str(seed)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode != (passing / ROWS < GATE):
            raise SystemExit(f"Seed {seed} gave exit code {done.returncode}:\n{done.stderr[-3000:]}")
        return len(server.calls)


def is_wrong(passing: int, rng: random.Random) -> bool:
    """Any early verdict counts here, though a run would also wait for its rate so far to agree."""
    margins = [(row < passing) - GATE for row in range(ROWS)]
    rng.shuffle(margins)
    test = SumTest(ROWS, -GATE, 1 - GATE, ERROR)
    for margin in margins[: list(round_ends(ROWS))[-2]]:
        test.add(margin)
    return test.holds is not None and test.holds != (passing / ROWS >= GATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=21, help="runs of the command at each rate")
    parser.add_argument("--trials", type=int, default=2000, help="simulated runs on each side of the gate")
    options = parser.parse_args()
    lines = [[f"{ROWS:,} rows, a gate at {GATE:.0%}", "Result", "Target"]]
    for rate in (0.9, 0.7):
        calls = [calls_made(round(rate * ROWS), seed) for seed in range(options.seeds)]
        figure = f"{median(calls):g} ({min(calls)} to {max(calls)})"
        lines.append([f"Median calls at a true {rate:.0%}", figure, verdict(median(calls), ROWS / 10, "")])
    rng, at_gate = random.Random(0), round(GATE * ROWS)
    for title, passing in (("at the gate", at_gate), ("one row under it", at_gate - 1)):
        wrong = sum(is_wrong(passing, rng) for _ in range(options.trials))
        share = 100 * wrong / options.trials
        figure = f"{share:.2f}% ({wrong} of {options.trials:,})"
        lines.append([f"Wrong verdicts {title}", figure, verdict(share, 100 * ERROR, "%")])
    print(markdown(lines))


if __name__ == "__main__":
    main()
