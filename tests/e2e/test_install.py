"""forge works as it is installed, and not only from a checkout."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import forge

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
EXTRAS = SETTINGS["project"]["optional-dependencies"]
PACKAGES = [ROOT / each for each in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]


def names(requirements):
    return {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in requirements}


def imported(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_every_import_is_declared():
    optional = [each for extra in EXTRAS.keys() - {"dev"} for each in EXTRAS[extra]]
    declared = names([*SETTINGS["project"]["dependencies"], *optional, "pytest"])  # Its fixtures need pytest.
    modules = {name for package in PACKAGES for file in package.rglob("*.py") for name in imported(file)}
    modules -= {*sys.stdlib_module_names, *(package.name for package in PACKAGES)}
    owners = packages_distributions()
    assert "aiohttp" in modules
    assert {module for module in modules if not declared & names(owners.get(module, [module]))} == set()


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
@pytest.mark.parametrize("has_pip", [True, False])
def test_a_missing_extra_names_its_libraries_and_this_python(extra, has_pip, monkeypatch):
    python = "/my tools/python"
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr("forge.core.errors.find_spec", lambda _: has_pip)
    words = shlex.split(forge.missing_extra(extra, "It").problems[0].hint.partition(": ")[2])
    installer = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", python]
    assert words[: len(installer)] == installer
    assert names(words[len(installer) :]) == names(EXTRAS[extra])


def test_pipes_carry_utf8_under_a_windows_code_page(fake_server, pipeline, spawn_forge):
    server = fake_server()
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    chat = spawn_forge("chat", pipeline("", server), stdin=subprocess.PIPE, encoding="utf-8", env=env)
    out, err = chat.communicate("héllo 中 🎉\n", timeout=60)
    assert (chat.returncode, out.strip()) == (0, "héllo 中 🎉"), err
    assert server.calls[0].prompt == "héllo 中 🎉"


@pytest.mark.real
def test_the_wheel_holds_every_file_and_runs_a_starter(fake_server, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    files = {
        file.relative_to(package.parent)
        for package in PACKAGES
        for file in package.rglob("*.*")
        if "__pycache__" not in file.parts
    }
    assert {file.suffix for file in files} >= {".json", ".html", ".css", ".js", ".yaml", ".csv", ".typed"}
    assert [file for file in files if not (site / file).is_file()] == []

    server = fake_server({"label": "positive"})
    env = os.environ | {"PYTHONPATH": str(site)}
    for args in (
        ["init", "--url", server.url, "--model", "fake"],
        ["run", "pipeline.yaml", "--report", "r.html"],
    ):
        subprocess.run([sys.executable, "-m", "forge", *args], cwd=tmp_path, env=env, check=True)
    assert site.as_uri() in (tmp_path / "pipeline.yaml").read_text("utf-8")
    assert "kettle" in (tmp_path / "r.html").read_text("utf-8")
