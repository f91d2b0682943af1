"""What every subcommand shares: exit codes for errors, common options, and the event loop."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from forge.core.errors import CallError, NoRowsLeft, SetupError, UsageError
from forge.core.loop import on_signals

FILE = click.Path(dir_okay=False, path_type=Path)


class Terminated(KeyboardInterrupt):
    pass


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        def stop(number: int) -> None:
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated

        from forge.commands.logs import log_error, logging_to_stderr, logs_as_json

        _use_utf8()
        # Read ahead of the subcommand's parser, whose own errors must come in this format too.
        as_json = "--log-format=json" in ctx.args or ("--log-format", "json") in pairwise(ctx.args)
        args = list(ctx.args)
        ctx.with_resource(logging_to_stderr(as_json=as_json))
        try:
            with on_signals(stop):
                return super().invoke(ctx)
        except UsageError as error:
            for problem in error.problems:
                log_error(f"error: {problem}", 2, file=problem.file, line=problem.line, hint=problem.hint)
            raise click.exceptions.Exit(2) from None
        except (SetupError, CallError) as error:
            code, message = 3 if isinstance(error, CallError | NoRowsLeft) else 70, f"error: {error}"
        except KeyboardInterrupt as error:
            code, message = 143 if isinstance(error, Terminated) else 130, "Interrupted."
        except click.ClickException as error:
            _withdraw_verdicts(args)
            if not logs_as_json():
                raise
            code, message = error.exit_code, f"error: {error.format_message()}"
        except click.exceptions.Exit, click.Abort, BrokenPipeError:
            raise
        except Exception as error:
            import traceback

            cause = f"{type(error).__name__}: {error}"
            code, message = 70, f"{traceback.format_exc()}error: forge or a plugin crashed: {cause}"
        log_error(message, code)
        raise click.exceptions.Exit(code)


def _withdraw_verdicts(args: list[str]) -> None:
    """The command line could not be parsed, so only files that hold an earlier run's verdict are touched."""
    from forge.results.ci_files import mark_failed

    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    for option, value in pairwise(words):
        if option.startswith("--") and os.path.isfile(value):
            mark_failed(Path("forge"), {option.removeprefix("--"): Path(value)})


def _use_utf8() -> None:
    """Windows gives pipes and files a code page, which would misread some text and refuse the rest."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
            elif stream.writable():
                stream.reconfigure(errors="backslashreplace")


@cache
def freeze_modules() -> None:
    """What has been imported lasts until the exit, so the garbage collector need never go through it."""
    gc.freeze()


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in rows]


def _pairs(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if bad := [each for each in given if "=" not in each]:
        raise click.BadParameter(f"{bad[0]!r} is not NAME=VALUE")
    return dict(each.split("=", 1) for each in given)


def export_dotenv(ctx: click.Context, param: click.Parameter | None, pipeline: Path | None) -> Path | None:
    """Only a command does this: a program that imports forge keeps its environment to itself."""
    folder = pipeline.parent if pipeline else Path()
    if (folder / ".env").is_file():
        from forge.pipeline.environment import library_variables

        for name, value in library_variables(folder).items():
            os.environ[name] = value
            ctx.call_on_close(partial(os.environ.pop, name, None))
    return pipeline


registry_option = click.option("--registry", type=FILE, help="A priority registry, in place of endpoints.")


log_option = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    expose_value=False,
    help="How standard error is written.",
)


def job_options[T: Callable[..., Any]](command: T) -> T:
    """The arguments that make a JobOptions."""
    for option in (
        log_option,
        registry_option,
        click.option("--seed", type=int, metavar="N", help="Which rows are drawn; default 0."),
        click.option("--sample", type=click.IntRange(1), metavar="N", help="Only N rows, drawn at random."),
        click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N rows."),
        click.option("--var", "variables", multiple=True, callback=_pairs, metavar="K=V", help="Set a var."),
        click.option("-i", "--input", metavar="PATH", help="A file, a glob, or - for standard input."),
        click.argument("pipeline", type=FILE, callback=export_dotenv),
    ):
        command = option(command)
    return command
