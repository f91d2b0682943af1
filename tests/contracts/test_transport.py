"""What a run may expect of any Transport: the same rows, retries, store and events, live or by batch."""

import json

import pytest

from forge.testing import Answer, Failure, Usage

ASK = "input: [{n: 1}, {n: 2}]\nsteps: {s: {prompt: 'Row {{ n }}'}}\n"
OBSERVER = """
import forge, msgspec

def note(event):
    if event.type == "attempt-completed":
        with open("events", "ab") as file:
            file.write(msgspec.json.encode(event) + b"\\n")
        raise OSError("an observer's fault costs nothing")

@forge.hookimpl
def forge_observers():
    return {"note": lambda: note}
"""


@pytest.fixture(params=[(), ("--batch",)], ids=["live", "batch"])
def flags(request):
    return request.param


@pytest.fixture
def send(run, fake_server, flags, timings):
    """Run twice. Give the first run's rows and the server, which the second run must leave alone."""
    timings(first_backoff=0.01)

    def send(script, text=ASK, *, rerun=True, **endpoint):
        server = fake_server(script, kind="openai")
        result = run(text, server, *flags, **endpoint)
        assert bool(server.batches) == bool(flags)
        if rerun:
            calls = len(server.calls)
            assert (run(text, server, *flags, **endpoint).stdout, len(server.calls)) == (result.stdout, calls)
        return result.rows, server

    return send


def test_each_row_gets_its_own_answer(send):
    rows, server = send(lambda call: f"<think>Hm</think>To {call.prompt}")
    assert ([row["s"] for row in rows], len(server.calls)) == (["To Row 1", "To Row 2"], 2)


@pytest.mark.parametrize(
    ("bad", "code"), [(Failure(400), "INVALID_REQUEST"), (Answer("cut", finish_reason="length"), "TRUNCATED")]
)
def test_a_bad_reply_fails_only_its_row(send, bad, code):
    rows, server = send(lambda call: bad if call.prompt == "Row 1" else "ok", rerun=False)
    assert (rows[0]["_forge"]["error"]["code"], rows[1]["s"], len(server.calls)) == (code, "ok", 2)


def test_a_repeated_key_reaches_neither_rows_nor_store(send, monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", "sk-4fJ9x2LmQ7vB8nR3tY6wZ1cD")
    rows, _ = send("Your key is sk-4fJ9x2LmQ7vB8nR3tY6wZ1cD", api_key_env="KEY")
    assert rows[0]["s"] == "Your key is ***"
    assert b"sk-4fJ9x2LmQ7vB8nR3tY6wZ1cD" not in (tmp_path / ".forge/store.sqlite").read_bytes()


def test_observers_hear_of_each_attempt_with_its_row_and_step(send, flags, write, monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", "sk-4fJ9x2LmQ7vB8nR3tY6wZ1cD")
    write("hooks.py", OBSERVER)
    script = [Failure(500, "sk-4fJ9x2LmQ7vB8nR3tY6wZ1cD broke"), Answer("ok", usage=Usage(11, 3))]
    rows, _ = send(script, "plugins: [hooks.py]\nsteps: {s: {prompt: Hi}}", api_key_env="KEY")
    text = (tmp_path / "events").read_text()
    failed, answered = map(json.loads, text.splitlines())
    assert (rows[0]["s"], "sk-4fJ9x2LmQ7vB8nR3tY6wZ1cD" in text) == ("ok", False)
    assert [(each["row"], each["step"]) for each in (failed, answered)] == [(1, "s")] * 2
    assert (failed["data"]["error"]["code"], answered["data"]["error"]) == ("SERVER", None)
    data = answered["data"]
    assert (data["model"], data["endpoint"], data["batched"]) == ("fake", "main", bool(flags))
    assert data["usage"]["input_tokens"] == 11
