"""`forge doctor`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from forge.commands.frame import FILE, export_dotenv, log_option, registry_option
from forge.core.loop import run_loop

if TYPE_CHECKING:
    from collections.abc import Callable

    from forge.commands.checkup import Finding

_MOST_OTHER_MODELS = 20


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
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for cells in table:
            yield "  ".join(map(str.ljust, cells, widths, strict=True)).rstrip()
    if len(others) > _MOST_OTHER_MODELS:
        yield f"and {len(others) - _MOST_OTHER_MODELS:,} more"
    for fix in finding.fixes:
        yield f"fix: {shown(fix)}"


def _yes_no(fact: bool | None) -> str:
    return "-" if fact is None else "yes" if fact else "no"
