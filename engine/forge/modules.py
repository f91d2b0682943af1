"""Loads a pipeline's own Python files: once for the process, and again after an edit.

Each folder is a package with a private name, and `import util` in one of its files is sent to that
package. Putting the folder on `sys.path` would give every pipeline the first `util` that was loaded.
"""

import ast
import builtins
import hashlib
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_folders: dict[str, _Folder] = {}
_folders_lock = threading.Lock()


def load_module(path: Path) -> ModuleType:
    """`path` is a resolved path to a `.py` file."""
    package = f"_forge_{hashlib.sha256(bytes(path.parent)).hexdigest()[:12]}"
    with _folders_lock:
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        if package not in _folders:
            for gone in [each for each in _folders.values() if not each.path.is_dir()]:
                _folders.pop(gone.package).unload()
            _folders[package] = _Folder(path.parent, package)
        folder = _folders[package]
    return folder.load(path)


def is_pipelines_own(module: str) -> bool:
    return module.partition(".")[0] in _folders


def helper_files(path: Path) -> list[Path]:
    """The files beside `path` that it may import, at any depth, whether or not it has done so yet."""
    files = [path]
    for file in files:
        for name in _imported_names(file.read_bytes()):
            found = [path.with_name(f"{name}.py"), *sorted(path.with_name(name).glob("**/*.py"))]
            files += [each for each in found if each.is_file() and each not in files]
    return files[1:]


@lru_cache(256)
def _imported_names(source: bytes) -> list[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return []  # Importing it will say so.
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(each.name for each in node.names)
    return sorted(name for name in {each.partition(".")[0] for each in names} if _may_be_local(name))


def _may_be_local(name: str) -> bool:
    return name.isidentifier() and name != "forge" and name not in sys.stdlib_module_names


class _Folder:
    def __init__(self, path: Path, package: str) -> None:
        self.path = path
        self.package = package
        self.builtins = vars(builtins) | {"__import__": self._import}
        self.sources: dict[Path, bytes] = {}
        """What each loaded file held."""
        self._is_local: dict[str, bool] = {}
        self._lock = threading.RLock()

    def load(self, path: Path) -> ModuleType:
        with self._lock:
            sources = self.sources.copy().items()
            if any(not file.is_file() or file.read_bytes() != source for file, source in sources):
                self.unload()
            self._is_local = {}
            sys.path_importer_cache.pop(str(self.path), None)  # It remembers which files there were.
            if self.package not in sys.modules:
                package = ModuleSpec(self.package, None, is_package=True)
                package.submodule_search_locations = [str(self.path)]
                sys.modules[self.package] = module_from_spec(package)
            name = f"{self.package}.{path.stem.replace('.', '-')}"
            if name not in sys.modules:
                loader = _Loader(name, str(path))
                spec = spec_from_file_location(name, path, loader=loader)
                assert spec is not None
                # Dataclasses and type hints look their module up by name.
                sys.modules[name] = module_from_spec(spec)
                try:
                    loader.exec_module(sys.modules[name])
                except BaseException:
                    del sys.modules[name]
                    raise
            return sys.modules[name]

    def unload(self) -> None:
        """All of its modules go, as one may hold what it took from another. A run under way keeps its own."""
        self.sources.clear()
        for name in [name for name in sys.modules.copy() if name.partition(".")[0] == self.package]:
            del sys.modules[name]

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        # A file called openai.py that imports openai means the library.
        is_itself = globals and globals.get("__file__") == str(self.path / f"{top}.py")
        if level or is_itself or not self._has(top):
            return __import__(name, globals, locals, fromlist, level)
        return __import__(name, {"__package__": self.package}, None, fromlist, 1)

    def _has(self, name: str) -> bool:
        if (known := self._is_local.get(name)) is None:
            known = self._is_local[name] = _may_be_local(name) and self._finds(name)
        return known

    def _finds(self, name: str) -> bool:
        if (spec := PathFinder.find_spec(name, [str(self.path)])) is None:
            return False
        if spec.origin is None:  # A folder without __init__.py gives way to a library, as in a script.
            return name not in sys.modules and find_spec(name) is None
        # A program that has imported the very file shares it with its steps.
        loaded = getattr(sys.modules.get(name), "__file__", None)
        return loaded is None or Path(loaded).resolve() != Path(spec.origin).resolve()


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _folders:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Never from cached bytecode, which misses an edit that keeps the file's size and second."""
        folder, path = _folders[self.name.partition(".")[0]], Path(self.path)
        source = folder.sources[path] = path.read_bytes()
        vars(module)["__builtins__"] = folder.builtins
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
