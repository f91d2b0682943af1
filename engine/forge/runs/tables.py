"""Reads the tables that steps name, each as the input of a pipeline of its own."""

from pathlib import Path

from msgspec.structs import replace

from forge.core.errors import SetupError, UsageError
from forge.pipeline.config import Config
from forge.pipeline.document import Document, check_shape
from forge.pipeline.load import compile_pipeline
from forge.pipeline.model import Pipeline
from forge.pipeline.tables import Table
from forge.runs.inputs import check_input, input_files


def read_tables(config: Config, scratch: Path) -> None:
    """Problems go to the document."""
    for table in config.tables.values():
        (folder := scratch / f"table-{table.key.hex()}").mkdir()
        with table.reporting(table.views[0]):
            pipeline = _reading(table, config)
            try:
                checked = check_input(pipeline.input, pipeline, folder, None)
            except OSError as error:
                message = f"cannot copy {table.source['path']} to {folder}: {error}. TMPDIR moves it."
                raise SetupError(message) from None
            table.files = input_files(pipeline.input)
            table.fill(checked.rows, checked.columns)


def _reading(table: Table, config: Config) -> Pipeline:
    document = Document("", {"input": table.source, "steps": {"whole": {"value": "row"}}}, {})
    check_shape(document, "pipeline")
    document.data["vars"] = table.constants
    pipeline = compile_pipeline(replace(config, document=document, tables={}), table.constants)
    try:
        document.raise_problems()
    except UsageError as error:
        raise UsageError(
            *(
                replace(each, file=None, message=each.message.removeprefix("input."))
                for each in error.problems
            )
        ) from None
    return pipeline
