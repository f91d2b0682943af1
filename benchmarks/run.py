"""Times forge beside a bare aiohttp script, and beside its peers, on a server that answers at once."""

import argparse
import shlex
import sys
from pathlib import Path

import peers
from bench import Bench, empty_folder, serving, time_process
from table import Case, render
from tools import CLIENTS, Forge, Tool

SHORT_REPEATS = 5


def measure(
    bench: Bench, floor: Tool, forge: Forge, others: list[Tool], options: argparse.Namespace
) -> list[Case]:
    rows, huge_rows = options.rows, options.huge_rows
    blocking = Case(f"{rows:,} rows, blocking", 2, rows=rows)
    streamed = Case(f"{rows:,} rows, streamed", 2)
    stored = Case(f"{rows:,} rows, all stored", 1, floor_from=blocking)
    single = Case("One row", 2)
    usage = Case("forge --help", 0.6, floor_from=single)
    cases = [blocking, streamed, single, usage, stored]

    def take(case: Case, tool: Tool, rows: int, *, stream: bool = False) -> None:
        print(f"{case.title}: {tool.name}", file=sys.stderr)
        with empty_folder() as folder:
            case.samples[tool.name].append(bench.time_job(tool, folder, rows, stream=stream))
            if tool is forge and case is blocking:
                stored.samples[tool.name].append(
                    bench.time_job(tool, folder, rows, stream=stream, stored=True)
                )

    for tool in [floor, forge, *others]:
        take(Case("Warming up"), tool, 1)
    # The tools take turns, so that a change in the machine's load falls on them all.
    for _ in range(SHORT_REPEATS):
        for tool in [floor, forge]:
            take(single, tool, 1)
        with empty_folder() as folder:
            usage.samples[forge.name].append(time_process([*forge.program, "--help"], folder, forge.env))
    for repeat in range(options.repeats):
        for tool in [floor, forge, *(others if repeat < options.peer_repeats else [])]:
            if tool in others:
                take(single, tool, 1)
            take(blocking, tool, rows)
            if tool.streams:
                take(streamed, tool, rows, stream=True)
    if not options.quick:
        cases.append(Case(f"{huge_rows:,} rows, blocking", rows=huge_rows))
        for tool in [floor, forge]:
            take(cases[-1], tool, huge_rows)
    return cases


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="one run of each long job, and no huge job")
    add("--peers", nargs="*", choices=peers.NAMES, help="also time these peers, or all of them")
    add("--rows", type=count, default=20_000, help="rows in a long job (default 20,000)")
    add("--huge-rows", type=count, default=1_000_000, help="rows in the huge job (default 1,000,000)")
    add("--repeats", type=count, help="runs of each long job (default 5, or 1 with --quick)")
    add("--peer-repeats", type=count, default=1, help="how many of those include the peers (default 1)")
    add("--api", choices=["openai", "anthropic", "ollama"], help="forge's dialect; the others keep OpenAI's")
    add("--server", type=Path, default=Path(__file__).with_name("server.py"), help="another server script")
    add("--server-args", type=shlex.split, default=[], help="such as --server-args='--tokens 4000'")
    add("--floor", type=Path, default=CLIENTS / "floor.py", help="another floor script")
    options = parser.parse_args()
    options.repeats = options.repeats or (1 if options.quick else 5)
    options.peers = peers.NAMES if options.peers == [] else options.peers or ()
    return options


def main() -> None:
    options = parse_options()
    with serving(options.server, options.server_args) as url, empty_folder() as folder:
        floor = Tool("floor", [sys.executable, options.floor.absolute()])
        forge = Forge(api=options.api)
        others = [peers.peer(name, url) for name in options.peers]
        cases = measure(Bench(url, folder), floor, forge, others, options)
    print(render(cases, [tool.name for tool in [floor, forge, *others]]))


if __name__ == "__main__":
    main()
