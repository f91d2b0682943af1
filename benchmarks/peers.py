"""Other tools that do the same job. Each is installed on first use into an environment of its own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tools import CLIENTS, Promptfoo, Tool

NAMES = ("openai", "litellm", "curator", "promptfoo")
_PACKAGES = {
    "openai": "openai[aiohttp]==3.80.0",
    "litellm": "litellm==1.117.1",
    "litellm-proxy": "litellm[proxy]==1.108.36",
    "curator": "bespokelabs-curator==0.1.31",
    "promptfoo": "promptfoo@0.126.0",
}
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "PROMPTFOO_DISABLE_TELEMETRY": "1",
    "PROMPTFOO_DISABLE_UPDATE": "1",
    "TELEMETRY_ENABLED": "false",
}


def quiet_env(server_url: str) -> dict[str, str]:
    # With the instant server as its proxy, a peer that reports home in spite of its settings gets a 404.
    return _NO_TELEMETRY | {"HTTPS_PROXY": server_url, "NO_PROXY": "127.0.0.1"}


def litellm_proxy() -> Path:
    return _installed("litellm-proxy", _install_with_pip) / "bin" / "litellm"


def peer(name: str, server_url: str) -> Tool:
    env = quiet_env(server_url)
    if name == "promptfoo":
        programs = _installed(name, _install_with_npm) / "bin"
        return Promptfoo(name, [programs / "node", programs / "promptfoo"], env, streams=False)
    install = _install_on_old_python if name == "curator" else _install_with_pip
    command = [_installed(name, install) / "bin" / "python", CLIENTS / f"on_{name}.py"]
    if name == "curator":
        return Tool(name, command, env, streams=False, probes=1)  # It sends one to learn the rate limits.
    return Tool(name, command, env, streams=name != "litellm")  # Its streamed job takes several minutes.


def _installed(name: str, install: Callable[[Path, str], None]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "forge" / "peers" / name
    package = _PACKAGES[name]
    receipt = folder / "installed"
    if not receipt.exists() or receipt.read_text() != package:
        print(f"Installing {package} into {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        install(folder, package)
        receipt.write_text(package)
    return folder


def _install_with_pip(folder: Path, package: str) -> None:
    _call(sys.executable, "-m", "venv", folder)
    _call(folder / "bin" / "pip", "install", "--quiet", package, "msgspec", "uvloop")


def _install_on_old_python(folder: Path, package: str) -> None:
    """Curator pins a pandas that has no build for a later one."""
    _from_conda_forge(folder, "python=3.12", "pip")
    _call(folder / "bin" / "pip", "install", "--quiet", package, "msgspec", "uvloop")


def _from_conda_forge(folder: Path, *packages: str) -> None:
    if not shutil.which("micromamba"):
        raise SystemExit(
            f"{folder.name} needs micromamba on PATH, to install {packages[0]} from conda-forge."
        )
    channel = ["--override-channels", "--channel", "conda-forge"]
    _call("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, *packages)


def _install_with_npm(folder: Path, package: str) -> None:
    _from_conda_forge(folder, "nodejs>=22.22")
    # Without install scripts, no package downloads a browser or a model.
    npm = ["npm", "install", "--global", "--prefix", folder, "--ignore-scripts", "--loglevel=error", package]
    _call("micromamba", "run", "--prefix", folder, *npm)


def _call(*command: str | Path) -> None:
    if subprocess.call(command, stdout=sys.stderr):
        raise SystemExit(f"This failed: {' '.join(map(str, command))}")
