"""How much of a simulated server's capacity forge uses with no settings, beside the best fixed limit."""

import argparse
import asyncio
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from bench import empty_folder, serving
from replies import MODEL
from table import markdown

import forge

SERVER = Path(__file__).with_name("server.py")

# Each server is its slots, the seconds that a reply takes, and its other options.
CASES = [
    ("4 slots, 0.1 s a reply", [(4, 0.1, "")], 600, 1),
    ("256 slots, 0.5 s a reply", [(256, 0.5, "")], 15_000, 1),
    ("429 above 8 in flight, 0.1 s a reply", [(8, 0.1, "--refuse")], 1200, 1),
    ("Two steps on 16 slots, 0.1 s a reply", [(16, 0.1, "")], 1200, 2),
    ("Pool: 16 slots at 0.1 s, 4 slots at 0.4 s", [(16, 0.1, ""), (4, 0.4, "")], 2500, 1),
    ("1,000 slots, 2 s a reply, first token at 0.1 s", [(1000, 2, "--first-token=0.1")], 20_000, 1),
    ("1,000 slots, 2 s a reply, silent until it is whole", [(1000, 2, "")], 20_000, 1),
]


def seconds_for(servers: Sequence[tuple[int, float, str]], rows: int, steps: int, *, told: bool) -> float:
    with ExitStack() as stack:
        endpoints = {}
        for number, (slots, delay, others) in enumerate(servers):
            options = [f"--slots={slots}", f"--delay={delay}", *others.split()]
            url = stack.enter_context(serving(SERVER, options))
            endpoints[f"s{number}"] = {"url": url, "model": MODEL} | (
                {"max_concurrent": slots} if told else {}
            )
        chain = {f"s{n}": {"prompt": f"{{{{ {f's{n - 1}' if n else 'n'} }}}}"} for n in range(steps)}
        path = stack.enter_context(empty_folder()) / "pipeline.yaml"
        path.write_text(json.dumps({"endpoints": endpoints, "steps": chain}))
        summary = asyncio.run(forge.arun(path, ({"n": n} for n in range(rows)))).summary
    if summary.ok != rows:
        raise SystemExit(f"only {summary.ok} of {rows} rows are ok")
    return summary.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words from the titles to time")
    only = parser.parse_args().only
    lines = [["Server", "Calls", "At full capacity", "max_concurrent = slots", "No settings"]]
    for title, servers, rows, steps in CASES:
        if not only or any(word in title for word in only):
            ideal = rows * steps / sum(slots / delay for slots, delay, _ in servers)
            times = (seconds_for(servers, rows, steps, told=told) for told in (True, ""))
            cells = (f"{each:.1f} s ({ideal / each:.0%})" for each in times)
            lines.append([title, f"{rows * steps:,}", f"{ideal:.1f} s", *cells])
    print(markdown(lines))


if __name__ == "__main__":
    main()
