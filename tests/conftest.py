import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from functools import partial

import pytest
from filelock import FileLock
from msgspec.structs import replace

from forge.call.service import ModelService

pytest_plugins = ["forge.testing.fixtures", "runtime_fakes", "managed_models"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and not os.environ.get("FORGE_TEST_REAL"):
        pytest.skip(f"{item.name} needs the real model: set FORGE_TEST_REAL=1")
    if item.get_closest_marker("ray") and sys.version_info >= (3, 15):
        pytest.skip(f"{item.name} needs Ray, which needs Python 3.14")


@pytest.fixture(autouse=True)
def _real_tests_take_turns(request, tmp_path_factory):
    """A real server uses every core, so two at once starve each other."""
    if request.node.get_closest_marker("real"):
        lock = FileLock(tmp_path_factory.getbasetemp().parent / "real.lock")
        lock.acquire()
        request.addfinalizer(lock.release)


@pytest.fixture
def timings(monkeypatch):
    """Change the waits of the calls that this process makes. The keywords are the fields of `Timings`."""
    return lambda **seconds: monkeypatch.setattr(
        ModelService, "timings", replace(ModelService.timings, **seconds)
    )


@pytest.fixture
def write(tmp_path):
    """Write a file in the test's folder. A list becomes JSONL."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write


@pytest.fixture
def pipeline(write):
    """Write pipeline.yaml; with a server, its one endpoint `main` is that server plus `endpoint`."""

    def pipeline(text, server=None, **endpoint):
        text = textwrap.dedent(text).lstrip("\n")
        if server is not None:
            text = (
                f"endpoints: {json.dumps({'main': {'url': server.url, 'model': 'fake', **endpoint}})}\n{text}"
            )
        return write("pipeline.yaml", text)

    return pipeline


@pytest.fixture
def run(pipeline, run_forge):
    """Write pipeline.yaml as the `pipeline` fixture does, and run it with `args`."""

    def run(text, server=None, *args, **endpoint):
        pipeline(text, server, **endpoint)
        return run_forge("run", "pipeline.yaml", *args)

    return run


@pytest.fixture
def spawn_forge(tmp_path):
    """Start forge as a process of its own, for tests that signal it or limit it."""
    processes = []

    def spawn(*args, **options):
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "cwd": tmp_path,
        } | options
        processes.append(subprocess.Popen([sys.executable, "-m", "forge", *map(str, args)], **options))
        return processes[-1]

    yield spawn
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def wait_until():
    def wait_until(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.005)

    return wait_until


@pytest.fixture
def browser_page(request):
    """A Playwright page in the system's Chromium. A script error or a CSP breach fails the test.

    Playwright holds this thread's event loop, so start forge with `spawn_forge`, not `run`.
    """
    if not (chromium := shutil.which("chromium")):
        pytest.skip(f"{request.node.name} needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    errors = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.errors = errors
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
    assert not errors


@pytest.fixture
def listening(spawn_forge, tmp_path, wait_until):
    """Start a command on a free port. Gives its process, with `url` and the path of its `log`."""
    numbers = itertools.count()

    def listening(command, *args, env=None):
        log = tmp_path / f"serve-{next(numbers)}.log"
        with log.open("w") as file:
            env = os.environ | (env or {})
            process = spawn_forge(command, "--port", 0, *args, stdout=file, stderr=file, env=env)
        ready = re.compile(r"(?:Serving|Viewing) on (http://[^\s/]+)(?:/\?key=(\w+)#/runs/?(\S*))?\s")
        wait_until(lambda: ready.search(log.read_text()) or process.poll() is not None)
        found = ready.search(log.read_text())
        assert found, log.read_text()
        process.url, process.key, process.run, process.log = *found.groups(), log
        return process

    return listening


@pytest.fixture
def view(listening):
    """Start `forge view ARGS`. It has a `key`, and its `run` is the id of the one that it opens."""
    return partial(listening, "view")


@pytest.fixture
def serve(listening):
    """Start `forge serve ARGS`."""
    return partial(listening, "serve")
