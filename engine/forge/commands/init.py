"""`forge init`."""

import json
from importlib.util import find_spec
from pathlib import Path

import click

from forge.core.errors import Problem, UsageError, missing_extra

_STARTER = Path(__file__).with_name("starter")
_EMBEDDED = """\
  # A small model (700 MB) that forge downloads and runs itself. For harder work, use a line such as:
  #   local: {url: "http://localhost:11434", model: "qwen3:8b"}
  #   local: {url: "https://api.openai.com/v1", model: gpt-6-luna, api_key_env: OPENAI_API_KEY}
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}"""


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--url", envvar="LLM_BASE_URL", help="A model server. Default: a small embedded model.")
@click.option("--model", envvar="LLM_MODEL", help="The model to ask at --url.")
def init(folder: Path, url: str | None, model: str | None) -> None:
    """Write a starter pipeline and its input."""
    import os

    import forge_schemas

    if bool(url) != bool(model):
        raise click.UsageError("--url and --model go together")
    key = ", api_key_env: LLM_API_KEY" if os.environ.get("LLM_API_KEY") else ""
    endpoints = f"  main: {{url: {json.dumps(url)}, model: {json.dumps(model)}{key}}}" if url else _EMBEDDED
    files = {source.name: source.read_text("utf-8") for source in sorted(_STARTER.iterdir())}
    pipeline = files["pipeline.yaml"].replace("@SCHEMA@", forge_schemas.path("pipeline").as_uri())
    files["pipeline.yaml"] = pipeline.replace("@ENDPOINTS@", endpoints)
    if taken := [name for name in files if (folder / name).exists()]:
        raise UsageError(Problem(f"{folder / taken[0]} already exists", hint="Name an empty folder."))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    click.echo(f"Wrote {' and '.join(files)}. Next: forge run {folder / 'pipeline.yaml'}")
    if not url and find_spec("gguf") is None:
        click.echo(missing_extra("local", "The embedded model"))
