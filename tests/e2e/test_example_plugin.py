"""The example plugin works as a package of its own, and the tutorial shows it as it is."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/forge-redact"
SOURCE = (EXAMPLE / "forge_redact.py").read_text()
TUTORIAL = (ROOT / "docs/how-to/write-a-plugin.md").read_text()


@pytest.fixture
def site(write, tmp_path, monkeypatch):
    """The example as an installer lays it out, in a folder of the test's own."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    points = "\n".join(f"{name} = {place}" for name, place in project["entry-points"]["forge"].items())
    write("site/forge_redact.dist-info/METADATA", "Name: {name}\nVersion: {version}\n".format(**project))
    write("site/forge_redact.dist-info/entry_points.txt", f"[forge]\n{points}\n")
    write("site/forge_redact.py", SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield tmp_path / "site"
    sys.modules.pop("forge_redact", None)


def test_its_own_tests_pass(site, tmp_path):
    copy = shutil.copytree(EXAMPLE, tmp_path / "copy", ignore=shutil.ignore_patterns("forge_redact.py"))
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'runs'}"]
    env = os.environ | {"PYTHONPATH": str(site)}
    result = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_it_is_listed(site, run_forge):
    assert "  redact (forge-redact 0.1.0): no-addresses\n" in run_forge("plugins").stdout


def test_it_imports_only_the_public_api():
    imported = set(re.findall(r"^\s*(?:from|import) ([\w.]+)", SOURCE, re.M))
    assert {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names} == {"forge"}


def test_the_tutorial_quotes_it():
    lesson = TUTORIAL.split("## Tutorial")[1].split("\n## ")[0]
    quotes = re.findall(r"```python\n(.*?)```", lesson, re.S)
    assert quotes
    assert [quote for quote in quotes if quote not in SOURCE] == []


def test_the_tutorials_pipeline_runs(site, fake_server, write, run_forge):
    server = fake_server()
    text = re.search(r"```yaml\n(.*?)```", TUTORIAL, re.S)[1]
    write("pipeline.yaml", text.replace("http://localhost:11434", server.url).replace("llama3.2", "fake"))
    write("tickets.jsonl", [{"text": "I am sales@example.com"}])
    assert run_forge("run", "pipeline.yaml").rows[0]["summary"] == "Summarise: I am [email]"
