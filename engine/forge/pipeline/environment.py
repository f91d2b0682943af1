"""Environment variables, the `.env` beside a pipeline, and `${NAME}` in its endpoints and models."""

import io
import os
import re
from copy import copy
from pathlib import Path
from typing import Any

from forge.core.errors import Problem, UsageError
from forge.core.yaml12 import KeyPath, load_yaml
from forge.pipeline.document import Document, read_text

_PLACEHOLDER = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS", re.IGNORECASE)
_READ_BY_LIBRARIES = re.compile(
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|(HF|OTEL)_\w+"
    r"|TIKTOKEN_CACHE_DIR|FORGE_MODELS"
)
_TYPED_KEYS = {
    *("priority", "max_concurrent", "rpm", "tpm", "retries", "stream", "ctx_size", "gpu_layers", "slots"),
    *("timeout", "connect", "first_token", "idle", "total", "context_window", "transcript_guard"),
    *("price", "input", "output", "cached_input", "cache_write", "above"),
}


class Environment:
    def __init__(self, folder: Path) -> None:
        self.variables = _read_dotenv(folder / ".env") | dict(os.environ)
        self.secrets: set[str] = set()

    def beside(self, folder: Path) -> Environment:
        """For an included file: the `.env` in its folder gives what is not set yet. Secrets are shared."""
        wider = copy(self)
        wider.variables = _read_dotenv(folder / ".env") | self.variables
        return wider

    def get(self, name: str) -> str | None:
        return self.variables.get(name, "").strip() or None

    def store_folder(self, folder: Path) -> Path:
        """That of a pipeline in `folder`."""
        return Path(self.get("FORGE_STORE") or folder / ".forge").expanduser()

    def expand(self, value: Any, path: KeyPath, document: Document) -> Any:
        if isinstance(value, dict):
            return {
                self._text(key, (*path, key), document): self.expand(each, (*path, key), document)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self.expand(each, (*path, index), document) for index, each in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value
        text = self._text(value, path, document)
        if path[-1] in _TYPED_KEYS and re.fullmatch(r"[\w.+-]+", text):
            return load_yaml(text, document.name)
        return text

    def _text(self, text: str, path: KeyPath, document: Document) -> str:
        def fill(match: re.Match[str]) -> str:
            name, default = match.groups()
            value = self.get(name) or default
            if value is None:
                hint = f"Set it, put it in a .env beside the pipeline, or write ${{{name}:-default}}."
                document.report(path, f"the variable {name} is not set", hint)
                return match[0]
            if _SECRET_NAME.search(name) and path[-1] not in _TYPED_KEYS:
                self.secrets.add(value)
            return value

        if "${" in _PLACEHOLDER.sub("", text):
            document.report(path, "this ${ is not understood", "Write ${NAME} or ${NAME:-default}.")
        return _PLACEHOLDER.sub(fill, text)


def library_variables(folder: Path) -> dict[str, str]:
    """What the `.env` sets that has effect only in the process's own environment."""
    already_set = set(map(str.upper, os.environ))
    return {
        name: value
        for name, value in _read_dotenv(folder / ".env").items()
        if value and _READ_BY_LIBRARIES.fullmatch(name.upper()) and name.upper() not in already_set
    }


def _read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    import dotenv.main
    import dotenv.parser

    text = read_text(path)
    for entry in dotenv.parser.parse_stream(io.StringIO(text)):
        if entry.error or (entry.key and entry.value is None):
            original = entry.original.string
            line = entry.original.line + original[: len(original) - len(original.lstrip())].count("\n")
            raise UsageError(Problem("this line is not NAME=value", str(path), line))
    # Without `override`, the real environment also wins in a ${NAME} inside the file.
    values = dotenv.main.DotEnv(None, io.StringIO(text), override=False).dict()
    return {name: value or "" for name, value in values.items()}
