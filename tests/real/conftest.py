"""Real Ollama and real llama-server, each on a free loopback port, serving a very small model."""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import subprocess
import urllib.request

import psutil
import pytest

from forge.runtime.pull import ensure_model

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 4096
START_SECONDS = 180
PROGRAM_OF_FIXTURE = {"ollama": "ollama", "llama_server": "llama-server", "llama_program": "llama-server"}


def pytest_runtest_setup(item):
    for fixture, program in PROGRAM_OF_FIXTURE.items():
        if fixture in item.fixturenames and not shutil.which(program):
            is_required = os.environ.get("CI") == "true" and os.environ.get("FORGE_TEST_REAL")
            give_up = pytest.fail if is_required else pytest.skip
            give_up(f"{item.name} needs {program} on PATH")


class Server:
    model = "smol"

    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.folder = folder
        self.log = folder / "log.txt"
        self.process = None
        # Not the user's environment, whose settings are meant for the user's own servers.
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder)}

    def start(self, *command):
        with self.log.open("wb") as log:
            self.process = psutil.Popen(list(map(str, command)), env=self.env, stdout=log, stderr=log)

    def answers(self, path):
        assert self.process.poll() is None, self.log.read_text(errors="replace")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(self.url + path, timeout=10).close()
        except OSError:
            return False
        return True

    def chats(self):
        """The route of each chat request that the server itself has logged."""
        routes = r'POST\s+"?(/api/chat|/v1/chat/completions|/v1/responses|/v1/messages)["\s]'
        return re.findall(routes, self.log.read_text(errors="replace"))

    def kill(self):
        if self.process and self.process.poll() is None:
            for process in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


@pytest.fixture
def gguf():
    """The model as forge downloads and converts it."""
    return asyncio.run(ensure_model(MODEL)).path


@pytest.fixture
def granite():
    """The examples' model, which can call tools."""
    return asyncio.run(ensure_model("hf:ibm-granite/granite-4.0-350m")).path


@pytest.fixture
def new_server(request, tmp_path_factory):
    def new_server(name):
        server = Server(tmp_path_factory.mktemp(name))
        request.addfinalizer(server.kill)
        return server

    return new_server


@pytest.fixture
def llama_program():
    return shutil.which("llama-server")


@pytest.fixture
def llama_server(request, llama_program, gguf, new_server, wait_until):
    """An indirect parameter gives more of its arguments."""
    server = new_server("llama-server")
    # One thread: llama.cpp's threads spin while they wait for each other, which a busy machine punishes.
    server.start(
        *(llama_program, "--model", gguf, "--alias", server.model, "--host", "127.0.0.1"),
        *("--port", server.port, "--parallel", 2, "--ctx-size", 2 * WINDOW, "--threads", 1, "--verbosity", 4),
        *getattr(request, "param", ()),
    )
    wait_until(lambda: server.answers("/health"), START_SECONDS)
    return server


@pytest.fixture
def ollama_template():
    """Ollama does not run the Jinja template in a GGUF file. With none given, it guesses one of its own."""
    return


@pytest.fixture
def ollama(gguf, ollama_template, new_server, wait_until):
    server = new_server("ollama")
    models = server.folder / "models"
    server.env |= {
        "OLLAMA_HOST": server.url,
        "OLLAMA_MODELS": str(models),
        "OLLAMA_CONTEXT_LENGTH": str(WINDOW),
        "OLLAMA_NO_CLOUD": "1",
    }
    server.start("ollama", "serve")
    wait_until(lambda: server.answers("/api/version"), START_SECONDS)
    modelfile = server.folder / "Modelfile"
    template = f'TEMPLATE """{ollama_template}"""\n' if ollama_template else ""
    modelfile.write_text(f'FROM "{gguf}"\nPARAMETER num_thread 1\n{template}')
    create = ["ollama", "create", server.model, "--file", modelfile]
    created = subprocess.run(create, env=server.env, capture_output=True, text=True, timeout=START_SECONDS)
    assert created.returncode == 0, created.stderr
    yield server
    server.kill()
    shutil.rmtree(models)
