"""What `forge run` and `forge merge` print: the rows, and then the summary."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

if TYPE_CHECKING:
    from forge.core.summary import Summary


def row_printer(stdout: TextIO, *, is_sealed: bool = False) -> Callable[[bytes], object]:
    """A terminal and a CI runner act on what they read. A shard's seal needs the very bytes."""
    from forge.core.text import printable_json

    if stdout.isatty() or (not is_sealed and not os.environ.keys().isdisjoint(("CI", "TF_BUILD"))):
        return lambda line: stdout.buffer.write(printable_json(line.decode()).encode())
    return stdout.buffer.write


def conclude(summary: Summary) -> None:
    from forge.commands.logs import log_summary
    from forge.results.summaries import summary_lines

    log_summary(summary_lines(summary), summary)
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        _append_markdown(summary, Path(page))
    raise click.exceptions.Exit(summary.exit_code)


def _append_markdown(summary: Summary, page: Path) -> None:
    from forge.commands.logs import log
    from forge.results.summaries import markdown_of

    try:
        with page.open("a", encoding="utf-8", errors="replace") as file:
            file.write(markdown_of(summary))
    except OSError as error:
        # Nobody asked for it, and a container may inherit the variable without the file.
        log.warning("cannot add to GITHUB_STEP_SUMMARY, %s: %s", page, error.strerror)
