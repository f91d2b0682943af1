"""What is settled before a server starts: that it can, its command line, and the layers that fit the GPUs."""

import os
import shutil
import socket
import subprocess
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

from forge.core.chat import Purpose
from forge.core.errors import CallError, Problem, UsageError, missing_extra
from forge.core.settings import RuntimeSpec
from forge.runtime.child import python_command
from forge.runtime.header import layer_count, purpose_of, trained_window
from forge.runtime.library import LocalModel
from forge.runtime.pull import check_download
from forge.runtime.reference import hub_reference, parts_of

HOST = "127.0.0.1"
KEY_VARIABLE = "LLAMA_API_KEY"
NO_ORIGIN = "https://forge.invalid"
"""llama.cpp cannot turn CORS off, so it is given one origin that no page can have."""
PROMPT_CACHE_MIB = 2048
"""llama.cpp's own 8 GiB is too much of a laptop's memory."""
DEFAULT_WINDOW = 4096
DEFAULT_SLOTS = 4
_GPU_QUERY = ("nvidia-smi", "--query-gpu=name,memory.total,memory.free", "--format=csv,noheader,nounits")
_MIB = 2**20
_GPU_RESERVE = 1024 * _MIB
"""For the driver and compute buffers, on each GPU."""
_CONTEXT_SHARE = 0.2
"""A rough allowance for a layer's share of the context, against its weights."""


def check_runtime(spec: RuntimeSpec) -> None:
    """Raise UsageError for a malformed reference, a missing file or a missing library."""
    if hub_reference(spec.model) is None:
        _check_files(spec.model)
    else:
        check_download(spec.model)
    if not installed_server() and not find_spec("xllamacpp"):
        raise missing_extra("local", "Running a model with no llama-server on PATH")


def _check_files(model: str) -> None:
    hint = "A runtime's model is the path of a GGUF file, or hf:owner/repo[/file.gguf]."
    for part in map(Path, parts_of(model)):
        if not part.is_file():
            cause = "is a folder" if part.is_dir() else "does not exist"
            raise UsageError(Problem(f"the model file {part} {cause}", hint=hint))


class Launch(Struct, frozen=True):
    """The server's settings. They go on a command line, so the key is not among them."""

    model: str
    projector: str | None
    alias: str
    port: int
    slots: int
    total_context: int
    gpu_layers: int | None
    purpose: Purpose | None = None

    @property
    def batch(self) -> int | None:
        """A model that pools must read a whole text in one batch."""
        return self.total_context // self.slots if self.purpose else None

    def command(self) -> list[str]:
        program = installed_server()
        if program is None:
            return python_command("forge.runtime.xllama", msgspec.json.encode(self).decode())
        options = {
            "--model": self.model,
            "--mmproj": self.projector,
            "--alias": self.alias,
            "--host": HOST,
            "--port": self.port,
            "--parallel": self.slots,
            "--ctx-size": self.total_context,
            "--gpu-layers": self.gpu_layers,
            "--batch-size": self.batch,
            "--ubatch-size": self.batch,
        }
        words = [str(word) for option in options.items() if option[1] is not None for word in option]
        if self.purpose:
            words.append("--embeddings" if self.purpose == "embed" else "--reranking")
        return [program, *words, "--jinja", "--no-context-shift", "--no-webui"]


def installed_server() -> str | None:
    return shutil.which("llama-server")


def plan_launch(spec: RuntimeSpec, model: LocalModel) -> Launch:
    trained = trained_window(model.path)
    window = spec.ctx_size or min(trained or DEFAULT_WINDOW, DEFAULT_WINDOW)
    slots = spec.slots or DEFAULT_SLOTS
    return Launch(
        model=str(model.path),
        projector=str(model.projector) if model.projector else None,
        alias=spec.model_name,
        port=_free_port(),
        slots=slots,
        total_context=window * slots,
        gpu_layers=spec.gpu_layers,
        purpose=purpose_of(model.path),
    )


def server_environment(api_key: str) -> dict[str, str]:
    # The user's LLAMA_ARG_* are meant for other servers, and would change answers behind the store's back.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    # An older llama-server ignores a variable that it does not know, where it would refuse the option.
    newer = {"LLAMA_ARG_CORS_ORIGINS": NO_ORIGIN, "LLAMA_ARG_CACHE_RAM": str(PROMPT_CACHE_MIB)}
    # OpenMP's threads spin while they wait for each other, which all but stops a server on a busy machine.
    return {"GOMP_SPINCOUNT": "3000"} | inherited | newer | {KEY_VARIABLE: api_key}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class Gpu(Struct, frozen=True):
    name: str
    total_bytes: int
    free_bytes: int


def find_gpus() -> list[Gpu]:
    try:
        shown = subprocess.run(
            _GPU_QUERY, capture_output=True, encoding="utf-8", timeout=10, check=True
        ).stdout
    except OSError, subprocess.SubprocessError:
        return []
    rows = ([cell.strip() for cell in line.rsplit(",", 2)] for line in shown.splitlines())
    return [
        Gpu(row[0], int(row[1]) * _MIB, int(row[2]) * _MIB)
        for row in rows
        if len(row) == 3 and row[1].isdecimal() and row[2].isdecimal()
    ]


def suggest_layers(gpus: list[Gpu], model: LocalModel | None) -> int | None:
    """From total memory, not free: the model that this one would replace may be holding some."""
    try:
        blocks = layer_count(model.path) if gpus and model else None
    except CallError, OSError:
        return None  # Starting it will say what is wrong with the file.
    if not model or not blocks:
        return None
    layers = blocks + 1  # llama.cpp counts the output layer too.
    needed = sum(file.stat().st_size for file in model.files) * (1 + _CONTEXT_SHARE)
    room = sum(max(0, gpu.total_bytes - _GPU_RESERVE) for gpu in gpus)
    return min(layers, int(layers * room / needed))
