"""An endpoint's key from a program."""

import json
import sys

import psutil
import pytest

from forge.testing import Failure

KEY = "tok-4fQ9zLm27XbR81-{}"
COMMAND = [sys.executable, "-S", "key.py"]
ROWS = f"input: {json.dumps([{'n': n} for n in range(12)])}\nsteps: {{a: {{prompt: 'Row {{{{ n }}}}'}}}}"
ONE = "steps: {a: {prompt: Hi}}"


@pytest.fixture
def runs(write):
    """The program gives a new key each time. This counts its runs."""
    write("key.py", f"log = open('runs', 'a'); log.write('x'); print({KEY!r}.format(log.tell()))")
    log = write("runs", "")
    return lambda: len(log.read_text())


@pytest.mark.parametrize("kind", ["generic", "ollama", "anthropic"])
def test_one_run_serves_every_call(run, fake_server, runs, kind):
    server = fake_server(kind=kind, api_key=KEY.format(1))
    result = run(ROWS, server, api_key_command=COMMAND)
    assert (result.exit_code, len(server.calls), runs()) == (0, 12, 1)


def test_each_expiry_runs_it_once_and_costs_no_retry(run, fake_server, runs):
    answered = []

    def script(call):
        answered.append(call)
        server.api_key = KEY.format(1 + len(answered) // 5)
        return "Yes"

    server = fake_server(script, api_key=KEY.format(1))
    result = run(ROWS, server, api_key_command=COMMAND, retries=0, max_concurrent=3)
    assert (result.exit_code, len(answered), runs()) == (0, 12, 3), result.stderr


def test_a_key_that_is_refused_twice_stops_the_run(run, fake_server, runs):
    result = run(ROWS, fake_server(api_key="another"), api_key_command=COMMAND)
    assert (result.exit_code, runs()) == (3, 2)
    assert "Incorrect API key provided: ***" in result.stderr


def test_a_batch_outlives_its_key(run, fake_server, runs):
    server = fake_server(kind="openai", api_key=KEY.format(1))
    server.on_batch = lambda _: setattr(server, "api_key", KEY.format(2))
    result = run(ROWS, server, "--batch", api_key_command=COMMAND)
    assert (result.exit_code, len(server.batches), runs()) == (0, 1, 2)


def test_an_app_gets_the_key_and_the_arguments_meet_no_shell(run, fake_server):
    server = fake_server(api_key="$HOME;`id`", routes={"GET /ping": {"ok": True}})
    echo = [sys.executable, "-S", "-c", "import sys; print(sys.argv[1])", server.api_key]
    app = json.dumps({"api": "http", "url": server.url, "api_key_command": echo})
    step = "{uses: http, with: {endpoint: app, method: GET, path: /ping}}"
    result = run(f"endpoints: {{app: {app}}}\nsteps: {{a: {step}}}")
    assert [row["a"] for row in result.rows] == [{"ok": True}], result.stderr


def test_the_key_is_in_nothing_that_forge_writes(run, fake_server, runs, tmp_path):
    def script(call):
        said = f"You sent {call.headers['Authorization']}"
        return Failure(400, said) if call.number % 2 else said

    result = run(ROWS, fake_server(script), api_key_command=COMMAND)
    assert "You sent Bearer ***" in [row["a"] for row in result.rows]
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.format(1) not in result.stdout + result.stderr + files.decode(errors="replace")


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (
            f"print('hunter'); raise SystemExit('Please sign in. {KEY} hunter')",
            "with 1: Please sign in. *** ***",
        ),
        ("raise SystemExit('Bad password: hunter')", "exited with 1: Bad password: ***"),
        ("pass", "printed nothing"),
        ("print('Your key is hunter')", "must print the key alone"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(run, fake_server, write, program, cause):
    write("key.py", program)
    server = fake_server()
    result = run(ROWS, server, api_key_command=COMMAND)
    assert (result.exit_code, server.requests) == (3, [])
    assert cause in result.stderr
    assert "hunter" not in result.stderr


def test_a_missing_program_is_named(run, run_forge, fake_server):
    result = run(ONE, fake_server(), api_key_command=["./no-such-program"])
    for each in result, run_forge("doctor", "pipeline.yaml"):
        assert "(./no-such-program) could not be started" in each.stdout + each.stderr


def test_a_program_that_hangs_is_ended(run, fake_server, write, tmp_path):
    write("key.py", "import os, time; print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(60)")
    result = run(ONE, fake_server(), api_key_command=COMMAND, timeout=1.5)
    assert "did not finish in 1.5 s" in result.stderr
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_it_is_not_run_when_no_server_is_asked(run, run_forge, fake_server, runs):
    server = fake_server()
    first = run(ONE, server, api_key_command=COMMAND)
    assert run_forge("run", "pipeline.yaml").stdout == first.stdout
    assert runs() == 1


@pytest.mark.parametrize(
    "keys",
    [
        {"api_key_command": "echo hi"},
        {"api_key_command": []},
        {"api_key_command": ["a"], "api_key_env": "PATH"},
    ],
)
def test_a_bad_setting_is_refused(run, fake_server, keys):
    result = run(ONE, fake_server(), **keys)
    assert (result.exit_code, "api_key_command" in result.stderr) == (2, True)
