"""The tutorial's commands work in order, and print what it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import forge

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text("utf-8")
STEPS = re.findall(r"```sh\n(.*?)```\n\n(?:```text\n(.*?)```)?", TUTORIAL, re.S)
STARTER, WORKFLOW = re.findall(r"```yaml\n(.*?)```", TUTORIAL, re.S)

pytestmark = pytest.mark.skipif(os.name == "nt", reason="The tutorial is written for a POSIX shell.")


def answer(call):
    if "positive or negative" not in call.prompt:
        return "Thank you."
    return {"label": "negative" if re.search("broke|leaks", call.prompt) else "positive"}


def without_times_and_tokens(output):
    return re.sub(r" in [\d.]+ s|; [\d,]+ tokens in.*", "", output)


def test_the_starter_is_shown_as_it_is_written(run_forge, tmp_path):
    assert run_forge("init", "my-job").exit_code == 0
    written = (tmp_path / "my-job/pipeline.yaml").read_text("utf-8")
    assert forge.load_yaml(written, "written") == forge.load_yaml(STARTER, "shown")


def test_the_commands_print_what_is_shown(fake_server, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("FORGE_", "GITHUB_"))}

    def shell(commands, folder=tmp_path / "my-job"):
        script = f'forge() {{ "{sys.executable}" -m forge "$@"; }}\n{commands}'
        return subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)

    # Like the embedded server, Ollama identifies its weights, so a baseline run reuses their replies.
    server = fake_server(answer, kind="ollama")
    (init, _), *runs = STEPS
    started = shell(init.replace("forge init", f"forge init --url {server.url} --model fake"), tmp_path)
    assert started.returncode == 0, started.stderr

    codes = []
    for commands, shown in runs:
        result = shell(commands)
        assert shown
        assert without_times_and_tokens(shown) in without_times_and_tokens(result.stderr)
        codes.append(result.returncode)
    assert codes == [0, 0, 0, 1, 0]

    (in_ci,) = re.findall(r"- run: (forge .*)", WORKFLOW)
    assert shell(in_ci).returncode == 0
