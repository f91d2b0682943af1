"""A pipeline on its way to the workers: its steps and files, without its keys or its input."""

from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from forge.core.errors import SetupError
from forge.core.formats import RowFile
from forge.core.settings import Endpoint, McpServer, Settings
from forge.pipeline.config import Config
from forge.pipeline.document import Document
from forge.pipeline.environment import Environment
from forge.pipeline.load import compile_pipeline
from forge.pipeline.names import Binding
from forge.plugins import Plugins
from forge.runs.job import Job
from forge.runs.row import Graph, graphs_of

_FOR_THE_DRIVER = ("endpoints", "models", "stages", "input", "output", "then", "mcp")


class WorkerSetup(Struct, frozen=True):
    data: dict[str, Any]
    settings: Settings
    binding: Binding
    needs: dict[tuple[int, str], frozenset[str]]
    folder: Path
    files: dict[str, tuple[Path, bytes]]
    """By the name that the pipeline gives. Like `folder`, each path starts below the driver's root."""
    revisions: dict[str, str]
    tables: dict[bytes, tuple[bytes, list[str]]]
    """The rows of each, as JSONL, and its columns."""

    @classmethod
    def of(cls, job: Job) -> Self:
        pipeline, config = job.pipeline, job.pipeline.config
        data = {key: value for key, value in config.document.data.items() if key not in _FOR_THE_DRIVER}
        loaded = config.section("files")
        data["vars"] = {name: value for name, value in pipeline.constants.items() if name not in loaded}
        endpoints = tuple(
            Endpoint(each.id, "", model=each.model, models=each.models, priority=each.priority)
            for each in config.settings.endpoints
        )
        mcp = {name: McpServer(name, each.version) for name, each in config.settings.mcp.items()}
        needs = {
            (index, node.name): node.needs for index, graph in enumerate(job.graphs) for node in graph.nodes
        }
        try:
            files = {
                name: (_rootless(path), path.read_bytes()) for name, path in config.plugins.files.items()
            }
        except OSError as error:
            raise SetupError(f"cannot send {error.filename} to the workers: {error.strerror}") from None
        folder = _rootless(config.folder)
        tables = {key: (each.rows.path.read_bytes(), each.columns) for key, each in config.tables.items()}
        return cls(
            data, Settings(endpoints, mcp=mcp), job.binding, needs, folder, files, config.revisions, tables
        )

    def unpack(self, root: Path) -> tuple[list[Graph], Plugins]:
        """The files keep their places relative to each other, below `root`."""
        folder = root / self.folder
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in self.files.values():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
        files = {name: root / path for name, (path, _) in self.files.items()}
        plugins = Plugins(self.data.get("plugins", ()), folder, files)
        document = Document("on a Ray worker", self.data, {})
        config = Config(None, folder, document, Environment(root), plugins, self.settings, None)
        config.is_offline, config.revisions = True, self.revisions
        pipeline = compile_pipeline(config, {})
        for key, table in config.tables.items():
            lines, columns = self.tables[key]
            (copy := root / f"table-{key.hex()}.jsonl").write_bytes(lines)
            table.fill(RowFile(copy), columns)
        document.raise_problems()
        for (index, name), needs in self.needs.items():
            pipeline.variants[index].steps[name].node.needs = needs
        return graphs_of(pipeline, self.binding), plugins


def _rootless(path: Path) -> Path:
    """The last part is kept even if it is a link, as its extension tells the format."""
    whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return whole.relative_to(whole.anchor)
