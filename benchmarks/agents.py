"""Counts the short tasks that `uses: agent` gets right on an embedded model. It needs the `local` extra."""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from table import markdown

import forge

TASKS = Path(__file__).parent / "agent_tasks"


def pipeline(teams: dict[str, Any], model: str, review: bool) -> dict[str, Any]:
    options = {"goal": "{{ goal }}", "max_steps": 3} | ({} if review else {"review": False})
    return {
        "plugins": [str(TASKS / "tools.py")],
        "endpoints": {"local": {"runtime": {"model": model, "slots": 2, "ctx_size": 4096}}},
        "input": [task | {"team": name} for name, team in teams.items() for task in team["tasks"]],
        "defaults": {"temperature": 0, "max_tokens": 600},
        "steps": {
            name: {
                "uses": "agent",
                "when": f"team == '{name}'",
                "with": options | {"specialists": team["specialists"]},
            }
            for name, team in teams.items()
        },
    }


def outcome(row: dict[str, Any]) -> str:
    if (value := row[row["team"]]) is None:
        return "failed"
    found = (
        re.search(rf"(?<!\d){re.escape(each)}(?!\d|\.\d*[1-9])", value["answer"]) for each in row["expected"]
    )
    return "right" if all(found) else "wrong"


def main() -> None:
    teams = yaml.safe_load((TASKS / "teams.yaml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teams", nargs="*", choices=list(teams), help="default: all")
    parser.add_argument("--model", default="hf:ibm-granite/granite-4.0-350m")
    parser.add_argument("--no-review", action="store_true")
    options = parser.parse_args()
    teams = {name: teams[name] for name in options.teams or teams}
    counts: dict[str, Counter[str]] = {name: Counter() for name in teams}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        path.write_text(json.dumps(pipeline(teams, options.model, not options.no_review)))
        result = forge.run(path)
        for row in result:
            counts[row["team"]][outcome(row)] += 1
            said = (row[row["team"]] or {}).get("answer") or row["_forge"]["error"]
            print(f"{outcome(row)}: {row['goal']} -> {said!r}")
    rows = [
        [
            name + " (held out)" * teams[name].get("held_out", False),
            *(str(count[each]) for each in ("right", "wrong", "failed")),
        ]
        for name, count in counts.items()
    ]
    print(markdown([["Team", "Right", "Wrong", "Failed"], *rows]))
    print(f"{result.summary.calls} calls")


if __name__ == "__main__":
    main()
