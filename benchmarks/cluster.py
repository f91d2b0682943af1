"""Measures Ray on loopback, and exits 1 if a target is missed.

It times a CPU-heavy `python` step on one and on two one-CPU workers. It then compares the CPU that the driver
spends on a row with one call: in a plain run, with `--ray`, and with `--worker-calls`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from bench import Bench, empty_folder, serving
from ray_nodes import Nodes
from table import markdown, verdict
from tools import Forge, Job

LEAST_GAIN = 1.6
MOST_SHARE = 0.25
PIPELINE = """
input: rows.jsonl
steps:
  total: {uses: python, with: {function: "work.py:churn"}}
"""
WORK = """
def churn(seed: int):
    for number in range(ROUNDS):
        seed = (seed * 31 + number) % 1_000_003
    return seed
"""


def rounds_in(seconds):
    """So that the benchmark takes as long on any machine."""
    names = {"ROUNDS": 2_000_000}
    exec(WORK, names)
    started = time.process_time()
    names["churn"](1)
    return int(names["ROUNDS"] * seconds / (time.process_time() - started))


def timed(nodes, folder):
    """The whole command's seconds, joining the cluster included, and its rows."""
    command = [sys.executable, "-m", "forge", "run", "pipeline.yaml", "--ray", nodes.address]
    started = time.monotonic()
    done = subprocess.run(command, cwd=folder, env=os.environ | nodes.env, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.monotonic() - started, done.stdout


def compare_workers(nodes, folder, options):
    """`nodes` has one worker, and is left with two."""
    (folder / "pipeline.yaml").write_text(PIPELINE)
    (folder / "work.py").write_text(f"ROUNDS = {rounds_in(options.seconds / options.rows)}\n{WORK}")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"seed": n}) + "\n" for n in range(options.rows)))
    one, rows = timed(nodes, folder)
    nodes.add()
    two, same_rows = timed(nodes, folder)
    if rows != same_rows or rows.count(b"\n") != options.rows:
        sys.exit("The two runs did not give the same rows.")
    is_met = one / two >= LEAST_GAIN
    outcome = f"{LEAST_GAIN}x: {'met' if is_met else 'MISSED'}"
    header = ["Work", "One worker", "Two workers", "Least gain"]
    print(
        markdown([header, ["A CPU-heavy step", f"{one:.1f} s", f"{two:.1f} s ({one / two:.2f}x)", outcome]])
    )
    return is_met


def cpu_of_nodes(nodes):
    """By process. A worker's time is lost when it ends, so this is read while the job runs."""
    seconds = {}
    for process in psutil.Process(nodes.pid).children(recursive=True):
        with suppress(psutil.Error):
            seconds[process] = sum(process.cpu_times()[:2])
    return seconds


def cpu_of_job(nodes, bench, url, rows, flags):
    """The CPU seconds of the command's own process and of the cluster, and a digest of the output."""
    with empty_folder() as folder, bench.making_calls(rows, f"forge {' '.join(flags)}"):
        job = Job(url, bench.source(rows), False, folder)
        command, before, after = [*Forge().prepare(job), *flags], cpu_of_nodes(nodes), {}
        with (folder / "log").open("w") as log:
            driver = subprocess.Popen(command, cwd=folder, env=os.environ | nodes.env, stderr=log)
            while not (ended := os.wait4(driver.pid, os.WNOHANG))[0]:
                after |= cpu_of_nodes(nodes)
                time.sleep(0.2)
        _, driver.returncode, usage = ended
        if driver.returncode:
            sys.exit((folder / "log").read_text())
        on_nodes = sum(seconds - before.get(process, 0) for process, seconds in after.items())
        return usage.ru_utime + usage.ru_stime, on_nodes, hash(job.target.read_bytes())


def compare_cpu(nodes, folder, options):
    """A row's cost is the difference between a large job and a small one, so start-up is apart."""
    on_ray = ["--ray", nodes.address]
    ways = {"A plain run": [], "`--ray`": on_ray, "`--ray --worker-calls`": [*on_ray, "--worker-calls"]}
    sizes, costs, outputs = (options.calls // 20, options.calls), {}, set()
    with serving(Path(__file__).with_name("server.py"), []) as url:
        bench = Bench(url, folder)
        for title, flags in ways.items():
            # Passing every call to the driver is slow, and has no target.
            repeats = 1 if flags is on_ray else options.repeats
            small, large = (
                min(cpu_of_job(nodes, bench, url, rows, flags) for _ in range(repeats)) for rows in sizes
            )
            driver, workers = ((large[each] - small[each]) / (sizes[1] - sizes[0]) for each in (0, 1))
            costs[title] = driver, workers, small[0] - driver * sizes[0]
            outputs.add(large[2])
    if len(outputs) > 1:
        sys.exit("The runs did not give the same rows.")
    lines = [
        ["Run", "Driver's CPU a row", "Nodes' CPU a row", "Driver's CPU to start", "Limit for the driver"]
    ]
    for title, (driver, workers, start) in costs.items():
        share = driver / costs["A plain run"][0]
        on_nodes = f"{workers * 1e6:.0f} us" if ways[title] else ""
        outcome = verdict(share, MOST_SHARE, "x") if "--worker-calls" in title else ""
        lines.append([title, f"{driver * 1e6:.0f} us ({share:.2f}x)", on_nodes, f"{start:.1f} s", outcome])
    print(markdown(lines))
    return share <= MOST_SHARE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=("steps", "calls"), help="one of the two tables")
    parser.add_argument("--rows", type=int, default=160, help="of the CPU-heavy step")
    parser.add_argument("--seconds", type=float, default=32, help="CPU time of all those rows together")
    parser.add_argument("--calls", type=int, default=60_000, help="rows of one call each")
    parser.add_argument("--repeats", type=int, default=2, help="of the calls; the least CPU time counts")
    options = parser.parse_args()
    with empty_folder() as folder, Nodes(workers=2 if options.only == "calls" else 1) as nodes:
        is_met = options.only == "calls" or compare_workers(nodes, folder, options)
        print()
        is_met &= options.only == "steps" or compare_cpu(nodes, folder, options)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
