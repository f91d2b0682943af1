"""Where input rows come from: a file, a glob of files, standard input, or the pipeline itself."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from forge.core.errors import Problem, UsageError
from forge.core.formats import Row, Source
from forge.pipeline.config import Config
from forge.pipeline.files import check_exists, reader_for
from forge.pipeline.model import InputSpec, Pipeline
from forge.templating.values import plain


def input_files(spec: InputSpec) -> list[Path]:
    if spec.path is None or spec.path == "-":
        return []
    return [spec.folder / name for name in _matches(spec)] if _is_glob(spec) else [spec.folder / spec.path]


def read_rows(spec: InputSpec, pipeline: Pipeline, scratch: Path) -> Iterator[Row]:
    if spec.rows is not None:
        return _given_rows(spec)
    if spec.path is None:
        raise UsageError(Problem("there is no input", hint="Give input a path, or pass -i."))
    if _is_glob(spec) and spec.format:
        files = (spec.folder / name for name in _matches(spec))
        return (row for file in files for row in _rows_in(file, str(file), spec, pipeline))
    if _is_glob(spec):
        if spec.delimiter or spec.sheet:
            hint = "Set `format` to read the rows of each file."
            raise UsageError(
                Problem("this glob gives a row for each file, with no delimiter or sheet", hint=hint)
            )
        names = {name for use in pipeline.uses for name in use.names}
        names |= {name for expression in spec.explode.values() for name in expression.names}
        return _file_rows(spec, pipeline.config, with_text=not names.isdisjoint(("text", "row")))
    if spec.path == "-":
        path, name = scratch / "stdin.jsonl", "standard input"
        with path.open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
    else:
        path = spec.folder / spec.path
        name = str(path)
        check_exists(path)
    return _rows_in(path, name, spec, pipeline)


def _rows_in(path: Path, name: str, spec: InputSpec, pipeline: Pipeline) -> Iterator[Row]:
    reader = reader_for(path, pipeline.config.plugins, spec.format)
    return reader.rows(Source(path, name, spec.encoding, spec.delimiter, spec.sheet))


def _given_rows(spec: InputSpec) -> Iterator[Row]:
    for number, row in enumerate(spec.rows, 1):
        try:
            if not isinstance(row, Mapping):
                raise TypeError(f"a row is a dict of columns, not a {type(row).__name__}")
            yield plain(msgspec.to_builtins(dict(row)))
        except (TypeError, ValueError) as error:
            raise UsageError(f"row {number}: {error}") from None


def _is_glob(spec: InputSpec) -> bool:
    return spec.path is not None and glob.has_magic(spec.path) and not os.path.exists(spec.folder / spec.path)


def _matches(spec: InputSpec) -> list[str]:
    found = glob.glob(spec.path or "", root_dir=spec.folder, recursive=True)
    names = sorted(Path(name).as_posix() for name in found if (spec.folder / name).is_file())
    if not names:
        raise UsageError(f"no file matches {spec.folder / (spec.path or '')}")
    return names


def _file_rows(spec: InputSpec, config: Config, *, with_text: bool) -> Iterator[Row]:
    home, whole_text = config.folder, config.plugins.builtin("readers", "md")().load
    for name in _matches(spec):
        file = spec.folder / name
        # A path starts at the pipeline's folder, or `images` would read another file.
        if spec.folder != home and not Path(name).is_absolute():
            name = Path(os.path.relpath(file.parent.resolve() / file.name, home.resolve())).as_posix()
        row = {"path": name}
        yield row | {"text": whole_text(Source(file, str(file), spec.encoding))} if with_text else row
