"""With no `--parallel`, llama-server has four slots that share one window, and each claims all of it."""

import pytest

pytestmark = pytest.mark.real

WORDS = "cat", "dog", "bird", "fish", "tree", "road"
PIPELINE = """
input: in.jsonl
steps:
  say: {prompt: '{{ text }}', max_tokens: 8, temperature: 0, allow_truncated: true}
"""


def test_prompts_that_fit_only_one_at_a_time_are_all_answered(
    run, write, llama_program, gguf, new_server, wait_until
):
    server = new_server("llama-server")
    server.start(
        *(llama_program, "--model", gguf, "--alias", server.model, "--host", "127.0.0.1"),
        *("--port", server.port, "--ctx-size", 2048, "--threads", 1),
    )
    wait_until(lambda: server.answers("/health"), 180)
    stories = [f"The {word} was there on the day that we came home. " * 100 for word in WORDS]
    write("in.jsonl", [{"text": f"{story}\n\nWhat is the capital of France?"} for story in stories])
    result = run(PIPELINE, server, model=server.model)
    assert "Context size has been exceeded" in server.log.read_text(errors="replace")
    assert [row["_forge"]["status"] for row in result.rows] == ["ok"] * 6, result.stderr
