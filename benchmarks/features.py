"""Times each feature through the command, the Python API and the gateway, beside the floor."""

import argparse
import json
import sys
from math import ceil
from pathlib import Path

import gateway
from bench import Bench, empty_folder, serving, time_process
from replies import MODEL
from table import markdown
from tools import CLIENTS, IN_FLIGHT, Forge
from workloads import WORKLOADS, Workload

import forge

SERVER = Path(__file__).with_name("server.py")
FORGE = Forge().program[0]
SMALL, STORED, REQUESTS, TASKS = 10, 50_000, 2000, 500
THROUGH_API = "import forge, sys; sys.exit(forge.run('pipeline.yaml').exit_code)"
ROUTES = {
    "chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "stream": True},
    "messages": lambda text: {
        "messages": [{"role": "user", "content": text}],
        "stream": True,
        "max_tokens": 99,
    },
    "responses": lambda text: {"input": text, "stream": True},
    "embeddings": lambda text: {"input": [text], "encoding_format": "base64"},
}


def _endpoint(url: str) -> dict[str, object]:
    return {"url": url, "model": MODEL, "max_concurrent": IN_FLIGHT}


def lay_out(work: Workload, rows: int, url: str, folder: Path) -> None:
    plain = folder / "rows.jsonl"
    plain.write_text("".join(json.dumps(work.row(n)) + "\n" for n in range(rows)))
    source = plain.with_suffix(f".{work.format}")
    is_read_only = work.format in ("json", "yaml")
    if work.format == "json":
        source.write_text(json.dumps([work.row(n) for n in range(rows)], indent=2))
    elif work.format == "yaml":
        source.write_text(
            "".join("- id: '{id}'\n  text: {text}\n".format(**work.row(n)) for n in range(rows))
        )
    elif source != plain:
        convert = {"input": plain.name, "steps": {"none": {"value": 0}}, "exports": {source.name: {}}}
        convert["exports"][source.name] = {"columns": {"id": "id", "text": "text"}}
        (folder / "convert.yaml").write_text(json.dumps(convert))
        forge.run(folder / "convert.yaml")
    endpoint = _endpoint(url) | work.endpoint
    endpoint = {key: value for key, value in endpoint.items() if value is not None}
    files = {"input": source.name, "output": f"out.{'jsonl' if is_read_only else work.format}"}
    (folder / "pipeline.yaml").write_text(json.dumps({"endpoints": {"a": endpoint}} | files | work.pipeline))


def time_workload(work: Workload, rows: int, url: str) -> list[str]:
    """Seconds for the floor, the command and the API, each making the same number of streamed calls."""
    seconds = []
    with empty_folder() as folder:
        bench, calls = Bench(url, folder), rows * work.calls_per_row
        lay_out(work, rows, url, folder)
        seconds.append(time_floor(work, url, folder))
        for number, command in enumerate(
            [[FORGE, "run", "pipeline.yaml"], [sys.executable, "-c", THROUGH_API]]
        ):
            with bench.making_calls(calls, work.title):
                seconds.append(time_process(command, folder, {"FORGE_STORE": f"store{number}"}).seconds)
    return beside_floor(*seconds)


def time_floor(work: Workload, url: str, folder: Path) -> float:
    (folder / "calls.jsonl").write_text((folder / "rows.jsonl").read_text() * max(1, work.calls_per_row))
    floor = [sys.executable, CLIENTS / "floor.py", f"{url}/v1", "calls.jsonl", "floor.jsonl", "--stream"]
    return time_process(floor, folder, {}).seconds


def beside_floor(floor: float, *others: float) -> list[str]:
    return [f"{floor:.2f} s", *(f"{each:.2f} s ({each / floor:.1f}x)" for each in others)]


def time_posts(url: str, key: str, folder: Path) -> float:
    return time_process(
        [sys.executable, CLIENTS / "post_rows.py", url, "rows.jsonl", key], folder, {}
    ).seconds


def time_task(work: Workload, requests: int, url: str) -> list[str]:
    """Seconds for the floor, and for posting each row to a gateway that has the pipeline as a task."""
    cells = []
    with empty_folder() as folder:

        def serve(upstream: str, file: Path, port: int) -> list[str | Path]:
            task = json.loads((folder / "pipeline.yaml").read_text())
            file.write_text(json.dumps({"endpoints": {"a": _endpoint(upstream)}}))
            if not work.endpoint:
                del task["endpoints"]
            del task["input"], task["output"]
            (file.parent / "tasks").mkdir()
            (file.parent / "tasks/job.yaml").write_text(json.dumps(task))
            return [FORGE, "serve", file, "--port", str(port)]

        lay_out(work, SMALL, url, folder)
        with gateway.running(serve, url) as served:
            for rows in (requests, SMALL):
                lay_out(work, rows, url, folder)
                with Bench(url, folder).making_calls(rows * work.calls_per_row, work.title):
                    seconds = time_posts(f"{served.url}/v1/tasks/job", served.key, folder)
                cells += beside_floor(time_floor(work, url, folder), seconds)
    return cells


def time_routes(requests: int, url: str) -> list[list[str]]:
    """Seconds for the same requests, straight to the server and through the gateway."""
    lines = []
    with empty_folder() as folder, gateway.running(gateway.forge, url) as served:
        for route, body in ROUTES.items():
            lines.append([f"/v1/{route}", f"{requests:,}"])
            for count in (requests, SMALL):
                texts = (Workload("").row(n)["text"] for n in range(count))
                bodies = (json.dumps({"model": MODEL} | body(text)) + "\n" for text in texts)
                (folder / "rows.jsonl").write_text("".join(bodies))
                times = (time_posts(f"{base}/v1/{route}", served.key, folder) for base in (url, served.url))
                lines[-1] += beside_floor(*times)
    return lines


def time_offline_work(rows: int, url: str) -> dict[str, float]:
    """What needs no server, once every reply is stored."""
    run = [FORGE, "run", "pipeline.yaml"]
    commands = {
        "run, all stored": run,
        "with --report": [*run, "--report", "report.html"],
        "with --junit and --summary": [*run, "--junit", "junit.xml", "--summary", "summary.json"],
        "with --baseline": [*run, "-o", "new.jsonl", "--baseline", "out.jsonl"],
        "diff": [FORGE, "diff", "out.jsonl", "new.jsonl"],
        "plan": [FORGE, "plan", "pipeline.yaml"],
    }
    keys = {"checks": {"short": "answer | length < 999"}, "models": {MODEL: {"revision": "1"}}}
    with empty_folder() as folder:
        lay_out(Workload("", Workload("").pipeline | keys), rows, url, folder)
        time_process(run, folder, {})
        with Bench(url, folder).making_calls(0, "stored work"):
            return {title: time_process(command, folder, {}).seconds for title, command in commands.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words from the titles to time, or 'routes' or 'stored'")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each large job")
    options = parser.parse_args()
    only = options.only
    stored, requests, tasks = (ceil(size * options.scale) for size in (STORED, REQUESTS, TASKS))
    lines = [
        ["Work", "Rows", "Floor", "Command", "Python API", f"{SMALL} rows: floor", "Command", "Python API"]
    ]
    served = [["Gateway", "Requests", "Floor", "forge", f"{SMALL} requests: floor", "forge"]]
    for work in WORKLOADS:
        if not only or any(word in work.title for word in only):
            large = ceil(work.rows * options.scale)
            with serving(SERVER, work.server_args) as url:
                times = [cell for rows in (large, SMALL) for cell in time_workload(work, rows, url)]
                if work.as_task:
                    served.append([f"Task: {work.title}", f"{tasks:,}", *time_task(work, tasks, url)])
            lines.append([work.title, f"{large:,}", *times])
    if not only or "routes" in only:
        with serving(SERVER, ()) as url:
            served += time_routes(requests, url)
    print("\n\n".join(markdown(table) for table in (lines, served) if table[1:]))
    if not only or "stored" in only:
        with serving(SERVER, ()) as url:
            small, large = time_offline_work(SMALL, url), time_offline_work(stored, url)
        lines = [[title, f"{small[title]:.2f} s", f"{large[title]:.2f} s"] for title in small]
        print(f"\n{markdown([['Work', f'{SMALL} rows', f'{stored:,} rows'], *lines])}")


if __name__ == "__main__":
    main()
