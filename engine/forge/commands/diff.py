"""`forge diff`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from forge.commands.frame import FILE
from forge.commands.streams import spool_streams

if TYPE_CHECKING:
    from forge.core.formats import Row
    from forge.core.summary import Comparison, Flip


@click.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@click.option("--key", "keys", multiple=True, metavar="COLUMN", help="Match rows on this; may be repeated.")
@click.option("--max-drop", type=click.FloatRange(0, 1), default=0, help="How far a check's rate may fall.")
def diff(old: Path, new: Path, keys: tuple[str, ...], max_drop: float) -> None:
    """Compare the checks in two runs' JSONL output."""
    from forge.core.text import one_line
    from forge.results.gates import baseline_gate
    from forge.results.text import flip_of, in_combination, overlap_of
    from forge.runs import baseline

    def show(row: Row, check: str, _: Comparison, flip: Flip) -> None:
        click.echo(flip_of(flip, f" {one_line(check)}{in_combination(row['_forge']['matrix'])}"))

    spool_streams()
    overlap, comparisons = baseline.diff(old, new, list(keys), max_drop, show)
    click.echo(overlap_of(overlap))
    held = True
    for matrix, by_check in comparisons:
        for name, comparison in by_check.items():
            gate = baseline_gate(name, comparison)
            click.echo(f"{gate.verdict} {gate.name}{in_combination(matrix)}: {gate.figures}")
            held &= gate.held
    raise click.exceptions.Exit(0 if held else 1)
