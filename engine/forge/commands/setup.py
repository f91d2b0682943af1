"""`forge init`, `forge doctor` and `forge plugins`: the commands that start a project and check its setup."""

import json
import os
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from forge.commands.frame import FILE, aligned, export_dotenv, log_option, registry_option
from forge.core.errors import Problem, UsageError, missing_extra
from forge.core.loop import run_loop

if TYPE_CHECKING:
    from collections.abc import Callable

    from forge.commands.checkup import Finding

_STARTER = Path(__file__).with_name("starter")
_EMBEDDED = """\
  # A small model (700 MB) that forge downloads and runs itself. For harder work, use a line such as:
  #   local: {url: "http://localhost:11434", model: "qwen3:8b"}
  #   local: {url: "https://api.openai.com/v1", model: gpt-6-luna, api_key_env: OPENAI_API_KEY}
  local: {runtime: {model: "hf:ibm-granite/granite-4.0-350m"}}"""
_MOST_OTHER_MODELS = 20


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--url", envvar="LLM_BASE_URL", help="A model server. Default: a small embedded model.")
@click.option("--model", envvar="LLM_MODEL", help="The model to ask at --url.")
def init(folder: Path, url: str | None, model: str | None) -> None:
    """Write a starter pipeline and its input."""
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


@click.command()
@click.argument("pipeline", type=FILE, required=False, callback=export_dotenv)
@registry_option
@log_option
def doctor(pipeline: Path | None, registry: Path | None) -> None:
    """Show each endpoint's health and models, and what to fix. Calls no model."""
    from forge.commands.checkup import check_up
    from forge.core.text import counted, one_line
    from forge.pipeline.config import read_config

    config = read_config(pipeline, registry)

    def shown(text: str) -> str:
        return one_line(config.settings.scrub(text), 600)

    findings, fixes = run_loop(check_up(config))
    if config.endpoints_from:
        click.echo(shown(f"Using the endpoints of {config.endpoints_from}") + "\n")
    for finding in findings:
        click.echo(shown(f"{finding.endpoint.id}: {finding.address}"))
        click.echo("".join(f"  {line}\n" for line in _details(finding, shown)))
    for fix in fixes:
        click.echo(f"fix: {shown(fix)}")
    count = len(fixes) + sum(len(finding.fixes) for finding in findings)
    click.echo(f"{counted(count, 'thing')} to fix." if count else "All is well.")
    raise click.exceptions.Exit(3 if count else 0)


def _details(finding: Finding, shown: Callable[[str], str]) -> Iterator[str]:
    server = finding.server
    kind = f"; {server.kind}, {finding.endpoint.api or server.api} dialect" if server else ""
    yield shown(finding.health + kind)
    listed = (server and server.models) or ()
    used = [model for model in listed if model.id in finding.used]
    others = sorted((model for model in listed if model not in used), key=lambda model: not model.loaded)
    table = [
        [
            shown(model.id),
            _yes_no(model.loaded),
            *(f"{size:,}" if size else "-" for size in (model.window, model.max_window, model.slots)),
            _yes_no(model.vision),
        ]
        for model in (*used, *others[:_MOST_OTHER_MODELS])
    ]
    if table:
        table.insert(0, ["model", "loaded", "window", "max window", "slots", "vision"])
        yield from aligned(table)
    if len(others) > _MOST_OTHER_MODELS:
        yield f"and {len(others) - _MOST_OTHER_MODELS:,} more"
    for fix in finding.fixes:
        yield f"fix: {shown(fix)}"


def _yes_no(fact: bool | None) -> str:
    return "-" if fact is None else "yes" if fact else "no"


@click.command()
@click.argument("pipeline", type=FILE, required=False)
@log_option
def plugins(pipeline: Path | None) -> None:
    """List what installed plugins, and a pipeline's own, offer."""
    from forge.core.text import one_line
    from forge.pipeline.config import read_config
    from forge.plugins import KINDS

    config = read_config(pipeline, needs_endpoints=False)
    found = config.plugins
    for kind in KINDS:
        offers = found.everything(kind)
        click.echo(kind if offers else f"{kind}: none")
        for plugin, theirs in groupby(offers, lambda offer: offer.plugin):
            names = ", ".join(offer.name for offer in theirs)
            click.echo("  " + one_line(f"{plugin} ({found.origin(plugin)}): {names}", 2000))
    if found.broken:
        click.echo("broken")
    for plugin, cause in found.broken.items():
        click.echo("  " + one_line(config.settings.scrub(f"{plugin} ({found.origin(plugin)}): {cause}")))
